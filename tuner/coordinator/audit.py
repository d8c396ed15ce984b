"""An audit is a search that checks every job and times none. Its result has any job that passed as its winner."""

from collections.abc import Collection
from dataclasses import replace

from msgspec import structs

from tunepool.coordinator.blame import WorkerFailure
from tunepool.coordinator.guard_pages import GuardPageCheck
from tunepool.coordinator.race import Batch
from tunepool.coordinator.search import ActiveSearch
from tunepool.coordinator.trials import ActiveTrial
from tunepool.coordinator.vote import CHECK_ONCE, OutputGroups, outputs_in, tally
from tunepool.protocol.types import GuardPages, Outcome, OutputChecks, SamplingPlan, Status, TimingMode
from tunepool.runtime.output_names import is_surroundings

_AT_ONCE = SamplingPlan(samples=0, at_least=1, seconds=0, guard_pages=GuardPages(at_once=True))
_JOBS_AT_ONCE = 64


class _GuardPagesForAll(GuardPageCheck):
    """This check launches every job against guard pages, and takes no fault for the kernel's own.

    Many jobs share one launch plan with all edges guarded. Only if that fails are they tried edge by edge.
    """

    def __init__(self) -> None:
        super().__init__(TimingMode.AUDIT)

    def rounds_for(self, jobs: Collection[int]) -> list[Batch]:
        """Return the batches for those of these jobs that have not been tried."""
        untried = self._untried(jobs)
        return [
            Batch(tuple(untried[first : first + _JOBS_AT_ONCE]), _AT_ONCE)
            for first in range(0, len(untried), _JOBS_AT_ONCE)
        ]

    def on_passed(self, batch: Batch, untested: dict[str, str]) -> list[Batch]:
        if batch.sampling != _AT_ONCE:
            return super().on_passed(batch, untested)
        if untested:
            return [self._first_batch(job) for job in batch.jobs]
        self._passed |= {job: {} for job in batch.jobs}
        return []

    def on_worker_failure(self, batch: Batch, failure: WorkerFailure) -> list[Batch]:
        if batch.sampling != _AT_ONCE:
            return super().on_worker_failure(batch, failure)
        return [self._first_batch(job) for job in batch.jobs]

    def faults(self) -> dict[int, Outcome]:
        """Return the jobs that are out of bounds, and those that crash on moved memory where another job does not."""
        return {job: fault.outcome for job, fault in self._faults.items() if fault.is_out_of_bounds or self._passed}

    def gap(self, job: int) -> str:
        """Return why the guard pages may have missed an access of a job that they have not rejected, or ""."""
        causes = [self._faults[job].cause] if job in self._faults else self._reasons_for_untested_edges(job)
        if not causes:
            return ""
        return f"it could not be launched against guard pages: {causes[0].splitlines()[0]}"


class ActiveAudit(ActiveSearch):
    """An ActiveAudit gives every job repeated checks and guard pages, and rejects all that fail them."""

    _guard_pages: _GuardPagesForAll

    def _first_round(self) -> SamplingPlan:
        return replace(CHECK_ONCE, repeats=max(0, self.request.audit_launches - 1))

    def _new_guard_page_check(self) -> GuardPageCheck:
        return _GuardPagesForAll()

    def _next_step(self, candidates: dict[int, ActiveTrial], results: OutputGroups) -> list[Batch] | int:
        cross_check = self._next_cross_check(results)
        if cross_check is not None:
            return [cross_check]
        # A job that is outvoted is tried too, since an access out of bounds would explain its result.
        return self._guard_pages.rounds_for(results) or min(candidates)

    def _settle(self, candidates: dict[int, ActiveTrial], results: OutputGroups, winner: int | None) -> int | None:
        cleared = _cleared_differently(results)
        results = {index: _without(cleared, checks) for index, checks in results.items()}
        rejected = self._rejections(results)
        sound = {index: checks for index, checks in results.items() if index not in rejected}
        for index, checks in results.items():
            outcome = rejected.get(index) or Outcome(Status.OK, self._gap(index, sound, cleared), output_checks=checks)
            self._set_outcome(index, outcome)
        return next(iter(sound), None)

    def _rejections(self, results: OutputGroups) -> dict[int, Outcome]:
        """Return the failures of the jobs that are wrong or out of bounds. One that is both is out of bounds."""
        wrong = self._vote.faults_in_an_audit(results)
        rejected = {}
        for index, why in wrong.items():
            rejected[index] = Outcome(Status.WRONG_RESULT, why, output_checks=results[index])
        for index, fault in self._guard_pages.faults().items():
            detail = f"{fault.detail}\n{wrong[index]}" if index in wrong else fault.detail
            rejected[index] = structs.replace(fault, detail=detail)
        return rejected

    def _gap(self, index: int, sound: OutputGroups, cleared: list[str]) -> str:
        """Return the first reason why a job's fault could have gone unseen, or "" if there is none."""
        gaps = [self._guard_pages.gap(index)]
        checking = self.request.checking
        is_the_only_voter = len(self._trials) == 1 and checking is not None and not checking.by_reference
        if not is_the_only_voter:  # the user knows that such a kernel has no second config
            gaps.append(self._vote.unverified_reason(sound, index))
        for output in cleared:
            gaps.append(f"{output} is not compared, since the configs write only zeros to different parts")
        return next(filter(None, gaps), "")


class CompileOnlySearch(ActiveSearch):
    """A CompileOnlySearch passes each job as soon as it is compiled. Its binaries are for a GPU that the pool lacks."""

    @property
    def wants_a_device(self) -> bool:
        return False

    def _first_round(self) -> SamplingPlan:
        return CHECK_ONCE  # it never reaches a device

    def _submit(self, batch: Batch) -> None:
        super()._submit(batch)
        while self.ready:
            compiled = self.ready.popleft()
            self.open_batches.remove(compiled)
            self._set_outcome(compiled.jobs[0], Outcome(Status.OK))

    def _next_step(self, candidates: dict[int, ActiveTrial], results: OutputGroups) -> list[Batch] | int:
        return min(candidates)


def _cleared_differently(results: OutputGroups) -> list[str]:
    """Return the outputs in which the jobs differ only by where they write zeros, if they have a real output too.

    On a short input, a buffer with a partial sum for each tile may get nothing else, over whatever it held.
    """
    has_values = {
        output
        for checks in results.values()
        for output, check in checks.items()
        if check.informative or check.is_nan or is_surroundings(output)
    }
    if not has_values:
        return []
    others = sorted(set(outputs_in(results)) - has_values)
    return [output for output in others if tally(output, results, set(results)).is_split]


def _without(outputs: list[str], checks: OutputChecks) -> OutputChecks:
    return {output: check for output, check in checks.items() if output not in outputs}


def kind_of_search(timing: TimingMode) -> type[ActiveSearch]:
    """Return the class that carries out a search in this mode."""
    return {TimingMode.AUDIT: ActiveAudit, TimingMode.COMPILE_ONLY: CompileOnlySearch}.get(timing, ActiveSearch)
