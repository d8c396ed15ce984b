"""Tune four workloads with tunepool and with Triton's autotuner, and print the ratios. Needs a GPU.

Each measurement runs in a process of its own.
"""

import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import torch
import triton

import tunepool
from bare_loop import bare_loop_parts
from compile_times import compile_times
from harness import (
    ON_GPU,
    Variables,
    argument_parser,
    describe_machine,
    fresh_environment,
    load_figures,
    print_table,
    require_gpu,
    run_child,
    save_figures,
    scratch_folder,
)
from searches import (
    FaultCosts,
    Launch,
    event_pair,
    precompile,
    prepare_workload,
    synchronize,
    time_checked_launch,
    time_search,
    triton_autotune,
    wait_for_standby,
    wait_for_workers,
)
from warm_parts import warm_search_parts
from workloads import ILLEGAL_OFFSET, WORKLOADS, Workload

WARM_REPEATS = 3  # a warm search is short, and its length varies with the rounds of its race
FAULT_REPEATS = 3
FAULTS_IN_A_ROW = 10
ROUGH_SAMPLES = 15  # for re-timing every config
FINE_SAMPLES = 1000  # for re-timing the winners, and the configs that are close to the best
CLOSE = 1.15

# Each comparison has a title, the names of Triton's run and of tunepool's, and which of their times counts.
COMPARISONS = [
    ("Cold", "Triton cold", "cold", "seconds"),
    ("Cold, against Triton's threads", "Triton threaded", "cold", "seconds"),
    ("Cold, as a whole script", "Triton cold", "script", "process_seconds"),
    ("The same, with the pool opened first", "Triton cold", "pool first", "process_seconds"),
    ("Warm", "Triton warm", "warm", "seconds"),
    ("Two configs, cold", "Triton two configs", "two configs", "seconds"),
    ("Stored, against a plain launch", "plain", "stored", "seconds"),
]
WHOLE_SEARCHES = ("cold", "warm", "script", "pool first", "Triton cold", "Triton warm", "Triton threaded")

Runs = dict[str, dict]  # the results of one workload's processes, by the name of the run


# The measurements, each of which runs in a child


def configs_of(workload: Workload, count: int | None) -> list[triton.Config]:
    """Return all the workload's configs, or a random `count` of them."""
    if count is None:
        return workload.configs()
    return random.Random(0).sample(workload.configs(), count)


def triton_search(name: str, tiny: bool, count: int | None = None) -> dict:
    workload, inputs = prepare_workload(name, tiny)
    return time_search(triton_autotune, workload, inputs, configs_of(workload, count))


def threaded_triton_search(name: str, tiny: bool) -> dict:
    """Time Triton's search, together with compiling its configs beforehand on a thread for each core."""
    workload, inputs = prepare_workload(name, tiny)
    configs = workload.configs()
    tuned = triton_autotune(configs, key=[])(workload.fresh_kernel())

    def launch() -> None:
        precompile(tuned.fn, inputs, configs)
        tuned[inputs.grid](*inputs.args)

    seconds = time_checked_launch(launch, inputs)
    return {"seconds": seconds, "winner": configs.index(tuned.best_config)}


def script_search(name: str, tiny: bool) -> dict:
    """Time tunepool's search as a script would make it, which starts the default pool."""
    workload, inputs = prepare_workload(name, tiny)
    return time_search(tunepool.autotune, workload, inputs, workload.configs())


def running_pool_search(name: str, tiny: bool, count: int | None = None, faults: bool = False) -> dict:
    """Time the start of a pool, and then tunepool's search on it. With `faults`, time illegal accesses too."""
    workload, inputs = prepare_workload(name, tiny)
    began = time.perf_counter()
    with tunepool.Pool():
        wait_for_workers()
        figures = {"start_up": time.perf_counter() - began}
        wait_for_standby()
        figures |= time_search(tunepool.autotune, workload, inputs, configs_of(workload, count))
        if faults:
            faulting = workload.configs(ILLEGAL_OFFSET)[:FAULTS_IN_A_ROW]
            precompile(workload.fresh_kernel(), inputs, faulting)
            repeats = 1 if tiny else FAULT_REPEATS
            costs = FaultCosts(workload, inputs, repeats)
            figures["later_search"] = costs.seconds_without_faults
            figures["one_fault"] = statistics.median(costs.seconds_added_by(faulting[:1]) for _ in range(repeats))
            figures["each_in_a_row"] = costs.seconds_added_by(faulting) / len(faulting)
    return figures


