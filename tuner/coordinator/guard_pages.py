"""This module chooses which jobs are launched against guard pages, and which are rejected for faulting there.

An *edge* is one side of an argument's storages, or of the tensors that a callable allocates. A job that faults at an
edge is rejected only if another job passes there. Otherwise the fault is the kernel's own, and that edge is skipped.

Guarding an edge moves the memory. A *control* launch moves it too, but maps the guard pages, and so shows whether they
were the cause of a fault, or the move itself.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tunepool.coordinator.blame import MAX_ATTEMPTS, WorkerFailure
from tunepool.coordinator.race import Batch
from tunepool.protocol.messages import Notice
from tunepool.protocol.types import ALLOCATORS_ALIGNMENT, GuardPages, Outcome, SamplingPlan, Status, TimingMode

# Each job that faults costs a worker, so only so many are tried before the fault is taken for the kernel's own.
_MOST_TRIED = 16
_FEW_TRIED = 4  # for a kernel's second fault, and for configs that crash on any moved memory
_EVERY_EDGE = ""


@dataclass(frozen=True)
class _Fault:
    """A _Fault is a job's crash at one edge."""

    edge: str
    cause: str
    is_out_of_bounds: bool = True  # False if the job crashes in the control launch too

    @property
    def outcome(self) -> Outcome:
        if self.is_out_of_bounds:
            return Outcome(Status.OUT_OF_BOUNDS, f"read or wrote out of bounds, {self.edge}\n{self.cause}")
        return Outcome(Status.CRASHED, f"crashed when memory was moved to look {self.edge}\n{self.cause}")


