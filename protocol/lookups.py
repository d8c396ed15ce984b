"""Telling from a function's bytecode which globals it only looks things up in. The order of such a dict is unseen."""

import dis
import types
from collections.abc import Iterator, Sequence

_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


def is_only_looked_up(name: str, code: types.CodeType) -> bool:
    """Return whether the code uses that global only as `name[key]`, `name.get(key)` or `key in name`."""
    return all(map(_looks_up, _after_each_load(name, code)))


def _after_each_load(name: str, code: types.CodeType) -> Iterator[Sequence[dis.Instruction]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") and step.argval == name:
            yield steps[position + 1 :]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _after_each_load(name, constant)


def _looks_up(steps: Sequence[dis.Instruction]) -> bool:
    """Return whether these instructions use the value on top of the stack for a lookup."""
    if steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(steps[0].argval == "get")
    above = 0  # how many values lie on it
    for step in steps:
        is_subscript = step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
        if (above == 0 and step.opname == "CONTAINS_OP") or (above == 1 and is_subscript):
            return True
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1 or step.opcode in _JUMPS:
            break
    return False
