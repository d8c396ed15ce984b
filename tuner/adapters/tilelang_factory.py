"""A TileLang kernel factory, in a form that can be fingerprinted and sent to a compile worker.

A function's bytecode is not enough for either. TileLang compiles a function from its text, and evaluates annotations
for which Python keeps no bytecode. So the syntax trees and the globals that annotations name are collected too.
"""

import ast
import copy
import copyreg
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tilelang
import torch
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl
from tilelang.language.eager.builder import Macro, macro

from tunepool.runtime.payload.code import CodePickler, Pickled
from tunepool.runtime.payload.user_code import is_local

_JIT_OPTIONS = ("out_idx", "target", "target_host", "execution_backend", "pass_configs", "compile_flags")


class Factory:
    """A factory is the user's function that makes a kernel for a config, with its fixed arguments."""

    def __init__(self, function: Any, fixed: Mapping[str, object], args: object) -> None:
        if isinstance(function, _DecoratedLater):
            function = function._decorated()
        if isinstance(function, AutoTuneImpl):
            function = function.jit_impl
        if not callable(function) or isinstance(function, tilelang.JITKernel | tilelang.tvm.tirx.PrimFunc):
            raise TypeError(f"factory must be a function that makes a kernel, not {type(function).__name__}")
        if not isinstance(fixed, Mapping):
            raise TypeError(f"fixed must be a dict of the factory's arguments, not {type(fixed).__name__}")
        is_jitted = isinstance(function, JITImpl)
        named = function.func if is_jitted else function

        # Stored ids hash the names and values of these attributes, so none may be added, renamed or changed.
        self.name: str = getattr(named, "__name__", type(function).__name__)
        self.options = _jit_options(function) if is_jitted else {}
        self.fixed = dict(fixed)
        self._function = function
        self._inputs = _meta_tensors(function.func.tensor_args, args) if is_jitted else {}
        trees = _syntax_trees((function, self.fixed))
        self._syntax = sorted(map(ast.dump, trees.values()))  # only the fingerprint reads it
        functions = sorted(trees, key=lambda each: ast.dump(trees[each]))
        self._annotated = [(each, _globals_in_annotations(each, trees[each])) for each in functions]

    def prim_func(self, config: Mapping[str, object]) -> Any:
        """Return a config's `T.prim_func` in a compile worker, where the functions are copies that may be changed."""
        for function, values in self._annotated:
            function.__globals__.update(values)
            if function.__module__ == "__main__":
                # Annotations in quotes would be looked up in the worker's own `__main__`.
                function.__module__ = "__script__"
                function.__globals__["__name__"] = "__script__"
        return self._call(self._function, config)

    def prim_func_in_the_caller(self, config: Mapping[str, object]) -> Any:
        """Return a config's `T.prim_func` as the factory makes it now, in the caller."""
        # A `@tilelang.jit` function would answer from its cache. Its copy has an empty one.
        return self._call(copy.copy(self._function), config)

    def _call(self, function: Any, config: Mapping[str, object]) -> Any:
        given_twice = sorted(config.keys() & self.fixed.keys())
        if given_twice:
            raise TypeError(f"{', '.join(given_twice)} is both in fixed= and in the config")
        make = getattr(function, "get_tir", function)  # a call of a `@tilelang.jit` function would also compile
        made = make(**self._inputs, **self.fixed, **config)
        if not isinstance(made, tilelang.tvm.tirx.PrimFunc):
            raise TypeError(
                f"{self.name} returned {type(made).__name__}, not a T.prim_func. "
                "Pass a function under @tilelang.jit as it is, with its other arguments in fixed="
            )
        return made


def _meta_tensors(parameters: Mapping[str, object], args: object) -> dict[str, object]:
    """Return the tensor arguments without their values. An eager factory needs them, but reads only their sizes."""
    values = args if isinstance(args, tuple | list) else ()
    return {
        name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        for name, value in zip(parameters, values, strict=False)
        if isinstance(value, torch.Tensor)
    }


class _FunctionCollector(CodePickler):
    """This pickler collects the user's functions that travel with a value."""

    def _attempt(self, value: object) -> Pickled:
        self.functions: list[types.FunctionType] = []
        return super()._attempt(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and is_local(value.__module__):
            self.functions.append(value)
        return super().reducer_override(value)


def _syntax_trees(value: object) -> dict[types.FunctionType, ast.FunctionDef]:
    """Return the syntax trees of the user's functions that a value reaches, also by way of annotations."""
    trees: dict[types.FunctionType, ast.FunctionDef] = {}
    unvisited = value
    while unvisited:
        collector = _FunctionCollector()
        collector.pack(unvisited, "the factory")
        named_in_annotations = []
        for function in collector.functions:
            if function in trees:
                continue
            tree = _syntax_tree(function)
            if tree is not None:
                trees[function] = tree
                named_in_annotations.append(_globals_in_annotations(function, tree))
        unvisited = named_in_annotations
    return trees


def _syntax_tree(function: types.FunctionType) -> ast.FunctionDef | None:
    """Return a function's syntax tree, or None for a lambda or generated function, which TileLang cannot read."""
    try:
        text = inspect.getsource(function.__code__)
        if text[:1].isspace():  # an indented definition parses only inside a block
            text = f"if True:\n{text}"
        tree = ast.parse(text)
    except (OSError, SyntaxError):
        return None
    found = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if found is not None:
        found.decorator_list = []  # they have had their effect, and may list the configs
    return found


def _globals_in_annotations(function: types.FunctionType, tree: ast.FunctionDef) -> dict[str, object]:
    return {name: function.__globals__[name] for name in _names_in_annotations(tree) if name in function.__globals__}


def _names_in_annotations(tree: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            yield from (part.id for part in ast.walk(node.annotation) if isinstance(part, ast.Name))


class _DecoratedLater:
    """This is a copy of a macro or a `@tilelang.jit` function, which applies its decorator when it is first used.

    That cannot be done while it is unpickled: decorating reads the function's globals, which arrive after it.
    """

    def __init__(self, decorator: Callable[..., Any], function: object, annotations: object) -> None:
        # Stored ids cover this class, so neither these attributes nor what `__reduce__` returns may change.
        self._decorated = functools.cache(lambda: decorator(function))
        self._parts = (decorator, function, annotations)  # only the fingerprint reads the annotations

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._decorated()(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._decorated(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts


def _jit_options(decorated: Any) -> dict[str, Any]:
    """Return the options that a function's `@tilelang.jit` has set."""
    options = {name: getattr(decorated, name) for name in _JIT_OPTIONS}
    return {name: value for name, value in options.items() if value is not None}


def _reduce_decorated(decorated: Any) -> tuple[Any, ...]:
    """Pickle a macro or `@tilelang.jit` function by name if it is a library's, or else as a `_DecoratedLater`."""
    # Stored ids hash what this returns, so it must not change.
    if isinstance(decorated, Macro):
        decorator = macro
        function = decorated.orig_func
    else:
        decorator = functools.partial(tilelang.jit, **_jit_options(decorated))
        function = decorated.func.orig_func
    module = sys.modules.get(function.__module__)
    if not is_local(function.__module__) and getattr(module, function.__name__, None) is decorated:
        return getattr, (module, function.__name__)
    return _DecoratedLater, (decorator, function, function.__annotations__)


# These two cannot travel as they are: they hold compiled kernels, and generated code that names files and lines.
copyreg.pickle(Macro, _reduce_decorated)
copyreg.pickle(JITImpl, _reduce_decorated)
