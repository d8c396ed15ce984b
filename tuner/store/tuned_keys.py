"""This module says which configs have won and failed on each key of a kernel, with the configs as plain values.

A frozen program and the exports choose configs from these, without running a search's logic.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunepool.protocol.types import CUT_SHORT, Outcome, Problem, Status
from tunepool.store.database import Database
from tunepool.store.overview import last_used
from tunepool.store.records import (
    GIVEN_UP,
    WHOLE_SEARCH,
    AutotunerDescription,
    Description,
    LaunchScope,
    Record,
    RuledOut,
    StoredResults,
    unless_all,
)
from tunepool.store.store import Store

ConfigValues = dict[str, Any]  # those of `triton.Config.all_kwargs`, as `tables.loader.plain` gives them

# The compiler finds these out again without any harm, and another key may compile differently.
REFUSALS = (Status.TOO_LARGE, Status.COMPILE_ERROR)


@dataclass(frozen=True)
class Verdicts:
    """Verdicts are the configs that have won and failed on one problem. A label stands for values that are unknown."""

    winners: list[ConfigValues]  # the fastest first, and without those that have failed since
    failures: list[tuple[ConfigValues, Outcome]]  # those that were the configs' own doing
    time_us: float | None  # of the first of the winners

    @property
    def bad(self) -> list[ConfigValues]:
        """Return the configs that were wrong, crashed or hung here, and so must not be guessed for other keys."""
        return [config for config, outcome in self.failures if outcome.status not in REFUSALS]


@dataclass(frozen=True)
class StoredKey:
    """A StoredKey is one problem with its verdicts. An interrupted or frozen process may have left it undescribed."""

    problem: Problem
    description: Description | None
    verdicts: Verdicts

    @property
    def autotuner(self) -> AutotunerDescription | None:
        return None if self.description is None else self.description.autotuner


@dataclass(frozen=True, kw_only=True)
class TunedKey(Verdicts):
    """A TunedKey has the verdicts of one of an autotuner's keys, on one GPU model. All its configs are values."""

    problem: Problem
    key: dict[str, Any]  # by argument, as in the launch that was tuned
    autotuner: AutotunerDescription
    used_at: float
    bad_on_unknown_keys: list[ConfigValues]  # in the undescribed problems that have the same name and model


def stored_keys(database: Database, problems: Iterable[Problem]) -> list[StoredKey]:
    """Return the verdicts on these problems. An undescribed trial gets the values of any that has the same label."""
    loaded = [(problem, database.description(problem.id), database.load(problem.id)) for problem in problems]
    by_label = {}
    for problem, description, stored in loaded:
        described = description.configs if description else {}
        for record in stored.records.values():
            if record.trial in described and not record.label.endswith(CUT_SHORT):
                by_label[problem.name, record.label] = described[record.trial]
    audited = {name: database.ruled_out(name) for name in {problem.name for problem, _, _ in loaded}}
    found = []
    for problem, description, stored in loaded:
        configs: dict[str, Any] = {
            trial: by_label.get((problem.name, label), label) for trial, label in stored.labels().items()
        }
        if description is not None:
            configs |= description.configs
        build = description.autotuner.build if description and description.autotuner else ""
        ruled_out = [each for each in audited[problem.name] if each.applies_to(build, problem.model)]
        verdicts = verdicts_on(configs, stored, unless_all(ruled_out, configs.values()))
        found.append(StoredKey(problem, description, verdicts))
    return found


def tuned_keys(store: Store, problems: Iterable[Problem]) -> list[TunedKey]:
    """Return those of the problems that are described as an autotuner's. The one that was used last comes first."""
    used = last_used(store, problems)
    with store.opened("read") as database:
        keys = stored_keys(database, used)
    unknown: defaultdict[tuple[str, str], list[ConfigValues]] = defaultdict(list)
    for each in keys:
        if each.description is None:
            unknown[each.problem.name, each.problem.model] += filter(_has_values, each.verdicts.bad)
    found = [
        TunedKey(
            winners=list(filter(_has_values, each.verdicts.winners)),
            failures=[(config, outcome) for config, outcome in each.verdicts.failures if _has_values(config)],
            time_us=each.verdicts.time_us,
            problem=each.problem,
            key=each.description.key,
            autotuner=each.autotuner,
            used_at=used[each.problem],
            bad_on_unknown_keys=unknown[each.problem.name, each.problem.model],
        )
        for each in keys
        if each.description is not None and each.autotuner is not None
    ]
    return sorted(found, key=lambda each: -each.used_at)


def _has_values(config: object) -> bool:
    return isinstance(config, dict)


def verdicts_on(configs: Mapping[str, Any], stored: StoredResults, ruled_out: Iterable[RuledOut] = ()) -> Verdicts:
    """Return the verdicts on the configs of these trials, with the findings of the kernel's audits.

    Several trials may have the same values: those of one config's specializations, and those of configs that differ
    only in a hook. A fault of any of them counts against those values.
    """
    records = [record for record in _records(stored) if record.trial in configs]
    latest = {record.trial: record for record in records}
    positions = {record.trial: index for index, record in enumerate(records)}
    sound = {trial: record for trial, record in latest.items() if record.outcome.status is Status.OK}
    won = [trial for trial in reversed(stored.winners.values()) if trial in sound]

    def is_overruled(failure: Record) -> bool:
        """Return whether the same values have won, in spite of a refusal, or after a rejection by another check."""
        status = failure.outcome.status
        same = [trial for trial in won if configs[trial] == configs[failure.trial]]
        if status is Status.WRONG_RESULT:
            later = [trial for trial in same if positions[trial] > positions[failure.trial]]
            return any(sound[trial].check not in ("", failure.check) for trial in later)
        return status in REFUSALS and bool(same)

    unsound = [record for trial, record in latest.items() if trial not in sound and not is_overruled(record)]
    failures = [(configs[record.trial], record.outcome) for record in unsound]
    failures += {repr(each.config): (each.config, each.outcome) for each in ruled_out}.values()
    failed = [config for config, _ in failures]
    won = sorted((trial for trial in won if configs[trial] not in failed), key=lambda trial: _time_of(sound[trial]))
    winners = list({repr(configs[trial]): configs[trial] for trial in won}.values())
    return Verdicts(winners, failures, sound[won[0]].outcome.time_us if won else None)


def _time_of(record: Record) -> float:
    return math.inf if record.outcome.time_us is None else record.outcome.time_us


def _records(stored: StoredResults) -> Iterator[Record]:
    """Yield the records that say something about a config. A later one overrules an earlier one."""
    for record in stored.records_by_precedence():
        status = record.outcome.status
        # A config that waits for its second try in a worker has faulted in a caller.
        if status is Status.OK or status.is_config_fault or record.launch == LaunchScope.RETRIED:
            yield record
    for trial, entry in stored.in_flight.items():
        if trial != WHOLE_SEARCH and stored.gave_up_on(trial):
            yield Record(trial, LaunchScope.ANY, entry.label, GIVEN_UP)
