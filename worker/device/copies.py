"""A worker's copy of one region is restored after a launch in one of two ways: whole, or block by block."""

from collections.abc import Callable, Sequence

import numpy
import torch

from tunepool.runtime.backends.cuda_driver import Piece
from tunepool.runtime.payload.tensors import Layout, View
from tunepool.worker.device.checks.comparison import bits, copy_of
from tunepool.worker.device.differences import Pair

BLOCK_BYTES = 16 << 10
_HASHED_AT_ONCE = 4096  # blocks; hashing allocates twice their size
_MOST_WRITTEN = 1 / 8  # beyond this share of a region, keeping its blocks apart saves no memory

# A Fetch reads pieces of the caller's region into a tensor of bytes.
Fetch = Callable[[torch.Tensor, Sequence[Piece]], None]


class WholeCopy:
    """A WholeCopy holds a region twice: the working copy that configs see, and the pristine one that restores it."""

    def __init__(self, working: torch.Tensor, buffer: torch.Tensor) -> None:
        """Pair a working copy with a `buffer` for the pristine one, which is padded to whole words."""
        self.working = working
        self.pristine = buffer[: len(working)]
        self.pair: Pair = working, self.pristine
        self.changed = False
        self.was_restored = False  # if so, the two may be equal although a store out of bounds has hit the pristine one
        self._words = buffer.view(torch.int64)
        self.expected_checksum = 0

    def restore(self) -> None:
        self.working.copy_(self.pristine)
        self.was_restored = True

    def with_present_bytes(self) -> Pair:
        """Return the working copy, with a tensor that keeps what it holds now."""
        return (self.working, self.working.clone()) if self.changed else self.pair

    def checksum(self) -> torch.Tensor:
        """Return a sum of the pristine bytes, which changes if a store out of bounds hits them."""
        return self._words.sum()

    def before(self, layout: Layout, offset: int) -> torch.Tensor:
        """Return what these cells held before any launch."""
        return layout.over(self.pristine, offset)


class NeedsWholeCopy(Exception):
    """The first launch that changes a large region has shown that a BlockCopy will not do for it."""


class BlockCopy:
    """A BlockCopy holds a large region once, and the pristine bytes of only those blocks that launches write to.

    A hash of each block shows which those are, and their bytes are then fetched from the caller again. Blocks keep the
    order in which they were found, so whatever has been gathered of them earlier is a prefix of what is gathered later.
    """

    def __init__(self, working: torch.Tensor, fetch: Fetch) -> None:
        self.working = working
        self.fetch = fetch
        self.changed = False
        self.must_be_whole = False  # any write then calls for a WholeCopy
        count = len(working) // BLOCK_BYTES
        self._blocks = working[: count * BLOCK_BYTES].view(torch.int64).view(count, -1)
        self._tail = working[count * BLOCK_BYTES :]
        weights = numpy.random.default_rng(0).integers(1 << 62, size=BLOCK_BYTES // 4) * 2 + 1
        self._weights = torch.from_numpy(weights).to(working.device)
        self._hashes = self._hash_blocks()
        self._written = torch.empty(0, dtype=torch.int64, device=working.device)
        self._saved = self._gather()
        self.expected_checksum = int(self.checksum())

    def restore(self) -> None:
        self._scatter(self._saved)

    def note_changes(self) -> None:
        """Save the pristine bytes of newly written blocks. Raise NeedsWholeCopy if the first write has too many."""
        differs = self._hash_blocks() != self._hashes
        differs[self._written] = False
        found = differs.nonzero().flatten()
        if not self.changed:
            if not len(found) and torch.equal(self._tail, self._tail_in(self._saved)):
                return
            if self.must_be_whole or len(found) > _MOST_WRITTEN * len(self._blocks):
                raise NeedsWholeCopy
            self.changed = True
        if len(found):
            self._save(found)

    def checksum(self) -> torch.Tensor:
        return self._saved.sum()

    def before(self, layout: Layout, offset: int) -> torch.Tensor:
        """Return a copy of what these cells held before any launch."""
        now = self._gather()
        self.restore()
        values = copy_of(layout.over(self.working, offset))
        self._scatter(now)
        return values

    def pristine_blocks(self, dtype: torch.dtype) -> torch.Tensor:
        """Return what the written blocks held before any launch."""
        return self._saved.view(dtype).flatten()

    def written_blocks(self, dtype: torch.dtype, hidden: Sequence[tuple[View, torch.Tensor]]) -> torch.Tensor:
        """Return what the written blocks hold now, but with the given values in the `hidden` views."""
        cells = [bits(view.layout.over(self.working, view.offset)) for view, _ in hidden]
        kept = [each.clone() for each in cells]
        for each, (_, values) in zip(cells, hidden, strict=True):
            each.copy_(bits(values))
        blocks = self._gather()
        for each, values in zip(cells, kept, strict=True):
            each.copy_(values)
        return blocks.view(dtype).flatten()

    def _hash_blocks(self) -> torch.Tensor:
        # Half words are summed, since two flipped signs would cancel in the top bit of a whole one.
        parts = self._blocks.view(torch.int32).split(_HASHED_AT_ONCE)
        return torch.cat([(part * self._weights).sum(1) for part in parts])

    def _save(self, found: torch.Tensor) -> None:
        """Fetch the pristine bytes of these blocks from the caller, and add them to the saved ones."""
        known = len(self._saved)
        saved = self._saved.new_empty(known + len(found), self._blocks.shape[1])
        saved[:known] = self._saved
        self.fetch(saved[known:].view(torch.uint8).flatten(), _runs(found.tolist()))
        self._saved = saved
        self._written = torch.cat([self._written, found])
        self.expected_checksum += int(saved[known:].sum())
        self.expected_checksum = (self.expected_checksum + (1 << 63)) % (1 << 64) - (1 << 63)  # as an int64 wraps

    def _gather(self) -> torch.Tensor:
        """Return a row for the region's tail, which is less than a block, and then one for each written block."""
        rows = self._blocks.new_zeros(1 + len(self._written), self._blocks.shape[1])
        rows.view(torch.uint8)[0, : len(self._tail)] = self._tail
        torch.index_select(self._blocks, 0, self._written, out=rows[1:])
        return rows

    def _scatter(self, rows: torch.Tensor) -> None:
        """Write rows that are laid out as by `_gather` back into the working copy."""
        self._tail.copy_(self._tail_in(rows))
        self._blocks.index_copy_(0, self._written, rows[1:])

    def _tail_in(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(torch.uint8)[0, : len(self._tail)]


def _runs(blocks: list[int]) -> list[Piece]:
    """Join ascending block numbers into pieces that lie one after another in their destination."""
    pieces: list[Piece] = []
    for position, block in enumerate(blocks):
        if position and block == blocks[position - 1] + 1:
            source, destination, size = pieces.pop()
            pieces.append((source, destination, size + BLOCK_BYTES))
        else:
            pieces.append((block * BLOCK_BYTES, position * BLOCK_BYTES, BLOCK_BYTES))
    return pieces
