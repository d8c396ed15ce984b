"""This module holds the few calls that tunepool makes straight to the CUDA driver.

The driver itself resolves CUDA_VISIBLE_DEVICES, so its numbering is the caller's. Its IPC handles carry no reference
counts, unlike torch's, so a killed importer leaks nothing in the exporter.
"""

import ctypes
import functools
import logging
import os
import uuid
from collections.abc import Iterable
from typing import Any

from tunepool.protocol.types import Device, IpcHandle, Status, Target
from tunepool.runtime.host import env
from tunepool.runtime.host.env import triton_source

GRID_LIMITS = (2**31 - 1, 65535, 65535)

# These are error codes from cuda.h.
NO_GPU = (None, 34, 100)  # no driver, a stub of one, no device
_INVALID_VALUE = 1
_WATCHDOG_TIMEOUT = 702  # the driver ends long kernels on a GPU that has a display
# A kernel's faults are: illegal address, assertion, stack error, illegal instruction, misaligned address, wrong address
# space, wrong program counter, other exception in a kernel, leaked tensor memory.
_KERNEL_FAULTS = frozenset({700, 710, 714, 715, 716, 717, 718, 719, 721})

# These are attributes of a device.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_SHARED_MEMORY_OPT_IN = 97
_MPS_ENABLED = 133
_SHARED_MEMORY_OVERSIZED = 150

_POINTER_MEMORY_TYPE = 2  # an attribute of a pointer
_HOST_MEMORY = 1  # a value of that attribute
_IPC_LAZY_PEER_ACCESS = 1

_Pointer = ctypes.c_uint64
# A Piece is one part of a copy: its offset in the source, its offset in the destination, and its size.
Piece = tuple[int, int, int]


class DriverError(RuntimeError):
    """A call to the CUDA driver has failed with the error `code`, or there is no driver."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code

    @property
    def status(self) -> Status:
        """Return the status that this error gives the config whose kernel was running."""
        if self.code == _WATCHDOG_TIMEOUT:
            return Status.TIMEOUT
        return Status.CRASHED if self.code in _KERNEL_FAULTS else Status.ERROR


class _IpcHandle(ctypes.Structure):
    """This is the driver's `CUipcMemHandle`."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError(f"no NVIDIA driver is installed ({error})") from None


def has(function: str) -> bool:
    """Return whether the driver is new enough to have that function."""
    return hasattr(_driver(), function)


def call(function: str, *arguments: Any) -> None:
    """Call one of the driver's functions, and raise `DriverError` if it fails."""
    code = getattr(_driver(), function)(*arguments)
    if code:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, ctypes.byref(text))
        raise DriverError(f"CUDA error {code}: {(text.value or b'unknown').decode()}", code)


def _integer(function: str, *arguments: Any) -> int:
    """Call a function of the driver that writes an int through its first argument, and return that int."""
    result = ctypes.c_int()
    call(function, ctypes.byref(result), *arguments)
    return result.value


@functools.cache
def visible_gpus() -> tuple[Device, ...]:
    """Return this process's GPUs, in the order of torch's `cuda:<n>`, without creating a context."""
    call("cuInit", 0)
    return tuple(_describe(_integer("cuDeviceGet", n)) for n in range(_integer("cuDeviceGetCount")))


def _describe(handle: int) -> Device:
    name = ctypes.create_string_buffer(256)
    identifier = ctypes.create_string_buffer(16)
    call("cuDeviceGetName", name, len(name), handle)
    call("cuDeviceGetUuid_v2", identifier, handle)  # a MIG instance's own UUID, not its parent's
    major = _integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
    minor = _integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, handle)
    shared_memory = _integer("cuDeviceGetAttribute", _shared_memory_attribute(major, minor), handle)
    model = name.value.decode()
    kind = "MIG" if "MIG" in model.split() else "GPU"
    return Device(f"{kind}-{uuid.UUID(bytes=identifier.raw)}", model, Target(major * 10 + minor, shared_memory))


