"""A device worker's part of one search is to check its jobs and to take their samples."""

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
from tunepool.runtime.backends.base import Backend
from tunepool.runtime.check import Check, argument_names, with_paths
from tunepool.runtime.host import env
from tunepool.runtime.payload.entries import BuiltCall, Call, Runnable, Work, WorkloadPayload
from tunepool.runtime.payload.library_call import LibraryCall
from tunepool.runtime.payload.tensors import unpack
from tunepool.runtime.timers import DoBenchTimer, GraphCapturer, GraphTimer, Launch, LaunchTimer, Timer, WallClockTimer
from tunepool.runtime.triton.specialized import BinaryLaunch
from tunepool.worker import errors
from tunepool.worker.device.checks.base import WrongResult
from tunepool.worker.device.checks.comparison import epsilon
from tunepool.worker.device.checks.probes import PeersWanted
from tunepool.worker.device.checks.runner import CheckRunner
from tunepool.worker.device.guard_pages import Edge, Edges, Side
from tunepool.worker.device.patches import Patches
from tunepool.worker.device.workspace import Workspace
from tunepool.worker.loop import WorkerLoop

# This maps each format that a binary's instructions name to a dtype that is as precise.
_FORMATS = {"tf32": torch.float16, "f16": torch.float16, "bf16": torch.bfloat16}
_FP8_PRODUCTS = torch.bfloat16  # tensor cores sum them in few bits
_ALL_EDGES = "beside any of its storages"
_QUICK_CHECK_SECONDS = 0.01
# Kernels this quick have their samples taken in bursts. A whole burst is far within any config's deadline.
_QUICK_KERNEL_US = 3000
LONGEST_BURST = 5
_REFERENCE_SAMPLES = 5
_SLOW_REFERENCE_US = 10_000

# A MakeTimer is given a job's launch, and whether the job is a callable, which may use any stream.
MakeTimer = Callable[[Launch, bool], Timer]


def _choose_timer(payload: WorkloadPayload, backend: Backend, loop: WorkerLoop) -> MakeTimer:
    """Return the function that makes the timer of each job of a search."""
    user_timer = payload.timer
    if user_timer is not None:
        return lambda launch, is_callable: DoBenchTimer(launch, user_timer, loop.report_launch, backend.synchronize)
    if payload.graph:
        capturer = GraphCapturer()
        return lambda launch, is_callable: GraphTimer(launch, capturer)
    return lambda launch, is_callable: backend.all_streams_timer(launch) if is_callable else backend.timer(launch)


