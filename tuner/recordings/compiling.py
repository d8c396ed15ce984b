"""`tunepool tune` compiles a key's winner for each of the key's variants, which are not tuned themselves."""

import threading

from tunepool.protocol.types import Outcome
from tunepool.search.search import Search
from tunepool.strategies.space import Listed, plain_parameters
from tunepool.workloads.triton import RecordedTritonKernel

_compiling = threading.Lock()  # a compile patches Triton while it runs


def add_to_winners(search: Search, space: Listed) -> None:
    """Compile each stored winner of the search's key for its launch, and add that binary to the winner's folder."""
    search.prepare()
    store = search.store
    values = [plain_parameters(config) for config in space]
    with _compiling, store.locked():
        description = store.description()
        configs = description.configs if description else {}
        for trial, winner in store.winner_folders().items():
            if configs.get(trial) not in values:
                continue
            launch = search.prepared.record(values.index(configs[trial]))
            if isinstance(launch, Outcome):
                continue
            assert isinstance(launch, RecordedTritonKernel)
            files = launch.with_variant(winner.files)
            if files != winner.files:
                store.save_winner_folder(trial, files)
