"""A node starts and stops its workers through fork servers, which also report their exits."""

import collections
import contextlib
import importlib
import multiprocessing
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tunepool.protocol.messages import StartWorker, WorkerExited
from tunepool.protocol.startup import NodeStartup
from tunepool.protocol.types import digest
from tunepool.runtime.host import env
from tunepool.runtime.host.files import own_folder
from tunepool.runtime.host.packages import version_of
from tunepool.runtime.host.processes import adopt_orphans, describe_exit
from tunepool.worker.node import host, output, reaping
from tunepool.worker.spec import WorkerKind, WorkerSpec


class _ForkServerProcess:
    """A _ForkServerProcess is the node's handle on one fork server."""

    def __init__(self, kind: WorkerKind, scratch: str) -> None:
        self.pipe, child_end = multiprocessing.Pipe()
        self.log = output.new_log(scratch)
        self.workers: set[str] = set()
        with child_end:
            command = [
                sys.executable,
                "-u",
                "-m",
                "tunepool.worker.node.forkserver",
                kind.value,
                str(child_end.fileno()),
            ]
            self.process = subprocess.Popen(
                command,
                env=env.for_compilers() if kind is WorkerKind.COMPILE else None,
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                cwd=scratch,  # `-m` would import a `torch.py` in the folder that the node was started in
                start_new_session=True,  # Ctrl-C is for the node to deal with
            )

    def send(self, request: WorkerSpec | str) -> None:
        """Ask the server to start the worker with this spec, or to kill the worker of this name."""
        with contextlib.suppress(ConnectionError):  # its death is dealt with when the pipe is next read
            self.pipe.send(request)


class Supervisor:
    """A Supervisor keeps a fork server for each kind of worker, and knows which workers each has started."""

    def __init__(self, startup: NodeStartup, scratch: str) -> None:
        adopt_orphans()
        self._startup = startup
        self._scratch = scratch
        self._lock_folder = host.lock_folder()
        self._cores = collections.deque(host.core_names())
        self._servers: dict[WorkerKind, _ForkServerProcess] = {}
        # Work for cpu devices seldom has compiles. If it has, their server starts while the other imports torch.
        has_only_cpus = bool(startup.devices) and all(device.target is None for device in startup.devices)
        if startup.cores != 0 and not has_only_cpus:
            self._server_for(WorkerKind.COMPILE)
        for device in startup.devices:
            self._server_for(WorkerKind.of(device))
        if startup.expects_gpus:
            self._server_for(WorkerKind.GPU)
        # The fork servers have imported torch for good, whatever is installed later.
        self._imported_versions = {"torch": version_of("torch")}

    @property
    def pipes(self) -> dict[int, WorkerKind]:
        """Return the descriptors that become readable when `read_exits` has something to return for a kind."""
        return {server.pipe.fileno(): kind for kind, server in self._servers.items()}

    def versions_of(self, packages: Iterable[str]) -> dict[str, str | None]:
        """Return the version of each package that a new worker would get, or None for one that it could not import."""
        importlib.invalidate_caches()
        return {package: self._imported_versions.get(package) or version_of(package) for package in packages}

    def start(self, message: StartWorker) -> None:
        own_folder(Path(self._scratch))
        kind = WorkerKind.of(message.device)
        visible_gpu = ""
        locks = []
        if message.device is None:
            self._cores.rotate(-1)  # each worker tries another core's lock first
            locks = list(self._cores)
        elif kind is WorkerKind.GPU:
            visible_gpu = message.device.id
            locks = [message.device.id]
        spec = WorkerSpec(
            name=message.worker,
            endpoint=self._startup.endpoint,
            device=message.device,
            visible_gpu=visible_gpu,
            locks=tuple(str(self._lock_folder / name) for name in locks),
            scratch=self._scratch_of(message.worker),
            growth_bytes=self._startup.growth_mib << 20,
        )
        server = self._server_for(kind)
        server.workers.add(message.worker)
        server.send(spec)

    def stop(self, worker: str) -> None:
        for server in self._servers.values():
            if worker in server.workers:
                server.send(worker)

    def stop_all(self) -> None:
        for server in self._servers.values():
            for worker in server.workers:
                server.send(worker)

    def read_exits(self, kind: WorkerKind) -> list[WorkerExited]:
        """Return the next exit that this kind's server reports. If it has died, return those of all its workers."""
        server = self._servers[kind]
        try:
            report: WorkerExited = server.pipe.recv()
        except (EOFError, ConnectionError):
            reports = self._on_server_exit(self._servers.pop(kind))
        else:
            server.workers.remove(report.worker)
            reports = [report]
        for each in reports:
            shutil.rmtree(self._scratch_of(each.worker), ignore_errors=True)
        return reports

    def close(self) -> None:
        reaping.end_children()

    def _scratch_of(self, worker: str) -> str:
        return f"{self._scratch}/worker-{digest(worker)}"

    def _server_for(self, kind: WorkerKind) -> _ForkServerProcess:
        if kind not in self._servers:
            self._servers[kind] = _ForkServerProcess(kind, self._scratch)
        return self._servers[kind]

    def _on_server_exit(self, server: _ForkServerProcess) -> list[WorkerExited]:
        """Clean up after a server that has died, and its workers with it. The next StartWorker starts another."""
        ending = describe_exit(server.process.wait())
        reaping.end_children(keep=[other.process.pid for other in self._servers.values()])
        with server.log, server.pipe:
            reason = f"its fork server {ending}\n{output.summarize_log(server.log)}"
        return [WorkerExited(worker, -signal.SIGKILL, reason) for worker in server.workers]
