"""A program that uses kernel libraries and knows nothing of tunepool: `library_job.py OP FILE` saves an op's results.

Every op runs in bf16, forward and, where the library has it, backward. The seconds of that first pass, with the
library's import, go into a file beside FILE that has the suffix `.seconds`.
"""

import argparse
import importlib.util
import json
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from harness import DEVICE

SHAPE = (2, 2048, 8, 128)  # fla's batch, tokens, heads and features


def normal(*shape: int, scale: float = 1.0) -> torch.Tensor:
    """Return random values, by default in fla's shape."""
    return torch.randn(shape or SHAPE, dtype=torch.bfloat16, device=DEVICE) * scale


def gate(*shape: int) -> torch.Tensor:
    """Return the logarithms of random decays."""
    return F.logsigmoid(normal(*shape)) / 16


def with_gradients(op: Callable, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """Return the op's output, and the gradient of each of its float inputs."""
    floats = [each.requires_grad_() for each in inputs if each.is_floating_point()]
    output = op(*inputs)
    return [output, *torch.autograd.grad(output, floats, torch.randn_like(output))]


def fla_op(name: str) -> Callable:
    """Return the op of fla's that has this name, without the final state that it returns too."""
    import fla.ops

    return lambda *inputs: getattr(fla.ops, name)(*inputs)[0]


def delta_inputs() -> tuple[torch.Tensor, ...]:
    """Return the queries, the normalized keys and the values of a delta rule."""
    return normal(), F.normalize(normal(), dim=-1), normal()


def fla_gla(tokens: int = SHAPE[1]) -> list[torch.Tensor]:
    shape = (SHAPE[0], tokens, *SHAPE[2:])
    return with_gradients(fla_op("chunk_gla"), normal(*shape), normal(*shape), normal(*shape), gate(*shape))


def fla_retention() -> list[torch.Tensor]:
    return with_gradients(fla_op("chunk_retention"), normal(), normal(), normal())


def fla_delta_rule() -> list[torch.Tensor]:
    return with_gradients(fla_op("chunk_delta_rule"), *delta_inputs(), normal(*SHAPE[:3]).sigmoid())


def fla_gated_delta_rule() -> list[torch.Tensor]:
    # fla refuses this op's backward pass on Hopper with Triton 3.6.
    return [fla_op("chunk_gated_delta_rule")(*delta_inputs(), gate(*SHAPE[:3]), normal(*SHAPE[:3]).sigmoid())]


def fla_hgrn() -> list[torch.Tensor]:
    from fla.ops.hgrn import chunk_hgrn

    return with_gradients(lambda *inputs: chunk_hgrn(*inputs)[0], normal().flatten(2), gate().flatten(2))


def mamba_scan(tokens: int = 2048) -> list[torch.Tensor]:
    # The package's __init__.py imports a CUDA extension, which its Triton kernels do not need.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def scan(x, dt, A, B, C, D):
        return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size=256, D=D, dt_softplus=True)

    batch, heads, features, state = 2, 32, 64, 128
    x = normal(batch, tokens, heads, features)
    dt = normal(batch, tokens, heads) - 4
    A = -torch.rand(heads, device=DEVICE).exp()
    D = torch.randn(heads, device=DEVICE)
    B = normal(batch, tokens, 1, state)
    C = normal(batch, tokens, 1, state)
    return with_gradients(scan, x, dt, A, B, C, D)


def liger_dyt(tokens: int = 4096) -> list[torch.Tensor]:
    from liger_kernel.ops import LigerDyTFunction

    alpha = torch.full((1,), 0.5, dtype=torch.bfloat16, device=DEVICE)
    return with_gradients(LigerDyTFunction.apply, normal(tokens, 2048), alpha, normal(2048), normal(2048))


def liger_mlp() -> list[torch.Tensor]:
    from liger_kernel.ops.mlp import LigerMLPFunction

    gate_weight = normal(2816, 2048, scale=0.02)
    up_weight = normal(2816, 2048, scale=0.02)
    down_weight = normal(2048, 2816, scale=0.02)
    return with_gradients(LigerMLPFunction.apply, normal(2, 2048, 2048), gate_weight, up_weight, down_weight)


def liger_moe() -> list[torch.Tensor]:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    tokens, hidden, inner, experts = 2048, 1024, 512, 8
    scores, chosen = normal(tokens, experts).softmax(-1).topk(2)
    gate_up = normal(experts, 2 * inner, hidden, scale=0.02)
    down = normal(experts, hidden, inner, scale=0.02)
    return with_gradients(LigerFusedMoEFunction.apply, normal(tokens, hidden), gate_up, down, chosen.int(), scores)


