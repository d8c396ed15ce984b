"""Record fla and mamba, tune the recordings, and run the programs on the results and on their exports. Needs a GPU.

Every timed command starts from an empty Triton cache. With `--tiny`, a stand-in takes the libraries' place.
"""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from harness import (
    POOL_DEVICE,
    TUNEPOOL,
    Variables,
    argument_parser,
    count_cores,
    describe_machine,
    fresh_environment,
    print_rows,
    require_gpu,
    run_child,
    scratch_folder,
    tunepool_json,
)
from libraries import JOB, largest_difference

OPS = ("fla_gla", "mamba_scan")
FREE_MIB = 200


@dataclass(frozen=True)
class Run:
    """A Run is one process that has run the op."""

    seconds: float
    tensors: list[torch.Tensor]
    log: str
    timed: dict[str, int]  # how many configs Triton's own autotuner has timed, by kernel
    compiled: set[str]  # the names of the kernels in its Triton cache


class Experiment:
    """An Experiment has the recording and the store of one op."""

    def __init__(self, scratch: Path, op: str) -> None:
        self.op = op
        self.folder = scratch / op
        self.folder.mkdir()
        self.recording = self.folder / "recording"
        self.environment = fresh_environment(self.folder, "tune")

    def run(self, name: str, flags: list[str] | None, *options: str, **variables: str) -> Run:
        """Run the op with a Triton cache of this name: under `tunepool run` with these flags, or without tunepool."""
        cache = self.folder / name
        file = self.folder / f"{name}.pt"
        prefix = [] if flags is None else [*TUNEPOOL, "run", *flags, "--"]
        command = [*prefix, sys.executable, JOB, self.op, file, *options, *(["--alone"] if flags is None else [])]
        environment = self.environment | {"TRITON_CACHE_DIR": str(cache)} | variables
        environment["FLAGGEMS_CACHE_DIR"] = str(self.folder / f"flaggems-{name}")  # it keeps its own choices there
        began = time.perf_counter()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        sys.stderr.write("".join(f"[{self.op}, {name}] {line}\n" for line in process.stderr.splitlines()))
        process.check_returncode()
        timed = json.loads(process.stdout.splitlines()[-1]) if flags is None else {}
        return Run(seconds, torch.load(file), process.stderr, timed, {path.stem for path in cache.glob("*/*.cubin")})

    def tunepool(self, *arguments: object) -> None:
        subprocess.run([*TUNEPOOL, *map(str, arguments)], env=self.environment, stdout=sys.stderr, check=True)


def time_pool_start() -> dict:
    """Return the time from opening a pool until it has tuned a function that does nothing."""
    import tunepool

    began = time.perf_counter()
    with tunepool.Pool([POOL_DEVICE]):
        tunepool.tune(lambda config: None, [0], check=None)
        return {"seconds": time.perf_counter() - began}


def measure_tuning(experiment: Experiment, environment: Variables, reports: Path | None) -> dict[str, object]:
    """Record the op and tune it, and compare the command's whole time with the least that it could take."""
    recorded = experiment.run("record", ["--record", str(experiment.recording)])
    start = run_child(time_pool_start, environment)["seconds"]
    report = experiment.folder / "report.json"
    began = time.time()  # the timeline has this clock
    experiment.tunepool("tune", experiment.recording, "--report", report)
    seconds = time.time() - began
    cases = json.loads(report.read_text())["cases"]
    if reports is not None:
        shutil.copy(report, reports / f"{experiment.op}.json")
    # Searches that share a compile each list it.
    compiles = {
        (each["worker"], each["began"] - began, each["ended"] - began)
        for case in cases
        for each in case["timeline"]
        if each["doing"] == "compile"
    }
    compiling = sum(end - beginning for _, beginning, end in compiles) / count_cores()
    firsts = [beginning for _, beginning, _ in compiles]
    lasts = [end for _, _, end in compiles]
    size = sum(file.stat().st_size for file in experiment.recording.rglob("*"))
    return {
        "Op": experiment.op,
        "Launches": len(cases),
        "Configs": sum(len(case["trials"]) for case in cases),
        "Recording": f"{size / 2**20:.0f} MiB",
        "Recorded in": f"{recorded.seconds:.1f} s",
        "tunepool tune": f"{seconds:.1f} s",
        "Pool's start": f"{start:.1f} s",
        "Compiling / cores": f"{compiling:.1f} s",
        "Compiles from, to": f"{min(firsts, default=0):.1f} s, {max(lasts, default=0):.1f} s",
        "Beyond both": f"{seconds - start - compiling:.1f} s",
    }


