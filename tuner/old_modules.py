"""Pickles from release 5f47eb7, such as a saved `Result` or a stored build, name modules that have moved since.

This finder supplies those modules, with just the classes and functions that have tags. Python asks it last, and it
answers only for names under `tunepool`.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = "tunepool."


class _OldModuleFinder:
    """This import hook makes a module for each module path that occurs in a tag, and for the packages above it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        from tunepool.protocol.tags import LOCATIONS

        old_path = name.removeprefix(_PREFIX)
        if not any(tag.startswith((f"{old_path}:", f"{old_path}.")) for tag in LOCATIONS):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to create the module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find_by_tag, module.__name__)


def _find_by_tag(module_name: str, name: str) -> Any:
    from tunepool.protocol import tags

    tag = f"{module_name.removeprefix(_PREFIX)}:{name}"
    if tag not in tags.LOCATIONS:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return tags.find(tag)


sys.meta_path.append(_OldModuleFinder())
