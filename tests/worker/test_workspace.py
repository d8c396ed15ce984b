"""A workspace's quick test of all its memory at once misses nothing that the separate ones find."""

import random

import pytest
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.worker.device import copies
from tunepool.worker.device.guard_bands import GUARD_BYTES
from tunepool.worker.device.workspace import Workspace


def workspace_of(sizes):
    workspace = Workspace(CpuBackend())
    regions = tuple(Region(MemoryKind.GPU, 1024, size) for size in sizes)
    assert workspace.fill(regions, tuple(Blob(random.Random(size).randbytes(size)) for size in sizes))
    return workspace


def byte_at(memory, offset):
    """Return one byte at an offset from the start of a tensor, which may lie outside it."""
    return memory.as_strided((1,), (1,), memory.storage_offset() + offset)


@pytest.mark.parametrize("place", ["input", "before", "after", "pristine copy"])
@pytest.mark.parametrize("seed", range(10))
def test_one_changed_byte_is_found_wherever_it_is(monkeypatch, place, seed):
    rng = random.Random(seed)
    if seed % 2:  # too much to compare at once
        monkeypatch.setattr(copies, "_COMPARED_AT_ONCE", 100)
    workspace = workspace_of([rng.choice([1, 8, 1001, 4096]) for _ in range(rng.randint(1, 4))])
    assert workspace.is_untouched()
    copy = rng.choice(workspace.copies)
    size = len(copy.working)
    if place == "pristine copy":
        copy.changed = True  # so that only its checksum can show the store
        byte_at(copy.pristine, rng.randrange(size)).bitwise_not_()
    else:
        offsets = {"input": range(size), "before": range(-GUARD_BYTES, 0), "after": range(size, size + GUARD_BYTES)}
        byte_at(copy.working, rng.choice(offsets[place])).bitwise_not_()

    assert not workspace.is_untouched()
    assert (workspace.damage() is None) == (place == "input")
    if place == "input":
        workspace.note_changes()
        assert [each for each in workspace.copies if each.changed] == [copy]
        assert workspace.is_untouched()  # it is now known to be an output


def test_a_large_storage_always_gets_the_separate_tests(monkeypatch):
    monkeypatch.setattr("tunepool.worker.device.workspace.LARGE_BYTES", 2 * copies.BLOCK_BYTES)
    workspace = workspace_of([64, 100 * copies.BLOCK_BYTES])
    workspace.copies[1].working[5].bitwise_not_()
    assert not workspace.is_untouched()
    workspace.note_changes()
    assert [each.changed for each in workspace.copies] == [False, True]


def test_equal_pairs_of_different_dtypes_are_compared_together():
    pairs = [(torch.arange(5, dtype=dtype), torch.arange(5, dtype=dtype)) for dtype in (torch.uint8, torch.int64)]
    assert copies.all_equal(pairs)
    pairs[1][0][4] += 1 << 40
    assert not copies.all_equal(pairs)