def _shared_memory_attribute(major: int, minor: int) -> int:
    """Return the attribute from which the installed Triton takes its limit. From 3.8 on, sm_107 has its own."""
    if (major, minor) == (10, 7) and "OVERSIZED_SHARED_MEMORY_PER_BLOCK" in triton_source("backends/nvidia/driver.c"):
        return _SHARED_MEMORY_OVERSIZED
    return _SHARED_MEMORY_OPT_IN


@functools.cache
def warn_if_under_mps() -> None:
    """Say once that a config's fault would not stay in its worker."""
    if is_under_mps():
        logging.getLogger("tunepool").warning(
            "NVIDIA MPS appears to be running. Under MPS a config that faults in a worker ends every client of that "
            "GPU, your program included, so guard pages are not used to find reads out of bounds. Tune once without "
            "MPS: later runs read the results from the store"
        )


def is_under_mps() -> bool:
    """Return whether NVIDIA's Multi-Process Service appears to be running."""
    return os.path.exists(env.mps_pipe_folder() / "control") or _driver_reports_mps()


def _driver_reports_mps() -> bool:
    try:
        handles = [_integer("cuDeviceGet", index) for index in range(len(visible_gpus()))]
        return any(_integer("cuDeviceGetAttribute", _MPS_ENABLED, handle) for handle in handles)
    except DriverError as error:
        if error.code not in (_INVALID_VALUE, *NO_GPU):  # a driver from before CUDA 12.3 lacks the attribute
            raise
        return False


def synchronize() -> None:
    """Wait for every stream of the current context."""
    call("cuCtxSynchronize")


def is_allocated(address: int) -> bool:
    """Return whether a kernel of this process can reach memory at that address."""
    return _memory_type(address) is not None


def is_pinned(address: int) -> bool:
    """Return whether that is host memory which a kernel can reach, whichever device torch says it is on."""
    return _memory_type(address) == _HOST_MEMORY


def _memory_type(address: int) -> int | None:
    try:
        return _integer("cuPointerGetAttribute", _POINTER_MEMORY_TYPE, _Pointer(address))
    except DriverError as error:
        if error.code != _INVALID_VALUE:
            raise
        return None


def ipc_handle(device: Device, address: int) -> IpcHandle:
    """Return the handle by which another process can map the allocation that holds the address."""
    base = _Pointer()
    size = ctypes.c_size_t()
    handle = _IpcHandle()
    call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), _Pointer(address))
    call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return IpcHandle(device.id, bytes(handle), address - base.value)


def copy_shared(source: IpcHandle, destination: int, pieces: Iterable[Piece]) -> None:
    """Copy from another process's memory, which is unmapped again before any config can reach it."""
    base = _Pointer()
    handle = _IpcHandle.from_buffer_copy(source.handle)
    call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _IPC_LAZY_PEER_ACCESS)
    try:
        for source_offset, offset, size in pieces:
            copy(destination + offset, base.value + source.offset + source_offset, size)
        synchronize()
    finally:
        call("cuIpcCloseMemHandle", base)


def copy(destination: int, source: int, size: int) -> None:
    """Copy bytes from one address on the GPU to another."""
    call("cuMemcpyDtoD_v2", _Pointer(destination), _Pointer(source), ctypes.c_size_t(size))


def read(address: int, size: int) -> bytes:
    """Copy bytes from the GPU to the host."""
    buffer = ctypes.create_string_buffer(size)
    read_into(ctypes.addressof(buffer), address, size)
    return buffer.raw


def read_into(destination: int, address: int, size: int) -> None:
    """Copy bytes from the GPU to an address on the host."""
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(destination), _Pointer(address), ctypes.c_size_t(size))


def write(address: int, data: bytes) -> None:
    """Copy bytes from the host to the GPU. The copy may still be under way when this returns."""
    call("cuMemcpyHtoD_v2", _Pointer(address), data, ctypes.c_size_t(len(data)))
