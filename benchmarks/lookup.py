"""Measure how long a lookup takes in a store of 100,000 trials. Needs no GPU."""

import platform
import random
import sqlite3
import statistics
import sys
import time
from pathlib import Path

from harness import argument_parser, count_cores, print_table, scratch_folder
from tunepool.protocol.types import Outcome, OutputCheck, Problem, Status, digest
from tunepool.store.records import LaunchScope, Record, SaveRecord, SaveWinner
from tunepool.store.store import ProblemStore

TRIALS = 100_000
LOOKUPS = 1000
BINARY_BYTES = 200_000


def samples_of(rank: int) -> int:
    """Return how many samples a close race leaves of the config with this rank."""
    if rank < 8:  # the final
        return 90
    if rank < 32:  # the semifinal
        return 30
    return 10 if rank % 2 else 3  # half of the others reach the heats


def make_record(rank: int, rng: random.Random) -> Record:
    outcome = Outcome(
        Status.OK,
        samples=tuple(rng.uniform(100, 101) for _ in range(samples_of(rank))),
        output_checks={"out": OutputCheck(digest("group"), informative=True)},
    )
    label = f"BLOCK_M: {rank}, BLOCK_N: 128, BLOCK_K: 64, num_warps: 4, num_ctas: 1, num_stages: 3"
    return Record(digest(str(rank)), LaunchScope.ANY, label, outcome, check=digest("check"))


def store_problem(home: Path, number: int, configs: int, rng: random.Random) -> Problem:
    """Store the trials and the winner's folder of one key, and return its problem."""
    problem = Problem(digest(str(number)), f"kernel_{number % 50}", f"({number}, 4096, 'torch.float16')", "GPU")
    records = [make_record(rank, rng) for rank in range(configs)]
    winner = records[0].trial
    store = ProblemStore(home, problem)
    store.save(*(SaveRecord(problem, record) for record in records), SaveWinner(problem, "candidates", winner))
    store.save_winner_folder(winner, {"binary": rng.randbytes(BINARY_BYTES), "result.json": b"{}"})
    return problem


def lookup_ms(home: Path, problem: Problem, configs: int) -> float:
    began = time.perf_counter()
    store = ProblemStore(home, problem)
    stored = store.load(0)
    published = store.winner_folders()
    seconds = time.perf_counter() - began
    if len(stored.records) != configs or set(stored.winners.values()) != published.keys():
        sys.exit("A lookup did not find what was stored.")
    return seconds * 1000


def measure(configs: int, trials: int, lookups: int) -> list[object]:
    """Fill a store with keys of so many configs, look random ones up, and return the table's row."""
    rng = random.Random(0)
    keys = max(1, trials // configs)
    with scratch_folder() as home:
        problems = [store_problem(home, number, configs, rng) for number in range(keys)]
        times = [lookup_ms(home, rng.choice(problems), configs) for _ in range(lookups)]
    percentiles = statistics.quantiles(times, n=100)
    return [configs, f"{keys:,}", f"{statistics.median(times):.2f} ms", f"{percentiles[-1]:.2f} ms"]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--configs", type=int, nargs="+", default=[20, 100, 500], help="how many each key has")
    options = parser.parse_args()
    trials = 500 if options.tiny else TRIALS
    lookups = 10 if options.tiny else LOOKUPS
    print(f"{count_cores()} cores, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
    rows = [measure(configs, trials, lookups) for configs in options.configs]
    print_table(["Configs for each key", "Keys", "Median", "99th percentile"], rows)


if __name__ == "__main__":
    main()
