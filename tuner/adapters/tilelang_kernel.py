"""A compiled TileLang kernel: how it is saved as files, loaded from them, and launched in a device worker."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.engine.lower import extrac_params
from tilelang.jit.adapter import CachedTextSource

from tunepool.runtime.build import Files, TooLarge

OPTIONS_FILE = "tilelang.json"
_DEVICE_SOURCE_FILE = "device.cu"
_HOST_SOURCE_FILE = "host.cc"
_LIBRARY_FILE = "library.so"
_PARAMETERS_FILE = "parameters.json"
_TOO_LARGE_ERRORS = ("Failed to set the allowed dynamic shared memory size", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")


def require_version(version: str) -> None:
    """Raise unless this TileLang is installed. A kernel's library calls its runtime, which has no stable interface."""
    if version != tilelang.__version__:
        raise ImportError(f"this kernel is for TileLang {version}, but {tilelang.__version__} is installed here")


def to_files(kernel: Any, target: dict[str, Any]) -> Files:
    """Return a compiled kernel's library, sources, parameters and options."""
    with tempfile.TemporaryDirectory() as folder:
        if kernel.execution_backend == "tvm_ffi":
            path = f"{folder}/{_LIBRARY_FILE}"
            kernel.export_library(path)
        else:
            path = kernel.adapter.libpath
        library = Path(path).read_bytes()
    options = {
        "version": tilelang.__version__,
        "target": target,
        "execution_backend": kernel.execution_backend,
        "out_idx": kernel.out_idx,
        "pass_configs": kernel.pass_configs,
        "compile_flags": kernel.compile_flags,
    }
    signature = kernel.prim_func.with_body(tvm.tirx.Evaluate(0))
    texts = {
        _DEVICE_SOURCE_FILE: kernel.get_kernel_source(),
        _HOST_SOURCE_FILE: kernel.get_host_source(),
        _PARAMETERS_FILE: tvm.ir.save_json(signature),
        OPTIONS_FILE: json.dumps(options, indent=2, default=str),
    }
    files = Files({name: text.encode() for name, text in texts.items()})
    files[_LIBRARY_FILE] = library
    return files


def from_files(files: Files) -> Any:
    """Return the kernel in these files. The same files are loaded only once, since a library is never unloaded."""
    return _load(tuple(sorted(files.items())))


@functools.cache
def _load(contents: tuple[tuple[str, bytes], ...]) -> Any:
    files = dict(contents)
    options = json.loads(files[OPTIONS_FILE])
    require_version(options.pop("version"))
    signature = tvm.ir.load_json(files[_PARAMETERS_FILE].decode())
    # The folder's name is never used again: the loader would answer with the library that it already has by that name.
    with tempfile.TemporaryDirectory(prefix="tunepool-") as folder:
        Path(folder, _LIBRARY_FILE).write_bytes(files[_LIBRARY_FILE])
        return tilelang.JITKernel.from_database(
            func=signature,
            params=extrac_params(signature),
            host_kernel_source=CachedTextSource(files[_HOST_SOURCE_FILE].decode()),
            device_kernel_source=CachedTextSource(files[_DEVICE_SOURCE_FILE].decode()),
            kernel_lib_path=f"{folder}/{_LIBRARY_FILE}",
            target_host=None,
            **options,
        )


def launcher(name: str) -> Callable[..., object]:
    """Return the `fn` of a search, which has the factory's name."""

    # Stored ids hash this closure's bytecode, its constants, and the names of its variables and globals. So it must not
    # change: it cannot get a docstring, and `_launch` cannot be renamed.
    def launch(files: Files, *args: object) -> object:
        return _launch(files, args)

    launch.__name__ = name
    return launch


def _launch(files: Files, args: tuple[object, ...]) -> object:
    """Launch the kernel in these files, in a device worker."""
    # The kernel stays on the files for as long as the worker keeps the job. A job's first launch is never timed.
    attributes = vars(files)
    if "kernel" not in attributes:
        attributes["kernel"] = from_files(files)
    try:
        return attributes["kernel"](*args)
    except Exception as error:
        # Only the driver knows of registers, and of static shared memory on top of the dynamic.
        if any(text in str(error) for text in _TOO_LARGE_ERRORS):
            raise TooLarge("the driver refuses to launch it") from error
        raise
