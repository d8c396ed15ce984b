"""Run fla-core 0.6.0, unedited, under `tunepool run` and without it. Compare the times and the results. Needs a GPU."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench import fresh_environment, machine, require_gpu

TIMED = ["chunk_gla"]
OTHERS = ["chunk_retention", "chunk_delta_rule", "chunk_gated_delta_rule", "chunk_hgrn"]
TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps  # of the largest element, as torch.testing has it for bf16
POOLED = [sys.executable, "-m", "tunepool", "run", "--"]


def job(scratch: Path, cache: str, prefix: list[str], ops: list[str]) -> tuple[float, dict]:
    """The seconds from the start of a new process until its end, and its results."""
    file = scratch / "results.pt"
    command = [*prefix, sys.executable, str(Path(__file__).with_name("fla_job.py")), str(file), *ops]
    environment = fresh_environment(scratch, cache) | {"TUNEPOOL_STRICT": "1"}  # a fallback fails the job
    began = time.perf_counter()
    process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - began
    print(*(line for line in process.stderr.splitlines() if "configs tried" not in line), sep="\n", file=sys.stderr)
    process.check_returncode()
    if ops:
        print(f"{', '.join(ops)} {'with' if prefix else 'without'} tunepool: {seconds:.1f} s", flush=True)
    if prefix and ops:
        account(process.stderr)
    return seconds, torch.load(file)


def account(log: str) -> None:
    searches = re.findall(r"\((\d+) of (\d+) configs timed .*?; (not )?verified", log)
    timed, configs = (sum(int(search[column]) for search in searches) for column in (0, 1))
    verified = sum(not search[2] for search in searches)
    print(f"  {len(searches)} searches, {verified} verified; {timed} of {configs} configs timed", flush=True)
    for kernel, count, status in re.findall(r"(\w+): (\d+) x (\w+)", log):
        print(f"  {kernel}: {count} x {status}")
        if status not in ("too_large", "compile_error"):
            sys.exit("tunepool rejected a config that Triton would have timed.")


def worst_error(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return float(torch.stack([(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in pairs]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-stock-time", action="store_true", help="give Triton a warm compile cache, to save minutes"
    )
    options = parser.parse_args()
    require_gpu()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        job(scratch, "unused", POOLED, [])  # fills the bytecode and page caches, for both sides
        subprocess.run([*POOLED[:3], "demo"], env=fresh_environment(scratch, "unused"), capture_output=True, check=True)
        pooled_seconds, ours = job(scratch, "pooled", POOLED, TIMED)
        ours |= job(scratch, "pooled", POOLED, OTHERS)[1]
        theirs = job(scratch, "pooled", [], OTHERS)[1]  # on the binaries that the pool has left in the cache
        stock_seconds, timed = job(scratch, "pooled" if options.no_stock_time else "stock", [], TIMED)
    errors = {name: worst_error(ours[name], results) for name, results in (timed | theirs).items()}
    for name, error in errors.items():
        print(f"{name}: the largest difference is {error:.2g} of the largest element")
    if not options.no_stock_time:
        print(f"{TIMED[0]} from empty caches: {stock_seconds / pooled_seconds:.1f}x sooner")
    if not all(error <= TOLERANCE for error in errors.values()):
        sys.exit(f"The results differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
