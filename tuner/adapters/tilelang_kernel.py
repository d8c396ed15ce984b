"""A compiled TileLang kernel as files, and back."""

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

OPTIONS = "tilelang.json"
_DEVICE, _HOST, _LIBRARY, _PARAMETERS = "device.cu", "host.cc", "library.so", "parameters.json"
_REFUSED_LAUNCH = ("Failed to set the allowed dynamic shared memory size", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")


def require_version(version: str) -> None:
    """A library calls into TileLang's runtime, which has no stable interface."""
    if version != tilelang.__version__:
        raise ImportError(f"this kernel is for TileLang {version}, but {tilelang.__version__} is installed here")


def to_files(kernel: Any, target: dict[str, Any]) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        if kernel.execution_backend == "tvm_ffi":
            kernel.export_library(path := f"{folder}/{_LIBRARY}")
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
    texts = {
        _DEVICE: kernel.get_kernel_source(),
        _HOST: kernel.get_host_source(),
        _PARAMETERS: tvm.ir.save_json(kernel.prim_func.with_body(tvm.tirx.Evaluate(0))),
        OPTIONS: json.dumps(options, indent=2, default=str),
    }
    return Files({name: text.encode() for name, text in texts.items()} | {_LIBRARY: library})


def from_files(files: Files) -> Any:
    """Once for each content, since a library is never unloaded."""
    return _loaded(tuple(sorted(files.items())))


@functools.cache
def _loaded(contents: tuple[tuple[str, bytes], ...]) -> Any:
    files = dict(contents)
    options = json.loads(files[OPTIONS])
    require_version(options.pop("version"))
    signature = tvm.ir.load_json(files[_PARAMETERS].decode())
    # The folder's name is never used again: the loader would answer with the library that it already has by that name.
    with tempfile.TemporaryDirectory(prefix="tunepool-") as folder:
        Path(folder, _LIBRARY).write_bytes(files[_LIBRARY])
        return tilelang.JITKernel.from_database(
            func=signature,
            params=extrac_params(signature),
            host_kernel_source=CachedTextSource(files[_HOST].decode()),
            device_kernel_source=CachedTextSource(files[_DEVICE].decode()),
            kernel_lib_path=f"{folder}/{_LIBRARY}",
            target_host=None,
            **options,
        )


def launcher(name: str) -> Callable[..., object]:
    """The `fn` of a search, under the factory's name."""

    def launch(files: Files, *args: object) -> object:
        return _launch(files, args)

    launch.__name__ = name
    return launch


def _launch(files: Files, args: tuple[object, ...]) -> object:
    kept = vars(files)  # for as long as the worker keeps the job, whose first launch is never timed
    if "kernel" not in kept:
        kept["kernel"] = from_files(files)
    try:
        return kept["kernel"](*args)
    except Exception as error:
        # Only the driver knows of registers, and of static shared memory on top of the dynamic.
        if any(words in str(error) for words in _REFUSED_LAUNCH):
            raise TooLarge("the driver refuses to launch it") from error
        raise
