"""Time the fused-MoE example's sweep against a serial loop, check guided's picks, and kill and resume a sweep.

Each part is a process of its own, which starts from empty caches and is timed from its start to its end. Needs a GPU,
or `--tiny` with TRITON_INTERPRET=1, which tests only the plumbing.
"""

import argparse
import json
import math
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import torch
import triton

import tunepool
from bench import fresh_environment, machine, require_gpu

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import fused_moe_sweep as moe

PARTS = "resume", "exhaustive", "guided", "picks", "serial"
SOONER_TARGETS, BEHIND_TARGET = {"exhaustive": 10, "guided": 40}, 0.03
ON_GPU = moe.DEVICE == "cuda"
CALLS_PER_GRAPH, WARM_UPS, SAMPLES = (10, 5, 10) if ON_GPU else (1, 0, 1)  # the first are those of vLLM's tuner
RETIMING_ROUNDS = 100 if ON_GPU else 3


def sampler(config: dict, arguments: tuple):
    """A function that gives the microseconds of one call, for a config that has run. It uses nothing of tunepool's."""

    def calls():
        for _ in range(CALLS_PER_GRAPH):
            moe.fused_moe(config, *arguments)

    def by_wall_clock():
        began = time.perf_counter()
        calls()
        return (time.perf_counter() - began) * 1e6 / CALLS_PER_GRAPH

    def by_replay():
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / CALLS_PER_GRAPH

    if not ON_GPU:
        return by_wall_clock
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        calls()
    return by_replay


def seeded_arguments(task: moe.Task, tokens: int) -> tuple:
    torch.manual_seed(0)  # as in the workers, for the same routing
    return moe.make_arguments(task.layer, tokens, moe.DEVICE)


def launches(config: dict, arguments: tuple) -> bool:
    try:
        moe.fused_moe(config, *arguments)
    except triton.OutOfResources:
        return False
    return True


def serial(task: moe.Task, options: argparse.Namespace) -> dict:
    """The seconds of each sampled config over all batch sizes. Later ones find its binaries in Triton's memory."""
    others = [config for config in task.space if config != moe.BASELINE]
    sample = random.Random(options.seed).sample(others, min(options.sample, len(others)))
    # The baseline goes first and pays for what all configs share, which must not be scaled up.
    configs = [moe.BASELINE, *sample]
    first_calls, totals = [0.0] * len(configs), [0.0] * len(configs)
    for tokens in task.batch_sizes:
        arguments = seeded_arguments(task, tokens)
        for n, config in enumerate(configs):
            began = time.perf_counter()
            fits = launches(config, arguments)
            first_calls[n] += time.perf_counter() - began
            if fits:
                take_sample = sampler(config, arguments)
                for _ in range(WARM_UPS + SAMPLES):
                    take_sample()
            totals[n] += time.perf_counter() - began
    return {"totals": totals[1:], "first_calls": first_calls[1:], "left_out": len(others) - len(sample)}


def swept(task: moe.Task, options: argparse.Namespace) -> dict:
    budget = {"max_trials": options.max_trials} if options.child == "guided" else {}
    with tunepool.Pool(["cuda:0" if ON_GPU else "cpu"]):
        results = moe.sweep(task, strategy=options.child, seed=options.seed, **budget)
    if errors := [result.error or "not verified" for result in results.values() if result.verified != "reference"]:
        sys.exit("\n".join(errors))
    if options.reports:
        tunepool.export.to_html(results, options.reports / f"{options.child}.html")
    return {
        "picks": {tokens: result.best.config for tokens, result in results.items()},
        "trials": sum(len(result.trials) for result in results.values()),
        "ran": sum(map(trials_run, results.values())),
    }


def trials_run(result: tunepool.Result) -> int:
    """Those that this process has timed, and did not get from the store."""
    return len({each.subject for each in result.timeline if each.kind == "trial" and not each.failure})


