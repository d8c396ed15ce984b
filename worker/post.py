"""What every worker does: take over a client's environment, report progress, and answer orders."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from tunepool.protocol.types import Environment
from tunepool.runtime.host import env
from tunepool.runtime.host.files import own_folder
from tunepool.runtime.host.processes import INTERNAL_ERROR
from tunepool.runtime.payload.user_code import is_local, sent_modules
from tunepool.worker.assignment import Assignment
from tunepool.worker.growth import Growth
from tunepool.worker.health import Health
from tunepool.worker.node.output import ORDER_MARK
from tunepool.worker.shared_state import SharedState

_LOCK_POLL_SECONDS = 0.002
_PROGRESS_SECONDS = 0.02
_LULL_SECONDS = 0.02  # longer than the wait between two orders of a busy search

# Work for a lull. It is given a test of whether an order waits, and says whether it has finished.
Chore = Callable[[Callable[[], bool]], bool]


class Post:
    """A worker's link to the coordinator."""

    def __init__(self, assignment: Assignment, state: SharedState) -> None:
        self.is_spent = False  # it asks to be replaced after its answer
        self.shared_state = state
        self._connection = Connection(assignment.endpoint, assignment.name)
        self._output = os.dup(sys.stderr.fileno())  # the code being tuned may close or replace the stream
        self._growth_bytes = assignment.growth_bytes
        self._host_variables = {} if assignment.endpoint.private else env.host_variables()
        self._locks = [Path(path) for path in assignment.locks]
        self._modules_at_start = set(sys.modules)
        self._phase, self._reported_at = Phase.SETUP, 0.0

    def serve(
        self,
        greeting: Ready,
        handle: Callable[[Message], Message | None],
        chore: Chore | None,
        device_state: Callable[[], object] = lambda: None,
    ) -> NoReturn:
        """Answer orders until the worker is killed. If one changes `device_state()`, it asks to be replaced."""
        growth, health = Growth(self._growth_bytes), Health(device_state)
        self._send(greeting)
        while True:
            if chore is not None and not self._connection.has_input(_LULL_SECONDS):
                with growth.excused():
                    chore = None if chore(self._connection.has_input) else chore
            if (order := self._connection.receive(None if chore is None else 0)) is None:
                continue
            os.write(self._output, ORDER_MARK)
            if isinstance(order, Run):
                self.shared_state.count_run()
            answer = handle(order)
            self.is_spent |= health.is_spoiled_after(order)
            if self.is_spent:
                chore = None
            if growth.is_excessive_after(order) or self.is_spent:
                self._send(RestartRequested())
            if answer is not None:
                self._send(answer)
            if isinstance(order, Release):
                self._send(ForgetBlobs())
                self._forget_local_modules()
            del order, answer  # they may hold gigabytes

    def adopt(self, environment: Environment) -> None:
        env.adopt(self._host_variables | environment.variables | environment.settings)
        if environment.modules is not None:
            sent_modules.use(environment.modules)
        sys.path[:] = dict.fromkeys([*environment.path, *sys.path])
        if os.path.isdir(environment.folder) and os.access(environment.folder, os.X_OK):
            os.chdir(environment.folder)
        if (triton := sys.modules.get("triton")) is not None:
            from tunepool.runtime.triton.compile import adopt_ptxas_options

            triton.knobs.refresh_knobs()
            adopt_ptxas_options()

    def give_up(self, report: Fatal) -> NoReturn:
        """Wait to be stopped, still holding any lock: nobody should time while this context lingers."""
        self._send(report)
        while True:
            signal.pause()

    def report(self, phase: Phase) -> None:
        self._send(Progress(phase))
        self._phase, self._reported_at = phase, time.monotonic()

    def launching(self) -> None:
        """Give the next launch a deadline of its own."""
        if self._phase is not Phase.RUNNING or time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self.report(Phase.RUNNING)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        before = self._phase
        self.report(Phase.SETUP)
        try:
            yield
        finally:
            self.report(before)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold the GPU, or one of the host's cores, against other pools. The deadline starts once it is held."""
        lock = _take_one(self._locks)
        if self._locks and lock is None:
            self.report(Phase.WAITING)
            while (lock := _take_one(self._locks)) is None:
                time.sleep(_LOCK_POLL_SECONDS * len(self._locks))
        try:
            self.report(Phase.RUNNING)
            yield
        finally:
            if lock is not None:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the tuned code has forked
                os.close(lock)

    def _send(self, message: Message) -> None:
        try:
            self._connection.send(message)
        except ConnectionError as error:  # raised amid a launch, it would pass for the config's own
            os.write(self._output, f"{error}\n".encode())
            os._exit(INTERNAL_ERROR)

    def _forget_local_modules(self) -> None:
        """A module that the user's code imported here may have been edited by the next search."""
        for name in [name for name in sys.modules.keys() - self._modules_at_start if is_local(name)]:
            del sys.modules[name]


def _take_one(locks: Sequence[Path]) -> int | None:
    """The descriptor of a lock that was free. Every config takes one, and `filelock` is too slow for that."""
    for path in locks:
        own_folder(path.parent)
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            return lock
    return None
