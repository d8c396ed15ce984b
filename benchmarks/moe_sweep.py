"""Time the fused-MoE example's sweep against a serial loop, re-time the winners, and kill and resume a sweep.

Each part is a process of its own, which starts from empty caches and is timed from its start to its end. Needs a GPU.
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import triton
from typer.testing import CliRunner

import tunepool
from harness import (
    ON_GPU,
    POOL_DEVICE,
    ROOT,
    Child,
    Variables,
    argument_parser,
    describe_machine,
    exit_on_sigterm,
    fresh_environment,
    load_figures,
    print_rows,
    print_table,
    require_gpu,
    run_child,
    running_daemon,
    save_figures,
    scratch_folder,
    tunepool_json,
)
from searches import event_pair
from tunepool.cli.app import app
from tunepool.pool.remote import status_of
from tunepool.runtime.host.addresses import endpoint_for

sys.path.insert(0, str(ROOT / "examples"))
import fused_moe_sweep as moe

PARTS = ("resume", "exhaustive", "guided", "picks", "serial")
STRATEGIES = ("exhaustive", "guided")
# On a GPU, the first three are the numbers of vLLM's tuner.
CALLS_PER_SAMPLE = 10 if ON_GPU else 1
WARM_UPS = 5 if ON_GPU else 0
SAMPLES = 10 if ON_GPU else 1
RETIMING_ROUNDS = 100 if ON_GPU else 1
IDLE_SECONDS = 60


def get_task(size: str) -> moe.Task:
    if size == "full":
        return moe.FULL
    if size == "small":
        axes = moe.AXES | {"BLOCK_SIZE_K": [64], "GROUP_SIZE_M": [1, 16], "num_stages": [2, 3]}
        return moe.FULL._replace(batch_sizes=(16, 1024), space=tunepool.Space(axes, where=moe.is_plausible))
    # The interpreter takes its time for each program, so these configs have few.
    axes = {name: [value] for name, value in moe.BASELINE.items()} | {"BLOCK_SIZE_M": [16, 32, 64]}
    return moe.TINY._replace(batch_sizes=(1,), space=tunepool.Space(axes))


def make_sampler(config: dict, arguments: tuple) -> Callable[[], float]:
    """Return a function that times a config which has already run, in microseconds a call, without tunepool."""

    def calls() -> None:
        for _ in range(CALLS_PER_SAMPLE):
            moe.fused_moe(config, *arguments)

    start, end = event_pair()
    replay = calls
    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        replay = graph.replay

    def sample() -> float:
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / CALLS_PER_SAMPLE

    return sample


def seeded_arguments(task: moe.Task, tokens: int) -> tuple:
    torch.manual_seed(0)  # as in the workers, for the same routing
    return moe.make_arguments(task.layer, tokens, moe.DEVICE)


def try_launch(config: dict, arguments: tuple) -> bool:
    """Run the config once, and return whether it fits the GPU."""
    try:
        moe.fused_moe(config, *arguments)
    except triton.OutOfResources:
        return False
    return True


# The parts, each of which runs in a child


def warm_up() -> dict:
    """Fill the bytecode and page caches, for both sides."""
    with tunepool.Pool([POOL_DEVICE]):
        moe.sweep(moe.TINY._replace(batch_sizes=(1,)), strategy="guided", max_trials=2)
    return {}


def serial_loop(size: str, sample_size: int, seed: int) -> dict:
    """Return the seconds of each sampled config over all batch sizes. It is compiled only for the first of those."""
    task = get_task(size)
    others = [config for config in task.space if config != moe.BASELINE]
    sample = random.Random(seed).sample(others, min(sample_size, len(others)))
    # The baseline goes first and pays for what all configs share, which must not be scaled up.
    configs = [moe.BASELINE, *sample]
    first_calls = [0.0] * len(configs)
    totals = [0.0] * len(configs)
    for tokens in task.batch_sizes:
        arguments = seeded_arguments(task, tokens)
        for index, config in enumerate(configs):
            began = time.perf_counter()
            fits = try_launch(config, arguments)
            first_calls[index] += time.perf_counter() - began
            if fits:
                take_sample = make_sampler(config, arguments)
                for _ in range(WARM_UPS + SAMPLES):
                    take_sample()
            totals[index] += time.perf_counter() - began
    return {"totals": totals[1:], "first_calls": first_calls[1:], "left_out": len(others) - len(sample)}


def sweep(size: str, strategy: str, max_trials: int | None, seed: int, reports: str | None) -> dict:
    pool = tunepool.connect() if "TUNEPOOL_ADDRESS" in os.environ else tunepool.Pool([POOL_DEVICE])
    with pool:
        results = moe.sweep(get_task(size), strategy=strategy, max_trials=max_trials, seed=seed)
    errors = [result.error or "not verified" for result in results.values() if result.verified != "reference"]
    if errors:
        sys.exit("\n".join(errors))
    if reports:
        tunepool.export.to_html(results, Path(reports, f"{strategy}.html"))
    return {
        "winners": {tokens: result.best.config for tokens, result in results.items()},
        "winner_us": {tokens: result.best.time_us for tokens, result in results.items()},
        "trials": sum(len(result.trials) for result in results.values()),
        "timed_here": sum(map(count_timed_here, results.values())),
    }


def count_timed_here(result: tunepool.Result) -> int:
    """Return how many trials this process has timed, and did not get from the store."""
    return len({each.subject for each in result.timeline if each.kind == "trial" and not each.failure})


def retime_winners(size: str, winners: dict[str, dict[str, dict]]) -> dict:
    """Sample the baseline and each strategy's winner in turn, and return their medians for each batch size."""
    task = get_task(size)
    rng = random.Random(0)
    medians = {}
    for tokens in task.batch_sizes:
        arguments = seeded_arguments(task, tokens)
        configs = {strategy: winners[strategy][str(tokens)] for strategy in STRATEGIES} | {"baseline": moe.BASELINE}
        for config in configs.values():
            torch.testing.assert_close(moe.fused_moe(config, *arguments), moe.reference(*arguments), rtol=0, atol=2e-2)
        samplers = {name: make_sampler(config, arguments) for name, config in configs.items()}
        samples = {name: [] for name in configs}
        for _ in range(RETIMING_ROUNDS):
            for name in rng.sample(list(configs), len(configs)):
                samples[name].append(samplers[name]())
        medians[tokens] = {name: statistics.median(taken) for name, taken in samples.items()}
    return {"medians": medians}


