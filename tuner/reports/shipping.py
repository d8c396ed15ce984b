"""A `Shipment` is one export of autotuners' winners from the store, in a format that others read.

Each format takes the winners that it can use, says why it leaves out the rest, and adds the contents of its files.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Problem
from tunepool.reports.files import write_export
from tunepool.store.records import is_audit
from tunepool.store.store import Store
from tunepool.store.tuned_keys import ConfigValues, TunedKey, tuned_keys
from tunepool.store.winners import Winners

_UNDESCRIBED = "it has no key and configs as objects yet. Run its program once more with this store, and not frozen"
_NO_AUTOTUNER = "it is not the result of a Triton autotuner"
_NO_WINNER = "it has no winner, or its winner has failed since, in a launch or an audit"
_CONFIG_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")


@dataclass
class Shipment:
    """A shipment collects an export's files, and what became of each result. Nothing is written before `write`."""

    store: Store
    on_error: Callable[[str], None]
    keys: list[TunedKey] = field(default_factory=list)  # the chosen ones, with the one that was used last first
    exported: list[Problem] = field(default_factory=list)
    unverified: list[Problem] = field(default_factory=list)  # among the exported ones
    left_out: dict[Problem, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)
    files: dict[Path, bytes] = field(default_factory=dict)
    removed: list[Path] = field(default_factory=list)  # files of an earlier export that must not be used any more
    _by_version: defaultdict[object, list[TunedKey]] = field(default_factory=lambda: defaultdict(list))

    def load(self, problems: Sequence[Problem]) -> None:
        """Read the chosen results. Failures also count if they are in the same kernels' other results."""
        chosen = set(problems)
        names = {problem.name for problem in problems}
        with self.store.opened("read") as database:
            related = [problem for problem in database.problems() if problem.name in names]
            for problem in itertools.filterfalse(is_audit, problems):
                description = database.description(problem.id)
                if description is None:
                    self.left_out[problem] = _UNDESCRIBED
                elif description.autotuner is None:
                    self.left_out[problem] = _NO_AUTOTUNER
        found = tuned_keys(self.store, related)
        for tuned in found:
            self._by_version[_version_of(tuned)].append(tuned)
        for tuned in found:
            if tuned.problem in chosen:
                failed = self.failed_on(tuned)
                winners = [config for config in tuned.winners if config not in failed]
                winners.sort(key=lambda config: not is_listed(config, tuned))
                self.keys.append(replace(tuned, winners=winners))
                if not winners:
                    self.left_out[tuned.problem] = _NO_WINNER

    def failed_on(self, tuned: TunedKey) -> list[ConfigValues]:
        """Return the configs that have failed on this key. It may have several results, such as one for each timer."""
        return [
            config
            for other in self._by_version[_version_of(tuned)]
            if (other.key, other.autotuner.dtypes) == (tuned.key, tuned.autotuner.dtypes)
            for config, _ in other.failures
        ]

    def bad_for(self, tuned: TunedKey) -> list[ConfigValues]:
        """Return the configs that were wrong, crashed or hung on any key of this kernel, and must not be guessed."""
        bad = [config for other in self._by_version[_version_of(tuned)] for config in other.bad]
        return without_repeats(bad + tuned.bad_on_unknown_keys)

    def latest_versions(self) -> list[list[TunedKey]]:
        """Return the keys of each kernel and GPU model, of only the source and the Triton that were used last."""
        groups: dict[tuple[str, str], list[TunedKey]] = {}
        for tuned in self.keys:
            group = groups.setdefault((full_name(tuned), tuned.problem.model), [])
            latest = group[0] if group else tuned
            if tuned.problem.triton != latest.problem.triton:
                self.leave_out(tuned, f"it is for another Triton than {latest.problem.triton}, which was used last")
            elif tuned.autotuner.source != latest.autotuner.source:
                self.leave_out(tuned, "it is for another source of the kernel than the one that was used last")
            else:
                group.append(tuned)
        return list(groups.values())

    @property
    def remaining(self) -> list[TunedKey]:
        """Return the chosen keys that have not been left out. Each of them has a winner."""
        return [tuned for tuned in self.keys if tuned.problem not in self.left_out]

    def leave_out_unusable(self, why_unusable: Callable[[TunedKey], str | None]) -> None:
        """Leave out each remaining key for which this function gives a reason."""
        for tuned in self.remaining:
            reason = why_unusable(tuned)
            if reason is not None:
                self.leave_out(tuned, reason)

    def require_one_model(self) -> None:
        """Raise a BadValue if the remaining keys are for several GPU models."""
        models = sorted({tuned.problem.model for tuned in self.remaining})
        if len(models) > 1:
            raise BadValue(f"this format holds one GPU model: choose {' or '.join(map(repr, models))} with --gpu")

    def leave_out(self, tuned: TunedKey, reason: str) -> None:
        """Note why a result is not exported, unless that has a reason already."""
        self.left_out.setdefault(tuned.problem, reason)

    def take(self, keys: Sequence[TunedKey], identify: Callable[[TunedKey], Any]) -> list[TunedKey]:
        """Count these keys as exported and return them, but for those that are left out.

        `identify` gives a key's place in the export. Of several with the same place, the one used last is taken.
        """
        taken: dict[str, TunedKey] = {}
        for tuned in keys:
            if tuned.problem in self.left_out:
                continue
            if taken.setdefault(json.dumps(identify(tuned), sort_keys=True), tuned) is not tuned:
                self.leave_out(tuned, "another result for the same key was used later")
                continue
            self.exported.append(tuned.problem)
            if not self._is_verified(tuned):
                self.unverified.append(tuned.problem)
        return list(taken.values())

    def _is_verified(self, tuned: TunedKey) -> bool:
        with self.store.opened("read") as database:
            description = database.description(tuned.problem.id)
        configs = description.configs if description else {}
        winners = Winners(self.store.folder, tuned.problem.id).intact(self.on_error)
        return any(winners[trial].result.get("verified") for trial in winners if configs.get(trial) == tuned.winners[0])

    def write(self) -> None:
        """Write the files. Each appears whole or not at all."""
        for path in self.removed:
            path.unlink()
        for path, data in self.files.items():
            write_export(path, data)


