"""This module decides whether two outputs agree, with tolerances that follow their dtype and scale.

All of it is computed on the device that holds the outputs.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from tunepool.runtime.check import Check, tolerance_of
from tunepool.runtime.payload.arguments import has_address
from tunepool.worker.device.checks import scales
from tunepool.worker.device.checks.scales import Scales
from tunepool.worker.device.checks.tolerance import Comparison, Rows, Tolerance
from tunepool.worker.device.differences import loaded_kernel

_AT_ONCE = 8 << 20  # elements, which bounds the memory that a comparison takes
_EQUAL_AT_ONCE = 8 * _AT_ONCE  # a test for equality takes only a byte for each
ORDINARY_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A value is taken for a mask if it is at least this large, and this many times larger than the rest.
_LEAST_MASK = 1000
_MASK_GAP = 32


class BrokenCompare(Exception):
    """The user's `compare` has raised. That is no config's fault."""


@dataclass(frozen=True)
class Output:
    """An Output is one tensor that a launch has produced. It may view memory that the next launch overwrites."""

    values: torch.Tensor
    before: torch.Tensor | None  # what its memory held before the launch; None if the launch allocated it
    # An output may be only the written blocks of a large storage, to which later launches can add more. This function
    # then returns `before` for all blocks that are known by the time of its call.
    latest_before: Callable[[], torch.Tensor] | None = None
    large_view_at: int | None = None  # the address of the large argument that it is, or whose written blocks it is

    @property
    def address(self) -> int:
        return self.large_view_at or self.values.data_ptr()

    def kept(self) -> "Output":
        """Return a copy that outlasts the next launch."""
        return replace(self, values=copy_of(self.values))


def _real(values: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def bits(values: torch.Tensor) -> torch.Tensor:
    """Return a view of the values as integers of the same width."""
    values = _real(values)
    return values.view(_INTEGERS[values.itemsize])


def copy_of(values: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy. torch cannot copy every packed dtype, but it can copy their bits."""
    copyable = values if values.is_complex() else bits(values)
    return copyable.clone(memory_format=torch.contiguous_format).view(values.dtype)


def _pieces(*alike: torch.Tensor, size: int | None = None) -> Iterator[tuple[torch.Tensor, ...]]:
    """Split tensors of the same size into flat pieces, and yield the corresponding pieces together."""
    flat = tuple(_flat(values) for values in alike)
    size = size or _AT_ONCE
    if flat[0].numel() <= size:  # splitting costs more than comparing a small output
        return iter([flat])
    return zip(*(values.split(size) for values in flat), strict=True)


def _flat(values: torch.Tensor) -> torch.Tensor:
    return (bits(values) if _is_packed(values.dtype) else _real(values)).reshape(-1)


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have the same dtype and the same bits."""
    if first.dtype != second.dtype or first.numel() != second.numel():
        return False
    kernel = loaded_kernel() if _is_a_range_on_a_gpu(first) and _is_a_range_on_a_gpu(second) else None
    if kernel is not None:
        return not any(kernel.differences([(first, second)]))
    first = bits(first)
    second = bits(second)
    if first.shape == second.shape and first.numel() <= _EQUAL_AT_ONCE:
        return torch.equal(first, second)
    return all(torch.equal(*pair) for pair in _pieces(first, second, size=_EQUAL_AT_ONCE))


def _is_a_range_on_a_gpu(values: torch.Tensor) -> bool:
    """Return whether a tensor's elements are the bytes from its address on, in a GPU's memory."""
    return values.is_cuda and has_address(values) and values.is_contiguous()


def _widest_gap(actual: torch.Tensor, expected: torch.Tensor, rtol: float = 0) -> float:
    """Return at least the widest gap between two cells, beyond `rtol` of the expected one.

    It is infinite unless all cells are finite, and of one dtype. A gap within the least of the cells' tolerances
    settles a comparison in five kernels.
    """
    if actual.dtype != expected.dtype or actual.dtype not in ORDINARY_FLOATS:
        return math.inf
    margin = 1 + 4 * torch.finfo(actual.dtype).eps  # each step below may round in the cell's favour
    queued = []
    for found, wanted in _pieces(actual, expected):
        gaps = (found - wanted).abs_()
        if rtol:
            gaps.sub_(wanted.abs(), alpha=min(rtol, 1) / margin)
        queued.append(gaps.max())
    return margin * max(math.inf if math.isnan(gap) else gap for gap in map(float, queued))


@functools.cache
def _is_packed(dtype: torch.dtype) -> bool:
    """Return whether the dtype holds pairs of FP4, raw bits or sub-byte integers, which are compared as bytes."""
    return bool(re.search(r"_x2|bits|int[1-7]$", str(dtype)))


def is_float(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and not _is_packed(dtype)


def _wide_enough(*dtypes: torch.dtype) -> torch.dtype:
    """Return the dtype in which to compute with values of these."""
    is_wide = any(dtype in (torch.float64, torch.complex128) or not is_float(dtype) for dtype in dtypes)
    return torch.float64 if is_wide else torch.float32


def epsilon(dtypes: Iterable[torch.dtype]) -> float:
    """Return the relative step of the coarsest float among the dtypes, or 0 if there is none."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if is_float(dtype)), default=0.0)


