"""A frozen process chooses each kernel's config from a table and the store, and never searches."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunepool.log import key_text
from tunepool.options import DEFAULT_OPTIONS
from tunepool.protocol.types import CUT_SHORT, Outcome, Status
from tunepool.results import label, no_valid_config
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.torch_modes import is_capturing
from tunepool.runtime.triton.record import NeverLaunched
from tunepool.search import fallback
from tunepool.search.crashes import CrashRecorder
from tunepool.search.earlier import named_key, other_keys
from tunepool.search.sweep import Sweep
from tunepool.search.table_picks import Buckets, TablePicks, warn_once
from tunepool.store.records import Description, RuledOut, StoredResults, unless_all
from tunepool.store.store import ProblemStore
from tunepool.store.tuned_keys import StoredKey, Verdicts, verdicts_on
from tunepool.strategies.space import Listed, plain_parameters
from tunepool.tables.loader import distance, is_among, matching, plain
from tunepool.workloads.kernel import KernelWorkload, RecordedKernel

_BAD_ELSEWHERE = Outcome(Status.ERROR, "it was wrong, crashed or hung on another key of this kernel")


@dataclass(frozen=True)
class Choice:
    """A choice is the config that a launch gets without a search. It keeps none of the launch's tensors alive."""

    position: int
    time_us: float | None  # on this key, if the store has that
    guess: str  # how the config was found if the key has no result, and else empty
    is_from_the_table: bool
    crashes: CrashRecorder | None = None
    input_signature: str = ""
    kernel: Any = None  # the winner, in a language where that is a new kernel


@dataclass(frozen=True)
class _Candidate:
    """A candidate is a config that is chosen if it compiles and fits."""

    position: int
    guess: str = ""  # as in `Choice`
    binaries: ProblemStore | None = None  # its winners' folders may have the config's binary
    is_from_the_table: bool = False


