"""Starting and stopping a node's workers, through their templates, and hearing of their deaths."""

import collections
import contextlib
import multiprocessing
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tunepool.protocol.messages import StartWorker, WorkerExited
from tunepool.protocol.startup import NodeStartup
from tunepool.protocol.types import digest
from tunepool.runtime.host import env
from tunepool.runtime.host.files import own_folder
from tunepool.runtime.host.processes import adopt_orphans, describe_exit
from tunepool.worker.assignment import Assignment, Kind
from tunepool.worker.node import host, output, reaping


class _TemplateProcess:
    def __init__(self, kind: Kind, scratch: str) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.log = output.new_log(scratch)
        self.workers: set[str] = set()
        with theirs:
            command = [
                sys.executable,
                "-u",
                "-m",
                "tunepool.worker.node.template",
                kind.value,
                str(theirs.fileno()),
            ]
            self.process = subprocess.Popen(
                command,
                env=env.for_compilers() if kind is Kind.COMPILE else None,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                cwd=scratch,  # `-m` would import a `torch.py` in the folder that the node was started in
                start_new_session=True,  # Ctrl-C is for the node to deal with
            )

    def tell(self, request: Assignment | str) -> None:
        with contextlib.suppress(ConnectionError):  # its death is dealt with when the pipe is next read
            self.pipe.send(request)


class Supervisor:
    def __init__(self, startup: NodeStartup, scratch: str) -> None:
        adopt_orphans()
        self._startup = startup
        self._scratch = scratch
        self._locks = host.lock_folder()
        self._cores = collections.deque(host.core_names())
        self._templates: dict[Kind, _TemplateProcess] = {}
        for device in startup.devices if startup.cores == 0 else (None, *startup.devices):
            self._template(Kind.of(device))

    @property
    def pipes(self) -> dict[int, Kind]:
        """The descriptors that are readable when there is something to `hear`."""
        return {template.pipe.fileno(): kind for kind, template in self._templates.items()}

    def start(self, order: StartWorker) -> None:
        own_folder(Path(self._scratch))
        kind, visible_gpu, locks = Kind.of(order.device), "", []
        if order.device is None:
            self._cores.rotate(-1)  # each worker tries another core's lock first
            locks = list(self._cores)
        elif kind is Kind.GPU:
            visible_gpu, locks = order.device.id, [order.device.id]
        paths = tuple(str(self._locks / name) for name in locks)
        endpoint, growth = self._startup.endpoint, self._startup.growth_mib << 20
        template = self._template(kind)
        template.workers.add(order.worker)
        scratch = self._scratch_of(order.worker)
        template.tell(Assignment(order.worker, endpoint, order.device, visible_gpu, paths, scratch, growth))

    def stop(self, worker: str) -> None:
        for template in self._templates.values():
            if worker in template.workers:
                template.tell(worker)

    def stop_all(self) -> None:
        for template in self._templates.values():
            for worker in template.workers:
                template.tell(worker)

    def hear(self, kind: Kind) -> list[WorkerExited]:
        template = self._templates[kind]
        try:
            report: WorkerExited = template.pipe.recv()
        except (EOFError, ConnectionError):
            reports = self._bury(self._templates.pop(kind))
        else:
            template.workers.remove(report.worker)
            reports = [report]
        for each in reports:
            shutil.rmtree(self._scratch_of(each.worker), ignore_errors=True)
        return reports

    def close(self) -> None:
        reaping.end_children()

    def _scratch_of(self, worker: str) -> str:
        return f"{self._scratch}/worker-{digest(worker)}"

    def _template(self, kind: Kind) -> _TemplateProcess:
        if kind not in self._templates:
            self._templates[kind] = _TemplateProcess(kind, self._scratch)
        return self._templates[kind]

    def _bury(self, template: _TemplateProcess) -> list[WorkerExited]:
        """A template has died, and its workers with it. The next order starts another."""
        ending = describe_exit(template.process.wait())
        reaping.end_children(keep=[other.process.pid for other in self._templates.values()])
        with template.log, template.pipe:
            reason = f"its template process {ending}\n{output.last_words(template.log)}"
        return [WorkerExited(worker, -signal.SIGKILL, reason) for worker in template.workers]
