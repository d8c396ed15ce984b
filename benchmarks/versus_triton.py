"""Tune four workloads with tunepool and with Triton's autotuner, and print the ratios. Needs a GPU."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import fresh_environment, machine, require_gpu
from workloads import WORKLOADS

# Each ratio's title, then Triton's run and tunepool's, and which of their times count.
RATIOS = [
    ("cold", "stock cold", "cold", "seconds"),
    ("cold, Triton's threads", "threaded", "cold", "seconds"),
    ("cold, whole script", "stock cold", "script", "process"),
    ("the same, with the pool opened first", "stock cold", "pool first", "process"),
    ("warm", "stock warm", "warm", "seconds"),
    ("two configs, cold", "stock pair", "pair", "seconds"),
    ("stored, against a plain launch", "plain", "stored", "seconds"),
]
WHOLE_SEARCHES = "cold", "warm", "script", "pool first", "stock cold", "stock warm", "threaded"


def measure(environment: dict[str, str], *arguments: str, program: str = "measure.py") -> dict:
    command = [sys.executable, str(Path(__file__).with_name(program)), *arguments]
    began = time.perf_counter()
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1]) | {"process": time.perf_counter() - began}
    print(*arguments, "->", str(result)[:240], file=sys.stderr, flush=True)
    return result


def run(name: str, with_stock: bool, scratch: Path) -> dict[str, dict]:
    def cache(which):
        return fresh_environment(scratch, f"{which}-{name}")

    runs = {
        "cold": measure(cache("pooled"), "pooled", name),
        "warm": measure(cache("pooled"), "pooled", name, "faults"),
        "warm parts": measure(cache("pooled"), name, program="warm_parts.py"),
        "pair": measure(cache("pair"), "pooled", name, "pair"),
        "script": measure(with_its_store := cache("script"), "script", name),
        "stored": measure(with_its_store, "stored", name),
        "pool first": measure(cache("pool-first"), "script", name, program="pool_first.py"),
    }
    runs["plain"] = measure(with_its_store, "plain", name, str(runs["script"]["pick"]))
    if with_stock:
        runs["stock cold"], runs["stock warm"] = (measure(cache("stock"), "stock", name) for _ in range(2))
        runs["threaded"] = measure(cache("threaded"), "threaded", name)
        runs["stock pair"] = measure(cache("stock-pair"), "stock", name, "pair")
    searches = [runs[each] for each in WHOLE_SEARCHES if each in runs]
    times = measure(cache("pooled"), "retime", name, *(str(each["pick"]) for each in searches))
    del times["process"]
    for each in searches:
        each["best"] = min(times.values())
        each["behind"] = times[str(each["pick"])] / each["best"]
    return runs


def report(figures: dict[str, dict]) -> None:
    def row(title, values, show, mean=statistics.geometric_mean):
        print(f"{title:36}", *(f"{show(each):>11}" for each in (*values, mean(values))))

    def column(run, figure):
        return [runs[run][figure] for runs in figures.values()]

    seconds = "{:.3f} s".format
    ran = set.intersection(*map(set, figures.values()))
    print(machine())
    print(f"{'':36}", *(f"{name:>11}" for name in (*figures, "mean")))
    for title, theirs, ours, figure in RATIOS:
        row(title, column(ours, figure), seconds)
        if theirs in ran:
            row("  Triton", column(theirs, figure), seconds)
            ratios = [a / b for a, b in zip(column(theirs, figure), column(ours, figure), strict=True)]
            row("  sooner by", ratios, "{:.1f}x".format)
    row("warm, a later search in the process", column("warm", "again"), seconds)
    row("pool start-up", column("cold", "start_up"), seconds)
    # A difference of times can be negative, and then has no geometric mean.
    row("one illegal access adds", column("warm", "fault"), seconds, statistics.mean)
    row("each of ten in a row adds", column("warm", "in a row"), seconds, statistics.mean)
    for title, figure in (("a warm search, profiled", "profile"), ("a bare loop of its launches", "floor")):
        parts = column("warm parts", figure)
        row(title, [sum(each.values()) for each in parts], seconds)
        for phase in parts[0]:
            row(f"  {phase}", [each[phase] for each in parts], seconds, statistics.mean)
    row("best config, re-timed", column("cold", "best"), "{:.1f} us".format)
    for search in (each for each in WHOLE_SEARCHES if each in ran):
        row(f"pick behind it: {search}", column(search, "behind"), lambda ratio: f"{ratio - 1:+.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--no-stock", action="store_true", help="leave out Triton's autotuner, which takes minutes")
    parser.add_argument("--figures", type=Path, help="a JSON file that gathers the workloads of several commands")
    options = parser.parse_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        file = options.figures or scratch / "figures.json"
        figures = json.loads(file.read_text()) if file.exists() else {}
        # This fills the bytecode and page caches, for both sides.
        measure(fresh_environment(scratch, "unused"), "script", "rms_norm")
        for name in options.only:
            figures[name] = run(name, not options.no_stock, scratch)
            file.write_text(json.dumps(figures))
    report(figures)


if __name__ == "__main__":
    main()
