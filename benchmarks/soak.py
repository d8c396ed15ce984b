"""Let several clients tune for minutes, while a fifth of their configs fault and processes are killed at random.

It then checks trials, statuses, processes, descriptors, files and memory, and exits with status 1 if any is wrong.
"""

import argparse
import ctypes
import json
import multiprocessing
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
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness import (
    TUNEPOOL,
    DaemonKeys,
    Variables,
    argument_parser,
    clean_environment,
    exit_on_sigterm,
    print_table,
    tunepool_json,
)

# These services are never killed, so that a leak has time to show.
SPARED = ("node-1", "daemon-client-1", "private-client-1")
# The daemon's coordinator is spared too after the first third of the run.
SPARED_LATER = ("coordinator", *SPARED)
ALLOWED_GROWTH = {"descriptors": 4, "threads": 2, "MiB": 8}
WORKER_WEIGHT = 6  # a worker is killed so many times as often as a process of any other role
CONFIGS = 20
PATIENCE_SECONDS = 300
CLIENT_SCRIPT = str(Path(__file__).with_name("soak_client.py"))
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Service:
    """A Service is a program that is started again whenever it has been killed."""

    role: str
    command: list[str]
    environment: Variables
    log: Path
    process: subprocess.Popen | None = None

    @property
    def is_client(self) -> bool:
        return self.role.endswith("client")

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, env=self.environment, stdout=log, stderr=log)


