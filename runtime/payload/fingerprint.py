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
import itertools
import os
import re
import sys
import types
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import distributions
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch
from triton import Config

from tunepool.protocol.tags import TAGS
from tunepool.protocol.types import digest
from tunepool.runtime.payload.code import is_users_operator, module_contents, operator_identity, operators_named
from tunepool.runtime.payload.tensors import element_bytes, is_plain_tensor
from tunepool.runtime.payload.user_code import (
    imported_hashes,
    imported_names,
    is_installed,
    is_local,
    is_local_function,
    is_local_name,
    names_used,
    specs_along,
)
from tunepool.runtime.triton.kernels import autotuner_identity, take_apart

_PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, type(...), range)
_LRU_CACHE = type(functools.cache(int))
_SINGLEDISPATCH = functools.singledispatch(int).__code__  # type: ignore[attr-defined]
# An array that code reads counts by its elements up to these sizes. Integers are mostly tables, and floats mostly data.
_MOST_FLOATS, _MOST_INTEGERS = 256, 4096
_MODULES_STATE = "_parameters", "_buffers", "_modules"  # of a `torch.nn.Module`, whose weights are data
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
    has_order: bool = True


class _Walk:
    def __init__(self, contents: bool, known: Container[str]) -> None:
        self._contents, self._known = contents, known
        # Holding each object keeps its id from being reused.
        self._seen: dict[int, tuple[object, str]] = {}

    def visit(self, value: Any, is_constant: bool = False, has_order: bool = True) -> str:
        if type(value) is _Constant:
            return self.visit(value.value, is_constant=True, has_order=value.has_order)
        if type(value) in _PRIMITIVES:
            return repr(value) + (library_hash(value) if is_constant else "")
        if id(value) not in self._seen or (is_constant and _is_small_array(value)):
            self._seen[id(value)] = value, "cycle"
            self._seen[id(value)] = value, digest(_stored_name(type(value))[1], *self._describe(value, is_constant))
        found = self._seen[id(value)][1]
        if is_constant and has_order and _is_unsorted_dict(value):
            return digest(found, "in this order", *map(self.visit, value))
        return found

    def _describe(self, value: Any, is_constant: bool) -> list[str]:
        if type(value) is dict:
            return sorted(self.visit(item, is_constant) for item in value.items())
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
            return self._member(value)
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

    def _library_name(self, definition: Any) -> tuple[object, ...]:
        module, name = _stored_name(definition)
        return self._installed(module), name

    def _member(self, member: enum.Enum) -> Iterator[object]:
        yield from (member.name, _Constant(member.value))
        if attributes := {name: value for name, value in vars(member).items() if not _is_pythons_own(name)}:
            yield _constants(attributes)
        if id(type(member)) not in self._seen and _has_users_attributes(type(member)):
            yield type(member)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        if _is_librarys(function):
            yield self._library_name(function)
            return
        if function.__code__ is _SINGLEDISPATCH:  # its closure is a cache
            yield dict(vars(function)["registry"]), *_added_attributes(function, vars(functools.singledispatch(int)))
            return
        code, names = function.__code__, names_used(function.__code__)
        keyword_defaults = function.__kwdefaults__ and _constants(function.__kwdefaults__)
        yield code, _Constant(function.__defaults__), keyword_defaults, _constants(vars(function))
        read = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        tables = {name for name, value in read.items() if _is_unsorted_dict(value) and is_only_looked_up(name, code)}
        yield {name: _Constant(value, has_order=name not in tables) for name, value in read.items()}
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
            folder = os.path.dirname(code.co_filename)
            for text in (constant for constant in code.co_consts if isinstance(constant, str)):
                if library := library_hash(text) or library_hash(f"{folder}/{text}"):
                    yield library
            yield from filter(is_users_operator, operators_named(names))

    def _class(self, kind: type) -> tuple[object, ...]:
        if _is_librarys(kind):
            return self._library_name(kind)
        attributes = {
            name: value if _is_pythons_own(name) else _Constant(value)
            for name, value in vars(kind).items()
            if name not in _CLASS_NOISE
        }
        if issubclass(kind, enum.Flag):  # it notes there each combination that has been made
            attributes["_value2member_map_"] = {member.value: member for member in kind.__members__.values()}
        metaclass = [type(kind)] if is_local(type(kind).__module__) else []
        return kind.__qualname__, kind.__bases__, attributes, *metaclass


