"""A workspace compares all its inputs at once, and still finds the one that a launch has changed."""

import random

import pytest
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.worker.device import copies
from tunepool.worker.device.workspace import Workspace


def workspace_of(sizes):
    workspace = Workspace(CpuBackend())
    regions = tuple(Region(MemoryKind.GPU, 1024, size) for size in sizes)
    assert workspace.fill(regions, tuple(Blob(random.Random(size).randbytes(size)) for size in sizes))
    return workspace


def changed(workspace):
    workspace.note_changes()
    return {region for region, copy in enumerate(workspace.copies) if copy.changed}


@pytest.mark.parametrize("seed", range(20))
def test_one_changed_byte_is_found_wherever_it_is(monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 2:  # too much to compare at once
        monkeypatch.setattr(copies, "_COMPARED_AT_ONCE", 100)
    sizes = [rng.choice([1, 8, 1001, 4096]) for _ in range(rng.randint(1, 5))]
    workspace = workspace_of(sizes)
    written = set()
    for region in rng.sample(range(len(sizes)), len(sizes)):
        assert changed(workspace) == written
        workspace.copies[region].working[rng.randrange(sizes[region])].bitwise_not_()
        written.add(region)
    assert changed(workspace) == written


def test_a_change_to_a_large_storage_is_found_beside_unchanged_small_ones(monkeypatch):
    monkeypatch.setattr("tunepool.worker.device.workspace.LARGE_BYTES", 2 * copies.BLOCK_BYTES)
    workspace = workspace_of([64, 100 * copies.BLOCK_BYTES, 64])
    workspace.copies[1].working[5].bitwise_not_()
    assert changed(workspace) == {1}


def test_pairs_of_different_dtypes_are_compared_together():
    pairs = [(torch.arange(5, dtype=dtype), torch.arange(5, dtype=dtype)) for dtype in (torch.uint8, torch.int64)]
    assert copies.all_equal(pairs)
    pairs[1][0][4] += 1 << 40
    assert not copies.all_equal(pairs)
