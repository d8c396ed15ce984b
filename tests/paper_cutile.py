"""A CUDA driver on paper, under the real cuTile: it takes host memory for the GPU's, and acts out one kernel.

That kernel is `add_one(x, TILE, FLAW)`. Its symbol tells the constants.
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

SOUND, STRAYS, ADDS_TWO, SPINS = range(4)
launches = []  # this process's symbols
_symbols, _callbacks = [], []
_ATTRIBUTES = {75: 9, 76: 0, 97: 232_448}  # the compute capability and shared memory
_DLPACK_CUDA = 2


def _put(address, value, kind=c_int):
    kind.from_address(address).value = value


def _get_kernel(handle, library, name, _):
    assert ctypes.string_at(library, 4) == b"\x7fELF"
    _symbols.append(ctypes.string_at(name).decode())
    _put(handle, len(_symbols), c_void_p)


def _launch(configuration, handle, parameters, _):
    launches.append(symbol := _symbols[handle - 1])
    if not symbol.startswith("add_one"):
        return
    tile, flaw = map(int, re.findall(r"_I(\d+)", symbol))
    address, size = ctypes.cast(parameters, POINTER(c_void_p))[:2]
    x = (ctypes.c_float * c_int.from_address(size).value).from_address(c_void_p.from_address(address).value)
    numpy.ctypeslib.as_array(x)[: tile * c_int.from_address(configuration).value] += 2 if flaw == ADDS_TWO else 1
    support.act({STRAYS: support.segfault, SPINS: support.spin}.get(flaw, 160 / tile))


def _allocate(pointer, size, *_):
    _put(pointer, _kept(size), c_void_p)


_CALLS = {
    "cuDriverGetVersion": lambda version, *_: _put(version, 13000),
    "cuDeviceGetCount": lambda count, *_: _put(count, 1),
    "cuDeviceGet": lambda device, *_: _put(device, 0),
    "cuCtxGetDevice": lambda device, *_: _put(device, 0),
    "cuCtxGetCurrent": lambda context, *_: _put(context, 1, c_void_p),
    "cuStreamGetCtx": lambda stream, context, *_: _put(context, 1, c_void_p),
    "cuStreamIsCapturing": lambda stream, status, *_: _put(status, 0),
    "cuDeviceGetAttribute": lambda value, which, *_: _put(value, _ATTRIBUTES.get(which & 0xFFFF, 2**31 - 1)),
    "cuLibraryLoadData": lambda library, cubin, *_: _put(library, _kept(ctypes.string_at(cubin, 4)), c_void_p),
    "cuLibraryGetKernel": _get_kernel,
    "cuMemAlloc": _allocate,
    "cuMemAllocHost": _allocate,
    "cuLaunchKernelEx": _launch,
}


def _kept(data):
    _callbacks.append(buffer := ctypes.create_string_buffer(data))
    return ctypes.addressof(buffer)


@CFUNCTYPE(c_int, c_char_p, c_void_p, c_int, ctypes.c_uint64, c_void_p)
def _get_function(name, function, version, flags, status):
    call = _CALLS.get(name.decode(), lambda *_: None)
    _callbacks.append(CFUNCTYPE(c_int, *[c_void_p] * 4)(lambda *arguments: call(*arguments) or 0))
    _put(function, ctypes.cast(_callbacks[-1], c_void_p).value, c_void_p)
    if status:
        _put(status, 0)
    return 0


def on_the_gpu(capsule):
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    _put(pointer_of(capsule, b"dltensor") + 8, _DLPACK_CUDA)
    return capsule


def plug_in(patch=setattr):
    loader = types.SimpleNamespace(cuGetProcAddress_v2_ptrptr=ctypes.addressof(_get_function))
    sys.modules["cuda.tile._load_libcuda"] = loader
    patch(torch._C, "_to_dlpack", lambda tensor: on_the_gpu(torch.utils.dlpack.to_dlpack(tensor)))
    event = types.SimpleNamespace(synchronize=lambda: None)
    stream = types.SimpleNamespace(cuda_stream=0, synchronize=event.synchronize, record_event=lambda: event)
    patch(torch.cuda, "current_stream", lambda: stream)


def be_the_caller(patch=setattr):
    import paper_gpu

    plug_in(patch)
    paper_gpu.be_the_caller(patch)
    patch(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    patch(torch.cuda, "mem_get_info", lambda: (0, 0))


class Stowaway:
    """As an attribute of a kernel's function, it brings this driver to a device worker."""

    def __reduce__(self):
        return exec, ("import sys\nif 'torch' in sys.modules: import paper_cutile; paper_cutile.plug_in()",)
