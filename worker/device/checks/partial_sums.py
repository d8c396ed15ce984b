"""This module recognizes a buffer of partial sums, one for each tile, which the caller adds up.

Two configs with different tiles fill different cells of it. They agree if the totals do, and if the number of filled
cells follows one of the configs' sizes. The second condition keeps out a config that adds its values into too few
cells.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from tunepool.runtime.payload.arguments import DICT, OBJECT, SEQUENCE, children
from tunepool.worker.device.checks.comparison import ORDINARY_FLOATS, Expected, Output, Rules, bits

Sizes = dict[str, int]  # the whole numbers in a config and its launch, by their paths
_MOST_CELLS = 16 << 20
_SUMMED_DTYPES = (*ORDINARY_FLOATS, torch.int32, torch.int64)
_NO_TILES = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_PROGRAMS = "programs"
_DEEPEST = 4
_LONGEST = 256


def sizes_in(entry: object) -> Sizes:
    """Return the numbers in a job's config and grid that may be a tile's size or a count of splits."""
    # In one search, a config with a hook has its values in a Launch's `kwargs`, and one without in a BinaryLaunch.
    sizes = {path.replace(".arguments.", ".kwargs.", 1): size for path, size in _whole_numbers(entry, "", 0)}
    grid = getattr(entry, "grid", ())
    if grid:
        sizes[_PROGRAMS] = math.prod(grid)
    return {path: size for path, size in sizes.items() if size > 0 and not path.endswith(_NO_TILES)}


def _whole_numbers(value: Any, path: str, depth: int) -> Iterator[tuple[str, int]]:
    if type(value) is int:
        yield path, value
    elif depth < _DEEPEST:
        is_opaque = isinstance(value, torch.Tensor) or callable(value)
        kinds = (SEQUENCE, DICT) if is_opaque else (SEQUENCE, DICT, OBJECT)
        for key, child in itertools.islice(children(value, kinds), _LONGEST):
            yield from _whole_numbers(child, f"{path}.{key}", depth + 1)


@dataclass(frozen=True)
class Match:
    """A Match says that two buffers have the same totals, and how they are filled."""

    extents: list[tuple[int, int]]  # how far the two are filled, along each dimension in which that differs
    is_nested: bool  # each cell of the coarser one is the sum of its own cells in the finer one


class PartialSums:
    """PartialSums treats an output as partial sums, to compare its totals with another output's."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        values = expected.values
        has_a_usable_shape = values.ndim > 0 and 0 < values.numel() <= _MOST_CELLS and not expected.is_in_blocks
        self._may_be_sums = has_a_usable_shape and values.dtype in _SUMMED_DTYPES

    @property
    def _terms(self) -> torch.Tensor:
        """Return the written values, with zeros in the other cells."""
        values = self._expected.values
        before = self._expected.before
        if before is None:  # new memory has been filled with NaNs
            return values.masked_fill(values != values, 0)
        return values.masked_fill(bits(values) == bits(before), 0)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        """Return how far the buffer is filled along each dimension and as a flat array, or () if it is not filled."""
        if not self._may_be_sums:
            return ()
        is_filled = self._terms != 0
        if not is_filled.any():
            return ()
        along = [is_filled.movedim(d, 0).reshape(length, -1).any(1) for d, length in enumerate(is_filled.shape)]
        return tuple(map(_extent, [*along, is_filled.flatten()]))

    def match(self, other: "PartialSums", rules: Rules) -> Match | None:
        """Return a Match if the two buffers are filled differently, and have the same totals."""
        if not self.extents or len(self.extents) != len(other.extents) or self.extents == other.extents:
            return None
        *pairs, flat = zip(self.extents, other.extents, strict=True)
        ours = self._terms
        theirs = other._terms.to(self._expected.values.device)
        dimensions = [d for d, (first, second) in enumerate(pairs) if first != second]
        if dimensions:
            our_totals, their_totals = (_wide(each).sum(dimensions) for each in (ours, theirs))
            if self._agree(our_totals, their_totals, _wide(ours).square().sum(dimensions), rules):
                is_nested = len(dimensions) == 1 and self._nest(ours, theirs, dimensions[0], pairs, rules)
                return Match([pairs[d] for d in dimensions], is_nested)
        # A buffer's rows may be packed as tightly as the tile allows.
        is_packed = flat[0] != flat[1] and self._nest(ours.flatten(), theirs.flatten(), 0, [flat], rules)
        return Match([flat], True) if is_packed else None

    def are_totals_of(self, other: "PartialSums", rules: Rules) -> bool:
        """Return whether this buffer's first cells hold the totals of the other, whose sums begin in the same cells."""
        match = self.match(other, rules)
        if match is None or any(extent != 1 for extent, _ in match.extents):
            return False
        first_cells = tuple(slice(extent) for extent in self.extents[:-1])
        ours, theirs = (each._terms[first_cells].cpu() != 0 for each in (self, other))
        return torch.equal(ours & theirs, ours)

    def is_rearranged(self, other: "PartialSums", rules: Rules) -> bool:
        """Return whether the other buffer holds the same values in other cells."""
        ours, theirs = (_wide(each._terms).flatten().cpu().sort().values for each in (self, other))
        return self._agree(ours, theirs, ours.square(), rules)

    def _nest(
        self, ours: torch.Tensor, theirs: torch.Tensor, dimension: int, extents: list[tuple[int, int]], rules: Rules
    ) -> bool:
        """Return whether the coarser one sums neighbouring cells of the finer one, or every so many of them."""
        filled = zip((ours, theirs), extents[dimension], strict=True)
        coarse, fine = sorted((_wide(each).movedim(dimension, 0)[:extent] for each, extent in filled), key=len)
        count = len(coarse)
        least = -(-len(fine) // count)
        next_power_of_two = 1 << (least - 1).bit_length()
        for group_size in {least, next_power_of_two}:
            padded = torch.cat([fine, fine.new_zeros(count * group_size - len(fine), *fine.shape[1:])])
            neighbouring = padded.unflatten(0, (count, group_size))
            strided = padded.unflatten(0, (group_size, count)).transpose(0, 1)
            for groups in (neighbouring, strided):
                if self._agree(groups.sum(1), coarse, groups.square().sum(1), rules):
                    return True
        return False

    def _agree(self, first: torch.Tensor, second: torch.Tensor, squares: torch.Tensor, rules: Rules) -> bool:
        """Compare two sums. One that cancels gets the tolerance of its terms, whose `squares` are summed too."""
        if first.shape != second.shape:
            return False
        rules = rules.of(rules.output, rules.dtype or self._expected.values.dtype)
        tolerance = rules.tolerance()
        allowed = tolerance.rtol * first.abs() + (tolerance.atol or tolerance.share * squares.sqrt())
        if ((first - second).abs() <= allowed).all():
            return True
        return Expected(Output(first, None)).agrees(second, rules)


def _extent(is_filled: torch.Tensor) -> int:
    """Return the index after the last true value in a row of them."""
    return len(is_filled) - int(is_filled.flip(0).view(torch.uint8).argmax())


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
    """Return whether a job of each has the same sizes as the other, apart from flags of 0 and 1."""
    theirs = [_without_flags(sizes) for sizes in second]
    return any(_without_flags(sizes) in theirs for sizes in first)


def _without_flags(sizes: Sizes) -> Sizes:
    return {path: size for path, size in sizes.items() if size > 1}