def picks(task: moe.Task, options: argparse.Namespace) -> dict:
    """For each batch size, the median times of the two picks and of the baseline, sampled in turn."""
    figures, medians, shuffler = json.loads(options.figures.read_text()), {}, random.Random(0)
    for tokens in task.batch_sizes:
        arguments = seeded_arguments(task, tokens)
        configs = {name: figures[name]["picks"][str(tokens)] for name in SOONER_TARGETS} | {"baseline": moe.BASELINE}
        for config in configs.values():
            torch.testing.assert_close(moe.fused_moe(config, *arguments), moe.reference(*arguments), rtol=0, atol=2e-2)
        samplers = {name: sampler(config, arguments) for name, config in configs.items()}
        samples = {name: [] for name in configs}
        for _ in range(RETIMING_ROUNDS):
            for name in shuffler.sample(list(configs), len(configs)):
                samples[name].append(samplers[name]())
        medians[tokens] = {name: statistics.median(taken) for name, taken in samples.items()}
    return {"medians": medians}


def start(child: str, options: argparse.Namespace, environment: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, __file__, *sys.argv[1:], "--figures", str(options.figures), "--child", child]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def measure(child: str, options: argparse.Namespace, environment: dict[str, str]) -> dict:
    began = time.perf_counter()
    process = start(child, options, environment)
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"The {child} process ended with status {process.returncode}.")
    return json.loads(output.splitlines()[-1]) | {"seconds": time.perf_counter() - began}


def stored_trials(home: str) -> int:
    address = f"{Path(home, 'trials.sqlite').as_uri()}?mode=ro"
    with closing(sqlite3.connect(address, uri=True)) as database:
        timed = "SELECT DISTINCT problem, trial FROM trials WHERE status = 'ok'"
        return database.execute(f"SELECT count(*) FROM ({timed})").fetchone()[0]


def kill_and_resume(task: moe.Task, options: argparse.Namespace, environment: dict[str, str]) -> dict:
    configs = len(list(task.space))
    each = min(configs, options.max_trials) if options.resumed == "guided" else configs
    home, half = environment["TUNEPOOL_HOME"], each * len(task.batch_sizes) / 2
    began, stored = time.perf_counter(), 0
    with start(options.resumed, options, environment) as victim:
        while stored < half:
            if victim.poll() is not None:
                sys.exit(f"The sweep ended with status {victim.returncode} before it could be killed.")
            time.sleep(0.25)
            with suppress(sqlite3.OperationalError):  # there is no store yet
                stored = stored_trials(home)
        pool = psutil.Process(victim.pid).children(recursive=True)
        victim.kill()
    killed_after = time.perf_counter() - began
    if survivors := [each for each in psutil.wait_procs(pool, timeout=20)[1] if each.status() != psutil.STATUS_ZOMBIE]:
        sys.exit(f"These outlived the sweep: {survivors}")
    # Reading the store takes in the trials that had only reached a journal.
    listing = [sys.executable, "-m", "tunepool", "results", "list"]
    subprocess.run(listing, env=environment, stdout=subprocess.DEVNULL, check=True)
    killed = {"strategy": options.resumed, "stored": stored_trials(home), "killed_after": killed_after}
    return killed | measure(options.resumed, options, environment) | {"stored_in_the_end": stored_trials(home)}


def scaled_up(loop: dict) -> tuple[float, float]:
    """The seconds that the serial loop would take over the whole space, and the standard error of that."""
    totals, left_out = loop["totals"], loop["left_out"]
    error = statistics.stdev(totals) * math.sqrt(left_out * (left_out + len(totals)) / len(totals))
    return loop["seconds"] + left_out * statistics.mean(totals), error