class GuardPageCheck:
    """A GuardPageCheck chooses one search's launches against guard pages, and judges their results.

    It launches every job under TimingMode.FULL, and otherwise only as many as it takes to find a winner.
    """

    def __init__(self, timing: TimingMode) -> None:
        self._checks_all = timing is TimingMode.FULL
        self._passed: dict[int, dict[str, str]] = {}  # for each job: its untested edges, with the reasons
        self._faults: dict[int, _Fault] = {}
        self._unconfirmed: dict[int, _Fault] = {}  # until the control launch
        self._set_aside: set[int] = set()  # the race goes on without these jobs
        self._skipped_edges: list[str] = []  # at these, the fault is the kernel's own
        self._got_furthest: set[int] = set()  # the jobs that had faulted at the last of those, and at none before it
        self._crash_of_all: _Fault | None = None  # no job survives a move, so the guard pages can tell nothing
        self._workers_lost: Counter[int] = Counter()

    def in_the_race(self, eligible: Collection[int]) -> set[int]:
        """Return the jobs that may still win. Those that have faulted come back if all that have passed drop out."""
        return set(eligible) - (self._set_aside & self.rejected(eligible).keys())

    def rejected(self, eligible: Collection[int]) -> dict[int, Outcome]:
        """Return the jobs that have faulted where one of the eligible jobs has passed, with their outcomes."""
        passes = [untested for job, untested in self._passed.items() if job in eligible]

        def is_passed(edge: str) -> bool:
            return any(edge not in untested and _EVERY_EDGE not in untested for untested in passes)

        return {job: fault.outcome for job, fault in self._faults.items() if job in eligible and is_passed(fault.edge)}

    def next_round(self, ranking: Sequence[int]) -> list[Batch] | None:
        """Return what to launch before the first of these jobs may win, or None if it may.

        An empty round means that something else has changed, such as which jobs are in the race.
        """
        if self._crash_of_all is not None:
            return None
        leader = ranking[0]
        untried = self._untried(ranking)
        if leader in untried:
            return [self._first_batch(leader)]
        if leader in self._passed:
            if self._checks_all and untried:
                return [self._first_batch(job) for job in untried]
            return None
        rejected = self.rejected(set(ranking))
        if leader not in rejected:
            return self._look_for_a_pass(ranking, untried)
        # Its successor is found first, or each job among the fastest that faults would cost a race.
        successor = next(job for job in ranking if job not in rejected)
        if successor in untried:
            return [self._first_batch(successor)]
        self._set_aside |= rejected.keys()
        return []

    def _look_for_a_pass(self, ranking: Sequence[int], untried: list[int]) -> list[Batch]:
        """Try one more job after the leader has faulted, or take a fault for the kernel's own if enough were tried."""
        any_survives_a_move = any(fault.is_out_of_bounds for fault in self._faults.values())
        count = _MOST_TRIED if any_survives_a_move and not self._skipped_edges else _FEW_TRIED
        furthest = [job for job in ranking if job in self._got_furthest][:1]
        for job in [*furthest, *_fastest_and_others(ranking, count)]:
            if job in untried:
                return [self._first_batch(job)]
        faults = [self._faults[job] for job in ranking if job in self._faults]
        # No job has got past the last of their edges, while some have got past the others.
        self._blame_the_kernel(max(faults, key=lambda fault: (fault.is_out_of_bounds, fault.edge)))
        return []

    def _blame_the_kernel(self, fault: _Fault) -> None:
        """Take a fault for the kernel's own, so that no config is rejected for it."""
        if fault.is_out_of_bounds:
            self._skipped_edges.append(fault.edge)
            self._got_furthest = {job for job, other in self._faults.items() if other.edge == fault.edge}
            self._faults = {job: other for job, other in self._faults.items() if job not in self._got_furthest}
        else:
            self._crash_of_all = fault

    def _untried(self, jobs: Iterable[int]) -> list[int]:
        return [job for job in jobs if job not in self._passed and job not in self._faults]

    def _reasons_for_untested_edges(self, job: int) -> list[str]:
        return list(self._passed.get(job, {}).values())

    def _first_batch(self, job: int) -> Batch:
        return _guarded(job, GuardPages(skipped=tuple(self._skipped_edges)))

    def on_passed(self, batch: Batch, untested: dict[str, str]) -> list[Batch]:
        """Take note of launches that the worker has survived. Return what the job is launched with next."""
        job, plan = _job_and_plan(batch)
        if plan.control in untested and plan.control not in plan.whole:
            # The fault may have come from the zeros that stood in for most of a large storage.
            return [_guarded(job, replace(plan, control="", whole=(*plan.whole, plan.control)))]
        fault = self._unconfirmed.pop(job, None)
        # A fault also stands if there was no room to look again with the whole storage.
        if fault is not None and (plan.control or (fault.edge in plan.whole and fault.edge in untested)):
            self._faults[job] = fault
        else:
            self._passed[job] = untested
        return []

    def on_worker_failure(self, batch: Batch, failure: WorkerFailure) -> list[Batch]:
        """Take note of a worker's end at an edge, or from outside. Return what the job is launched with next."""
        job, plan = _job_and_plan(batch)
        if failure.is_external:
            if failure.uses_attempt:
                self._workers_lost[job] += 1
            if self._workers_lost[job] < MAX_ATTEMPTS:
                return [batch]
        if not plan.control:
            if failure.outcome.status is Status.CRASHED:
                self._unconfirmed[job] = _Fault(failure.guarded_edge, failure.outcome.detail)
                return [_guarded(job, replace(plan, control=failure.guarded_edge))]
            self._passed[job] = {_EVERY_EDGE: failure.outcome.detail}
            return []
        # The move itself was the cause. The job may rely on the alignment that the allocator gives it.
        if plan.alignment < ALLOCATORS_ALIGNMENT:
            return [_guarded(job, replace(plan, control="", alignment=ALLOCATORS_ALIGNMENT))]
        self._faults[job] = replace(self._unconfirmed.pop(job), is_out_of_bounds=False)
        return []

    def warnings(self, winner: int) -> list[Notice]:
        """Return what the user should know of faults that were let through, and of edges that were not tested."""
        texts = []
        if self._skipped_edges:
            texts.append(
                f"every config that was tried reads or writes out of bounds: {', and '.join(self._skipped_edges)}. "
                "The fault is taken to be the kernel's own, and the fastest config is kept"
            )
        causes = self._reasons_for_untested_edges(winner)
        if self._crash_of_all is not None:
            causes.append(f"the fastest config crashes when its memory is moved: {self._crash_of_all.cause}")
        if causes:
            cause = causes[0].partition("\n")[0]
            texts.append(f"a launch against guard pages failed, so an access out of bounds may pass: {cause}")
        return [Notice(text, once=True) for text in texts]


def _guarded(job: int, plan: GuardPages) -> Batch:
    return Batch((job,), SamplingPlan(samples=0, at_least=1, seconds=0, guard_pages=plan))


def _job_and_plan(batch: Batch) -> tuple[int, GuardPages]:
    assert batch.sampling.guard_pages is not None
    (job,) = batch.jobs
    return job, batch.sampling.guard_pages


def _fastest_and_others(ranking: Sequence[int], count: int) -> list[int]:
    """Return `count` jobs: half are the fastest, and half are spread over the rest, down to the slowest.

    The fastest are often alike, and a slow config with a small tile may be the one that stays in bounds.
    """
    half = count // 2
    rest = ranking[half:]
    spread = [rest[step * (len(rest) - 1) // (half - 1)] for step in range(half)] if rest else []
    return [*ranking[:half], *spread]
