"""This module finds the cells in which a config's launches differ, such as a padding slot that many programs write."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from msgspec import structs

from tunepool.protocol.types import OutputCheck, Runs
from tunepool.runtime import cell_runs
from tunepool.runtime.cell_runs import MOST_RUNS
from tunepool.worker.device.checks.comparison import Expected, Output, Rules

_MOST_CELLS = 1 << 22
_FEWEST_REPEATS = 2
_MOST_REPEATS = 6
# A whole row races if this share of its cells does, since the others may have had the same last writer by chance.
_RACING_ROW = 1 / 8


class Variation:
    """A Variation records where each job's outputs vary. The coordinator decides whether that is the job's fault."""

    def __init__(self) -> None:
        self._cells: defaultdict[str, dict[int, Runs]] = defaultdict(dict)  # by output and job
        self._examples: dict[tuple[str, int], str] = {}  # the first difference that was seen, by output and job
        self._jobs: set[int] = set()

    def count(self, job: int) -> bool:
        """Count a job among those that have been launched. Return whether it is new."""
        is_new = job not in self._jobs
        self._jobs.add(job)
        return is_new

    def difference(self, job: int, expected: Expected, actual: torch.Tensor, rules: Rules) -> str:
        """Return how an output differs, outside the cells that vary in this job or in most of them."""
        by_job = self._cells[rules.output]
        runs = cell_runs.union(by_job.get(job, ()), cell_runs.racy_cells(by_job.values(), len(self._jobs)))
        return expected.difference(actual, rules, _indices(runs) if runs else None)

    def own_difference(self, job: int, expected: Expected, actual: torch.Tensor, rules: Rules) -> str:
        """Return how an output differs, outside the cells that are known to vary in this job."""
        runs = self._cells[rules.output].get(job)
        return expected.difference(actual, rules, _indices(runs) if runs else None)

    def is_known(self, output: str) -> bool:
        """Return whether any job is known to vary in this output."""
        return bool(self._cells[output])

    def note(self, job: int, earlier: Expected, actual: torch.Tensor, rules: Rules, difference: str) -> bool:
        """Record where a job's launch differs from an earlier one. Return False if that is too much to leave out."""
        most = min(earlier.written_cells() // 2, _MOST_CELLS)
        cells = earlier.differing_cells(actual, rules, most)
        if cells is None or not len(cells):
            return False
        by_job = self._cells[rules.output]
        found = _runs(_with_whole_rows(cells, earlier.row_length))
        runs = cell_runs.union(by_job.get(job, ()), found)
        if max(len(found), len(runs)) > 2 * MOST_RUNS or cell_runs.size(runs) > most:
            return False
        by_job[job] = runs
        self._examples.setdefault((rules.output, job), difference)
        return True

    def repeat(
        self, job: int, first: Mapping[str, Output], relaunch: Callable[[], Mapping[str, Output]], rules: Rules
    ) -> None:
        """Launch a job a few more times, to see whether the outputs of its `first` launch differ only by a race."""
        undecided = {name: Expected(output) for name, output in first.items()}
        for count in range(1, _MOST_REPEATS + 1):
            outputs = relaunch()
            for name, expected in list(undecided.items()):
                difference = expected.difference(outputs[name].values, rules.of(name)) if name in outputs else ""
                if difference and not self.note(job, expected, outputs[name].values, rules.of(name), difference):
                    del undecided[name]
            varies = any(job in self._cells[name] for name in undecided)
            if not undecided or (count >= _FEWEST_REPEATS and not varies):
                return

    def added_to(self, check: OutputCheck, job: int, output: str) -> OutputCheck:
        """Return the check with the cells in which the job's output varies, and an example of a difference."""
        if job not in self._cells[output]:
            return check
        return structs.replace(check, varies=self._cells[output][job], difference=self._examples[output, job])


def _with_whole_rows(cells: torch.Tensor, row_length: int | None) -> torch.Tensor:
    """Return the cells, and all other cells of the rows that many of them lie in."""
    if row_length is None:
        return cells
    rows, counts = (cells // row_length).unique(return_counts=True)
    whole = rows[counts >= _RACING_ROW * row_length, None] * row_length + torch.arange(row_length, device="cpu")
    merged: torch.Tensor = torch.cat([cells, whole.flatten()]).unique()
    return merged


def _runs(cells: torch.Tensor) -> Runs:
    """Join ascending indices into runs, and stop one run beyond the limit."""
    breaks = (cells.diff() != 1).nonzero().flatten()
    starts = torch.cat([cells[:1], cells[breaks + 1]])
    ends = torch.cat([cells[breaks], cells[-1:]]) + 1
    return tuple(torch.stack([starts, ends], 1).flatten()[: 2 * MOST_RUNS + 2].tolist())


def _indices(runs: Runs) -> torch.Tensor:
    return torch.cat([torch.arange(start, end, device="cpu") for start, end in zip(runs[::2], runs[1::2], strict=True)])
