"""Compare a client's timings on a daemon's GPU, alone and beside a client whose configs fault. Needs a GPU."""

import logging
import math
import os
import statistics
import time
from pathlib import Path

import triton

import tunepool
from harness import (
    POOL_DEVICE,
    Child,
    argument_parser,
    daemon,
    describe_machine,
    print_table,
    require_gpu,
    scratch_folder,
    tunepool_json,
)
from workloads import ILLEGAL_OFFSET, Workload, get_workload

SEARCHES_ALONE = 5
FAULTING_SEARCHES = 4
FAULTS_PER_SEARCH = 6
NOTABLE_CHANGE = 0.02

Timings = dict[str, float]  # microseconds, by config


def search(workload: Workload, configs: list[triton.Config]) -> Timings:
    """Tune the workload on the daemon, and return the time of each config that was timed."""
    logging.getLogger("tunepool").setLevel(logging.ERROR)
    kernel = tunepool.autotune(configs, key=[], force=True)(workload.kernel)
    inputs = workload.make_inputs()
    kernel[inputs.grid](*inputs.args)
    medians_ms = {str(config): quantiles[0] for config, quantiles in kernel.configs_timings.items()}
    return {config: 1000 * ms for config, ms in medians_ms.items() if math.isfinite(ms)}


def faulting_client(ready_file: str, tiny: bool) -> dict:
    """Compile the sound configs, create `ready_file`, and then search with faulting ones too. This runs in a child."""
    workload = get_workload("rms_norm", tiny)
    sound = workload.configs()[:FAULTS_PER_SEARCH]
    faulting = workload.configs(ILLEGAL_OFFSET)[:FAULTS_PER_SEARCH]
    search(workload, sound)
    Path(ready_file).touch()
    for _ in range(1 if tiny else FAULTING_SEARCHES):
        assert len(search(workload, sound + faulting)) == len(sound)
    return {}


def search_beside_faults(workload: Workload, tiny: bool) -> list[Timings]:
    """Search again and again, for as long as the other client's configs fault."""
    with scratch_folder() as scratch:
        ready_file = scratch / "ready"
        with Child(faulting_client, dict(os.environ), ready_file=str(ready_file), tiny=tiny) as neighbour:
            while neighbour.is_running() and not ready_file.exists():
                time.sleep(0.1)
            searches = []
            while neighbour.is_running():
                searches.append(search(workload, workload.configs()))
            neighbour.result()  # exits if it has failed
    return searches


def median_times(searches: list[Timings]) -> Timings:
    return {config: statistics.median(each[config] for each in searches) for config in searches[0]}


def comparison_row(title: str, searches: list[Timings], baseline: list[Timings]) -> list[object]:
    after = median_times(searches)
    before = median_times(baseline)
    assert all(each.keys() == before.keys() for each in searches), "the searches have timed different configs"
    changes = [abs(after[config] / before[config] - 1) for config in before]
    return [
        title,
        len(searches),
        f"{min(after.values()) / min(before.values()) - 1:+.2%}",
        f"{statistics.median(changes):.2%}",
        f"{max(changes):.2%}",
        f"{sum(change > NOTABLE_CHANGE for change in changes)} of {len(changes)}",
    ]


def main() -> None:
    tiny = argument_parser(__doc__).parse_args().tiny
    require_gpu(tiny)
    print(describe_machine(), flush=True)
    workload = get_workload("gemm_4096", tiny)
    configs = workload.configs()
    repeats = 1 if tiny else SEARCHES_ALONE
    with daemon([POOL_DEVICE]):
        search(workload, configs)  # compiles them
        alone = [search(workload, configs) for _ in range(repeats)]
        beside_faults = search_beside_faults(workload, tiny)
        alone_again = [search(workload, configs) for _ in range(repeats)]
        restarts = tunepool_json(dict(os.environ), "status")["totals"]["restarts"]
    print(f"{restarts} workers died. The best config takes {min(alone[0].values()):.1f} us.")
    print_table(
        ["Neighbour", "Searches", "The best config's time", "Median change", "Largest", f"Over {NOTABLE_CHANGE:.0%}"],
        [comparison_row("Beside the faults", beside_faults, alone), comparison_row("Alone again", alone_again, alone)],
    )


if __name__ == "__main__":
    main()
