"""Arguments that are more than plain tensors reach a worker as they should, or lead to the announced fallback."""

import importlib
import sys
import threading
import types

import numpy
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tunepool
from kernels import SIZE, blocks, failed, grid, tuned
from support import FAR, statuses
from tunepool.runtime.payload.arguments import StandIns, find_pointer_distance, find_raw_pointer, leaves_of
from tunepool.runtime.payload.user_code import names_read_by

pytestmark = pytest.mark.seam


@pytest.fixture
def strict(monkeypatch):
    """Make a fallback to the caller's process an error."""
    monkeypatch.setenv("TUNEPOOL_STRICT", "1")


class Shard(torch.nn.Parameter):
    """A Shard is a Parameter subclass with attributes of its own, as model libraries define."""

    @property
    def loader(self):
        return self._loader


@pytest.mark.filterwarnings("error:backward hook")
@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter, Shard])
def test_a_tensor_is_sent_without_its_attributes(device, pool, strict, kind):
    def nothing_came_along(arguments):
        assert not vars(arguments["x"]) or "in the caller" in vars(arguments["x"]).values()

    x = torch.Tensor._make_subclass(kind, torch.zeros(SIZE, device=device), True)
    x._loader = threading.Lock()
    x.main_grad = torch.zeros(4)
    x.where = "in the caller"
    x.register_hook(lambda gradient: gradient)
    kernel = tuned(pool, blocks(512, 1024, pre_hook=nothing_came_along))
    kernel[grid](x, SIZE)
    assert x.tolist() == [1] * SIZE
    assert failed(kernel) == []


def read_by_helper(tensor):
    """Read an attribute in a function that the hook calls, and not in the hook itself."""
    return tensor.fill


@pytest.mark.parametrize("read", [lambda x: x.fill, lambda x: getattr(x, "fill", None), lambda x: read_by_helper(x)])
def test_an_attribute_that_a_hook_reads_is_sent(device, pool, strict, read):
    def check(arguments):
        assert read(arguments["x"]).tolist() == [7]

    x = torch.zeros(SIZE, device=device)
    x.fill = torch.tensor([7])
    x.group = threading.Lock()
    kernel = tuned(pool, blocks(512, 1024, pre_hook=check))
    kernel[grid](x, SIZE)
    assert not failed(kernel)


def test_an_attribute_is_found_through_packages_and_imports_in_a_body(tmp_path, monkeypatch):
    def in_its_body(x):
        from project.quant import dequantize

        return dequantize(x)

    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "quant.py").write_text("def dequantize(x): return x * x.scale")
    monkeypatch.syspath_prepend(tmp_path)
    assert "scale" in names_read_by(in_its_body)
    importlib.import_module("project.quant")
    project = sys.modules.pop("project")
    assert "scale" in names_read_by(eval("lambda x: project.quant.dequantize(x)", {"project": project}))


def test_an_attribute_that_a_hook_reads_and_that_cannot_be_pickled_is_named(device, pool, caplog):
    x = torch.zeros(SIZE, device=device)
    x.group = threading.Lock()
    tuned(pool, blocks(512, 1024, pre_hook=lambda arguments: arguments["x"].group))[grid](x, SIZE)
    assert "the argument x cannot be pickled, so it cannot be sent to a worker: it refers to .group" in caplog.text