# The parent


def start_sweep(strategy: str, options: argparse.Namespace, environment: Variables) -> Child:
    max_trials = options.max_trials if strategy == "guided" else None
    reports = str(options.reports) if options.reports else None
    return Child(
        sweep,
        environment,
        size=options.size,
        strategy=strategy,
        max_trials=max_trials,
        seed=options.seed,
        reports=reports,
    )


def count_stored_trials(environment: Variables) -> int:
    """Return how many timed trials the store has, with those that a killed process left in its journal."""
    # The command runs in this process, since a sweep stores dozens of trials while a new process starts.
    variables = {"TUNEPOOL_HOME": environment["TUNEPOOL_HOME"]}
    listing = CliRunner().invoke(app, ["results", "list", "--json"], env=variables, catch_exceptions=False)
    if listing.exit_code:
        sys.exit(listing.output)
    return sum(result["timed"] for result in json.loads(listing.stdout))


def kill_and_check_pool(child: Child) -> None:
    """Kill only the child, and check that its pool ends by itself."""
    pool = psutil.Process(child.process.pid).children(recursive=True)
    child.process.kill()
    child.process.wait()
    _, alive = psutil.wait_procs(pool, timeout=20)
    survivors = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    if survivors:
        sys.exit(f"These processes outlived the sweep: {survivors}")


def wait_until_idle(client_environment: Variables) -> None:
    """Wait until the client's daemon has ended its searches, after which no trial is added to its store."""
    deadline = time.monotonic() + IDLE_SECONDS
    while tunepool_json(client_environment, "status")["searches"]:
        if time.monotonic() > deadline:
            sys.exit(f"The daemon still runs the sweep {IDLE_SECONDS} s after its client has ended.")