class Chooser:
    """A chooser finds the config for one launch: its key's own result, else the nearest key's, else the first.

    It times nothing, and compiles in this process only the configs for which the store has no binary.
    """

    def __init__(self, workload: KernelWorkload, space: Listed, home: Path, buckets: Buckets) -> None:
        self._workload = workload
        self._space = space
        self._configs = Sweep(workload, space, DEFAULT_OPTIONS)
        self._buckets = buckets
        self._device = workload.own_device()
        self._store = ProblemStore(home, workload.problem_on(self._device), title=workload.title)
        key, autotuner = workload.describe(self._device, space)
        self._description = Description(plain(key), {}, autotuner)
        path = env.table()
        self._table = None
        if path is not None and autotuner is not None:
            self._table = TablePicks(path, self._store.problem, self._description.key, autotuner)
        self._failures: dict[int, Outcome] = {}  # by position

    @property
    def key(self) -> str:
        """Return the launch's key as messages show it."""
        return key_text(self._description.key)

    def from_the_table(self) -> Choice | None:
        """Return the table's pick for this very key, unless there is none that can be used."""
        return self._first_usable(self._tables_picks())

    def choose(self) -> Choice:
        """Return the choice. Raise `NoValidConfig` if every config is known to be bad, or cannot be launched."""
        choice = self.from_the_table() or self._first_usable(self._own_winners()) or self._first_usable(self._guesses())
        if choice is None:
            trials = [self._configs.trial_at(*failure) for failure in sorted(self._failures.items())]
            raise no_valid_config(self._workload.title, trials, stored=False)
        return choice

    # The candidates, from the best to the worst.

    def _tables_picks(self) -> Iterator[_Candidate]:
        table = self._table
        if table is None:
            return
        for pick in (pick for pick in table.nearest_first if table.is_for_this_key(pick, self._buckets)):
            position = self._position_in_table(pick.config)
            if position is None or position in self._own_failures or position in self._bad_on(self._equal_keys()):
                trouble = "is not among its configs, or is pruned" if position is None else "has failed on this host"
                warn_once(self._workload.title, f"the table's pick for {self.key} is not used, since it {trouble}")
            else:
                yield _Candidate(position, binaries=self._store, is_from_the_table=True)

    def _own_winners(self) -> Iterator[_Candidate]:
        positions = [position for winner in self._own_verdicts.winners for position in self._positions_of(winner)]
        if len(positions) > 1:  # the others have won on launches that are specialized otherwise, or only look alike
            positions.sort(key=lambda position: not self._has_won_on_this_launch(position))
        return (_Candidate(position, binaries=self._store) for position in [*self._sound_twins, *positions])

    def _has_won_on_this_launch(self, position: int) -> bool:
        prepared = self._workload.prepare(self._device, self._configs, [position])
        if isinstance(prepared.record(position), Outcome):
            return False
        trial = prepared.trial_ids[position].trial_hash
        return bool(verdicts_on({trial: position}, self._stored).winners)

    def _guesses(self) -> Iterator[_Candidate]:
        bad = self._bad_on_other_keys()
        first_configs = [_Candidate(position, "the first config that fits") for position in self._space.positions()]
        for candidate in [*self._other_winners(), *first_configs]:
            if candidate.position in bad:
                self._failures.setdefault(candidate.position, _BAD_ELSEWHERE)
            else:
                yield candidate

    def _other_winners(self) -> list[_Candidate]:
        """Return the winners of the kernel's other keys, with that of the nearest first."""
        own = named_key(self._description)
        ranked: list[tuple[tuple[object, ...], _Candidate]] = []
        for pick in self._table.nearest_first if self._table else ():
            position = self._position_in_table(pick.config)
            if self._table and position is not None:
                candidate = _Candidate(position, f"the table's pick for {self._text_of(pick.key)}")
                ranked.append(((False, self._table.distance_to(pick)), candidate))
        for other in self._other_keys:
            if other.description is None:
                continue
            is_outdated = not self._has_same_source(other)
            how_far = distance(own, named_key(other.description))
            guess = f"the winner for {self._text_of(other.description.key)}"
            if is_outdated:
                guess += " of another version of the kernel"
            binaries = ProblemStore(self._store.home, other.problem) if self._has_same_build(other) else None
            for position in [each for winner in other.verdicts.winners for each in self._positions_of(winner)]:
                ranked.append(((is_outdated, how_far), _Candidate(position, guess, binaries)))
        return [candidate for _, candidate in sorted(ranked, key=lambda each: each[0])]

    def _text_of(self, other_key: object) -> str:
        text = key_text(other_key)
        return "these values with other dtypes, or another Triton, timer or launch" if text == self.key else text

    def _bad_on_other_keys(self) -> set[int]:
        listed = [] if self._table is None else self._table.bad
        in_the_table = {position for position, config in enumerate(self._space) if is_among(config, listed)}
        return in_the_table | self._bad_on(self._other_keys)

    def _bad_on(self, keys: Iterable[StoredKey]) -> set[int]:
        configs = [config for other in filter(self._has_same_source, keys) for config in other.verdicts.bad]
        return {position for config in configs for position in self._positions_of(config)}

    def _equal_keys(self) -> list[StoredKey]:
        """Return the store's other problems with this very key, as it has for another timer, Triton or bucket."""
        own = named_key(self._description)
        return [other for other in self._other_keys if other.description and named_key(other.description) == own]

    # Trying them.

    def _first_usable(self, candidates: Iterator[_Candidate]) -> Choice | None:
        for candidate in candidates:
            position = candidate.position
            if position not in self._failures:
                tried = self._own_failures.get(position) or self._try(candidate)
                if isinstance(tried, Choice):
                    return tried
                self._failures[position] = tried
        return None

    def _try(self, candidate: _Candidate) -> Choice | Outcome:
        """Return the choice of a candidate, or why it cannot be used. If that cannot be told, its launch will tell."""
        try:
            return self._make_ready(candidate)
        except NeverLaunched:
            pass
        except Exception as error:
            fallback.raise_unless_recoverable(error, ())
            warn_once(
                self._workload.title, f"a config is used without knowing whether it fits: {fallback.describe(error)}"
            )
        return Choice(candidate.position, None, candidate.guess, candidate.is_from_the_table)

    def _make_ready(self, candidate: _Candidate) -> Choice | Outcome:
        """Load or compile a candidate's binary, and return the choice of it, or else why it cannot be used."""
        position = candidate.position
        prepared = self._workload.prepare(self._device, self._configs, [position])
        launch = prepared.record(position)
        if isinstance(launch, Outcome):
            return launch
        trial_id = prepared.trial_ids[position]
        record = self._stored.record_for(trial_id.trial_hash, trial_id.launch_hash)
        crashes = None
        if not is_capturing():
            crashes = CrashRecorder(self._store, self._device.target is not None, prepared.trial_ids)
            crashes.note_second_tries(self._stored)
        is_loaded, kernel = self._load(launch, candidate.binaries, trial_id.trial_hash)
        refusal = None if is_loaded else launch.refusal()
        if refusal is not None:
            return refusal
        return Choice(
            position=position,
            time_us=None if record is None else record.outcome.time_us,
            guess=candidate.guess,
            is_from_the_table=candidate.is_from_the_table,
            crashes=crashes,
            input_signature="" if crashes is None else prepared.input_signature(position),
            kernel=kernel,
        )

    def _load(self, launch: RecordedKernel, binaries: ProblemStore | None, trial: str) -> tuple[bool, Any]:
        """Load the trial's binary if it is stored there. Return whether it is, and the kernel that this has made."""
        folders = {} if binaries is None else binaries.winner_folders()
        winner = folders.get(trial)
        for other in folders.values():
            if other is not winner:
                launch.load_variants(other.files)
        if binaries is None or winner is None or launch.difference(winner.files):
            return False, None
        binaries.note_use()
        return True, launch.load(winner.files)

    # What is known.

    @cached_attribute
    def _stored(self) -> StoredResults:
        return self._store.load()

    @cached_attribute
    def _own_verdicts(self) -> Verdicts:
        configs: dict[str, Any] = {record.trial: record.label for record in self._stored.records.values()}
        description = self._store.description()
        for trial, text in configs.items():
            positions = self._positions_of(text)
            if description is not None and trial in description.configs:
                configs[trial] = description.configs[trial]
            elif positions and not text.endswith(CUT_SHORT):
                # A fault in a caller, or an earlier release, has left only a label.
                configs[trial] = self._values[positions[0]]
        return verdicts_on(configs, self._stored, self._ruled_out)

    @cached_attribute
    def _ruled_out(self) -> list[RuledOut]:
        found = self._store.ruled_out(lambda: self._workload.build_on(self._device))
        return found and unless_all(found, self._values)

    @cached_attribute
    def _sound_twins(self) -> list[int]:
        """Return the winners that only look like a config which has failed, as those that differ in a hook do."""
        alike = [self._positions_of(config) for config, _ in self._own_verdicts.failures]
        twins = {position for positions in alike if len(positions) > 1 for position in positions}
        twins -= {position for each in self._ruled_out for position in self._positions_of(each.config)}
        return list(filter(self._has_won_on_this_launch, sorted(twins)))

    @cached_attribute
    def _own_failures(self) -> dict[int, Outcome]:
        """Return the failures on this key, by position."""
        return {
            position: outcome
            for config, outcome in self._own_verdicts.failures
            for position in self._positions_of(config)
            if position not in self._sound_twins
        }

    @cached_attribute
    def _other_keys(self) -> list[StoredKey]:
        """Return the keys of this kernel and of its earlier versions, without those of others that have its name."""
        own = self._description.autotuner
        found = []
        for other in other_keys(self._store):
            theirs = other.autotuner
            if own is None or theirs is None or theirs.module == own.module or theirs.source == own.source:
                found.append(other)
        return found

    def _has_same_source(self, other: StoredKey) -> bool:
        """Return whether that is a result of this very kernel. One that does not say is taken to be."""
        own = self._description.autotuner
        theirs = other.autotuner
        return own is None or theirs is None or theirs.source == own.source

    def _has_same_build(self, other: StoredKey) -> bool:
        own = self._description.autotuner
        theirs = other.autotuner
        return own is not None and theirs is not None and theirs.build == own.build

    # Finding configs by their values or labels.

    @cached_attribute
    def _values(self) -> list[dict[str, Any]]:
        return [plain_parameters(config) for config in self._space]

    @cached_attribute
    def _by_text(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, config in enumerate(self._space):
            positions[json.dumps(self._values[position], sort_keys=True)].append(position)
            positions[json.dumps(label(config))].append(position)
        return positions

    def _positions_of(self, values_or_label: object) -> list[int]:
        return self._by_text.get(json.dumps(values_or_label, sort_keys=True), [])

    def _position_in_table(self, values: Mapping[str, Any]) -> int | None:
        exact = self._positions_of(values)
        if exact:
            return exact[0]
        config = matching(values, self._space)
        return next((position for position, each in enumerate(self._space) if each is config), None)
