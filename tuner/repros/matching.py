"""This module loads the saved launch on which a trial has failed, and finds the trial's config in it."""

import enum
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tunepool.audit.arguments import text_of
from tunepool.options import DEFAULT_OPTIONS
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Device, Target
from tunepool.recordings.folder import Recording, SavedLaunch
from tunepool.recordings.loading import LoadedLaunch, load
from tunepool.repros.failure import Failure, how_to_record
from tunepool.runtime.triton.kernels import is_interpreted
from tunepool.search.sweep import Sweep
from tunepool.store.records import LaunchScope, Record
from tunepool.strategies.space import plain_parameters
from tunepool.tables.loader import plain


class Likeness(enum.IntEnum):
    """A likeness says how much a saved launch is known to share with the one that has failed."""

    KEY = 1  # its key, and its config's values
    TRIAL = 2  # its binary and its hooks too
    LAUNCH = 3  # its shapes, strides, scalars and grid too, as far as the failure depends on those


@dataclass(frozen=True)
class Match:
    """A Match is a failure with a saved launch of its kernel and key, and its config's position in that."""

    failure: Failure
    saved: SavedLaunch
    loaded: LoadedLaunch
    position: int
    likeness: Likeness


def positions_of(failure: Failure, record: Record, loaded: LoadedLaunch) -> list[int]:
    """Return the positions of the configs that have a trial's values."""
    wanted = failure.values_of(record)
    return [position for position, config in enumerate(loaded.space) if plain_parameters(config) == wanted]


def find_match(failure: Failure, candidates: Sequence[tuple[Recording, SavedLaunch]], are_noted: bool) -> Match:
    """Return the launch that is most like the one that has failed. A noted launch is known to have its key."""
    best: Match | None = None
    lacking = "these arguments" if failure.is_audited else "this key"
    for recording, saved in candidates:
        loaded = _load(recording, saved)
        if not (are_noted or saved.problem == failure.problem.id or _has_the_key(failure, saved, loaded)):
            continue
        lacking = "this config"
        for position in positions_of(failure, failure.record, loaded):
            match = Match(failure, saved, loaded, position, _likeness(failure, loaded, position))
            if match.likeness is Likeness.LAUNCH:
                return match
            if best is None or match.likeness > best.likeness:
                best = match
    if best is None:
        folder = candidates[0][0].path
        raise BadValue(f"{folder} has no launch of {failure.problem.name} with {lacking}. {how_to_record(failure)}")
    return best


def _has_the_key(failure: Failure, saved: SavedLaunch, loaded: LoadedLaunch) -> bool:
    """Return whether a launch has the failure's key, which its id cannot tell on another GPU or Triton."""
    autotuner = failure.description.autotuner
    if autotuner is None:
        return text_of(loaded.call.inputs) == failure.problem.key
    key = loaded.call.key
    wanted = autotuner.module, failure.description.key, autotuner.dtypes
    return (saved.module, plain(key.values), key.dtypes) == wanted


def _likeness(failure: Failure, loaded: LoadedLaunch, position: int) -> Likeness:
    """Compute the ids of a config's launch as its search did, and compare them with those of the failure."""
    arch = failure.arch
    if failure.is_compile_only or (arch is None and not is_interpreted(loaded.kernel)):
        return Likeness.LAUNCH if failure.is_audited else Likeness.KEY
    device = Device("", failure.problem.model, None if arch is None else Target(arch, shared_memory=0))
    workload = loaded.workload(loaded.options, loaded.buckets)
    prepared = workload.prepare(device, Sweep(workload, loaded.space, DEFAULT_OPTIONS), [position])
    prepared.record(position)
    ids = prepared.trial_ids.get(position)
    if ids is None or ids.trial_hash != failure.record.trial:
        return Likeness.KEY
    if failure.is_audited or failure.record.launch in (ids.launch_hash, LaunchScope.ANY):
        return Likeness.LAUNCH
    return Likeness.TRIAL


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
