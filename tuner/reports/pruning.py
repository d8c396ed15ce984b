"""This module finds the fewest configs that keep every stored key of a kernel close to its best time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tunepool.reports.cases import natural_order
from tunepool.reports.measured import Config, Measured, Timing, current, grouped
from tunepool.reports.set_cover import Cover, smallest_cover, union
from tunepool.store.records import audited_build

_ROUNDING = 1e-9  # so that 10.3 us is within 3% of 10 us


@dataclass(frozen=True, eq=False)
class Key:
    """A Key is one result, with the timings of only those configs that may be kept."""

    result: Measured
    timings: dict[Config, Timing]

    @functools.cached_property
    def best(self) -> Timing:
        """Return the winner's timing. A config that left the race early may have read lower by chance."""
        winners = self.result.winners
        if winners and winners[0] in self.timings:
            timings = [self.timings[config] for config in winners if config in self.timings]
        else:
            timings = list(self.timings.values())
        return min(timings, key=lambda timing: timing.median)

    def behind(self, config: Config) -> float:
        """Return the share by which a config is slower than the best."""
        return max(0, self.timings[config].median / self.best.median - 1)

    def pick_among(self, configs: Iterable[Config]) -> Config:
        """Return the fastest of these configs."""
        return min((config for config in configs if config in self.timings), key=self.behind)


@dataclass(frozen=True)
class Pruned:
    """Pruned has the configs to keep for one kernel, and what is known about them."""

    keys: list[Key]
    within: float  # a share, such as 0.03
    configs: list[Config]  # all that were tried
    kept: list[Config]  # the one that is the pick of the most keys first
    is_smallest: bool
    fewest_possible: int  # the number that would do if all that the samples leave open went well
    bad: dict[Config, Measured]  # each with a result in which it failed
    left_out: dict[Measured, str]  # with the reason

    def is_certain(self, key: Key) -> bool:
        """Return whether the samples suffice to show that the key's pick is close to every config that is dropped."""
        return self.samples_in_doubt(key) is None

    def samples_in_doubt(self, key: Key) -> int | None:
        """Return the fewest samples of the key's pick and the dropped configs that may be far faster, if any may."""
        pick = key.timings[key.pick_among(self.kept)]
        dropped = (timing for config, timing in key.timings.items() if config not in self.kept)
        rivals = [timing for timing in dropped if pick.bounds[1] > timing.bounds[0] * (1 + self.within + _ROUNDING)]
        if not rivals:
            return None
        return min(len(timing.samples) for timing in [pick, *rivals])

    def compile_seconds(self, configs: Iterable[Config]) -> float | None:
        """Return how long it takes to compile each of these once, or None if no config's compile time is stored."""
        longest = self._longest_compiles
        return sum(longest.get(config, 0) for config in configs) if longest else None

    @property
    def unknown_compiles(self) -> int:
        """Return how many configs have no stored compile time."""
        return sum(config not in self._longest_compiles for config in self.configs)

    @functools.cached_property
    def _longest_compiles(self) -> dict[Config, float]:
        # Keys may share a binary, and then all but the first find it in Triton's cache.
        longest: dict[Config, float] = {}
        for key in self.keys:
            for config, seconds in key.result.compile_seconds.items():
                longest[config] = max(seconds, longest.get(config, 0))
        return longest


def prune(chosen: Sequence[Measured], related: Sequence[Measured], within: float, one_list: bool) -> list[Pruned]:
    """Prune each kernel among the chosen results, for each GPU model or with `one_list` for all together.

    `related` has all the results and audits of that name, since a config that failed in any of them is not kept.
    """

    def list_of(result: Measured) -> tuple[str, ...]:
        model = "" if one_list else result.problem.model
        return *_kernel_of(result), model

    groups = grouped((result for result in chosen if not result.is_audit), list_of)
    return [_prune_kernel(groups[name], related, within) for name in sorted(groups)]


def _kernel_of(result: Measured) -> tuple[str, str]:
    """Return what tells kernels of one name apart. `tune` and `sweep` may well be given the same function."""
    return result.kernel, "tune" if result.front_end == "sweep" else result.front_end


