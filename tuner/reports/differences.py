"""This module matches the keys of two sets of results, and finds slower winners, changed picks and new failures."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from tunepool.reports.cases import natural_order
from tunepool.reports.measured import Config, Failure, Measured, Timing, current, grouped
from tunepool.tables.table import canonical

_DIGITS = 9  # so that 10.5 us is not more than 5% above 10 us


@dataclass(frozen=True)
class Pair:
    """A Pair is one key's results on both sides."""

    old: Measured
    new: Measured

    @property
    def timings(self) -> tuple[Timing, Timing] | None:
        """Return the two winners' timings, if both have one that the same timer took."""
        before = winners_timing(self.old)
        after = winners_timing(self.new)
        if before is None or after is None or self.old.timer != self.new.timer:
            return None
        return before, after

    @property
    def slower_percent(self) -> float | None:
        if self.timings is None:
            return None
        before, after = self.timings
        return round(100 * (after.median / before.median - 1), _DIGITS)

    def is_slower_by(self, percent: float) -> bool:
        return self.slower_percent is not None and self.slower_percent > percent

    def is_certainly_slower_by(self, percent: float) -> bool:
        """Return whether the samples are enough to show that the winner is this much slower."""
        if self.timings is None:
            return False
        before, after = self.timings
        return after.bounds[0] > before.bounds[1] * (1 + percent / 100)

    @property
    def is_same_run(self) -> bool:
        """Return whether both sides have the very same samples, as when the key came from a shared store."""
        return self.timings is not None and tuple(self.timings[0].samples) == tuple(self.timings[1].samples)

    @property
    def has_new_pick(self) -> bool:
        if not self.old.winners or not self.new.winners:
            return bool(self.old.winners or self.new.winners)
        return self.old.winners[0].names.isdisjoint(self.new.winners[0].names)

    @property
    def has_lost_its_winner(self) -> bool:
        return bool(self.old.winners) and not self.new.winners

    @property
    def old_pick_now(self) -> Timing | None:
        """Return the new side's timing of the config that won on the old side."""
        names = self.old.winners[0].names if self.old.winners else set()
        return next((timing for config, timing in self.new.timings.items() if config.names & names), None)


@dataclass(frozen=True)
class NewFailure:
    """A NewFailure is one config's failure on one key or audited launch of the new side."""

    result: Measured
    config: Config
    failure: Failure
    before: str | None  # its status there on the old side, if it was run


@dataclass(frozen=True)
class Differences:
    """Differences are what a comparison of an old and a new set of results has found."""

    pairs: list[Pair]
    only_old: list[Measured]
    only_new: list[Measured]
    failures: list[NewFailure]
    superseded: tuple[int, int]  # the number of each side's results that later ones have replaced


def winners_timing(result: Measured) -> Timing | None:
    return result.timings.get(result.winners[0]) if result.winners else None


def compare(all_old: Sequence[Measured], all_new: Sequence[Measured]) -> Differences:
    """Compare the current results of two sides."""
    old = sorted(current(all_old), key=_order_of)
    new = sorted(current(all_new), key=_order_of)
    only_old = [result for result in old if not result.is_audit]
    only_new = [result for result in new if not result.is_audit]
    partners: dict[Measured, Measured] = {}
    for identify, fits in _WAYS_TO_MATCH:
        olds = grouped(only_old, identify)
        for identity, news in grouped(only_new, identify).items():
            candidates = olds.get(identity, [])
            if identity is not None and len(news) == len(candidates) == 1 and fits(candidates[0], news[0]):
                partners[news[0]] = candidates[0]
        matched = set(partners.values())
        only_old = [result for result in only_old if result not in matched]
        only_new = [result for result in only_new if result not in partners]
    return Differences(
        pairs=[Pair(partners[result], result) for result in new if result in partners],
        only_old=only_old,
        only_new=only_new,
        failures=list(_new_failures(old, new, partners)),
        superseded=(len(all_old) - len(old), len(all_new) - len(new)),
    )


def _order_of(result: Measured) -> tuple[str, ...]:
    return result.kernel, result.problem.model, natural_order(result.key_text)


def _by_id(result: Measured) -> Hashable:
    return result.problem.id or None


def _by_values(result: Measured) -> Hashable:
    if result.key is None:
        return None
    return result.problem.name, result.problem.model, canonical([result.key, result.dtypes])


def _by_module_and_values(result: Measured) -> Hashable:
    return None if result.key is None else (result.module, _by_values(result))


def _by_text(result: Measured) -> Hashable:
    return (result.problem.name, result.problem.model, result.problem.key) if result.problem.key else None


def _by_everything(result: Measured) -> Hashable:
    return None if result.key is None else (_by_module_and_values(result), _by_text(result))


def _has_same_values(old: Measured, new: Measured) -> bool:
    """Return whether the keys were tuned on the same launch. Under buckets, one result may be for any of several."""
    return old.key is None or new.key is None or _by_values(old) == _by_values(new)


def _has_moved(old: Measured, new: Measured) -> bool:
    return old.source == new.source or not old.module or not new.module


def _lacks_values(old: Measured, new: Measured) -> bool:
    return old.key is None or new.key is None


# These are tried in turn on the results that are left. A match counts only if it is the only one on both sides.
_WAYS_TO_MATCH: list[tuple[Callable[[Measured], Hashable], Callable[[Measured, Measured], bool]]] = [
    (_by_everything, _has_same_values),
    (_by_module_and_values, _has_same_values),
    (_by_id, _has_same_values),
    (_by_values, _has_moved),
    (_by_text, _lacks_values),
]


def _new_failures(old: list[Measured], new: list[Measured], partners: dict[Measured, Measured]) -> Iterator[NewFailure]:
    """Yield the failures of configs that passed there before, and the bad ones that the old side did not know of."""
    audits = grouped((result for result in old if result.is_audit), _by_text)
    kernels = grouped(old, lambda result: (result.problem.name, result.problem.model))
    for result in new:
        if not result.failures:
            continue
        earlier = []
        if result in partners:
            earlier = [partners[result]]
        elif result.is_audit and result.problem.key:
            earlier = audits.get(_by_text(result), [])
        namesakes = kernels.get((result.problem.name, result.problem.model), [])
        of_this_kernel = [
            each for each in namesakes if each in earlier or each.module == result.module or _has_moved(each, result)
        ]
        known_as_bad = {name for each in of_this_kernel for config in each.bad for name in config.names}
        statuses = _statuses_in(earlier)
        for config, failure in result.failures.items():
            before = statuses.get(config.id) or statuses.get(config.label)
            if before == "ok" or (failure.is_bad and config.names.isdisjoint(known_as_bad)):
                yield NewFailure(result, config, failure, before)


def _statuses_in(results: list[Measured]) -> dict[str, str]:
    """Return each config's status in these results, by each of its names. A failure in one overrules a pass."""
    statuses = {name: "ok" for result in results for config in result.passed for name in config.names}
    for result in results:
        for config, failure in result.failures.items():
            statuses |= dict.fromkeys(config.names, failure.status)
    return statuses
