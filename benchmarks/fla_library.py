"""Run fla-core 0.6.0, unedited, under `tunepool run` and without it. Compare the results and the times. Needs a GPU."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import fresh_environment, machine, require_gpu

TIMED = "chunk_gla"
OTHERS = "chunk_retention", "chunk_delta_rule", "chunk_gated_delta_rule", "chunk_hgrn"
TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps  # of the largest element; torch.testing's rtol for bf16
TUNEPOOL = sys.executable, "-m", "tunepool"
JOB = Path(__file__).with_name("fla_job.py")


def job(scratch: Path, cache: str, op: str, pooled: bool, timeout: float | None = None) -> tuple[float, list]:
    """The seconds from the start of a new process until its end, and its results."""
    file = Path(tempfile.mkdtemp(dir=scratch), "results.pt")
    command = [*((*TUNEPOOL, "run", "--") if pooled else ()), sys.executable, str(JOB), str(file), op]
    environment = fresh_environment(scratch, cache) | {"TUNEPOOL_STRICT": "1"}  # a fallback fails the job
    began = time.perf_counter()
    process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=timeout)
    seconds = time.perf_counter() - began
    print(*(line for line in process.stderr.splitlines() if "configs tried" not in line), sep="\n", file=sys.stderr)
    process.check_returncode()
    if pooled and op:
        account(op, process.stderr)
    return seconds, torch.load(file).get(op)


def account(op: str, log: str) -> None:
    searches = re.findall(r"\((\d+) of (\d+) configs timed .*?; (not )?verified", log)
    timed, configs = (sum(int(search[column]) for search in searches) for column in (0, 1))
    verified = sum(not search[2] for search in searches)
    failures = re.findall(r": (\d+) x (\w+)", log)
    counts = f"{len(searches)} searches, {verified} verified; {timed} of {configs} configs timed"
    print(f"{op}: {counts}" + "".join(f", {count} {status}" for count, status in failures), flush=True)
    if any(status not in ("too_large", "compile_error") for _, status in failures):
        sys.exit("tunepool rejected a config that Triton would have timed.")


def compare(op: str, ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    errors = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in zip(ours, theirs, strict=True)]
    worst = float(torch.stack(errors).max())
    print(f"{op}: in {len(errors)} tensors, the largest difference is {worst:.2g} of the largest element", flush=True)
    return worst <= TOLERANCE


def run(scratch: Path, deadline: float | None) -> bool:
    def agrees(op, ours=None):
        """Triton tunes on the binaries that the pool has left in the cache."""
        ours = ours or job(scratch, "pooled", op, pooled=True)[1]
        return compare(op, ours, job(scratch, "pooled", op, pooled=False)[1])

    with subprocess.Popen([*TUNEPOOL, "demo"], env=fresh_environment(scratch, "unused"), stdout=sys.stderr):
        job(scratch, "unused", "", pooled=True)  # these two fill the bytecode and page caches, for both sides
    pooled_seconds, results = job(scratch, "pooled", TIMED, pooled=True)
    print(f"{TIMED} from empty caches, with tunepool: {pooled_seconds:.1f} s", flush=True)
    with ThreadPoolExecutor(1 + len(OTHERS)) as threads:  # none of these is timed
        verdicts = [threads.submit(agrees, TIMED, results), *(threads.submit(agrees, op) for op in OTHERS)]
    try:
        seconds, bound = job(scratch, "stock", TIMED, False, deadline and deadline - time.monotonic())[0], ""
    except subprocess.TimeoutExpired as stopped:
        seconds, bound = stopped.timeout, "more than "
    print(f"{TIMED} from empty caches, without: {bound}{seconds:.1f} s, {bound}{seconds / pooled_seconds:.1f}x as long")
    return all(verdict.result() for verdict in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, help="stop Triton's cold run once the benchmark has taken these seconds")
    limit = parser.parse_args().limit
    deadline = limit and time.monotonic() + limit
    require_gpu()
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        if not run(Path(scratch), deadline):
            sys.exit(f"The results differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
