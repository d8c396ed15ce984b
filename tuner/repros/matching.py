"""This module loads the saved launch on which a trial has failed, and finds the trial's config in it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tunepool.protocol.errors import BadValue
from tunepool.recordings.folder import Recording, SavedLaunch
from tunepool.recordings.loading import LoadedLaunch, load
from tunepool.repros.failure import Failure, how_to_record
from tunepool.runtime.triton.launch import Launch
from tunepool.store.records import Record
from tunepool.strategies.space import parameters_of
from tunepool.tables.loader import plain


@dataclass(frozen=True)
class Match:
    """A Match is a failure with a launch of its kernel, key and config."""

    failure: Failure
    saved: SavedLaunch
    loaded: LoadedLaunch
    is_noted: bool  # the store says that the trials ran on this very launch

    def launches_of(self, record: Record) -> list[Launch | str]:
        """Return the launches of the configs that have a trial's values. A text says why a config has none."""
        wanted = self.failure.values_of(record)
        pairs = zip(self.loaded.space, self.loaded.call.launches, strict=True)
        return [launch for config, launch in pairs if plain(parameters_of(config)) == wanted]

    def has_the_key(self) -> bool:
        """Return whether the launch has the failure's key, which its id cannot tell on another GPU or Triton."""
        description = self.failure.description
        key = self.loaded.call.key
        if description.autotuner is None:
            return False
        is_same_kernel = description.autotuner.module == self.saved.module
        return is_same_kernel and (description.key, description.autotuner.dtypes) == (plain(key.values), key.dtypes)


def find_match(failure: Failure, candidates: Sequence[tuple[Recording, SavedLaunch]], are_noted: bool) -> Match:
    """Return the first of the launches that has the failure's key and config. A noted one has the key."""
    if failure.is_audited and not are_noted:
        raise BadValue("an audit notes where its inputs are, so leave out --recording. " + how_to_record(failure))
    lacking = "key"
    for recording, saved in candidates:
        match = Match(failure, saved, _load(recording, saved), are_noted)
        if are_noted or saved.problem == failure.problem.id or match.has_the_key():
            lacking = "config"
            if match.launches_of(failure.record):
                return match
    folder = candidates[0][0].path
    raise BadValue(f"{folder} has no launch of {failure.problem.name} with this {lacking}. {how_to_record(failure)}")


def _load(recording: Recording, saved: SavedLaunch) -> LoadedLaunch:
    recording.verify({recording.path_of(saved.id): saved})
    sys.path.insert(0, str(recording.modules))
    try:
        return load(recording, saved)
    except Exception as error:  # unpickling runs the user's code, and imports packages
        reason = str(error) if isinstance(error, BadValue) else f"{type(error).__name__}: {error}"
        raise BadValue(f"cannot load {saved.title} from {recording.path}: {reason}") from error
    finally:
        sys.path.remove(str(recording.modules))
