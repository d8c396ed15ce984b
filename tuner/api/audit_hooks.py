"""Under `tunepool audit`, these hooks see every launch of a Triton kernel, with an autotuner or without.

`install` loads this file while torch may still be being imported, so the audit itself is imported at the first launch.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton import Config
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tunepool.api import autotuner
from tunepool.runtime.host import env


@dataclass
class _AutotunerCall:
    """This is a call of an autotuner's `run` that has not returned yet."""

    tuner: Autotuner
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_audited: bool = False


class _ThreadsState(threading.local):
    def __init__(self) -> None:
        self.calls: list[_AutotunerCall] = []
        self.is_auditing = False  # the launches of hooks and heuristics then pass through


_state = _ThreadsState()
_stand_ins: dict[int, Autotuner] = {}  # an autotuner with one config for each kernel that has none, by the kernel's id


@functools.cache
def install() -> None:
    """Audit every launch from now on."""
    autotuner.audited_run = _run_autotuner
    for kind in (JITFunction, InterpretedFunction):
        kind.run = _before_each_launch(kind.run)
    # A subclass's own `run` may never call Triton's.
    Autotuner.__init_subclass__ = classmethod(_watch_subclass)
    for subclass in Autotuner.__subclasses__():
        _watch_subclass(subclass)


def _run_autotuner(run: Callable[..., Any], tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Audit a launch, and make it with a sound config. `run` chooses one if the audit has not."""
    config = _audit(tuner, args, kwargs)
    with _noting(_AutotunerCall(tuner, args, kwargs, is_audited=True)):
        if config is None:
            return run(tuner, args, kwargs)
        return autotuner.launch_without_a_search(tuner, config, args, kwargs)


def _watch_subclass(subclass: type) -> None:
    run = vars(subclass).get("run")
    if run is None or run is autotuner.run:
        return

    @functools.wraps(run)
    def watched(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        with _noting(_AutotunerCall(tuner, args, kwargs)):
            return run(tuner, *args, **kwargs)

    subclass.run = watched  # type: ignore[attr-defined]


def _before_each_launch(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def audited(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = next((call for call in reversed(_state.calls) if call.tuner.base_fn is kernel.fn), None)
        if call is None:
            _audit(_stand_in_for(kernel), args, kwargs)
        elif not call.is_audited:  # a subclass has chosen by itself
            call.is_audited = True
            _audit(call.tuner, call.args, call.kwargs)
        return run(kernel, *args, **kwargs)

    return audited


def _stand_in_for(kernel: Any) -> Autotuner:
    if id(kernel) not in _stand_ins:
        as_launched = Config({}, num_warps=None, num_stages=None, num_ctas=None)
        _stand_ins[id(kernel)] = Autotuner(kernel, kernel.arg_names, [as_launched], [], None, None)
    return _stand_ins[id(kernel)]


def _audit(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config | None:
    folder: Path | None = env.audit_folder()
    if folder is None or _state.is_auditing or kwargs.get("warmup"):
        return None
    from tunepool.api.audited_program import config_for

    _state.is_auditing = True
    try:
        return config_for(folder, tuner, args, kwargs)
    finally:
        _state.is_auditing = False


@contextmanager
def _noting(call: _AutotunerCall) -> Iterator[None]:
    _state.calls.append(call)
    try:
        yield
    finally:
        _state.calls.pop()
