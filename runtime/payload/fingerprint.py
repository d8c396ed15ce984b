"""A fingerprint is a hash of a value and its code that is the same in every process, as a pickle is not.

Stores are keyed by fingerprints. So a new way to tell values apart must add a part only to the values that need it, and
leave all other hashes as they were released. The order of the parts and the types that hold them count too.

The user's own code counts by its bytecode. Installed code counts by its name and by its package's release.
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
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import distributions
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch
from triton import Config

from tunepool.protocol.tags import TAGS, tag_of
from tunepool.protocol.types import digest
from tunepool.runtime.payload.code import (
    LRU_CACHE_TYPE,
    is_users_operator,
    module_contents,
    operator_identity,
    operators_named,
)
from tunepool.runtime.payload.tensors import device_type_of, element_bytes, is_plain_tensor
from tunepool.runtime.payload.user_code import (
    JUMPS,
    imported_hashes,
    imported_names,
    instructions_of,
    is_function_code,
    is_installed,
    is_local,
    is_local_function,
    is_local_name,
    is_third_party,
    names_used,
    specs_along,
)
from tunepool.runtime.triton.kernels import autotuner_identity, snapshot_of

_PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, type(...), range)
_SINGLEDISPATCH = functools.singledispatch(int).__code__  # type: ignore[attr-defined]
# An array that code reads counts by its elements up to these sizes. Integers are mostly tables, and floats mostly data.
_MOST_FLOATS = 256
_MOST_INTEGERS = 4096
# A `torch.nn.Module` keeps its weights under these names. They are data, and not constants.
_TORCH_MODULE_STATE = ("_parameters", "_buffers", "_modules")
# These attributes of a class are Python's own bookkeeping, or differ between runs.
_IGNORED_CLASS_ATTRIBUTES = frozenset(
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
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")

_LARGEST_HASHED_FILE = 64 << 20  # a larger file counts by its size and time, since every process would have to read it
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_CODE_SUFFIXES = (".py", ".so")

_releases: "weakref.WeakKeyDictionary[types.ModuleType, str]" = weakref.WeakKeyDictionary()
_pinned: dict[tuple[int, bool], str] = {}  # by the object's id, and whether contents count


def fingerprint(value: object, *, contents: bool = False, known: Container[str] = ()) -> str:
    """Hash a value, with the user's own code that it reaches and the constants which that code reads.

    Tensors and arrays count by their layout, and with `contents` by their elements too. The releases of the `known`
    packages are left out, for a caller that counts them itself.
    """
    return _Walk(contents, known).visit(value)


def pin(copy: object, original: str, *, contents: bool) -> None:
    """Give an unpickled object the fingerprint of its original, for as long as it lives.

    A fingerprint covers more than a pickle holds, such as the unused parts of the user's modules.
    """
    with suppress(TypeError):  # without weak references, nothing would say when its id is free again
        weakref.finalize(copy, _pinned.pop, (id(copy), contents), None)
        _pinned[id(copy), contents] = original


@dataclass(frozen=True)
class _Constant:
    """A _Constant marks a value that code reads. A dict's order and a small array's elements then count too."""

    value: object
    has_order: bool = True


class _Walk:
    """A _Walk takes one value apart, and hashes each object in it once."""

    def __init__(self, contents: bool, known: Container[str]) -> None:
        self._contents = contents
        self._known = known
        # Each object and its hash, by id. Holding the object keeps its id from being reused.
        self._seen: dict[int, tuple[object, str]] = {}

    def visit(self, value: Any, is_constant: bool = False, has_order: bool = True) -> str:
        """Return the hash of a value, or its repr if it is a primitive."""
        if type(value) is _Constant:
            return self.visit(value.value, is_constant=True, has_order=value.has_order)
        if type(value) in _PRIMITIVES:
            return repr(value) + (_shared_library_hash(value) if is_constant else "")
        if _pinned and (id(value), self._contents) in _pinned:
            return _pinned[id(value), self._contents]
        if id(value) not in self._seen or (is_constant and _is_small_array(value)):
            self._seen[id(value)] = value, "cycle"
            _, type_name = stored_name(type(value))
            self._seen[id(value)] = value, digest(type_name, *self._hashes_of_parts(value, is_constant))
        _, found = self._seen[id(value)]
        if is_constant and has_order and _is_unsorted_dict(value):
            return digest(found, "in this order", *map(self.visit, value))
        return found

    def _hashes_of_parts(self, value: Any, is_constant: bool) -> list[str]:
        if type(value) is dict:
            return sorted(self.visit(item, is_constant) for item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self.visit, value))
        if type(value) in (list, tuple):
            return [self.visit(item, is_constant) for item in value]
        return [self.visit(part) for part in self._parts(value, is_constant)]

    def _parts(self, value: Any, is_constant: bool) -> Any:
        """Return an iterable of the values that identify an object that is not a plain container."""
        contents = self._contents or (is_constant and _is_small_array(value))
        if isinstance(value, torch.Tensor):
            return _tensor_parts(value, contents)
        if isinstance(value, numpy.ndarray):
            elements = value.tolist() if contents else None
            return str(value.dtype), value.shape, value.strides, elements
        if isinstance(value, enum.Enum):
            return self._enum_member_parts(value)
        if isinstance(value, types.CodeType):
            return *_without_first_line(value), value.co_names, value.co_varnames
        operator = operator_identity(value)
        if operator is not None:
            return operator
        if isinstance(value, types.ModuleType):
            return self._module_parts(value)
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        kernel = snapshot_of(value)
        if kernel is not None:
            return kernel.identity
        return autotuner_identity(value) or _object_parts(value, is_constant)

    def _module_parts(self, module: types.ModuleType) -> Sequence[object]:
        if sys.modules.get(module.__name__) is module and not is_local(module.__name__):
            return self._name_and_release(module.__name__)
        contents = module_contents(module)
        contents.pop("__file__", None)
        return [_constants(contents)]

    def _name_and_release(self, module_name: str | None) -> tuple[str, str]:
        return str(module_name), _release_of(str(module_name), self._known)

    def _library_name(self, definition: Any) -> tuple[object, ...]:
        """Return the parts of an installed class or function."""
        module, name = stored_name(definition)
        return self._name_and_release(module), name

    def _enum_member_parts(self, member: enum.Enum) -> Iterator[object]:
        yield member.name
        yield _Constant(member.value)
        attributes = {name: value for name, value in vars(member).items() if not _is_pythons_own(name)}
        if attributes:
            yield _constants(attributes)
        if id(type(member)) not in self._seen and _has_users_attributes(type(member)):
            yield type(member)

    def _function_parts(self, function: types.FunctionType) -> Iterator[object]:
        if _counts_by_name(function):
            yield self._library_name(function)
            return
        if function.__code__ is _SINGLEDISPATCH:  # its closure is a cache
            registry = dict(vars(function)["registry"])
            yield registry, *_added_attributes(function, vars(functools.singledispatch(int)))
            return
        code = function.__code__
        names = names_used(code)
        keyword_defaults = function.__kwdefaults__ and _constants(function.__kwdefaults__)
        yield code, _Constant(function.__defaults__), keyword_defaults, _constants(vars(function))
        yield _globals_read(function, names)
        package = function.__globals__.get("__package__")
        imported = imported_hashes(code, package)
        if imported:
            yield imported
        for cell in function.__closure__ or ():
            try:
                yield _Constant(cell.cell_contents)
            except ValueError:
                yield "unassigned"
        if is_local_function(function):
            yield from _releases_of_imports(imported_names(code, package)).items()
            yield from _shared_libraries_named(code)
            yield from filter(is_users_operator, operators_named(names))

    def _class_parts(self, kind: type) -> tuple[object, ...]:
        if _counts_by_name(kind):
            return self._library_name(kind)
        attributes = {
            name: value if _is_pythons_own(name) else _Constant(value)
            for name, value in vars(kind).items()
            if name not in _IGNORED_CLASS_ATTRIBUTES
        }
        if issubclass(kind, enum.Flag):  # a Flag class adds each combination that is made to this map
            attributes["_value2member_map_"] = {member.value: member for member in kind.__members__.values()}
        parts = kind.__qualname__, kind.__bases__, attributes
        metaclass = type(kind)
        return (*parts, metaclass) if is_local(metaclass.__module__) else parts


def stored_name(definition: Any) -> tuple[str, str]:
    """Return the module and name by which a class or function counts. One of tunepool's own counts by its tag."""
    module = definition.__module__
    name = definition.__qualname__
    # Every visited value comes through here for its type, so the usual case is one lookup.
    tag = tag_of(definition) if "." in name else TAGS.get(f"{module}.{name}")
    if tag is None:
        return module, name
    module, name = tag.split(":")
    return f"tunepool.{module}", name


