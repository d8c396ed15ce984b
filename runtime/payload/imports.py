"""This file works out which modules some pickled code imports when it runs, without running it.

It follows the names that functions use, into the user's own modules too. So a function that merely travels along with
its module or class does not count.
"""

import dis
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunepool.runtime.payload.code import PickledFunction
from tunepool.runtime.payload.user_code import (
    JUMPS,
    imported_names,
    imports_at,
    instructions_of,
    is_function_code,
    names_used,
    own_modules_along,
)

_NAME_USES = frozenset(dis.hasname + dis.hasfree)


class _Code(NamedTuple):
    """A _Code is the body of a function, class or module, with the package that its relative imports start from."""

    code: types.CodeType
    package: str | None


class Imports:
    """Imports are the modules that some functions import: the `possible` ones, and among those the `certain` ones.

    An import is certain unless it, or the call that leads to it, is under a condition, a loop, `try` or `with`.
    """

    def __init__(self, functions: Sequence[PickledFunction]) -> None:
        self.possible: set[str] = set()
        self.certain: set[str] = set()
        self._by_name: defaultdict[str, list[_Code]] = defaultdict(list)  # the code that runs if its name is used
        self._names_used: dict[str, bool] = {}  # whether each is certain to be used
        self._visited: set[tuple[_Code, bool]] = set()
        self._pending: list[tuple[_Code, bool]] = []
        if any(next(imported_names(each.code, each.package), None) for each in functions):
            self._follow(functions)

    def _follow(self, functions: Sequence[PickledFunction]) -> None:
        named_by_others = {name for each in functions for name in _names_in(each.code) if name != each.name}
        for function in functions:
            code = _Code(function.code, function.package)
            if function.is_member or function.name in named_by_others:
                self._define(function.name, code)
            else:
                self._pending.append((code, True))
        while self._pending:
            entry = self._pending.pop()
            if entry not in self._visited:
                self._visited.add(entry)
                self._run(*entry)

    def _define(self, name: str, code: _Code) -> None:
        """Note code that runs only if something uses this name."""
        self._by_name[name].append(code)
        if name in self._names_used:
            self._pending.append((code, self._names_used[name]))
        elif name == "forward" or name.startswith("__"):  # torch and Python call these by themselves
            self._pending.append((code, False))

    def _run(self, body: _Code, is_certain: bool) -> None:
        """Note what some code imports, names and defines."""
        conditional = _conditional_offsets(body.code)
        for offset, module in imports_at(body.code, body.package):
            self._import(module, is_certain and offset not in conditional)
        for instruction in instructions_of(body.code):
            if instruction.opcode in _NAME_USES and not instruction.opname.startswith("STORE"):
                self._use(instruction.argval, is_certain and instruction.offset not in conditional)
        for constant in body.code.co_consts:
            if not isinstance(constant, types.CodeType):
                continue
            nested = _Code(constant, body.package)
            if is_function_code(constant) and not is_function_code(body.code):
                self._define(constant.co_name, nested)
            else:
                self._pending.append((nested, False))

    def _use(self, name: str, is_certain: bool) -> None:
        self._names_used[name] = is_certain or self._names_used.get(name, False)
        self._pending += [(code, is_certain) for code in self._by_name.get(name, ())]

    def _import(self, module: str, is_certain: bool) -> None:
        if module in (self.certain if is_certain else self.possible):
            return
        self.possible.add(module)
        if is_certain:
            self.certain.add(module)
        self._pending += [(_Code(code, package), is_certain) for code, package in own_modules_along(module)]


def _names_in(code: types.CodeType) -> Iterable[str]:
    return names_used(code).union(code.co_freevars)


@functools.lru_cache(maxsize=4096)
def _conditional_offsets(code: types.CodeType) -> frozenset[int]:
    """Return the offsets of the instructions that a jump may skip, or whose errors may be caught."""
    spans = [(each.offset, each.argval) for each in instructions_of(code) if each.opcode in JUMPS]
    if sys.version_info >= (3, 11):  # before that, `try` begins with a jump
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        spans += [(entry.start, entry.end) for entry in entries]
        # The handlers stand behind all other code.
        spans += [(entry.target, len(code.co_code)) for entry in entries]
    return frozenset(offset for start, end in set(spans) for offset in range(start, end, 2))