def _stored_name(definition: Any) -> tuple[str, str]:
    """Return the module and name by which a class or function counts. One of tunepool's own counts by its tag."""
    tag = TAGS.get(f"{definition.__module__}.{definition.__qualname__}")
    if tag is None:
        return definition.__module__, definition.__qualname__
    module, name = tag.split(":")
    return f"tunepool.{module}", name


def _constants(named: Mapping[Any, object]) -> dict[Any, _Constant]:
    return {name: _Constant(value) for name, value in named.items()}


def _is_pythons_own(attribute: str) -> bool:
    """Python fills these in for dataclasses, enums and named tuples, from what counts already."""
    return (attribute.startswith("_") and attribute.endswith("_")) or attribute == "_field_defaults"


def _is_unsorted_dict(value: object) -> bool:
    try:
        return type(value) is dict and list(value) != sorted(value)
    except TypeError:
        return True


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


def _has_users_attributes(kind: type[enum.Enum]) -> bool:
    """Return whether the user has given an enum more than its members, such as a method."""
    for base in filter(lambda base: is_local(base.__module__), kind.__mro__):
        for name, value in vars(base).items():
            if _is_users_callable(getattr(value, "__func__", value)):
                return True
            if not _is_pythons_own(name) and name not in kind.__members__:
                return True
    return False


def _added_attributes(wrapper: Any, usual: Container[str]) -> list[object]:
    """Return the attributes that the user has set on one of functools' wrappers, if there are any."""
    added = {name: value for name, value in vars(wrapper).items() if name not in usual and not _is_pythons_own(name)}
    return [_constants(added)] if added else []


def _any_object(value: Any, is_constant: bool) -> tuple[object, ...]:
    """Take apart any other object, as pickle would."""
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        is_plain = type(value) is property and value.fdel is None
        return (value.fget, value.fset) if is_plain else (value.fget, value.fset, value.fdel, type(value))
    if isinstance(value, types.MethodType):
        return value.__func__, _Constant(value.__self__) if _is_users_callable(value) else value.__self__
    if isinstance(value, types.MappingProxyType):
        return (_Constant(dict(value)) if is_constant else dict(value),)
    if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):  # a cache
        return (type(value),)
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes and (isinstance(value, _LRU_CACHE) or _is_librarys_wrapper(value)):
        added = _added_attributes(value, vars(functools.cache(int))) if isinstance(value, _LRU_CACHE) else []
        return type(value), value.__wrapped__, *added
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
        parts += filter(None, [library_hash(value)])
    return tuple(parts)


def _is_librarys_wrapper(value: Any) -> bool:
    return not is_local(type(value).__module__) and _is_librarys(value)


def _is_users_callable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_users_callable(value.func)
    if isinstance(value, types.MethodType | _LRU_CACHE):
        return _is_users_callable(value.__func__ if isinstance(value, types.MethodType) else value.__wrapped__)
    if isinstance(value, types.FunctionType):
        return is_local_function(value)
    return callable(value) and is_local(type(value).__module__)


def _state_as_constants(state: Any) -> object:
    """Mark a part of what `__reduce__` returns. Its dicts are of attributes or keywords, whose order means nothing."""
    if type(state) is dict:
        return {name: value if name in _MODULES_STATE else _Constant(value) for name, value in state.items()}
    if type(state) is tuple:
        return tuple(_constants(each) if type(each) is dict else _Constant(each) for each in state)
    return _Constant(state)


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


_LARGEST_READ = 64 << 20  # a larger file counts by its size and time, since every process would have to hash it
_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_CODE_SUFFIXES = (".py", ".so")
_hashes: "weakref.WeakKeyDictionary[types.ModuleType, str]" = weakref.WeakKeyDictionary()


def release_of(module_name: str, known: Container[str] = ()) -> str:
    """Return text that changes when an imported module is upgraded or rebuilt.

    The releases of the `known` packages count elsewhere, and are left out.
    """
    top = module_name.partition(".")[0]
    if top == "tunepool":  # stored results outlast its upgrades
        return ""
    version = str(getattr(sys.modules.get(top), "__version__", ""))
    if not _is_third_party(top):
        return version
    if not version:
        return _unversioned_release(module_name, known) + extension_hash(module_name)
    return version + ("" if top in known else _local_build(sys.modules[top])) + extension_hash(module_name)


