"""Run fla, mamba, Liger and FlagGems, unedited, with and without `tunepool run`, and compare the results. Needs a GPU.

It fails if a result differs, if a search falls back to the caller's process, or if tunepool has searched nothing.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from bench import fresh_environment, machine, require_gpu
from library_job import OPS

TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps  # of the largest element; torch.testing's rtol for bf16
TUNEPOOL = sys.executable, "-m", "tunepool"
JOB = Path(__file__).with_name("library_job.py")


@dataclass(frozen=True)
class Run:
    """One process that has run one op."""

    seconds: float
    log: str
    results: list[torch.Tensor] | None  # None if it has failed


def run_op(scratch: Path, cache: str, op: str, pooled: bool) -> Run:
    """Run the op in a new process. Runs with the same `cache` share binaries, and never a choice of config."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    file = folder / "results.pt"
    launcher = (*TUNEPOOL, "run", "--") if pooled else ()
    environment = fresh_environment(scratch, cache)
    environment["TUNEPOOL_STRICT"] = "1"  # a fallback fails the job
    environment["FLAGGEMS_CACHE_DIR"] = str(folder)  # FlagGems keeps its own choices there
    command = [*launcher, sys.executable, str(JOB), op, str(file)]
    began = time.perf_counter()
    process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - began
    lines = [f"[{op}] {line}\n" for line in process.stderr.splitlines() if "configs tried" not in line]
    sys.stderr.write("".join(lines))
    return Run(seconds, process.stderr, torch.load(file) if process.returncode == 0 else None)


def largest_difference(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """Return it as a share of its tensor's largest element."""
    shares = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(shares).max())


def compare(scratch: Path, op: str) -> bool:
    """Print one line about the op, and return whether it has passed."""
    pooled = run_op(scratch, op, op, pooled=True)
    stock = run_op(scratch, op, op, pooled=False)  # Triton does its own search, on the pool's binaries
    if pooled.results is None or stock.results is None:
        print(f"{op}: FAILED {'without' if stock.results is None else 'with'} tunepool", flush=True)
        return False
    searches = re.findall(r"\((\d+) of (\d+) configs timed .*?; (not verified|verified)", pooled.log)
    timed = sum(int(search[0]) for search in searches)
    configs = sum(int(search[1]) for search in searches)
    verified = sum(search[2] == "verified" for search in searches)
    failures: Counter[str] = Counter()
    for count, status in re.findall(r": (\d+) x (\w+)", pooled.log):
        failures[status] += int(count)
    difference = largest_difference(pooled.results, stock.results)
    passed = bool(searches) and difference <= TOLERANCE
    facts = [f"{len(searches)} searches", f"{verified} verified", f"{timed} of {configs} configs timed"]
    facts += [f"{count} {status}" for status, count in failures.items()]
    facts.append(f"largest difference {difference:.2%} in {len(stock.results)} tensors")
    print(f"{op}: {'passed' if passed else 'FAILED'}: {', '.join(facts)}", flush=True)
    return passed


def time_from_empty_caches(scratch: Path, op: str) -> bool:
    run_op(scratch, "unused", op, pooled=True)  # this fills the bytecode and page caches, for both sides
    pooled = run_op(scratch, f"pooled {op}", op, pooled=True)
    stock = run_op(scratch, f"stock {op}", op, pooled=False)
    if pooled.results is None or stock.results is None:
        print(f"{op}: FAILED from empty caches")
        return False
    print(f"{op}: {stock.seconds:.1f} s with Triton, {pooled.seconds:.1f} s with tunepool", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"libraries, or ops among {', '.join(OPS)}")
    parser.add_argument("--jobs", type=int, default=4, help="how many ops are compared at once")
    parser.add_argument("--time", action="store_true", help="time each side from empty caches, in place of comparing")
    arguments = parser.parse_args()
    ops = [op for op in OPS if not arguments.names or {op, op.partition("_")[0]} & set(arguments.names)]
    if unknown := set(arguments.names) - {*ops, *(op.partition("_")[0] for op in ops)}:
        parser.error(f"no such library or op: {', '.join(sorted(unknown))}")
    require_gpu()
    print(machine(), flush=True)
    task, jobs = (time_from_empty_caches, 1) if arguments.time else (compare, arguments.jobs)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as threads:
        passed = list(threads.map(lambda op: task(Path(scratch), op), ops))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
