"""One search, as a device worker holds it: checked launches, and interleaved timing."""

import functools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy
import torch

from tunepool.protocol.jobs import UNREADABLE, Blob, Effort, Finding, Findings
from tunepool.protocol.messages import Task, Timed
from tunepool.protocol.payload.check import Check, argument_names, ignored_names
from tunepool.protocol.payload.entries import Brief, Entry, Timer, Work, finished
from tunepool.protocol.payload.memory import unpack
from tunepool.protocol.stopwatch import Stopwatch, WallClock
from tunepool.protocol.triton.launch import call_timer
from tunepool.worker.device.backend import Backend
from tunepool.worker.device.comparison import Rules, epsilon
from tunepool.worker.device.graphs import Graphs
from tunepool.worker.device.judges import Grouping, Judge, Produced, Reference, WrongResult
from tunepool.worker.device.outputs import RETURNED, Outputs, Unreadable
from tunepool.worker.device.poison import Poison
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
        self._last_check_seconds = 0.0
        brief: Brief = unpack(packed_brief, workspace)
        program = brief.program
        self._shared, self._modes, self._timer = program.shared, program.modes, brief.timer
        self._stages_hook, self._poison = brief.stages_hook, Poison(workspace)
        workspace.views += brief.views
        self._args = self._make_args(program.args, brief.parameters) if callable(program.args) else program.args
        self._work: dict[int, Work] = {}
        self._stopwatches: dict[int, Stopwatch] = {}
        self._graphs = Graphs() if brief.graph else None
        self._check, self._compiled = brief.check, brief.compiled
        if self._check is not None:
            names = argument_names(brief.parameters, len(self._args))
            self._outputs = Outputs(workspace, ignored_names(self._check, names), self._check.compare is not None)
            self._judge = self._appoint_judge(self._check)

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

    def _appoint_judge(self, check: Check) -> Judge:
        if check.reference is None:
            return Grouping()
        try:
            with self._as_in_the_caller():
                returned = finished(self._poison.run(functools.partial(check.reference, *self._args)), "it")
            self._backend.synchronize()
            if damage := self.workspace.damage():
                raise RuntimeError(damage)
        except Exception as error:
            raise RuntimeError("the reference failed") from error
        self.workspace.note_changes()
        return Reference(Produced(self._outputs.changed(), self._outputs.returned(returned)), self._rules(check))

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
                stopwatch = self._backend.stopwatch(lambda: reference(*self._args))
                return statistics.median(stopwatch.sample(self.workspace.restore) for _ in range(_REFERENCE_SAMPLES))
            except (torch.OutOfMemoryError, MemoryError):
                return None  # its first outputs are still held, and the search needs only those

    def _rules(self, check: Check) -> Rules:
        dtypes = {_FORMATS.get(name, _FP8_PRODUCTS) for name in self.formats}
        if not self._compiled or check.reference is not None:  # any of these may be what it computes in
            dtypes |= {view.layout.dtype for view in self.workspace.views} | {*self._modes.autocast.values()}
            dtypes |= {_FORMATS["tf32"]} if self._modes.tf32 else set()
        return Rules(check, epsilon(dtypes))

    def bind(self, task: Task) -> None:
        self.current_job = task.job
        self.artifacts.update(task.artifacts)
        if task.job not in self._work:
            entry: Entry = unpack(task.entry, self.workspace)
            self._work[task.job] = entry.bind(self._shared, self._args, self.artifacts)

    def note_use(self, artifact: str) -> None:
        self._launched[self.current_job][artifact] = None

    def launched_by(self, job: int) -> tuple[str, ...]:
        return tuple(self._launched[job])

    def measure(self, jobs: list[int], effort: Effort) -> Timed:
        """Every launch is on pristine inputs, and has a deadline of its own."""
        launching = self._post.launching

        def reset() -> None:
            launching()
            self.workspace.restore()

        findings: dict[int, Findings] = {job: {} for job in jobs}
        samples: dict[int, list[float]] = {job: [] for job in jobs}
        with self._as_in_the_caller():
            checks = effort.checks if self._check is not None else 0
            for job in self._turns(jobs, checks, effort) if checks else self._unvetted(jobs):
                reset()
                unsteady = {name: finding for name, finding in findings[job].items() if not finding.steady}
                findings[job] = self._vet(job) | unsteady
            stopwatches = self._stopwatches
            if self._graphs is not None and effort.samples:  # they are not kept: there may be thousands
                stopwatches = {}
                for job in self._turns(jobs, 1, effort):
                    reset()
                    stopwatches[job], returned = self._graphs.replayed(functools.partial(_once, self._work[job]), reset)
                    if checks and not self._compiled:  # a callable may launch a part of its work past the capture
                        findings[job] |= self._unsteady_in_a_replay(job, returned)
                    del returned
            for job in self._turns(jobs, effort.samples, effort):
                if self._timer is None:
                    samples[job].append(stopwatches[job].sample(reset))
                else:
                    reset()
                    samples[job] += self._time_with(self._timer, job, reset if self._timer.restores else launching)
        return Timed(tuple(map(tuple, samples.values())), tuple(findings.values()), tuple(map(self.launched_by, jobs)))

    def _unsteady_in_a_replay(self, job: int, returned: object) -> Findings:
        assert self._check is not None
        with self._checking(job):
            try:
                found = self._examine(job, returned, self._check)
            except WrongResult as wrong:
                raise WrongResult(f"the replay of its CUDA graph {wrong}") from None
        return {name: finding for name, finding in found.items() if not finding.steady}

    def _unvetted(self, jobs: list[int]) -> Iterator[int]:
        for self.current_job in jobs:
            if self.current_job not in self._stopwatches:
                yield self.current_job

    def _turns(self, jobs: list[int], each: int, effort: Effort) -> Iterator[int]:
        """Every job in turn, so that drift and neighbours affect all alike."""
        order, shuffler = list(jobs), random.Random(0)
        out_of_time = time.monotonic() + effort.seconds * len(jobs)
        for taken in range(each):
            if taken >= effort.at_least and time.monotonic() > out_of_time:
                return
            shuffler.shuffle(order)
            for self.current_job in order:
                yield self.current_job

    def _vet(self, job: int) -> Findings:
        """One untimed launch, alone, and checked."""
        with ExitStack() as stack:

            def launch() -> object:
                return stack.enter_context(self._work[job]())

            returned = launch() if self._check is None else self._poison.run(launch)
            self._backend.synchronize()
            with self._checking(job):
                self.workspace.note_changes()
                findings = {} if self._check is None else self._examine(job, returned, self._check)
        if not self._stopwatches:
            with self._post.setting_up():  # a worker that has not rehearsed loads the stopwatch's own kernels
                self._backend.stopwatch(lambda: None).sample(lambda: None)
        if job not in self._stopwatches:
            self._stopwatches[job] = self._backend.stopwatch(lambda: _once(self._work[job]))
        return findings

    @contextmanager
    def _checking(self, job: int) -> Iterator[None]:
        """The config's deadline is not for checking. Saying so takes two messages, which a quick check can spare."""
        quick = job in self._stopwatches and self._last_check_seconds < _QUICK_CHECK_SECONDS
        with nullcontext() if quick else self._post.setting_up():
            began = time.monotonic()
            yield
            self._last_check_seconds = time.monotonic() - began

    def _examine(self, job: int, returned: object, check: Check) -> Findings:
        changed, unreadable = self._outputs.changed(), {}
        try:
            values = self._outputs.returned(returned)
        except Unreadable as error:
            values, unreadable = {}, {RETURNED: Finding(UNREADABLE, difference=str(error))}
        findings = self._judge.judge(job, Produced(changed, values), self._rules(check))
        if self._outputs.others_are_zeros(changed):
            findings = {name: replace(finding, telling=False) for name, finding in findings.items()}
        return findings | unreadable

    def _time_with(self, timer: Timer, job: int, before_each: Callable[[], None]) -> list[float]:
        def launch() -> None:
            before_each()
            _once(self._work[job])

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