def check_later_runs(experiment: Experiment) -> list[dict[str, object]]:
    """Run the op on the tuned results in each way, and compare it with a run that is allowed to search."""
    tuned = {result["name"] for result in tunepool_json(experiment.environment, "results", "list")}
    strict = {"TUNEPOOL_STRICT": "1"}
    with ThreadPoolExecutor() as threads:
        pending = {
            "not frozen": threads.submit(experiment.run, "plain", [], **strict),
            "--frozen": threads.submit(experiment.run, "frozen", ["--frozen"], **strict),
        }
        runs = {name: future.result() for name, future in pending.items()}
    if experiment.op != "stand_in":  # a test must not fill the GPU
        runs[f"--frozen, {FREE_MIB} MiB free"] = experiment.run(
            "full", ["--frozen"], "--leave-free", str(FREE_MIB), **strict
        )
    expected = runs["not frozen"].tensors
    return [
        {
            "Later run": f"{experiment.op}, {name}",
            "Stored winners used": run.log.count("stored result") + run.log.count("its stored winner"),
            "Searches": run.log.count("configs timed"),
            "Tuned kernels compiled": len(run.compiled & tuned),
            "Largest difference": f"{largest_difference(run.tensors, expected):.2%}",
        }
        for name, run in runs.items()
    ]


def check_exports(experiment: Experiment) -> list[dict[str, object]]:
    """Run the op without tunepool on each export, and count what Triton's own autotuner times."""
    folder = experiment.folder
    for cache in ("triton", "both"):
        experiment.tunepool("results", "export", folder / cache, "--format", "triton")
    experiment.tunepool("results", "export", folder / "configs", "--format", "fla")
    fla = {"FLA_CONFIG_DIR": str(folder / "configs"), "FLA_CACHE_MODE": "strict"}
    with ThreadPoolExecutor() as threads:
        pending = {
            "triton": threads.submit(experiment.run, "triton", None, TRITON_CACHE_AUTOTUNING="1"),
            "fla": threads.submit(experiment.run, "fla", None, **fla),
            "fla, with its autotuner": threads.submit(experiment.run, "all", None, "--fla-autotuner", **fla),
            "fla and triton": threads.submit(experiment.run, "both", None, **fla),
        }
        runs = {name: future.result() for name, future in pending.items()}
    expected = torch.load(folder / "frozen.pt")
    return [
        {
            "Export": f"{experiment.op}, {name}",
            "Configs timed": sum(run.timed.values()),
            "Of kernels": ", ".join(run.timed),
            "Largest difference": f"{largest_difference(run.tensors, expected):.2%}",
        }
        for name, run in runs.items()
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--ops", nargs="+", default=OPS, help="the ops of library_job.py to run")
    parser.add_argument("--only-tune", action="store_true", help="leave out the later runs and the exports")
    parser.add_argument("--reports", type=Path, metavar="DIR", help="keep each op's report here, with its timeline")
    options = parser.parse_args()
    require_gpu(options.tiny)
    print(describe_machine())
    with scratch_folder() as scratch:
        experiments = [Experiment(scratch, op) for op in (["stand_in"] if options.tiny else options.ops)]
        environment = fresh_environment(scratch, "start")
        if not options.tiny:
            run_child(time_pool_start, environment)  # this fills the caches of bytecode and of the file system
        print_rows([measure_tuning(each, environment, options.reports) for each in experiments])
        if options.only_tune:
            return
        print_rows([row for each in experiments for row in check_later_runs(each)])
        for each in experiments:
            if each.op.startswith("fla_"):
                print_rows(check_exports(each))


if __name__ == "__main__":
    main()