def report(figures: dict, task: moe.Task) -> None:
    def verdict(met):
        return "met" if met else "MISSED"

    print(*sorted({part["machine"] for part in figures.values()}), sep="\n")
    print(f"{len(list(task.space))} configs, batch sizes {task.batch_sizes}, {task.layer}")
    if loop := figures.get("serial"):
        serial_seconds, error = scaled_up(loop)
        print(
            f"serial: {serial_seconds:.0f} s (standard error {error:.0f} s), scaled up from a random sample of "
            f"{len(loop['totals'])} configs, for which the process took {loop['seconds']:.1f} s; "
            f"{sum(loop['first_calls']) / sum(loop['totals']):.0%} is first calls, which compile"
        )
    for name, target in SOONER_TARGETS.items():
        if part := figures.get(name):
            line = f"{name}: {part['seconds']:.1f} s for {part['trials']} trials"
            if loop:
                sooner = serial_seconds / part["seconds"]
                line += f", {sooner:.1f}x sooner than serial (target {target}x: {verdict(sooner >= target)})"
            print(line)
    for tokens, us in figures.get("picks", {}).get("medians", {}).items():
        behind = us["guided"] / us["exhaustive"] - 1
        same = figures["guided"]["picks"][tokens] == figures["exhaustive"]["picks"][tokens]
        times = ", ".join(f"{name} {each:.1f} us" for name, each in us.items())
        outcome = f"target {BEHIND_TARGET:.0%}: {verdict(same or behind <= BEHIND_TARGET)}"
        print(f"batch size {tokens}, re-timed: {times}; guided {behind:+.1%}{', the same config' * same} ({outcome})")
    if part := figures.get("resume"):
        print(
            f"resume: {part['strategy']} was killed after {part['killed_after']:.1f} s with {part['stored']} timed "
            f"trials stored; the next process timed {part['ran']} in {part['seconds']:.1f} s, of which "
            f"{part['stored'] + part['ran'] - part['stored_in_the_end']} were among those"
        )


def run(task: moe.Task, options: argparse.Namespace, scratch: Path) -> None:
    options.figures = options.figures or scratch / "figures.json"
    figures = json.loads(options.figures.read_text()) if options.figures.exists() else {}
    if "picks" in options.only and not {*SOONER_TARGETS} <= {*figures, *options.only}:
        sys.exit("picks needs the figures of exhaustive and guided: run them too, or give their --figures.")
    if options.reports:
        options.reports.mkdir(parents=True, exist_ok=True)
    where = machine() if ON_GPU else f"Triton's interpreter, {len(os.sched_getaffinity(0))} cores: no measure of speed"
    if "resume" not in options.only:  # which is compared with nothing, and warms up as much
        measure("warm-up", options, fresh_environment(scratch, "unused"))
    for name in (name for name in PARTS if name in options.only):
        environment = fresh_environment(scratch, name)
        part = kill_and_resume(task, options, environment) if name == "resume" else measure(name, options, environment)
        if name in SOONER_TARGETS:
            figures.pop("picks", None)  # those were an earlier run's
        figures[name] = part | {"machine": where}
        options.figures.write_text(json.dumps(figures))
        print(f"{name} is done, in {part['seconds']:.1f} s", file=sys.stderr)
    report(figures, task)


def warm_up(task: moe.Task, options: argparse.Namespace) -> dict:
    """Fills the bytecode and page caches, for both sides."""
    with tunepool.Pool(["cuda:0" if ON_GPU else "cpu"]):
        moe.sweep(moe.TINY._replace(batch_sizes=(1,)), strategy="guided", max_trials=2)
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--figures", type=Path, help="a JSON file that gathers the parts of several commands")
    parser.add_argument(
        "--reports", type=Path, help="a folder for each sweep's HTML report, whose writing is timed too"
    )
    parser.add_argument("--sample", type=int, default=60, help="how many configs the serial loop tries")
    parser.add_argument("--max-trials", type=int, default=100, help="guided's budget for each batch size")
    parser.add_argument("--resumed", choices=SOONER_TARGETS, default="exhaustive", help="the sweep that is killed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true")
    children = {"warm-up": warm_up, "serial": serial, "exhaustive": swept, "guided": swept, "picks": picks}
    parser.add_argument("--child", choices=list(children), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sample < 2:
        parser.error("--sample must be at least 2")
    if ON_GPU:
        require_gpu()
    task = moe.TINY if options.tiny else moe.FULL
    if options.child:
        print(json.dumps(children[options.child](task, options)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        run(task, options, Path(scratch))


if __name__ == "__main__":
    main()
