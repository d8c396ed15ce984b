"""Measure how much sooner eight cpu workers of a daemon finish a search than one. Needs no GPU, and few cores."""

import logging
import random
import time

import tunepool
from harness import argument_parser, daemon, print_table

CONFIGS = 400
WORKERS = 8


def sleep(milliseconds: float) -> None:
    time.sleep(milliseconds / 1000)


def time_search(workers: int, space: list[float]) -> tuple[float, float]:
    """Return the seconds of a search with so many workers, and its winner."""
    with daemon(["cpu"] * workers), tunepool.connect():
        tunepool.tune(sleep, [0])  # waits for the node's imports, which are no part of a daemon's search
        began = time.perf_counter()
        result = tunepool.tune(sleep, space)
        seconds = time.perf_counter() - began
    assert all(trial.status == "ok" for trial in result.trials)
    return seconds, result.best.config


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--milliseconds", type=float, nargs=2, default=(10, 100), metavar=("LEAST", "MOST"), help="of a config's sleep"
    )
    options = parser.parse_args()
    logging.getLogger("tunepool").setLevel(logging.WARNING)
    configs = 4 if options.tiny else CONFIGS
    many = 2 if options.tiny else WORKERS
    rng = random.Random(0)
    space = [rng.uniform(*options.milliseconds) for _ in range(configs)]
    searches = {workers: time_search(workers, space) for workers in (many, 1)}
    seconds_with_one, _ = searches[1]
    rows = [
        [workers, f"{seconds:.1f} s", f"{seconds_with_one / seconds:.2f}x", f"{winner:.2f} ms", f"{min(space):.2f} ms"]
        for workers, (seconds, winner) in sorted(searches.items())
    ]
    print_table(["Workers", "Search", "Sooner by", "The winner", "The best config"], rows)


if __name__ == "__main__":
    main()
