"""The batches of one Helion search, held to one standard of what is right."""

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

_LEAST_MARGIN = 1e-4  # by which Helion sees every other config of a batch behind its winner


def is_forced(settings: Any) -> bool:
    return bool(settings.force_autotune or should_skip_cache())


class Trials:
    """Without a baseline function, the first batch elects the config whose outputs all others are held to."""

    def __init__(
        self,
        linker: Linker,
        args: Sequence[object],
        settings: Any,
        pool: Pool | None,
        default: Candidate | None,
        draw_voters: Callable[[], list[Candidate]],
    ) -> None:
        self.latest: dict[str, Trial] = {}  # by source
        self._linker, self._args, self._settings, self._pool = linker, tuple(args), settings, pool
        self._default, self._draw_voters = [] if default is None else [default], draw_voters
        self._check = _check_of(settings)
        self._elected: Candidate | None = None
        self._winners: set[str] = set()  # only they have had the long series of checks
        self._lap = ""

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Those that are new."""
        if new := [each for each in candidates if each.source not in self.latest]:
            if self._check is not None and self._check.reference is None and self._elected is None:
                self._elect(new)
            else:
                self._note(self._tune(new))

    def run_again(self, candidates: Sequence[Candidate]) -> None:
        """Each re-timing has trials of its own in the store, which only a search that took the same steps finds."""
        if sound := [each for each in candidates if self.latest[each.source].status is Status.OK]:
            self._lap = digest(self._lap, *(each.source for each in sound))
            self._note(self._tune(sound, self._lap))

    def holds_up(self, candidate: Candidate) -> bool:
        """Whether it passes the checks that a winner gets."""
        self.run([candidate])
        if self._check is not None and candidate.source not in self._winners:
            self.run_again([candidate])
        return self.latest[candidate.source].status is Status.OK

    def _elect(self, batch: list[Candidate]) -> None:
        vote = self._tune([*self._default, *batch])
        self._note(vote)
        if vote.best is None:
            return
        first, dissent = _first_sound(vote), vote.trials[0].status is Status.WRONG_RESULT
        if vote.verified and not (self._default and dissent):
            self._elected = first
            return
        # The batch may be tiny, or all alike and all wrong, so configs that owe nothing to it decide.
        second = self._tune([*self._default, first, *self._draw_voters()], "second vote")
        self._elected = first if second.best is None else _first_sound(second)  # the default, unless it is outvoted
        if not second.verified:
            logger.warning(
                "%s: no vote shows which outputs are right, so those of %s are taken to be. Give autotune_baseline_fn.",
                *(vote.name, self._elected),
            )
        self._winners.clear()
        judged = [trial.config for trial in vote.trials if trial.status in (Status.OK, Status.WRONG_RESULT)]
        if [each.source for each in judged] != [self._elected.source]:
            self._note(self._tune(judged, "after the vote"))

    def _tune(self, candidates: Sequence[Candidate], lap: str = "") -> Result:
        """The store has one trial for each candidate and lap, and a resumed search must find every one again."""
        unique = {each.source: Candidate(each.source, each.libraries, lap, each.label) for each in candidates}
        runner, check = self._linker.runner(), self._check
        if check is not None and self._elected is not None:
            check = replace(check, reference=functools.partial(runner, self._elected))
        options = Options(
            check=check,
            timeout=self._settings.autotune_benchmark_timeout,
            compile_timeout=self._settings.autotune_compile_timeout,
            force=is_forced(self._settings),
            pool=self._pool,
        )
        try:
            with outside_torch_modes():
                workload = CallableWorkload(
                    fn=runner, args=self._args, key="helion", check=check, timing=options.timing
                )
                return Search(workload, space_of(list(unique.values())), options).run()
        except NoValidConfig as error:
            return Result(None, error.trials, cache_hit=False)

    def _note(self, result: Result) -> None:
        self.latest |= {trial.config.source: trial for trial in result.trials}
        if (best := result.best) is None:
            return
        self._winners.add(best.config.source)
        for trial in result.trials:
            if trial is not best and trial.time_us is not None:
                time_us = behind_the_winner(trial.time_us, best.time_us or 0, _LEAST_MARGIN)
                self.latest[trial.config.source] = replace(trial, time_us=time_us)


def _first_sound(result: Result) -> Candidate:
    candidate: Candidate = next(trial.config for trial in result.trials if trial.status is Status.OK)
    return candidate


def _check_of(settings: Any) -> Check | None:
    if not settings.autotune_accuracy_check:
        return None
    if (compare := settings.autotune_baseline_accuracy_check_fn) is not None:
        return Check(settings.autotune_baseline_fn, compare=compare)
    return Check(settings.autotune_baseline_fn, settings.autotune_baseline_rtol, settings.autotune_baseline_atol)
