"""Recognising a buffer of partial sums, one for each tile, which the caller adds up.

Two configs with different tiles fill different cells of it. They agree if the totals do, and if the number of filled
cells follows one of the configs' sizes. The second keeps out a config that adds its values into too few cells.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from tunepool.worker.device.comparison import ORDINARY_FLOATS, Expected, Output, Rules, bits

Sizes = dict[str, int]  # the whole numbers in a config and its launch, by where they stand
_MOST_CELLS = 16 << 20
_SUMMED_DTYPES = (*ORDINARY_FLOATS, torch.int32, torch.int64)
_NO_TILES = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_PROGRAMS = "programs"
_DEEPEST, _LONGEST = 4, 256


def sizes_in(entry: object) -> Sizes:
    sizes = dict(_whole_numbers(entry, "", 0))
    if grid := getattr(entry, "grid", ()):
        sizes[_PROGRAMS] = math.prod(grid)
    return {path: size for path, size in sizes.items() if size > 0 and not path.endswith(_NO_TILES)}


def _whole_numbers(value: Any, path: str, depth: int) -> Iterator[tuple[str, int]]:
    if type(value) is int:
        yield path, value
        return
    if isinstance(value, list | tuple):
        value = dict(enumerate(value[:_LONGEST]))
    elif not (isinstance(value, dict | torch.Tensor) or callable(value)):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict) and depth < _DEEPEST:
        for name, item in itertools.islice(value.items(), _LONGEST):
            yield from _whole_numbers(item, f"{path}.{name}", depth + 1)


@dataclass(frozen=True)
class Match:
    """Two buffers have the same totals."""

    extents: list[tuple[int, int]]  # how far the two are filled, along each dimension in which that differs
    is_nested: bool  # each cell of the coarser one is the sum of its own cells in the finer one


class Partials:
    """Treats an output as partial sums, to compare its totals with another output's."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        values = expected.values
        self._may_be = values.dtype in _SUMMED_DTYPES and 0 < values.numel() <= _MOST_CELLS and values.ndim > 0
        self._may_be &= not expected.is_in_blocks

    @property
    def _terms(self) -> torch.Tensor:
        """Return the written values, with zeros in the other cells."""
        values, before = self._expected.values, self._expected.before
        is_unwritten = values != values if before is None else bits(values) == bits(before)
        return values.masked_fill(is_unwritten, 0)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        """Return how far the buffer is filled along each dimension and as a flat array, or () if it is not filled."""
        is_filled = self._terms != 0 if self._may_be else None
        if is_filled is None or not is_filled.any():
            return ()
        along = [is_filled.movedim(d, 0).reshape(length, -1).any(1) for d, length in enumerate(is_filled.shape)]
        return tuple(len(used) - int(used.flip(0).view(torch.uint8).argmax()) for used in (*along, is_filled.flatten()))

    def match(self, other: "Partials", rules: Rules) -> Match | None:
        if not self.extents or len(self.extents) != len(other.extents) or self.extents == other.extents:
            return None
        *pairs, flat = zip(self.extents, other.extents, strict=True)
        ours, theirs = self._terms, other._terms.to(self._expected.values.device)
        if dimensions := [d for d, (first, second) in enumerate(pairs) if first != second]:
            our_totals, their_totals = (_wide(each).sum(dimensions) for each in (ours, theirs))
            if self._agree(our_totals, their_totals, _wide(ours).square().sum(dimensions), rules):
                is_nested = len(dimensions) == 1 and self._nest(ours, theirs, dimensions[0], pairs, rules)
                return Match([pairs[d] for d in dimensions], is_nested)
        # Its rows may be packed as tightly as the tile allows.
        is_packed = flat[0] != flat[1] and self._nest(ours.flatten(), theirs.flatten(), 0, [flat], rules)
        return Match([flat], True) if is_packed else None

    def are_totals_of(self, other: "Partials", rules: Rules) -> bool:
        """Return whether this buffer's first cells hold the totals of the other, whose sums begin in the same cells."""
        match = self.match(other, rules)
        if match is None or any(extent != 1 for extent, _ in match.extents):
            return False
        first_cells = tuple(slice(extent) for extent in self.extents[:-1])
        ours, theirs = (each._terms[first_cells].cpu() != 0 for each in (self, other))
        return torch.equal(ours & theirs, ours)

    def is_rearranged(self, other: "Partials", rules: Rules) -> bool:
        ours, theirs = (_wide(each._terms).flatten().cpu().sort().values for each in (self, other))
        return self._agree(ours, theirs, ours.square(), rules)

    def _nest(
        self, ours: torch.Tensor, theirs: torch.Tensor, dimension: int, extents: list[tuple[int, int]], rules: Rules
    ) -> bool:
        """Return whether the coarser one sums neighbouring cells of the finer one, or every so many of them."""
        filled = zip((ours, theirs), extents[dimension], strict=True)
        coarse, fine = sorted((_wide(each).movedim(dimension, 0)[:extent] for each, extent in filled), key=len)
        count, least = len(coarse), -(-len(fine) // len(coarse))
        for each in {least, 1 << (least - 1).bit_length()}:
            padded = torch.cat([fine, fine.new_zeros(count * each - len(fine), *fine.shape[1:])])
            for groups in (padded.unflatten(0, (count, each)), padded.unflatten(0, (each, count)).transpose(0, 1)):
                if self._agree(groups.sum(1), coarse, groups.square().sum(1), rules):
                    return True
        return False

    def _agree(self, first: torch.Tensor, second: torch.Tensor, squares: torch.Tensor, rules: Rules) -> bool:
        """Compare two sums. One that cancels is judged by its terms, whose `squares` are summed too."""
        if first.shape != second.shape:
            return False
        rules = rules.of(rules.output, rules.dtype or self._expected.values.dtype)
        tolerance = rules.tolerance()
        allowed = tolerance.rtol * first.abs() + (tolerance.atol or tolerance.share * squares.sqrt())
        return bool(((first - second).abs() <= allowed).all()) or Expected(Output(first, None)).agrees(second, rules)


def _wide(terms: torch.Tensor) -> torch.Tensor:
    return terms.to(torch.float64)


def follows_a_size(match: Match, first: Sequence[Sizes], second: Sequence[Sizes]) -> bool:
    """Return whether, in the jobs of both buffers, the filled cells are one for each tile or one for each split."""
    shared = set.intersection(*(set(sizes) for sizes in (*first, *second)))

    def follows(path: str, extents: tuple[int, int]) -> bool:
        pairs = [(extent, sizes[path]) for extent, jobs in zip(extents, (first, second), strict=True) for sizes in jobs]
        one_length_fits = max((count - 1) * tile for count, tile in pairs) < min(count * tile for count, tile in pairs)
        # A tile that is too short for its row also fills as many cells as its size, and a softmax still sums to one.
        may_count_splits = match.is_nested or path == _PROGRAMS or ".grid." in path
        return one_length_fits or (may_count_splits and len({Fraction(*pair) for pair in pairs}) == 1)

    return all(any(follows(path, extents) for path in shared) for extents in match.extents)


def have_the_same_tile(first: Sequence[Sizes], second: Sequence[Sizes]) -> bool:
    """Return whether a job of each has the same sizes as the other, but for flags of 0 and 1."""
    ours, theirs = ([{item for item in sizes.items() if item[1] > 1} for sizes in jobs] for jobs in (first, second))
    return any(sizes in theirs for sizes in ours)
