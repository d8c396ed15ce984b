"""`autotune_launch` on Triton kernels: its launches, its sampling and its cache."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import SIZE, add_one
from support import FAR, PATIENCE, act
from tunepool.compat import autotune_launch, clear_autotune_cache


@dataclass
class Tile:
    """A Tile is a config that is not hashable."""

    block: int
    warps: int = 4
    stray: int = 0


TILES = [Tile(256), Tile(512, 2), Tile(1024, 8)]


@pytest.fixture
def x(default_pool, device):
    """Return a tensor of zeros, with nothing cached and the shared pool as the default."""
    clear_autotune_cache()
    return torch.zeros(SIZE, device=device)


def launch(x, kernel=None, space=TILES, stream=None, **options):
    """Call `autotune_launch` on `x`. The default kernel is a new object, so only the store can give a hit."""
    functions = {
        "grid_fn": lambda tile: (triton.cdiv(len(x), tile.block),),
        "args_fn": lambda tile: (x, len(x), tile.block, tile.stray),
        "hints_fn": lambda tile: {"num_warps": tile.warps},
    }
    return autotune_launch(stream, kernel=kernel or triton.jit(add_one), search_space=space, **functions | options)


def timed(result):
    """Return the configs that got a timing."""
    return [config for config, _ in result.tuning_record]


def test_an_in_place_kernel_is_applied_once_and_the_result_launches_directly(x):
    result = launch(x, space=[Tile(1024, stray=FAR), Tile(1000), *TILES])
    assert x.unique().tolist() == [1]
    assert result.cache_hit is False
    assert timed(result) == TILES
    assert result.tuned_config is min(result.tuning_record, key=lambda pair: pair[1])[0]
    assert result.grid == (triton.cdiv(SIZE, result.tuned_config.block),)
    result.kernel[result.grid](x, SIZE, result.tuned_config.block)
    assert x.unique().tolist() == [2]


def test_trials_use_args_fn_and_the_real_launch_uses_launch_args_fn(x):
    scratch = []

    def fresh(tile):
        scratch.append(torch.rand_like(x).round())
        return scratch[-1], SIZE, tile.block

    launch(x, args_fn=fresh, launch_args_fn=lambda tile: (x, SIZE, tile.block))
    assert x.unique().tolist() == [1]
    assert all(each.max() == 1 for each in scratch)


def test_a_reference_overrules_the_majority_and_none_turns_the_checks_off(x):
    def grid_fn(tile):
        return (triton.cdiv(SIZE, tile.block) if tile is TILES[0] else 512 // tile.block,)

    check = tunepool.Check(lambda x, *_: x.add_(1))
    assert timed(launch(x, grid_fn=grid_fn, check=check)) == TILES[:1]
    assert timed(launch(x, grid_fn=grid_fn, check=None, key="unchecked")) == TILES


def test_a_wrong_config_loses_though_each_has_tensors_of_its_own(x):
    def args_fn(tile):
        return torch.zeros_like(x), SIZE, tile.block

    result = launch(x, args_fn=args_fn, grid_fn=lambda tile: (1 if tile.warps == 1 else 4,), space=[Tile(2, 1), *TILES])
    assert timed(result) == TILES


@pytest.mark.parametrize("form", [list, iter, lambda space: lambda: iter(space)], ids=["list", "iterator", "callable"])
def test_a_hit_has_the_same_record_whatever_the_seed(x, form, caplog):
    caplog.set_level(logging.INFO, "tunepool")
    space = [Tile(block, warps) for block in (256, 512, 1024) for warps in (1, 2, 4, 8)]
    kernel = triton.jit(add_one)
    first = launch(x, kernel, form(space), max_iter=3, seed=1)
    assert len(first.tuning_record) == 3
    assert "sampling 3 of 12 configs" in caplog.text
    for hit in (launch(x, kernel, form(space), max_iter=3, seed=2), launch(x, None, form(space), max_iter=3, seed=3)):
        assert hit.cache_hit is True
        assert hit.tuning_record == first.tuning_record
        assert hit.tuned_config == first.tuned_config
    assert x.unique().tolist() == [3]


def test_the_seed_chooses_the_sample_and_force_retune_times_again(x):
    space = [Tile(block, warps) for block in (256, 512, 1024) for warps in (1, 2, 4, 8)]
    kernel = triton.jit(add_one)
    results = [launch(x, kernel, space, max_iter=2, seed=seed, force_retune=True) for seed in (1, 1, 2)]
    assert not any(result.cache_hit for result in results)
    assert timed(results[0]) == timed(results[1]) != timed(results[2])
    assert launch(x, None, space).tuning_record == results[2].tuning_record


def test_a_scratch_view_of_each_configs_own_size_is_not_compared(x):
    def partial_sums(x, sums, BLOCK: tl.constexpr):
        tl.store(sums + tl.program_id(0), tl.load(x) * BLOCK)

    ones = torch.ones(1024, device=x.device)
    scratch = torch.zeros(4, device=x.device)
    space = [Tile(256, warps) for warps in (1, 2, 4)] + [Tile(1024)]
    result = launch(
        ones, triton.jit(partial_sums), space, args_fn=lambda t: (ones, scratch[: 1024 // t.block], t.block)
    )
    assert timed(result) == space


def test_a_sample_without_a_valid_config_is_followed_by_others_up_to_a_limit(x):
    invalid = [Tile(block) for block in range(600, 612)]
    assert timed(launch(x, space=[*invalid[:5], TILES[0]], max_iter=1, seed=0)) == TILES[:1]
    with pytest.raises(tunepool.NoValidConfig, match=r"(?s)all 10 failed.*other 2 were not tried"):
        launch(x, space=invalid, max_iter=1)


def test_forced_calls_that_wait_for_one_search_share_its_answer(x, monkeypatch):
    waiting = threading.Event()
    interpreter = threading.Lock()
    kernel = triton.jit(add_one)

    def hold_the_lock_until_the_other_waits(record):
        if "waiting for" in record.msg:
            waiting.set()
        elif "sampling" in record.msg:  # This is logged under the lock.
            assert waiting.wait(PATIENCE)

    monkeypatch.setattr(logging.getLogger("tunepool"), "filters", [hold_the_lock_until_the_other_waits])

    def one_at_a_time(tile):  # Triton's interpreter is not thread-safe.
        interpreter.acquire()
        return x, SIZE, tile.block

    def rank(_):
        result = launch(x, kernel, TILES, max_iter=2, force_retune=True, launch_args_fn=one_at_a_time)
        interpreter.release()
        return result

    with ThreadPoolExecutor() as threads:
        one, other = threads.map(rank, range(2))
    assert one.tuning_record == other.tuning_record
    assert one.cache_hit != other.cache_hit


def test_an_endless_space_is_sampled(x):
    assert len(launch(x, space=itertools.cycle(TILES), max_iter=2).tuning_record) == 2


def test_the_default_key_is_the_arguments_layout(x):
    wide = torch.zeros(2 * SIZE, device=x.device)
    tensors = [x, x.clone(), x[:512], x.double(), wide[::2]]
    results = [launch(tensor, space=TILES[1:]) for tensor in tensors]
    assert [result.cache_hit for result in results] == [False, True, False, False, False]
    assert results[0].key == results[1].key != results[2].key


def test_an_explicit_key_is_reported_on_a_miss_and_on_a_hit(x):
    assert [launch(x, space=TILES[1:], key="mine").key for _ in range(2)] == ["mine"] * 2


def test_clearing_the_cache_forgets_only_what_is_named(x, cpu_pool):
    def add_two(x, size, BLOCK: tl.constexpr, STRAY: tl.constexpr):
        tl.atomic_add(x, 2.0)

    def hits():
        own = [launch(x, kernel, TILES[2:], key=key).cache_hit for kernel, key in [(one, 0), (one, 1), (two, 0)]]
        return [*own, tunepool.tune(act, [0], key="not compat's", force=False, pool=cpu_pool).cache_hit]

    one = triton.jit(add_one)
    two = triton.jit(add_two)
    hits()
    for arguments, kept in [((one, 0), [False, True, True]), ((one,), [False, False, True]), ((), [False] * 3)]:
        clear_autotune_cache(*arguments)
        assert hits() == [*kept, True]


def test_clearing_a_key_needs_its_kernel(x):
    with pytest.raises(ValueError, match="pass the kernel too"):
        clear_autotune_cache(key=0)


def test_with_no_config_left_nothing_is_launched_or_kept(x):
    kernel = triton.jit(add_one)
    with pytest.raises(tunepool.NoValidConfig, match="power of 2"):
        launch(x, kernel, [Tile(1000), Tile(999)])
    assert not x.any()
    assert not launch(x, kernel).cache_hit


def test_a_kernel_that_cannot_be_isolated_is_still_applied_once(x, caplog):
    def through(addresses, x, BLOCK: tl.constexpr):
        tl.atomic_add(x + tl.arange(0, 1), tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))

    ones = torch.ones(SIZE, device=x.device)
    addresses = torch.tensor([ones.data_ptr()], device=x.device)
    result = launch(x, triton.jit(through), args_fn=lambda tile: (addresses, x, tile.block), grid_fn=lambda _: (1,))
    assert x.sum().item() == 1
    assert timed(result) == TILES
    assert "tuning in this process" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"space": []}, ValueError, "empty"),
        ({"max_iter": 0}, ValueError, "max_iter must be at least 1"),
        ({"compiler_time_limit_sec": 0}, ValueError, "compiler_time_limit_sec must be a positive"),
        ({"seed": "1"}, TypeError, "seed must be an integer"),
        ({"key": []}, TypeError, "key must be hashable"),
        ({"kernel": add_one}, TypeError, "triton.jit"),
        ({"grid_fn": (1,)}, TypeError, "grid_fn must be a function"),
        ({"grid_fn": lambda tile: 4}, TypeError, "grid_fn must return a tuple"),
        ({"args_fn": lambda tile: None}, TypeError, "args_fn must return a tuple"),
        ({"hints_fn": lambda tile: 4}, TypeError, "hints_fn must return a dict"),
    ],
)
def test_bad_input_is_named(x, options, error, words):
    with pytest.raises(error, match=words):
        launch(x, **options)
    assert not x.any()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    "as_given", [lambda stream: stream, lambda stream: stream.cuda_stream], ids=["stream", "handle"]
)
def test_the_real_launch_is_on_the_stream_with_the_hints(x, as_given, monkeypatch):
    stream = torch.cuda.Stream()
    launches = []
    torch.cuda.synchronize()
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: launches.append(metadata.get()))
    result = launch(x, stream=as_given(stream))
    assert [each["stream"] for each in launches] == [stream.cuda_stream]
    assert result.kernel[result.grid](x, SIZE, 1024).metadata.num_warps == result.tuned_config.warps


def test_a_seed_chooses_the_sample_if_the_stored_one_has_to_be_searched_again(x):
    space = [Tile(block) for block in (16, 32, 64, 128, 256, 512, 1024, 2048)]
    kernel = triton.jit(add_one)
    of_seed_5 = timed(launch(x, kernel, space, max_iter=2, seed=5, force_retune=True))
    of_seed_1 = timed(launch(x, kernel, space, max_iter=2, seed=1, force_retune=True))
    assert of_seed_5 != of_seed_1
    # A new kernel object makes this process look in the store, and another check makes that a miss.
    again = launch(x, triton.jit(add_one), space, max_iter=2, seed=5, check=tunepool.Check(rtol=0.5))
    assert timed(again) == of_seed_5