def is_all(test: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor) -> bool:
    """Return whether a test such as `torch.isnan` holds for every cell."""
    return all(bool(test(piece.to(_wide_enough(values.dtype))).all()) for (piece,) in _pieces(values))


@dataclass(frozen=True)
class Rules:
    """Rules holds what decides the tolerance of a comparison: the user's Check, and the precision of the work."""

    check: Check
    epsilon: float  # the relative step of the coarsest float that the work is known to touch
    output: str = ""  # the one that is being compared
    dtype: torch.dtype | None = None  # this precision is asked for; by default it is that of the finer side

    def of(self, output: str, dtype: torch.dtype | None = None) -> "Rules":
        """Return the rules for one output."""
        return replace(self, output=output, dtype=dtype)

    def tolerance(self, *dtypes: torch.dtype) -> Tolerance:
        """Return the tolerance between outputs of these dtypes."""
        rtol = tolerance_of(self.output, self.check.rtol)
        atol = tolerance_of(self.output, self.check.atol)
        dtype = self.dtype or min(dtypes, key=lambda each: epsilon([each]))
        if is_float(dtype):
            return Tolerance.of_floats(dtype, self.epsilon, rtol, atol)
        is_number = dtype is not torch.bool and not _is_packed(dtype)
        return Tolerance(rtol=0, atol=atol if is_number and atol else 0)


