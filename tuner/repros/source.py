"""This module writes kernels, functions and the values that they reach as the source of one Python module.

The originals come from many modules. A global keeps its name unless another value has that name already.
"""

import ast
import builtins
import copy
import dataclasses
import enum
import functools
import itertools
import keyword
import math
import re
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime.jit import ConstexprFunction, TensorWrapper

from tunepool.repros.function_text import CannotWrite, FunctionText, imports_of, text_of_function
from tunepool.runtime.triton.kernels import is_foreign_function, is_kernel, snapshot_of

TensorWriter = Callable[[torch.Tensor], str]
_WRITTEN_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_ABSENT = object()
_MOST_BYTES = 4096  # a longer constant would not be readable


def _no_tensor(tensor: torch.Tensor) -> str:
    raise CannotWrite("it holds a tensor that is no argument of the launch")


@dataclasses.dataclass
class _Written:
    """This is all that a source holds so far."""

    imports: list[str]
    definitions: list[str]  # each comes after those that it needs
    meanings: dict[str, str]  # for each global name, the expression that it stands for, or "" if it is defined
    names: dict[int, tuple[str, object]]  # of the functions and classes, by their ids; the values keep those alive


class Source:
    """A Source collects the imports and definitions that a script needs."""

    def __init__(self, reserved: tuple[str, ...]) -> None:
        """Begin with `torch`, `triton` and `tl`. The script itself defines the `reserved` names."""
        meanings = dict.fromkeys([*reserved, *vars(builtins)], "")
        self._written = _Written([], [], meanings, {})
        for name, module in (("torch", torch), ("triton", triton), ("tl", tl)):
            self._module(module.__name__, name)

    @property
    def imports(self) -> str:
        return "\n".join(sorted(self._written.imports))

    @property
    def definitions(self) -> str:
        """Return the definitions, with blank lines around all but runs of constants."""
        text = ""
        for are_constants, run in itertools.groupby(self._written.definitions, lambda each: "\n" not in each):
            text += ("\n" if are_constants else "\n\n\n").join(run) + "\n\n\n"
        return text.rstrip()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Forget what a block has added if it raises `CannotWrite`."""
        before = _Written(*(copy.copy(part) for part in vars(self._written).values()))
        try:
            yield
        except CannotWrite:
            self._written = before
            raise

    def expression(self, value: Any, tensor: TensorWriter = _no_tensor) -> str:
        """Return an expression for a value, and define what that needs. Raise `CannotWrite` if there is none."""
        inner = functools.partial(self.expression, tensor=tensor)
        kind = type(value)
        if value is None or kind in (bool, int, range) or (kind in (str, bytes) and len(value) <= _MOST_BYTES):
            return ascii(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if isinstance(value, torch.Tensor):
            return tensor(value)
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!a})"
        if isinstance(value, numpy.generic) and value.dtype.kind in "biuf":
            return inner(value.item())
        if isinstance(value, TensorWrapper):
            return f"triton.reinterpret({inner(value.base)}, {inner(value.dtype)})"
        if isinstance(value, tl.constexpr):
            return f"tl.constexpr({inner(value.value)})"
        if isinstance(value, tl.dtype):
            return self._dtype(value)
        if isinstance(value, types.ModuleType):
            return self._module(value.__name__)
        if isinstance(value, functools.partial):
            arguments = [*map(inner, (value.func, *value.args)), *self._keywords(value.keywords, inner)]
            return f"{self._module('functools')}.partial({', '.join(arguments)})"
        if hasattr(kind, "__members__") and not isinstance(value, type):  # an enum, of Python or of Triton's C++
            return f"{inner(kind)}.{value.name}" if _is_name(value.name) else f"{inner(kind)}({inner(value.value)})"
        if isinstance(value, tuple | list | set | frozenset | dict):
            return self._container(value, inner)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._dataclass(value, inner)
        if callable(value):
            return self._callable(value)
        raise CannotWrite(f"it holds a {kind.__name__}, which cannot be written as source")

    def _keywords(self, values: dict[str, Any], inner: Callable[[Any], str]) -> list[str]:
        return [keyword_argument(name, inner(value)) for name, value in values.items()]

    def _container(self, value: Any, inner: Callable[[Any], str]) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
        items = ", ".join(map(inner, value))
        if hasattr(value, "_fields"):
            return f"{inner(type(value))}({items})"
        if isinstance(value, tuple):
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"

    def _dataclass(self, value: Any, inner: Callable[[Any], str]) -> str:
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        for each in dataclasses.fields(value):  # another version of Triton may lack a field that has a default
            if isinstance(each.default, str | bool) and fields.get(each.name) == each.default:
                del fields[each.name]
        return f"{inner(type(value))}({', '.join(self._keywords(fields, inner))})"

    def _dtype(self, dtype: Any) -> str:
        if isinstance(dtype, tl.pointer_type):
            const = ", const=True" if dtype.const else ""
            return f"tl.pointer_type({self._dtype(dtype.element_ty)}{const})"
        for name, known in vars(tl).items():
            if type(known) is type(dtype) and known == dtype:
                return f"tl.{name}"
        raise CannotWrite(f"it holds the type {dtype}, which cannot be written as source")

    # Names.

    def _free_name(self, wanted: str, meaning: str = "", user: str = "") -> str:
        """Return `wanted`, or a name like it that means nothing else, either in the script or in the source `user`."""
        wanted = wanted if _is_name(wanted) else "unnamed"
        meanings = self._written.meanings
        for number in itertools.count(1):
            name = wanted if number == 1 else f"{wanted}_{number}"
            is_free = name not in meanings or (meaning and meanings[name] == meaning)
            if is_free and (number == 1 or not re.search(rf"\b{name}\b", user)):
                return name
        raise AssertionError

    def _module(self, module: str, wanted: str = "", user: str = "") -> str:
        """Import a module, and return its name in the script."""
        _require_at_hand(module)
        meaning = f"import {module}"
        meanings = self._written.meanings
        known = [name for name, meant in meanings.items() if meant == meaning]
        if known and not wanted:
            return known[0]
        name = self._free_name(wanted or module.split(".")[-1], meaning, user)
        if name not in meanings:
            meanings[name] = meaning
            self._written.imports.append(meaning if name == module else f"{meaning} as {name}")
        return name

    def _global(self, wanted: str, value: object, user: str) -> str:
        """Return the name by which a function with the source `user` can reach a value. It prefers `wanted`."""
        if isinstance(value, types.ModuleType):
            return self._module(value.__name__, wanted, user)
        meaning = self.expression(value)
        # A function needs no alias, unless its own name is a local where it is used.
        is_defined = id(value) in self._written.names
        if is_defined and (meaning == wanted or not re.search(rf"\b{meaning}\b", user)):
            return meaning
        name = self._free_name(wanted, meaning, user)
        if name not in self._written.meanings:
            self._written.meanings[name] = meaning
            self._written.definitions.append(f"{name} = {meaning}")
        return name

    # Functions and classes.

    def _callable(self, value: Any) -> str:
        if id(value) in self._written.names:
            return self._written.names[id(value)][0]
        imported = self._imported(value)
        if imported is not None:
            return imported
        if isinstance(value, type):
            return self._class(value)
        snapshot = snapshot_of(value)
        if snapshot is not None:
            text = FunctionText(snapshot.source, value.fn, is_compiled=is_kernel(value))
            return self._function(value, text, self._decorator_of(value, snapshot.options))
        if getattr(value, "__triton_builtin__", False) and hasattr(value, "__wrapped__"):
            return self._function(value, text_of_function(value.__wrapped__), "@tl.core.builtin\n")
        if isinstance(value, types.FunctionType):
            return self._function(value, text_of_function(value), "")
        raise CannotWrite(f"it holds a {type(value).__name__}, which cannot be written as source")

    def _imported(self, value: Any) -> str | None:
        """Return the path of a function or class of Python's, torch's or Triton's own."""
        named = value.fn if is_kernel(value) else value
        name = getattr(named, "__name__", "")
        for module in (tl.__name__, triton.__name__, torch.__name__, str(getattr(named, "__module__", ""))):
            if getattr(sys.modules.get(module), name, None) is value and _is_at_hand(module):
                if isinstance(named, types.FunctionType) and not _is_at_hand(named.__globals__.get("__name__", "")):
                    return None  # a library has put it there
                return name if module == "builtins" else f"{self._module(module)}.{name}"
        return None

    def _decorator_of(self, kernel: Any, options: dict[str, Any]) -> str:
        if isinstance(kernel, ConstexprFunction):
            return "@triton.constexpr_function\n"
        is_gluon = getattr(kernel, "is_gluon", bool)()
        module = self._module("triton.experimental.gluon") if is_gluon else "triton"
        given = {name: options[name] for name in _WRITTEN_OPTIONS if options.get(name)}
        arguments = ", ".join(self._keywords(given, self.expression))
        return f"@{module}.jit({arguments})\n" if given else f"@{module}.jit\n"

    def _define(self, value: object, wanted: str, user: str = "") -> str:
        name = self._free_name(wanted, user=user)
        self._written.meanings[name] = ""
        self._written.names[id(value)] = name, value
        return name

    def _class(self, kind: type) -> str:
        members = [name for name, member in vars(kind).items() if is_kernel(member) or is_foreign_function(member)]
        methods = [name for name in members if not name.startswith("_")]
        if issubclass(kind, enum.Enum) and not methods:
            values = self.expression({name: member.value for name, member in kind.__members__.items()})
            mixed_in = next((f", type={base.__name__}" for base in (int, str) if issubclass(kind, base)), "")
            call = f"{self._module('enum')}.Enum({kind.__name__!a}, {values}{mixed_in})"
        elif issubclass(kind, tuple) and hasattr(kind, "_fields") and not methods:
            defaults = tuple(getattr(kind, "_field_defaults", {}).values())
            optional = f", defaults={self.expression(defaults)}" if defaults else ""
            call = f"{self._module('collections')}.namedtuple({kind.__name__!a}, {kind._fields!a}{optional})"
        else:
            raise CannotWrite(f"it needs the class {kind.__qualname__} of {kind.__module__}")
        name = self._define(kind, kind.__name__)
        self._written.definitions.append(f"{name} = {call}")
        return name

    def _function(self, value: object, text: FunctionText, decorator: str) -> str:
        name = self._define(value, text.name, text.source)
        try:
            for module in imports_of(text):
                _require_at_hand(module)
            self._write_signature(text)
            for reference in text.references():
                length, reached = _first_value(reference.value, reference.path)
                if reached is not _ABSENT:
                    new_name = self._global(reference.path[length - 1], reached, text.source)
                    text.replace_reference(reference, length, new_name)
        except CannotWrite as error:
            raise CannotWrite(f"in {text.name}, {error}") from None
        for twin, _ in self._written.names.values():
            # Each config often has its own copy of one hook.
            if not decorator and text.renamed(twin) in self._written.definitions:
                self._written.names[id(value)] = twin, value
                return twin
        self._written.definitions.append(decorator + text.renamed(name))
        return name

    def _write_signature(self, text: FunctionText) -> None:
        """Write by value those defaults and annotations that would not evaluate in the script as they once did."""
        for node, value in text.defaults():
            if not isinstance(node, ast.Constant) and not (text.is_compiled and text.can_evaluate(node)):
                text.replace(node, self.expression(value))
        for node, value in text.annotations():
            if isinstance(node, ast.Constant) or ast.unparse(node) == "tl.constexpr":
                continue
            if isinstance(value, str) or not text.is_compiled:
                text.replace(node, ascii(ast.unparse(node)))
                continue
            written = ascii(getattr(value, "__name__", str(value)))  # this is all that Triton reads of a foreign class
            if isinstance(value, tl.dtype) or _is_at_hand(getattr(value, "__module__", "")):
                with suppress(CannotWrite):
                    written = self.expression(value)
            text.replace(node, written)


