"""A workspace compares all its memory at once, and still finds the one byte that a launch has changed."""

import random

import pytest

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.worker.device import copies, differences
from tunepool.worker.device.guard_bands import GUARD_BYTES
from tunepool.worker.device.workspace import Workspace


def workspace_of(sizes):
    workspace = Workspace(CpuBackend())
    regions = tuple(Region(MemoryKind.GPU, 1024, size) for size in sizes)
    assert workspace.fill(regions, tuple(Blob(random.Random(size).randbytes(size)) for size in sizes))
    return workspace


def random_sizes(rng):
    return [rng.choice([1, 8, 1001, 4096]) for _ in range(rng.randint(1, 5))]


def changed(workspace):
    workspace.note_changes()
    return {region for region, copy in enumerate(workspace.copies) if copy.changed}


def flip_byte(memory, offset):
    """Change the byte at an offset from the start of a tensor, which may lie outside it."""
    memory.as_strided((1,), (1,), memory.storage_offset() + offset).bitwise_not_()


@pytest.mark.parametrize("seed", range(20))
def test_one_changed_byte_is_found_wherever_it_is(monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 2:  # too much to compare at once
        monkeypatch.setattr(differences, "_COMPARED_AT_ONCE", 100)
    sizes = random_sizes(rng)
    workspace = workspace_of(sizes)
    written = set()
    for region in rng.sample(range(len(sizes)), len(sizes)):
        assert changed(workspace) == written
        flip_byte(workspace.copies[region].working, rng.randrange(sizes[region]))
        written.add(region)
    assert changed(workspace) == written
    assert workspace.damage() is None


@pytest.mark.parametrize("is_an_output", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_store_into_a_pristine_copy_is_damage(seed, is_an_output):
    rng = random.Random(seed)
    workspace = workspace_of(random_sizes(rng))
    copy = rng.choice(workspace.copies)
    copy.changed = is_an_output
    flip_byte(copy.pristine, rng.randrange(len(copy.pristine)))
    workspace.restore()  # an output then equals its damaged copy
    assert "pristine copy" in workspace.damage()


def test_a_store_into_an_inputs_pristine_copy_is_damage_after_a_probe_has_restored_the_input():
    workspace = workspace_of([64])
    flip_byte(workspace.copies[0].pristine, 3)
    workspace.copies[0].restore()
    assert "pristine copy" in workspace.damage()


@pytest.mark.parametrize("seed", range(10))
def test_a_store_into_a_guard_band_is_damage_and_has_its_distance_named(seed):
    rng = random.Random(seed)
    workspace = workspace_of(random_sizes(rng))
    working = rng.choice(workspace.copies).working
    distance = rng.randint(1, GUARD_BYTES)
    flip_byte(working, len(working) - 1 + distance if seed % 2 else -distance)
    side = "past the end" if seed % 2 else "before the start"
    assert f"up to {distance} bytes {side}" in workspace.damage()


def test_a_change_to_a_large_storage_is_found_beside_unchanged_small_ones(monkeypatch):
    monkeypatch.setattr("tunepool.worker.device.workspace.LARGE_BYTES", 2 * copies.BLOCK_BYTES)
    workspace = workspace_of([64, 100 * copies.BLOCK_BYTES, 64])
    workspace.copies[1].working[5].bitwise_not_()
    assert changed(workspace) == {1}
