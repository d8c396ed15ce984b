"""The default tolerance of floats allows the errors that rounding can explain, on each part of an output's own scale.

A cell is *off* if its error is too large for its own scale. A correct config has some such cells, where large terms
cancel. So they count only in the patterns of `Comparison.verdict`, which rounding does not make.
"""

import functools
import math
from dataclasses import dataclass

import torch

from tunepool.worker.device.checks.scales import SHORTEST_LINE, Scales

# Shorter floats are for storage: nothing sums in them.
_COARSEST_ARITHMETIC = torch.finfo(torch.bfloat16).eps
_ACCUMULATOR = torch.finfo(torch.float32).eps
_LARGEST_SHARE = 1 / 64
_CELL_FACTOR = 2  # the largest of millions of rounding errors is several times the usual one
_NOISE_STEPS = 16
# A few rows may err by many steps, as attention's gradient does for the first tokens.
_CANCELLING_STEPS = 32
_CANCELLING_ROWS = 1 / 64
# A value below this share of the scale nearby may be the noise of a sum that is exactly zero.
_LEAST_UNWRITTEN = 2**-12


@dataclass(frozen=True)
class Tolerance:
    """A Tolerance says how large an error a cell may have. Without an `atol`, the shares of its scales decide."""

    rtol: float
    atol: float | None
    share: float = 0  # a cell is off beyond this share of its own scale
    cell_share: float = 0  # no cell's error may exceed this share of the scale nearby
    peak_share: float = 0  # but a cell may be wrong by this share of the largest value that it might have held
    cancelling_share: float = 0  # the cells of a few rows may be wrong by this share of the scale nearby
    noise_share: float = 0  # an error below this share of that largest value is never counted
    least: float = 0  # the dtype's smallest step

    @classmethod
    @functools.cache
    def of_floats(cls, dtype: torch.dtype, epsilon: float, rtol: float | None, atol: float | None) -> "Tolerance":
        """Return the tolerance for work whose coarsest float has this `epsilon`, with what the user has given."""
        step = torch.finfo(dtype).eps
        arithmetic = min(max(step, epsilon), _COARSEST_ARITHMETIC)
        # Half the digits, since rounding errors add up over a long sum.
        share = min(math.sqrt(arithmetic) / 2, _LARGEST_SHARE)
        noise = _NOISE_STEPS * min(arithmetic, _ACCUMULATOR)
        if rtol is not None:
            return cls(rtol, atol, rtol, rtol, peak_share=min(rtol, arithmetic), noise_share=min(rtol, noise))
        return cls(
            rtol=max(share, step),
            atol=atol,
            share=share,
            cell_share=_CELL_FACTOR * share,
            peak_share=max(arithmetic, share / 8),
            cancelling_share=_CANCELLING_STEPS * arithmetic,
            noise_share=noise,
            least=torch.finfo(dtype).tiny * step,
        )

    def at_most(self, peak: float) -> float:
        """Return the largest error that any cell may have, in an output with this peak."""
        absolute = self.atol
        if absolute is None:
            absolute = max(self.cell_share, self.cancelling_share) * peak + self.least
        return self.rtol * peak + absolute


@dataclass(frozen=True)
class Rows:
    """Rows holds some rows of an output, the expected ones, and what their memory held before the launch."""

    positions: slice
    found: torch.Tensor
    wanted: torch.Tensor
    before: torch.Tensor | None = None


class Comparison:
    """A Comparison takes two outputs a block of rows at a time, and counts the patterns of their differences."""

    def __init__(self, tolerance: Tolerance, scales: Scales) -> None:
        self._tolerance = tolerance
        self._scales = scales
        self._off = 0  # the cells that are off
        self._unwritten = 0  # those of them that hold zero, or what they held before the launch
        self._wrong_rows = 0  # the rows that are wrong on the scale of their surroundings too
        self._rows_off = 0  # the rows in which most cells are off
        self._exceeds_cancelling = False
        self._off_in_columns = torch.zeros_like(scales.cells_in_columns)

    def add(self, rows: Rows) -> torch.Tensor:
        """Count the errors in these rows, and return the mask of the cells that are off."""
        tolerance = self._tolerance
        scales = self._scales
        excess = _beyond_rtol(rows, tolerance)
        off = excess > scales.own(rows.positions) * tolerance.share
        if not off.any():
            return off
        nearby = scales.nearby(rows.positions)
        largest = scales.largest(rows.positions)
        off &= excess > torch.maximum(nearby, largest) * tolerance.noise_share
        self._off += int(off.sum())

        is_untouched = rows.found == 0
        if rows.before is not None:
            is_untouched = is_untouched | (rows.found == rows.before)
        self._unwritten += int((off & is_untouched & (excess > nearby * _LEAST_UNWRITTEN)).sum())

        # These are off even if their row or column is small only by cancellation.
        clearly_off = off & (excess > nearby * tolerance.peak_share)
        self._off_in_columns += clearly_off.sum(0)
        far = excess > torch.maximum(nearby * tolerance.cell_share, largest * tolerance.peak_share)
        cells_in_rows = scales.cells_in_rows[rows.positions]
        is_wrong = far.any(1) | _is_most(clearly_off.sum(1), cells_in_rows)
        self._wrong_rows += int(is_wrong.sum())
        self._exceeds_cancelling |= bool(((excess > nearby * tolerance.cancelling_share).any(1) & is_wrong).any())
        self._rows_off += int(_is_most(off.sum(1), cells_in_rows).sum())
        return off

    def verdict(self) -> str:
        """Return which pattern makes the output wrong. It is empty if rounding explains all its errors."""
        if not self._off:
            return ""
        scales = self._scales
        rows = int((scales.cells_in_rows > 0).sum())
        if 2 * self._unwritten > self._off:
            return "most of them not written"
        may_cancel = scales.has_columns and not self._exceeds_cancelling
        allowed_wrong_rows = max(1, _CANCELLING_ROWS * rows) if may_cancel else 0
        if self._wrong_rows > allowed_wrong_rows:
            return "on the scale of their surroundings"
        if scales.has_columns and _is_most(self._off_in_columns, scales.cells_in_columns).any():
            return "among them most of a column"
        return "on their own scale, in many rows" if self._rows_off > max(1, rows / 4) else ""


def _beyond_rtol(rows: Rows, tolerance: Tolerance) -> torch.Tensor:
    """Return how much of each cell's error is left for its scale to explain. NaNs equal each other."""
    found = rows.found
    wanted = rows.wanted
    are_same = (found == wanted) | (found.isnan() & wanted.isnan())
    excess = (found - wanted).abs_().sub_(wanted.abs(), alpha=tolerance.rtol).sub_(tolerance.least)
    return excess.nan_to_num_(math.inf, math.inf).masked_fill_(are_same, 0)


def _is_most(counts: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """Return, for each row or column, whether the count is more than half of its cells."""
    return 2 * counts > cells.clamp(min=SHORTEST_LINE)
