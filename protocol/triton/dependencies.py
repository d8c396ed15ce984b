"""The helpers and constants that a kernel reaches."""

import ast
import sys
import textwrap
import types
from collections.abc import Container, Iterator
from typing import Any

import triton.language as tl

from tunepool.protocol.triton.kernels import Parts, take_apart


def full_source(kernel: Any) -> str:
    """For people to read: the constants that it uses, its helpers, and the kernel."""
    reached = list(_reached({kernel.__name__: kernel}, {}))
    constants = dict.fromkeys(f"# {name} = {value!r}\n" for name, value, _ in reached if not isinstance(value, Parts))
    functions = [textwrap.dedent("".join(value.lines)) for _, value, _ in reached if isinstance(value, Parts)]
    return "\n\n".join(filter(None, ["".join(constants), *functions]))


def unhashed_constants(*kernels: Any) -> list[str]:
    """What they read that Triton's own hash leaves out, so that its cache would serve code from before an edit."""
    reached = _reached({str(position): kernel for position, kernel in enumerate(kernels)}, {})
    return [f"{name}={value!r}" for name, value, hashed in reached if not hashed]


def _reached(
    scope: dict[str, Any], seen: dict[int, object], in_body: Container[str] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Each constant and each kernel's Parts, with its name and whether Triton hashes it. Helpers come first."""
    for name, given in scope.items():
        value = given.value if isinstance(given, tl.constexpr) else given
        if isinstance(value, types.ModuleType):
            if sys.modules.get(value.__name__) is not value and id(value) not in seen:
                seen[id(value)] = value
                used = {f"{name}.{attribute}": each for attribute, each in vars(value).items() if "__" not in attribute}
                yield from _reached(used, seen)
        elif not callable(value):
            yield name, value, isinstance(given, tl.constexpr) and name in in_body
        elif id(value) not in seen and (parts := take_apart(value)) is not None:
            seen[id(value)] = value
            (function,) = ast.parse(parts.source).body
            assert isinstance(function, ast.FunctionDef)
            names = {node.id for line in function.body for node in ast.walk(line) if isinstance(node, ast.Name)}
            yield from _reached(parts.scope | parts.closure, seen, names)
            yield name, parts, True
