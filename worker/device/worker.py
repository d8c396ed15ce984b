"""A device worker loads searches, runs their jobs on its copies of the inputs, and reports what went wrong."""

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
    Timed,
)
from tunepool.protocol.types import Device, MemoryKind, Outcome, Status
from tunepool.runtime.backends.base import Backend
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.runtime.timers import BrokenCapture
from tunepool.worker import errors
from tunepool.worker.device.checks.base import WrongResult
from tunepool.worker.device.checks.comparison import BrokenCompare
from tunepool.worker.device.search import LoadedSearch
from tunepool.worker.device.warmup import warm_up
from tunepool.worker.device.workspace import Workspace
from tunepool.worker.loop import WorkerLoop
from tunepool.worker.spec import SharedState, WorkerSpec

if TYPE_CHECKING:
    from tunepool.runtime.triton.load import Interceptor


def preload_for_gpu() -> None:
    """Import Triton once, in the fork server. A cpu worker must wait until it knows whether its client interprets."""
    import tunepool.runtime.backends.cuda  # noqa: F401
    from tunepool.runtime.triton import load

    load.warm_up()


def run(spec: WorkerSpec, state: SharedState) -> NoReturn:
    """Serve as a device worker until this process is killed."""
    assert spec.device is not None
    backend = _open_backend(spec.device)
    loop = WorkerLoop(spec, state)
    idle_task = functools.partial(warm_up, backend, MemoryKind.GPU) if backend.loads_kernels_lazily else None
    greeting = Ready(backend.is_memory_short())
    loop.serve(greeting, DeviceWorker(backend, loop).handle, idle_task, backend.global_state)


def _open_backend(device: Device) -> Backend:
    if device.target is None:
        return CpuBackend()
    from tunepool.runtime.backends.cuda import CudaBackend

    return CudaBackend(device)


class DeviceWorker:
    """A DeviceWorker holds the searches that are loaded on one device, and turns each request into its answer."""

    def __init__(self, backend: Backend, loop: WorkerLoop) -> None:
        self._backend = backend
        self._loop = loop
        self._searches: dict[str, LoadedSearch] = {}
        self._last_run: str | None = None  # the search of the last Run request
        self._interceptor: Interceptor | None = None

    def handle(self, request: Message) -> Message | None:
        if isinstance(request, Load):
            return self._load(request)
        if isinstance(request, Run):
            return self._run(request)
        if isinstance(request, Release):
            self._release(request)
        return None

    def _load(self, request: Load) -> Message:
        self._loop.adopt(request.environment)
        with self._loop.device_locked():
            self._loop.report(Phase.SETUP)
            try:
                workspace = Workspace(self._backend)
                if not workspace.fill(request.regions, request.contents):
                    return ContentsWanted(request.search)
                self._intercept_triton(None)  # an `args` function or a reference may compile kernels of its own
                search = LoadedSearch(self._backend, workspace, request.program, self._loop)
                self._searches[request.search] = search
                reference_us = search.time_reference() if request.times_reference else None
                self._backend.synchronize()
            except (Exception, SystemExit) as error:
                self._searches.pop(request.search, None)
                self._give_up_if_faulted(None)
                return Failed(errors.outcome_of(error, Status.ERROR))
        return Ready(self._backend.is_memory_short(), reference_us)

    def _run(self, request: Run) -> Message:
        search = self._searches[request.search]
        try:
            for task in request.tasks:
                search.bind(task)
        except Exception as error:
            return Failed(errors.outcome_of(error, Status.ERROR), search.current_job)
        self._loop.may_have_run_user_code = search.runs_user_code([task.job for task in request.tasks])
        self._intercept_triton(search)
        if self._interceptor is not None:
            self._interceptor.keeps_binaries = request.sampling.repeats > 0
        with self._loop.device_locked():
            if self._last_run not in (None, request.search):
                damage = search.workspace.damage()
                if damage:
                    self._loop.give_up(Fatal(Outcome(Status.ERROR, f"in another search: {damage}")))
            self._last_run = request.search
            answer = self._measure(search, request)
            self._loop.report(Phase.SETUP)
            damage = search.workspace.damage()
            if damage:
                self._loop.give_up(Fatal(Outcome(Status.OUT_OF_BOUNDS, damage)))
            try:
                # `damage` has just noted the changes to whole copies, and an audit's last repeat has noted all.
                if not (isinstance(answer, Timed) and request.sampling.repeats):
                    search.workspace.note_changed_blocks()
            except (torch.OutOfMemoryError, MemoryError):
                self._loop.request_restart()  # without room for a large input's pristine bytes, it cannot restore them
        return answer

    def _measure(self, search: LoadedSearch, request: Run) -> Message:
        try:
            return search.measure([task.job for task in request.tasks], request.sampling)
        except WrongResult as wrong:
            return Failed(Outcome(Status.WRONG_RESULT, str(wrong)), search.current_job)
        except BaseException as error:
            job = search.current_job
            self._give_up_if_faulted(job)
            assert job is not None
            if isinstance(error, BrokenCompare):
                return Failed(errors.outcome_of(error, Status.ERROR), job, ends_search=True)
            if isinstance(error, BrokenCapture):
                self._loop.request_restart()
            missing = None if self._interceptor is None else self._interceptor.missing(error)
            if missing:
                return CompileWanted(job, missing, search.launched_by(job))
            return Failed(errors.outcome_of(error, Status.ERROR), job)

    def _release(self, request: Release) -> None:
        self._searches.pop(request.search, None)
        self._intercept_triton(None)
        gc.collect()
        self._backend.release_memory()

    def _give_up_if_faulted(self, job: int | None) -> None:
        fault = self._backend.fault()
        if fault is not None:
            self._loop.give_up(Fatal(fault, job))

    def _intercept_triton(self, search: LoadedSearch | None) -> None:
        """Make Triton take its binaries from the search's artifacts. Given None, it compiles as usual."""
        if self._interceptor is None:
            if "triton" not in sys.modules:
                return
            from tunepool.runtime.triton.load import Interceptor

            self._loop.set_up_triton()
            self._interceptor = Interceptor(self._loop.setting_up)
        if search is None:
            self._interceptor.artifacts = None
            self._interceptor.formats = set()
            self._interceptor.on_use = lambda artifact: None
        else:
            self._interceptor.artifacts = search.artifacts
            self._interceptor.formats = search.formats
            self._interceptor.on_use = search.note_use