def kill_and_resume(strategy: str, options: argparse.Namespace, environment: Variables, store: Variables) -> dict:
    """Kill a sweep once half of its trials have ended, and run it again.

    The sweep has the variables `environment`. Trials are counted in the store that the variables `store` name.
    """
    task = get_task(options.size)
    trials_per_case = len(list(task.space))
    if strategy == "guided":
        trials_per_case = min(trials_per_case, options.max_trials)
    half = trials_per_case * len(task.batch_sizes) / 2

    def count_trials_so_far() -> int:
        if not options.daemon:
            return count_stored_trials(store)
        # The daemon's database is behind its searches, by enough to matter in a short sweep.
        keys = environment["TUNEPOOL_KEY"], environment["TUNEPOOL_SERVER_KEY"]
        status = status_of(endpoint_for(environment["TUNEPOOL_ADDRESS"], *keys))
        return sum(status.totals.trials.values()) + sum(search.done for search in status.searches)

    def count_final_trials() -> int:
        if options.daemon:
            wait_until_idle(environment)
        return count_stored_trials(store)

    began = time.perf_counter()
    with start_sweep(strategy, options, environment) as first:
        while first.is_running() and count_trials_so_far() < half:
            time.sleep(0.05)
        killed_after = time.perf_counter() - began
        if first.is_running():
            kill_and_check_pool(first)
        elif first.process.returncode or not options.tiny:  # a tiny sweep can end between two looks at the store
            sys.exit(f"The sweep ended with status {first.process.returncode} before it could be killed.")
    stored = count_final_trials()

    with start_sweep(strategy, options, environment) as second:
        figures = second.result()
    timed_again = stored + figures["timed_here"] - count_final_trials()
    return figures | {"killed_after": killed_after, "stored": stored, "timed_again": timed_again}


def resume_from_empty_caches(strategy: str, options: argparse.Namespace, scratch: Path) -> dict:
    environment = fresh_environment(scratch, f"resume-{strategy}")
    if not options.daemon:
        return kill_and_resume(strategy, options, environment, store=environment)
    with running_daemon(fresh_environment(scratch, f"resume-{strategy}-node"), [POOL_DEVICE]) as daemon:
        return kill_and_resume(strategy, options, environment | daemon.peer_variables, store=daemon.environment)


def run_part(part: str, options: argparse.Namespace, figures: dict, scratch: Path) -> dict:
    if part == "resume":
        sweeps = {name: resume_from_empty_caches(name, options, scratch) for name in dict.fromkeys(options.resumed)}
        return {"sweeps": sweeps, "pool": "a daemon" if options.daemon else "a private pool"}
    environment = fresh_environment(scratch, part)
    if part == "serial":
        return run_child(serial_loop, environment, size=options.size, sample_size=options.sample, seed=options.seed)
    if part == "picks":
        winners = {strategy: figures[strategy]["winners"] for strategy in STRATEGIES}
        return run_child(retime_winners, environment, size=options.size, winners=winners)
    with start_sweep(part, options, environment) as child:
        return child.result()


def scale_up(loop: dict) -> tuple[float, float]:
    """Return the seconds that the serial loop would take over the whole space, and the standard error of that."""
    totals = loop["totals"]
    left_out = loop["left_out"]
    seconds = loop["process_seconds"] + left_out * statistics.mean(totals)
    error = statistics.stdev(totals) * math.sqrt(left_out * (left_out + len(totals)) / len(totals))
    return seconds, error


def report_times(figures: dict, task: moe.Task) -> None:
    rows = []
    serial_seconds = None
    if "serial" in figures:
        loop = figures["serial"]
        serial_seconds, error = scale_up(loop)
        print(
            f"The serial loop's time is scaled up from a random sample of {len(loop['totals'])} configs, with a "
            f"standard error of {error:.0f} s. Its process took {loop['process_seconds']:.1f} s, and "
            f"{sum(loop['first_calls']) / sum(loop['totals']):.0%} of a config's time is first calls, which compile."
        )
        rows.append(["serial loop", len(list(task.space)) * len(task.batch_sizes), f"{serial_seconds:.0f} s", ""])
    for strategy in STRATEGIES:
        if strategy in figures:
            seconds = figures[strategy]["process_seconds"]
            sooner = "" if serial_seconds is None else f"{serial_seconds / seconds:.1f}x"
            rows.append([strategy, figures[strategy]["trials"], f"{seconds:.1f} s", sooner])
    if rows:
        print_table(["Sweep", "Trials", "Time", "Sooner by"], rows)


