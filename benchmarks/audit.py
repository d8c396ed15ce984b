"""Audit fla, mamba and Liger at even and ragged lengths, and measure how fast pairs are checked. Needs a GPU.

The first audits run side by side from empty caches. With `--tiny`, a stand-in takes the libraries' place.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import (
    TUNEPOOL,
    Variables,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_rows,
    require_gpu,
    scratch_folder,
)
from tunepool.audit.findings import Cause

LIBRARIES = ("fla", "mamba", "liger")
JOB = Path(__file__).with_name("audited_job.py")


def rate(launches: list[dict]) -> str:
    """Return how many pairs a second the audits of these launches have checked."""
    fresh = [launch for launch in launches if not launch["remembered"]]
    pairs = sum(Cause(config["cause"]).was_launched for launch in fresh for config in launch["configs"])
    return f"{pairs / sum(launch['ended'] - launch['began'] for launch in fresh):.0f}" if pairs else ""


def audit(name: str, libraries: list[str], flags: list[str], environment: Variables, keep: Path | None) -> dict:
    """Audit the libraries in one process, and return a row of the table."""
    command = [*TUNEPOOL, "audit", "--json", *flags, "--", sys.executable, JOB, *libraries]
    began = time.perf_counter()
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    lines = [line for line in process.stderr.splitlines() if not line.startswith("tunepool: audited")]
    sys.stderr.write("".join(f"[{name}] {line}\n" for line in lines))
    if keep is not None:
        (keep / f"{name.replace(' ', '_')}.json").write_text(process.stdout)
    result = json.loads(process.stdout)
    counts = result["counts"]
    if process.returncode != bool(counts["findings"]):
        sys.exit(f"The audit has ended with status {process.returncode}.")
    by_package = defaultdict(list)
    for launch in result["launches"][1:]:
        by_package[launch["module"].partition(".")[0]].append(launch)
    return {
        "Audit": name,
        "Kernels": counts["kernels"],
        "Launches": counts["launches"],
        "Not audited": counts["not_audited"],
        "Findings": counts["findings"],
        "Pairs": counts["pairs"],
        "Auditing": f"{counts['seconds']:.1f} s",
        "Pairs a second": rate(result["launches"]),
        "After the first launch": rate(result["launches"][1:]),  # which waits for the pool's start
        "By library": ", ".join(f"{package} {rate(each)}" for package, each in by_package.items() if rate(each)),
        "Whole command": f"{seconds:.1f} s",
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each audit's JSON here")
    options = parser.parse_args()
    require_gpu(options.tiny)
    print(describe_machine())
    libraries = ["stand_in"] if options.tiny else list(LIBRARIES)
    with scratch_folder() as scratch:
        environment = fresh_environment(scratch, "triton")
        with ThreadPoolExecutor() as threads:
            rows = list(threads.map(lambda name: audit(name, [name], [], environment, options.keep), libraries))
        if not options.tiny:
            rows.append(audit("binaries cached", libraries, ["--force"], environment, options.keep))
            rows.append(audit("remembered", libraries, [], environment, options.keep))
    print_rows(rows)


if __name__ == "__main__":
    main()
