"""This module reads what the store knows about all the keys of a kernel, for a choice without a search."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunepool.log import logger
from tunepool.protocol.types import Problem
from tunepool.store.database import FILE_NAME
from tunepool.store.errors import StoreError
from tunepool.store.records import Description
from tunepool.store.store import ProblemStore, Store
from tunepool.store.tuned_keys import StoredKey, stored_keys
from tunepool.tables.loader import with_dtypes

_KERNELS_KEPT = 256


def named_key(description: Description) -> Mapping[str, Any]:
    """Return the values by which the distance between two keys is measured."""
    if description.autotuner is None:
        return {"key": description.key}
    return with_dtypes(description.key, description.autotuner.dtypes)


def other_keys(own: ProblemStore) -> list[StoredKey]:
    """Return the other problems that have the same name, front end and GPU model, with the latest first."""
    version = None
    with suppress(OSError):  # reading the store reports any trouble
        status = (own.home / FILE_NAME).stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns
    try:
        found = _read(own.home, _family_of(own.problem), version) if own.in_use else []
    except StoreError as error:
        own.log_error(str(error))
        found = []
    return [each for each in found if each.problem.id != own.problem.id]


def _family_of(problem: Problem) -> tuple[str, ...]:
    """Return what the problems of one kernel have in common. An origin may name the code, and after that the key."""
    return problem.name, problem.model, *problem.origin.split("/")[:2]


@functools.lru_cache(_KERNELS_KEPT)
def _read(home: Path, family: tuple[str, ...], version: object) -> list[StoredKey]:
    """Read the problems of one kernel. `version` serves only as a part of the cache's key."""
    with Store(home, on_error=lambda text: None).opened("read") as database:  # the key's own look-up has logged those
        problems = [problem for problem in database.problems() if _family_of(problem) == family]
        return stored_keys(database, sorted(problems, key=lambda problem: -database.saved_at(problem.id)))


def labels_with_faults(home: Path, name: str) -> set[str]:
    """Return the labels of the configs that have failed on any key of any kernel with this name."""
    with Store(home, on_error=logger.error).opened("read") as database:
        stored = [database.load(problem.id) for problem in database.problems() if problem.name == name]
    return {
        record.label for each in stored for record in each.records.values() if record.outcome.status.is_config_fault
    }