def extension_hash(module_name: str | None) -> str:
    """Return the hash of an imported extension's file, which can be rebuilt under the same version. Else return ""."""
    file = getattr(sys.modules.get(str(module_name)), "__dict__", {}).get("__file__") or ""
    is_extension = file.endswith(tuple(EXTENSION_SUFFIXES))
    return file_hash(file) if is_extension and _is_third_party(str(module_name).partition(".")[0]) else ""


def releases_of_imports(names: Iterable[str]) -> dict[str, str]:
    """Return the releases of the packages and extensions among these names, whether or not they are imported yet."""
    found = {}
    for name in names:
        if (top := name.partition(".")[0]) == "tunepool" or top in sys.stdlib_module_names:
            continue
        for spec in specs_along(name):
            if spec.origin is None:  # a namespace package has no release of its own
                continue
            if is_installed(spec.origin) or not is_local_name(top):
                found[spec.name] = _package_hash(spec.name, spec.origin)
                break
            if spec.origin.endswith(tuple(EXTENSION_SUFFIXES)):
                found[spec.name] = file_hash(spec.origin)
    return found


def library_hash(value: object) -> str:
    """Return the hash of the shared library that a path names, which code may load with ctypes. Else return ""."""
    if isinstance(value, str | PurePath) and _LIBRARY.search(str(value)) and os.path.isfile(value):
        return file_hash(str(value))
    return ""


def file_hash(path: str | Path) -> str:
    try:
        status = os.stat(path)
    except FileNotFoundError:  # a build folder may be removed once its extension is loaded
        return "removed"
    if status.st_size > _LARGEST_READ:
        return digest(str(status.st_size), str(int(status.st_mtime)))
    return _content_hash(str(path), status.st_size, status.st_ctime_ns)


@functools.cache
def _content_hash(path: str, size: int, changed_at: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _is_third_party(top: str) -> bool:
    return is_local_name(top) and top not in sys.stdlib_module_names


@functools.cache
def _local_build(package: types.ModuleType) -> str:
    """Hash the package's extensions unless it has come from an index, since a rebuild keeps its version."""
    file = Path(getattr(package, "__file__", None) or "")
    if not file.name.startswith("__init__."):
        return ""
    site, folder = file.parents[1], file.parent.name
    # Mostly the distribution is named like its package, which spares reading all the others.
    for distribution in itertools.chain(distributions(name=folder, path=[str(site)]), distributions(path=[str(site)])):
        if f"\n{folder}/" in "\n" + (distribution.read_text("RECORD") or ""):
            is_condas = (distribution.read_text("INSTALLER") or "").strip() == "conda"
            if is_condas or distribution.read_text("direct_url.json") is None:
                return ""
            files = [site / each for each in distribution.files or ()]
            break
    else:
        files = list(file.parent.rglob("*"))
    hashes = [file_hash(each) for each in sorted(files) if _LIBRARY.search(each.name)]
    return digest(*hashes) if hashes else ""


def _unversioned_release(module_name: str, known: Container[str]) -> str:
    """Go down through any namespace packages, such as `nvidia`, to the package that is released as one."""
    parts = module_name.split(".")
    for name in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        if name in known:
            return ""
        module = sys.modules.get(name)
        if isinstance(module, types.ModuleType) and (file := vars(module).get("__file__")):
            if module not in _hashes:
                _hashes[module] = str(getattr(module, "__version__", "")) or _package_hash(name, file)
            return _hashes[module]
    return ""


def _package_hash(name: str, file: str) -> str:
    """Hash what pip has recorded of the package, or without such a record its code itself."""
    location = Path(file).parent if Path(file).name.startswith("__init__.") else Path(file)
    if location.is_file():
        return file_hash(location)
    for distribution in distributions(name=name, path=[str(location.parents[name.count(".")])]):
        lines = (distribution.read_text("RECORD") or "").splitlines()
        # Bytecode and scripts are recorded too, and differ between hosts.
        if own := [line for line in lines if line.startswith(name.replace(".", "/") + "/") and ".pyc," not in line]:
            return digest(distribution.version, *sorted(own))
    files = sorted(path for path in location.rglob("*") if path.suffix in _CODE_SUFFIXES and path.is_file())
    return digest(*(f"{path.relative_to(location)} {file_hash(path)}" for path in files))
