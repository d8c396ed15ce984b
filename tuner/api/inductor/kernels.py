"""This module turns a kernel of Inductor's, which is a `CachingAutotuner`, into compiles and launches for a pool."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime import compile_tasks
from triton import Config
from triton.compiler import make_backend

from tunepool.api.inductor.workload import Candidate
from tunepool.pool import local
from tunepool.protocol.types import Blob, Compile, Device, digest
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.entries import Runnable
from tunepool.runtime.triton import compile as triton_compile
from tunepool.runtime.triton.compile import Specialization
from tunepool.runtime.triton.kernels import full_source, is_interpreted
from tunepool.runtime.triton.specialized import BinaryLaunch, InterpretedLaunch
from tunepool.store.winners import FolderContents
from tunepool.workloads.base import CannotIsolate
from tunepool.workloads.triton import refuse_replaced_stages


def refuse_other_devices(autotuner: Any) -> None:
    """Raise `CannotIsolate` unless the kernel is for an NVIDIA GPU, or for Triton's interpreter on the CPU."""
    kind = autotuner.device_props.type
    if kind != ("cpu" if is_interpreted(autotuner.fn) else "cuda"):
        raise CannotIsolate(f"it is for a {kind} device, and a pool needs an NVIDIA GPU")


def use_inductors_compiler() -> None:
    """Make this process, and so the pool, compile as Inductor's compile processes do.

    torch 2.11 and 2.12 bring their own `ptxas`. With two in use, no process finds another's binaries in Triton's cache.
    """
    _use_torchs_ptxas()
    if hasattr(compile_tasks, "_set_triton_libdevice_path"):  # from torch 2.12 on
        compile_tasks._set_triton_libdevice_path()


@functools.cache
def _use_torchs_ptxas() -> None:
    compile_tasks._set_triton_ptxas_path()
    triton_compile.forget_ptxas_version()


class GeneratedKernel:
    """A generated kernel is one that Inductor has written, with the specialization that Inductor has given it."""

    def __init__(self, autotuner: Any) -> None:
        refuse_other_devices(autotuner)
        if autotuner.inductor_meta.get("host_tma_descriptor_args"):
            raise CannotIsolate("its launcher makes TMA descriptors on the host")
        self.autotuner = autotuner
        self.fn = autotuner.fn
        self.name = str(self.fn.fn.__name__)
        # The name of the kernel's file is a hash of its text, which calls helpers in torch.
        self.id = digest(Path(self.fn.fn.__code__.co_filename).stem, str(torch.__version__))
        # This is a template's only config. Inductor drops its list of them once it has compiled them.
        self.config: Config = autotuner.configs[0] if autotuner.configs else autotuner.compile_results[0].config
        self._gpu = None if is_interpreted(self.fn) else autotuner.device_props.index
        self._compiles: dict[str, tuple[Specialization, Compile]] = {}  # by the config's text
        self.device = local.cpu(0) if is_interpreted(self.fn) else self._prepare_for_its_gpu()

    def _prepare_for_its_gpu(self) -> Device:
        with self.on_its_device():
            gpu = local.current_gpu()
        if gpu is None:
            raise CannotIsolate("no GPU is visible")
        use_inductors_compiler()
        refuse_replaced_stages()
        return gpu

    def on_its_device(self) -> AbstractContextManager[object]:
        """Make the kernel's GPU the current one for a block, since a search follows the current GPU."""
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def compile_for(self, config: Config) -> tuple[Specialization, Compile]:
        """Return what Inductor would compile for this config."""
        text = str(config)
        if text not in self._compiles:
            target = self.device.target
            assert target is not None
            meta = self.autotuner._create_compile_meta(config)
            options = self.autotuner._create_compile_options(config, meta)
            specialization = Specialization(
                target=target,
                signature=meta["signature"],
                constants=meta["constants"],
                attributes=meta["configs"][0],
                options=make_backend(triton_compile.gpu_target(target)).parse_options(options),
                stages_hook=triton_compile.current_stages_hook(),
            )
            self._compiles[text] = specialization, specialization.task(self.fn, self._packed)
        return self._compiles[text]

    @cached_attribute
    def _packed(self) -> Blob:
        return triton_compile.pack_kernel(self.fn)


def passed_arguments(autotuner: Any, args: Sequence[Any]) -> dict[str, Any]:
    """Return the arguments of a call of `run` by their names. Those that only its grid needs are left out."""
    fn = autotuner.fn
    annotations = fn.fn.__annotations__
    names = [name for name in autotuner.triton_meta["signature"] if "constexpr" not in str(annotations.get(name))]
    return dict(zip(names, args, strict=False))


def grid_of(autotuner: Any, config: Config, args: Sequence[Any]) -> tuple[int, int, int]:
    """Return the grid on which a call of `run` launches this config."""
    grid: tuple[int, int, int] = autotuner._interpret_args_grid(tuple(args), config)[1]
    return grid


@dataclass(frozen=True)
class KernelCandidate(Candidate):
    """A kernel candidate is one config of a generated kernel. It has no `args` while it is only compiled ahead."""

    kernel: GeneratedKernel
    config: Config
    args: Sequence[Any] = ()  # those of `CachingAutotuner.run`

    @property
    def id(self) -> str:
        return digest(self.kernel.id, repr(sorted(self.config.all_kwargs().items())))

    @property
    def _is_compiled(self) -> bool:
        return self.kernel.device.target is not None

    def compiles(self) -> tuple[Compile, ...]:
        if not self._is_compiled:
            return ()
        _, task = self.kernel.compile_for(self.config)
        return (task,)

    def runnable(self) -> Runnable:
        fn = self.kernel.fn
        arguments, grid = self._arguments_and_grid()
        if not self._is_compiled:
            return InterpretedLaunch(fn, arguments, grid)
        specialization, task = self.kernel.compile_for(self.config)
        return BinaryLaunch(task.id, specialization.signature, arguments, grid)

    def description(self) -> tuple[str, Mapping[str, object]]:
        arguments, grid = self._arguments_and_grid()
        return full_source(self.kernel.fn), {"grid": grid, "arguments": arguments}

    def binaries(self, artifacts: Mapping[str, Blob]) -> FolderContents:
        return triton_compile.binaries_to_files(artifacts[task.id] for task in self.compiles())

    def _arguments_and_grid(self) -> tuple[dict[str, Any], tuple[int, int, int]]:
        autotuner = self.kernel.autotuner
        values = passed_arguments(autotuner, self.args) | autotuner.triton_meta["constants"] | self.config.kwargs
        return {name: values[name] for name in self.kernel.fn.arg_names}, grid_of(autotuner, self.config, self.args)
