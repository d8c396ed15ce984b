"""Every worker runs the same loop: it answers the coordinator's requests, and reports its progress on each."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NoReturn

from tunepool.protocol.messages import (
    Fatal,
    ForgetBlobs,
    Message,
    Phase,
    Progress,
    Ready,
    Release,
    RestartRequested,
    Run,
)
from tunepool.protocol.transport import Connection
from tunepool.protocol.types import Blob, Environment
from tunepool.runtime.host import env
from tunepool.runtime.host.files import own_folder
from tunepool.runtime.host.processes import INTERNAL_ERROR
from tunepool.runtime.payload.user_code import is_local, sent_modules
from tunepool.worker.health import MemoryWatchdog, StateWatchdog
from tunepool.worker.node.output import REQUEST_MARK
from tunepool.worker.spec import SharedState, WorkerSpec

_LOCK_POLL_SECONDS = 0.002
_PROGRESS_SECONDS = 0.02
_IDLE_SECONDS = 0.02  # longer than the wait between two requests of a busy search

# An IdleTask runs while no request waits. It is given a test of whether one does, and returns whether it has finished.
IdleTask = Callable[[Callable[[], bool]], bool]


class DeviceLock:
    """A DeviceLock reserves a GPU, or any one of the host's cores, against the other pools on this host.

    It uses plain `flock`, since it is taken for every config and `filelock` is too slow for that.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        """Make a lock that is held by locking any one of the files. If there are none, it is always free."""
        self._paths = [Path(path) for path in paths]
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        for path in self._paths:
            own_folder(path.parent)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
            else:
                self._descriptor = descriptor
                return True
        return not self._paths

    def acquire(self) -> None:
        while not self.try_acquire():
            time.sleep(_LOCK_POLL_SECONDS * len(self._paths))

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # closing is not enough if the tuned code has forked
            os.close(self._descriptor)
            self._descriptor = None


class WorkerLoop:
    """A WorkerLoop is a worker's connection to the coordinator, and the loop that answers its requests.

    Each report of a `Phase` restarts the coordinator's clock, with the deadline that belongs to that phase.
    """

    def __init__(self, spec: WorkerSpec, state: SharedState) -> None:
        self.shared_state = state
        self._connection = Connection(spec.endpoint, spec.name)
        self._stderr = os.dup(sys.stderr.fileno())  # the code being tuned may close or replace the stream
        self._growth_bytes = spec.growth_bytes
        self._is_private = spec.endpoint.private
        self._host_variables = {} if self._is_private else env.host_variables()
        self._compiler_files: dict[str, Blob] = {}  # by alias
        self._lock = DeviceLock(spec.locks)
        self._modules_at_start = set(sys.modules)
        self._needs_restart = False
        self.may_have_run_user_code = True  # a handler clears this to skip the StateWatchdog for one request
        self._phase = Phase.SETUP
        self._reported_at = 0.0

    def serve(
        self,
        greeting: Ready,
        handle: Callable[[Message], Message | None],
        idle_task: IdleTask | None = None,
        device_state: Callable[[], object] = lambda: None,
    ) -> NoReturn:
        """Answer requests until the worker is killed. If one changes `device_state()`, ask to be replaced."""
        memory_watchdog = MemoryWatchdog(self._growth_bytes)
        state_watchdog = StateWatchdog(device_state)
        self.send(greeting)
        while True:
            if idle_task is not None and not self._connection.has_input(_IDLE_SECONDS):
                with memory_watchdog.not_counting():
                    if idle_task(self._connection.has_input):
                        idle_task = None
            request = self._connection.receive(None if idle_task is None else 0)
            if request is None:
                continue
            os.write(self._stderr, REQUEST_MARK)
            if isinstance(request, Run):
                self.shared_state.count_run()
            self.may_have_run_user_code = True
            answer = handle(request)
            if self.may_have_run_user_code and state_watchdog.has_changed_after(request):
                self.request_restart()
            if self._needs_restart:
                idle_task = None
            if memory_watchdog.is_over_limit_after(request) or self._needs_restart:
                self.send(RestartRequested())
            if answer is not None:
                self.send(answer)
            if isinstance(request, Release):
                self.send(ForgetBlobs())
                self._forget_local_modules()
            del request, answer  # they may hold gigabytes

    def adopt(self, environment: Environment) -> None:
        """Take over a client's variables, modules, import path and working directory, in order to run its code."""
        env.adopt(self._host_variables | environment.variables | environment.settings)
        if environment.modules is not None:
            sent_modules.use(environment.modules)
        if self._is_private:
            sys.path[:] = dict.fromkeys([*environment.path, *sys.path])
        else:  # the node's own packages come first, since those were compared with the client's
            sys.path[:] = dict.fromkeys([*sys.path, *environment.path])
        if os.path.isdir(environment.folder) and os.access(environment.folder, os.X_OK):
            os.chdir(environment.folder)
        self._compiler_files |= environment.files
        self.set_up_triton()

    def set_up_triton(self) -> None:
        """Give Triton the client's settings and files, if it is imported. A cpu worker may import it only later."""
        if "triton" in sys.modules:
            from tunepool.runtime.triton import compiler_files
            from tunepool.runtime.triton.compile import reread_compiler_settings

            reread_compiler_settings()
            compiler_files.receive(self._compiler_files)

    def request_restart(self) -> None:
        """Ask to be replaced once the present request is answered."""
        self._needs_restart = True

    def give_up(self, report: Fatal) -> NoReturn:
        """Send the report, and wait to be killed. Any lock stays held: nobody should time beside this context."""
        self.send(report)
        while True:
            signal.pause()

    def report(self, phase: Phase) -> None:
        self.send(Progress(phase))
        self._phase = phase
        self._reported_at = time.monotonic()

    def report_launch(self) -> None:
        """Give the next launch a deadline of its own, unless the last report is recent enough for that."""
        if self._phase is not Phase.RUNNING or time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self.report(Phase.RUNNING)

    def setting_up(self) -> AbstractContextManager[None]:
        """Keep the block out of the config's deadline."""
        return self._in_phase(Phase.SETUP)

    def waiting(self) -> AbstractContextManager[None]:
        """Have no deadline within the block, which waits for a worker that has its own."""
        return self._in_phase(Phase.WAITING)

    @contextmanager
    def _in_phase(self, phase: Phase) -> Iterator[None]:
        before = self._phase
        self.report(phase)
        try:
            yield
        finally:
            self.report(before)

    @contextmanager
    def device_locked(self) -> Iterator[None]:
        """Hold the worker's DeviceLock within the block. The deadline starts once it is held."""
        if not self._lock.try_acquire():
            self.report(Phase.WAITING)
            self._lock.acquire()
        try:
            self.report(Phase.RUNNING)
            yield
        finally:
            self._lock.release()

    def send(self, message: Message) -> None:
        """Send the coordinator a message, or end the worker if that fails."""
        try:
            self._connection.send(message)
        except ConnectionError as error:  # if it were raised during a launch, it would look like the config's own
            os.write(self._stderr, f"{error}\n".encode())
            os._exit(INTERNAL_ERROR)

    def _forget_local_modules(self) -> None:
        """Drop the user's modules that were imported here, since they may be edited before the next search."""
        for name in [name for name in sys.modules.keys() - self._modules_at_start if is_local(name)]:
            del sys.modules[name]
