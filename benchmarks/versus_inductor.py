"""Train three models under `torch.compile`, with and without `tunepool run`, each from empty caches. Needs a GPU.

It fails if a loss or gradient differs by more than rounding explains, or if tunepool leaves anything to Inductor.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import triton

from compiled_job import results_in_fp64
from harness import (
    ON_GPU,
    TUNEPOOL,
    Variables,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_rows,
    require_gpu,
    scratch_folder,
)
from libraries import TOLERANCE, Row, largest_difference

JOB = Path(__file__).with_name("compiled_job.py")
MODELS = ("block", "llama", "convnet")
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"
STEADY_ROUNDS = 15
OURS = "tunepool run"
SETTINGS: dict[str, Variables] = {
    "Inductor": {},
    # With one ptxas for all of Inductor's processes, they share Triton's cache.
    "one ptxas": {"TRITON_PTXAS_PATH": triton.knobs.nvidia.ptxas.path},
}


class Training:
    """A training is one process of `compiled_job.py`, which has taken its first step and waits for more."""

    def __init__(self, scratch: Path, model: str, mode: str, side: str, processes: ExitStack) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        environment = fresh_environment(scratch, f"{folder.name}/triton") | SETTINGS.get(side, {})
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        python = [*TUNEPOOL, "run", "--", sys.executable] if side == OURS else [sys.executable]
        command = [*python, str(JOB), model, mode, str(folder / "results.pt")]
        self._log = folder / "log"
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = processes.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        self.first_step, self.descended = self._read_line()
        self.tensors = torch.load(folder / "results.pt")
        self.steady_steps: list[float] = []
        print(f"{model}, {mode}, {side}: {self.first_step:.1f} s", file=sys.stderr, flush=True)

    def time_a_steady_step(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.steady_steps.append(self._read_line())

    def lines_with(self, text: str) -> list[str]:
        """Return the lines of its standard error that have this text."""
        return [line for line in self._log.read_text().splitlines() if text in line]

    def _read_line(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(self._log.read_text())
        return json.loads(line)


def compare(scratch: Path, model: str, mode: str, sides: list[str], repeats: int) -> list[Row]:
    """Return a row for each side. The sides take turns, so that a drift of the host or the GPU affects all alike."""
    with ExitStack() as processes:
        runs: dict[str, list[Training]] = {side: [] for side in sides}
        for _ in range(repeats):
            for side in sides:
                runs[side].append(Training(scratch, model, mode, side, processes))
        for _ in range(STEADY_ROUNDS if ON_GPU else 1):
            for side in sides:
                for training in runs[side]:
                    training.time_a_steady_step()
    exact = results_in_fp64(model)
    return [row_of(model, side, runs[side], runs[OURS], exact) for side in sides]


def is_within_rounding(ours: list[torch.Tensor], theirs: list[torch.Tensor], exact: list[torch.Tensor]) -> bool:
    """Return whether each of our tensors is near to Inductor's, and about as near to the exact one as that is."""
    for our_tensor, their_tensor, exact_tensor in zip(ours, theirs, exact, strict=True):
        # A gradient that is a sum of terms which mostly cancel has far more than one step of rounding in it.
        allowed = max(TOLERANCE, largest_difference([exact_tensor], [their_tensor]))
        is_near = largest_difference([our_tensor], [their_tensor]) <= allowed
        our_error = largest_difference([our_tensor], [exact_tensor])
        their_error = largest_difference([their_tensor], [exact_tensor])
        is_as_accurate = our_error <= their_error + TOLERANCE
        if not (is_near and is_as_accurate):
            return False
    return True


def row_of(model: str, side: str, trainings: list[Training], ours: list[Training], exact: list[torch.Tensor]) -> Row:
    def first_step(runs: list[Training]) -> float:
        return statistics.median(each.first_step for each in runs)

    def steady_step(runs: list[Training]) -> float:
        return statistics.median(seconds for each in runs for seconds in each.steady_steps)

    difference = largest_difference(ours[0].tensors, trainings[0].tensors)
    agrees = is_within_rounding(ours[0].tensors, trainings[0].tensors, exact)
    left = trainings[0].lines_with("unprotected and unchecked")
    sys.stderr.writelines(f"{line}\n" for line in left)
    is_left_to_inductor = side == OURS and bool(left or trainings[0].descended)
    return {
        "Model": model,
        "Side": side,
        "Outcome": "passed" if agrees and not is_left_to_inductor else "FAILED",
        "First step": f"{first_step(trainings):.2f} s",
        "Over tunepool's": f"{first_step(trainings) / first_step(ours):.2f}x",
        "Steady step": f"{steady_step(trainings) * 1000:.3f} ms",
        "tunepool's is longer by": f"{steady_step(ours) / steady_step(trainings) - 1:+.1%}",
        "Largest difference": f"{difference:.2%} in {len(ours[0].tensors)} tensors",
        "From fp64": f"{largest_difference(trainings[0].tensors, exact):.2%}",
        "Inductor's descents": f"{trainings[0].descended} configs",
        "Searches": len(trainings[0].lines_with(": best is ")),
        "Verified": len(trainings[0].lines_with("; verified by ")),
    }


def warm_up(scratch: Path, mode: str, sides: list[str]) -> None:
    """Fill Python's bytecode cache, which all sides share, and the page cache."""
    with ExitStack() as processes:
        for side in sides:
            Training(scratch, "tiny", mode, side, processes)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}; by default all")
    parser.add_argument("--mode", default=MAX_AUTOTUNE, help="the mode of torch.compile")
    parser.add_argument("--against", nargs="*", choices=SETTINGS, default=list(SETTINGS), help="Inductor's settings")
    parser.add_argument("--repeats", type=int, default=1, help="how many processes each side has")
    parser.add_argument("--warm", action="store_true", help="PYTHONPYCACHEPREFIX is filled already")
    options = parser.parse_args()
    unknown = set(options.models) - set(MODELS)
    if unknown:
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    require_gpu(options.tiny)
    print(describe_machine(), flush=True)
    models = ["tiny"] if options.tiny else options.models or MODELS
    sides = [OURS, *options.against[: 1 if options.tiny else None]]
    rows = []
    with scratch_folder() as scratch:
        if not (options.tiny or options.warm):
            warm_up(scratch, options.mode, sides[:2])
        for model in models:
            rows += compare(scratch, model, options.mode, sides, options.repeats)
    print_rows(rows)
    sys.exit(0 if all(row["Outcome"] == "passed" for row in rows) else 1)


if __name__ == "__main__":
    main()