class Expected:
    """An Expected is a copy of an output that other outputs are compared with."""

    def __init__(self, output: Output) -> None:
        self.values = copy_of(output.values)
        self.before = output.before
        self._latest_before = output.latest_before
        self._measured: Scales | None = None
        self._was_identical = True  # while outputs equal it bit for bit, that quickest test comes first

    def is_blank(self) -> bool:
        """Return whether all that was written is zeros and NaNs, as almost any code makes of them, or a flag."""
        return self._peak == 0 or (self.values.dtype is torch.bool and self.values.ndim == 0)

    def is_nan(self) -> bool:
        """Return whether the output has NaNs, and nothing else was written but zeros."""
        return is_float(self.values.dtype) and self._peak == 0 and not is_all(lambda x: ~x.isnan(), self.values)

    def was_blank(self) -> bool:
        """Return whether its memory was new, or held only zeros or only NaNs."""
        if self.before is None or not bits(self.before).any():
            return True
        first = self.before[(0,) * self.before.ndim]
        return self.before.dtype in ORDINARY_FLOATS and math.isnan(first) and is_all(torch.isnan, self.before)

    @property
    def row_length(self) -> int | None:
        """Return the number of cells in a row, if the output has long rows and columns."""
        shape = list(self.values.shape)
        if self.values.is_complex() and shape:
            shape[-1] *= 2
        return scales.row_length(shape, _AT_ONCE)

    @property
    def is_in_blocks(self) -> bool:
        """Return whether the output is only the written blocks of a large storage."""
        return self._latest_before is not None

    @property
    def _before_if_any(self) -> list[torch.Tensor]:
        return [] if self.before is None else [self.before]

    def _in_rows(self, *alike: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        return _pieces(*alike, size=scales.whole_rows(_AT_ONCE, self.row_length))

    def _magnitudes(self) -> Iterator[torch.Tensor]:
        """Yield the magnitudes of the finite cells that were written, and 0 for the rest, which may be garbage."""
        for piece, *before in self._in_rows(self.values, *self._before_if_any):
            sizes = piece.to(_wide_enough(piece.dtype)).abs().nan_to_num(0, 0)
            yield sizes.masked_fill(bits(piece) == bits(before[0]), 0) if before else sizes

    def _largest_below(self, ceiling: float) -> float:
        return max((float(sizes.masked_fill(sizes >= ceiling, 0).max()) for sizes in self._magnitudes()), default=0.0)

    @functools.cached_property
    def _peak(self) -> float:
        return self._largest_below(math.inf) if self.values.numel() else 0.0

    @property
    def _scales(self) -> Scales:
        """Return the scales of the output's parts. Masks, such as -1e4, stand far above the rest and are left out."""
        if self._measured is None:
            top = self._peak
            while top >= _LEAST_MASK:
                rest = self._largest_below(top / 4)
                if not 0 < rest < top / _MASK_GAP:
                    break
                top = rest
            pieces = (sizes.masked_fill(sizes > top, 0) for sizes in self._magnitudes())
            in_rows = (scales.as_rows(sizes, self.row_length) for sizes in pieces)
            self._measured = Scales(in_rows, has_columns=self.row_length is not None)
        return self._measured

    def agrees(self, actual: torch.Tensor, rules: Rules) -> bool:
        """Return whether there is no difference. It is quicker than `difference` where there is a gross one."""
        if rules.check.compare is None and actual.shape == self.values.shape and actual.numel():
            tolerance = rules.tolerance(actual.dtype, self.values.dtype)
            gap = _widest_gap(actual.to(self.values.device), self.values)
            if max(self._peak / 2, tolerance.at_most(self._peak)) < gap < math.inf:
                return False
        return not self.difference(actual, rules)

    def difference(self, actual: torch.Tensor, rules: Rules, skipped: torch.Tensor | None = None) -> str:
        """Return how `actual` differs outside the `skipped` flat indices, or an empty string if it agrees."""
        actual = self._aligned(actual)
        if skipped is not None and self._has_the_cells_of(actual):
            actual = copy_of(actual)
            skipped = skipped.to(actual.device)
            expected = self.values if self.values.dtype == actual.dtype else self.values.to(actual.dtype)
            bits(actual).view(-1)[skipped] = bits(expected).view(-1)[skipped]
        difference = self._difference(actual, rules)
        if difference and self.is_in_blocks:
            return f"in the parts of its storage that are written, {difference}"
        return difference

    def is_completed_by(self, actual: torch.Tensor, rules: Rules) -> bool:
        """Return whether `actual` has every cell written, and differs only in those that this output has unchanged."""
        is_alike = actual.dtype == self.values.dtype and actual.shape == self.values.shape
        if self.before is None or self.is_in_blocks or not is_alike:
            return False
        patched = copy_of(actual.to(self.values.device))
        if (bits(patched) == bits(self.before)).any():
            return False
        own = bits(self.values)
        bits(patched).copy_(torch.where(own == bits(self.before), own, bits(patched)))
        return self.agrees(patched, rules)

    def differing_cells(self, actual: torch.Tensor, rules: Rules, most: int) -> torch.Tensor | None:
        """Return the flat indices of the cells that differ, on the host. It is None if there are more than `most`."""
        actual = self._aligned(actual)
        if not self._has_the_cells_of(actual):
            return None
        tolerance = rules.tolerance(actual.dtype, self.values.dtype) if rules.check.compare is None else Tolerance(0, 0)
        found = []
        seen = 0
        for mask in self._masks(actual, tolerance, self._comparison_for(tolerance)):
            most -= int(mask.sum())
            if most < 0:
                return None
            found.append(mask.nonzero().flatten().cpu() + seen)
            seen += len(mask)
        return torch.cat(found)

    def written_cells(self) -> int:
        """Return how many of its cells the launch has written a value other than zero to."""
        return int(self._scales.cells_in_rows.sum()) if self.values.numel() else 0

    def _has_the_cells_of(self, actual: torch.Tensor) -> bool:
        """Return whether the two can be compared cell by cell."""
        dtypes = {actual.dtype, self.values.dtype}
        are_alike = len(dtypes) == 1 or dtypes <= set(ORDINARY_FLOATS)
        return are_alike and actual.shape == self.values.shape and actual.numel() > 0

    def _aligned(self, actual: torch.Tensor) -> torch.Tensor:
        """Bring both sides to one device, and to the same blocks of a large storage."""
        if self._latest_before is not None:
            before = self._latest_before()
            self.before = before
            if len(self.values) != len(before):
                self.values = _extended(self.values, before)
                self._measured = None
            actual = _extended(actual, before)
        return actual.to(self.values.device)

    def _difference(self, actual: torch.Tensor, rules: Rules) -> str:
        expected = self.values
        if rules.check.compare is not None:
            return _users_difference(rules.check, actual, expected)
        if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
            return f"it is {actual.dtype} {tuple(actual.shape)}, not {expected.dtype} {tuple(expected.shape)}"
        if not expected.numel():
            return ""
        if self._was_identical:
            self._was_identical = identical(actual, expected)
            if self._was_identical:
                return ""
        tolerance = rules.tolerance(actual.dtype, expected.dtype)
        gap = _widest_gap(actual, expected, tolerance.rtol)
        if gap == math.inf and identical(actual, expected):
            self._was_identical = True
            return ""
        atol = tolerance.share * self._scales.smallest if tolerance.atol is None else tolerance.atol
        if gap <= atol:  # this settles most comparisons
            return ""
        return self._difference_by_cell(actual, tolerance, atol)

    def _difference_by_cell(self, actual: torch.Tensor, tolerance: Tolerance, atol: float) -> str:
        """Compare every cell, and return a text with the number of wrong ones and the first of them."""
        expected = self.values
        comparison = self._comparison_for(tolerance)
        wrong = 0
        seen = 0
        first = 0
        for mask in self._masks(actual, tolerance, comparison):
            count = int(mask.sum())
            if count and not wrong:
                first = seen + int(mask.view(torch.uint8).argmax())
            wrong += count
            seen += len(mask)
        cause = f"atol {atol:.2g}" if comparison is None else comparison.verdict()
        if not (wrong and cause):
            return ""
        found, wanted = (f"{float(_flat(each)[first].to(torch.float64)):.9g}" for each in (actual, expected))
        dtypes = "" if actual.dtype == expected.dtype else f"it is {actual.dtype}, not {expected.dtype}, and "
        cells = f"{wrong} of {_flat(expected).numel()} elements differ (rtol {tolerance.rtol:.2g}, {cause})"
        return f"{dtypes}{cells}: element {first} is {found}, not {wanted}"

    def _comparison_for(self, tolerance: Tolerance) -> Comparison | None:
        """Return a new comparison by this output's scales, or None if the tolerance has an `atol` in their place."""
        return Comparison(tolerance, self._scales) if tolerance.atol is None else None

    def _masks(
        self, actual: torch.Tensor, tolerance: Tolerance, comparison: Comparison | None
    ) -> Iterator[torch.Tensor]:
        """Yield the flat masks of the cells that are off, piece by piece. A `comparison` goes by their scales."""
        wide = _wide_enough(actual.dtype, self.values.dtype)
        first_row = 0
        for found, wanted, *before in self._in_rows(actual, self.values, *self._before_if_any):
            if comparison is not None:
                matrices = [scales.as_rows(each.to(wide), self.row_length) for each in (found, wanted, *before)]
                positions = slice(first_row, first_row + len(matrices[0]))
                first_row = positions.stop
                yield comparison.add(Rows(positions, *matrices)).view(-1)
            elif found.dtype == wanted.dtype and not found.is_floating_point() and (tolerance.atol or 0) < 1:
                yield bits(found) != bits(wanted)  # a float64 cannot hold every integer
            else:
                rtol = tolerance.rtol
                atol = tolerance.atol or 0
                yield ~torch.isclose(found.to(wide), wanted.to(wide), rtol, atol, equal_nan=True)


def _extended(values: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Add the blocks that only later launches have written to, as they were before."""
    if len(values) == len(before):
        return values
    return torch.cat([values.view(torch.uint8), before[len(values) :].view(torch.uint8)]).view(values.dtype)


def _users_difference(check: Check, actual: torch.Tensor, expected: torch.Tensor) -> str:
    """Return why the user's `compare` rejects the output, or an empty string if it accepts it."""
    assert check.compare is not None
    try:
        verdict = check.compare(copy_of(actual), copy_of(expected))
        return "" if verdict is None or torch.as_tensor(verdict).all() else "compare rejected it"
    except AssertionError as error:
        return f"compare raised AssertionError: {error}"
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise BrokenCompare("the check's compare failed") from error
