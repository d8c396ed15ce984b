"""This module says what sets a kernel's bad configs apart from its sound ones."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Values = Mapping[str, Any]

_MOST_CONDITIONS = 3
_MOST_VALUES_NAMED = 3
_UNSET = "unset"


@dataclass(frozen=True)
class _Condition:
    """A condition is the values that one parameter has in the bad configs, where a sound config has another."""

    name: str
    values: list[Any]
    text: str

    def holds_for(self, config: Values) -> bool:
        return config.get(self.name, _UNSET) in self.values


def in_common(bad: Sequence[Values], sound: Sequence[Values], others: str = "sound") -> str:
    """Return a sentence with the fewest conditions that all the bad configs meet, and no sound one does.

    `others` is what the sentence calls the sound ones.
    """
    if not sound:
        return "No config is sound, so the fault is probably the kernel's or its caller's."
    subject = "It has" if len(bad) == 1 else "They all have"
    names = dict.fromkeys(name for config in (*bad, *sound) for name in config)
    conditions = list(filter(None, (_condition_on(name, bad, sound) for name in names)))
    conditions.sort(key=lambda condition: len(condition.values))
    if not conditions:
        return f"No parameter sets them apart from the {others} configs."
    chosen = _fewest_that_suffice(conditions, sound)
    shared = " and ".join(condition.text for condition in chosen)
    alike = _count_meeting(chosen, sound)
    if not alike:
        return f"{subject} {shared}, and no {others} config does."
    return f"{subject} {shared}, but that is also true of {alike} of the {len(sound)} {others} configs."


def _fewest_that_suffice(conditions: Sequence[_Condition], sound: Sequence[Values]) -> Sequence[_Condition]:
    """Return a few conditions that no sound config meets together. If there are no such few, return them all."""
    for count in range(1, _MOST_CONDITIONS + 1):
        for chosen in itertools.combinations(conditions, count):
            if not _count_meeting(chosen, sound):
                return chosen
    return conditions


def _condition_on(name: str, bad: Sequence[Values], sound: Sequence[Values]) -> _Condition | None:
    """Return what the bad configs have in this parameter, or None if that is a long list or fits all configs."""
    values = _distinct([config.get(name, _UNSET) for config in bad])
    others = [value for value in _distinct([config.get(name, _UNSET) for config in sound]) if value not in values]
    if not others:
        return None
    if len(values) == 1:
        return _Condition(name, values, f"{name} = {values[0]}")
    if all(type(value) in (int, float) for value in values + others):
        values.sort()
        if values[0] > max(others):
            return _Condition(name, values, f"{name} >= {values[0]}")
        if values[-1] < min(others):
            return _Condition(name, values, f"{name} <= {values[-1]}")
    if len(values) > _MOST_VALUES_NAMED:
        return None
    return _Condition(name, values, f"{name} = {' or '.join(map(str, values))}")


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())  # a value may be a list


def _count_meeting(conditions: Sequence[_Condition], configs: Sequence[Values]) -> int:
    return sum(all(condition.holds_for(config) for condition in conditions) for config in configs)
