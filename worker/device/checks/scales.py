"""This module measures the scale of each part of an output, against which the errors in that part are compared.

An output is seen as a matrix whose rows run along its last dimension. A cell's scale is the product of its row's and
its column's, which are geometric means, so that neither outlier channels nor a few huge values inflate the rest.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import torch

SHORTEST_LINE = 16  # cells; fewer say too little about a row's or a column's scale
_RUN = 32  # cells in each row of an output that has no long rows or columns of its own
_RMS_OVER_GEOMETRIC_MEAN = 1.887  # for normally distributed values
_NEIGHBOURS = 7  # rows, on either side


def row_length(shape: Sequence[int], most: int) -> int | None:
    """Return the length of the output's rows, or None if it is to be cut into short runs."""
    width = next((length for length in reversed(shape) if length > 1), 1)
    has_long_rows = SHORTEST_LINE <= width <= most
    has_long_columns = math.prod(shape) // width >= SHORTEST_LINE
    return width if has_long_rows and has_long_columns else None


def as_rows(cells: torch.Tensor, width: int | None) -> torch.Tensor:
    """Arrange flat cells in rows. The last short run is filled up with zeros."""
    if width is None and len(cells) % _RUN:
        cells = torch.cat([cells, cells.new_zeros(-len(cells) % _RUN)])
    return cells.view(-1, width or _RUN)


def whole_rows(count: int, width: int | None) -> int:
    """Round a number of cells down to whole rows."""
    return count // (width or _RUN) * (width or _RUN)


class Scales:
    """Scales holds the scales of an output's rows and columns.

    Its methods take a slice of the rows, and return a value for each cell in them.
    """

    def __init__(self, pieces: Iterable[torch.Tensor], has_columns: bool) -> None:
        """Measure the magnitudes in some blocks of rows. A zero stands for a cell that does not count."""
        self.has_columns = has_columns
        means = []
        row_peaks = []
        row_counts = []
        column_peaks = []
        column_sums = []
        column_counts = []
        for sizes in pieces:
            is_counted = sizes != 0
            logs = sizes.log().masked_fill_(~is_counted, 0)
            row_counts.append(is_counted.sum(1))
            means.append(logs.sum(1) / row_counts[-1].clamp(min=1))
            row_peaks.append(sizes.amax(1))
            column_peaks.append(sizes.amax(0))
            column_sums.append(logs.sub_(means[-1][:, None]).masked_fill_(~is_counted, 0).sum(0))
            column_counts.append(is_counted.sum(0))
        self.cells_in_rows = torch.cat(row_counts)
        self.cells_in_columns = torch.stack(column_counts).sum(0)
        self._row_peaks = torch.cat(row_peaks)
        self._column_peaks = torch.stack(column_peaks).amax(0)
        self._rows = torch.minimum(torch.cat(means).exp() * _RMS_OVER_GEOMETRIC_MEAN, self._row_peaks)
        columns = (torch.stack(column_sums).sum(0) / self.cells_in_columns.clamp(min=1)).exp()
        self._columns = columns.masked_fill((self.cells_in_columns < SHORTEST_LINE) | (not has_columns), 1)
        self._peak = self._row_peaks.max()

    @functools.cached_property
    def smallest(self) -> float:
        """Return the least scale of any cell."""
        return float(torch.minimum(self._rows.min() * self._columns.min(), self._peak))

    def own(self, rows: slice) -> torch.Tensor:
        """Return the scale of each cell itself."""
        return torch.minimum(self._rows[rows, None] * self._columns, self._peak)

    def nearby(self, rows: slice) -> torch.Tensor:
        """Return the scale of each cell's surroundings, which holds for a row or column that cancels to noise."""
        return torch.minimum(self._nearby_rows[rows, None] * self._columns.clamp(min=1), self._peak)

    def largest(self, rows: slice) -> torch.Tensor:
        """Return how large a value each cell might have held. A cell among large ones may be small by cancellation."""
        if not self.has_columns:
            return self._peak
        return self._row_shares[rows, None] * self._column_peaks

    @functools.cached_property
    def _nearby_rows(self) -> torch.Tensor:
        return _raised_to_neighbours(self._rows)

    @functools.cached_property
    def _row_shares(self) -> torch.Tensor:
        """Return each row's size as a share of the largest row's, by its scale or by its peak."""
        by_scale = self._nearby_rows / self._nearby_rows.max()
        by_peak = _raised_to_neighbours(self._row_peaks) / self._peak
        return torch.maximum(by_scale, by_peak).nan_to_num(0)


def _raised_to_neighbours(sizes: torch.Tensor) -> torch.Tensor:
    """Raise each size to the median of those before it, of those after it, and to the lower quartile of all."""
    on_host = sizes.cpu()  # there are few, and a GPU would first have to load its sorting kernels
    counted = on_host[on_host != 0]
    if not len(counted):
        return sizes
    quartile = counted.kthvalue(len(counted) // 4 + 1).values
    edge = on_host.new_zeros(_NEIGHBOURS)
    medians = torch.cat([edge, on_host, edge]).unfold(0, _NEIGHBOURS, 1).median(1).values
    neighbours = torch.maximum(medians[: len(sizes)], medians[-len(sizes) :])
    return torch.maximum(on_host, neighbours).clamp(min=quartile).to(sizes.device)
