"""Tune a fused mixture-of-experts layer for each batch size, and export the table of winners.

    python examples/fused_moe_sweep.py --strategy guided --max-trials 100
    TRITON_INTERPRET=1 python examples/fused_moe_sweep.py --tiny    # without a GPU

The whole layer is timed: five launches, of which the two matrix products depend on the config. No binary depends on the
batch size. Interrupt it and run it again, and it goes on from the finished trials.

The parameters and two of the exports are those of vLLM and SGLang, but the kernels are not: to tune for one of them,
sweep its own layer.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl

import tunepool

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
CHUNK = 1024


class Layer(NamedTuple):
    """A Layer holds the sizes of a mixture-of-experts layer."""

    experts: int
    top: int  # how many experts a token is routed to
    hidden: int
    intermediate: int


class Task(NamedTuple):
    """A Task names the layer to tune, its batch sizes, and the configs to choose from."""

    layer: Layer
    batch_sizes: tuple[int, ...]
    space: tunepool.Space


def is_plausible(config):
    """Return whether a config could be fast on any current GPU. The search finds those too large for this one."""
    rows = config["BLOCK_SIZE_M"]
    columns = config["BLOCK_SIZE_N"]
    depth = config["BLOCK_SIZE_K"]
    sums_per_thread = rows * columns // (32 * config["num_warps"])
    buffered_bytes = 2 * (rows + columns) * depth * (config["num_stages"] - 1)
    return sums_per_thread <= 128 and buffered_bytes <= 228 << 10


AXES = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}
BASELINE = {
    "BLOCK_SIZE_M": 64,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 64,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 3,
}
TINY_AXES = {
    "BLOCK_SIZE_M": [16, 64],
    "BLOCK_SIZE_N": [32, 64],
    "BLOCK_SIZE_K": [64],
    "GROUP_SIZE_M": [1, 16],
    "num_warps": [4],
    "num_stages": [3],
}
# This is one GPU's share of Mixtral 8x7B, when that is split over eight GPUs.
FULL = Task(
    layer=Layer(experts=8, top=2, hidden=4096, intermediate=1792),
    batch_sizes=(1, 16, 64, 256, 1024, 4096),
    space=tunepool.Space(AXES, where=is_plausible),
)
TINY = Task(
    layer=Layer(experts=2, top=2, hidden=32, intermediate=16),
    batch_sizes=(1, 3),
    space=tunepool.Space(TINY_AXES),
)


# Triton would compile again for an integer that is 1 or a multiple of 16, so those that follow the batch size opt out.
@triton.jit(do_not_specialize=["routes", "block_size"])
def align_routes(choices, slots, routes, block_size, EXPERTS: tl.constexpr, CHUNK: tl.constexpr):
    """Sort the routes into `slots` by expert, and start each expert's routes at a new block.

    A route is one choice of one token, numbered by its place in `choices`. Each program handles one expert.
    """
    expert = tl.program_id(0)
    experts = tl.arange(0, EXPERTS)
    counts = tl.zeros((EXPERTS,), tl.int32)
    start = 0
    while start < routes:
        route = start + tl.arange(0, CHUNK)
        chosen = tl.load(choices + route, mask=route < routes, other=-1)
        counts += tl.sum((chosen[:, None] == experts[None, :]).to(tl.int32), axis=0)
        start += CHUNK
    free_slot = tl.sum(tl.where(experts < expert, tl.cdiv(counts, block_size), 0)) * block_size
    start = 0
    while start < routes:
        route = start + tl.arange(0, CHUNK)
        mine = (tl.load(choices + route, mask=route < routes, other=-1) == expert).to(tl.int32)
        tl.store(slots + free_slot + tl.cumsum(mine, axis=0) - 1, route, mask=mine == 1)
        free_slot += tl.sum(mine)
        start += CHUNK


@triton.jit(do_not_specialize=["blocks"])
def grouped_matmul(
    inputs,
    weights,
    outputs,
    choices,
    slots,
    blocks,
    N: tl.constexpr,
    K: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """Compute `outputs[route] = weights[choices[route]] @ inputs[route // ROUTES_PER_INPUT]` for a block of slots."""
    # Programs go down a band of blocks before they go across, so that neighbours read the same weights.
    band_programs = GROUP_SIZE_M * tl.cdiv(N, BLOCK_SIZE_N)
    band_start = tl.program_id(0) // band_programs * GROUP_SIZE_M
    place = tl.program_id(0) % band_programs
    band_height = tl.minimum(blocks - band_start, GROUP_SIZE_M)
    block_slots = slots + (band_start + place % band_height) * BLOCK_SIZE_M
    first_route = tl.load(block_slots)
    if first_route < 0:
        return
    expert = tl.load(choices + first_route).to(tl.int64)
    route = tl.load(block_slots + tl.arange(0, BLOCK_SIZE_M)).to(tl.int64)[:, None]
    column = (place // band_height * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N))[None, :]
    depth = tl.arange(0, BLOCK_SIZE_K)
    left = inputs + route // ROUTES_PER_INPUT * K + depth[None, :]
    right = weights + (expert * N + column) * K + depth[:, None]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for start in range(0, K, BLOCK_SIZE_K):
        left_tile = tl.load(left + start, mask=(route >= 0) & (depth[None, :] < K - start), other=0.0)
        right_tile = tl.load(right + start, mask=(column < N) & (depth[:, None] < K - start), other=0.0)
        total = tl.dot(left_tile, right_tile, total)
    tl.store(outputs + route * N + column, total, mask=(route >= 0) & (column < N))


@triton.jit
def silu_and_multiply(gate_up, outputs, N: tl.constexpr, CHUNK: tl.constexpr):
    route = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    gate = tl.load(gate_up + route * 2 * N + column, mask=column < N).to(tl.float32)
    up = tl.load(gate_up + route * 2 * N + N + column, mask=column < N).to(tl.float32)
    tl.store(outputs + route * N + column, gate * tl.sigmoid(gate) * up, mask=column < N)


@triton.jit
def weighted_sum(answers, shares, outputs, N: tl.constexpr, TOP: tl.constexpr, CHUNK: tl.constexpr):
    """Add up the answers of each token's experts, weighted by their shares."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for choice in tl.static_range(TOP):
        route = token * TOP + choice
        total += tl.load(shares + route) * tl.load(answers + route * N + column, mask=column < N).to(tl.float32)
    tl.store(outputs + token * N + column, total, mask=column < N)


