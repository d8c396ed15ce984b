"""The `build` of a TileLang search: from a config to its kernel's files, without a GPU."""

import contextlib
import importlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest.mock import patch

import msgpack
import tilelang
from tilelang import env, tvm
from tilelang.cache.binary_cache import BinaryCache
from tilelang.carver.arch import driver
from tilelang.contrib import nvcc
from tilelang.transform.pass_config import normalize_pass_configs

from tunepool.adapters import tilelang_kernel, tilelang_toolchain
from tunepool.adapters.tilelang_factory import Factory
from tunepool.protocol.types import Target, digest
from tunepool.runtime.build import Files, TooLarge, build_target
from tunepool.runtime.payload.fingerprint import fingerprint

_OWN_PASS_CONFIGS = "__pass_configs__"  # in a config, as for TileLang's autotuner
# Of each kind of target, the one that compiles and links without a device.
_BACKENDS = {"cuda": "tvm_ffi", "c": "cython"}
_CALLBACKS = ("tilelang_callback_cuda_postproc", "tilelang_callback_c_host_postproc")
_MOST_THREADS = 1024
_PROGRAM = "program.txt"


class _Cache(BinaryCache):  # type: ignore[misc]
    """Entries in TileLang's cache folder. The keys of its own leave out the C++ compiler and nvcc's variables."""

    cache_root_dir = cache_format = binary_kind = "tunepool"


class Build:
    """Its attributes travel, and are the search's identity."""

    def __init__(
        self,
        factory: Factory,
        out_idx: int | Sequence[int] | None,
        pass_configs: Mapping[str, object] | None,
        compile_flags: str | Sequence[str] | None,
        key: object,
    ) -> None:
        for name in _CALLBACKS:
            if tvm.get_global_func(name, allow_missing=True) is not None:
                raise ValueError(f"{name} is registered in this process, and would not reach the compile workers")
        given = factory.options
        out_idx = given.get("out_idx") if out_idx is None else out_idx
        self._factory, self._key = factory, fingerprint(key, contents=True)
        self._out_idx = list(out_idx) if isinstance(out_idx, Sequence) else out_idx
        self._pass_configs = normalize_pass_configs({**given.get("pass_configs", {}), **(pass_configs or {})})
        self._flags = [*_listed(given.get("compile_flags")), *_listed(compile_flags)]
        self._target = _described(given.get("target", env.get_default_target()))
        self._host = given.get("target_host")
        self._backend = given.get("execution_backend", env.get_default_execution_backend())
        self._version, self._toolchain = tilelang.__version__, tilelang_toolchain.identity()

    def __call__(self, config: object) -> Files:
        if not isinstance(config, Mapping):
            raise TypeError(f"a config must be a dict of the factory's arguments, not {type(config).__name__}")
        tilelang_kernel.require_version(self._version)
        gpu, arguments = build_target(), dict(config)
        target = self._target_for(gpu)
        toolchain = tilelang_toolchain.identity(needed=("c++",) if gpu is None else ("c++", "nvcc"))
        options = {
            "out_idx": self._out_idx,
            "target": target,
            "target_host": self._host,
            "execution_backend": _BACKENDS[target["kind"]],
            "pass_configs": normalize_pass_configs({**self._pass_configs, **arguments.pop(_OWN_PASS_CONFIGS, {})}),
            "compile_flags": self._flags or None,
        }
        with tvm.target.Target(target), _no_questions_to_the_gpu():
            function = self._factory.prim_func(arguments)
        entry = fingerprint((program := _digest(function), options, gpu, toolchain, self._key))
        with contextlib.suppress(ValueError, OSError):  # a damaged entry is a miss
            if cached := _Cache.load(entry, "files"):
                return Files(msgpack.unpackb(cached))
        with tilelang_toolchain.supervised(), _within_limits(gpu), patch.object(env, "is_cache_enabled", lambda: False):
            files = tilelang_kernel.to_files(tilelang.compile(function, **options), target)
        files[_PROGRAM] = program
        _Cache.save(entry, "files", msgpack.packb(dict(files)))
        return files

    def difference(self, config: Mapping[str, object], files: Files) -> str:
        """How the factory's kernel in the caller differs from these files. No identity shows all that it reads."""
        arguments = {name: value for name, value in config.items() if name != _OWN_PASS_CONFIGS}
        try:
            with tvm.target.Target(json.loads(files[tilelang_kernel.OPTIONS])["target"]):
                program = _digest(self._factory.prim_func_in_the_caller(arguments))
        except Exception as error:
            return f"the factory raises {type(error).__name__} in this process: {error}"
        same = program == files[_PROGRAM]
        return "" if same else "the factory makes another kernel in this process than it did in a compile worker"

    def _target_for(self, gpu: Target | None) -> dict[str, Any]:
        own = {"kind": "c"} if gpu is None else {"kind": "cuda", "arch": f"sm_{_architecture(gpu)}"}
        if self._target.get("kind", own["kind"]) != own["kind"]:
            raise ValueError(f"the target is {self._target['kind']!r}, but the pool's devices need {own['kind']!r}")
        if self._backend not in ("auto", needed := _BACKENDS[own["kind"]]):
            raise ValueError(f"execution_backend must be {needed!r} or 'auto' to be tuned, not {self._backend!r}")
        return own | self._target


def _digest(function: Any) -> bytes:
    return digest(function.script(show_meta=True)).encode()


def _architecture(gpu: Target) -> str:
    return str(nvcc.get_target_arch(divmod(gpu.arch, 10)))


def _listed(flags: str | Sequence[str] | None) -> Sequence[str]:
    return [flags] if isinstance(flags, str) else flags or []


def _described(target: Any) -> dict[str, Any]:
    if isinstance(target, str):
        return {} if target == "auto" else {"kind": target}
    if isinstance(target, Mapping):
        return dict(target)
    return dict(json.loads(str(target)))


@contextlib.contextmanager
def _no_questions_to_the_gpu() -> Iterator[None]:
    """Some of TileLang's would be answered with None."""

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError("the factory asks about the GPU, and a compile worker has none: pass the answer in fixed=")

    names: dict[str, Any] = dict.fromkeys(("get_cuda_device_properties", "get_device_attribute"), refuse)
    with patch.multiple(driver, **names), patch.multiple(driver.cuda_driver, **names):
        yield


def _within_limits(gpu: Target | None) -> contextlib.AbstractContextManager[object]:
    """Check the lowered kernels before nvcc, which takes most of the time."""
    lowering = importlib.import_module("tilelang.engine.lower")  # a function of its name hides it
    generate = lowering.device_codegen

    def checked(kernels: Any, context: object) -> object:
        if gpu is not None:
            _check_limits(kernels, gpu)
        return generate(kernels, context)

    return patch.object(lowering, "device_codegen", checked)


def _check_limits(kernels: Any, gpu: Target) -> None:
    for function in kernels.functions.values():
        shared = int(function.attrs.get("dyn_shared_memory_buf", 0))
        if shared > gpu.shared_memory:
            raise TooLarge(f"it needs {shared} bytes of shared memory, and a block may use {gpu.shared_memory}")
        extents = function.attrs.get("thread_extent", {})
        threads = math.prod(int(extent) for axis, extent in extents.items() if axis.startswith("threadIdx"))
        if threads > _MOST_THREADS:
            raise TooLarge(f"it needs {threads} threads, and a block may have {_MOST_THREADS}")
