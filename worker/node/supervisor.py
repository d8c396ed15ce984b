"""The node: starts and stops workers for the coordinator, and reports their deaths."""

import collections
import contextlib
import multiprocessing
import signal
import subprocess
import sys
import uuid

import zmq

from tunepool.protocol.jobs import Device
from tunepool.protocol.lifetime import POLL_SECONDS, Lifetime, adopt_orphans, describe_exit
from tunepool.protocol.messages import NodeJoined, StartWorker, StopWorker, WorkerExited
from tunepool.protocol.transport import Connection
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
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=self.log, stderr=self.log)

    def tell(self, request: Assignment | str) -> None:
        with contextlib.suppress(ConnectionError):  # its death is dealt with when the pipe is next read
            self.pipe.send(request)


class Node:
    def __init__(self, address: str, devices: tuple[Device, ...], scratch: str) -> None:
        adopt_orphans()
        self._address = address
        self._scratch = scratch
        self._locks = host.lock_folder()
        self._cores = collections.deque(host.core_names())
        self._templates: dict[Kind, _TemplateProcess] = {}
        for device in (None, *devices):
            self._template(Kind.of(device))
        self._coordinator = Connection(address, f"node-{uuid.uuid4().hex}")
        self._coordinator.send(NodeJoined(devices, host.usable_cores()))

    def serve(self, lifetime: Lifetime) -> None:
        while not lifetime.over:
            pipes = {template.pipe.fileno(): kind for kind, template in self._templates.items()}
            poller = zmq.Poller()
            for source in (self._coordinator.socket, *pipes):
                poller.register(source, zmq.POLLIN)
            for source, _ in poller.poll(int(POLL_SECONDS * 1000)):
                if source in pipes:
                    self._hear(pipes[source])
            while (order := self._coordinator.receive(0)) is not None:
                if isinstance(order, StartWorker):
                    self._start(order)
                elif isinstance(order, StopWorker):
                    self._stop(order.worker)

    def close(self) -> None:
        reaping.end_children()
        self._coordinator.close()

    def _template(self, kind: Kind) -> _TemplateProcess:
        if kind not in self._templates:
            self._templates[kind] = _TemplateProcess(kind, self._scratch)
        return self._templates[kind]

    def _start(self, order: StartWorker) -> None:
        kind, visible_gpu, locks = Kind.of(order.device), "", []
        if order.device is None:
            self._cores.rotate(-1)  # each worker tries another core's lock first
            locks = list(self._cores)
        elif kind is Kind.GPU:
            visible_gpu, locks = order.device.id, [order.device.id]
        paths = tuple(str(self._locks / name) for name in locks)
        template = self._template(kind)
        template.workers.add(order.worker)
        template.tell(Assignment(order.worker, self._address, order.device, visible_gpu, paths, self._scratch))

    def _stop(self, worker: str) -> None:
        for template in self._templates.values():
            if worker in template.workers:
                template.tell(worker)

    def _hear(self, kind: Kind) -> None:
        template = self._templates[kind]
        try:
            report: WorkerExited = template.pipe.recv()
        except (EOFError, ConnectionError):
            self._bury(self._templates.pop(kind))
        else:
            template.workers.remove(report.worker)
            self._coordinator.send(report)

    def _bury(self, template: _TemplateProcess) -> None:
        """A template has died, and its workers with it. The next order starts another."""
        ending = describe_exit(template.process.wait())
        reaping.end_children(keep=[other.process.pid for other in self._templates.values()])
        with template.log, template.pipe:
            reason = f"its template process {ending}\n{output.last_words(template.log)}"
        for worker in template.workers:
            self._coordinator.send(WorkerExited(worker, -signal.SIGKILL, reason))
