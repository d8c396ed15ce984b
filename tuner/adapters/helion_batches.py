"""The batches of one Helion search. Each is a `Search` of its own, and all are checked against the same outputs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from helion.autotuner.base_cache import should_skip_cache

from tunepool.adapters.helion_candidate import Candidate
from tunepool.adapters.helion_linking import Linker
from tunepool.log import logger
from tunepool.options import Options
from tunepool.pool.pool import Pool
from tunepool.protocol.types import Status, digest
from tunepool.results import NoValidConfig, Result, Trial, behind_the_winner
from tunepool.runtime.check import Check
from tunepool.runtime.torch_modes import outside_torch_modes
from tunepool.search.search import Search
from tunepool.strategies.space import space_of
from tunepool.workloads.callable import CallableWorkload

_LEAST_MARGIN = 1e-4  # Helion sees the other configs of a batch as slower than its winner by at least this share

# Stored ids hash the key and the round ids, so these values must not change. Nor may the digest in `run_again`.
_KEY = "helion"
_FIRST_ROUND = ""
_SECOND_VOTE = "second vote"
_AFTER_THE_VOTE = "after the vote"


def is_forced(settings: Any) -> bool:
    """Return whether Helion's settings ask for a new search, whatever is stored."""
    return bool(settings.force_autotune or should_skip_cache())


class BatchRunner:
    """A batch runner compiles, checks and times the batches of candidates that one Helion search asks for.

    If the user gives no baseline function, the first batch is checked by majority. One candidate of that majority
    then serves as the reference for all later batches.
    """

    def __init__(
        self,
        linker: Linker,
        args: Sequence[object],
        settings: Any,
        pool: Pool | None,
        default: Candidate | None,
        draw_voters: Callable[[], list[Candidate]],
    ) -> None:
        """Set up the runner, without running anything yet.

        Args:
            linker: the one that makes the candidates.
            args: the kernel's arguments.
            settings: Helion's settings of the kernel.
            pool: the pool to use, in place of the default one.
            default: the candidate of Helion's default config, unless that has no code.
            draw_voters: gives random candidates, in case the first batch's vote is not to be trusted.
        """
        self.latest: dict[str, Trial] = {}  # each candidate's latest trial, by its source
        self._linker = linker
        self._args = tuple(args)
        self._settings = settings
        self._pool = pool
        self._default = default
        self._draw_voters = draw_voters
        self._check = _check_from(settings)
        self._reference: Candidate | None = None
        self._winners: set[str] = set()  # the sources that have won a batch, and so have had a winner's many checks
        self._round_id = _FIRST_ROUND  # of the last re-timing

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Run the candidates that have no trial yet."""
        new = [candidate for candidate in candidates if candidate.source not in self.latest]
        if not new:
            return
        is_checked_by_majority = self._check is not None and self._check.reference is None
        if is_checked_by_majority and self._reference is None:
            self._run_and_choose_reference(new)
        else:
            self._record(self._search(new))

    def run_again(self, candidates: Sequence[Candidate]) -> None:
        """Time the candidates that have not failed once more, in a new round.

        A round has trials of its own in the store, which only a search that has taken the same steps finds again.
        """
        passed = [candidate for candidate in candidates if self.latest[candidate.source].status is Status.OK]
        if passed:
            self._round_id = digest(self._round_id, *(candidate.source for candidate in passed))
            self._record(self._search(passed, self._round_id))

    def passes_a_winners_checks(self, candidate: Candidate) -> bool:
        """Give a candidate the checks that a winner gets, unless it has had them, and return whether it passes."""
        self.run([candidate])
        if self._check is not None and candidate.source not in self._winners:
            self.run_again([candidate])
        return self.latest[candidate.source].status is Status.OK

    def _run_and_choose_reference(self, batch: list[Candidate]) -> None:
        """Run a batch under a majority vote, and make one of the majority the reference."""
        # The default goes first, so that it becomes the reference unless it is outvoted.
        default = [] if self._default is None else [self._default]
        vote = self._search([*default, *batch])
        self._record(vote)
        if vote.best is None:
            return
        reference = _first_that_passed(vote)
        default_is_outvoted = self._default is not None and vote.trials[0].status is Status.WRONG_RESULT
        if vote.verified and not default_is_outvoted:
            self._reference = reference
            return

        # The batch may be tiny, or all alike and all wrong. So candidates that are independent of it decide.
        second_vote = self._search([*default, reference, *self._draw_voters()], _SECOND_VOTE)
        if second_vote.best is not None:
            reference = _first_that_passed(second_vote)
        self._reference = reference
        if not second_vote.verified:
            logger.warning(
                "%s: no vote shows which outputs are right, so those of %s are taken to be. Give autotune_baseline_fn.",
                vote.name,
                reference,
            )

        # The first vote's verdicts no longer count, so the batch is checked again, now against the reference.
        self._winners.clear()
        voters = [trial.config for trial in vote.trials if trial.status in (Status.OK, Status.WRONG_RESULT)]
        if [voter.source for voter in voters] != [reference.source]:
            self._record(self._search(voters, _AFTER_THE_VOTE))

    def _search(self, candidates: Sequence[Candidate], round_id: str = _FIRST_ROUND) -> Result:
        """Run one search of the candidates. If they all fail, the result has no winner.

        The store has one trial for each candidate and round, and a resumed Helion search must find every one again.
        """
        by_source = {each.source: Candidate(each.source, each.libraries, round_id, each.label) for each in candidates}
        runner = self._linker.runner()
        check = self._check
        if check is not None and self._reference is not None:
            check = replace(check, reference=functools.partial(runner, self._reference))
        options = Options(
            check=check,
            timeout=self._settings.autotune_benchmark_timeout,
            compile_timeout=self._settings.autotune_compile_timeout,
            force=is_forced(self._settings),
            pool=self._pool,
        )
        try:
            with outside_torch_modes():
                workload = CallableWorkload(fn=runner, args=self._args, key=_KEY, check=check, timing=options.timing)
                return Search(workload, space_of(list(by_source.values())), options).run()
        except NoValidConfig as error:
            return Result(None, error.trials, cache_hit=False)

    def _record(self, result: Result) -> None:
        """Keep a batch's trials as the latest, with times by which Helion picks the same winner as the race did."""
        best = result.best
        if best is not None:
            self._winners.add(best.config.source)
        for trial in result.trials:
            if best is not None and trial is not best and trial.time_us is not None:
                trial = replace(trial, time_us=behind_the_winner(trial.time_us, best.time_us or 0, _LEAST_MARGIN))
            self.latest[trial.config.source] = trial


def _first_that_passed(result: Result) -> Candidate:
    candidate: Candidate = next(trial.config for trial in result.trials if trial.status is Status.OK)
    return candidate


def _check_from(settings: Any) -> Check | None:
    """Return the check that Helion's settings ask for."""
    if not settings.autotune_accuracy_check:
        return None
    reference = settings.autotune_baseline_fn
    compare = settings.autotune_baseline_accuracy_check_fn
    if compare is not None:
        return Check(reference, compare=compare)
    return Check(reference, rtol=settings.autotune_baseline_rtol, atol=settings.autotune_baseline_atol)
