"""Ways to run Inductor's real searches without a GPU, and to plant faults in the kernels that it writes."""

import copy
import re
import types
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import triton
from torch._dynamo.device_interface import CpuInterface
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config, select_algorithm
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.common import get_device_op_overrides
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from support import FAR
from tunepool.api.inductor.kernels import grid_of
from tunepool.protocol.types import Target
from tunepool.runtime.triton.compile import NamedGpu

MAX_AUTOTUNE = "max-autotune-no-cudagraphs"
CRASH = f"tl.store({{pointer}} + {FAR}, 0)"
# On a GPU this ends by itself after 6 s.
HANG = {
    "cpu": "while tl.program_id(0) >= 0: pass",
    "cuda": "began = tl.extra.cuda.globaltimer()\n    while tl.extra.cuda.globaltimer() - began < 6000000000: pass",
}


def set_up(patch, device):
    """Return a context that keeps Inductor's searches small, and has it write Triton kernels for the CPU too.

    `patch` is `monkeypatch.setattr`. The interpreter itself is turned on by the caller.
    """
    if device == "cpu":
        _stand_in_for_tritons_cpu_backend(patch)
    few_choices = {"test_configs.max_mm_configs": 3, "max_autotune_gemm_backends": "ATEN,TRITON"}
    return config.patch({"compile_threads": 1, "cpu_backend": "triton", **few_choices})


def _stand_in_for_tritons_cpu_backend(patch):
    patch(triton_helpers, "set_driver_to_cpu", lambda: None)
    patch(triton_helpers, "get_backend_options_for_target", lambda _: {}, raising=False)
    patch(CpuInterface, "raise_if_triton_unavailable", lambda *_: None)
    patch(CachingAutotuner, "run", _run_interpreted)
    # Inductor asks the driver for the target when it writes a kernel.
    patch(triton.runtime.driver, "_active", NamedGpu(Target(90, 232_448)))
    # Inductor's own forms of these do not work in the modules with which it times a fusion.
    overrides = get_device_op_overrides("cpu")
    patch(overrides, "import_get_raw_stream_as", lambda name: f"{name} = lambda _: 0")
    patch(overrides, "device_guard", lambda _: "torch.no_grad()")
    patch(CpuInterface, "device", nullcontext, raising=False)


def _run_interpreted(kernel, *args, stream, benchmark_run=False):
    """Stand in for Inductor's own way with the interpreter, which passes no constants and leaves no launcher."""
    config = kernel.configs[0]
    grid = grid_of(kernel, config, args)
    constants = kernel.triton_meta["constants"] | config.kwargs
    values = iter(args)
    passed = {name: next(values) for name in kernel.fn.arg_names if name not in kernel.fn.fn.__annotations__}
    kernel.fn[grid](**passed | constants)
    kernel.launchers = [types.SimpleNamespace(config=config, n_spills=0, n_regs=0)]


def with_statement(source, statement):
    """Return a generated module with this statement first in its last function, which is the kernel."""
    header = list(re.finditer(r"^def \S+\((\w+).*:\n", source, re.MULTILINE))[-1]
    return f"{source[: header.end()]}    {statement.format(pointer=header[1])}\n{source[header.end() :]}"


def plant_in_templates(patch, **edits):
    """Add a choice of each given name to every template: a copy of its first kernel, with that edit of its source."""

    def add_choices(choices):
        sound = next((each for each in choices if isinstance(each, select_algorithm.TritonTemplateCaller)), None)
        return choices if sound is None else [*choices, *(_edited(sound, *each) for each in edits.items())]

    selector = select_algorithm.get_algorithm_selector_cache()
    patch(selector, "preprocessing_fns", [*selector.preprocessing_fns, add_choices])


