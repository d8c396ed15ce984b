"""How long a lookup takes in a store of 100,000 trials. It needs no GPU."""

import argparse
import json
import os
import platform
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tunepool.coordinator.race import SCREENING
from tunepool.protocol.types import Outcome, OutputCheck, Problem, Status, digest
from tunepool.store.records import LaunchScope, Record, SaveRecord, SaveWinner
from tunepool.store.store import ProblemStore

TRIALS, LOOKUPS, BINARY_BYTES = 100_000, 1000, 200_000


def samples_of(rank: int) -> int:
    """As a close race leaves them: eight finalists, 32 in the semifinal, and half of the configs in the heats."""
    return 90 if rank < 8 else 30 if rank < 32 else 10 if rank % 2 else SCREENING.samples


def fill(home: Path, number: int, configs: int, chance: random.Random) -> Problem:
    problem = Problem(digest(str(number)), f"kernel_{number % 50}", f"({number}, 4096, 'torch.float16')", "GPU")
    records = [
        Record(
            digest(str(rank)),
            LaunchScope.ANY,
            f"BLOCK_M: {rank}, BLOCK_N: 128, BLOCK_K: 64, num_warps: 4, num_ctas: 1, num_stages: 3",
            Outcome(
                Status.OK,
                samples=tuple(chance.uniform(100, 101) for _ in range(samples_of(rank))),
                output_checks={"out": OutputCheck(digest("group"), informative=True)},
            ),
            check=digest("check"),
        )
        for rank in range(configs)
    ]
    shelf = ProblemStore(home, problem)
    shelf.save(*(SaveRecord(problem, each) for each in records), SaveWinner(problem, "field", records[0].trial))
    shelf.publish(records[0].trial, {"binary": chance.randbytes(BINARY_BYTES), "result.json": json.dumps({}).encode()})
    return problem


def lookup_ms(home: Path, problem: Problem, configs: int) -> float:
    began = time.perf_counter()
    shelf = ProblemStore(home, problem)
    stored, published = shelf.load(0), shelf.published()
    elapsed = time.perf_counter() - began
    if len(stored.records) != configs or set(stored.winners.values()) != published.keys():
        sys.exit("A lookup did not find what was stored.")
    return elapsed * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, nargs="+", default=[20, 100, 500], help="for each key")
    print(f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
    for configs in parser.parse_args().configs:
        with tempfile.TemporaryDirectory() as folder:
            home, chance = Path(folder), random.Random(0)
            problems = [fill(home, number, configs, chance) for number in range(TRIALS // configs)]
            times = [lookup_ms(home, chance.choice(problems), configs) for _ in range(LOOKUPS)]
        median, slow = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"{len(problems):,} keys of {configs} configs: median {median:.2f} ms, 99th percentile {slow:.2f} ms")


if __name__ == "__main__":
    main()
