"""Prune the recorded GEMM space, and see how the kept configs do on a shape that `prune` was not given. Needs no GPU.

The recording is put into a store, on which `tunepool results prune` then runs.
"""

import json
import sys
from pathlib import Path

from typer.testing import CliRunner

from harness import ROOT, argument_parser, print_rows, scratch_folder
from tunepool.cli.app import app
from tunepool.protocol.types import Outcome, Problem, Status, digest
from tunepool.store.records import Description, Record, SaveRecord
from tunepool.store.store import Store

sys.path.insert(0, str(ROOT / "tests"))
from replay import DATA, Landscape, gemm

TINY_SHARE = 0.05


def shape_names() -> list[str]:
    with (DATA / "gemm_space_h200.csv").open() as file:
        return [name.removeprefix("us_") for name in file.readline().strip().split(",") if name.startswith("us_")]


def store_shape(home: Path, landscape: Landscape, case: int) -> None:
    """Store one shape's recorded times as the result of a sweep's case."""
    problem = Problem(digest(str(case)), "gemm", str(case), "NVIDIA H200", "sweep")
    configs = {str(position): landscape.space.at(position) for position in landscape.space.positions()}
    changes = []
    for trial, config in configs.items():
        time = landscape.outcome(case, int(trial))
        outcome = Outcome(time) if isinstance(time, Status) else Outcome(Status.OK, samples=(time,))
        record = Record(trial, "", str(config), outcome, compile_seconds=landscape.compile_seconds(int(trial)))
        changes.append(SaveRecord(problem, record))
    with Store(home, sys.exit).opened("write", create=True) as database:
        database.apply(changes)
        database.describe(problem, Description(None, configs))


def prune(landscape: Landscape, cases: list[int], within: float) -> dict:
    """Return what the command prints for a store that has only these shapes."""
    with scratch_folder() as home:
        for case in cases:
            store_shape(home, landscape, case)
        arguments = ["results", "prune", "gemm", "--within", str(within), "--json"]
        done = CliRunner().invoke(app, arguments, env={"TUNEPOOL_HOME": str(home)}, catch_exceptions=False)
    if done.exit_code:
        sys.exit(done.output)
    (pruned,) = json.loads(done.stdout)
    return pruned


def measure(landscape: Landscape, left_out: int | None, within: float) -> dict[str, object]:
    """Prune without one shape, and return the table's cells by their headings."""
    given = [case for case in range(landscape.cases) if case != left_out]
    pruned = prune(landscape, given, within)
    positions = list(landscape.space.positions())
    kept_values = [each["config_values"] for each in pruned["kept"]]
    kept = [position for position in positions if landscape.space.at(position) in kept_values]

    def loss(case: int, among: list[int]) -> float:
        return landscape.best(case, among) / landscape.best(case) - 1

    winners = [min(positions, key=lambda position, case=case: landscape.best(case, [position])) for case in given]
    seconds = pruned["compile_s"]
    return {
        "Shape left out": "none" if left_out is None else shape_names()[left_out],
        "Configs kept": f"{len(kept)} of {pruned['tried']:,}",
        "Compile time": f"{seconds['kept']:.1f} of {seconds['tried']:,.0f} s",
        "Worst given shape": f"{max(loss(case, kept) for case in given):.1%}",
        "Shape left out, slower by": "" if left_out is None else f"{loss(left_out, kept):.1%}",
        "With the given shapes' winners": "" if left_out is None else f"{loss(left_out, winners):.1%}",
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--within", type=float, default=3, help="the percent that is passed to the command")
    options = parser.parse_args()
    landscape = gemm(share=TINY_SHARE if options.tiny else 1)
    print_rows([measure(landscape, left_out, options.within) for left_out in (None, *range(landscape.cases))])


if __name__ == "__main__":
    main()
