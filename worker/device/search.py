"""One search, as a device worker holds it: checked launches, and interleaved timing."""

import functools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy
import torch

from tunepool.protocol.messages import Phase, Task, Timed
from tunepool.protocol.types import ALLOCATORS_ALIGNMENT, Blob, GuardPages, MemoryKind, OutputChecks, SamplingPlan
from tunepool.runtime.check import Check, argument_names, with_paths
from tunepool.runtime.host import env
from tunepool.runtime.payload.entries import BuiltCall, Call, Runnable, UserTimer, Work, WorkloadPayload
from tunepool.runtime.payload.tensors import unpack
from tunepool.runtime.timers import Stopwatch, WallClock
from tunepool.runtime.triton.launch import call_timer
from tunepool.worker import failures
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.checker import Checker
from tunepool.worker.device.comparison import epsilon
from tunepool.worker.device.edges import Edge, Edges
from tunepool.worker.device.graphs import Graphs
from tunepool.worker.device.patches import Patches
from tunepool.worker.device.produced import WrongResult
from tunepool.worker.device.workspace import Workspace
from tunepool.worker.post import Post

# For the formats that a binary names, dtypes that are as precise.
_FORMATS = {"tf32": torch.float16, "f16": torch.float16, "bf16": torch.bfloat16}
_FP8_PRODUCTS = torch.bfloat16  # tensor cores sum them in few bits
_QUANTILES = (0.5, 0.2, 0.8)
_QUICK_CHECK_SECONDS = 0.01
_REFERENCE_SAMPLES, _SLOW_REFERENCE_US = 5, 10_000


