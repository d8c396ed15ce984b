"""A `TunedKey` is what the store knows about one key of a Triton autotuner, with its configs as plain objects.

A frozen program and the exports choose configs from these, without running a search's logic.
"""

from collections.abc import Iterable, Iterator, Mapping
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
class Verdicts:
    """Verdicts are the configs that have won and failed on one problem."""

    winners: list[ConfigValues]  # the latest first, and without those that have failed since
    failures: list[tuple[ConfigValues, Outcome]]  # those that were the configs' own doing
    time_us: float | None  # of the first of the winners

    @property
    def bad(self) -> list[ConfigValues]:
        """Return the configs that were wrong, crashed or hung here, and so must not be guessed for other keys."""
        return [config for config, outcome in self.failures if outcome.status not in _REFUSALS]


@dataclass(frozen=True, kw_only=True)
class TunedKey(Verdicts):
    """A TunedKey has the verdicts of one kernel, key and GPU model."""

    problem: Problem
    key: dict[str, Any]  # by argument, as in the launch that was tuned
    autotuner: AutotunerDescription
    used_at: float = 0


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
    """Return what is stored about one of an autotuner's problems."""
    assert description.autotuner is not None
    verdicts = vars(verdicts_on(description.configs, stored))
    return TunedKey(**verdicts, problem=problem, key=description.key, autotuner=description.autotuner, used_at=used_at)


def verdicts_on(configs: Mapping[str, Any], stored: StoredResults) -> Verdicts:
    """Return the verdicts on the configs of these trials. A config has a trial for each of its specializations."""
    latest = {
        repr(configs[trial]): (configs[trial], outcome) for trial, outcome in _outcomes(stored) if trial in configs
    }
    failures = [(config, outcome) for config, outcome in latest.values() if outcome.status is not Status.OK]
    sound = {name: outcome for name, (_, outcome) in latest.items() if outcome.status is Status.OK}
    won = [configs[trial] for trial in reversed(stored.winners.values()) if trial in configs]
    winners = list({repr(config): config for config in won if repr(config) in sound}.values())
    return Verdicts(winners, failures, sound[repr(winners[0])].time_us if winners else None)


def _outcomes(stored: StoredResults) -> Iterator[tuple[str, Outcome]]:
    """Yield the outcomes that say something about a config, by trial. A later one overrules an earlier one."""
    for record in sorted(stored.records.values(), key=lambda record: record.launch == LaunchScope.IN_CALLER):
        status = record.outcome.status
        # A config that waits for its second try in a worker has faulted in a caller.
        if status is Status.OK or status.is_config_fault or record.launch == LaunchScope.RETRIED:
            yield record.trial, record.outcome
    yield from ((trial, GIVEN_UP) for trial in stored.in_flight if stored.gave_up_on(trial))