def _globals_read(function: types.FunctionType, names: Iterable[str]) -> dict[str, _Constant]:
    """Return the function's globals that have these names. The order of a mere lookup table does not count."""
    read = {}
    for name in sorted(names):
        if name in function.__globals__:
            value = function.__globals__[name]
            is_table = _is_unsorted_dict(value) and _is_only_looked_up(name, function.__code__)
            read[name] = _Constant(value, has_order=not is_table)
    return read


def _constants(named: Mapping[Any, object]) -> dict[Any, _Constant]:
    return {name: _Constant(value) for name, value in named.items()}


def _is_pythons_own(attribute: str) -> bool:
    """Return whether Python adds this attribute to a dataclass, enum or named tuple, from what counts already."""
    return (attribute.startswith("_") and attribute.endswith("_")) or attribute == "_field_defaults"


def _is_unsorted_dict(value: object) -> bool:
    try:
        return type(value) is dict and list(value) != sorted(value)
    except TypeError:
        return True


def _is_small_array(value: object) -> bool:
    """Return whether the value is a tensor or array that is small enough to count by its elements."""
    if isinstance(value, numpy.ndarray):
        return value.size <= (_MOST_FLOATS if value.dtype.kind in "fc" else _MOST_INTEGERS)
    if isinstance(value, torch.Tensor) and is_plain_tensor(value) and not isinstance(value, torch.nn.Parameter):
        return value.numel() <= (_MOST_FLOATS if value.is_floating_point() or value.is_complex() else _MOST_INTEGERS)
    return False