def fused_moe(config, x, gate_up_weights, down_weights, choices, shares):
    """Run the layer on contiguous tensors, without waiting for the GPU, so that a CUDA graph can capture it.

    Scratch is allocated here. As an argument it would count as an output, and `slots` differs from config to config.
    """
    tokens, top = choices.shape
    experts, hidden, intermediate = down_weights.shape
    routes = tokens * top
    block_size = config["BLOCK_SIZE_M"]
    # Only the GPU knows how many blocks are in use. This is the most that any routing needs.
    blocks = min(routes, (routes + experts * (block_size - 1)) // block_size)
    slots = choices.new_full((blocks * block_size,), -1)
    align_routes[(experts,)](choices, slots, routes, block_size, triton.next_power_of_2(experts), CHUNK)

    def through_experts(inputs, weights, routes_per_input):
        _, N, K = weights.shape
        outputs = x.new_empty(routes, N)
        grid = (blocks * triton.cdiv(N, config["BLOCK_SIZE_N"]),)
        grouped_matmul[grid](inputs, weights, outputs, choices, slots, blocks, N, K, routes_per_input, **config)
        return outputs

    gate_up = through_experts(x, gate_up_weights, top)
    activations = x.new_empty(routes, intermediate)
    silu_and_multiply[routes, triton.cdiv(intermediate, CHUNK)](gate_up, activations, intermediate, CHUNK)
    answers = through_experts(activations, down_weights, 1)
    y = torch.empty_like(x)
    weighted_sum[tokens, triton.cdiv(hidden, CHUNK)](answers, shares, y, hidden, top, CHUNK)
    return y


def reference(x, gate_up_weights, down_weights, choices, shares):
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(down_weights)):
        token, choice = torch.where(choices == expert)
        gate, up = (x[token].float() @ gate_up_weights[expert].float().T).chunk(2, dim=1)
        answers = (torch.nn.functional.silu(gate) * up) @ down_weights[expert].float().T
        y[token] += shares[token, choice][:, None] * answers
    return y.to(x.dtype)


