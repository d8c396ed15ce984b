"""The user's own modules that a function imports in its body. They do not travel: a worker reads their files."""

import dis
import hashlib
import importlib.util
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

from tunepool.protocol.payload.code import is_installed, is_local_name


def imported_sources(code: types.CodeType, package: str | None) -> dict[str, str]:
    """A hash of each one's text, by name, and of those that they import in turn. Nothing is imported here."""
    hashes: dict[str, str] = {}
    wanted = list(_imports(code, package))
    while wanted:
        for spec in _specs(wanted.pop()):
            read = getattr(spec.loader, "get_data", None)  # it may be in a zip file
            if spec.name not in hashes and read and spec.origin and spec.origin.endswith(".py"):
                text = read(spec.origin)
                hashes[spec.name] = hashlib.sha256(text).hexdigest()
                try:
                    wanted += _imports(compile(text, spec.origin, "exec", dont_inherit=True), spec.parent)
                except (SyntaxError, ValueError):
                    continue  # the worker will say so, if it comes to import it
    return hashes


def _imports(code: types.CodeType, package: str | None) -> Iterator[str]:
    """Absolute names. One that follows `from ... import` may be no module."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and level.argval <= len((package or "").split(".")) * bool(package):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (name, *(f"{name}.{member}" for member in members.argval or ()))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imports(constant, package)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Of the module and of the packages above it, as far as they are the user's own."""
    top, *parts = name.split(".")
    spec = PathFinder.find_spec(top) if is_local_name(top) else None
    while spec is not None and not is_installed(spec.origin or next(iter(spec.submodule_search_locations or [""]))):
        yield spec
        if not parts or not spec.submodule_search_locations:
            return
        # Under its last name alone: the finder would look for a namespace package's parent among those imported.
        parent, spec = spec.name, PathFinder.find_spec(parts.pop(0), list(spec.submodule_search_locations))
        if spec is not None:
            spec.name = f"{parent}.{spec.name}"
