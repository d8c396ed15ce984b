"""The part of two benchmarks that adds up the compile times in a store, since those bound a cold search."""

import sys
from dataclasses import dataclass
from pathlib import Path

from harness import Variables, count_cores, tunepool_json
from tunepool.store.store import Store


@dataclass
class CompileTimes:
    """CompileTimes holds three sums over the searches of a store, in seconds. Each is a floor for their time."""

    winners: float = 0
    on_all_cores: float = 0  # all compiles, divided by the number of cores
    longest: float = 0


def compile_times(environment: Variables) -> CompileTimes:
    """Return the sums for the store of a process that had these variables. A left-out config adds nothing."""
    store = Store(Path(environment["TUNEPOOL_HOME"]), sys.exit)
    sums = CompileTimes()
    for search in tunepool_json(environment, "results", "show"):
        seconds = {record.trial: record.compile_seconds for record in store.load(search["id"]).records.values()}
        sums.winners += seconds[search["best"]["id"]]
        sums.on_all_cores += sum(seconds.values()) / count_cores()
        sums.longest += max(seconds.values())
    return sums
