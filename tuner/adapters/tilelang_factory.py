"""A TileLang kernel factory, in a form that can be identified and sent to a compile worker.

TileLang compiles a function from its text, and evaluates annotations for which Python keeps no bytecode.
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

from tunepool.protocol.types import Blob
from tunepool.runtime.payload.code import CodePickler
from tunepool.runtime.payload.user_code import is_local

_JIT_OPTIONS = ("out_idx", "target", "target_host", "execution_backend", "pass_configs", "compile_flags")


class Factory:
    def __init__(self, function: Any, fixed: Mapping[str, object], args: object) -> None:
        function = function._decorated() if isinstance(function, _DecoratedLater) else function
        function = function.jit_impl if isinstance(function, AutoTuneImpl) else function
        if not callable(function) or isinstance(function, tilelang.JITKernel | tilelang.tvm.tirx.PrimFunc):
            raise TypeError(f"factory must be a function that makes a kernel, not {type(function).__name__}")
        if not isinstance(fixed, Mapping):
            raise TypeError(f"fixed must be a dict of the factory's arguments, not {type(fixed).__name__}")
        decorated = isinstance(function, JITImpl)
        self.name: str = getattr(function.func if decorated else function, "__name__", type(function).__name__)
        self.options = _jit_options(function) if decorated else {}
        self.fixed = dict(fixed)
        self._function = function
        self._inputs = _layouts(function.func.tensor_args, args) if decorated else {}
        texts = _texts((function, self.fixed))
        self._syntax = sorted(map(ast.dump, texts.values()))  # part of the identity
        self._annotated = [
            (each, _annotated_globals(each, texts[each])) for each in sorted(texts, key=lambda f: ast.dump(texts[f]))
        ]

    def prim_func(self, config: Mapping[str, object]) -> Any:
        """In a compile worker, where the functions are copies."""
        for function, values in self._annotated:
            function.__globals__.update(values)
            if function.__module__ == "__main__":  # annotations in quotes would be looked up in the worker's own
                function.__module__ = function.__globals__["__name__"] = "__script__"
        return self._made_by(self._function, config)

    def prim_func_in_the_caller(self, config: Mapping[str, object]) -> Any:
        """A `@tilelang.jit` function would answer with what it has made before, and its copy has made nothing."""
        return self._made_by(copy.copy(self._function), config)

    def _made_by(self, function: Any, config: Mapping[str, object]) -> Any:
        if twice := sorted(config.keys() & self.fixed.keys()):
            raise TypeError(f"{', '.join(twice)} is both in fixed= and in the config")
        made = getattr(function, "get_tir", function)(**self._inputs, **self.fixed, **config)
        if not isinstance(made, tilelang.tvm.tirx.PrimFunc):
            raise TypeError(
                f"{self.name} returned {type(made).__name__}, not a T.prim_func. "
                "Pass a function under @tilelang.jit as it is, with its other arguments in fixed="
            )
        return made


def _layouts(parameters: Mapping[str, object], args: object) -> dict[str, object]:
    """The eager style reads its sizes off the tensors, whose values a compile worker has no use for."""
    values = args if isinstance(args, tuple | list) else ()
    return {
        name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        for name, value in zip(parameters, values, strict=False)
        if isinstance(value, torch.Tensor)
    }


class _Survey(CodePickler):
    """Finds the user's functions that travel with a value."""

    def _attempt(self, value: object) -> Blob:
        self.functions: list[types.FunctionType] = []
        return super()._attempt(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and is_local(value.__module__):
            self.functions.append(value)
        return super().reducer_override(value)


def _texts(value: object) -> dict[types.FunctionType, ast.FunctionDef]:
    """Of the user's functions that a value reaches, also by way of annotations."""
    texts: dict[types.FunctionType, ast.FunctionDef] = {}
    while value:
        (survey := _Survey()).pack(value, "the factory")
        new = {each: text for each in survey.functions if each not in texts and (text := _definition(each))}
        texts |= new
        value = [_annotated_globals(*each) for each in new.items()]
    return texts


def _definition(function: types.FunctionType) -> ast.FunctionDef | None:
    """None for a lambda or a generated function, which TileLang cannot read either."""
    try:
        text = inspect.getsource(function.__code__)
        tree = ast.parse(f"if True:\n{text}" if text[:1].isspace() else text)
    except (OSError, SyntaxError):
        return None
    found = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if found is not None:
        found.decorator_list = []  # they have had their effect, and may list the configs
    return found


def _annotated_globals(function: types.FunctionType, text: ast.FunctionDef) -> dict[str, object]:
    return {name: function.__globals__[name] for name in _annotated_names(text) if name in function.__globals__}


def _annotated_names(text: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(text):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            yield from (part.id for part in ast.walk(node.annotation) if isinstance(part, ast.Name))


class _DecoratedLater:
    """A copy of a macro or a `@tilelang.jit` function. Decorating reads globals, which arrive after it."""

    def __init__(self, decorator: Callable[..., Any], function: object, annotations: object) -> None:
        self._decorated = functools.cache(lambda: decorator(function))
        self._parts = decorator, function, annotations  # the last only counts towards the identity

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._decorated()(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._decorated(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts


def _jit_options(decorated: Any) -> dict[str, Any]:
    return {name: value for name in _JIT_OPTIONS if (value := getattr(decorated, name)) is not None}


def _reduce(decorated: Any) -> tuple[Any, ...]:
    if isinstance(decorated, Macro):
        decorator, function = macro, decorated.orig_func
    else:
        decorator, function = functools.partial(tilelang.jit, **_jit_options(decorated)), decorated.func.orig_func
    module = sys.modules.get(function.__module__)
    if not is_local(function.__module__) and getattr(module, function.__name__, None) is decorated:
        return getattr, (module, function.__name__)
    return _DecoratedLater, (decorator, function, function.__annotations__)


# As they are, these hold compiled kernels, and generated code that names files and lines.
copyreg.pickle(Macro, _reduce)
copyreg.pickle(JITImpl, _reduce)
