"""A `TunedKey` is what the store knows about one key of a Triton autotuner, with its configs as plain objects.

A frozen program and the exports choose configs from these, without running a search's logic.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tunepool.protocol.types import Outcome, Problem, Status
from tunepool.store.overview import last_used
from tunepool.store.records import GIVEN_UP, AutotunerDescription, Description, LaunchScope, StoredResults
from tunepool.store.store import Store

ConfigValues = dict[str, Any]  # those of `triton.Config.all_kwargs`, as `tables.loader.plain` gives them

# The compiler finds these out again without any harm, and another key may compile differently.
_REFUSALS = (Status.TOO_LARGE, Status.COMPILE_ERROR)


@dataclass(frozen=True)
class TunedKey:
    """A TunedKey has the winners and the failures of one kernel, key and GPU model."""

    problem: Problem
    key: dict[str, Any]  # by argument, as in the launch that was tuned
    autotuner: AutotunerDescription
    winners: list[ConfigValues]  # the latest first, and without those that have failed since
    failures: list[tuple[ConfigValues, Outcome]]  # those that were the configs' own doing
    time_us: float | None  # of the first of the winners
    used_at: float = 0

    @property
    def bad(self) -> list[ConfigValues]:
        """Return the configs that were wrong, crashed or hung here, and so must not be guessed for other keys."""
        return [config for config, outcome in self.failures if outcome.status not in _REFUSALS]


def tuned_keys(store: Store, problems: Iterable[Problem]) -> list[TunedKey]:
    """Return those of the problems that are described as an autotuner's. The one that was used last comes first."""
    used = last_used(store, problems)
    found = []
    with store.opened("read") as database:
        for problem, used_at in used.items():
            description = database.description(problem.id)
            if description is not None and description.autotuner is not None:
                found.append(tuned_key(problem, description, database.load(problem.id), used_at))
    return sorted(found, key=lambda each: -each.used_at)


def tuned_key(problem: Problem, description: Description, stored: StoredResults, used_at: float = 0) -> TunedKey:
    """Return what is stored about one of an autotuner's problems. Trials that are not described are left out."""
    assert description.autotuner is not None
    configs = description.configs
    verdicts = {repr(configs[trial]): (configs[trial], outcome) for trial, outcome in _verdicts(stored, configs)}
    failures = [(config, outcome) for config, outcome in verdicts.values() if outcome.status is not Status.OK]
    winners = []
    times = []
    for trial in reversed(stored.winners.values()):
        config, outcome = verdicts.get(repr(configs.get(trial)), (None, GIVEN_UP))
        if config is not None and outcome.status is Status.OK and config not in winners:
            winners.append(config)
            times.append(outcome.time_us)
    return TunedKey(
        problem, description.key, description.autotuner, winners, failures, next(iter(times), None), used_at
    )


def _verdicts(stored: StoredResults, configs: dict[str, ConfigValues]) -> list[tuple[str, Outcome]]:
    """Return the outcomes that say something about these trials' configs. A later one overrules an earlier one."""
    records = sorted(stored.records.values(), key=lambda record: record.launch == LaunchScope.IN_CALLER)
    verdicts = [
        (record.trial, record.outcome)
        for record in records
        if record.outcome.status is Status.OK or record.outcome.status.is_config_fault
    ]
    verdicts += [(trial, GIVEN_UP) for trial in stored.in_flight if stored.gave_up_on(trial)]
    return [(trial, outcome) for trial, outcome in verdicts if trial in configs]
