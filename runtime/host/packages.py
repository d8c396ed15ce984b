"""This file finds the versions of installed packages without importing them, alike on a client and on its nodes."""

import importlib.util
import logging
import re
import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path

from tunepool.protocol.types import UNKNOWN_VERSION
from tunepool.runtime.payload.user_code import specs_along

_VERSION_LINE = re.compile(r"""^__version__\s*(?::[^=\n]*)?=\s*["']([^"']+)""", re.MULTILINE)
# Builds of one release for different hardware have the same Python code, and a client may well have no GPU.
_HARDWARE_LABEL = re.compile(r"\+(cpu|cu\d+)$")


def package_of(module: str) -> ModuleSpec | None:
    """Return the package that a module is released in, or None if this process cannot import it.

    That is its top package, or below namespace packages such as `nvidia`, the first that has code of its own.
    """
    top = module.partition(".")[0]
    if not top.isidentifier():
        return None
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    if spec is None or spec.origin is not None:
        return spec
    return next((each for each in specs_along(module) if each.origin is not None), None)


def version_of(package: str) -> str | None:
    """Return the version of the package with this import name, or None if this process cannot import it."""
    try:
        spec = package_of(package)
        if spec is None or spec.origin is None:
            return None
        version = _recorded_version(spec.name, Path(spec.origin)) or _version_in_source(Path(spec.origin))
    except (ImportError, OSError, ValueError) as error:  # a damaged install must not end a node
        logging.getLogger("tunepool").warning("cannot find the version of %s, so any will do: %s", package, error)
        return UNKNOWN_VERSION
    return _HARDWARE_LABEL.sub("", version) or UNKNOWN_VERSION


def _recorded_version(package: str, file: Path) -> str:
    """Return the version of the distribution that has installed this file of a package, or "" if none has."""
    folders_deep = package.count(".")
    if file.name.startswith("__init__."):
        folders_deep += 1
    site = file.parents[min(folders_deep, len(file.parents) - 1)]
    for distribution in metadata.distributions(name=package, path=[str(site)]):
        return distribution.version or ""
    # The distribution has another name, as scikit-learn has for `sklearn`.
    entry = b"\n" + bytes(file.relative_to(site)) + b","
    for record in site.glob("*.dist-info/RECORD"):
        if entry in b"\n" + record.read_bytes():
            return metadata.Distribution.at(record.parent).version or ""
    # An editable install keeps its record apart from its code.
    for distribution in metadata.distributions(name=package):
        if '"editable": true' in (distribution.read_text("direct_url.json") or ""):
            return distribution.version or ""
    return ""


def _version_in_source(file: Path) -> str:
    """Return the `__version__` that a package without a record states in its source, or "" if it states none."""
    if file.suffix != ".py":
        return ""
    sources = [file]
    if file.name == "__init__.py":
        sources += [file.with_name("version.py"), file.with_name("_version.py")]
    for source in filter(Path.is_file, sources):
        found = _VERSION_LINE.search(source.read_text(errors="replace"))
        if found:
            return found[1]
    return ""
