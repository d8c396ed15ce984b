"""A recorded key may be launched again with another specialization. Such a launch is saved too, without its values.

It is not tuned, since a key has one config. `tunepool tune` compiles the key's winner for it.
"""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from tunepool.protocol.types import Outcome
from tunepool.runtime.payload.arguments import leaves
from tunepool.search.search import Search
from tunepool.strategies.space import Listed, parameters_of
from tunepool.tables.loader import plain
from tunepool.workloads.triton import RecordedTritonKernel

_ALIGNMENT = 16  # on which Triton specializes
_compiling = threading.Lock()  # a compile patches Triton while it runs


def outline_of(arguments: Mapping[str, Any]) -> int:
    """Return a quick hash of a launch. Launches that agree in it get the same specialization."""
    return hash(tuple((name, *map(_outline_of_leaf, leaves(value))) for name, value in arguments.items()))


def _outline_of_leaf(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.data_ptr() % _ALIGNMENT
    if isinstance(value, int | float | str):
        return type(value), value
    return type(value), repr(plain(value))


def add_to_winners(search: Search, space: Listed) -> None:
    """Compile each stored winner of the search's key for its launch, and add that binary to the winner's folder."""
    search.prepare()
    store = search.store
    values = [plain(parameters_of(config)) for config in space]
    with _compiling, store.locked():
        description = store.description()
        for trial, winner in store.winner_folders().items():
            config = None if description is None else description.configs.get(trial)
            launch = search.prepared.record(values.index(config)) if config in values else None
            if launch is None or isinstance(launch, Outcome):
                continue
            assert isinstance(launch, RecordedTritonKernel)
            files = launch.with_variant(winner.files)
            if files != winner.files:
                store.save_winner_folder(trial, files)