def test_a_descriptors_hook_reads_attributes_in_the_caller_too(device, pool, strict):
    def copy_rows(source, size, BLOCK: tl.constexpr):
        source.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)

    def set_block(arguments):
        arguments["source"].block_shape = [arguments["BLOCK"], arguments["source"].base.width]

    x = torch.zeros(64, 32, device=device)
    x.width = 32
    kernel = tuned(pool, blocks(16, 32, pre_hook=set_block), copy_rows)
    kernel[lambda meta: (64 // meta["BLOCK"],)](TensorDescriptor.from_tensor(x, [1, 4]), 64)
    assert x.unique().tolist() == [1]
    assert failed(kernel) == []


def test_a_large_storage_is_copied_for_a_hook_only_if_it_needs_the_values(monkeypatch):
    monkeypatch.setattr("tunepool.runtime.payload.arguments._LARGE_BYTES", 64)
    large = torch.ones(16)
    small = torch.ones(2)
    stand_ins = StandIns()
    assert stand_ins.call(lambda pair: [each.zero_().is_meta for each in pair], (large, small)) == [True, False]
    assert stand_ins.call(lambda pair: pair[0].add_(1).sum().item(), (large, small)) == 32
    assert large.sum() == 16
    assert small.sum() == 2


def fill_rows(parts, ROWS: tl.constexpr):
    tl.store(parts + tl.program_id(0) * 4 + tl.arange(0, 4), 1.0)


@pytest.mark.parametrize(
    "grow",
    [
        lambda parts, rows: parts.resize_(rows, 4),
        lambda parts, rows: parts.untyped_storage().resize_(max(rows, 1) * 16),
    ],
)
def test_a_hook_may_grow_a_workspace(device, pool, caplog, grow):
    def hook(arguments):
        grow(arguments["parts"], arguments["ROWS"])

    configs = [triton.Config({"ROWS": rows}, pre_hook=hook) for rows in (1, 2, 4)]
    kernel = tunepool.autotune(configs, [], pool=pool)(triton.jit(fill_rows))
    parts = torch.zeros(1, 4, device=device)
    kernel[lambda meta: (meta["ROWS"],)](parts)
    assert parts.unique().tolist() == [1]
    assert failed(kernel) == []
    assert "tuning in this process" in caplog.text


def test_a_hook_that_refuses_its_config_everywhere_is_no_reason_to_fall_back(device, pool, strict):
    def refuse_large(arguments):
        assert arguments["BLOCK"] < 1024

    kernel = tuned(pool, blocks(256, 512, 1024, pre_hook=refuse_large))
    kernel[grid](torch.zeros(SIZE, device=device), SIZE)
    assert failed(kernel) == kernel.configs[2:]


def by_number(first, distance, out, size, BLOCK: tl.constexpr):
    """Copy the tensor that lies `distance` elements after `first` into `out`."""
    offsets = tl.arange(0, BLOCK)
    if distance != 0:
        tl.store(out + offsets, tl.load(first + distance + offsets, offsets < size), offsets < size)


def by_table(first, distance, out, size, BLOCK: tl.constexpr):
    """Do as `by_number` does, with the distance in the second element of a table."""
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(first + tl.load(distance + 1) + offsets, offsets < size), offsets < size)


@pytest.mark.parametrize("fn", [by_number, by_table])
def test_a_tensor_may_be_reached_by_its_distance_from_another(device, pool, caplog, fn):
    first = torch.zeros(16, device=device)
    second = torch.arange(1 << 24, dtype=torch.float32, device=device)
    distance = (second.data_ptr() - first.data_ptr()) // 4
    out = torch.zeros(16, device=device)
    argument = distance if fn is by_number else torch.tensor([0, distance], device=device)
    # The reference fails every config, also where a worker happens to have memory at that distance.
    check = tunepool.Check(lambda first, distance, out, size: out.copy_(torch.arange(16)))
    tuned(pool, blocks(16, 32), fn, check=check)[(1,)](first, argument, out, 16)
    assert out.tolist() == list(range(16))
    assert "the argument distance holds the distance between two tensors" in caplog.text


def test_a_heuristic_may_compute_the_distance(device, pool, caplog):
    first = torch.zeros(16, device=device)
    second = torch.arange(1 << 24, dtype=torch.float32, device=device)
    out = torch.zeros(16, device=device)
    heuristics = triton.heuristics({"distance": lambda named: (second.data_ptr() - named["first"].data_ptr()) // 4})
    check = tunepool.Check(lambda first, out, size: out.copy_(torch.arange(16)))
    kernel = tunepool.autotune(blocks(16, 32), [], check=check, pool=pool)(heuristics(triton.jit(by_number)))
    kernel[(1,)](first, out=out, size=16)
    assert out.tolist() == list(range(16))
    assert "the argument distance holds the distance between two tensors" in caplog.text


def test_tensors_without_memory_elsewhere_in_the_program_do_not_disturb_the_search_for_pointers():
    _others = torch.nn.LazyBatchNorm1d(), torch._to_functional_tensor(torch.ones(4)), torch._efficientzerotensor(4)
    leaves = [("x", torch.zeros(4)), ("seed", 1 << 56)]
    assert find_raw_pointer(leaves, on_gpu=False) is None
    assert find_pointer_distance(leaves, sizes=()) is None


def test_sizes_strides_and_small_indices_are_not_taken_for_distances():
    memory = numpy.zeros(1024, numpy.float32)
    first, _neighbour = (torch.from_numpy(half) for half in numpy.split(memory, 2))
    leaves = [("x", first), ("n", 512)]
    assert find_pointer_distance(leaves, sizes=()) == "n"
    assert find_pointer_distance([("x", first), ("table", torch.tensor([0, 512]).int())], sizes=()) == "table"
    assert find_pointer_distance(leaves, sizes={"n"}) is None
    assert find_pointer_distance([*leaves, ("rows", torch.zeros(2, 512))], sizes=()) is None
    assert find_pointer_distance([("x", first), ("index", torch.tensor([3, 512, FAR]))], sizes=()) is None


class Pointer:
    """A Pointer points at a tensor's last element, as FlagGems does for a negative stride.

    If it `follows` the tensor, it computes the address on each call. Otherwise it keeps the first address.
    """

    def __init__(self, tensor, field, follows):
        setattr(self, field, tensor)
        self.dtype = tensor.dtype
        self.field = field
        self.address = None if follows else tensor[-1:].data_ptr()

    def data_ptr(self):
        return self.address or getattr(self, self.field)[-1:].data_ptr()


POINTERS = pytest.mark.parametrize(("field", "follows"), [("base", False), ("_base", False), ("inner", True)])


@POINTERS
def test_a_pointer_that_keeps_its_address_is_a_raw_address(field, follows):
    pointer = Pointer(torch.zeros(4), field, follows)
    for argument in (pointer, (1, pointer), types.SimpleNamespace(base=pointer, block_shape=[1])):
        assert find_raw_pointer(leaves_of({"x": argument}), on_gpu=False) == (None if follows else "x")


@POINTERS
@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_pointer_object_gives_the_right_output(device, pool, caplog, field, follows):
    def flip(last, out, size, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(last - offsets, offsets < size), offsets < size)

    x = torch.randn(16, device=device)
    out = torch.zeros(16, device=device)
    tuned(pool, blocks(16, 32), flip)[(1,)](Pointer(x, field, follows), out, 16)
    assert torch.equal(out, x.flip(0))
    assert ("holds raw addresses" in caplog.text) != follows


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.bits8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("by_reference", [False, True])
def test_a_packed_output_is_checked_and_starts_poisoned(device, pool, dtype, by_reference):
    def quantize(count, x):
        x.add_(1)  # This precedes the allocation, which torch's deterministic mode refuses.
        out = torch.empty(len(x), dtype=dtype, device=x.device)
        out.view(torch.uint8)[:count] = x[:count]
        return out

    x = torch.arange(64, dtype=torch.uint8, device=device)
    check = tunepool.Check((lambda x: quantize(64, x)) if by_reference else None)
    result = tunepool.tune(quantize, [64, 65, 66, 32], (x,), check=check, pool=pool)
    assert statuses(result) == ["ok", "ok", "ok", "wrong_result"]
    assert result.verified


def test_an_fp4_argument_is_checked(device, pool):
    def fill(value, out):
        out.view(torch.uint8).fill_(min(value, 2))

    out = torch.zeros(8, 8, dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    for argument in (out, out[:, :4]):
        assert statuses(tunepool.tune(fill, [1, 2, 3], (argument,), pool=pool)) == ["wrong_result", "ok", "ok"]