class LoadedSearch:
    """A LoadedSearch is one search as a device worker holds it: its inputs, and the jobs that it has been sent.

    Every launch is on pristine inputs, and has a deadline of its own.
    """

    def __init__(self, backend: Backend, workspace: Workspace, packed_payload: Blob, loop: WorkerLoop) -> None:
        self.workspace = workspace
        self.artifacts: dict[str, Blob] = {}
        self.formats: set[str] = set()  # the float formats in the instructions of the kernels that have run
        self.current_job: int | None = None  # any failure is blamed on this job
        self._backend = backend
        self._loop = loop

        self._work: dict[int, Work] = {}
        self._timers: dict[int, Timer] = {}  # a job gets one once it has passed its first checked launch
        self._callables: set[int] = set()  # the jobs that run any Python, and not just one kernel
        self._library_calls: set[int] = set()  # these jobs are not checked
        self._binary_launches: set[int] = set()  # these jobs launch one binary, and run none of the user's Python
        self._estimates_us: dict[int, float] = {}  # each job's latest median, or else the time of its first check
        self._job_tensors: defaultdict[int, list[torch.Tensor]] = defaultdict(list)  # those in each job's own entry
        self._shared_tensors: dict[object, torch.Tensor] = {}  # the inputs of all binary launches
        self._launched: defaultdict[int | None, dict[str, None]] = defaultdict(dict)  # each job's artifacts, in order
        self._patches = Patches()

        self._in_slow_check = False
        self._last_check_seconds = 0.0  # without the launches in that check
        self._launch_seconds = 0.0  # the launches of the present check have taken this long

        payload: WorkloadPayload = unpack(packed_payload, workspace, workspace.tensors)
        self._shared = payload.program.shared
        self._modes = payload.program.modes
        self._stages_hook = payload.stages_hook
        self._check = payload.check
        self._is_one_binary = payload.compiled
        has_compare = payload.check is not None and payload.check.compare is not None
        self._calls_users_functions = has_compare or payload.timer is not None
        workspace.views += payload.views
        args = payload.program.args
        self._args = list(self._make_args(args, payload.parameters) if callable(args) else args)
        self._make_timer = _choose_timer(payload, backend, loop)
        self._uses_guard_pages = not env.no_guard_pages()
        self._unsent_warnings = backend.stream_warnings()
        self._runner = None if self._check is None else self._make_runner(self._check, payload.parameters)

    # Loading.

    @contextmanager
    def _callers_modes(self) -> Iterator[None]:
        """Apply the caller's torch modes, and its hook into Triton's compiler, within the block."""
        hooked = nullcontext() if self._stages_hook is None else self._stages_hook.installed()
        with self._modes.applied(), hooked:
            yield

    def _make_args(self, make: Callable[[], tuple[Any, ...]], parameters: tuple[str, ...]) -> tuple[Any, ...]:
        """Call the user's `args` function, with the same seeds in every worker."""
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        with self._callers_modes():
            args = make()
        if not isinstance(args, tuple | list):
            raise TypeError(f"the args function must return a tuple, not {type(args).__name__}")
        names = argument_names(parameters, len(args))
        self.workspace.take_over(dict(zip(names, args, strict=False)))
        return tuple(args)

    def _make_runner(self, check: Check, parameters: tuple[str, ...]) -> CheckRunner:
        names = argument_names(parameters, len(self._args))
        runner = CheckRunner(
            self._backend,
            self.workspace,
            check=with_paths(check, names),
            arguments=dict(zip(names, self._args, strict=False)),
            epsilon=self._epsilon,
            running=self._running,
        )
        if check.reference is not None:
            with self._callers_modes():
                runner.use_reference(functools.partial(check.reference, *self._args))
        return runner

    def _epsilon(self) -> float:
        """Return the relative step of the coarsest float that the work is known to touch."""
        dtypes = {_FORMATS.get(name, _FP8_PRODUCTS) for name in self.formats}
        has_reference = self._check is not None and self._check.reference is not None
        if not self._is_one_binary or has_reference:  # the work may then compute in any of these
            dtypes.update(view.layout.dtype for view in self.workspace.views)
            dtypes.update(self._modes.autocast.values())
            if self._modes.tf32:
                dtypes.add(_FORMATS["tf32"])
        return epsilon(dtypes)

    def time_reference(self) -> float | None:
        """Return the microseconds that the reference takes, or None if there is none or it runs out of memory."""
        if self._check is None or self._check.reference is None:
            return None
        reference = self._check.reference

        def restore() -> None:
            self.workspace.restore()
            self._backend.synchronize()

        def run_to_its_end() -> None:
            reference(*self._args)
            self._backend.synchronize()

        with self._callers_modes(), self._loop.setting_up():
            try:
                # A GPU's timer repeats work that waits for the GPU, as a slow reference is likely to.
                once_us = WallClockTimer(run_to_its_end).sample(restore)
                if once_us > _SLOW_REFERENCE_US:
                    return once_us
                timer = self._backend.all_streams_timer(lambda: reference(*self._args))
                return statistics.median(timer.sample(self.workspace.restore) for _ in range(_REFERENCE_SAMPLES))
            except (torch.OutOfMemoryError, MemoryError):
                return None  # its first outputs are still held, and the search needs only those

    def bind(self, task: Task) -> None:
        """Take in the task's artifacts, and make its job ready to launch if it is new."""
        self.current_job = task.job
        self.artifacts.update(task.artifacts)
        if task.job not in self._work:
            entry: Runnable = unpack(task.entry, self.workspace, self._job_tensors[task.job], self._shared_tensors)
            self._work[task.job] = entry.bind(self._shared, self._args, self.artifacts)
            if isinstance(entry, Call | BuiltCall):
                self._callables.add(task.job)
            if isinstance(entry, BinaryLaunch):
                self._binary_launches.add(task.job)
            if isinstance(entry, LibraryCall):
                self._library_calls.add(task.job)
            elif self._runner is not None:
                self._runner.add(task.job, entry, self._work[task.job])

    def note_use(self, artifact: str) -> None:
        """Record that the current job has launched the kernel in this artifact."""
        self._launched[self.current_job][artifact] = None

    def runs_user_code(self, jobs: list[int]) -> bool:
        """Return whether measuring these jobs may call any Python of the user's."""
        return self._calls_users_functions or not self._binary_launches.issuperset(jobs)

    def launched_by(self, job: int) -> tuple[str, ...]:
        return tuple(self._launched[job])

    # One batch.

    def measure(self, jobs: list[int], sampling: SamplingPlan) -> Timed:
        """Check the jobs and then time them, as the plan asks."""
        checks: dict[int, OutputChecks] = {job: {} for job in jobs}
        samples: dict[int, list[float]] = {job: [] for job in jobs}
        untested_edges: dict[str, str] = {}
        wants_peers = False
        with self._callers_modes():
            self._check_jobs(jobs, sampling, checks)
            if self._runner is not None and sampling.probes:
                self._reject_if_stale(self._runner, jobs[0], peers=jobs[1:])
            if self._runner is not None and sampling.probes_stores:
                wants_peers = not self._probe_stores(self._runner, jobs[0], peers=jobs[1:])
            if sampling.guard_pages is not None and sampling.guard_pages.at_once:
                untested_edges = self._try_all_edges_at_once(jobs, sampling.guard_pages)
            elif sampling.guard_pages is not None:
                untested_edges = self._try_edges(jobs[0], sampling.guard_pages)
            if sampling.samples:
                self._time_jobs(jobs, sampling, samples, checks)
                self._estimates_us |= {job: statistics.median(samples[job]) for job in jobs}
        return Timed(
            samples=tuple(map(tuple, samples.values())),
            output_checks=tuple(checks.values()),
            launched=tuple(map(self.launched_by, jobs)),
            untested_edges=untested_edges,
            warnings=self._take_warnings(),
            wants_peers=wants_peers,
        )

    def _check_jobs(self, jobs: list[int], sampling: SamplingPlan, checks: dict[int, OutputChecks]) -> None:
        """Give each job its checked launches, and put the results into `checks`. A new job gets at least one."""
        if self._check is not None and sampling.checks:
            order = self._interleaved(jobs, sampling.checks, sampling)
        else:
            # The peers of a probed job are launched only if the probe needs them.
            order = self._never_checked(jobs[:1] if sampling.probes or sampling.probes_stores else jobs)
        for job in order:
            self._reset()
            began = time.perf_counter()
            checks[job] = self._check_launch(job) | _nondeterministic(checks[job])
            # A screening takes the check's time as its estimate, which spares `_allows_bursts` a launch of its own.
            if 0 < sampling.samples <= LONGEST_BURST:
                self._estimates_us.setdefault(job, (time.perf_counter() - began) * 1e6)
            if self._runner is None or job in self._library_calls:
                continue
            if sampling.repeats:
                checks[job] = self._repeat(self._runner, job, iter(range(sampling.repeats)), checks[job])
            elif len(jobs) == 1 and sampling.checks > 1 and job not in self._callables:
                checks[job] = self._repeat(self._runner, job, order, checks[job])  # this takes all its other turns

    def _time_jobs(
        self, jobs: list[int], sampling: SamplingPlan, samples: dict[int, list[float]], checks: dict[int, OutputChecks]
    ) -> None:
        """Add each job's times to `samples`. If a graph's replay shows another output, add that to `checks`."""
        if all(map(self._allows_bursts, jobs)):
            self._time_in_bursts(jobs, sampling, samples)
            return

        def check_replay(job: int, returned: object) -> None:
            # A callable may launch a part of its work outside the capture.
            if self._runner is not None and sampling.checks and not self._is_one_binary:
                checks[job] |= self._check_replay(self._runner, job, returned)

        take_samples = {}
        for job in self._interleaved(jobs, 1, sampling):
            take_samples[job] = self._timers[job].prepare(self._reset, functools.partial(check_replay, job))
        for job in self._interleaved(jobs, sampling.samples, sampling):
            samples[job] += take_samples[job]()

    def _allows_bursts(self, job: int) -> bool:
        """Return whether the job's next sample may be queued while its last one still runs."""
        timer = self._timers[job]
        # The host would restore its own memory at once, under a kernel that may be reading it.
        has_host_memory = any(kind is not self._backend.own_memory for kind in self.workspace.memory_kinds)
        if job not in self._binary_launches or not isinstance(timer, LaunchTimer) or has_host_memory:
            return False
        # A burst reads slightly faster, so a worker that is new to a race must decide as the others have.
        if job not in self._estimates_us:
            self.current_job = job
            self._estimates_us[job] = timer.sample(self._reset)
        return self._estimates_us[job] < _QUICK_KERNEL_US

    def _time_in_bursts(self, jobs: list[int], sampling: SamplingPlan, samples: dict[int, list[float]]) -> None:
        """Add each job's times to `samples`. A burst has one job alone, so that a fault is known to be that job's."""
        count = max(each for each in range(1, LONGEST_BURST + 1) if sampling.samples % each == 0)
        for job in self._interleaved(jobs, sampling.samples // count, sampling):
            timer = self._timers[job]
            assert isinstance(timer, LaunchTimer)
            samples[job] += timer.burst(self._reset, count)

    def _take_warnings(self) -> tuple[str, ...]:
        """Return the backend's warnings about streams once. They matter only for callables."""
        if not self._callables:
            return ()
        warnings = self._unsent_warnings
        self._unsent_warnings = ()
        return warnings

    def _never_checked(self, jobs: list[int]) -> Iterator[int]:
        for job in jobs:
            self.current_job = job
            if job not in self._timers:
                yield job

    def _interleaved(self, jobs: list[int], rounds: int, sampling: SamplingPlan) -> Iterator[int]:
        """Yield every job once in each round, in shuffled order, so that drift and neighbours affect all alike."""
        order = list(jobs)
        shuffler = random.Random(0)
        out_of_time = time.monotonic() + sampling.seconds * len(jobs)
        for finished in range(rounds):
            if finished >= sampling.at_least and time.monotonic() > out_of_time:
                return
            shuffler.shuffle(order)
            for job in order:
                self.current_job = job
                if self._callables:  # the last one may have changed torch's switches
                    self._modes.set_again()
                yield job

    def _reset(self) -> None:
        """Give the next launch its own deadline and pristine inputs."""
        self._loop.report_launch()
        self.workspace.restore()

    def _launch_timed(self, job: int) -> object:
        if not self._patches.has_any(job):
            return _launch(self._work[job])
        with self._patches.applied(job):
            return _launch(self._work[job])

    # Checked launches.

    def _check_launch(self, job: int) -> OutputChecks:
        """Launch a job untimed and alone, and check it. After that it is ready to be timed."""
        try:
            checks = self._launch_and_compare(job)
        finally:
            self._patches.confirm(job, lambda: self._launch_unchecked(job))
        if not self._timers:
            with self._loop.setting_up():  # a worker that has not warmed up loads the timer's own kernels
                self._backend.timer(lambda: None).sample(lambda: None)
        if job not in self._timers:
            self._timers[job] = self._make_timer(functools.partial(self._launch_timed, job), job in self._callables)
        return checks

    def _launch_and_compare(self, job: int) -> OutputChecks:
        if self._runner is not None and job not in self._library_calls:
            with self._checking(job, launches_first=True):
                return self._runner.check(job, self._runner.launch(job))
        with self._running(job):
            _launch(self._work[job])
            self._backend.synchronize()
        with self._checking(job):
            self.workspace.note_changes()
        return {}

    def _repeat(self, runner: CheckRunner, job: int, launches: Iterator[int], checks: OutputChecks) -> OutputChecks:
        """Launch a job once more for each item, after a checked launch. Return its checks with any variation added.

        Most kernels give the same bits every time. Until a launch does not, it is spared the full comparison.
        """
        with self._checking(job):
            found = runner.repeat_while_exact(job, launches)
        if found is not None:
            checks = found | _nondeterministic(checks)
        for _ in launches:
            self._reset()
            checks = self._check_launch(job) | _nondeterministic(checks)
        return checks

    def _launch_unchecked(self, job: int) -> None:
        self.workspace.note_changes()
        self.workspace.restore()
        self._loop.report_launch()
        # The launches that count raise the same errors, unless those come from a patch that is missing in this one.
        with suppress(BaseException):
            _launch(self._work[job])
        self._backend.synchronize()
        self.workspace.note_changes()

    def _reject_if_stale(self, runner: CheckRunner, job: int, peers: list[int]) -> None:
        """Raise WrongResult if the job returns an earlier call's result, where a peer or the reference does not."""
        with self._checking(job, is_slow=True):
            stale = runner.stale_outputs(job, peers)
        self.current_job = job
        if stale:
            raise WrongResult(f"{min(stale)} is handed back from an earlier call: it does not follow the inputs")

    def _probe_stores(self, runner: CheckRunner, job: int, peers: list[int]) -> bool:
        """Raise WrongResult if the job has passed only because an output held the answer before its launch.

        Return False if there are no peers, and the probe cannot decide without them.
        """
        with self._checking(job, is_slow=True):
            try:
                skipped = runner.skipped_stores(job, peers)
            except PeersWanted:
                return False
        self.current_job = job
        if skipped:
            raise WrongResult(skipped)
        return True

    def _check_replay(self, runner: CheckRunner, job: int, returned: object) -> OutputChecks:
        """Return the checks of the outputs in which the replay of a job's graph differs from its launches."""
        with self._checking(job):
            try:
                checks = runner.check_replay(job, returned)
            except WrongResult as wrong:
                raise WrongResult(f"the replay of its CUDA graph {wrong}") from None
        return _nondeterministic(checks)

    # Guard pages.

    def _try_edges(self, job: int, plan: GuardPages) -> dict[str, str]:
        """Launch the job against guard pages, which end the worker if it reaches them. Return the untested edges.

        Each comes with the reason why it has shown nothing.
        """
        if not self._uses_guard_pages:
            return {}
        edges = self._edges_of([job])
        untested = {}
        with self._checking(job, is_slow=True):
            for edge in edges.to_try(plan, is_callable=job in self._callables):
                reason = self._try_edge(edge, job, plan)
                if reason:
                    untested[edge.name] = reason
        return untested

    def _try_all_edges_at_once(self, jobs: list[int], plan: GuardPages) -> dict[str, str]:
        """Launch each job twice, with guard pages beside all its storages. Return why that could not be done, if so."""
        if not self._uses_guard_pages:
            return {}
        edges = self._edges_of(jobs)
        if not edges.can_move_at_once():
            return {_ALL_EDGES: "the storages are too many or too large"}
        with self._checking(jobs[0], is_slow=True):
            self.workspace.restore()
            self._modes.set_again()
            try:
                for side in Side:
                    with edges.all_at_once(side, plan) as restore:
                        for job in jobs:
                            restore()
                            self._launch_guarded(_ALL_EDGES, job)
                    self._release_pages()
            except Exception as error:
                if self._backend.fault() is not None:
                    raise
                return {_ALL_EDGES: errors.describe(error)}
        return {}

    def _edges_of(self, jobs: list[int]) -> Edges:
        tensors = [*self.workspace.tensors, *self._shared_tensors.values()]
        for job in jobs:
            tensors += self._job_tensors[job]
        return Edges(self._backend, self.workspace, tensors, self._args)

    def _release_pages(self) -> None:
        allocator = self._backend.page_allocator(MemoryKind.GPU)
        if allocator is not None:
            allocator.release()

    def _try_edge(self, edge: Edge, job: int, plan: GuardPages) -> str:
        """Return why the launch at this edge has shown nothing, or an empty string if the job has passed."""
        if plan.control and edge.has_zeros:
            return "most of the storage was replaced by zeros"
        try:
            self.workspace.restore()
            self._modes.set_again()
            with edge.guarded(plan):
                self._launch_guarded(edge.name, job)
            self._release_pages()
        except Exception as error:
            if self._backend.fault() is not None:
                raise
            reason = errors.describe(error)  # the job ran before its storage was moved, so it is not to blame
        else:
            return ""
        if plan.alignment < ALLOCATORS_ALIGNMENT:
            return self._try_edge(edge, job, replace(plan, alignment=ALLOCATORS_ALIGNMENT))
        return reason

    def _launch_guarded(self, edge: str, job: int) -> None:
        with self._running(job):
            self._loop.shared_state.edge = edge
            try:
                _launch(self._work[job])
                self._backend.synchronize()
            finally:
                if self._backend.fault() is None:
                    self._loop.shared_state.edge = ""

    # Deadlines.

    @contextmanager
    def _checking(self, job: int, is_slow: bool = False, launches_first: bool = False) -> Iterator[None]:
        """Pause the config's deadline while its outputs are compared.

        A pause costs two messages, so there is none if the last comparison was quick. If the block `launches_first`,
        the pause begins only once that launch has ended, which saves two more messages.
        """
        is_quick = job in self._timers and self._last_check_seconds < _QUICK_CHECK_SECONDS and not is_slow
        self._in_slow_check = not is_quick
        self._launch_seconds = 0.0
        began = time.monotonic()
        if not (is_quick or launches_first):
            self._loop.report(Phase.SETUP)
        try:
            yield
        finally:
            if not is_quick:
                self._loop.report(Phase.RUNNING)
            self._in_slow_check = False
            self._last_check_seconds = time.monotonic() - began - self._launch_seconds

    @contextmanager
    def _running(self, job: int | None) -> Iterator[None]:
        """Give a checked launch the config's deadline, and its own patches. The job None is the reference."""
        if job is None:
            yield
            return
        self.current_job = job
        began = time.monotonic()
        self._loop.report_launch()
        try:
            with self._patches.applied(job) if job in self._callables else nullcontext():
                yield
        except BaseException:
            self._patches.look_again(job)
            raise
        if self._in_slow_check:
            self._loop.report(Phase.SETUP)
        self._launch_seconds += time.monotonic() - began


def _launch(work: Work) -> object:
    with work() as returned:
        return returned


def _nondeterministic(checks: OutputChecks) -> OutputChecks:
    return {name: check for name, check in checks.items() if not check.deterministic}
