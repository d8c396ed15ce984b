"""Memory between guard pages: the host's, a GPU's, and that of a driver on paper, which is built from cuda.h."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch
import triton

from tunepool.protocol.types import GuardPages
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.payload.tensors import as_bytes
from tunepool.worker.device.cuda_pages import CudaPages, GpuMemory
from tunepool.worker.device.pages import UNMAPPED_BYTES, HostPages, copy_to_edge

MIB = 1 << 20


@pytest.fixture(scope="session")
def paper_library(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("driver") / "libcuda.so", Path(__file__).parents[1] / "paper_vmm.c"
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    subprocess.run(["cc", "-shared", "-fPIC", "-Werror", "-I", headers, "-o", library, source], check=True)
    return ctypes.CDLL(library)


@pytest.fixture
def free_bytes(paper_library, monkeypatch):
    """The paper driver's free memory. The test must leave nothing mapped or reserved."""

    def as_tensor(memory):
        (size,), (address, _) = (memory.__cuda_array_interface__[each] for each in ("shape", "data"))
        array = (ctypes.c_ubyte * size).from_address(address)
        array.owner = memory
        return torch.frombuffer(array, dtype=torch.uint8)

    monkeypatch.setattr(cuda_driver, "_driver", lambda: paper_library)
    monkeypatch.setattr(GpuMemory, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    free = ctypes.c_size_t.in_dll(paper_library, "free_bytes")
    free.value = 1 << 40
    yield free
    assert ctypes.c_size_t.in_dll(paper_library, "reserved_ranges").value == 0


@pytest.fixture(params=["host", "paper", pytest.param("cuda", marks=pytest.mark.gpu)])
def pages(request):
    if request.param == "paper":
        request.getfixturevalue("free_bytes")
    pages = HostPages() if request.param == "host" else CudaPages()
    pages.device = "cuda" if request.param == "cuda" else "cpu"
    yield pages
    pages.release()


def is_readable(pages, address):
    if pages.device == "cuda":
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


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("alignment", [16, 512])
@pytest.mark.parametrize(("offset", "size"), [(0, 1), (0, 4400), (4, 4096), (12, 2 * MIB), (0, 2 * MIB), (3, 5 * MIB)])
def test_a_copy_keeps_its_alignment_and_is_within_it_of_a_guard_page(pages, at_end, alignment, offset, size):
    original = random_bytes(offset + size, pages.device)[offset:]
    copy = as_bytes(copy_to_edge(original, pages, at_end, GuardPages(alignment=alignment)))
    assert torch.equal(copy, original)
    assert copy.data_ptr() % alignment == original.data_ptr() % alignment
    edge, outwards = (copy.data_ptr() + size - 1, 1) if at_end else (copy.data_ptr(), -1)
    for distance in (alignment, MIB, UNMAPPED_BYTES):
        assert not is_readable(pages, edge + outwards * distance)


def test_a_control_launch_finds_the_guard_pages_mapped(pages):
    copy = copy_to_edge(random_bytes(4096, pages.device), pages, True, GuardPages(control="an edge"))
    for distance in (-UNMAPPED_BYTES, -1, 4096, UNMAPPED_BYTES):
        assert is_readable(pages, copy.data_ptr() + distance)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_large_storage_keeps_its_ends_and_has_zeros_between(pages, at_end):
    original = torch.ones(5 * UNMAPPED_BYTES + 12345, dtype=torch.uint8, device=pages.device)[8:]
    copy = as_bytes(copy_to_edge(original, pages, at_end, GuardPages(), ends_only=True))
    ends = torch.cat([copy[:UNMAPPED_BYTES], copy[-UNMAPPED_BYTES:]])
    assert (int(ends.min()), int(ends.max()), int(copy[UNMAPPED_BYTES:-UNMAPPED_BYTES].max())) == (1, 1, 0)


def test_a_large_storage_takes_little_memory(free_bytes):
    pages, before = CudaPages(), free_bytes.value
    room = pages.allocate(12 << 30, False, ends_only=True)
    assert len(room) == 12 << 30
    assert before - free_bytes.value < 5 * UNMAPPED_BYTES
    del room
    pages.release()
    assert free_bytes.value == before


def test_pages_last_as_long_as_any_view_and_are_freed_when_memory_runs_out(free_bytes):
    pages, free_bytes.value = CudaPages(), 6 * MIB
    kept = pages.allocate(1, False, False).untyped_storage()[8:16]
    for _ in range(5):
        pages.allocate(4 * MIB, False, False).fill_(1)
    with pytest.raises(cuda_driver.DriverError, match="out of memory"):
        pages.allocate(6 * MIB, False, False)
    pages.release()
    assert (as_bytes(kept).fill_(7).sum(), free_bytes.value) == (56, 4 * MIB)
    del kept
    pages.release()
    assert free_bytes.value == 6 * MIB