def _first_value(value: object, path: tuple[str, ...]) -> tuple[int, object]:
    """Follow a path such as `ops.math.exp` through the modules that a script cannot import, starting at `value`.

    Return how many of its names that takes, and the value there.
    """
    length = 1
    while isinstance(value, types.ModuleType) and length < len(path) and not _can_import(value, path[length:]):
        value = getattr(value, path[length], _ABSENT)
        length += 1
    return length, value


def _can_import(module: types.ModuleType, attributes: tuple[str, ...]) -> bool:
    """Return whether a script that imports the module finds the same under these attributes as the program did."""
    if not _is_at_hand(module.__name__):
        return False
    value: object = module
    for name in attributes:
        value = getattr(value, name, None)
    function = value.fn if is_kernel(value) else value  # type: ignore[attr-defined]
    return not isinstance(function, types.FunctionType) or _is_at_hand(function.__globals__.get("__name__", ""))


def _is_at_hand(module: str) -> bool:
    """Return whether a host with only torch and Triton can import the module."""
    package = module.partition(".")[0]
    return all(map(_is_name, module.split("."))) and package in ("torch", "triton", *sys.stdlib_module_names)


def _require_at_hand(module: str) -> None:
    if not _is_at_hand(module):
        raise CannotWrite(f"it needs the module {module}")


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def keyword_argument(name: str, expression: str) -> str:
    """Return a keyword argument of a call, whatever its name is."""
    return f"{name}={expression}" if _is_name(name) else f"**{{{name!a}: {expression}}}"
