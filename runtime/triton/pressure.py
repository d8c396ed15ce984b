"""This file estimates a kernel's register pressure from its TTGIR, which is there after a fifth of a compile.

The pressure is the most registers that a thread's share of the live float tensors takes at once. Addresses and masks
are left out, since `ptxas` mostly computes them where they are used.
"""

import itertools
import math
import re
from typing import Any

_FLOAT_TENSOR = re.compile(r"tensor<([\dx]+)xb?f(\d+)")
_REGISTER_BITS = 32
_THREADS_PER_WARP = 32
# These only repeat a value that is smaller than their result.
_TAKE_NO_REGISTERS = ("arith.constant", "tt.splat", "tt.broadcast", "tt.expand_dims")


def register_pressure(module: Any) -> int | None:
    """Return the pressure of a TTGIR module, or None if its warps have different jobs, and so different shares."""
    lifetimes = _Lifetimes()
    module.walk(lifetimes.add)
    if lifetimes.has_specialized_warps:
        return None
    threads = _THREADS_PER_WARP * module.get_int_attr("ttg.num-warps") * module.get_int_attr("ttg.num-ctas")
    return int(lifetimes.most_bits() // (threads * _REGISTER_BITS))


class _Lifetimes:
    """Lifetimes say at which step each float tensor is made, and at which it is last needed.

    Entering a region is a step, and so is each operation. In the order of MLIR's walk, a loop comes after its body.
    """

    def __init__(self) -> None:
        self.has_specialized_warps = False
        self._step = 0
        self._entered_at: dict[int, int] = {}  # by the region's id
        # These go by the values' ids.
        self._bits: dict[int, int] = {}
        self._made_at: dict[int, int] = {}
        self._needed_until: dict[int, int] = {}

    def add(self, operation: Any) -> None:
        """Take in the next operation."""
        block = operation.get_block()
        if block is None:  # this is the module itself
            return
        self._enter(block)
        self._step += 1
        name = operation.get_name()
        self.has_specialized_warps |= name == "ttg.warp_specialize"

        reads_at = self._step
        if name == "scf.for":
            reads_at = self._entered_at[operation.get_region(0).id()]
            self._keep_through_the_loop(began_at=reads_at)
        for index in range(operation.get_num_operands()):
            value = operation.get_operand(index).id()
            if value in self._bits:
                self._needed_until[value] = max(self._needed_until[value], reads_at)
        if name not in _TAKE_NO_REGISTERS:
            for index in range(operation.get_num_results()):
                self._make(operation.get_result(index))

    def most_bits(self) -> int:
        """Return the most bits that are live between two operations."""
        changes = [0] * (self._step + 1)
        for value, bits in self._bits.items():
            changes[self._made_at[value]] += bits
            changes[self._needed_until[value]] -= bits
        return max(itertools.accumulate(changes))

    def _enter(self, block: Any) -> None:
        """Make a region's arguments, such as a loop's accumulators, if this is its first operation."""
        region = block.get_parent().id()
        if region not in self._entered_at:
            self._step += 1
            self._entered_at[region] = self._step
            for index in range(block.get_num_arguments()):
                self._make(block.arg(index))

    def _keep_through_the_loop(self, began_at: int) -> None:
        """Keep the earlier values that a loop reads until its end, since each iteration needs them."""
        for value, needed_until in self._needed_until.items():
            if self._made_at[value] < began_at < needed_until:
                self._needed_until[value] = self._step

    def _make(self, value: Any) -> None:
        tensor = _FLOAT_TENSOR.match(str(value.get_type()))
        if tensor is not None:
            shape, element_bits = tensor.groups()
            self._bits[value.id()] = math.prod(map(int, shape.split("x"))) * int(element_bits)
            self._made_at[value.id()] = self._step
            self._needed_until[value.id()] = self._step
