"""Tune four workloads with tunepool and with Triton's autotuner, and print the ratios. Needs a GPU."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import fresh_environment, machine, require_gpu
from workloads import WORKLOADS


def measure(scratch: Path, cache: str, *arguments: str) -> dict:
    environment = fresh_environment(scratch, cache)
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), *arguments]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(*arguments, "->", output.strip()[:160], file=sys.stderr, flush=True)
    return json.loads(output.splitlines()[-1])


def run(names: list[str], with_stock: bool, scratch: Path) -> dict[str, dict]:
    runs: dict[str, dict] = {name: {} for name in names}
    measure(scratch, "unused", "pooled", "rms_norm")  # fills the bytecode and page caches, for both sides
    for name in names:
        runs[name]["cold"] = measure(scratch, f"pooled-{name}", "pooled", name)
        runs[name]["warm"] = measure(scratch, f"pooled-{name}", "pooled", name, "with faults")
    for name in names if with_stock else ():
        for state in ("cold", "warm"):
            runs[name][f"stock {state}"] = measure(scratch, f"stock-{name}", "stock", name)
    for name in names:
        picks = [str(each["pick"]) for each in runs[name].values()]
        times = measure(scratch, f"pooled-{name}", "retime", name, *picks)
        for each in runs[name].values():
            each["best"] = min(times.values())
            each["behind"] = times[str(each["pick"])] / each["best"]
    return runs


def report(runs: dict[str, dict], with_stock: bool) -> None:
    def row(title, value, show, mean=statistics.geometric_mean):
        values = [value(each) for each in runs.values()]
        print(f"{title:34}", *(f"{show(each):>11}" for each in (*values, mean(values))))

    def percent(ratio):
        return f"{ratio - 1:+.2%}"

    seconds = "{:.2f} s".format
    print(machine())
    print(f"{'':34}", *(f"{name:>11}" for name in (*runs, "geomean")))
    for state in ("cold", "warm"):
        stock = f"stock {state}"
        row(f"{state}: tunepool", lambda r, state=state: r[state]["seconds"], seconds)
        if with_stock:
            row(f"{state}: Triton", lambda r, stock=stock: r[stock]["seconds"], seconds)
            row(
                f"{state}: sooner by",
                lambda r, a=stock, b=state: r[a]["seconds"] / r[b]["seconds"],
                "{:.1f}x".format,
            )
        row(f"{state}: pool start-up, not in above", lambda r, state=state: r[state]["start_up"], seconds)
        row(f"{state}: tunepool's pick vs best", lambda r, state=state: r[state]["behind"], percent)
        if with_stock:
            row(f"{state}: Triton's pick vs best", lambda r, stock=stock: r[stock]["behind"], percent)
    row("best config, re-timed", lambda r: r["cold"]["best"], "{:.1f} us".format)
    # A difference of times can be negative, and then has no geometric mean.
    row("one illegal access adds (mean)", lambda r: r["warm"]["fault"], seconds, statistics.mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--no-stock", action="store_true", help="leave out Triton's autotuner, which takes minutes")
    options = parser.parse_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        runs = run(options.only, not options.no_stock, Path(scratch))
    report(runs, not options.no_stock)


if __name__ == "__main__":
    main()
