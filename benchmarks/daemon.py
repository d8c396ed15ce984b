"""Tune fla through a daemon from another Python environment, and compare that with a private pool. Needs a GPU.

It fails if the results differ, if a search falls back to the caller's process, or if the daemon has not done every
search. With `--tiny`, a stand-in takes fla's place.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from harness import (
    POOL_DEVICE,
    Variables,
    argument_parser,
    describe_machine,
    exit_on_sigterm,
    fresh_environment,
    print_rows,
    require_gpu,
    running_daemon,
    scratch_folder,
    tunepool_json,
)
from libraries import PASSED, TOLERANCE, Row, largest_difference, library_of, run_job
from library_job import LIBRARY_OPS, fla_gla, fla_hgrn, stand_in
from other_environment import OtherEnvironment

FLA_OPS = [op for op in LIBRARY_OPS if library_of(op) == "fla"]
TARGET_RATIO = 1.25
PRIVATE = "private pool"
DAEMON = "daemon"


@dataclass(frozen=True)
class Tuning:
    """A Tuning is one client process that has tuned and run one op, from empty caches."""

    side: str
    seconds: float
    tensors: list[torch.Tensor]
    searches: dict[str, dict]  # what `tunepool results show` says of the client's store, by id
    daemon_start_seconds: float = 0


def stored_searches(environment: Variables) -> dict[str, dict]:
    return {search["id"]: search for search in tunepool_json(environment, "results", "show")}


def run_client(scratch: Path, client: OtherEnvironment, op: str, side: str, environment: Variables) -> Tuning:
    python = client.command("-m", "tunepool", "run", "--", client.python)
    run = run_job(scratch, op, python, client.variables(environment))
    if run.tensors is None:
        sys.exit(f"{op} failed with the {side}.")
    searches = stored_searches(environment)
    if not searches:
        sys.exit(f"{op} searched nothing with the {side}.")
    return Tuning(side, run.seconds, run.tensors, searches)


def tune(scratch: Path, client: OtherEnvironment, op: str, side: str, name: str) -> Tuning:
    """Tune the op on one side. The client, and a daemon if there is one, get empty caches with this name."""
    environment = fresh_environment(scratch, f"{name}-{side}-client")
    if side == PRIVATE:
        environment["TUNEPOOL_DEVICES"] = POOL_DEVICE
        return run_client(scratch, client, op, side, environment)

    began = time.perf_counter()
    with running_daemon(fresh_environment(scratch, f"{name}-node"), [POOL_DEVICE]) as daemon:
        start_seconds = time.perf_counter() - began
        tuning = run_client(scratch, client, op, side, environment | daemon.peer_variables)
    if stored_searches(daemon.environment).keys() != tuning.searches.keys():
        sys.exit(f"The daemon has not done the same searches of {op} as its client has stored.")
    return replace(tuning, daemon_start_seconds=start_seconds)


def warm_up(scratch: Path, client: OtherEnvironment) -> None:
    """Fill the bytecode and page caches of both environments, with the op that has the fewest configs."""
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(tune, scratch, client, fla_hgrn.__name__, side, "warm-up") for side in (PRIVATE, DAEMON)]
    for run in runs:
        run.result()


def run_rounds(scratch: Path, client: OtherEnvironment, op: str, rounds: int) -> list[Tuning]:
    """Tune the op on both sides in each round. The sides take turns to go first, beginning with the private pool."""
    tunings = []
    for index in range(rounds):
        sides = (PRIVATE, DAEMON) if index % 2 == 0 else (DAEMON, PRIVATE)
        for side in sides:
            tuning = tune(scratch, client, op, side, f"{op}-{index}")
            print(f"{op}, {side}: {tuning.seconds:.1f} s", file=sys.stderr, flush=True)
            tunings.append(tuning)
    return tunings


def compare_times(op: str, tunings: list[Tuning]) -> Row:
    through_daemon = [tuning for tuning in tunings if tuning.side == DAEMON]
    private_seconds = statistics.median(tuning.seconds for tuning in tunings if tuning.side == PRIVATE)
    daemon_seconds = statistics.median(tuning.seconds for tuning in through_daemon)
    start_seconds = statistics.median(tuning.daemon_start_seconds for tuning in through_daemon)
    ratio = daemon_seconds / private_seconds
    return {
        "Op": op,
        "Private pool": f"{private_seconds:.1f} s",
        "Daemon": f"{daemon_seconds:.1f} s",
        "Ratio": f"{ratio:.2f}",
        f"At most {TARGET_RATIO}": "yes" if ratio <= TARGET_RATIO else "NO",
        "The daemon's start": f"{start_seconds:.1f} s",
        "Ratio with that": f"{(daemon_seconds + start_seconds) / private_seconds:.2f}",
    }


def trial_statuses(tuning: Tuning) -> dict[tuple[str, str], str]:
    """Return the status of each trial, by its search's id and its config."""
    return {
        (search["id"], trial["config"]): trial["status"]
        for search in tuning.searches.values()
        for trial in search["trials"]
    }


