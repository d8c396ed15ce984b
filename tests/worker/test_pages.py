"""Memory between guard pages is tested on the host, on a GPU, and with a fake driver that is built from cuda.h."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch
import triton

from tunepool.protocol.types import GuardPages
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.backends.base import UNMAPPED_BYTES
from tunepool.runtime.backends.cpu import HostPageAllocator
from tunepool.runtime.backends.cuda_pages import CudaPageAllocator, GpuMemory
from tunepool.runtime.payload.tensors import as_bytes
from tunepool.worker.device.guard_pages import Side, copy_to_edge

MIB = 1 << 20


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so"
    source = Path(__file__).parents[1] / "simulated_vmm.c"
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    subprocess.run(["cc", "-shared", "-fPIC", "-Werror", "-I", headers, "-o", library, source], check=True)
    return ctypes.CDLL(library)


@pytest.fixture
def free_bytes(fake_driver, monkeypatch):
    """Install the fake driver, and give its count of free bytes. The test must leave nothing mapped or reserved."""

    def as_tensor(memory):
        (size,) = memory.__cuda_array_interface__["shape"]
        address, _ = memory.__cuda_array_interface__["data"]
        array = (ctypes.c_ubyte * size).from_address(address)
        array.owner = memory
        return torch.frombuffer(array, dtype=torch.uint8)

    monkeypatch.setattr(cuda_driver, "_driver", lambda: fake_driver)
    monkeypatch.setattr(GpuMemory, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    free = ctypes.c_size_t.in_dll(fake_driver, "free_bytes")
    free.value = 1 << 40
    yield free
    assert ctypes.c_size_t.in_dll(fake_driver, "reserved_ranges").value == 0


@pytest.fixture(params=["host", "fake driver", pytest.param("cuda", marks=pytest.mark.gpu)])
def allocator(request):
    if request.param == "fake driver":
        request.getfixturevalue("free_bytes")
    allocator = HostPageAllocator() if request.param == "host" else CudaPageAllocator()
    allocator.device = "cuda" if request.param == "cuda" else "cpu"
    yield allocator
    allocator.release()


def is_readable(allocator, address):
    """Return whether a read of the address succeeds. It goes through the driver or the kernel, so it cannot fault."""
    if allocator.device == "cuda":
        try:
            cuda_driver.read(address, 1)
        except cuda_driver.DriverError:
            return False
        return True
    reader, writer = os.pipe()
    with open(reader), open(writer):
        return ctypes.CDLL(None).write(writer, ctypes.c_void_p(address), 1) == 1


def random_bytes(size, device):
    return torch.randint(1, 256, (size,), dtype=torch.uint8, device=device, generator=torch.Generator(device))


@pytest.mark.parametrize("side", Side)
@pytest.mark.parametrize("alignment", [16, 512])
@pytest.mark.parametrize(("offset", "size"), [(0, 1), (0, 4400), (4, 4096), (12, 2 * MIB), (0, 2 * MIB), (3, 5 * MIB)])
def test_a_copy_keeps_its_alignment_and_is_within_it_of_a_guard_page(allocator, side, alignment, offset, size):
    original = random_bytes(offset + size, allocator.device)[offset:]
    copy = as_bytes(copy_to_edge(original, allocator, side, GuardPages(alignment=alignment)))
    assert torch.equal(copy, original)
    assert copy.data_ptr() % alignment == original.data_ptr() % alignment
    edge = copy.data_ptr() + size - 1 if side is Side.END else copy.data_ptr()
    outwards = 1 if side is Side.END else -1
    for distance in (alignment, MIB, UNMAPPED_BYTES):
        assert not is_readable(allocator, edge + outwards * distance)


def test_a_control_launch_finds_the_guard_pages_mapped(allocator):
    copy = copy_to_edge(random_bytes(4096, allocator.device), allocator, Side.END, GuardPages(control="an edge"))
    for distance in (-UNMAPPED_BYTES, -1, 4096, UNMAPPED_BYTES):
        assert is_readable(allocator, copy.data_ptr() + distance)


@pytest.mark.parametrize("side", Side)
def test_a_large_storage_keeps_its_ends_and_has_zeros_between(allocator, side):
    original = torch.ones(5 * UNMAPPED_BYTES + 12345, dtype=torch.uint8, device=allocator.device)[8:]
    copy = as_bytes(copy_to_edge(original, allocator, side, GuardPages(), ends_only=True))
    ends = torch.cat([copy[:UNMAPPED_BYTES], copy[-UNMAPPED_BYTES:]])
    assert int(ends.min()) == int(ends.max()) == 1
    assert int(copy[UNMAPPED_BYTES:-UNMAPPED_BYTES].max()) == 0


def test_a_large_storage_takes_little_memory(free_bytes):
    allocator = CudaPageAllocator()
    before = free_bytes.value
    memory = allocator.allocate(12 << 30, guards_are_mapped=False, ends_only=True)
    assert len(memory) == 12 << 30
    assert before - free_bytes.value < 5 * UNMAPPED_BYTES
    del memory
    allocator.release()
    assert free_bytes.value == before


def test_pages_last_as_long_as_any_view_and_are_freed_when_memory_runs_out(free_bytes):
    allocator = CudaPageAllocator()
    free_bytes.value = 6 * MIB
    kept = allocator.allocate(1, guards_are_mapped=False, ends_only=False).untyped_storage()[8:16]
    for _ in range(5):
        allocator.allocate(4 * MIB, guards_are_mapped=False, ends_only=False).fill_(1)
    with pytest.raises(cuda_driver.DriverError, match="out of memory"):
        allocator.allocate(6 * MIB, guards_are_mapped=False, ends_only=False)
    allocator.release()
    assert as_bytes(kept).fill_(7).sum() == 56
    assert free_bytes.value == 4 * MIB
    del kept
    allocator.release()
    assert free_bytes.value == 6 * MIB
