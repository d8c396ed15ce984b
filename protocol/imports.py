"""The user's own modules that a function imports in its body.

A private pool's worker reads their files. A daemon's gets their text.
"""

import dis
import functools
import hashlib
import importlib.abc
import importlib.util
import linecache
import pickle
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from tunepool.protocol.jobs import Blob
from tunepool.protocol.ownership import is_installed, is_local_name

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
