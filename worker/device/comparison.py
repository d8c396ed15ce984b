"""Whether two outputs agree, with tolerances that follow their dtype and scale. All is done where they are."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from tunepool.protocol.payload.check import Check

_AT_ONCE = 8 << 20  # elements, which bounds the memory that a comparison takes
_ORDINARY_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Shorter floats are for storage: nothing sums in them.
_COARSEST_ARITHMETIC = torch.finfo(torch.bfloat16).eps
_LARGEST_SHARE = 1 / 64
_LEAST_MASK, _MASK_GAP = 1000, 32


@dataclass(frozen=True)
class Output:
    values: torch.Tensor
    before: torch.Tensor | None  # what its memory held before the launch; None if the launch allocated it
    # Where it is only the written blocks of a large storage, of which later launches may add more: `before` by then.
    latest_before: Callable[[], torch.Tensor] | None = None
    large_view_at: int | None = None  # the address of the large argument that it is, or whose written blocks it is

    @property
    def address(self) -> int:
        return self.large_view_at or self.values.data_ptr()


def _real(values: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def bits(values: torch.Tensor) -> torch.Tensor:
    values = _real(values)
    return values.view(_INTEGERS[values.itemsize])


def copy_of(values: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy. torch cannot copy every packed dtype, but it can copy their bits."""
    copyable = values if values.is_complex() else bits(values)
    return copyable.clone(memory_format=torch.contiguous_format).view(values.dtype)


