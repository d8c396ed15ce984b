"""Run fla, mamba, Liger and FlagGems, unedited, with and without `tunepool run`, and compare the results. Needs a GPU.

It fails if a result differs, if a search falls back to the caller's process, or if tunepool has searched nothing.
With `--tiny`, a stand-in takes the libraries' place.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from compile_times import compile_times
from harness import (
    TUNEPOOL,
    Variables,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_table,
    require_gpu,
    scratch_folder,
    tunepool_json,
)
from library_job import LIBRARY_OPS, stand_in

TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps  # as a share of the largest element; torch.testing's rtol for bf16
JOB = Path(__file__).with_name("library_job.py")
PASSED = "passed"
COMPARISON_HEADINGS = ("Op", "Outcome", "Searches", "Verified", "Configs timed", "Not timed", "Largest difference")
TIME_HEADINGS = (
    "Op",
    "Outcome",
    "Untuned pass",
    "Tuned pass",
    "Over the untuned",
    "Left out",
    "Winners' compiles",
    "Compiles on all cores",
    "Longest compiles",
    "Untuned",
    "tunepool run",
    "Triton",
    "Sooner by",
)

Row = dict[str, object]  # a table's cells, by their headings


@dataclass(frozen=True)
class Run:
    """A Run is one process that has run one op."""

    seconds: float
    environment: Variables
    tensors: list[torch.Tensor] | None  # None if the process has failed
    first_pass: float | None  # its seconds from after the import of torch until it had the tensors


def run_op(scratch: Path, op: str, cache: str, with_tunepool: bool) -> Run:
    """Run the op in a new process. Runs with the same `cache` share binaries, and never a choice of config."""
    python = [*TUNEPOOL, "run", "--", sys.executable] if with_tunepool else [sys.executable]
    return run_job(scratch, op, python, fresh_environment(scratch, cache))


def run_job(scratch: Path, op: str, python: list[str], environment: Variables, *options: str) -> Run:
    """Run the op in a new process, where `python` is the command that runs a script."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    file = folder / "results.pt"
    environment = dict(environment)
    environment["TUNEPOOL_STRICT"] = "1"  # a fallback fails the job
    environment["FLAGGEMS_CACHE_DIR"] = str(folder)  # FlagGems keeps its own choices there
    command = [*python, str(JOB), op, str(file), *options]
    began = time.perf_counter()
    process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - began
    without_progress = [line for line in process.stderr.splitlines() if "configs tried" not in line]
    sys.stderr.write("".join(f"[{op}] {line}\n" for line in without_progress))
    if process.returncode != 0:
        return Run(seconds, environment, None, None)
    return Run(seconds, environment, torch.load(file), float(file.with_suffix(".seconds").read_text()))


def describe_failure(ours: Run, theirs: Run) -> str | None:
    if theirs.tensors is None:
        return "FAILED without tunepool"
    if ours.tensors is None:
        return "FAILED with tunepool"
    return None


def largest_difference(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """Return the largest difference of any two elements, as a share of the largest element of their tensor."""
    shares = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(shares).max())


def compare(scratch: Path, op: str) -> Row:
    ours = run_op(scratch, op, cache=op, with_tunepool=True)
    theirs = run_op(scratch, op, cache=op, with_tunepool=False)  # Triton does its own search, on the pool's binaries
    failure = describe_failure(ours, theirs)
    if failure:
        return {"Op": op, "Outcome": failure}
    searches = tunepool_json(ours.environment, "results", "show")
    statuses = Counter(trial["status"] for search in searches for trial in search["trials"])
    difference = largest_difference(ours.tensors, theirs.tensors)
    return {
        "Op": op,
        "Outcome": PASSED if searches and difference <= TOLERANCE else "FAILED",
        "Searches": len(searches),
        "Verified": sum(bool(search["best"] and search["best"]["verified"]) for search in searches),
        "Configs timed": f"{statuses['ok']} of {statuses.total()}",
        "Not timed": ", ".join(f"{count} {status}" for status, count in statuses.items() if status != "ok"),
        "Largest difference": f"{difference:.2%} in {len(theirs.tensors)} tensors",
    }