def compare_results(op: str, first: Tuning, later: Tuning) -> Row:
    """Compare a run with the op's first one. Winners may differ, since configs can be within the noise of a timing."""
    if first.searches.keys() != later.searches.keys():
        sys.exit(f"{op} made other searches with the {later.side} than in its first run.")
    winners = [(search["best"], later.searches[key]["best"]) for key, search in first.searches.items()]
    same_verification = sum(a["verified"] == b["verified"] for a, b in winners)
    gaps = [b["time_us"] / a["time_us"] - 1 for a, b in winners if a["config"] != b["config"]]

    first_statuses = trial_statuses(first)
    later_statuses = trial_statuses(later)
    same_statuses = len(first_statuses.items() & later_statuses.items())
    trials = len(first_statuses | later_statuses)

    difference = largest_difference(later.tensors, first.tensors)
    agrees = same_statuses == trials and same_verification == len(winners) and difference <= TOLERANCE
    return {
        "Against the first private pool": f"{op}, {later.side}",
        "Outcome": PASSED if agrees else "FAILED",
        "Same status": f"{same_statuses} of {trials}",
        "Verified": f"{sum(bool(b['verified']) for _, b in winners)} of {len(winners)}",
        "Same verification": f"{same_verification} of {len(winners)}",
        "Same winner": f"{len(winners) - len(gaps)} of {len(winners)}",
        "Other winners' times": ", ".join(f"{gap:+.1%}" for gap in sorted(gaps)),
        "Largest difference": f"{difference:.2%} in {len(first.tensors)} tensors",
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--ops", nargs="+", choices=FLA_OPS, default=[fla_gla.__name__])
    parser.add_argument("--rounds", type=int, help="how often each side tunes each op; 2 by default")
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 1 if options.tiny else 2
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    ops = [stand_in.__name__] if options.tiny else list(dict.fromkeys(options.ops))
    packages = ["tunepool", "torch", "triton"] if options.tiny else ["tunepool", "torch", "triton", "fla"]
    require_gpu(options.tiny)
    exit_on_sigterm()
    print(describe_machine(), flush=True)

    times = []
    results = []
    with scratch_folder() as scratch:
        client = OtherEnvironment(scratch / "client")
        print("The client's packages, which the daemon cannot open:", *client.find_hidden(packages), sep="\n  ")
        if not options.tiny:
            warm_up(scratch, client)
        for op in ops:
            tunings = run_rounds(scratch, client, op, options.rounds)
            times.append(compare_times(op, tunings))
            results += [compare_results(op, tunings[0], later) for later in tunings[1:]]
    print_rows(times)
    print_rows(results)
    print("\nNo search fell back, and the daemon's store has each of its client's searches.")
    sys.exit(0 if all(row["Outcome"] == PASSED for row in results) else 1)


if __name__ == "__main__":
    main()