class Soak:
    """A Soak runs a daemon with its nodes and clients, and clients with private pools, and kills their processes."""

    def __init__(self, folder: Path, device: str, seed: int, tiny: bool) -> None:
        self.folder = folder
        self.services: dict[str, Service] = {}
        self.kills: Counter[str] = Counter()  # by role
        self.usage: defaultdict[tuple[str, str], list[float]] = defaultdict(list)  # by process and resource
        self.errors: list[str] = []
        self._rng = random.Random(seed)
        for name in ("tmp", "faults", "logs"):
            (folder / name).mkdir()

        keys = DaemonKeys(folder)
        address = unused_address()
        pool_device = "cpu" if device == "cpu" else "cuda:0"
        pools = {"daemon": keys.peer_variables(address), "private": {"TUNEPOOL_DEVICES": pool_device}}
        self._add("coordinator", "coordinator", keys.serve_command(address), {})
        for number in [1] if tiny else [1, 2]:
            node = [*TUNEPOOL, "worker", "--devices", pool_device, "--cores", "1"]
            self._add(f"node-{number}", "node", node, pools["daemon"])
            for pool, variables in pools.items():
                name = f"{pool}-client-{number}"
                client = [sys.executable, CLIENT_SCRIPT, "--folder", str(folder), "--device", device]
                client += ["--name", f"{name}-seed-{seed}", "--group", f"{pool}-seed-{seed}"]
                client += ["--configs", str(5 if tiny else CONFIGS)]
                self._add(name, f"{pool} client", client, variables)

    def _add(self, name: str, role: str, command: list[str], variables: Variables) -> None:
        home = "private-clients" if role == "private client" else name  # those share a store
        environment = clean_environment() | variables
        environment["TUNEPOOL_HOME"] = str(self.folder / "homes" / home)
        environment["TMPDIR"] = str(self.folder / "tmp")
        environment["TRITON_CACHE_DIR"] = str(self.folder / "triton")
        self.services[name] = Service(role, command, environment, self.folder / "logs" / name)

    def start(self) -> None:
        for service in self.services.values():
            service.start()

    def finished_searches(self, client: str) -> list[dict]:
        files = self.folder.glob(f"{client}-*.jsonl")
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def wait_for_first_searches(self) -> None:
        """Return once each client has finished a search, or has ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        for name, service in self.services.items():
            while service.is_client and service.process.poll() is None and not self.finished_searches(name):
                if time.monotonic() > deadline:
                    sys.exit(f"{name} has finished no search. The logs are in {self.folder}")
                time.sleep(0.1)

    def run(self, seconds: float, seconds_between_kills: float) -> None:
        began = time.monotonic()
        elapsed = 0.0
        while elapsed < seconds:
            time.sleep(1)
            self._reap_orphans()
            self._restart_ended_services()
            if elapsed > seconds / 2:
                self._record_usage()
            if self._rng.random() < 1 / seconds_between_kills:
                self._kill_one(spared=SPARED if elapsed < seconds / 3 else SPARED_LATER)
            elapsed = time.monotonic() - began

    def _restart_ended_services(self) -> None:
        for name, service in self.services.items():
            status = service.process.poll()
            if status is None:
                continue
            if status != -signal.SIGKILL:
                self.errors.append(f"{name} ended by itself, with status {status}")
            service.start()

    def _kill_one(self, spared: tuple[str, ...]) -> None:
        """Choose a role, and kill one process that has it. A spared service's workers may still be killed."""
        by_role = defaultdict(list)
        for name, service in self.services.items():
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(service.process.pid)
                if name not in spared:
                    by_role[service.role].append(root)
                for process in root.children(recursive=True):
                    role = role_of(process)
                    if role in ("worker", "fork server") or (role is not None and name not in spared):
                        by_role[role].append(process)
        roles = sorted(by_role)
        weights = [WORKER_WEIGHT if role == "worker" else 1 for role in roles]
        (role,) = self._rng.choices(roles, weights)
        with suppress(psutil.NoSuchProcess):
            self._rng.choice(by_role[role]).kill()
            self.kills[role] += 1

    def _record_usage(self) -> None:
        for name in SPARED_LATER:
            service = self.services[name]
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(service.process.pid)
                processes = {name: root}
                if service.role == "private client":
                    processes |= {f"{name}'s {role_of(child)}": child for child in root.children()}
                for label, process in processes.items():
                    self.usage[label, "descriptors"].append(process.num_fds())
                    self.usage[label, "threads"].append(process.num_threads())
                    self.usage[label, "MiB"].append(process.memory_info().rss / 2**20)

    def _reap_orphans(self) -> list[psutil.Process]:
        """Reap the adopted processes that have ended, and return those that still run."""
        services = {service.process.pid for service in self.services.values()}
        orphans = [child for child in psutil.Process().children() if child.pid not in services]
        _, alive = psutil.wait_procs(orphans, timeout=0)
        return alive

    def stop(self) -> None:
        """Let each client finish its search, and then end the daemon in good order."""
        (self.folder / "stop").touch()
        time.sleep(1)  # for the last kill to take effect
        for service in self.services.values():
            if service.process.poll() == -signal.SIGKILL:
                service.start()
        clients_first = sorted(self.services, key=lambda name: not self.services[name].is_client)
        for name in clients_first:
            service = self.services[name]
            if not service.is_client:
                service.process.terminate()
            status = service.process.wait(PATIENCE_SECONDS)
            if status:
                self.errors.append(f"{name} ended with status {status}")
        _, alive = psutil.wait_procs(self._reap_orphans(), timeout=5)
        for process in alive:
            self.errors.append(f"a process is left: {' '.join(process.cmdline())}")


