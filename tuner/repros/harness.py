"""This file runs the checks of a reproducer that tunepool has written. It needs only torch and Triton.

It is the same for every kernel. The launches run in a child process, so that a fault or a hang ends in a message.
"""

import argparse
import ctypes
import faulthandler
import functools
import itertools
import math
import mmap
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

PASSES, FAILS, CANNOT_TELL = 0, 1, 2  # exit statuses
START, END = "before the start", "past the end"  # the sides of a storage

_BAND_BYTES = 64 << 10
_UNMAPPED_BYTES = 16 << 30  # as far as an index that overflows 32 bits can reach
_TRITONS_ALIGNMENT = 16
_LIBC = ctypes.CDLL(None, use_errno=True)


class Failure(Exception):
    """A check has seen the kernel fail. The message says how."""


# Inputs.


@dataclass(frozen=True)
class Storage:
    """A storage is the memory that one or more tensors view."""

    size: int  # in bytes
    device: str  # "cuda", "cpu" or "pinned"
    misalignment: int = 0  # how many bytes its address is past one that torch's allocator might give


class Inputs:
    """Inputs are fresh copies of the storages, for one launch."""

    def __init__(self, storages: Mapping[str, torch.Tensor]) -> None:
        self.storages = storages  # as bytes
        self.tensors: dict[str, torch.Tensor] = {}
        self.storage_of: dict[str, str] = {}

    def tensor(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], of: str = "", offset: int = 0
    ) -> torch.Tensor:
        """Return a view of the storage `of`, which by default has the tensor's own name. `offset` is in bytes."""
        self.storage_of[name] = of or name
        memory = self.storages[of or name]
        storage = memory.untyped_storage()
        start = int(memory.storage_offset())
        # A view that the user has made too large raises here, since a part of a storage cannot grow.
        part = storage[start + offset : start + len(memory)]
        self.tensors[name] = torch.empty(0, dtype=dtype, device=memory.device).set_(part, 0, shape, strides)
        return self.tensors[name]

    def empty(self, dtype: torch.dtype, shape: Sequence[int], device: str) -> torch.Tensor:
        """Return a tensor without elements. A compile needs no GPU for it."""
        return torch.empty(shape, dtype=dtype, device=device if torch.cuda.is_initialized() else "cpu")


@dataclass(frozen=True)
class Launch:
    """A launch is `kernel[grid](**arguments)`, between its hooks."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    reset_to_zero: Sequence[str] = ()
    pre_hooks: Sequence[Callable[..., object]] = ()
    post_hook: Callable[..., object] | None = None
    for_hooks: dict[str, Any] = field(default_factory=dict)  # the arguments that heuristics have replaced or removed

    def compile(self) -> Any:
        """Return Triton's compiled kernel, or None under its interpreter."""
        return self.kernel.run(grid=self.grid, warmup=True, **self.arguments)

    def run(self) -> None:
        for hook in self.pre_hooks:
            hook(self._hooks_arguments())
        for name in self.reset_to_zero:
            self._hooks_arguments()[name].zero_()
        self.kernel[self.grid](**self.arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def finish(self) -> None:
        if self.post_hook is not None:
            self.post_hook(self._hooks_arguments(), exception=None)

    def _hooks_arguments(self) -> dict[str, Any]:
        return self.arguments | {"grid": self.grid, "warmup": False} | self.for_hooks


Config = Callable[[Inputs], Launch]


# Memory.


def _allocate(size: int, device: str) -> torch.Tensor:
    if device == "pinned":
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return torch.empty(size, dtype=torch.uint8, device=device)


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _host_pages(size: int, undo: ExitStack) -> torch.Tensor:
    """Return at least `size` bytes of host memory, between addresses at which any access faults."""
    size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = c_size_t(size + 2 * _UNMAPPED_BYTES)
    _LIBC.mmap.restype = ctypes.c_ssize_t
    no_access = 0
    address = _LIBC.mmap(None, whole, no_access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, c_size_t(0))
    start = address + _UNMAPPED_BYTES
    if address == -1 or _LIBC.mprotect(c_void_p(start), c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), f"cannot make guard pages: {os.strerror(ctypes.get_errno())}")
    undo.callback(_LIBC.munmap, c_void_p(address), whole)
    return torch.frombuffer((ctypes.c_ubyte * size).from_address(start), dtype=torch.uint8)