def _tensor_parts(tensor: torch.Tensor, contents: bool) -> Iterator[object]:
    yield str(tensor.dtype), tuple(tensor.shape), str(tensor.layout), device_type_of(tensor)
    if tensor.layout is torch.strided:
        yield tensor.stride(), tensor.storage_offset() * tensor.element_size() % 16
    if contents:
        yield hashlib.sha256(element_bytes(tensor)).hexdigest()


def _without_first_line(code: types.CodeType) -> tuple[object, tuple[object, ...]]:
    """Return the instructions and constants. From Python 3.13 on, a class's body begins by storing its line number."""
    if "__firstlineno__" not in code.co_names or is_function_code(code):
        return code.co_code, code.co_consts
    instructions = instructions_of(code)
    store = next(
        position for position, instruction in enumerate(instructions) if instruction.argval == "__firstlineno__"
    )
    del instructions[store - 1]  # this one loads the line number
    # Arguments count by their values, since the line number shifts the positions of the other constants.
    return [(instruction.opname, instruction.argval) for instruction in instructions], ()


def _is_importable(value: Any) -> bool:
    return value.__module__ in sys.modules and not is_local(value.__module__) and "<" not in value.__qualname__


def _counts_by_name(function: Any) -> bool:
    """Return whether a class or function is the installed one that its name says.

    `functools.wraps` can give the user's wrapper the name of an installed function.
    """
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
    for base in kind.__mro__:
        if not is_local(base.__module__):
            continue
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


def _object_parts(value: Any, is_constant: bool) -> tuple[object, ...]:
    """Return the parts of any other object."""
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        if type(value) is property and value.fdel is None:
            return value.fget, value.fset
        return value.fget, value.fset, value.fdel, type(value)
    if isinstance(value, types.MethodType):
        instance = _Constant(value.__self__) if _is_users_callable(value) else value.__self__
        return value.__func__, instance
    if isinstance(value, types.MappingProxyType):
        return (_Constant(dict(value)) if is_constant else dict(value),)
    if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):  # it is taken to be a cache
        return (type(value),)
    if "__wrapped__" in getattr(value, "__dict__", {}):
        if isinstance(value, LRU_CACHE_TYPE):
            return type(value), value.__wrapped__, *_added_attributes(value, vars(functools.cache(int)))
        if _is_library_wrapper(value):
            return type(value), value.__wrapped__
    if isinstance(value, types.BuiltinFunctionType):
        extension = _extension_hash(value.__module__)
        if extension:
            return value.__name__, extension
    return _pickled_parts(value, is_constant)


