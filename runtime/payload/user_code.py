"""This file finds the user's own code, which has to travel to a worker since the worker cannot import it.

It answers three questions: which modules are the user's own; which of them a function imports in its body; and what a
value refers to through globals, closures, attributes and items.
"""

import contextlib
import dis
import functools
import hashlib
import importlib.abc
import importlib.util
import inspect
import itertools
import linecache
import os
import pickle
import re
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from tunepool.protocol.types import Blob

# These are imported by name even when they run from a source tree. A worker needs cloudpickle to receive anything.
_ALWAYS_INSTALLED = ("tunepool", "torch", "triton", "numpy", "cloudpickle")
JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])  # the opcodes
_MOST_OBJECTS = 50_000  # that one walk of references visits

_Reference = tuple[str, object]  # a step of a path, such as ".lock" or "[0]", and the value that it leads to

_noted_imports: set[str] = set()  # the modules that any pickled function of the user's imports in its body
recorded_modules: set[str] = set()  # those that were the user's own in the program that made a loaded recording


# Which modules are the user's own.


def is_local(module_name: str | None) -> bool:
    """Return whether a module has to travel: it is the user's own, or a worker could not import it by its name."""
    if module_name == "__main__" or module_name in recorded_modules:
        return True
    if module_name is None or not is_local_name(module_name):
        return False
    attributes = getattr(sys.modules.get(module_name), "__dict__", {})
    file = attributes.get("__file__")
    if file:
        return file.endswith(".py") and not (is_installed(file) and _is_found_by_name(module_name))
    return any(not is_installed(folder) for folder in attributes.get("__path__", ()))


def is_local_function(function: types.FunctionType) -> bool:
    """Return whether a function is the user's own, even if `functools.wraps` has given it a library's module."""
    return is_local(function.__module__) or is_local(function.__globals__.get("__name__"))


def is_local_name(module_name: str) -> bool:
    """Return whether a module of this name can be the user's own."""
    return module_name.partition(".")[0] not in _ALWAYS_INSTALLED


def is_third_party(module: str) -> bool:
    """Return whether a module belongs to none of Python, torch, Triton, numpy, cloudpickle and tunepool."""
    return is_local_name(module) and module.partition(".")[0] not in sys.stdlib_module_names


@functools.cache
def is_installed(path: str) -> bool:
    """Return whether a file or folder belongs to Python or to an installed package."""
    path = os.path.abspath(path)
    roots = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    if any(path.startswith(root + os.sep) for root in roots) or "site-packages" in path.split(os.sep):
        return True
    folders = {os.path.abspath(entry) for entry in sys.path}.intersection(map(str, Path(path).parents))
    return any(Path(path).relative_to(folder).parts[0] in _installed_in(folder) for folder in folders)


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the names that `pip install --target` has put into a folder. The user's own files may lie beside them."""
    records = (record.read_text(errors="replace") for record in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(re.split("[/,]", line, maxsplit=1)[0] for record in records for line in record.splitlines())


def _is_found_by_name(module_name: str) -> bool:
    """Return whether importing the module's package by name would find the file that it was loaded from.

    FlagGems, for example, imports a part of itself as `hopper`, from a folder that it then takes off `sys.path`.
    """
    top = module_name.partition(".")[0]
    file = getattr(sys.modules.get(top), "__dict__", {}).get("__file__")
    return file is None or top in sys.stdlib_module_names or _is_found_at(top, file, tuple(sys.path))


@functools.lru_cache(maxsize=1024)
def _is_found_at(name: str, file: str, search_path: tuple[str, ...]) -> bool:
    """Ask the import system where it finds `name`. `search_path` serves only as a part of the cache's key."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec.origin is None or os.path.realpath(spec.origin) == os.path.realpath(file)
    return False


# The user's modules that a function imports in its body. A private pool's worker reads their files, and a daemon's
# worker is sent their text.


@dataclass(frozen=True)
class Source:
    """A Source is the text and the location of one of the user's modules, as it is sent to a daemon's worker."""

    file: str | None  # None for a namespace package
    text: bytes
    folders: tuple[str, ...] | None  # a package's `__path__`, or None for a plain module


def note_imports(code: types.CodeType, package: str | None) -> None:
    """Note the modules that a pickled function imports in its body, for `pack_noted`."""
    _noted_imports.update(imported_names(code, package))


def pack_noted() -> Blob:
    """Return the sources of all modules noted so far. Like `sys.modules`, they are kept for the whole process."""
    return Blob(pickle.dumps(noted_sources()))


def noted_sources() -> dict[str, Source]:
    """Return the user's own modules that any pickled function imports in its body, by name."""
    return _sources(sorted(_noted_imports))


def imported_hashes(code: types.CodeType, package: str | None) -> dict[str, str]:
    """Return the hash of each of the user's own modules that the code imports, directly or not."""
    sources = _sources(list(imported_names(code, package)))
    return {name: hashlib.sha256(source.text).hexdigest() for name, source in sources.items() if source.file}


def imported_files(names: list[str]) -> Iterator[tuple[str, types.CodeType]]:
    """Yield the file and the code of the user's own modules that have these names, and of those that they import."""
    for source in _sources(names).values():
        code = _try_compile(source.text)
        if source.file is not None and code is not None:
            yield source.file, code


def own_modules_along(name: str) -> Iterator[tuple[types.CodeType, str | None]]:
    """Yield the code and the package of each of the user's own modules that importing this name runs."""
    for spec in _local_specs(name):
        code = _try_compile(_text_of(spec) or b"")
        if code is not None:
            yield code, spec.parent


def imported_names(code: types.CodeType, package: str | None) -> Iterator[str]:
    """Yield the absolute names that the code imports. A name that follows `from ... import` need not be a module."""
    yield from (name for _, name in imports_at(code, package))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from imported_names(constant, package)


def imports_at(code: types.CodeType, package: str | None) -> Iterator[tuple[int, str]]:
    """Yield the offset and the name of each import in the code, but for those in the code that is nested in it."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # this is much quicker than disassembling
        deepest_level = len(package.split(".")) if package else 0
        instructions = instructions_of(code)
        # The two instructions before an import load its number of leading dots and its `from` list.
        for level, members, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME" and level.argval <= deepest_level:
                name = importlib.util.resolve_name("." * level.argval + instruction.argval, package)
                yield instruction.offset, name
                yield from ((instruction.offset, f"{name}.{member}") for member in members.argval or ())


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, without the prefixes that only widen the next one's argument."""
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


def is_function_code(code: types.CodeType) -> bool:
    """Return whether this is the code of a function, and not of a class or a module."""
    return bool(code.co_flags & inspect.CO_NEWLOCALS)


def specs_along(name: str) -> Iterator[ModuleSpec]:
    """Yield the specs of the packages above a module and then the module's own, without importing any of them."""
    folders = None
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        # Given the full name, the finder would look for a namespace package's parent among the imported modules.
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or ())
        spec.name = ".".join(parts[:count])
        yield spec


