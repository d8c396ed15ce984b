"""A simulated CUDA driver under the real cuTile. It treats host memory as the GPU's, and emulates one kernel.

That kernel is `add_one(x, TILE, FLAW)`, whose constants are read from its symbol. Any other kernel does nothing.
"""

import contextlib
import ctypes
import re
import sys
import types
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p

import numpy
import torch

import support

# These are the values of FLAW.
NO_FLAW = 0
OUT_OF_BOUNDS = 1
ADDS_TWO = 2
HANGS = 3

_DEVICE_ATTRIBUTES = {
    75: 9,  # the compute capability's major version
    76: 0,  # its minor version
    97: 232_448,  # the most shared memory of a block
}
_NO_LIMIT = 2**31 - 1  # the value of any other attribute
_DLPACK_CUDA = 2
_DLPACK_DEVICE_OFFSET = 8
_symbols = []  # a kernel's handle is its position here, counted from 1
_kept_alive = []  # the buffers and callbacks whose addresses cuTile has


def _write(address, value, ctype=c_int):
    ctype.from_address(address).value = value


def _new_buffer(size_or_data):
    """Return the address of a buffer that is never freed."""
    buffer = ctypes.create_string_buffer(size_or_data)
    _kept_alive.append(buffer)
    return ctypes.addressof(buffer)


def _get_attribute(value, attribute, *_):
    _write(value, _DEVICE_ATTRIBUTES.get(attribute & 0xFFFF, _NO_LIMIT))


def _load_library(library, cubin, *_):
    magic_number = ctypes.string_at(cubin, 4)
    _write(library, _new_buffer(magic_number), c_void_p)


def _get_kernel(handle, library, name, _):
    assert ctypes.string_at(library, 4) == b"\x7fELF"
    _symbols.append(ctypes.string_at(name).decode())
    _write(handle, len(_symbols), c_void_p)


def _allocate(pointer, size, *_):
    _write(pointer, _new_buffer(size), c_void_p)


def _launch(launch_config, handle, parameters, _):
    symbol = _symbols[handle - 1]
    if not symbol.startswith("add_one"):
        return
    tile, flaw = map(int, re.findall(r"_I(\d+)", symbol))
    blocks = c_int.from_address(launch_config).value
    data_parameter, size_parameter = ctypes.cast(parameters, POINTER(c_void_p))[:2]
    address = c_void_p.from_address(data_parameter).value
    size = c_int.from_address(size_parameter).value
    x = numpy.ctypeslib.as_array((ctypes.c_float * size).from_address(address))
    x[: tile * blocks] += 2 if flaw == ADDS_TWO else 1
    if flaw == OUT_OF_BOUNDS:
        support.segfault()
    elif flaw == HANGS:
        support.spin()
    else:
        support.act(160 / tile)  # larger tiles take fewer milliseconds


# Any other function of the driver succeeds without doing anything.
_FUNCTIONS = {
    "cuDriverGetVersion": lambda version, *_: _write(version, 13000),
    "cuDeviceGetCount": lambda count, *_: _write(count, 1),
    "cuDeviceGet": lambda device, *_: _write(device, 0),
    "cuCtxGetDevice": lambda device, *_: _write(device, 0),
    "cuCtxGetCurrent": lambda context, *_: _write(context, 1, c_void_p),
    "cuStreamGetCtx": lambda stream, context, *_: _write(context, 1, c_void_p),
    "cuStreamIsCapturing": lambda stream, status, *_: _write(status, 0),
    "cuDeviceGetAttribute": _get_attribute,
    "cuLibraryLoadData": _load_library,
    "cuLibraryGetKernel": _get_kernel,
    "cuMemAlloc": _allocate,
    "cuMemAllocHost": _allocate,
    "cuLaunchKernelEx": _launch,
}
_DriverFunction = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)


@CFUNCTYPE(c_int, c_char_p, c_void_p, c_int, ctypes.c_uint64, c_void_p)
def _get_proc_address(name, address, version, flags, status):
    function = _FUNCTIONS.get(name.decode(), lambda *_: None)
    callback = _DriverFunction(lambda *arguments: function(*arguments) or 0)
    _kept_alive.append(callback)
    _write(address, ctypes.cast(callback, c_void_p).value, c_void_p)
    if status:
        _write(status, 0)
    return 0


def _to_dlpack_on_the_gpu(tensor):
    """Return a cpu tensor's DLPack capsule, which claims that it is on the GPU."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    _write(get_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET, _DLPACK_CUDA)
    return capsule


def install_driver(patch=setattr):
    """Make cuTile use this driver in this process. `patch` is like `setattr`."""
    loader = types.SimpleNamespace(cuGetProcAddress_v2_ptrptr=ctypes.addressof(_get_proc_address))
    sys.modules["cuda.tile._load_libcuda"] = loader
    patch(torch._C, "_to_dlpack", _to_dlpack_on_the_gpu)
    event = types.SimpleNamespace(synchronize=lambda: None)
    stream = types.SimpleNamespace(cuda_stream=0, synchronize=event.synchronize, record_event=lambda: event)
    patch(torch.cuda, "current_stream", lambda: stream)


def install_in_caller(patch=setattr):
    """Install the driver, and make this process tune its kernels for an H100 in the default pool."""
    import simulated_gpu

    install_driver(patch)
    simulated_gpu.be_the_caller(patch)
    patch(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    patch(torch.cuda, "mem_get_info", lambda: (0, 0))


class DriverInstaller:
    """Unpickling this installs the driver in a device worker. Make it an attribute of a kernel's function."""

    def __reduce__(self):
        # A compile worker has no torch, and needs no driver.
        return exec, (
            "import sys\nif 'torch' in sys.modules: import simulated_cutile; simulated_cutile.install_driver()",
        )