def report_winners(figures: dict) -> None:
    rows = []
    for tokens, medians in figures["picks"]["medians"].items():
        if figures["guided"]["winners"][tokens] == figures["exhaustive"]["winners"][tokens]:
            behind = "the same config"
        else:
            behind = f"{medians['guided'] / medians['exhaustive'] - 1:+.1%}"
        rows.append([tokens, *(f"{medians[name]:.1f} us" for name in ("baseline", *STRATEGIES)), behind])
    print_table(["Batch size", "baseline", *STRATEGIES, "guided is behind by"], rows)


def report_resume(resume: dict) -> None:
    sweeps = []
    winners = []
    for strategy, figures in resume["sweeps"].items():
        sweeps.append(
            {
                "Resumed": strategy,
                "Through": resume["pool"],
                "Killed after": f"{figures['killed_after']:.1f} s",
                "Trials stored by then": figures["stored"],
                "The next process": f"{figures['process_seconds']:.1f} s",
                "Trials that it timed": figures["timed_here"],
                "Timed again": figures["timed_again"],
            }
        )
        for tokens, config in figures["winners"].items():
            time_us = figures["winner_us"][tokens]
            winners.append({"Resumed winner": strategy, "Batch size": tokens, "Time": f"{time_us:.1f} us", **config})
    print_rows(sweeps)
    print_rows(winners)


def report(figures: dict, task: moe.Task) -> None:
    print(*sorted({part["machine"] for part in figures.values()}), sep="\n")
    print(f"{len(list(task.space))} configs, batch sizes {task.batch_sizes}, {task.layer}")
    report_times(figures, task)
    if "picks" in figures:
        report_winners(figures)
    if "resume" in figures:
        report_resume(figures["resume"])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--figures", type=Path, help="a JSON file that gathers the parts of several commands")
    parser.add_argument("--reports", type=Path, help="a folder for each sweep's HTML report, whose writing is timed")
    parser.add_argument("--sample", type=int, default=60, help="how many configs the serial loop tries")
    parser.add_argument("--max-trials", type=int, default=100, help="guided's budget for each batch size")
    parser.add_argument("--resumed", nargs="+", choices=STRATEGIES, default=["exhaustive"], help="the sweeps to kill")
    parser.add_argument("--daemon", action="store_true", help="run the sweeps that are killed through a daemon")
    parser.add_argument("--small", action="store_true", help="sweep a tenth of the space on two batch sizes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.sample < 2:
        parser.error("--sample must be at least 2")
    options.size = "small" if options.small else "full"
    if options.tiny:
        options.size = "tiny"
    figures = load_figures(options.figures)
    if "picks" in options.only and not {*STRATEGIES} <= {*figures, *options.only}:
        parser.error("picks needs the figures of exhaustive and guided: run them too, or give their --figures")
    require_gpu(options.tiny)
    exit_on_sigterm()
    if options.reports:
        options.reports.mkdir(parents=True, exist_ok=True)

    with scratch_folder() as scratch:
        # The resumed sweep runs first and is compared with nothing, so it serves as the warm-up.
        if "resume" not in options.only:
            run_child(warm_up, fresh_environment(scratch, "warm-up"))
        for part in sorted(set(options.only), key=PARTS.index):
            figures[part] = run_part(part, options, figures, scratch)
            figures[part]["machine"] = describe_machine()
            if part in STRATEGIES:
                figures.pop("picks", None)  # those times were of an earlier run's winners
            save_figures(options.figures, figures)
    report(figures, get_task(options.size))
    if "resume" in options.only and any(each["timed_again"] for each in figures["resume"]["sweeps"].values()):
        sys.exit("A resumed sweep has not timed exactly the trials that its store lacked.")


if __name__ == "__main__":
    main()