def stored_launch(name: str, tiny: bool) -> dict:
    """Time a first launch whose result is stored. Loading tunepool's modules and decorating are part of the time."""
    workload, inputs = prepare_workload(name, tiny)
    kernel = workload.fresh_kernel()
    configs = workload.configs()

    def launch() -> None:
        tuned = tunepool.autotune(configs, key=[])(kernel)
        tuned[inputs.grid](*inputs.args)

    seconds = time_checked_launch(launch, inputs)
    assert not psutil.Process().children(), "a pool has started"
    return {"seconds": seconds}


def plain_launch(name: str, tiny: bool, winner: int) -> dict:
    """Time a first launch of the winner, without an autotuner."""
    workload, inputs = prepare_workload(name, tiny)
    kernel = workload.fresh_kernel()
    values = workload.configs()[winner].all_kwargs()
    return {"seconds": time_checked_launch(lambda: kernel[inputs.grid](*inputs.args, **values), inputs)}


def retime(name: str, tiny: bool, winners: list[int]) -> dict:
    """Return the microseconds of the best config and of each winner, by code that shares nothing with tunepool."""
    workload, inputs = prepare_workload(name, tiny)
    launches = {}
    for index, config in enumerate(workload.configs()):
        launch = functools.partial(workload.kernel[inputs.grid], *inputs.args, **config.all_kwargs())
        try:
            launch()
        except triton.OutOfResources:
            continue
        launches[index] = launch
    rough = interleaved_medians(launches, ROUGH_SAMPLES)
    limit = CLOSE * min(rough.values())
    contenders = {index: launch for index, launch in launches.items() if rough[index] < limit or index in winners}
    fine = interleaved_medians(contenders, ROUGH_SAMPLES if tiny else FINE_SAMPLES)
    return {"best_us": min(fine.values()), "winners_us": [fine[winner] for winner in winners]}


def interleaved_medians(launches: dict[int, Launch], rounds: int) -> dict[int, float]:
    """Sample each launch once a round, in random order and on a cold L2 cache. Return the medians in microseconds."""
    if ON_GPU:
        flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda").view(torch.int32)
    events = {index: event_pair() for index in launches}
    samples = {index: [] for index in launches}
    rng = random.Random(1)
    for _ in range(rounds):
        for index in rng.sample(list(launches), len(launches)):
            start, end = events[index]
            if ON_GPU:
                torch.cuda._sleep(300_000)  # keeps the host ahead of the GPU
                flush.zero_()
            start.record()
            launches[index]()
            end.record()
        synchronize()
        for index, (start, end) in events.items():
            samples[index].append(start.elapsed_time(end) * 1000)
    return {index: statistics.median(taken) for index, taken in samples.items()}


# The parent


