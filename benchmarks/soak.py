"""Several clients tune for minutes while a fifth of their configs fault and processes are killed at random.

Then it audits trials, verdicts, processes, descriptors, files and memory, and exits with status 1 if any is amiss.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from daemons import TUNEPOOL
from tunepool.runtime.host.processes import adopt_orphans

# Spared, so that a leak has time to show. The daemon's coordinator is spared after the first third.
SURVIVORS = "coordinator", "node-1", "daemon-client-1", "private-client-1"
SPARE = {"descriptors": 4, "threads": 2, "MiB": 8}
FAULTY_SEARCHES_ON_A_GPU = 2  # of each client: a shared GPU should see only dozens of faults
PATIENCE = 300


@dataclass
class Service:
    """A program that is started again whenever it has been killed."""

    command: tuple[object, ...]
    environment: dict[str, str]
    log: Path
    process: subprocess.Popen | None = None

    def start(self) -> None:
        with self.log.open("a") as log:
            command = list(map(str, self.command))
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)


class Soak:
    def __init__(self, folder: Path, device: str, seed: int) -> None:
        self.folder, self.chance = folder, random.Random(seed)
        self.kills: Counter[str] = Counter()
        self.samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self.complaints: list[str] = []
        for name in ("tmp", "launches", "logs"):
            (folder / name).mkdir()
        server, peer = folder / "server", folder / "allowed" / "peer"
        subprocess.run([*TUNEPOOL, "keygen", server, peer], check=True, capture_output=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        daemon = {"ADDRESS": address, "KEY": f"{peer}.key_secret", "SERVER_KEY": f"{server}.key"}
        own = "cpu" if device == "cpu" else "cuda:0"
        serve = "serve", "--listen", address, "--key", f"{server}.key_secret", "--allow", peer.parent
        self.services: dict[str, Service] = {}
        self._add("coordinator", {}, *TUNEPOOL, *serve, "--devices", "none", "--cores", 0)
        faulty = "inf" if device == "cpu" else FAULTY_SEARCHES_ON_A_GPU
        client = sys.executable, Path(__file__).with_name("soak_client.py"), folder
        for number in (1, 2):
            self._add(f"node-{number}", daemon, *TUNEPOOL, "worker", "--devices", own, "--cores", 1)
            for kind, variables in (("daemon", daemon), ("private", {"DEVICES": own})):
                name = f"{kind}-client-{number}"
                self._add(name, variables, *client, f"{name}-seed-{seed}", f"{kind}-seed-{seed}", device, faulty)

    def _add(self, name: str, variables: dict[str, str], *command: object) -> None:
        """The clients with private pools share a store."""
        home = self.folder / "homes" / ("private-clients" if name.startswith("private") else name)
        environment = {key: value for key, value in os.environ.items() if not key.startswith("TUNEPOOL_")}
        environment |= {f"TUNEPOOL_{key}": str(value) for key, value in (variables | {"HOME": home}).items()}
        environment |= {"TMPDIR": str(self.folder / "tmp"), "TRITON_CACHE_DIR": str(self.folder / "triton")}
        self.services[name] = Service(command, environment, self.folder / "logs" / name)

    def run(self, seconds: float, between_kills: float) -> None:
        for service in self.services.values():
            service.start()
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            time.sleep(1)
            self._reap_orphans()
            for name, service in self.services.items():
                if (status := service.process.poll()) is not None:
                    if status != -signal.SIGKILL:
                        self.complaints.append(f"{name} ended by itself, with status {status}")
                    service.start()
            if elapsed > seconds / 2:
                self._sample()
            if self.chance.random() < 1 / between_kills:
                self._kill_one(spared=SURVIVORS[elapsed < seconds / 3 :])

    def _kill_one(self, spared: tuple[str, ...]) -> None:
        by_role = defaultdict(list)
        for name, service in self.services.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(service.process.pid)
                if name not in spared:
                    by_role[name.rstrip("-12")].append(root)
                for process in root.children(recursive=True):
                    if (role := role_of(process)) and not (role.startswith("private") and name in spared):
                        by_role[role].append(process)
        (role,) = self.chance.choices(sorted(by_role), [6 if each == "worker" else 1 for each in sorted(by_role)])
        with contextlib.suppress(psutil.NoSuchProcess):
            self.chance.choice(by_role[role]).kill()
            self.kills[role] += 1

    def _sample(self) -> None:
        for name in SURVIVORS:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.services[name].process.pid)
                children = {f"{name}'s {role_of(each)}": each for each in root.children() if "private" in name}
                for label, process in ({name: root} | children).items():
                    measures = process.num_fds(), process.num_threads(), process.memory_info().rss / 2**20
                    for what, value in zip(SPARE, measures, strict=True):
                        self.samples[label, what].append(value)

    def _reap_orphans(self) -> list[psutil.Process]:
        """Return those that still run."""
        own = {service.process.pid for service in self.services.values()}
        return psutil.wait_procs([each for each in psutil.Process().children() if each.pid not in own], timeout=0)[1]

    def stop(self) -> None:
        """Each client finishes its search, and then the daemon is ended in good order."""
        (self.folder / "stop").touch()
        time.sleep(1)  # for the last kill to take effect
        for service in self.services.values():
            if service.process.poll() == -signal.SIGKILL:
                service.start()
        for name, service in sorted(self.services.items(), key=lambda item: "client" not in item[0]):
            if "client" not in name:
                service.process.terminate()
            if status := service.process.wait(PATIENCE):
                self.complaints.append(f"{name} ended with status {status}")
        for process in psutil.wait_procs(self._reap_orphans(), timeout=5)[1]:
            self.complaints.append(f"a process is left: {' '.join(process.cmdline())}")


def role_of(process: psutil.Process) -> str | None:
    command = " ".join(process.cmdline())
    if "node.forkserver" in command:
        return "worker" if process.parent().cmdline() == process.cmdline() else "template"
    programs = {"tunepool.coordinator": "private coordinator", "tunepool.worker.node": "private node"}
    role = next((role for program, role in programs.items() if program in command), None)
    return role if role and "soak_client" in " ".join(process.parent().cmdline()) else None


def growth(soak: Soak) -> Iterator[str]:
    """The median of the run's last sixth against that of its fourth."""
    for (label, what), values in soak.samples.items():
        third = max(1, len(values) // 3)
        before, after = statistics.median(values[:third]), statistics.median(values[-third:])
        print(f"  {label}: {before:.0f} -> {after:.0f} {what}")
        if after > before + SPARE[what]:
            yield f"{label} has grown from {before:.0f} to {after:.0f} {what}"


def leftovers(folder: Path) -> Iterator[str]:
    temporary = (each for each in (folder / "tmp").iterdir() if not each.name.startswith("tunepool-locks-"))
    stored = (each for part in ("journals/*", "locks/*", "winners/**/.*") for each in folder.glob(f"homes/*/{part}"))
    yield from (f"a file is left: {each}" for each in (*temporary, *stored))
    for problem in folder.glob("homes/*/winners/*"):
        if len(winners := list(problem.iterdir())) != 1:
            yield f"{problem} has {len(winners)} winners' folders"


def stored_trials(home: Path, searches: list[dict]) -> Iterator[str]:
    """Each finished search is in its client's store, with each sound config once, and as sound."""
    command, environment = [*TUNEPOOL, "results", "show", "--json"], os.environ | {"TUNEPOOL_HOME": str(home)}
    stored = json.loads(subprocess.check_output(command, env=environment))
    for search in searches:
        trials = [trial for each in stored if repr(search["name"]) in each["key"] for trial in each["trials"]]
        sound = sorted((trial["config"], trial["status"]) for trial in trials if "sound" in trial["config"])
        if sound != sorted((str(config), "ok") for config in enumerate(search["kinds"]) if config[1] == "sound"):
            yield f"{search['name']} is stored as {sound}"


def audit(soak: Soak) -> list[str]:
    found, kinds = list(soak.complaints), Counter[str]()
    for name, service in soak.services.items():
        if "Traceback" in service.log.read_text().replace("Traceback (most recent call first)", ""):
            found.append(f"{service.log} has a traceback")
        if "client" in name:
            searches = [json.loads(line) for log in soak.folder.glob(f"{name}-*.jsonl") for line in log.open()]
            print(f"{name}: {len(searches)} searches")
            kinds.update(kind for search in searches for kind in search["kinds"])
            found += (f"{search['name']}: {each}" for search in searches for each in search["complaints"])
            found += stored_trials(Path(service.environment["TUNEPOOL_HOME"]), searches)
    print(f"{kinds.total()} trials, of which {kinds.total() - kinds['sound']} failed in {len(kinds) - 1} ways")
    print(f"{soak.kills.total()} kills:", ", ".join(f"{count} x {role}" for role, count in soak.kills.most_common()))
    return [*found, *growth(soak), *leftovers(soak.folder)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the spaces and the kills")
    parser.add_argument("--between-kills", type=float, default=5, help="seconds, on average")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    adopt_orphans()  # so that a leaked process is still a child
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    soak = Soak(folder, options.device, options.seed)
    try:
        soak.run(options.minutes * 60, options.between_kills)
        soak.stop()
    finally:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    if found := audit(soak):
        sys.exit("\n".join([*found, f"FAILED. The logs and stores are in {folder}"]))
    shutil.rmtree(folder)
    print("passed")


if __name__ == "__main__":
    main()
