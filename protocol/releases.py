"""Telling one release or build of code that does not travel from another: installed packages and extensions."""

import functools
import hashlib
import itertools
import os
import re
import sys
import types
import weakref
from collections.abc import Container, Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import distributions
from pathlib import Path, PurePath

from tunepool.protocol.digest import digest
from tunepool.protocol.imports import specs_along
from tunepool.protocol.ownership import is_installed, is_local_name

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
