"""A search leaves no trace in the caller's torch, whether it runs in a pool or falls back."""

import functools
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tunepool
from kernels import blocks, tuned

pytestmark = pytest.mark.seam
COUNT = 64


def take(x, index, out, size, BLOCK: tl.constexpr, SEED: tl.constexpr = 0):
    """Gather `x[index]` into `out`. SEED has no effect, and is there for heuristics to set."""
    offsets = tl.arange(0, BLOCK)
    inside = offsets < size
    tl.store(out + offsets, tl.load(x + tl.load(index + offsets, inside, other=0), inside), inside)


def take_inputs(device):
    """Return the arguments of `take`: x, index, out and size."""
    x = torch.randn(COUNT, device=device)
    index = torch.randperm(COUNT, device=device)
    return x, index, torch.zeros(COUNT, device=device), COUNT


def assert_taken(inputs):
    """Check that `take` has written the right output into its arguments."""
    x, index, out, _ = inputs
    assert torch.equal(out, x[index])


@pytest.fixture(params=["in a pool", "in the caller"])
def configs(request, monkeypatch):
    """Return configs that are tuned in a pool, or ones whose hook forces the fallback."""
    if request.param == "in a pool":
        monkeypatch.setenv("TUNEPOOL_STRICT", "1")
        return blocks(64, 128)
    lock = threading.Lock()
    return blocks(64, 128, pre_hook=lambda arguments: lock)


class Dispatched(TorchDispatchMode):
    """This mode logs each operator that is dispatched."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class Called(TorchFunctionMode):
    """This mode logs each torch function that is called."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ != "__get__":  # The autotuner reads dtypes for its key.
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Dispatched, Called])
def test_a_mode_sees_the_same_in_the_first_call_as_in_the_second(device, pool, configs, kind):
    kernel = tuned(pool, configs, take, reset_to_zero=["out"])
    inputs = take_inputs(device)
    seen = []
    for _ in range(2):
        with kind() as mode:
            mode.seen = []
            kernel[(1,)](*inputs)
            torch.ones(1)
        seen.append(mode.seen)
    assert seen[0] == seen[1]
    assert "ones" in seen[0][-1]


@pytest.mark.parametrize("kind", [Dispatched, Called])
def test_a_mode_sees_nothing_of_tune(device, pool, kind):
    x = torch.arange(4, device=device)
    with kind() as mode:
        mode.seen = []
        tunepool.tune(lambda config, x: x + 1, [1, 2], (x,), key="modes", pool=pool)
    assert mode.seen == []


def test_selective_checkpointing_gives_the_right_first_gradient(device, pool, configs):
    kernel = tuned(pool, configs, take)
    x, index, _, _ = take_inputs(device)

    def block(weight):
        routed = torch.empty_like(x)
        kernel[(1,)](x, index, routed, COUNT)
        return weight * (routed / routed.abs().max())

    weight = torch.ones_like(x, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.max.default])
    checkpoint(block, weight, use_reentrant=False, context_fn=contexts).sum().backward()
    torch.testing.assert_close(weight.grad, x[index] / x.abs().max())


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_overridden_operators_are_not_called(device, pool, configs):
    def refuse(*args, **kwargs):
        pytest.fail("the search has called an operator that the program has replaced")

    kernel = tuned(pool, configs, take)
    inputs = take_inputs(device)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("max", "amax", "amin", "any", "sum", "sum.dim_IntList", "equal", "ge.Scalar", "nonzero"):
            library.impl(name, refuse, device.upper())
        kernel[(1,)](*inputs)
    assert_taken(inputs)


def test_a_heuristic_draws_random_numbers_only_for_the_real_launch(device, pool, configs):
    def seed(arguments):
        return int(torch.randint(1, (1,))) + int(torch.rand(1, device=device) > 2)

    def next_numbers(configs):
        kernel = tunepool.autotune(configs, [], pool=pool)(triton.heuristics({"SEED": seed})(triton.jit(take)))
        torch.manual_seed(0)
        kernel[(1,)](*take_inputs(device))
        return torch.rand(1).item(), torch.rand(1, device=device).item()

    assert next_numbers(configs) == next_numbers(configs[:1])


def test_another_threads_random_numbers_are_not_repeated(device, pool):
    drawn = []

    def meanwhile(arguments):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1, dtype=torch.float64).item()))
        thread.start()
        thread.join()
        return 0

    kernel = tunepool.autotune(blocks(64, 128), [], pool=pool)(triton.heuristics({"SEED": meanwhile})(triton.jit(take)))
    kernel[(1,)](*take_inputs(device))
    assert len(set(drawn)) == len(drawn) == 3


def test_autograd_saves_only_what_the_real_launch_computes(device, pool, configs):
    def seed(arguments):
        return int((weight * weight).sum() < 0)

    weight = torch.ones(2, requires_grad=True)
    saved = []
    kernel = tunepool.autotune(configs, [], pool=pool)(triton.heuristics({"SEED": seed})(triton.jit(take)))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        kernel[(1,)](*take_inputs(device))
    assert len(saved) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_heuristic_sees_the_callers_grad_mode(device, pool, configs, mode):
    def seed(arguments):
        seen.add(torch.is_grad_enabled())
        return 0

    seen = set()
    kernel = tunepool.autotune(configs, [], pool=pool)(triton.heuristics({"SEED": seed})(triton.jit(take)))
    with mode():
        kernel[(1,)](*take_inputs(device))
    assert seen == {mode is torch.enable_grad}


def test_a_kernel_that_is_launched_during_its_own_search_does_not_search_again(device, pool, caplog):
    def launch_again(arguments):
        if not nested:
            nested.append(True)
            make()[(1,)](*inputs)
        return 0

    def make():
        heuristics = triton.heuristics({"SEED": launch_again})
        return tunepool.autotune(blocks(64, 128), [], pool=pool, force=True)(heuristics(triton.jit(take)))

    nested = []
    inputs = take_inputs(device)
    make()[(1,)](*inputs)
    assert_taken(inputs)
    assert "it is launched during its own search" in caplog.text
    assert caplog.text.count("best is") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sync_debug_mode_stays_on_and_sees_no_wait(device, pool, configs):
    kernel = tuned(pool, configs, take)
    inputs = take_inputs(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernel[(1,)](*inputs)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_taken(inputs)