def _pieces(*alike: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    flat = tuple(_flat(values) for values in alike)
    if flat[0].numel() <= _AT_ONCE:  # splitting costs more than comparing a small output
        return iter([flat])
    return zip(*(values.split(_AT_ONCE) for values in flat), strict=True)


def _flat(values: torch.Tensor) -> torch.Tensor:
    return (bits(values) if _is_packed(values.dtype) else _real(values)).reshape(-1)


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and all(torch.equal(*pair) for pair in _pieces(bits(first), bits(second)))


def _widest_gap(first: torch.Tensor, second: torch.Tensor) -> float:
    """At least that between any two cells. It is infinite unless both are finite, and of one ordinary float."""
    if first.dtype != second.dtype or first.dtype not in _ORDINARY_FLOATS:
        return math.inf
    queued = [(ours - theirs).abs_().max() for ours, theirs in _pieces(first, second)]
    widest = max(math.inf if math.isnan(gap) else gap for gap in map(float, queued))
    return widest * (1 + torch.finfo(first.dtype).eps)  # the subtraction may have rounded down


@functools.cache
def _is_packed(dtype: torch.dtype) -> bool:
    """Return whether it holds pairs of FP4, raw bits or integers of under a byte. Those are compared as bytes."""
    return bool(re.search(r"_x2|bits|int[1-7]$", str(dtype)))


def _is_float(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and not _is_packed(dtype)


def _numbers(values: torch.Tensor, wide: bool) -> torch.Tensor:
    return values.to(torch.float64 if wide else torch.float32)


def _is_wide(*dtypes: torch.dtype) -> bool:
    return any(dtype in (torch.float64, torch.complex128) or not _is_float(dtype) for dtype in dtypes)


def epsilon(dtypes: Iterable[torch.dtype]) -> float:
    """Of the coarsest float among them."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if _is_float(dtype)), default=0.0)


@dataclass(frozen=True)
class Rules:
    check: Check
    epsilon: float  # of the coarsest float that the work is known to touch


class Expected:
    """An output that others are held to."""

    def __init__(self, output: Output) -> None:
        self.values = copy_of(output.values)
        self._before, self._latest_before = output.before, output.latest_before

    def is_blank(self) -> bool:
        """Whether all that was written is zeros and NaNs, as almost any code makes of them, or a flag."""
        return self._peak == 0 or (self.values.dtype is torch.bool and self.values.ndim == 0)

    def _magnitudes(self) -> Iterator[torch.Tensor]:
        """Of the finite cells that were written; 0 for the others, which may hold anything."""
        for piece, *before in _pieces(self.values, *([] if self._before is None else [self._before])):
            sizes = _numbers(piece, _is_wide(piece.dtype)).abs().nan_to_num(0, 0)
            yield sizes.masked_fill(bits(piece) == bits(before[0]), 0) if before else sizes

    def _largest_below(self, ceiling: float) -> float:
        return max((float(sizes.masked_fill(sizes >= ceiling, 0).max()) for sizes in self._magnitudes()), default=0.0)

    @functools.cached_property
    def _peak(self) -> float:
        return self._largest_below(math.inf) if self.values.numel() else 0.0

    @functools.cached_property
    def _scale(self) -> tuple[float, float]:
        """The RMS and the largest of the cells that are not 0. Masks, such as -1e4, stand far above and stay out."""
        top = self._peak
        while top >= _LEAST_MASK and 0 < (rest := self._largest_below(top / 4)) < top / _MASK_GAP:
            top = rest
        count, squares = 0, 0.0
        for sizes in self._magnitudes() if top else ():
            sizes = sizes.masked_fill(sizes > top, 0)
            count += int((sizes != 0).sum())
            squares += float((sizes.double() / top).square().sum())
        return top * math.sqrt(squares / max(count, 1)), top

    def _tolerances(self, actual: torch.dtype, rules: Rules) -> tuple[float, float]:
        rtol, atol = rules.check.rtol, rules.check.atol
        own = epsilon((actual, self.values.dtype))
        arithmetic = min(max(own, rules.epsilon), _COARSEST_ARITHMETIC) if own else 0
        if atol is None and rtol is not None:
            atol = rtol * self._scale[0]
        # Half the digits, since rounding errors add up over a long sum; and at least one step of the dtype.
        share = min(math.sqrt(arithmetic) / 2, _LARGEST_SHARE)
        if atol is None:
            least = max(
                (torch.finfo(d).tiny * torch.finfo(d).eps for d in (actual, self.values.dtype) if _is_float(d)),
                default=0,
            )
            atol = max(share * self._scale[0], arithmetic * self._scale[1], least)
        return max(share, own) if rtol is None else rtol, atol

    def difference(self, actual: torch.Tensor, rules: Rules) -> str:
        """How `actual` differs. Empty if it agrees."""
        if self._latest_before is None:
            return self._difference(actual, rules)
        self._before = before = self._latest_before()
        self.values, actual = _extended(self.values, before), _extended(actual, before)
        difference = self._difference(actual, rules)
        return difference and f"in the parts of its storage that are written, {difference}"

    def _difference(self, actual: torch.Tensor, rules: Rules) -> str:
        expected = self.values
        actual = actual.to(expected.device)
        if rules.check.compare is not None:
            return _users_verdict(rules.check, actual, expected)
        if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
            return f"it is {actual.dtype} {tuple(actual.shape)}, not {expected.dtype} {tuple(expected.shape)}"
        if not expected.numel():
            return ""
        gap = _widest_gap(actual, expected)
        if gap == 0 or (gap == math.inf and identical(actual, expected)):
            return ""
        rtol, atol = self._tolerances(actual.dtype, rules)
        if gap <= atol < math.inf:  # which settles most comparisons
            return ""
        wide = _is_wide(actual.dtype, expected.dtype)
        wrong, seen, example = 0, 0, ""
        for found, wanted in _pieces(actual, expected):
            if not (rtol or atol) and found.dtype == wanted.dtype and not found.is_floating_point():
                bad = bits(found) != bits(wanted)  # a float64 cannot hold every integer
            else:
                bad = ~torch.isclose(_numbers(found, wide), _numbers(wanted, wide), rtol, atol, equal_nan=True)
            if bad.any():
                wrong += int(bad.sum())
                first = int(bad.view(torch.uint8).argmax())
                values = (f"{float(_numbers(each[first], True)):.9g}" for each in (found, wanted))
                example = example or f"element {seen + first} is {', not '.join(values)}"
            seen += len(found)
        return f"{wrong} of {seen} elements differ (rtol {rtol:.2g}, atol {atol:.2g}): {example}" if wrong else ""


def _extended(values: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Add the blocks that only later launches have written to, as they were before."""
    if len(values) == len(before):
        return values
    return torch.cat([values.view(torch.uint8), before[len(values) :].view(torch.uint8)]).view(values.dtype)


def _users_verdict(check: Check, actual: torch.Tensor, expected: torch.Tensor) -> str:
    assert check.compare is not None
    try:
        verdict = check.compare(copy_of(actual), copy_of(expected))
    except AssertionError as error:
        return f"compare raised AssertionError: {error}"
    return "" if verdict is None or torch.as_tensor(verdict).all() else "compare rejected it"