def full_name(tuned: TunedKey) -> str:
    """Return the kernel's name with its module."""
    return f"{tuned.autotuner.module}.{tuned.problem.name}"


def is_listed(config: ConfigValues, tuned: TunedKey) -> bool:
    """Return whether a config prints like one that the autotuner had at its last use. The interpreter's has no list."""
    entry = tuned.autotuner.cache_entry
    if entry is None:
        return False
    parts = [f", {name}: {value}," for name, value in config.items() if name != "ir_override"]
    return any(all(part in f", {text}," for part in parts) for text in entry.configs)


def survives_json(values: Sequence[Any], tuned: TunedKey) -> bool:
    """Return whether these values of a key or a config are what the program had. Any text may stand for an object."""
    return tuned.autotuner.is_plain or not any(isinstance(value, str | list | dict) for value in values)


def config_arguments(config: ConfigValues) -> dict[str, Any]:
    """Return the arguments from which `triton.Config` makes this config."""
    kwargs = {name: value for name, value in config.items() if name not in _CONFIG_OPTIONS}
    return {"kwargs": kwargs} | {name: config.get(name) for name in _CONFIG_OPTIONS}


def without_repeats(configs: Sequence[ConfigValues]) -> list[ConfigValues]:
    """Return each of the configs once, in their order."""
    distinct = []
    for config in configs:
        if config not in distinct:
            distinct.append(config)
    return distinct


def require_folder(path: Path) -> None:
    """Raise a BadValue if something other than a folder has this path."""
    if path.exists() and not path.is_dir():
        raise BadValue(f"{path} is a file, and this format writes into a folder")


def _version_of(tuned: TunedKey) -> tuple[str, ...]:
    return full_name(tuned), tuned.problem.model, tuned.problem.triton, tuned.autotuner.source
