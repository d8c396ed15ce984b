"""Replacing the imports of Helion's generated code by values, since Helion and Inductor take seconds to import."""

import inspect
import re
from collections import defaultdict
from typing import Any

from helion.runtime.triton import launcher

from tunepool.adapters.helion_candidate import Candidate, Runner
from tunepool.runtime.triton.kernels import trimmed

_IMPORT = re.compile(r"^(?:from (?!__future__)\S+ )?import .*?(\w+)\n", re.MULTILINE)
_ANNOTATION = re.compile(r": (hl|helion)\.[\w.]+(?=[,)]|\s?=)")  # never evaluated
_USERS_MODULE = re.compile(r"_source_module|_global_source\d+")
_TRITON_HELPERS = ("triton_helpers", "helion_triton_helpers")
_IN_RUNNER = re.compile(r"runtime\.(get_num_sm|get_num_xcd|set_triton_allocator)|cdiv|next_power_of_2")
_Paths = set[tuple[str, ...]]


class Linker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._imported: dict[str, Any] = {}  # by statement
        self._modules: dict[str, Any] = {}  # the user's
        self._read: defaultdict[str, _Paths] = defaultdict(set)  # of those, by any candidate

    def candidate(self, code: str, label: str) -> Candidate:
        source, libraries = _IMPORT.sub("", code), {}
        evaluated = "\n".join(
            _ANNOTATION.sub("", line) if line.startswith("def ") else line for line in source.splitlines()
        )
        for statement in _IMPORT.finditer(code):
            name = statement[1]
            if not (paths := _paths(name, evaluated)) or _is_in_runner(name, paths):
                continue
            value = self._import(statement[0], name)
            if _USERS_MODULE.fullmatch(name):
                self._modules[name] = value
                self._read[name] |= paths
            else:
                libraries[name] = trimmed(value, list(paths)) if name in _TRITON_HELPERS else value
        return Candidate(source, libraries, label=label)

    def runner(self) -> Runner:
        """For the candidates so far. The user's globals go with it, so that their tensors count as inputs."""
        modules = {name: trimmed(module, list(self._read[name])) for name, module in self._modules.items()}
        return Runner(self._name, inspect.getsource(launcher), modules)

    def _import(self, statement: str, name: str) -> Any:
        if statement not in self._imported:
            scope: dict[str, Any] = {}
            exec(statement, scope)
            self._imported[statement] = scope[name]
        return self._imported[statement]


def _paths(name: str, source: str) -> _Paths:
    """The attributes that the source takes from a name, with an empty path for the name by itself."""
    return {tuple(path.split(".")[1:]) for path in re.findall(rf"{name}(?<![\w.]{name})\b((?:\.\w+)*)", source)}


def _is_in_runner(name: str, paths: _Paths) -> bool:
    stood_in_for = name == "helion" and all(_IN_RUNNER.fullmatch(".".join(path)) for path in paths)
    return stood_in_for or name == "_default_launcher"
