"""The `build` of a TileLang search, which compiles a config to its kernel's files without a GPU."""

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

_OWN_PASS_CONFIGS = "__pass_configs__"  # a config may have its own under this name, as in TileLang's autotuner
# For each kind of target, this is the execution backend that compiles and links without a device.
_BACKENDS = {"cuda": "tvm_ffi", "c": "cython"}
_CALLBACKS = ("tilelang_callback_cuda_postproc", "tilelang_callback_c_host_postproc")
_MOST_THREADS = 1024
_PROGRAM_FILE = "program.txt"  # it has a digest of the program that the factory made


class _Cache(BinaryCache):  # type: ignore[misc]
    """This cache keeps builds in TileLang's cache folder.

    TileLang's own cache is not used, since its keys leave out the C++ compiler and nvcc's variables.
    """

    cache_root_dir = "tunepool"
    cache_format = "tunepool"
    binary_kind = "tunepool"


class Build:
    """A build compiles one config of a factory. It is made in the caller, and called in the compile workers."""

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
        jit_options = factory.options
        if out_idx is None:
            out_idx = jit_options.get("out_idx")
        # Stored ids hash the names and values of these attributes, so none may be added, renamed or changed.
        self._factory = factory
        self._key = fingerprint(key, contents=True)
        self._out_idx = list(out_idx) if isinstance(out_idx, Sequence) else out_idx
        self._pass_configs = normalize_pass_configs({**jit_options.get("pass_configs", {}), **(pass_configs or {})})
        self._flags = [*_as_list(jit_options.get("compile_flags")), *_as_list(compile_flags)]
        self._target = _target_as_dict(jit_options.get("target", env.get_default_target()))
        self._host = jit_options.get("target_host")
        self._backend = jit_options.get("execution_backend", env.get_default_execution_backend())
        self._version = tilelang.__version__
        self._toolchain = tilelang_toolchain.identity()

    def __call__(self, config: object) -> Files:
        """Return the files of a config's kernel, from the cache or from a compile."""
        if not isinstance(config, Mapping):
            raise TypeError(f"a config must be a dict of the factory's arguments, not {type(config).__name__}")
        tilelang_kernel.require_version(self._version)
        gpu = build_target()
        target = self._target_for(gpu)
        compilers = ("c++",) if gpu is None else ("c++", "nvcc")
        toolchain = tilelang_toolchain.identity(required=compilers)
        own_pass_configs = config.get(_OWN_PASS_CONFIGS, {})
        options = {
            "out_idx": self._out_idx,
            "target": target,
            "target_host": self._host,
            "execution_backend": _BACKENDS[target["kind"]],
            "pass_configs": normalize_pass_configs({**self._pass_configs, **own_pass_configs}),
            "compile_flags": self._flags or None,
        }
        with tvm.target.Target(target), _refuse_gpu_queries():
            function = self._factory.prim_func(_factory_arguments(config))
        program = _program_digest(function)

        cache_key = fingerprint((program, options, gpu, toolchain, self._key))
        with contextlib.suppress(ValueError, OSError):  # a damaged entry is a miss
            cached = _Cache.load(cache_key, "files")
            if cached:
                return Files(msgpack.unpackb(cached))

        with (
            tilelang_toolchain.supervised(),
            _check_limits_before_codegen(gpu),
            patch.object(env, "is_cache_enabled", lambda: False),
        ):
            files = tilelang_kernel.to_files(tilelang.compile(function, **options), target)
        files[_PROGRAM_FILE] = program
        _Cache.save(cache_key, "files", msgpack.packb(dict(files)))
        return files

    def difference(self, config: Mapping[str, object], files: Files) -> str:
        """Return how the kernel that the factory makes in the caller differs from these files, or "" if it does not.

        The stored id cannot show that, since no fingerprint has everything that a factory may read.
        """
        try:
            target = json.loads(files[tilelang_kernel.OPTIONS_FILE])["target"]
            with tvm.target.Target(target):
                program = _program_digest(self._factory.prim_func_in_the_caller(_factory_arguments(config)))
        except Exception as error:
            return f"the factory raises {type(error).__name__} in this process: {error}"
        if program == files[_PROGRAM_FILE]:
            return ""
        return "the factory makes another kernel in this process than it did in a compile worker"

    def _target_for(self, gpu: Target | None) -> dict[str, Any]:
        """Return TileLang's target for the pool's devices, with whatever the user's own target adds to it."""
        target = {"kind": "c"} if gpu is None else {"kind": "cuda", "arch": f"sm_{_architecture(gpu)}"}
        kind = target["kind"]
        if self._target.get("kind", kind) != kind:
            raise ValueError(f"the target is {self._target['kind']!r}, but the pool's devices need {kind!r}")
        backend = _BACKENDS[kind]
        if self._backend not in ("auto", backend):
            raise ValueError(f"execution_backend must be {backend!r} or 'auto' to be tuned, not {self._backend!r}")
        return target | self._target


def _factory_arguments(config: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in config.items() if name != _OWN_PASS_CONFIGS}


def _program_digest(function: Any) -> bytes:
    return digest(function.script(show_meta=True)).encode()


def _architecture(gpu: Target) -> str:
    """Return nvcc's name for the GPU's architecture, such as "90a"."""
    return str(nvcc.get_target_arch(divmod(gpu.arch, 10)))


def _as_list(flags: str | Sequence[str] | None) -> Sequence[str]:
    return [flags] if isinstance(flags, str) else flags or []


def _target_as_dict(target: Any) -> dict[str, Any]:
    if isinstance(target, str):
        return {} if target == "auto" else {"kind": target}
    if isinstance(target, Mapping):
        return dict(target)
    return dict(json.loads(str(target)))


@contextlib.contextmanager
def _refuse_gpu_queries() -> Iterator[None]:
    """Make TileLang's queries of the GPU raise. In a process without a GPU, some of them would return None."""

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError("the factory asks about the GPU, and a compile worker has none: pass the answer in fixed=")

    queries: dict[str, Any] = dict.fromkeys(("get_cuda_device_properties", "get_device_attribute"), refuse)
    with patch.multiple(driver, **queries), patch.multiple(driver.cuda_driver, **queries):
        yield


def _check_limits_before_codegen(gpu: Target | None) -> contextlib.AbstractContextManager[object]:
    """Have TileLang check the lowered kernels against the GPU's limits before nvcc, which takes most of the time."""
    lowering = importlib.import_module("tilelang.engine.lower")  # a function of the same name hides the module
    device_codegen = lowering.device_codegen

    def check_and_generate(kernels: Any, context: object) -> object:
        if gpu is not None:
            _check_limits(kernels, gpu)
        return device_codegen(kernels, context)

    return patch.object(lowering, "device_codegen", check_and_generate)


def _check_limits(kernels: Any, gpu: Target) -> None:
    """Raise `TooLarge` if a kernel needs more shared memory or threads than a block may have."""
    for function in kernels.functions.values():
        shared = int(function.attrs.get("dyn_shared_memory_buf", 0))
        if shared > gpu.shared_memory:
            raise TooLarge(f"it needs {shared} bytes of shared memory, and a block may use {gpu.shared_memory}")
        extents = function.attrs.get("thread_extent", {})
        threads = math.prod(int(extent) for axis, extent in extents.items() if axis.startswith("threadIdx"))
        if threads > _MOST_THREADS:
            raise TooLarge(f"it needs {threads} threads, and a block may have {_MOST_THREADS}")