def _pickled_parts(value: Any, is_constant: bool) -> tuple[object, ...]:
    """Return the parts of an object that pickle would save."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:  # only cloudpickle can send it: a standard stream, a weak set, a descriptor
        return (type(value),)
    if isinstance(reduced, str):  # pickle would save only its name, which a wrapper may have copied
        attributes = getattr(value, "__dict__", {})
        return (type(value), _constants(attributes)) if "__wrapped__" in attributes else (reduced,)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if (is_constant or _is_users_callable(value)) and not isinstance(value, Config):
        parts[1:] = map(_state_as_constants, parts[1:])
        library = _shared_library_hash(value)
        if library:
            parts.append(library)
    return tuple(parts)


def _is_library_wrapper(value: Any) -> bool:
    """Return whether the value is an installed decorator's object around an installed function."""
    return not is_local(type(value).__module__) and _counts_by_name(value)


def _is_users_callable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_users_callable(value.func)
    if isinstance(value, types.MethodType):
        return _is_users_callable(value.__func__)
    if isinstance(value, LRU_CACHE_TYPE):
        return _is_users_callable(value.__wrapped__)
    if isinstance(value, types.FunctionType):
        return is_local_function(value)
    return callable(value) and is_local(type(value).__module__)


def _state_as_constants(state: Any) -> object:
    """Mark a part of what `__reduce__` returns. Its dicts are of attributes or keywords, whose order means nothing."""
    if type(state) is dict:
        return {name: value if name in _TORCH_MODULE_STATE else _Constant(value) for name, value in state.items()}
    if type(state) is tuple:
        return tuple(_constants(each) if type(each) is dict else _Constant(each) for each in state)
    return _Constant(state)


# Telling from a function's bytecode which globals it uses only as lookup tables.


def _is_only_looked_up(name: str, code: types.CodeType) -> bool:
    """Return whether the code uses a global only as `name[key]`, `name.get(key)` or `key in name`.

    Such code cannot see the order of a dict.
    """
    return all(map(_is_lookup, _after_each_load(name, code)))


def _after_each_load(name: str, code: types.CodeType) -> Iterator[Sequence[dis.Instruction]]:
    """Yield the instructions that follow each load of a global, in the code and in any code nested in it."""
    instructions = instructions_of(code)
    for position, instruction in enumerate(instructions):
        if instruction.opname in _LOADS_OF_GLOBALS and instruction.argval == name:
            yield instructions[position + 1 :]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _after_each_load(name, constant)