def make_arguments(layer, tokens, device):
    """Make one case's inputs. Each worker calls this with the same seed, so no weights have to be sent."""
    experts, top, hidden, intermediate = layer
    normal = functools.partial(torch.randn, dtype=torch.float16, device=device)
    gate_up_weights = normal(experts, 2 * intermediate, hidden).mul_(hidden**-0.5)
    down_weights = normal(experts, hidden, intermediate).mul_(intermediate**-0.5)
    scores, choices = torch.randn(tokens, experts, device=device).topk(top)
    return normal(tokens, hidden), gate_up_weights, down_weights, choices.int(), scores.softmax(dim=1)


def sweep(task, **options):
    """Tune the layer for each of the task's batch sizes, and return the results by batch size."""
    cases = {tokens: functools.partial(make_arguments, task.layer, tokens, DEVICE) for tokens in task.batch_sizes}
    return tunepool.sweep(
        fused_moe,
        task.space,
        cases,
        key="fused_moe",  # turns the store on
        check=tunepool.Check(reference),
        baseline=BASELINE,
        timer="graph" if DEVICE == "cuda" else "events",
        **options,
    )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", choices=["exhaustive", "random", "guided"], default="exhaustive")
    parser.add_argument("--max-trials", type=int, help="for each batch size")
    parser.add_argument("--time-budget", type=float, help="in seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-sizes", type=int, nargs="+")
    parser.add_argument("--devices", nargs="+", help="such as cuda:0 cuda:1; by default, every GPU")
    parser.add_argument("--output", type=Path, default=Path("moe_results"), help="the folder for the exports")
    parser.add_argument("--tiny", action="store_true", help="a toy layer and eight configs")
    options = parser.parse_args()
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU: set TRITON_INTERPRET=1 and pass --tiny")
    if options.batch_sizes and min(options.batch_sizes) < 1:
        parser.error("a batch size must be at least 1")
    return options


def main():
    options = parse_options()
    task = TINY if options.tiny else FULL
    if options.batch_sizes:
        task = task._replace(batch_sizes=options.batch_sizes)
    default_devices = "all" if DEVICE == "cuda" else ["cpu"]
    with tunepool.Pool(options.devices or default_devices):
        results = sweep(
            task,
            strategy=options.strategy,
            max_trials=options.max_trials,
            time_budget=options.time_budget,
            seed=options.seed,
        )

    for tokens, result in results.items():
        if result.best is not None:
            gain = f", {result.gain:.2f}x as fast as the baseline" if result.gain else ""
            print(f"batch size {tokens}: {result.best.time_us:,.1f} us{gain}, with {result.best.config}")
    options.output.mkdir(parents=True, exist_ok=True)
    tunepool.export.to_json(results, options.output / "results.json")
    tunepool.export.to_csv(results, options.output / "results.csv")
    tunepool.export.to_html(results, options.output / "report.html")
    failed = [tokens for tokens, result in results.items() if result.best is None]
    if failed:
        sys.exit(f"No config was found for the batch sizes {failed}: see the report in {options.output}.")
    for write in (tunepool.export.to_vllm, tunepool.export.to_sglang):
        write(results, options.output, experts=task.layer.experts, size=task.layer.intermediate)
    print("The exports are in", options.output)


if __name__ == "__main__":
    main()
