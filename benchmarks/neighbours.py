"""A client's timings on a daemon's GPU, alone and beside a client whose configs fault. Needs a GPU."""

import logging
import multiprocessing
import statistics

import tunepool
from bench import machine, require_gpu
from daemons import daemon
from tunepool.pool.remote import status_of
from tunepool.runtime.host.addresses import endpoint_for
from workloads import WORKLOADS

SEARCHES_ALONE, FAULTY_SEARCHES, FAULTS_EACH = 5, 4, 6
FAR = 1 << 40

Timings = dict[str, float]


def search(name: str, configs: list) -> Timings:
    """The microseconds of each config that was timed."""
    logging.getLogger("tunepool").setLevel(logging.ERROR)
    workload = WORKLOADS[name]
    kernel, inputs = tunepool.autotune(configs, key=[], force=True)(workload.kernel), workload.make_inputs()
    kernel[inputs.grid](*inputs.args)
    return {str(config): 1000 * ms for config, (ms, *_) in kernel.configs_timings.items() if ms != float("inf")}


def faulty_client(begun) -> None:
    sound, faulting = (WORKLOADS["rms_norm"].configs(stray)[:FAULTS_EACH] for stray in (0, FAR))
    search("rms_norm", sound)
    begun.set()
    for _ in range(FAULTY_SEARCHES):
        assert len(search("rms_norm", sound + faulting)) == len(sound)


def compare(title: str, runs: list[Timings], baseline: list[Timings]) -> None:
    def medians(searches: list[Timings]) -> Timings:
        return {config: statistics.median(each[config] for each in searches) for config in searches[0]}

    ours, theirs = medians(runs), medians(baseline)
    assert all(each.keys() == theirs.keys() for each in runs)
    changes = sorted(abs(ours[config] / theirs[config] - 1) for config in theirs)
    best = min(ours.values()) / min(theirs.values()) - 1
    over = f"{sum(change > 0.02 for change in changes)} of {len(changes)} over 2%"
    print(f"{title}, {len(runs)} searches: the best time {best:+.2%}")
    print(f"  each config's, either way: median {statistics.median(changes):.2%}, most {changes[-1]:.2%}, {over}")


def main() -> None:
    require_gpu()
    print(machine(), flush=True)
    configs, processes = WORKLOADS["gemm_4096"].configs(), multiprocessing.get_context("spawn")
    with daemon("cuda:0"):
        search("gemm_4096", configs)  # compiles them
        alone = [search("gemm_4096", configs) for _ in range(SEARCHES_ALONE)]
        neighbour, together = processes.Process(target=faulty_client, args=(begun := processes.Event(),)), []
        neighbour.start()
        while neighbour.is_alive() and not begun.wait(0.1):
            pass
        while neighbour.is_alive():
            together.append(search("gemm_4096", configs))
        assert neighbour.exitcode == 0
        again = [search("gemm_4096", configs) for _ in range(SEARCHES_ALONE)]
        deaths = status_of(endpoint_for(None)).totals.restarts
    print(f"{deaths} workers died; the best config takes {min(alone[0].values()):.1f} us")
    compare("Beside the faults", together, alone)
    compare("Alone again", again, alone)


if __name__ == "__main__":
    main()
