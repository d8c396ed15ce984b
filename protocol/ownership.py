"""Which code is the user's own, and so has to travel to a worker."""

import functools
import os
import re
import site
import sys
import sysconfig
import types
from pathlib import Path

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
