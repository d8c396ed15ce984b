"""Fingerprints: hashes of values and code that are the same in every process, as pickles are not.

Stores are keyed by them. So a new way to tell values apart must add a part only to the values that need it, and leave
all other hashes as they were released.
"""

import copyreg
import dis
import enum
import functools
import hashlib
import inspect
import os
import pathlib
import sys
import types
import weakref
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from triton import Config

from tunepool.protocol.digest import digest
from tunepool.protocol.imports import imported_hashes, imported_names
from tunepool.protocol.ownership import is_local, is_local_function
from tunepool.protocol.payload.code import module_contents
from tunepool.protocol.payload.contents import element_bytes
from tunepool.protocol.payload.operators import is_users_operator, operator_identity, operators_named
from tunepool.protocol.payload.reach import names_used
from tunepool.protocol.payload.views import is_plain_tensor
from tunepool.protocol.releases import extension_hash, file_hash, release_of, releases_of_imports
from tunepool.protocol.triton.kernels import autotuner_identity, take_apart

_PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, type(...), range)
_LRU_CACHE = type(functools.cache(int))
_SINGLEDISPATCH = functools.singledispatch(int).__code__  # type: ignore[attr-defined]
# An array that code reads counts by its elements up to these sizes. Integers are mostly tables, and floats mostly data.
_MOST_FLOATS, _MOST_INTEGERS = 256, 4096
# Bookkeeping that Python keeps in a class, or that differs between runs.
_CLASS_NOISE = frozenset(
    [
        "__dict__",
        "__weakref__",
        "__module__",
        "__doc__",
        "__firstlineno__",
        "__slotnames__",
        "_abc_impl",
        "__dataclass_fields__",
        "__dataclass_params__",
        "__annotate_func__",  # from Python 3.14 on; its closure holds the class's first line
        "__annotations_cache__",
    ]
)


def fingerprint(value: object, *, contents: bool = False, known: Container[str] = ()) -> str:
    """Hash a value, with the user's own code that it reaches and the constants which that code reads.

    Tensors and arrays count by their layout, and with `contents` by their elements too. The releases of the `known`
    packages are left out, for a caller that counts them itself.
    """
    return _Walk(contents, known).visit(value)


@dataclass(frozen=True)
class _Constant:
    """Marks a value that code reads. There the order of a dict counts too, and the elements of a small array."""

    value: object


class _Walk:
    def __init__(self, contents: bool, known: Container[str]) -> None:
        self._contents, self._known = contents, known
        # Holding each object keeps its id from being reused.
        self._seen: dict[int, tuple[object, str]] = {}

    def visit(self, value: Any, is_constant: bool = False) -> str:
        if type(value) is _Constant:
            return self.visit(value.value, is_constant=True)
        if type(value) in _PRIMITIVES:
            return repr(value) + (_library_hash(value) if is_constant else "")
        if id(value) not in self._seen or (is_constant and _is_small_array(value)):
            self._seen[id(value)] = value, "cycle"
            self._seen[id(value)] = value, digest(type(value).__qualname__, *self._describe(value, is_constant))
        return self._seen[id(value)][1]

    def _describe(self, value: Any, is_constant: bool) -> list[str]:
        if type(value) is dict:
            items = [self.visit(item, is_constant) for item in value.items()]
            return ["in this order", *items] if is_constant and not _is_sorted(list(value)) else sorted(items)
        if isinstance(value, set | frozenset):
            return sorted(map(self.visit, value))
        if type(value) in (list, tuple):
            return [self.visit(item, is_constant) for item in value]
        return [self.visit(part) for part in self._parts(value, is_constant)]

    def _parts(self, value: Any, is_constant: bool) -> Any:
        contents = self._contents or (is_constant and _is_small_array(value))
        if isinstance(value, torch.Tensor):
            return _tensor(value, contents)
        if isinstance(value, numpy.ndarray):
            return str(value.dtype), value.shape, value.strides, value.tolist() if contents else None
        if isinstance(value, enum.Enum):
            needs_class = id(type(value)) not in self._seen and _has_users_methods(type(value))
            return value.name, value.value, *([type(value)] if needs_class else [])
        if isinstance(value, types.CodeType):
            return *_without_first_line(value), value.co_names, value.co_varnames
        if (operator := operator_identity(value)) is not None:
            return operator
        if isinstance(value, types.ModuleType):
            if sys.modules.get(value.__name__) is value and not is_local(value.__name__):
                return self._installed(value.__name__)
            return [_constants({name: each for name, each in module_contents(value).items() if name != "__file__"})]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if (kernel := take_apart(value)) is not None:
            return kernel.identity
        return autotuner_identity(value) or _any_object(value, is_constant)

    def _installed(self, module_name: str | None) -> tuple[str, str]:
        return str(module_name), release_of(str(module_name), self._known)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        if _is_librarys(function):
            yield self._installed(function.__module__), function.__qualname__
            return
        if function.__code__ is _SINGLEDISPATCH:  # all else in it is a cache
            yield dict(vars(function)["registry"])
            return
        code, names = function.__code__, names_used(function.__code__)
        keyword_defaults = function.__kwdefaults__ and _constants(function.__kwdefaults__)
        yield code, _Constant(function.__defaults__), keyword_defaults, _constants(vars(function))
        yield _constants({name: function.__globals__[name] for name in sorted(names) if name in function.__globals__})
        package = function.__globals__.get("__package__")
        if imported := imported_hashes(code, package):
            yield imported
        for cell in function.__closure__ or ():
            try:
                yield _Constant(cell.cell_contents)
            except ValueError:
                yield "unassigned"
        if is_local_function(function):
            yield from releases_of_imports(imported_names(code, package)).items()
            yield from filter(None, map(_library_hash, code.co_consts))
            yield from filter(is_users_operator, operators_named(names))

    def _class(self, kind: type) -> tuple[object, ...]:
        if _is_importable(kind):
            return self._installed(kind.__module__), kind.__qualname__
        attributes = {
            name: value if _is_pythons_own(name) else _Constant(value)
            for name, value in vars(kind).items()
            if name not in _CLASS_NOISE
        }
        metaclass = [type(kind)] if is_local(type(kind).__module__) else []
        return kind.__qualname__, kind.__bases__, attributes, *metaclass