def _prune_kernel(results: list[Measured], related: Sequence[Measured], within: float) -> Pruned:
    latest = sorted(current(results), key=lambda result: (result.problem.model, natural_order(result.key_text)))
    failed_in = _failures_of_kernel(latest, related)
    left_out = dict.fromkeys(results, "it is for an earlier Triton or source, or its key has a later result")
    keys = []
    tried: dict[Config, None] = {}
    for result in latest:
        described = {config: timing for config, timing in result.timings.items() if config.values is not None}
        sound = {config: timing for config, timing in described.items() if config.names.isdisjoint(failed_in)}
        tried |= dict.fromkeys(config for config in [*result.timings, *result.failures] if config.values is not None)
        if sound:
            keys.append(Key(result, sound))
            del left_out[result]
        elif described:
            titles = {failed_in[name].title for config in described for name in config.names if name in failed_in}
            left_out[result] = f"each config that has a time on it was bad in {' or '.join(sorted(titles))}"
        elif result.timings:
            left_out[result] = "it has no configs as objects yet. Run its program once more with this store"
        else:
            left_out[result] = "no sound config has a time on it"

    def could_be_within(key: Key, config: Config) -> bool:
        return key.timings[config].bounds[0] <= key.best.bounds[1] * (1 + within + _ROUNDING)

    kept, is_smallest = _fewest(keys, within)
    at_best = _cover(_keys_by_config(keys, could_be_within))
    return Pruned(
        keys=keys,
        within=within,
        configs=list(tried),
        kept=kept,
        is_smallest=is_smallest,
        fewest_possible=min(len(kept), len(at_best.chosen)),
        bad={config: failed_in[name] for config in tried for name in sorted(config.names) if name in failed_in},
        left_out=left_out,
    )


def _failures_of_kernel(results: list[Measured], related: Sequence[Measured]) -> dict[str, Measured]:
    """Return a result in which each bad config has failed, by the config's names.

    Any GPU model and Triton counts, since a list of configs is used on all. Only what is known to be about other code
    does not.
    """
    kernels = {(_kernel_of(result), result.source) for result in results}
    is_autotuner = any(result.autotuner for result in results)
    builds = grouped(related, lambda result: result.autotuner and result.autotuner.build)

    def is_same_code(other: Measured) -> bool:
        if other.is_audit:
            tuned = builds.get(audited_build(other.problem))
            return any(map(is_same_code, tuned)) if tuned else is_autotuner
        is_undescribed = other.autotuner is None and other.front_end in ("", "autotune")
        return (is_autotuner and is_undescribed) or (_kernel_of(other), other.source) in kernels

    # A launch on which no config is sound shows a bug of the kernel, and no reason to prefer one of them.
    counted = [other for other in related if is_same_code(other) and (other.passed or not other.is_audit)]
    return {name: other for other in counted for config in other.bad for name in config.names}


def _keys_by_config(keys: list[Key], serves: Callable[[Key, Config], bool]) -> dict[Config, int]:
    """Return the keys that each config serves, as bits. A config serves no key on which it has no time."""
    served: dict[Config, int] = {}
    for bit, key in enumerate(keys):
        for config in key.timings:
            if serves(key, config):
                served[config] = served.get(config, 0) | 1 << bit
    return dict(sorted(served.items(), key=lambda item: item[0].id))


def _cover(served: dict[Config, int]) -> Cover:
    return smallest_cover(list(served.values()))


def _fewest(keys: list[Key], within: float) -> tuple[list[Config], bool]:
    """Return the configs to keep, and whether it is certain that no fewer do."""
    served = _keys_by_config(keys, lambda key, config: key.behind(config) <= within + _ROUNDING)
    cover = _cover(served)
    candidates = list(served)
    kept = [candidates[index] for index in cover.chosen]

    def total_loss(configs: list[Config]) -> float:
        return sum(key.behind(key.pick_among(configs)) for key in keys)

    # Many lists are as short. Each config in turn is replaced by the one that is fastest on its keys.
    for config in list(kept):
        others = [each for each in kept if each != config]
        needed = served[config] & ~union([served[each] for each in others])
        choices = [[*others, each] for each in candidates if served[each] & needed == needed]
        kept = min(choices, key=total_loss) if needed else others
    picks = [key.pick_among(kept) for key in keys]
    return sorted(kept, key=lambda config: (-picks.count(config), config.id)), cover.is_smallest
