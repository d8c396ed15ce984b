"""This module reads what the store knows about all the keys of a kernel, for a choice without a search."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunepool.protocol.types import Problem
from tunepool.store.database import FILE_NAME
from tunepool.store.errors import StoreError
from tunepool.store.records import AutotunerDescription, Description
from tunepool.store.store import ProblemStore, Store
from tunepool.store.tuned_keys import Verdicts, verdicts_on
from tunepool.tables.loader import with_dtypes

_KERNELS_KEPT = 256


@dataclass(frozen=True)
class EarlierKey:
    """An earlier key is one of the store's problems, with its winners and failures."""

    problem: Problem
    description: Description | None
    verdicts: Verdicts  # without a description, these have labels in place of the configs' values

    @property
    def autotuner(self) -> AutotunerDescription | None:
        return None if self.description is None else self.description.autotuner


def named_key(description: Description) -> Mapping[str, Any]:
    """Return the values by which the distance between two keys is measured."""
    if description.autotuner is None:
        return {"key": description.key}
    return with_dtypes(description.key, description.autotuner.dtypes)


def other_keys(own: ProblemStore) -> list[EarlierKey]:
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
def _read(home: Path, family: tuple[str, ...], version: object) -> list[EarlierKey]:
    """Read the problems of one kernel. `version` serves only as a part of the cache's key."""
    found = []
    with Store(home, on_error=lambda text: None).opened("read") as database:  # the key's own look-up has logged those
        problems = [problem for problem in database.problems() if _family_of(problem) == family]
        for problem in sorted(problems, key=lambda problem: -database.saved_at(problem.id)):
            stored = database.load(problem.id)
            description = database.description(problem.id)
            labels = {record.trial: record.label for record in stored.records.values()}
            configs = labels if description is None else description.configs
            found.append(EarlierKey(problem, description, verdicts_on(configs, stored)))
    return found
