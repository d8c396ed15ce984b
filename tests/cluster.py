"""A daemon and its nodes as real processes, over loopback TCP, each with a store and temporary files of its own."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tunepool
from support import PATIENCE, start_fork, survivors, tunepool_command
from tunepool.pool.remote import status_of
from tunepool.runtime.host.addresses import endpoint_for

_POLL_SECONDS = 0.02


def until(condition):
    """Poll the condition, and return its first true value. This is for states that show only in a log or a status."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(_POLL_SECONDS)
    return value


class Service:
    """A Service is one `tunepool` command that runs until it is ended."""

    def __init__(self, folder, arguments, env=None, wrapper=()):
        self._log = Path(folder, "log")
        variables = {"TUNEPOOL_HOME": str(Path(folder, "home")), "TRITON_CACHE_DIR": str(Path(folder, "triton"))}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "tunepool", *map(str, arguments)],
                env=os.environ | variables | (env or {}),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def family(self):
        """Return the service's process followed by its descendants, or nothing once it has ended."""
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def says(self, pattern):
        """Wait until the log matches the pattern, and return the match."""

        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return until(found)

    def signal_all(self, number):
        """Send a signal to the service and its descendants, and return those processes."""
        family = self.family
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def kill(self):
        """Kill all the processes as a loss of power would, so that none sees another die."""
        self.signal_all(signal.SIGSTOP)
        family = self.signal_all(signal.SIGKILL)
        self.process.wait()
        assert survivors(family) == []

    def end(self):
        """Send SIGTERM, check that no process is left, and return the exit status."""
        family = self.family
        self.process.terminate()
        status = self.process.wait(PATIENCE)
        assert survivors(family) == []
        return status


class Cluster:
    """A Cluster starts a daemon and nodes. It allows the keys `node` and `client`, and not `stranger`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.address = "tcp://127.0.0.1:0"
        self._services = []
        tunepool_command(folder, "keygen", *(self.folder / name for name in ("coordinator", "stranger")))
        tunepool_command(folder, "keygen", *(self.folder / "allowed" / name for name in ("node", "client")))
        self.server_key = self.folder / "coordinator.key"
        self.home = self.folder / "serve" / "home"

    def key(self, name):
        """Return the path of the secret key with this name."""
        (path,) = self.folder.glob(f"**/{name}.key_secret")
        return path

    def variables(self, key="client"):
        """Return the environment variables that lead a client or a node to the daemon."""
        keys = {"TUNEPOOL_KEY": str(self.key(key)), "TUNEPOOL_SERVER_KEY": str(self.server_key)}
        return keys | {"TUNEPOOL_ADDRESS": self.address}

    def start(self, name, *arguments, **options):
        """Start a `tunepool` command in the subfolder `name`, and return its Service."""
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        self._services.append(Service(folder, arguments, **options))
        return self._services[-1]

    def serve(self, *flags, devices="none", cores=0):
        """Start the daemon. A later one takes over the port and the store of the first."""
        security = ("--key", self.key("coordinator"), "--allow", self.folder / "allowed")
        offer = ["--devices", devices]
        if cores is not None:
            offer += ["--cores", cores]
        self.coordinator = self.start("serve", "serve", "--listen", self.address, *security, *offer, *flags)
        self.address = self.coordinator.says(r"listening on (tcp://[\d.:]+)")[1]
        return self.coordinator

    def node(self, *flags, devices="cpu", cores=1, key="node", env=None, path=(), wrapper=(), joins=True):
        """Start a node, and wait until it has joined if `joins`. Its workers find its name in the variable NODE."""
        name = f"node-{len(self._services)}"
        variables = self.variables(key) | {"NODE": name} | (env or {})
        if path:
            variables["PYTHONPATH"] = os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")])
        arguments = ("worker", "--devices", devices, "--cores", cores, *flags)
        node = self.start(name, *arguments, env=variables, wrapper=wrapper)
        node.name = name
        if joins:
            node.says("joined")
        return node

    def connect(self, key="client", home=None, **options):
        """Return a pool that is connected to the daemon. `home` is the client's own store."""
        with pytest.MonkeyPatch.context() as patch:
            if home is not None:
                patch.setenv("TUNEPOOL_HOME", str(home))
            return tunepool.connect(self.address, key=self.key(key), server_key=self.server_key, **options)

    @contextlib.contextmanager
    def other_client(self, home, search, key="client"):
        """Run `search` in a forked client with the store `home`. Its return value is saved in `home`/answer."""

        def client():
            with self.connect(key, home=home):
                answer = search()
            home.mkdir(exist_ok=True)
            (home / "answer").write_text(json.dumps(answer))

        process = start_fork(client)
        try:
            yield process
        finally:
            if process.is_running():
                process.kill()
                process.wait()

    @property
    def endpoint(self):
        return endpoint_for(self.address, self.key("client"), self.server_key)

    def status(self):
        return status_of(self.endpoint)

    def close(self):
        """End every service. A second signal makes it skip draining, and it still removes its files."""
        for service in self._services:
            service.signal_all(signal.SIGCONT)
            for number in (signal.SIGTERM, signal.SIGINT):
                service.process.send_signal(number)
        for service in self._services:
            print(service.log)
            service.end()