def _constants(named: Mapping[Any, object]) -> dict[Any, _Constant]:
    return {name: _Constant(value) for name, value in named.items()}


def _is_pythons_own(attribute: str) -> bool:
    """Python fills these in for dataclasses, enums and named tuples, from what counts already."""
    return (attribute.startswith("_") and attribute.endswith("_")) or attribute == "_field_defaults"


def _is_sorted(keys: list[Any]) -> bool:
    try:
        return keys == sorted(keys)
    except TypeError:
        return False


def _is_small_array(value: object) -> bool:
    if isinstance(value, numpy.ndarray):
        return value.size <= (_MOST_FLOATS if value.dtype.kind in "fc" else _MOST_INTEGERS)
    if isinstance(value, torch.Tensor) and is_plain_tensor(value) and not isinstance(value, torch.nn.Parameter):
        return value.numel() <= (_MOST_FLOATS if value.is_floating_point() or value.is_complex() else _MOST_INTEGERS)
    return False


def _tensor(tensor: torch.Tensor, contents: bool) -> Iterator[object]:
    yield str(tensor.dtype), tuple(tensor.shape), str(tensor.layout), tensor.device.type
    if tensor.layout is torch.strided:
        yield tensor.stride(), tensor.storage_offset() * tensor.element_size() % 16
    if contents:
        yield hashlib.sha256(element_bytes(tensor)).hexdigest()


def _library_hash(value: object) -> str:
    """Return the hash of the shared library that a path names, which code may load with ctypes. Else return ""."""
    if isinstance(value, str | pathlib.PurePath) and str(value).endswith(".so") and os.path.isfile(value):
        return file_hash(str(value))
    return ""


def _without_first_line(code: types.CodeType) -> tuple[object, tuple[object, ...]]:
    """Return the instructions and constants. From Python 3.13 on, a class's body begins by storing its line number."""
    if "__firstlineno__" not in code.co_names or code.co_flags & inspect.CO_NEWLOCALS:
        return code.co_code, code.co_consts
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    del steps[next(n for n, step in enumerate(steps) if step.argval == "__firstlineno__") - 1]
    # By their values, since the line number shifts the positions of the other constants.
    return [(step.opname, step.argval) for step in steps], ()


def _is_importable(value: Any) -> bool:
    return value.__module__ in sys.modules and not is_local(value.__module__) and "<" not in value.__qualname__


def _is_librarys(function: Any) -> bool:
    """Return whether it is what its name says. `functools.wraps` gives a wrapper the name of a library's function."""
    if not all(hasattr(function, name) for name in ("__module__", "__qualname__")) or not _is_importable(function):
        return False
    if isinstance(function, types.FunctionType) and is_local_function(function):
        return False
    if "__wrapped__" not in vars(function):
        return True
    named: Any = sys.modules[function.__module__]
    for name in function.__qualname__.split("."):
        named = getattr(named, name, None)
    return inspect.unwrap(getattr(named, "__func__", named), stop=lambda each: each is function) is function


def _has_users_methods(kind: type) -> bool:
    attributes = (value for base in kind.__mro__ if is_local(base.__module__) for value in vars(base).values())
    for value in attributes:
        functions = (getattr(value, name, None) for name in ("__func__", "fget", "func", "__wrapped__"))
        if any(isinstance(each, types.FunctionType) and is_local_function(each) for each in (value, *functions)):
            return True
    return False


def _any_object(value: Any, is_constant: bool) -> tuple[object, ...]:
    """Take apart any other object, as pickle would."""
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, types.MethodType):
        is_users = isinstance(value.__func__, types.FunctionType) and is_local_function(value.__func__)
        return value.__func__, _Constant(value.__self__) if is_users else value.__self__
    if isinstance(value, types.MappingProxyType):
        return (_Constant(dict(value)) if is_constant else dict(value),)
    if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):  # a cache
        return (type(value),)
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes and (isinstance(value, _LRU_CACHE) or _is_librarys_wrapper(value)):
        return type(value), value.__wrapped__
    if isinstance(value, types.BuiltinFunctionType) and (built := extension_hash(value.__module__)):
        return value.__name__, built
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:  # only cloudpickle can send it: a standard stream, a weak set, a descriptor
        return (type(value),)
    if isinstance(reduced, str):
        return (type(value), _constants(attributes)) if "__wrapped__" in attributes else (reduced,)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if (is_constant or _is_users_callable(value)) and not isinstance(value, Config):
        parts[1:] = map(_state_as_constants, parts[1:])
        parts += filter(None, [_library_hash(value)])
    return tuple(parts)


def _is_librarys_wrapper(value: Any) -> bool:
    return not is_local(type(value).__module__) and _is_librarys(value)


def _is_users_callable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return isinstance(value.func, types.FunctionType) and is_local_function(value.func)
    return callable(value) and is_local(type(value).__module__)


def _state_as_constants(state: Any) -> object:
    """Mark a part of what `__reduce__` returns. Its dicts are of attributes or keywords, whose order means nothing."""
    if type(state) is dict:
        return _constants(state)
    if type(state) is tuple:
        return tuple(_constants(each) if type(each) is dict else _Constant(each) for each in state)
    return _Constant(state)