def flaggems_mm() -> list[torch.Tensor]:
    import flag_gems

    a = normal(2048, 1024)
    b = normal(1024, 2048)
    with flag_gems.use_gems():  # This replaces torch's own operators, which is how FlagGems is meant to be used.
        return [torch.mm(a, b)]


def flaggems_addmm() -> list[torch.Tensor]:
    import flag_gems

    bias = normal(2048)
    a = normal(2048, 1024)
    b = normal(1024, 2048)
    with flag_gems.use_gems():
        return [torch.addmm(bias, a, b)]


def stand_in(tokens: int = 256) -> list[torch.Tensor]:
    from stand_in_library import Double

    return with_gradients(Double.apply, normal(tokens))


LIBRARY_OPS = {
    op.__name__: op
    for op in (
        fla_gla,
        fla_retention,
        fla_delta_rule,
        fla_gated_delta_rule,
        fla_hgrn,
        mamba_scan,
        liger_dyt,
        liger_mlp,
        liger_moe,
        flaggems_mm,
        flaggems_addmm,
    )
}


def count_timings() -> Counter:
    """Return a counter, by kernel, of the configs that Triton's own autotuner wants timed. From now on none is."""
    from triton.runtime import Autotuner

    timed = Counter()

    def bench(tuner, *args, **kwargs):
        timed[tuner.base_fn.__name__] += 1
        return [1.0] * 3

    Autotuner._bench = bench
    return timed


def keep_one_config(configs: dict[str, dict]) -> None:
    """Give each autotuner that is made from now on only the config with these values, by its kernel's name."""
    from triton.runtime import Autotuner

    tritons_init = Autotuner.__init__

    def init(tuner, *args, **kwargs):
        tritons_init(tuner, *args, **kwargs)
        wanted = configs.get(tuner.base_fn.__name__)
        tuner.configs = [config for config in tuner.configs if config.all_kwargs() == wanted][:1] or tuner.configs

    def bench(tuner, *args, **kwargs):
        sys.exit(f"{tuner.base_fn.__name__} would be tuned")

    Autotuner.__init__ = init
    Autotuner._bench = bench


def fill_the_gpu(free_mib: int) -> torch.Tensor:
    """Return a tensor that leaves so much of the GPU free, once torch holds what the op needs, as a server's does."""
    normal(64, 64) @ normal(64, 64)
    sizes = [2 << 30, *[1 << 20] * 64]  # torch keeps small blocks apart from large ones
    reserved = [torch.empty(size, dtype=torch.uint8, device=DEVICE) for size in sizes]
    free, _ = torch.cuda.mem_get_info()
    filler = torch.empty(free - (free_mib << 20), dtype=torch.uint8, device=DEVICE)
    del reserved
    print(f"{torch.cuda.mem_get_info()[0] >> 20} MiB of the GPU are free", file=sys.stderr)
    return filler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=[*LIBRARY_OPS, stand_in.__name__])
    parser.add_argument("file")
    parser.add_argument("--leave-free", type=int, metavar="MIB", help="fill the rest of the GPU's memory first")
    parser.add_argument("--alone", action="store_true", help="hide tunepool, and print what Triton times as JSON")
    parser.add_argument("--fla-autotuner", action="store_true", help="have all of fla's kernels read FLA_CONFIG_DIR")
    parser.add_argument("--untuned", type=json.loads, metavar="JSON", help="the one config of each kernel, by name")
    options = parser.parse_args()
    began = time.perf_counter()
    if options.untuned:
        keep_one_config(options.untuned)
    op = LIBRARY_OPS.get(options.op, stand_in)
    if options.alone:
        sys.modules["tunepool"] = None
        timed = count_timings()
    if options.fla_autotuner:
        fla_folder = importlib.util.find_spec("fla").submodule_search_locations[0]
        runpy.run_path(f"{fla_folder}/ops/utils/cache.py")["configure_fla_cache_autotune"]()
    filler = fill_the_gpu(options.leave_free) if options.leave_free else None
    torch.manual_seed(0)
    results = [tensor.detach().cpu() for tensor in op()]
    Path(options.file).with_suffix(".seconds").write_text(str(time.perf_counter() - began))
    torch.save(results, options.file)
    del filler
    if options.alone:
        print(json.dumps(timed))


if __name__ == "__main__":
    main()