def _edited(sound, name, edit):
    choice = copy.copy(sound)
    choice.name = f"{name}_0"
    request = choice.bmreq = copy.copy(sound.bmreq)
    module = PyCodeCache.load(edit(Path(request.module_path).read_text()))
    request.module_cache_key = module.key
    request.module_path = module.__file__
    return choice


def watch_templates(patch):
    """Return a list that gets the times of each template's choices, as Inductor has them, by their names."""
    seen = []

    def note(timings, *_):
        seen.append({choice.name.removesuffix("_0"): time for choice, time in timings.items()})

    patch(select_algorithm.get_algorithm_selector_cache(), "feedback_saver_fns", [note])
    return seen


def watch_saved_picks(patch):
    """Return a dict that gets each kernel's pick in place of Inductor's cache, with whether a descent has found it."""
    saved = {}
    initialize = CachingAutotuner.__init__

    def with_a_hook(kernel, *args, **kwargs):
        def save(config, _, found_by_coordesc):
            saved[kernel] = config, found_by_coordesc

        initialize(kernel, *args, **kwargs)
        kernel.save_cache_hook = save

    patch(CachingAutotuner, "__init__", with_a_hook)
    return saved


def plant_in_pointwise_kernels(patch, statement):
    """Begin every generated kernel that has an XBLOCK with this statement."""
    define = TritonScheduling.define_kernel

    def define_with_it(scheduling, source, *args):
        return define(scheduling, with_statement(source, statement) if "XBLOCK :" in source else source, *args)

    patch(TritonScheduling, "define_kernel", define_with_it)


def three_kernels(x):
    """Compute something for which Inductor writes three pointwise kernels, since they have three sizes."""
    return x.sin() + 1, x[:128].cos() * 2, x[:64].abs() - 1


def sources_of(function, x):
    """Return the source of each kernel that Inductor writes for the function, by name."""
    sources = {}

    def note(_, name, source, **__):
        sources[name] = source
        return types.SimpleNamespace(run=lambda *_, **__: None)

    with pytest.MonkeyPatch.context() as patch, set_up(patch.setattr, x.device.type):
        patch.setattr(AsyncCompile, "triton", note)
        torch.compile(function, mode=MAX_AUTOTUNE)(x)
    return sources


def sources_for_an_h100(function, x):
    """Return those sources for a tensor on the CPU, as if they were for an H100."""
    h100 = (
        "DeviceProperties(type='cuda', index=None, multi_processor_count=132, cc=90, major=9, "
        "max_threads_per_block=1024, warp_size=32)"
    )
    return {
        name: re.sub(r"DeviceProperties\(.*?\)", h100, source).replace("triton_helpers.set_driver_to_cpu()", "")
        for name, source in sources_of(function, x).items()
    }


def compile_with_users_kernel(function, tuner, patch, **options):
    """Return the compiled function, in which `tuner` is launched.

    Dynamo traces no kernel of the interpreter. So on the CPU it gets a real one, which is swapped back afterwards.
    """
    owner = tuner
    while not isinstance(owner.fn, triton.JITFunction) and hasattr(owner.fn, "fn") and hasattr(owner.fn.fn, "fn"):
        owner = owner.fn
    interpreted = owner.fn
    if isinstance(interpreted, triton.JITFunction):
        return torch.compile(function, fullgraph=True, **options)
    owner.fn = triton.JITFunction(interpreted.fn)
    patch(torch.utils._triton, "has_triton", lambda *_, **__: True)
    # The compiler cannot run beside the interpreter. Without it, torch takes every tensor to be an output.
    patch(triton_kernel_wrap, "generate_ttir", None)
    patch(triton_kernel_wrap, "identify_mutated_tensors", _every_tensor, raising=False)  # torch 2.10 would take none

    def backend(graph, inputs):
        compiled = torch._inductor.compile(graph, inputs)
        owner.fn = interpreted
        return compiled

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def _every_tensor(kernel, arguments, descriptors):
    return [name for name, value in arguments.items() if hasattr(value, "dtype")]