class _Location(ctypes.Structure):
    """This is the driver's `CUmemLocation`."""

    _fields_ = (("type", ctypes.c_int), ("id", ctypes.c_int))


class _AllocationProperties(ctypes.Structure):
    """This is the driver's `CUmemAllocationProp`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location", _Location),
        ("windows_metadata", c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _Access(ctypes.Structure):
    """This is the driver's `CUmemAccessDesc`."""

    _fields_ = (("location", _Location), ("flags", ctypes.c_int))


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    code = getattr(_driver(), function)(*arguments)
    if code:
        raise OSError(f"cannot make guard pages: {function} has failed with CUDA error {code}")


def _gpu_pages(size: int, undo: ExitStack) -> torch.Tensor:
    """Return at least `size` bytes of the first GPU's memory, between addresses at which any access faults."""
    # These values are from cuda.h.
    device_location, pinned_allocation, minimum_granularity, read_and_write = 1, 1, 0, 3
    no_flags = c_uint64(0)
    gpu = _Location(device_location, 0)
    properties = _AllocationProperties(type=pinned_allocation, location=gpu)
    page = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(page), byref(properties), minimum_granularity)
    length = c_size_t(-(-size // page.value) * page.value)
    whole = c_size_t(length.value + 2 * _UNMAPPED_BYTES)

    # The calls that undo these are not checked, since every call fails after a fault.
    address = c_uint64()
    _call("cuMemAddressReserve", byref(address), whole, c_size_t(0), c_uint64(0), no_flags)
    undo.callback(_driver().cuMemAddressFree, address, whole)
    handle = c_uint64()
    _call("cuMemCreate", byref(handle), length, byref(properties), no_flags)
    undo.callback(_driver().cuMemRelease, handle)
    start = c_uint64(address.value + _UNMAPPED_BYTES)
    _call("cuMemMap", start, length, c_size_t(0), handle, no_flags)
    undo.callback(_driver().cuMemUnmap, start, length)
    undo.callback(_driver().cuCtxSynchronize)
    _call("cuMemSetAccess", start, length, byref(_Access(gpu, read_and_write)), c_size_t(1))
    return _gpu_tensor(start.value, length.value)


def _gpu_tensor(address: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "version": 2, "data": (address, False)}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


@functools.cache
def _band(size: int, seed: int, device: torch.device) -> torch.Tensor:
    """Return bytes that are small floats of either sign in any width, so that a stray read or write has an effect."""
    generator = torch.Generator().manual_seed(seed)
    magnitudes = torch.randint(0x21, 0x3C, (size,), dtype=torch.uint8, generator=generator)
    signs = torch.randint(2, (size,), dtype=torch.uint8, generator=generator)
    return (magnitudes | signs << 7).to(device)


def _surrounded(storage: Storage, guarded_side: str, undo: ExitStack) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Return memory for a storage, and the bytes on each side of it. A guarded side has fewer than 16 of those."""
    if guarded_side:
        start = storage.misalignment % _TRITONS_ALIGNMENT
        pages = _gpu_pages if storage.device == "cuda" else _host_pages
        room = pages(start + storage.size, undo)
        if guarded_side == END:
            start += (len(room) - start - storage.size) // _TRITONS_ALIGNMENT * _TRITONS_ALIGNMENT
    else:
        start = _BAND_BYTES + storage.misalignment
        room = _allocate(start + storage.size + _BAND_BYTES, storage.device)
    end = start + storage.size
    return room[start:end], {START: room[:start][-_BAND_BYTES:], END: room[end:][:_BAND_BYTES]}


# Outputs.


@dataclass(frozen=True)
class Check:
    """A check says how outputs are compared. Each dict is by the name of a tensor."""

    ignore: Sequence[str] = ()
    rtol: Mapping[str, float] = field(default_factory=dict)
    atol: Mapping[str, float] = field(default_factory=dict)
    compare: Callable[[torch.Tensor, torch.Tensor], object] | None = None  # it takes the place of the tolerances


@dataclass(frozen=True)
class _Outputs:
    """These are the tensors after a launch, with what is needed to compare them."""

    inputs: Inputs
    sizes: dict[str, int]  # the launch's whole numbers, which may be a tile's size or a count of programs
    epsilon: float  # the relative step of the coarsest float that it computes in


_FORMATS = {"f16": torch.float16, "tf32": torch.float16}  # any other short format counts as bf16
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_SHORTEST_ROW = 16
_MASK_VALUE = -1e4  # an output's least value, if it is as low as this, stands for minus infinity


def _epsilon_of(compiled: Any, inputs: Inputs) -> float:
    if compiled is None:
        dtypes = [tensor.dtype for tensor in inputs.tensors.values() if tensor.dtype in _FLOATS]
    else:
        ptx = re.sub(r"cvt\.f(32|64)\.\S+", "", compiled.asm["ptx"])  # widening is exact
        dtypes = [_FORMATS.get(name, torch.bfloat16) for name in set(re.findall(r"[.:](b?f16|tf32|e4m3|e5m2)", ptx))]
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with one more dimension, which has the bytes of each cell."""
    return tensor.unsqueeze(-1).view(torch.uint8)


def _differs(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (_bytes_of(first) != _bytes_of(second)).any(-1)


def _scales_of(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return how large each cell usually is, by its row, its column or all cells, and how large it might have been."""
    is_masked = (values == values.nan_to_num(0, neginf=0).min()) & (values <= _MASK_VALUE)
    sizes = values.abs().where(values.isfinite() & (values != 0) & ~is_masked, math.nan).reshape(-1, values.shape[-1])
    usual = sizes.nanmedian().nan_to_num(0)
    largest = sizes.nan_to_num(0).max()
    for dimension in (0, 1) if min(sizes.shape) >= _SHORTEST_ROW else ():
        usual = torch.maximum(usual, sizes.nanmedian(dimension, keepdim=True).values.nan_to_num(0))
        largest = torch.minimum(largest, sizes.nan_to_num(0).amax(dimension, keepdim=True))
    usual = 1.48 * usual  # for normally distributed values, this is their root mean square
    return usual.expand_as(sizes).reshape(values.shape), largest.expand_as(sizes).reshape(values.shape)


def _beyond_rounding(
    found: torch.Tensor, expected: torch.Tensor, is_unwritten: torch.Tensor, epsilon: float, rtol: float | None
) -> torch.Tensor:
    """Return the mask of the floats that are wrong. It is empty if rounding can explain all the errors."""
    arithmetic = min(epsilon, torch.finfo(torch.bfloat16).eps)  # nothing sums in a shorter float
    share = min(math.sqrt(arithmetic) / 2, 1 / 64) if rtol is None else rtol  # half the digits
    excess = _excess(found, expected, max(share, epsilon) if rtol is None else rtol)
    scale, largest = _scales_of(expected)
    off = excess > share * scale
    # A sound config is off in a few cells, where large terms cancel.
    cancelling = max(2 * share, 32 * arithmetic) * scale + arithmetic * largest
    is_far = (off & (is_unwritten | (excess > cancelling))).any()
    has_a_wrong_row = (2 * off.sum(-1) > max(off.shape[-1], _SHORTEST_ROW)).any()
    are_many = off.sum() > max(off.numel() / 64, _SHORTEST_ROW)
    return off & (is_far | has_a_wrong_row | are_many)


def _excess(found: torch.Tensor, expected: torch.Tensor, rtol: float) -> torch.Tensor:
    """Return each cell's error beyond `rtol`. NaNs equal each other."""
    are_same = (found == expected) | (found.isnan() & expected.isnan())
    return ((found - expected).abs() - rtol * expected.abs()).nan_to_num(math.inf, math.inf).where(~are_same, 0)


def _extents(is_filled: torch.Tensor) -> list[int]:
    """Return how far a buffer is filled along each dimension."""
    along = [is_filled.movedim(d, 0).reshape(length, -1).any(1) for d, length in enumerate(is_filled.shape)]
    return [int(used.nonzero().max()) + 1 if used.any() else 0 for used in along]


def _are_partial_sums(
    terms: Sequence[torch.Tensor], filled: Sequence[torch.Tensor], sizes: Sequence[Mapping[str, int]], share: float
) -> bool:
    """Return whether two buffers have the same totals, in one cell for each tile or for each program."""

    def follows_a_size(ours: int, theirs: int) -> bool:
        if not sizes[1]:
            return theirs == 1  # a reference may put the totals in the first cells
        for name in sizes[0].keys() & sizes[1].keys():
            our_size, their_size = sizes[0][name], sizes[1][name]
            longest = min(ours * our_size, theirs * their_size)
            one_length_fits = max((ours - 1) * our_size, (theirs - 1) * their_size) < longest
            if one_length_fits or (name.startswith("grid") and ours * their_size == theirs * our_size):
                return True
        return False

    for shape in (terms[0].shape, (-1,)):  # a buffer's rows may be packed as tightly as the tile allows
        first, second = (each.reshape(shape) for each in terms)
        extents = list(zip(*(_extents(each.reshape(shape)) for each in filled), strict=True))
        dimensions = [d for d, (ours, theirs) in enumerate(extents) if ours != theirs]
        if dimensions and all(follows_a_size(*extents[d]) for d in dimensions):
            totals = second.sum(dimensions)
            allowed = share * (totals.abs() + second.square().sum(dimensions).sqrt())
            if ((first.sum(dimensions) - totals).abs() <= allowed).all():
                return True
    return False


class _Comparison:
    """A comparison finds the tensors in which one launch's outputs differ from another's."""

    def __init__(self, check: Check, before: Inputs) -> None:
        self._check = check
        self._before = before
        self._skipped: dict[str, torch.Tensor] = {}

    def skip_what_varies(self, first: _Outputs, second: _Outputs) -> None:
        """Leave out the cells in which two launches of a sound config differ, such as a padding slot."""
        for name in first.inputs.tensors:
            self._skipped[name] = self._wrong_cells(name, second, first) | self._skipped.get(name, False)

    def differences(self, found: _Outputs, expected: _Outputs) -> Iterator[str]:
        for name, tensor in found.inputs.tensors.items():
            if name in self._check.ignore or name not in expected.inputs.tensors:
                continue
            wrong = self._wrong_cells(name, found, expected)
            if name in self._skipped:
                wrong &= ~self._skipped[name]
            if wrong.any():
                cell = tuple(wrong.nonzero()[0].tolist())
                values = (_shown(torch.atleast_1d(each)[cell]) for each in (tensor, expected.inputs.tensors[name]))
                yield (
                    f"{name}: {int(wrong.sum())} of {wrong.numel()} cells are wrong. "
                    f"{name}{list(cell)} is {' and should be '.join(values)}"
                )
        ignored = {found.inputs.storage_of.get(name) for name in self._check.ignore}
        for name, storage in found.inputs.storages.items():
            if name in ignored or torch.equal(storage, expected.inputs.storages[name]):
                continue
            if not torch.equal(*_gaps(name, found.inputs, expected.inputs)):
                yield f"the storage of {name} differs outside the tensors that view it"

    def _wrong_cells(self, name: str, found: _Outputs, expected: _Outputs) -> torch.Tensor:
        ours, theirs, before = (
            torch.atleast_1d(each.tensors[name]) for each in (found.inputs, expected.inputs, self._before)
        )
        differs = _differs(ours, theirs)
        if not differs.any():
            return differs
        if self._check.compare is not None:
            return differs & _rejects(self._check.compare, found.inputs.tensors[name], expected.inputs.tensors[name])
        dtype = ours.dtype
        if dtype not in (*_FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64):
            return differs
        is_ours, is_theirs = _differs(ours, before), _differs(theirs, before)
        ours, theirs = ours.double(), theirs.double()
        rtol, atol = self._check.rtol.get(name), self._check.atol.get(name)
        epsilon = max(torch.finfo(dtype).eps, found.epsilon, expected.epsilon) if dtype in _FLOATS else 0
        share = min(math.sqrt(epsilon) / 2, 1 / 64) if rtol is None else rtol
        if atol is not None:
            wrong = _excess(ours, theirs, share) > atol
        elif dtype in _FLOATS:
            # Cells that neither has written may hold anything, and must not set the scale.
            ours, theirs = (each.where(is_ours | is_theirs, 0) for each in (ours, theirs))
            wrong = _beyond_rounding(ours, theirs, ~is_ours & is_theirs, epsilon, rtol)
        else:
            wrong = differs
        terms = ours.where(is_ours, 0), theirs.where(is_theirs, 0)
        # A config may clear the cells that it does not use, or write sums that happen to be zero.
        for filled in ([each != 0 for each in terms], [is_ours, is_theirs]) if wrong.any() else ():
            if _are_partial_sums(terms, filled, (found.sizes, expected.sizes), share):
                return torch.zeros_like(wrong)
        return wrong


def _rejects(compare: Callable[..., object], found: torch.Tensor, expected: torch.Tensor) -> bool:
    try:
        verdict = compare(found, expected)
    except AssertionError:
        return True
    return verdict is not None and not torch.as_tensor(verdict).all()


def _shown(cell: torch.Tensor) -> str:
    try:
        return str(cell.item())
    except RuntimeError:  # torch cannot read a packed dtype
        return f"the bytes {_bytes_of(cell).tolist()}"


def _gaps(name: str, *launches: Inputs) -> Iterator[torch.Tensor]:
    """Yield the storage after each of the launches, with zeros in the bytes that any of their tensors views."""
    for launch in launches:
        gaps = launch.storages[name].clone()
        for each in launches:
            for tensor in (_bytes_of(each.tensors[view]) for view in each.tensors if each.storage_of[view] == name):
                offset = tensor.data_ptr() - each.storages[name].data_ptr()
                gaps.as_strided(tensor.shape, tensor.stride(), offset).zero_()
        yield gaps


# Checks.


@dataclass(frozen=True)
class _Step:
    """A step is what the child process is about to do."""

    doing: str
    seconds: float | None = None  # its deadline
    is_tested: bool = False  # if it fails, that is the failure to be shown, and not an obstacle


class _NamedGpu:
    """This stands in for Triton's driver, so that a kernel can be compiled for a GPU that is not at hand."""

    def __init__(self, arch: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


@dataclass
class Reproducer:
    """A reproducer has a config that has failed, and its inputs. Each `check_` method ends the process."""

    failing: Config
    storages: Mapping[str, Storage]
    inputs_file: Path | None = None  # a compile needs no values
    timeout: float = 30  # the seconds for one launch
    compile_timeout: float = 300

    def __post_init__(self) -> None:
        self._begin: Callable[[_Step], None] = lambda step: None
        self._values: dict[str, torch.Tensor] = {}

    def check_compile(self, arch: int | None = None, shared_memory: int | None = None) -> NoReturn:
        """Compile the config and load it on this host's GPU. With `arch`, compile it for that GPU, and need none."""

        def check() -> str:
            if arch is None:
                _require_a_gpu()
            else:
                triton.runtime.driver.set_active(_NamedGpu(arch))
            triton.knobs.compilation.always_compile = True
            launch = self.failing(self._exact_inputs(device="cpu"))
            self._begin(_Step("the compile", self.compile_timeout, is_tested=True))
            compiled = launch.compile()
            if arch is None:
                compiled._init_handles()  # only this compares its needs with the GPU
            elif shared_memory is not None and compiled.metadata.shared > shared_memory:
                raise OutOfResources(compiled.metadata.shared, shared_memory, "shared memory")
            return f"it compiles, and needs {compiled.metadata.shared} bytes of shared memory"

        self._main(check, once=lambda: print(check()))

    def check_launch(self, guard_pages: bool = False) -> NoReturn:
        """Launch the config. With `guard_pages`, launch it again with unmapped memory at each side of each storage."""

        def check() -> str:
            self._load()
            with self._launched(self.failing, "the launch"):
                pass
            movable = sorted(name for name, storage in self.storages.items() if storage.device != "pinned")
            for side, name in itertools.product((START, END), movable if guard_pages else ()):
                doing = f"the launch with unmapped memory {side} of the storage of {name}"
                with self._launched(self.failing, doing, guarded={name: side}):
                    pass
            return "it runs, and stays within its storages" if guard_pages else "it runs"

        self._main(check, self._launch_once)

    def check_outputs(
        self,
        other: Config | None = None,
        reference: Callable[[Inputs], object] | None = None,
        check: Check | None = None,
        launches: int = 100,
        seconds: float = 5,
    ) -> NoReturn:
        """Compare the config's outputs with a reference's or another config's, and with those of its own first launch.

        It is launched so many times, or as often as `seconds` allow, but at least twice.
        """

        def run() -> str:
            self._load()
            before = self._exact_inputs()
            for config in filter(None, (self.failing, other)):
                config(before)
            comparison = _Comparison(check or Check(), before)
            standards = {}
            if other is not None:
                standards["the other config"] = expected = self._outputs(other, "the other config's launch")
                comparison.skip_what_varies(expected, self._outputs(other, "the other config's launch"))
            if reference is not None:
                standards = {"the reference": self._outputs_of_reference(reference)}
            deadline = math.inf
            for count in range(1, launches + 1):
                found = self._outputs(self.failing, f"launch {count}")
                for name, standard in standards.items():
                    differences = list(comparison.differences(found, standard))
                    if differences:
                        raise Failure("\n".join([f"launch {count} disagrees with {name}", *differences]))
                if time.monotonic() > deadline:
                    break
                deadline = min(deadline, time.monotonic() + seconds)
                standards.setdefault("its own first launch, so its outputs vary", found)
            return f"its outputs agree in {count} launches"

        self._main(run, self._launch_once)

    def _load(self) -> None:
        if any(storage.device != "cpu" for storage in self.storages.values()):
            _require_a_gpu()
        if self.inputs_file is not None:
            self._values = torch.load(self.inputs_file, weights_only=True, mmap=True)
        triton.set_allocator(_allocate_scratch)

    def _exact_inputs(self, device: str = "") -> Inputs:
        """Return inputs that each end with their allocation, so that compute-sanitizer sees an access beyond."""
        storages = {}
        for name, storage in self.storages.items():
            room = _allocate(storage.misalignment + storage.size, device or storage.device)
            storages[name] = room[storage.misalignment :]
            if self._values:
                storages[name].copy_(self._values[name])
        return Inputs(storages)

    def _launch_once(self) -> None:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        self._load()
        self.failing(self._exact_inputs()).run()
        print("The config was launched once. Its outputs were not checked.")

    @contextmanager
    def _launched(
        self, config: Config, doing: str, guarded: Mapping[str, str] | None = None
    ) -> Iterator[tuple[Launch, Inputs, Any]]:
        """Launch a config on fresh inputs between known bytes, and check those. Give it with its inputs and binary."""
        is_tested = config is self.failing
        with ExitStack() as undo:
            self._begin(_Step("making the inputs"))
            storages = {}
            bands: list[tuple[str, torch.Tensor, torch.Tensor]] = []
            for name, storage in self.storages.items():
                memory, sides = _surrounded(storage, (guarded or {}).get(name, ""), undo)
                storages[name] = memory.copy_(self._values[name])
                for side, band in sides.items():
                    known = _band(len(band), seed=len(bands), device=band.device)
                    bands.append((f"{side} of the storage of {name}", band.copy_(known), known))
            inputs = Inputs(storages)
            launch = config(inputs)
            self._begin(_Step(f"the compile for {doing}", self.compile_timeout))
            compiled = launch.compile()
            if compiled is not None:
                compiled._init_handles()  # this may build a launcher, which is no part of the launch's time
            self._begin(_Step(doing, self.timeout, is_tested))
            launch.run()
            self._begin(_Step("checking the outputs"))
            for where, band, known in bands:
                if not torch.equal(band, known):
                    raise Failure(f"{doing} wrote out of bounds, {where}")
            yield launch, inputs, compiled

    def _outputs(self, config: Config, doing: str) -> _Outputs:
        with self._launched(config, doing) as (launch, inputs, compiled):
            if launch.post_hook is not None:
                _finish_without_clearing(launch, inputs)
            sizes = {f"grid {axis}": length for axis, length in enumerate(launch.grid)}
            sizes["grid"] = math.prod(launch.grid)
            sizes |= {name: value for name, value in launch.arguments.items() if type(value) is int and value > 0}
            for option in ("num_warps", "num_stages", "num_ctas", "maxnreg"):
                sizes.pop(option, None)
            return _Outputs(inputs, sizes, _epsilon_of(compiled, inputs))

    def _outputs_of_reference(self, reference: Callable[[Inputs], object]) -> _Outputs:
        self._begin(_Step("the reference"))
        inputs = self._exact_inputs()
        reference(inputs)
        return _Outputs(inputs, {}, _epsilon_of(None, inputs))

    def _main(self, check: Callable[[], str], once: Callable[[], None]) -> NoReturn:
        parser = argparse.ArgumentParser(
            epilog="It exits with 1 if the failure shows, 0 if not, and 2 if it cannot run."
        )
        parser.add_argument("--once", action="store_true", help="run once in this process, for a sanitizer or debugger")
        if parser.parse_args().once:
            once()
            sys.exit(PASSES)
        status, message = self._watch(check)
        verdicts = {
            PASSES: "The failure does not show",
            FAILS: "The failure shows",
            CANNOT_TELL: "The check cannot run",
        }
        print(f"{verdicts[status]}: {message}")
        sys.exit(status)

    def _watch(self, check: Callable[[], str]) -> tuple[int, str]:
        """Run a check in a child process, and hold each of its steps to its deadline."""
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=self._in_child, args=(check, sender))
        child.start()
        assert child.pid is not None
        sender.close()
        step = _Step("the setup")
        try:
            while receiver.poll(step.seconds):
                message = receiver.recv()
                if not isinstance(message, _Step):
                    status, text = message
                    if status is not None:
                        return status, text
                    how = f"raised {text}"
                    break
                step = message
            else:
                how = f"has not ended after {step.seconds:g} s"
        except EOFError:
            child.join()
            code = child.exitcode or 0
            how = f"crashed: {signal.strsignal(-code)}" if code < 0 else f"ended the process with status {code}"
        finally:
            child.kill()
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # a compiler that it has started
            child.join()
        return FAILS if step.is_tested else CANNOT_TELL, f"{step.doing} {how}"

    def _in_child(self, check: Callable[[], str], parent: Connection) -> None:
        os.setsid()
        set_parent_death_signal = 1
        _LIBC.prctl(set_parent_death_signal, signal.SIGKILL)
        faulthandler.enable()  # under the interpreter, this names the kernel's line that has faulted
        self._begin = parent.send
        verdict: tuple[int | None, str]
        try:
            verdict = PASSES, check()
        except Failure as failure:
            verdict = FAILS, str(failure)
        except Exception as error:
            traceback.print_exc()
            verdict = None, f"{type(error).__name__}: {error}"
        sys.stdout.flush()
        parent.send(verdict)


def _finish_without_clearing(launch: Launch, inputs: Inputs) -> None:
    """Run the post hook, which may finish an output. One that it clears keeps what the kernel has written."""
    written = {name: tensor.clone() for name, tensor in inputs.tensors.items()}
    launch.finish()
    for name, tensor in inputs.tensors.items():
        if _bytes_of(written[name]).any() and not _bytes_of(tensor).any():
            tensor.copy_(written[name])


def _require_a_gpu() -> None:
    if not torch.cuda.is_available():
        raise RuntimeError("this reproducer needs an NVIDIA GPU, and torch finds none")
    torch.zeros(1, device="cuda")  # this makes the context, which the driver's calls need
