"""Finding the user's own code: which modules are theirs, what their functions import, and what a value refers to."""

import contextlib
import dis
import functools
import hashlib
import importlib.abc
import importlib.util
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

# By name even when they are run from a source tree. A worker needs cloudpickle in order to receive anything at all.
_ALWAYS_INSTALLED = ("tunepool", "torch", "triton", "numpy", "cloudpickle")


def is_local(module_name: str | None) -> bool:
    """Return whether a module has to travel: it is the user's own, or a worker could not import it by its name."""
    if module_name == "__main__":
        return True
    if module_name is None or not is_local_name(module_name):
        return False
    attributes = getattr(sys.modules.get(module_name), "__dict__", {})
    if file := attributes.get("__file__"):
        return file.endswith(".py") and not (is_installed(file) and _is_found_by_name(module_name))
    return any(not is_installed(folder) for folder in attributes.get("__path__", ()))


def _is_found_by_name(module_name: str) -> bool:
    """FlagGems, for one, imports a part of itself as `hopper`, from a folder that it then takes off `sys.path`."""
    top = module_name.partition(".")[0]
    file = getattr(sys.modules.get(top), "__dict__", {}).get("__file__")
    return file is None or top in sys.stdlib_module_names or _is_found_at(top, file, tuple(sys.path))


@functools.lru_cache(maxsize=1024)
def _is_found_at(name: str, file: str, search_path: tuple[str, ...]) -> bool:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)) is not None:
            return spec.origin is None or os.path.realpath(spec.origin) == os.path.realpath(file)
    return False


def is_local_function(function: types.FunctionType) -> bool:
    """Return whether it is the user's own. `functools.wraps` may have given it the module of a library's function."""
    return is_local(function.__module__) or is_local(function.__globals__.get("__name__"))


def is_local_name(module_name: str) -> bool:
    """Whether a module of this name can be the user's own."""
    return module_name.partition(".")[0] not in _ALWAYS_INSTALLED


@functools.cache
def is_installed(path: str) -> bool:
    path = os.path.abspath(path)
    roots = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    if any(path.startswith(root + os.sep) for root in roots) or "site-packages" in path.split(os.sep):
        return True
    folders = {os.path.abspath(entry) for entry in sys.path}.intersection(map(str, Path(path).parents))
    return any(Path(path).relative_to(folder).parts[0] in _installed_in(folder) for folder in folders)


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the files and folders that `pip install --target` has put there. The user's own may lie beside them."""
    records = (record.read_text(errors="replace") for record in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(re.split("[/,]", line, maxsplit=1)[0] for record in records for line in record.splitlines())


_noted: set[str] = set()


@dataclass(frozen=True)
class Source:
    file: str | None  # None for a namespace package
    text: bytes
    folders: tuple[str, ...] | None  # those of a package


def note_imports(code: types.CodeType, package: str | None) -> None:
    """Of a function that travels."""
    _noted.update(imported_names(code, package))


def pack_noted() -> Blob:
    """The modules that any function has needed so far. Like those in `sys.modules`, they belong to the process."""
    return Blob(pickle.dumps(_sources(sorted(_noted))))


def imported_hashes(code: types.CodeType, package: str | None) -> dict[str, str]:
    sources = _sources(list(imported_names(code, package)))
    return {name: hashlib.sha256(source.text).hexdigest() for name, source in sources.items() if source.file}


def imported_code(names: list[str]) -> Iterator[types.CodeType]:
    """Give the code of those of the user's own modules with these names, and of those that they import in turn."""
    return filter(None, (_compiled(source.text) for source in _sources(names).values()))


def remember_lines(file: str, text: str) -> None:
    """For `triton.jit` and tracebacks. Without a time, the entry is never checked against this host's files."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


class _SentLoader(SourceFileLoader):
    """A package's data files are still read from the disk."""

    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_code(self, fullname: str) -> types.CodeType:
        remember_lines(self.path, importlib.util.decode_source(self._text))
        return compile(self._text, self.path, "exec", dont_inherit=True)


class _SentModules(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._packed: Blob | None = None
        self._sources: dict[str, Source] = {}

    def use(self, packed: Blob) -> None:
        if packed != self._packed:
            self._packed, self._sources = packed, pickle.loads(packed.data)
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        loader = None if source.file is None else _SentLoader(name, source.file, source.text)
        spec = ModuleSpec(name, loader, origin=source.file)
        spec.submodule_search_locations = None if source.folders is None else list(source.folders)
        spec.has_location = loader is not None
        return spec


sent_modules = _SentModules()


def _sources(wanted: list[str]) -> dict[str, Source]:
    """By name, with those that they import in turn. Nothing is imported here."""
    sources: dict[str, Source] = {}
    seen = set(wanted)
    while wanted:
        for spec in _specs(wanted.pop()):
            folders = None if spec.submodule_search_locations is None else tuple(spec.submodule_search_locations)
            read = getattr(spec.loader, "get_data", None)  # it may be in a zip file
            if spec.origin is None:
                sources[spec.name] = Source(None, b"", folders)
            elif spec.name not in sources and read and spec.origin.endswith(".py"):
                sources[spec.name] = Source(spec.origin, text := read(spec.origin), folders)
                wanted += (new := sorted(_imports_of_text(text, spec.parent) - seen))
                seen.update(new)
    return sources


@functools.lru_cache(maxsize=4096)
def _imports_of_text(text: bytes, package: str | None) -> frozenset[str]:
    code = _compiled(text)
    return frozenset(imported_names(code, package) if code else ())


def _compiled(text: bytes) -> types.CodeType | None:
    try:
        return compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None  # the worker will say so, if it comes to import it


def imported_names(code: types.CodeType, package: str | None) -> Iterator[str]:
    """Give the absolute names that the code imports. One that follows `from ... import` may be no module."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and level.argval <= len((package or "").split(".")) * bool(package):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (name, *(f"{name}.{member}" for member in members.argval or ()))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from imported_names(constant, package)


def specs_along(name: str) -> Iterator[ModuleSpec]:
    """Find the packages above a module, and then the module, without importing any of them."""
    folders, parts = None, name.split(".")
    for count, part in enumerate(parts, 1):
        # Under its last name alone: the finder would look for a namespace package's parent among those imported.
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        folders = list(spec.submodule_search_locations or ())
        spec.name = ".".join(parts[:count])
        yield spec


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Find the module and the packages above it, as far as they are the user's own."""
    for spec in specs_along(name) if is_local_name(name) else ():
        if is_installed(spec.origin or next(iter(spec.submodule_search_locations or [""]))):
            return
        yield spec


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