def _local_specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the specs of the packages above a module and then the module's own, as far as they are the user's."""
    if not is_local_name(name):
        return
    for spec in specs_along(name):
        location = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if is_installed(location):
            return
        yield spec


def _sources(names: list[str]) -> dict[str, Source]:
    """Return the user's own modules that have these names, and those that they import in turn. Nothing is imported."""
    sources: dict[str, Source] = {}
    pending = list(names)
    seen = set(names)
    while pending:
        for spec in _local_specs(pending.pop()):
            locations = spec.submodule_search_locations
            folders = None if locations is None else tuple(locations)
            text = None if spec.name in sources else _text_of(spec)
            if spec.origin is None:
                sources[spec.name] = Source(None, b"", folders)
            elif text is not None:
                sources[spec.name] = Source(spec.origin, text, folders)
                new_names = sorted(_imports_of_text(text, spec.parent) - seen)
                pending += new_names
                seen.update(new_names)
    return sources


def _text_of(spec: ModuleSpec) -> bytes | None:
    """Return a module's source, or None if it has none."""
    read = getattr(spec.loader, "get_data", None)  # the module may be in a zip file
    if read is None or not str(spec.origin).endswith(".py"):
        return None
    return bytes(read(spec.origin))


@functools.lru_cache(maxsize=4096)
def _imports_of_text(text: bytes, package: str | None) -> frozenset[str]:
    code = _try_compile(text)
    return frozenset(imported_names(code, package) if code else ())


@functools.lru_cache(maxsize=4096)
def _try_compile(text: bytes) -> types.CodeType | None:
    try:
        return compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None  # the worker reports the error if it ever imports the module


def remember_lines(file: str, text: str) -> None:
    """Give `triton.jit` and tracebacks the text of a file that this host may not have."""
    # An entry without a modification time is never checked against this host's files.
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


class _SentLoader(SourceFileLoader):
    """This loader runs a module from the text that a client sent. A package's data files are still read from disk."""

    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_code(self, fullname: str) -> types.CodeType:
        remember_lines(self.path, importlib.util.decode_source(self._text))
        return compile(self._text, self.path, "exec", dont_inherit=True)


class _SentModules(importlib.abc.MetaPathFinder):
    """This finder lets a daemon's worker import the modules that its client sent."""

    def __init__(self) -> None:
        self._packed: Blob | None = None
        self._sources: dict[str, Source] = {}

    def use(self, packed: Blob) -> None:
        """Make the modules from a client's `pack_noted` importable, ahead of those on `sys.path`."""
        if packed != self._packed:
            self._sources = pickle.loads(packed.data)
            self._packed = packed
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            return None
        loader = None if source.file is None else _SentLoader(name, source.file, source.text)
        spec = ModuleSpec(name, loader, origin=source.file)
        spec.submodule_search_locations = None if source.folders is None else list(source.folders)
        spec.has_location = loader is not None
        return spec


