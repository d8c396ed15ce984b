"""A fork server does a worker's imports once, never touches CUDA, and is the parent of the workers that it forks.

Its link to the node is a pipe, because a process that holds a ZeroMQ context cannot safely fork.
"""

import faulthandler
import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import NoReturn

import psutil

from tunepool.protocol.messages import WorkerExited
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import (
    FROZEN_SECONDS,
    INTERNAL_ERROR,
    LONGEST_GAP,
    ConditionTimer,
    adopt_orphans,
    die_with_parent,
    watch_for_pauses,
)
from tunepool.runtime.triton.background import preparing_triton
from tunepool.worker.node import output, reaping
from tunepool.worker.spec import SharedState, WorkerKind, WorkerSpec


@dataclass
class _Child:
    """A _Child is what the server knows of one of its workers."""

    name: str
    printed: output.WorkerOutput
    state: SharedState
    frozen: bool = False  # it was killed while a signal had it stopped
    stopped_for: ConditionTimer = field(default_factory=ConditionTimer)


def _import_worker(kind: WorkerKind) -> Callable[[WorkerSpec, SharedState], NoReturn]:
    """Import all that this kind of worker needs, and return its main function."""
    if kind is WorkerKind.COMPILE:
        from tunepool.worker import compile as compile_worker

        compile_worker.preload()
        return compile_worker.run
    with preparing_triton() if kind is WorkerKind.GPU else nullcontext():
        from tunepool.worker.device import worker as device_worker

        if kind is WorkerKind.GPU:
            device_worker.preload_for_gpu()
    return device_worker.run


class ForkServer:
    """A ForkServer starts workers of one kind, drains their output, and reports their exits to the node."""

    def __init__(self, kind: WorkerKind, node: Connection) -> None:
        gc.disable()  # collections take a sixth of the time of importing torch
        self._run_worker = _import_worker(kind)
        self._node = node
        self._children: dict[int, _Child] = {}
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(self._wakeup_writer)
        gc.freeze()  # a worker's collections then leave the imports' pages shared
        gc.enable()

    def serve(self) -> None:
        """Fork a worker for each WorkerSpec and kill one for each name, until the node is gone."""
        any_is_stopped = False
        while True:
            pipes = {child.printed.reader: child.printed for child in self._children.values() if child.printed.is_open}
            ready = wait([self._node, self._wakeup, *pipes], LONGEST_GAP if any_is_stopped else None)
            for descriptor, printed in pipes.items():
                if descriptor in ready:
                    printed.read()
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._reap()
            if any_is_stopped or self._wakeup in ready:  # a stop raises SIGCHLD too
                any_is_stopped = self._kill_frozen()
            if self._node in ready:
                request = self._node.recv()
                if isinstance(request, WorkerSpec):
                    self._fork(request)
                else:
                    self._kill(request)

    def _fork(self, spec: WorkerSpec) -> None:
        printed = output.WorkerOutput()
        state = SharedState()
        server_pid = os.getpid()
        pid = os.fork()
        if pid:
            os.close(printed.writer)
            self._children[pid] = _Child(spec.name, printed, state)
            return
        try:
            self._detach_from_server(server_pid, printed)
            env.become_worker(spec.visible_gpu, spec.scratch)
            self._run_worker(spec, state)
        except ConnectionError as error:
            print(error, file=sys.stderr)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(INTERNAL_ERROR)

    def _detach_from_server(self, server_pid: int, printed: output.WorkerOutput) -> None:
        """Give a new worker its own process group, signals and output, and close the server's descriptors."""
        os.setpgid(0, 0)
        die_with_parent(server_pid)
        watch_for_pauses()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(printed.writer, stream.fileno())
        self._node.close()
        siblings = (child.printed.reader for child in self._children.values())
        for descriptor in (self._wakeup, self._wakeup_writer, printed.reader, printed.writer, *siblings):
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file per bad config is slow and large
        faulthandler.enable(all_threads=False)

    def _kill(self, name: str) -> None:
        for pid, child in self._children.items():
            if child.name == name:
                child.frozen = child.frozen or _is_stopped(pid)
                reaping.kill_group(pid)

    def _kill_frozen(self) -> bool:
        """Kill the workers that have stayed stopped for too long, and return whether any worker is stopped.

        The coordinator's deadline would not do: the phase that a worker has last reported may have a long one, or none.
        """
        stopped = set(filter(_is_stopped, self._children))
        for pid, child in self._children.items():
            if child.stopped_for.seconds(pid in stopped) > FROZEN_SECONDS:
                self._kill(child.name)
        return bool(stopped)

    def _reap(self) -> None:
        """Report each worker that has exited, after killing all that it had started."""
        ended = []
        for pid in list(self._children):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                child = self._children.pop(pid)
                # A worker that someone had frozen did not miss its deadline by itself.
                returncode = -signal.SIGSTOP if child.frozen else os.waitstatus_to_exitcode(status)
                ended.append((child, int(returncode)))
        if ended:
            reaping.end_children(keep=self._children)
        for child, returncode in ended:
            printed = child.printed.finish()
            self._node.send(WorkerExited(child.name, returncode, printed, child.state.runs, child.state.edge))


def _is_stopped(pid: int) -> bool:
    return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def main() -> None:
    kind = WorkerKind(sys.argv[1])
    descriptor = int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    if kind is not WorkerKind.CPU:
        env.stop_interpreting()
    adopt_orphans()
    server = ForkServer(kind, Connection(descriptor))
    try:
        server.serve()
    except (EOFError, ConnectionError):
        sys.exit("the node is gone")
    finally:
        reaping.end_children()


if __name__ == "__main__":
    main()