def time_from_empty_caches(scratch: Path, op: str, warm_up: bool, with_triton: bool) -> Row:
    """Time the op with tunepool, then with tunepool's winners as Triton's only configs, and then with Triton."""
    if warm_up:  # this run only fills the bytecode and page caches, for all sides
        run_op(scratch, op, cache="warm-up", with_tunepool=True)
    ours = run_op(scratch, op, cache=f"tunepool-{op}", with_tunepool=True)
    if ours.tensors is None:
        return {"Op": op, "Outcome": "FAILED with tunepool"}
    searches = tunepool_json(ours.environment, "results", "show")
    winners = json.dumps({search["name"]: search["best"]["config_values"] for search in searches})
    environment = fresh_environment(scratch, f"untuned-{op}")
    untuned = run_job(scratch, op, [sys.executable], environment, "--untuned", winners)
    theirs = run_op(scratch, op, cache=f"triton-{op}", with_tunepool=False) if with_triton else untuned
    failure = describe_failure(ours, untuned) or describe_failure(ours, theirs)
    if failure:
        return {"Op": op, "Outcome": failure}
    statuses = [trial["status"] for search in searches for trial in search["trials"]]
    compiles = compile_times(ours.environment)
    row: Row = {
        "Op": op,
        "Outcome": PASSED,
        "Untuned pass": f"{untuned.first_pass:.1f} s",
        "Tuned pass": f"{ours.first_pass:.1f} s",
        "Over the untuned": f"{ours.first_pass / untuned.first_pass:.2f}",
        "Left out": f"{statuses.count('left_out')} of {len(statuses)}",
        "Winners' compiles": f"{compiles.winners:.1f} s",
        "Compiles on all cores": f"{compiles.on_all_cores:.1f} s",
        "Longest compiles": f"{compiles.longest:.1f} s",
        "Untuned": f"{untuned.seconds:.1f} s",
        "tunepool run": f"{ours.seconds:.1f} s",
    }
    if with_triton:
        row |= {"Triton": f"{theirs.seconds:.1f} s", "Sooner by": f"{theirs.seconds / ours.seconds:.1f}x"}
    return row


def library_of(op: str) -> str:
    return op.partition("_")[0]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"libraries, or ops among {', '.join(LIBRARY_OPS)}")
    parser.add_argument("--jobs", type=int, default=4, help="how many ops are compared at once")
    parser.add_argument("--time", action="store_true", help="time each side from empty caches, in place of comparing")
    parser.add_argument(
        "--no-stock", action="store_true", help="time no run of Triton's autotuner, which takes minutes"
    )
    parser.add_argument("--warm", action="store_true", help="PYTHONPYCACHEPREFIX is filled already")
    options = parser.parse_args()
    unknown = set(options.names) - {*LIBRARY_OPS, *map(library_of, LIBRARY_OPS)}
    if unknown:
        parser.error(f"no such library or op: {', '.join(sorted(unknown))}")
    if options.tiny:
        ops = [stand_in.__name__]
    elif options.names:
        ops = [op for op in LIBRARY_OPS if op in options.names or library_of(op) in options.names]
    else:
        ops = list(LIBRARY_OPS)
    require_gpu(options.tiny)
    print(describe_machine(), flush=True)
    with scratch_folder() as scratch:
        if options.time:
            headings = TIME_HEADINGS
            warm_up = not (options.tiny or options.warm)
            rows = [time_from_empty_caches(scratch, op, warm_up, not options.no_stock) for op in ops]
        else:
            headings = COMPARISON_HEADINGS
            with ThreadPoolExecutor(options.jobs) as threads:
                rows = list(threads.map(functools.partial(compare, scratch), ops))
    print_table(headings, [[row.get(heading, "") for heading in headings] for row in rows])
    sys.exit(0 if all(row["Outcome"] == PASSED for row in rows) else 1)


if __name__ == "__main__":
    main()