def unused_address() -> str:
    """Return a loopback address that is free now. The coordinator must come back at the same one after each kill."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def role_of(process: psutil.Process) -> str | None:
    """Return the role of a process that a service has started, or None if it is no program of a pool."""
    command = process.cmdline()
    parent = process.parent()
    if parent is None:
        raise psutil.NoSuchProcess(process.pid)
    parent_command = parent.cmdline()
    if any(word.startswith("tunepool.worker.node.") for word in command):
        return "worker" if command == parent_command else "fork server"
    if CLIENT_SCRIPT in parent_command and "tunepool.coordinator" in command:
        return "private coordinator"
    if CLIENT_SCRIPT in parent_command and "tunepool.worker.node" in command:
        return "private node"
    return None


# The checks at the end


def growth(soak: Soak) -> Iterator[tuple[str, str, float, float]]:
    """Yield each spared process and resource, with its median in the run's fourth sixth and in its last."""
    for (process, resource), values in soak.usage.items():
        third = max(1, len(values) // 3)  # the values are from the run's second half
        yield process, resource, statistics.median(values[:third]), statistics.median(values[-third:])


def growth_errors(soak: Soak) -> Iterator[str]:
    for process, resource, before, after in growth(soak):
        if after > before + ALLOWED_GROWTH[resource]:
            yield f"{process} has grown from {before:.0f} to {after:.0f} {resource}"


def file_errors(folder: Path) -> Iterator[str]:
    left = [path for path in (folder / "tmp").iterdir() if not path.name.startswith("tunepool-locks-")]
    for pattern in ("journals/*", "locks/*", "winners/**/.*"):
        left += folder.glob(f"homes/*/{pattern}")
    for path in left:
        yield f"a file is left: {path}"
    for problem in folder.glob("homes/*/winners/*"):
        winners = list(problem.iterdir())
        if len(winners) != 1:
            yield f"{problem} has {len(winners)} winners' folders"


def store_errors(home: str, searches: list[dict]) -> Iterator[str]:
    """Check that each finished search is in its client's store, with each sound config once, and as sound."""
    stored = tunepool_json(clean_environment() | {"TUNEPOOL_HOME": home}, "results", "show")
    for search in searches:
        results = [result for result in stored if repr(search["name"]) in result["key"]]
        trials = [trial for result in results for trial in result["trials"]]
        found = sorted((trial["config"], trial["status"]) for trial in trials if "sound" in trial["config"])
        configs = enumerate(search["kinds"])
        expected = sorted((str((number, kind)), "ok") for number, kind in configs if kind == "sound")
        if found != expected:
            yield f"{search['name']} is stored as {found}"


def service_errors(soak: Soak) -> Iterator[str]:
    for name, service in soak.services.items():
        # A crash's stack, which a client logs for a planted fault, has its most recent call first.
        if "Traceback" in service.log.read_text().replace("Traceback (most recent call first)", ""):
            yield f"{service.log} has a traceback"
        if service.is_client:
            searches = soak.finished_searches(name)
            for search in searches:
                yield from (f"{search['name']}: {error}" for error in search["errors"])
            yield from store_errors(service.environment["TUNEPOOL_HOME"], searches)


def report(soak: Soak) -> None:
    def row(title: str, searches: list[dict]) -> list[object]:
        kinds = [kind for search in searches for kind in search["kinds"]]
        faults = [kind for kind in kinds if kind != "sound"]
        return [title, len(searches), len(kinds), len(faults), len(set(faults))]

    searches = {name: soak.finished_searches(name) for name, service in soak.services.items() if service.is_client}
    searches["All"] = [search for finished in searches.values() for search in finished]
    headings = ["Client", "Searches", "Trials", "Failed on purpose", "Kinds of fault"]
    print_table(headings, [row(name, finished) for name, finished in searches.items()])
    print_table(["Killed", "Times"], [*soak.kills.most_common(), ("All", soak.kills.total())])
    rows = [[process, resource, f"{before:.0f}", f"{after:.0f}"] for process, resource, before, after in growth(soak)]
    print_table(["Spared process", "Resource", "Fourth sixth", "Last sixth"], rows)


def run_soak(options: argparse.Namespace) -> None:
    exit_on_sigterm()
    # This process adopts each descendant that loses its parent, so that one that has leaked is still found.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    soak = Soak(folder, options.device, options.seed, options.tiny)
    try:
        soak.start()
        if options.tiny:  # the run would be over before the imports are
            soak.wait_for_first_searches()
        soak.run(options.minutes * 60, options.between_kills)
        soak.stop()
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    report(soak)
    errors = [*soak.errors, *service_errors(soak), *file_errors(folder)]
    if not options.tiny:  # in a tiny run, the processes are still warming up
        errors += growth_errors(soak)
    if errors:
        sys.exit("\n".join([*errors, f"FAILED. The logs and stores are in {folder}"]))
    shutil.rmtree(folder)
    print("\npassed")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="for the spaces and the kills")
    parser.add_argument("--between-kills", type=float, default=5, help="seconds, on average")
    options = parser.parse_args()
    if options.tiny:
        options.minutes = 0.1
        options.between_kills = 2
    # The soak ends all its descendants. It runs in a new process because this one may have children that it has not
    # started: a shell's last command inherits the shell's other jobs.
    soak = multiprocessing.Process(target=run_soak, args=(options,))
    soak.start()
    signal.signal(signal.SIGTERM, lambda *_: soak.terminate())
    soak.join()
    sys.exit(0 if soak.exitcode == 0 else 1)


if __name__ == "__main__":
    main()