class LoadedSearch:
    def __init__(self, backend: Backend, workspace: Workspace, packed_brief: Blob, post: Post) -> None:
        self.workspace = workspace
        self.artifacts: dict[str, Blob] = {}
        self.formats: set[str] = set()
        self.current_job: int | None = None
        self._launched: defaultdict[int | None, dict[str, None]] = defaultdict(dict)
        self._backend, self._post = backend, post
        self._last_check_seconds = 0.0  # without the launches in it
        self._launch_seconds = 0.0  # of those in the present check
        brief: WorkloadPayload = unpack(packed_brief, workspace, workspace.tensors)
        program = brief.program
        self._shared, self._modes, self._timer = program.shared, program.modes, brief.timer
        self._stages_hook = brief.stages_hook
        workspace.views += brief.views
        self._args = list(self._make_args(program.args, brief.parameters) if callable(program.args) else program.args)
        self._work: dict[int, Work] = {}
        self._entry_tensors: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        self._stopwatches: dict[int, Stopwatch] = {}
        self._graphs = Graphs() if brief.graph else None
        self._check, self._compiled = brief.check, brief.compiled
        self._patches = Patches()
        self._callables: set[int] = set()  # the jobs that run any Python, and not just one kernel
        self._is_checking_slowly = False
        self._uses_guard_pages = not env.no_guard_pages()
        self._stream_warnings = backend.stream_warnings()  # until they are sent
        self._checker = None if self._check is None else self._make_checker(self._check, brief.parameters)

    @contextmanager
    def _as_in_the_caller(self) -> Iterator[None]:
        with self._modes.applied(), nullcontext() if self._stages_hook is None else self._stages_hook.installed():
            yield

    def _make_args(self, make: Callable[[], tuple[Any, ...]], parameters: tuple[str, ...]) -> tuple[Any, ...]:
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        with self._as_in_the_caller():
            args = make()
        if not isinstance(args, tuple | list):
            raise TypeError(f"the args function must return a tuple, not {type(args).__name__}")
        self.workspace.take_over(dict(zip(argument_names(parameters, len(args)), args, strict=False)))
        return tuple(args)

    def _make_checker(self, check: Check, parameters: tuple[str, ...]) -> Checker:
        names = argument_names(parameters, len(self._args))
        arguments = dict(zip(names, self._args, strict=False))
        checker = Checker(
            self._backend, self.workspace, with_paths(check, names), arguments, self._epsilon, self._running
        )
        if check.reference is not None:
            with self._as_in_the_caller():
                checker.use_reference(functools.partial(check.reference, *self._args))
        return checker

    def time_reference(self) -> float | None:
        """In microseconds."""
        if self._check is None or (reference := self._check.reference) is None:
            return None

        def restore() -> None:
            self.workspace.restore()
            self._backend.synchronize()

        def run_to_its_end() -> None:
            reference(*self._args)
            self._backend.synchronize()

        with self._as_in_the_caller(), self._post.setting_up():
            try:
                # A GPU's stopwatch repeats work that waits for the GPU, as a slow reference is likely to.
                if (once_us := WallClock(run_to_its_end).sample(restore)) > _SLOW_REFERENCE_US:
                    return once_us
                stopwatch = self._backend.stopwatch_of_all_streams(lambda: reference(*self._args))
                return statistics.median(stopwatch.sample(self.workspace.restore) for _ in range(_REFERENCE_SAMPLES))
            except (torch.OutOfMemoryError, MemoryError):
                return None  # its first outputs are still held, and the search needs only those

    def _epsilon(self) -> float:
        """Return the relative step of the coarsest float that the work is known to touch."""
        dtypes = {_FORMATS.get(name, _FP8_PRODUCTS) for name in self.formats}
        has_reference = self._check is not None and self._check.reference is not None
        if not self._compiled or has_reference:  # any of these may be what it computes in
            dtypes |= {view.layout.dtype for view in self.workspace.views} | {*self._modes.autocast.values()}
            dtypes |= {_FORMATS["tf32"]} if self._modes.tf32 else set()
        return epsilon(dtypes)

    def bind(self, task: Task) -> None:
        self.current_job = task.job
        self.artifacts.update(task.artifacts)
        if task.job not in self._work:
            entry: Runnable = unpack(task.entry, self.workspace, self._entry_tensors[task.job])
            self._work[task.job] = entry.bind(self._shared, self._args, self.artifacts)
            if isinstance(entry, Call | BuiltCall):
                self._callables.add(task.job)
            if self._checker is not None:
                self._checker.add(task.job, entry, self._work[task.job])

    def note_use(self, artifact: str) -> None:
        self._launched[self.current_job][artifact] = None

    def launched_by(self, job: int) -> tuple[str, ...]:
        return tuple(self._launched[job])

    def measure(self, jobs: list[int], sampling: SamplingPlan) -> Timed:
        """Every launch is on pristine inputs, and has a deadline of its own."""
        launching = self._post.launching

        def reset() -> None:
            launching()
            self.workspace.restore()

        output_checks: dict[int, OutputChecks] = {job: {} for job in jobs}
        samples: dict[int, list[float]] = {job: [] for job in jobs}
        with self._as_in_the_caller():
            checks = sampling.checks if self._check is not None else 0
            wanted = jobs[:1] if sampling.probes else jobs  # a probe's peers are launched only if it needs them
            for job in self._turns(jobs, checks, sampling) if checks else self._unvetted(wanted):
                reset()
                unsteady = {
                    name: output_check
                    for name, output_check in output_checks[job].items()
                    if not output_check.deterministic
                }
                output_checks[job] = self._vet(job) | unsteady
            if self._checker is not None and sampling.probes:
                self._refuse_if_stale(self._checker, *jobs)
            untested = {} if sampling.guard_pages is None else self._try_edges(jobs[0], sampling.guard_pages)
            stopwatches = self._stopwatches
            if self._graphs is not None and sampling.samples:  # they are not kept: there may be thousands
                stopwatches = {}
                for job in self._turns(jobs, 1, sampling):
                    reset()
                    stopwatches[job], returned = self._graphs.replayed(functools.partial(self._once, job), reset)
                    if checks and not self._compiled:  # a callable may launch a part of its work past the capture
                        output_checks[job] |= self._unsteady_in_a_replay(job, returned)
                    del returned
            for job in self._turns(jobs, sampling.samples, sampling):
                if self._timer is None:
                    samples[job].append(stopwatches[job].sample(reset))
                else:
                    reset()
                    samples[job] += self._time_with(self._timer, job, reset if self._timer.restores else launching)
        launched = tuple(map(self.launched_by, jobs))
        warnings: tuple[str, ...] = ()
        if self._callables:
            warnings, self._stream_warnings = self._stream_warnings, ()
        return Timed(tuple(map(tuple, samples.values())), tuple(output_checks.values()), launched, untested, warnings)

    def _try_edges(self, job: int, plan: GuardPages) -> dict[str, str]:
        """Launch the job against guard pages, where a stray access ends the worker. Return why any edge is untested."""
        if not self._uses_guard_pages:
            return {}
        edges = Edges(self._backend, self.workspace, [*self.workspace.tensors, *self._entry_tensors[job]], self._args)
        with self._checking(job, is_slow=True):
            reasons = {
                edge.name: self._try_edge(edge, job, plan) for edge in edges.to_try(plan, job in self._callables)
            }
        return {name: reason for name, reason in reasons.items() if reason}

    def _try_edge(self, edge: Edge, job: int, plan: GuardPages) -> str:
        """Return why the launch at this edge has shown nothing, or an empty text if the job has passed."""
        if plan.control and edge.has_zeros:
            return "most of the storage was replaced by zeros"
        try:
            self._launch_at(edge, job, plan)
            if (pages := self._backend.pages(MemoryKind.GPU)) is not None:
                pages.release()
        except Exception as error:
            if self._backend.probe() is not None:
                raise
            reason = failures.describe(error)  # it ran before the move, so it is not to blame
        else:
            return ""
        if plan.alignment < ALLOCATORS_ALIGNMENT:
            return self._try_edge(edge, job, replace(plan, alignment=ALLOCATORS_ALIGNMENT))
        return reason

    def _launch_at(self, edge: Edge, job: int, plan: GuardPages) -> None:
        self.workspace.restore()
        self._modes.set_again()
        with edge.guarded(plan), self._running(job):
            self._post.shared_state.edge = edge.name
            try:
                _once(self._work[job])
                self._backend.synchronize()
            finally:
                if self._backend.probe() is None:
                    self._post.shared_state.edge = ""

    def _refuse_if_stale(self, checker: Checker, job: int, *peers: int) -> None:
        with self._checking(job, is_slow=True):
            stale = checker.stale_outputs(job, peers)
        self.current_job = job
        if stale:
            raise WrongResult(f"{min(stale)} is handed back from an earlier call: it does not follow the inputs")

    def _unsteady_in_a_replay(self, job: int, returned: object) -> OutputChecks:
        assert self._checker is not None
        with self._checking(job):
            try:
                found = self._checker.examine_replay(job, returned)
            except WrongResult as wrong:
                raise WrongResult(f"the replay of its CUDA graph {wrong}") from None
        return {name: output_check for name, output_check in found.items() if not output_check.deterministic}

    def _unvetted(self, jobs: list[int]) -> Iterator[int]:
        for self.current_job in jobs:
            if self.current_job not in self._stopwatches:
                yield self.current_job

    def _turns(self, jobs: list[int], each: int, sampling: SamplingPlan) -> Iterator[int]:
        """Every job in turn, so that drift and neighbours affect all alike."""
        order, shuffler = list(jobs), random.Random(0)
        out_of_time = time.monotonic() + sampling.seconds * len(jobs)
        for taken in range(each):
            if taken >= sampling.at_least and time.monotonic() > out_of_time:
                return
            shuffler.shuffle(order)
            for self.current_job in order:
                if self._callables:  # the last one may have changed torch's switches
                    self._modes.set_again()
                yield self.current_job

    def _vet(self, job: int) -> OutputChecks:
        """Launch a job untimed and alone, and check it."""
        try:
            output_checks = self._checked_launch(job)
        finally:
            self._patches.confirm(job, lambda: self._launch_unchecked(job))
        if not self._stopwatches:
            with self._post.setting_up():  # a worker that has not rehearsed loads the stopwatch's own kernels
                self._backend.stopwatch(lambda: None).sample(lambda: None)
        if job not in self._stopwatches:
            stopwatch_of = self._backend.stopwatch_of_all_streams if job in self._callables else self._backend.stopwatch
            self._stopwatches[job] = stopwatch_of(functools.partial(self._once, job))
        return output_checks

    def _checked_launch(self, job: int) -> OutputChecks:
        if self._checker is not None:
            with self._checking(job, launches_first=True):
                return self._checker.examine(job, self._checker.launch(job))
        with self._running(job):
            _once(self._work[job])
            self._backend.synchronize()
        with self._checking(job):
            self.workspace.note_changes()
        return {}

    def _launch_unchecked(self, job: int) -> None:
        self.workspace.note_changes()
        self.workspace.restore()
        self._post.launching()
        # The launches that count raise the same errors, unless those come from a patch that is missing in this one.
        with suppress(BaseException):
            _once(self._work[job])
        self._backend.synchronize()
        self.workspace.note_changes()

    @contextmanager
    def _checking(self, job: int, is_slow: bool = False, launches_first: bool = False) -> Iterator[None]:
        """Keep checking out of the config's deadline. Saying so takes messages, which a quick check can spare.

        A block that `launches_first` stays under the deadline until that launch has ended, which spares two more.
        """
        is_quick = job in self._stopwatches and self._last_check_seconds < _QUICK_CHECK_SECONDS and not is_slow
        self._is_checking_slowly, self._launch_seconds = not is_quick, 0.0
        began = time.monotonic()
        if not (is_quick or launches_first):
            self._post.report(Phase.SETUP)
        try:
            yield
        finally:
            if not is_quick:
                self._post.report(Phase.RUNNING)
            self._is_checking_slowly = False
            self._last_check_seconds = time.monotonic() - began - self._launch_seconds

    @contextmanager
    def _running(self, job: int | None) -> Iterator[None]:
        """Give a checked launch the config's deadline, and its own patches. The reference goes by None."""
        if job is None:
            yield
            return
        self.current_job, began = job, time.monotonic()
        self._post.launching()
        try:
            with self._patches.of(job) if job in self._callables else nullcontext():
                yield
        except BaseException:
            self._patches.look_again(job)
            raise
        if self._is_checking_slowly:
            self._post.report(Phase.SETUP)
        self._launch_seconds += time.monotonic() - began

    def _once(self, job: int) -> object:
        if not self._patches.has_any(job):
            return _once(self._work[job])
        with self._patches.of(job):
            return _once(self._work[job])

    def _time_with(self, timer: UserTimer, job: int, before_each: Callable[[], None]) -> list[float]:
        def launch() -> None:
            before_each()
            self._once(job)

        milliseconds = call_timer(timer.do_bench, launch, _QUANTILES)
        self._backend.synchronize()
        try:
            times = [float(each) * 1000 for each in (milliseconds if numpy.iterable(milliseconds) else [milliseconds])]
        except (TypeError, ValueError):
            times = []
        if not times or numpy.isnan(times).any():
            raise TypeError(f"do_bench must return milliseconds, not {milliseconds!r}")
        return times


def _once(work: Work) -> object:
    with work() as returned:
        return returned