def measure_workload(name: str, tiny: bool, with_triton: bool, scratch: Path) -> Runs:
    def with_cache(cache: str) -> Variables:
        return fresh_environment(scratch, f"{cache}-{name}")

    run = functools.partial(run_child, name=name, tiny=tiny)
    runs = {}
    cold_environment = with_cache("pool")
    runs["cold"] = run(running_pool_search, cold_environment)
    runs["cold"]["compiles_on_all_cores"] = compile_times(cold_environment).on_all_cores
    warm = [run(running_pool_search, with_cache("pool")) for _ in range(0 if tiny else WARM_REPEATS - 1)]
    runs["faults"] = run(running_pool_search, with_cache("pool"), faults=True)
    warm.append(runs["faults"])  # its first search has no faults either
    runs["warm"] = sorted(warm, key=lambda each: each["seconds"])[len(warm) // 2]
    runs["warm parts"] = run(warm_search_parts, with_cache("pool"))
    runs["bare loop"] = run(bare_loop_parts, with_cache("pool"))
    runs["two configs"] = run(running_pool_search, with_cache("two-configs"), count=2)
    script_environment = with_cache("script")  # three runs share its store
    runs["script"] = run(script_search, script_environment)
    runs["stored"] = run(stored_launch, script_environment)
    runs["pool first"] = run(script_search, with_cache("pool-first"), pool_first=True)
    runs["plain"] = run(plain_launch, script_environment, winner=runs["script"]["winner"])
    if with_triton:
        runs["Triton cold"] = run(triton_search, with_cache("triton"))
        runs["Triton warm"] = run(triton_search, with_cache("triton"))
        runs["Triton threaded"] = run(threaded_triton_search, with_cache("triton-threaded"))
        runs["Triton two configs"] = run(triton_search, with_cache("triton-two-configs"), count=2)

    searches = [runs[search] for search in WHOLE_SEARCHES if search in runs]
    runs["retimed"] = run(retime, with_cache("pool"), winners=[search["winner"] for search in searches])
    for search, microseconds in zip(searches, runs["retimed"]["winners_us"], strict=True):
        search["winner_over_best"] = microseconds / runs["retimed"]["best_us"]
    return runs


def row(
    title: str,
    values: Sequence[float],
    show: Callable[[float], str] = "{:.3f} s".format,
    mean: Callable[[Sequence[float]], float] = statistics.geometric_mean,
) -> list[str]:
    """Return a table's row, which has the value of each workload and then their mean."""
    return [title, *map(show, values), show(mean(values))]


def report(figures: dict[str, Runs]) -> None:
    def values(run: str, figure: str) -> list:
        return [runs[run][figure] for runs in figures.values()]

    ran_for_all = set.intersection(*map(set, figures.values()))
    print(describe_machine())

    rows = []
    for title, triton_run, tunepool_run, figure in COMPARISONS:
        ours = values(tunepool_run, figure)
        rows.append(row(title, ours))
        if triton_run in ran_for_all:
            theirs = values(triton_run, figure)
            ratios = [slow / fast for slow, fast in zip(theirs, ours, strict=True)]
            rows.append(row("  Triton", theirs))
            rows.append(row("  sooner by", ratios, "{:.1f}x".format))
    rows.append(row("Cold, its compiles on all cores", values("cold", "compiles_on_all_cores"), mean=statistics.mean))
    rows.append(row("Warm, later in the process", values("faults", "later_search")))
    rows.append(row("Starting a pool", values("cold", "start_up")))
    # A difference of times can be negative, and then has no geometric mean.
    rows.append(row("One illegal access adds", values("faults", "one_fault"), mean=statistics.mean))
    rows.append(row("Each of ten in a row adds", values("faults", "each_in_a_row"), mean=statistics.mean))
    print_table(["Search", *figures, "Mean"], rows)

    rows = []
    for title, run in (("A warm search", "warm parts"), ("A bare loop", "bare loop")):
        parts = values(run, "parts")
        rows.append(row(title, [sum(each.values()) for each in parts]))
        for part in parts[0]:
            rows.append(row(f"  {part}", [each[part] for each in parts], mean=statistics.mean))
    print_table(["Where the time goes", *figures, "Mean"], rows)

    rows = [row("The best config", values("retimed", "best_us"), "{:.1f} us".format)]
    for search in WHOLE_SEARCHES:
        if search in ran_for_all:
            ratios = values(search, "winner_over_best")
            rows.append(row(f"Behind it: {search}", ratios, lambda ratio: f"{ratio - 1:+.2%}"))
    print_table(["Winners, re-timed", *figures, "Mean"], rows)

    medians = values("bare loop", "winner_us")
    rows = [row(position, [each[position] for each in medians], "{:.1f} us".format) for position in medians[0]]
    print_table(["Samples in bursts", *figures, "Mean"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--no-stock", action="store_true", help="leave out Triton's autotuner, which takes minutes")
    parser.add_argument("--figures", type=Path, help="a JSON file that gathers the workloads of several commands")
    options = parser.parse_args()
    require_gpu(options.tiny)
    figures = load_figures(options.figures)
    with scratch_folder() as scratch:
        if not options.tiny:  # this run only fills the bytecode and page caches, for both sides
            run_child(script_search, fresh_environment(scratch, "warm-up"), name="rms_norm", tiny=False)
        for name in options.only:
            figures[name] = measure_workload(name, options.tiny, with_triton=not options.no_stock, scratch=scratch)
            save_figures(options.figures, figures)
    report(figures)


if __name__ == "__main__":
    main()
