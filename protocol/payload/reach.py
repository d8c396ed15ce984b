"""Following what a value refers to, by the names that its author knows: globals, closures, attributes and items."""

import contextlib
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from tunepool.protocol.imports import imported_code, imported_names
from tunepool.protocol.ownership import is_local, is_local_function, is_local_name

_MOST_OBJECTS = 50_000


def names_used(code: types.CodeType) -> set[str]:
    nested = (names_used(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*nested)


def path_to(target: object, root: object) -> str:
    """Return how `root` reaches `target`, such as "helper -> STATE.lock", or "" if that cannot be told."""
    path = next((path for path, value in _reached(root) if value is target), "")
    return path.removeprefix(" -> ")


def names_read_by(functions: object) -> frozenset[str]:
    """Return every name by which these functions, or those that they call, may read an attribute."""
    names: set[str] = set()
    for _, value in _reached(functions):
        if isinstance(value, types.CodeType):
            names.update(value.co_names)
        elif isinstance(value, str):  # for `getattr`
            names.add(value)
    return frozenset(names)


def _reached(root: object) -> Iterator[tuple[str, object]]:
    """Give the nearest values first, each with the path to it.

    The user's own code is followed all the way, and a library's only if the path begins in that library. Of any other
    function there is just its own body, since through its helpers every common name would be reached.
    """
    queue: deque[tuple[str, Any, str | None]] = deque([("", root, None)])
    seen = {id(root): root}  # holding each keeps its id from being reused
    while queue:
        path, value, home = queue.popleft()
        yield path, value
        parts = _parts(value)
        if isinstance(value, types.FunctionType | type):
            package = str(value.__module__).partition(".")[0]
            home = home or package
            is_own = is_local(value.__module__) if isinstance(value, type) else is_local_function(value)
            if not (is_own or (package == home and _is_library(package))):
                parts = _body(value) if isinstance(value, types.FunctionType) else iter(())
        for step, part in itertools.islice(parts, max(0, _MOST_OBJECTS - len(seen))):
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append((path + step, part, home))


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        yield from itertools.chain(_body(value), _surroundings(value))
    elif isinstance(value, types.CodeType):
        yield from (("", constant) for constant in value.co_consts)
    elif isinstance(value, types.MethodType):
        yield from (("", value.__func__), (".__self__", value.__self__))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, property):
        yield "", value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield "", value.__func__
    elif isinstance(value, dict):
        yield from ((f"[{key!r:.40}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, type):
        for kind in filter(lambda kind: is_local(kind.__module__) or _is_library(kind.__module__), value.__mro__):
            yield from ((f".{name}", item) for name, item in vars(kind).items())
    elif not isinstance(value, types.ModuleType):
        yield from ((f".{name}", item) for name, item in list(getattr(value, "__dict__", {}).items()))
        yield from _slots(value)
        yield "", type(value)


def _slots(value: object) -> Iterator[tuple[str, object]]:
    for kind in filter(lambda kind: "__slots__" in vars(kind), type(value).__mro__):
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is not assigned yet
                    yield f".{name}", slot.__get__(value)


def _body(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    yield "", function.__code__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield f" -> {name}", cell.cell_contents


def _surroundings(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
    yield from ((f".{name}", item) for name, item in vars(function).items())
    names = sorted(names_used(function.__code__))
    imported = list(imported_names(function.__code__, function.__globals__.get("__package__")))
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    named |= {name: sys.modules[name] for name in imported if name in sys.modules}
    yield from _with_members(named, names)
    yield from (("", code) for code in imported_code(imported))  # this process may never import it


def _with_members(named: dict[str, object], names: list[str]) -> Iterator[tuple[str, object]]:
    """Give these values, and all that the names lead to through modules, as in `package.module.function`."""
    queue, modules = deque(named.items()), set()
    while queue:
        path, value = queue.popleft()
        yield f" -> {path}", value
        if isinstance(value, types.ModuleType) and value not in modules:
            modules.add(value)
            queue.extend((f"{path}.{name}", vars(value)[name]) for name in names if name in vars(value))


def _is_library(module: str) -> bool:
    """Python's own code, torch's, Triton's and tunepool's know nothing of a program's attributes."""
    return is_local_name(module) and module.partition(".")[0] not in sys.stdlib_module_names
