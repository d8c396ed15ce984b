"""This module puts tunepool's methods in place of a few of Inductor's, once the program has imported Inductor.

`install` loads this file, so it imports the rest of the adapter only when Inductor has something to tune.
"""

import functools
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tunepool.api import autotuner
from tunepool.api.inductor.fallback import left_to_inductor
from tunepool.log import logger
from tunepool.runtime.host import env

OLDEST_TORCH = (2, 10)
NEWEST_TORCH = (2, 16)
# Both a lowering and a graph from Inductor's cache import this module first, and it imports those of the other hooks.
_FIRST_MODULE = "torch._inductor.select_algorithm"
_DESCENT_MARK = "'coordinate_descent_tuning': True"
_USER_KERNEL_MARK = "@triton_heuristics.user_autotune("

displaced: dict[str, Any] = {}  # Inductor's methods by name, as their classes had them
_owners: dict[str, type] = {}  # the classes of those methods


def enable() -> None:
    """Take over Inductor's searches, now or when it is imported."""
    if displaced or not env.inductor_adapter() or env.in_worker() or env.disabled() or env.audit_folder():
        return
    if _FIRST_MODULE in sys.modules:
        _replace_methods()
    elif _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def disable() -> None:
    """Give Inductor its own methods back."""
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    for name, inductors in list(displaced.items()):
        setattr(_owners[name], name, inductors)
        del displaced[name]


def inductors_method(name: str, instance: object) -> Any:
    """Return Inductor's own method of that name, whether or not it has been replaced."""
    return displaced[name].__get__(instance) if name in displaced else getattr(instance, name)


def covers_generated_kernels() -> bool:
    """Return whether Inductor's own kernels are tuned in a pool. The decorator alone reaches only the user's."""
    return bool(displaced and autotuner.displaced) and not env.frozen()


class _ImportWatcher:
    """This import hook has Inductor's methods replaced right after `_FIRST_MODULE` has run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _FIRST_MODULE:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # the program may be asking for the spec without importing the module
        run_module = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run_module(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _replace_methods()

        spec.loader.exec_module = exec_module  # each spec of a file has a loader of its own
        return spec  # type: ignore[no-any-return]


_watcher = _ImportWatcher()


def _replace_methods() -> None:
    version = sys.modules["torch"].__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST_TORCH <= release <= NEWEST_TORCH:
        known = " to ".join("{}.{}".format(*each) for each in (OLDEST_TORCH, NEWEST_TORCH))
        _warn_once(f"this is torch {version}, and tunepool knows {known}")
        return
    wanted = _HOOKS | (_HOOKS_FROM_2_16 if release >= (2, 16) else {})
    try:
        owners = {name: pkgutil.resolve_name(f"torch._inductor.{owner}") for name, (owner, _) in wanted.items()}
        inductors = {name: vars(owner)[name] for name, owner in owners.items()}
    except (ImportError, AttributeError, KeyError) as error:
        _warn_once(f"torch {version} lacks one of the methods that tunepool replaces: {error!r}")
        return
    _owners.update(owners)
    displaced.update(inductors)
    for name, (_, ours) in wanted.items():
        setattr(owners[name], name, _in_place_of(inductors[name], ours))


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning("torch.compile tunes its kernels itself, unprotected and unchecked: %s", cause)


def _in_place_of(inductors: Any, ours: Callable[..., Any]) -> Any:
    """Return a method that calls `ours` with Inductor's method, bound, and then with the call's own arguments."""
    if isinstance(inductors, classmethod):
        return classmethod(_in_place_of(inductors.__func__, ours))

    @functools.wraps(inductors)
    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return ours(inductors.__get__(owner), *args, **kwargs)

    return method


def _has_templates(choices: Any) -> bool:
    template = sys.modules[_FIRST_MODULE].TritonTemplateCaller
    return covers_generated_kernels() and any(isinstance(choice, template) for choice in choices)


def _by_name(method: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name, since their order differs between versions of torch."""
    return inspect.signature(method).bind(*args, **kwargs).arguments


def _make_precompile_fn(inductors: Any, choices: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor calls this when it lowers an operator that has several choices."""
    if _has_templates(choices):
        with left_to_inductor("a template"):
            from tunepool.api.inductor import templates

            choices = templates.compile_ahead(inductors.__self__, _by_name(inductors, choices, *args, **kwargs))
    return inductors(choices, *args, **kwargs)


def _make_benchmark_fn(inductors: Any, choices: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor calls this when it needs the times of an operator's choices, and its cache has none."""
    time_with_inductor = inductors(choices, *args, **kwargs)
    if _has_templates(choices):
        with left_to_inductor("a template"):
            from tunepool.api.inductor import templates

            given = _by_name(inductors, choices, *args, **kwargs)
            return functools.partial(templates.time_choices, given, time_with_inductor)
    return time_with_inductor


def _triton(inductors: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
    """Inductor calls this to compile each kernel of a graph, once as it writes the graph and once as it loads it."""
    if _USER_KERNEL_MARK in source_code or (_DESCENT_MARK in source_code and covers_generated_kernels()):
        with left_to_inductor(kernel_name):
            from tunepool.api.inductor import first_launch

            deferred = first_launch.defer_source(kernel_name, source_code)
            if deferred is not None:
                return deferred
    return inductors(kernel_name, source_code, *args, **kwargs)


def _benchmark_codegened_module(inductors: Any, mod: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor calls this to time a kernel for a decision on fusion. Its first launch tunes that kernel."""
    if covers_generated_kernels():
        with left_to_inductor("a kernel that may be fused"):
            from tunepool.api.inductor import first_launch

            first_launch.defer_fusion_candidate(mod.triton_)
    return inductors(mod, *args, **kwargs)


def _precompile_module_level_kernels(inductors: Any, scope: dict[str, Any]) -> Any:
    """Inductor calls this to compile whatever is still uncompiled when it has loaded a graph."""
    first_launch = sys.modules.get("tunepool.api.inductor.first_launch")  # until it is imported, nothing is deferred
    if first_launch is not None:
        scope = {name: value for name, value in scope.items() if not first_launch.is_deferred(value)}
    return inductors(scope)


# Each method's name, with its class under `torch._inductor` and its replacement.
_HOOKS: dict[str, tuple[str, Callable[..., Any]]] = {
    "make_precompile_fn": ("select_algorithm:AlgorithmSelectorCache", _make_precompile_fn),
    "make_benchmark_fn": ("select_algorithm:AlgorithmSelectorCache", _make_benchmark_fn),
    "triton": ("async_compile:AsyncCompile", _triton),
    "benchmark_codegened_module": ("codegen.triton:TritonScheduling", _benchmark_codegened_module),
}
_HOOKS_FROM_2_16: dict[str, tuple[str, Callable[..., Any]]] = {
    "_precompile_module_level_kernels": ("async_compile:AsyncCompile", _precompile_module_level_kernels),
}