def _is_lookup(instructions: Sequence[dis.Instruction]) -> bool:
    """Return whether these instructions use the value on top of the stack for a lookup."""
    if instructions[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(instructions[0].argval == "get")
    above = 0  # how many values lie above it on the stack
    for instruction in instructions:
        if (above == 0 and instruction.opname == "CONTAINS_OP") or (above == 1 and _is_subscript(instruction)):
            return True
        above += dis.stack_effect(instruction.opcode, instruction.arg)
        if above < 1 or instruction.opcode in JUMPS:
            break
    return False


def _is_subscript(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":  # from Python 3.14 on, a subscript is one of these
        return instruction.argrepr == "[]"
    return instruction.opname == "BINARY_SUBSCR"


# Telling one release or build of installed code from another.


def _release_of(module_name: str, known: Container[str] = ()) -> str:
    """Return text that changes when an imported module is upgraded or rebuilt.

    The releases of the `known` packages count elsewhere, and are left out.
    """
    top = module_name.partition(".")[0]
    if top == "tunepool":  # stored results outlast its upgrades
        return ""
    version = str(getattr(sys.modules.get(top), "__version__", ""))
    if not is_third_party(top):
        return version
    if not version:
        return _unversioned_release(module_name, known) + _extension_hash(module_name)
    local_build = "" if top in known else _local_build_hash(sys.modules[top])
    return version + local_build + _extension_hash(module_name)


def _extension_hash(module_name: str | None) -> str:
    """Return the hash of an imported extension's file, which can be rebuilt under the same version. Else return ""."""
    file = getattr(sys.modules.get(str(module_name)), "__dict__", {}).get("__file__") or ""
    is_extension = file.endswith(tuple(EXTENSION_SUFFIXES))
    return _file_hash(file) if is_extension and is_third_party(str(module_name)) else ""


def _releases_of_imports(names: Iterable[str]) -> dict[str, str]:
    """Return the releases of the packages and extensions among these names, whether or not they are imported yet."""
    found = {}
    for name in names:
        top = name.partition(".")[0]
        if top == "tunepool" or top in sys.stdlib_module_names:
            continue
        for spec in specs_along(name):
            if spec.origin is None:  # a namespace package has no release of its own
                continue
            if is_installed(spec.origin) or not is_local_name(top):
                found[spec.name] = _package_hash(spec.name, spec.origin)
                break
            if spec.origin.endswith(tuple(EXTENSION_SUFFIXES)):
                found[spec.name] = _file_hash(spec.origin)
    return found


def _shared_library_hash(value: object) -> str:
    """Return the hash of the shared library that a path names, which code may load with ctypes. Else return ""."""
    if isinstance(value, str | PurePath) and _SHARED_LIBRARY.search(str(value)) and os.path.isfile(value):
        return _file_hash(str(value))
    return ""


def _shared_libraries_named(code: types.CodeType) -> Iterator[str]:
    """Yield the hash of each shared library that a string in the code names, by itself or beside the code's file."""
    folder = os.path.dirname(code.co_filename)
    for constant in code.co_consts:
        if isinstance(constant, str):
            library = _shared_library_hash(constant) or _shared_library_hash(f"{folder}/{constant}")
            if library:
                yield library


def _file_hash(path: str | Path) -> str:
    try:
        status = os.stat(path)
    except FileNotFoundError:  # a build folder may be removed once its extension is loaded
        return "removed"
    if status.st_size > _LARGEST_HASHED_FILE:
        return digest(str(status.st_size), str(int(status.st_mtime)))
    return _content_hash(str(path), status.st_size, status.st_ctime_ns)


@functools.cache
def _content_hash(path: str, size: int, changed_at: int) -> str:
    """Hash a file. `size` and `changed_at` serve only as parts of the cache's key."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@functools.cache
def _local_build_hash(package: types.ModuleType) -> str:
    """Hash the extensions of a package that was built here, since a rebuild keeps its version. Else return ""."""
    file = Path(getattr(package, "__file__", None) or "")
    if not file.name.startswith("__init__."):
        return ""
    files = _locally_built_files(file.parent)
    hashes = [_file_hash(path) for path in sorted(files) if _SHARED_LIBRARY.search(path.name)]
    return digest(*hashes) if hashes else ""


def _locally_built_files(folder: Path) -> list[Path]:
    """Return the files that were installed with the package in a folder, or none if it came from an index or conda."""
    site = folder.parent
    # A distribution is mostly named like its package, which spares reading all the others.
    likely = distributions(name=folder.name, path=[str(site)])
    for distribution in itertools.chain(likely, distributions(path=[str(site)])):
        record = distribution.read_text("RECORD") or ""
        if f"\n{folder.name}/" in f"\n{record}":
            is_from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
            if is_from_conda or distribution.read_text("direct_url.json") is None:
                return []
            return [site / path for path in distribution.files or ()]
    return list(folder.rglob("*"))


def _unversioned_release(module_name: str, known: Container[str]) -> str:
    """Return the release of a module whose top package has no `__version__`.

    This goes down through any namespace packages, such as `nvidia`, to the package that is released as one.
    """
    parts = module_name.split(".")
    for count in range(1, len(parts) + 1):
        name = ".".join(parts[:count])
        if name in known:
            return ""
        module = sys.modules.get(name)
        if isinstance(module, types.ModuleType) and vars(module).get("__file__"):
            if module not in _releases:
                version = str(getattr(module, "__version__", ""))
                _releases[module] = version or _package_hash(name, str(module.__file__))
            return _releases[module]
    return ""


def _package_hash(name: str, file: str) -> str:
    """Hash what pip has recorded of the package, or without such a record its code itself."""
    location = Path(file).parent if Path(file).name.startswith("__init__.") else Path(file)
    if location.is_file():
        return _file_hash(location)
    site = location.parents[name.count(".")]
    folder = name.replace(".", "/") + "/"
    for distribution in distributions(name=name, path=[str(site)]):
        lines = (distribution.read_text("RECORD") or "").splitlines()
        # Bytecode and scripts are recorded too, and differ between hosts.
        own = [line for line in lines if line.startswith(folder) and ".pyc," not in line]
        if own:
            return digest(distribution.version, *sorted(own))
    files = sorted(path for path in location.rglob("*") if path.suffix in _CODE_SUFFIXES and path.is_file())
    return digest(*(f"{path.relative_to(location)} {_file_hash(path)}" for path in files))
