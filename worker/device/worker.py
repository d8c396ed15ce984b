"""The device worker: runs candidates on its copies of the inputs, and says what went wrong."""

import functools
import gc
import sys
from typing import TYPE_CHECKING, NoReturn

import torch

from tunepool.protocol.messages import (
    CompileWanted,
    ContentsWanted,
    Failed,
    Fatal,
    Load,
    Message,
    Phase,
    Ready,
    Release,
    Run,
)
from tunepool.protocol.types import Device, MemoryKind, Outcome, Status
from tunepool.worker import failures
from tunepool.worker.assignment import Assignment
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.comparison import BrokenCompare
from tunepool.worker.device.cpu import CpuBackend
from tunepool.worker.device.graphs import SpoiledCapture
from tunepool.worker.device.produced import WrongResult
from tunepool.worker.device.rehearsal import rehearse
from tunepool.worker.device.search import LoadedSearch
from tunepool.worker.device.workspace import Workspace
from tunepool.worker.post import Post
from tunepool.worker.shared_state import SharedState

if TYPE_CHECKING:
    from tunepool.runtime.triton.load import Interceptor


def warm_up(gpu: bool) -> None:
    # A cpu worker imports Triton only once it knows whether the client interprets.
    if gpu:
        import tunepool.worker.device.cuda  # noqa: F401
        from tunepool.runtime.triton import load

        load.warm_up()


def run(assignment: Assignment, state: SharedState) -> NoReturn:
    assert assignment.device is not None
    backend = _open(assignment.device)
    post = Post(assignment, state)
    chore = None if assignment.device.target is None else functools.partial(rehearse, backend, MemoryKind.GPU)
    post.serve(Ready(backend.memory_short()), DeviceWorker(backend, post).handle, chore, backend.state)


def _open(device: Device) -> Backend:
    if device.target is None:
        return CpuBackend()
    from tunepool.worker.device.cuda import CudaBackend

    return CudaBackend(device)


class DeviceWorker:
    def __init__(self, backend: Backend, post: Post) -> None:
        self._backend = backend
        self._post = post
        self._searches: dict[str, LoadedSearch] = {}
        self._last_run: str | None = None
        self._interceptor: Interceptor | None = None

    def handle(self, order: Message) -> Message | None:
        if isinstance(order, Load):
            return self._load(order)
        if isinstance(order, Run):
            return self._run(order)
        if isinstance(order, Release):
            self._searches.pop(order.search, None)
            self._intercept_triton(None)
            gc.collect()
            self._backend.give_memory_back()
        return None

    def _load(self, order: Load) -> Message:
        self._post.adopt(order.environment)
        with self._post.turn():
            self._post.report(Phase.SETUP)
            try:
                copies = Workspace(self._backend)
                if not copies.fill(order.regions, order.contents):
                    return ContentsWanted(order.search)
                self._intercept_triton(None)  # arguments that are made here may take kernels to make
                search = self._searches[order.search] = LoadedSearch(self._backend, copies, order.program, self._post)
                reference_us = search.time_reference() if order.times_reference else None
                self._backend.synchronize()
            except (Exception, SystemExit) as error:
                self._searches.pop(order.search, None)
                self._give_up_if_dead(None)
                return Failed(failures.outcome_of(error, Status.ERROR))
        return Ready(self._backend.memory_short(), reference_us)

    def _run(self, order: Run) -> Message:
        search = self._searches[order.search]
        try:
            for task in order.tasks:
                search.bind(task)
        except Exception as error:
            return Failed(failures.outcome_of(error, Status.ERROR), search.current_job)
        self._intercept_triton(search)
        with self._post.turn():
            if self._last_run not in (None, order.search) and (damage := search.workspace.damage()):
                self._post.give_up(Fatal(Outcome(Status.ERROR, f"in another search: {damage}")))
            self._last_run = order.search
            answer = self._measure(search, order)
            self._post.report(Phase.SETUP)
            if damage := search.workspace.damage():
                self._post.give_up(Fatal(Outcome(Status.OUT_OF_BOUNDS, damage)))
            try:
                search.workspace.note_changes()
            except (torch.OutOfMemoryError, MemoryError):
                self._post.is_spent = True  # without room for a large input's pristine bytes, it cannot restore them
        return answer

    def _measure(self, search: LoadedSearch, order: Run) -> Message:
        try:
            return search.measure([task.job for task in order.tasks], order.sampling)
        except WrongResult as wrong:
            return Failed(Outcome(Status.WRONG_RESULT, str(wrong)), search.current_job)
        except BaseException as error:
            self._give_up_if_dead(search.current_job)
            assert search.current_job is not None
            if isinstance(error, BrokenCompare):
                return Failed(failures.outcome_of(error, Status.ERROR), search.current_job, ends_search=True)
            self._post.is_spent |= isinstance(error, SpoiledCapture)
            if self._interceptor is not None and (task := self._interceptor.missing(error)):
                return CompileWanted(search.current_job, task, search.launched_by(search.current_job))
            return Failed(failures.outcome_of(error, Status.ERROR), search.current_job)

    def _give_up_if_dead(self, job: int | None) -> None:
        if (fault := self._backend.probe()) is not None:
            self._post.give_up(Fatal(fault, job))

    def _intercept_triton(self, search: LoadedSearch | None) -> None:
        if self._interceptor is None and "triton" in sys.modules:
            from tunepool.runtime.triton.load import Interceptor

            self._interceptor = Interceptor(self._post.setting_up)
        if self._interceptor is not None:
            self._interceptor.artifacts = None if search is None else search.artifacts
            self._interceptor.formats = set() if search is None else search.formats
            self._interceptor.on_use = (lambda artifact: None) if search is None else search.note_use