sent_modules = _SentModules()


# What a value refers to, by the names that its author knows.


def names_used(code: types.CodeType) -> set[str]:
    """Return the names of the globals and attributes that the code uses, including any code nested in it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_used(constant)
    return names


def path_to(target: object, root: object) -> str:
    """Return how `root` reaches `target`, such as "helper -> STATE.lock", or "" if that cannot be told."""
    path = next((path for path, value in _reachable(root) if value is target), "")
    return path.removeprefix(" -> ")


def names_read_by(functions: object) -> frozenset[str]:
    """Return every name by which these functions, or those that they call, may read an attribute."""
    names: set[str] = set()
    for _, value in _reachable(functions):
        if isinstance(value, types.CodeType):
            names.update(value.co_names)
        elif isinstance(value, str):  # it may be passed to `getattr`
            names.add(value)
    return frozenset(names)


def _reachable(root: object) -> Iterator[tuple[str, object]]:
    """Yield each value that `root` refers to, directly or not, after the path to it. The nearest come first.

    The user's own code is followed all the way, and a third party's only if the path begins in that package. Only the
    body of any other function is followed, since its helpers would lead to every common name. The code of Python,
    torch, Triton and tunepool knows nothing of a program's attributes.
    """
    queue: deque[tuple[str, Any, str | None]] = deque([("", root, None)])
    seen = {id(root): root}  # holding each value keeps its id from being reused
    while queue:
        path, value, first_package = queue.popleft()
        yield path, value
        references = _references(value)
        if isinstance(value, types.FunctionType | type):
            package = str(value.__module__).partition(".")[0]
            first_package = first_package or package
            is_users = is_local(value.__module__) if isinstance(value, type) else is_local_function(value)
            is_followed = is_users or (package == first_package and is_third_party(package))
            if not is_followed:
                references = _body_references(value) if isinstance(value, types.FunctionType) else iter(())
        room = max(0, _MOST_OBJECTS - len(seen))
        for step, referent in itertools.islice(references, room):
            if id(referent) not in seen:
                seen[id(referent)] = referent
                queue.append((path + step, referent, first_package))


def _references(value: Any) -> Iterator[_Reference]:
    """Yield the values that one value refers to directly."""
    if isinstance(value, types.FunctionType):
        yield from _body_references(value)
        yield from _outside_references(value)
    elif isinstance(value, types.CodeType):
        yield from (("", constant) for constant in value.co_consts)
    elif isinstance(value, types.MethodType):
        yield "", value.__func__
        yield ".__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield ".func", value.func
        yield ".args", value.args
        yield ".keywords", value.keywords
    elif isinstance(value, property):
        yield "", value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield "", value.__func__
    elif isinstance(value, dict):
        yield from ((f"[{key!r:.40}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, type):
        for kind in value.__mro__:
            if is_local(kind.__module__) or is_third_party(kind.__module__):
                yield from ((f".{name}", item) for name, item in vars(kind).items())
    elif not isinstance(value, types.ModuleType):
        yield from ((f".{name}", item) for name, item in list(getattr(value, "__dict__", {}).items()))
        yield from _slot_references(value)
        yield "", type(value)


def _slot_references(value: object) -> Iterator[_Reference]:
    """Yield the attributes that an object keeps in `__slots__`."""
    for kind in type(value).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is not assigned yet
                    yield f".{name}", slot.__get__(value)


def _body_references(function: types.FunctionType) -> Iterator[_Reference]:
    """Yield a function's code and the values in its closure."""
    yield "", function.__code__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield f" -> {name}", cell.cell_contents


def _outside_references(function: types.FunctionType) -> Iterator[_Reference]:
    """Yield a function's defaults and attributes, the globals that it names, and the modules that it imports."""
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__
    yield from ((f".{name}", item) for name, item in vars(function).items())
    names = sorted(names_used(function.__code__))
    imported = list(imported_names(function.__code__, function.__globals__.get("__package__")))
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    named |= {name: sys.modules[name] for name in imported if name in sys.modules}
    yield from _with_members(named, names)
    yield from (("", code) for _, code in imported_files(imported))  # this process may never import them


def _with_members(named: dict[str, object], names: list[str]) -> Iterator[_Reference]:
    """Yield these values, and all that the names lead to through modules, as in `package.module.function`."""
    queue = deque(named.items())
    modules = set()
    while queue:
        path, value = queue.popleft()
        yield f" -> {path}", value
        if isinstance(value, types.ModuleType) and value not in modules:
            modules.add(value)
            queue.extend((f"{path}.{name}", vars(value)[name]) for name in names if name in vars(value))
