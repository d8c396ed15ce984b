"""The linker, which replaces the imports of Helion's generated code by values.

A worker thereby needs neither Helion nor Inductor, which take seconds to import.
"""

import inspect
import re
from collections import defaultdict
from typing import Any

from helion.runtime.triton import launcher

from tunepool.adapters.helion_candidate import Candidate, Runner
from tunepool.runtime.triton.kernels import trimmed

_IMPORT = re.compile(r"^(?:from (?!__future__)\S+ )?import .*?(\w+)\n", re.MULTILINE)  # its group is the bound name
_HELION_ANNOTATION = re.compile(r": (hl|helion)\.[\w.]+(?=[,)]|\s?=)")
_USERS_MODULE = re.compile(r"_source_module|_global_source\d+")
_TRITON_HELPERS = ("triton_helpers", "helion_triton_helpers")
# A `Runner` has substitutes for these attributes of `helion`.
_SUBSTITUTED = re.compile(r"runtime\.(get_num_sm|get_num_xcd|set_triton_allocator)|cdiv|next_power_of_2")

_AttributePaths = set[tuple[str, ...]]  # `module.a.b` has the path ("a", "b")


class Linker:
    """A linker turns the generated code of one kernel's configs into candidates, and makes the runner for them."""

    def __init__(self, kernel_name: str) -> None:
        self._kernel_name = kernel_name
        self._imported: dict[str, Any] = {}  # by import statement
        self._users_modules: dict[str, Any] = {}
        self._paths_read: defaultdict[str, _AttributePaths] = defaultdict(set)  # from those modules, by any candidate

    def candidate(self, code: str, label: str) -> Candidate:
        """Return the candidate for one config's code, with only those of its imports that it uses."""
        source = _IMPORT.sub("", code)
        evaluated = _without_helion_annotations(source)
        libraries = {}
        for match in _IMPORT.finditer(code):
            name = match[1]
            paths = _attribute_paths(name, evaluated)
            if not paths or _runner_has_a_substitute(name, paths):
                continue
            value = self._import(match[0], name)
            if _USERS_MODULE.fullmatch(name):
                self._users_modules[name] = value
                self._paths_read[name] |= paths
            elif name in _TRITON_HELPERS:
                libraries[name] = trimmed(value, list(paths))
            else:
                libraries[name] = value
        return Candidate(source, libraries, label=label)

    def runner(self) -> Runner:
        """Return the runner for the candidates so far. It holds the user's globals, so their tensors are inputs."""
        modules = {name: trimmed(module, list(self._paths_read[name])) for name, module in self._users_modules.items()}
        return Runner(self._kernel_name, inspect.getsource(launcher), modules)

    def _import(self, statement: str, name: str) -> Any:
        """Return the value to which an import statement binds the name."""
        if statement not in self._imported:
            scope: dict[str, Any] = {}
            exec(statement, scope)
            self._imported[statement] = scope[name]
        return self._imported[statement]


def _without_helion_annotations(source: str) -> str:
    """Drop the parameters' annotations that name Helion. They are never evaluated, so they need no import."""
    lines = [_HELION_ANNOTATION.sub("", line) if line.startswith("def ") else line for line in source.splitlines()]
    return "\n".join(lines)


def _attribute_paths(name: str, source: str) -> _AttributePaths:
    """Return the attributes that the source takes from a name. The name by itself has the empty path."""
    suffixes = re.findall(rf"{name}(?<![\w.]{name})\b((?:\.\w+)*)", source)
    return {tuple(suffix.split(".")[1:]) for suffix in suffixes}


def _runner_has_a_substitute(name: str, paths: _AttributePaths) -> bool:
    if name == "helion":
        return all(_SUBSTITUTED.fullmatch(".".join(path)) for path in paths)
    return name == "_default_launcher"
