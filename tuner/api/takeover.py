"""The one replacement for the methods of Triton's `Autotuner`, shared by the decorator and `install`.

The search is imported when one is first needed: this file may be loaded while torch is still being imported.
"""

import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import triton
from triton import Config, knobs
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from tunepool.api.call import FAILED, KernelCall, Timings
from tunepool.api.fallback import cause_of
from tunepool.api.guarded_search import Answer, GuardedSearch
from tunepool.api.kernel_settings import settings_of
from tunepool.api.keys import KeyWatch, tuning_key
from tunepool.api.vendors import is_for_another_vendor
from tunepool.log import logger
from tunepool.results import NoValidConfig
from tunepool.runtime.host import env
from tunepool.runtime.triton.kernels import innermost_kernel

displaced: dict[str, Callable[..., Any]] = {}  # Triton's methods, while ours are installed
_TIMES_A_LONE_CONFIG = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


def _tritons(method: str) -> Callable[..., Any]:
    return displaced.get(method) or getattr(Autotuner, method)


@dataclass
class _Asking:
    """Our `run` is going through a subclass's `_bench`, which may call ours."""

    configs: list[Config]
    failure: Exception | None = None  # of the search, which the subclass may have caught


@dataclass
class _State:
    # Two locks, since a subclass that `run` waits for may call `_bench` on another thread.
    choosing: threading.RLock = field(default_factory=threading.RLock)
    benching: threading.RLock = field(default_factory=threading.RLock)
    keys: KeyWatch = field(default_factory=KeyWatch)
    search: GuardedSearch = field(default_factory=lambda: GuardedSearch(lambda: _tritons("_bench")))
    benched: str | None = None  # the launch that `answer` is about
    answer: Answer | None = None  # the latest for `_bench`
    asking: _Asking | None = None


# Kept beside the autotuners rather than in them, which must stay fit for pickling and forking. They go by their ids,
# since a subclass may define equality.
_states: dict[int, _State] = {}
os.register_at_fork(after_in_child=_states.clear)


def _state_of(tuner: Autotuner) -> _State:
    if id(tuner) not in _states:
        weakref.finalize(tuner, _states.pop, id(tuner), None)
    return _states.setdefault(id(tuner), _State())


def _left_to_triton(tuner: Autotuner) -> bool:
    # A worker never opens a pool, and is isolated already.
    return env.in_worker() or env.disabled() or settings_of(tuner).skip or is_for_another_vendor(tuner)


def run(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    buckets = settings_of(tuner).buckets
    if len(tuner.configs) > 1:
        key = tuning_key(tuner, args, kwargs, buckets)
        if key not in tuner.cache:
            call = KernelCall(tuner, key, args, kwargs)
            if _left_to_triton(tuner):
                return _tritons("run")(tuner, *args, **kwargs)
            if kwargs.get("warmup"):
                return _compile_all(call)
            with _choose_once(call):
                return _launch(tuner, tuner.cache[key], args, kwargs)
        config = tuner.cache[key]
    else:
        config = tuner.configs[0]
    return _launch(tuner, config, args, kwargs)


def _launch(tuner: Autotuner, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    values = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | values)
    return tuner.fn.run(*args, **kwargs, **values)


def bench(tuner: Autotuner, /, *args: Any, config: Config, **kwargs: Any) -> Any:
    """For subclasses that ask about one config at a time. The first question starts the search for them all."""
    if env.in_worker():
        from tunepool.api.call_search import WithTimer

        return _tritons("_bench")(WithTimer(tuner), *args, config=config, **kwargs)
    if _left_to_triton(tuner) or kwargs.get("warmup"):
        return _tritons("_bench")(tuner, *args, config=config, **kwargs)
    state = _state_of(tuner)
    with state.benching, _outside_torch_modes():
        if state.asking is not None and state.asking.failure is not None:
            raise state.asking.failure
        try:
            call = _call_with_its_own_key(tuner, args, kwargs)
        except Exception as error:
            state.search.announce(tuner.base_fn.__name__, cause_of(error, tuner))
        else:
            return _timing_of(config, call, state)
        return _tritons("_bench")(tuner, *args, config=config, **kwargs)


def _call_with_its_own_key(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    """Add the launch to the key, since a subclass may have a finer one than Triton's."""
    from tunepool.runtime.payload.fingerprint import fingerprint

    launch = fingerprint((args, {name: value for name, value in kwargs.items() if name != "grid"}))
    return KernelCall(tuner, (*tuning_key(tuner, args, kwargs, settings_of(tuner).buckets), launch), args, kwargs)


def _timing_of(config: Config, call: KernelCall, state: _State) -> Any:
    launch = call.key[-1]
    if state.answer is None or state.benched != launch or config not in state.answer.configs:
        configs = _listed_configs(call) if state.asking is None else state.asking.configs
        is_listed = config in configs
        try:
            state.answer = state.search.run(call, configs if is_listed else [config])
        except Exception as error:
            if not is_listed and isinstance(error, NoValidConfig):
                logger.warning("%s", error)
                return list(FAILED)
            if state.asking is not None:
                state.asking.failure = error
            raise
        state.benched = launch
    return state.answer.timings.get(config, list(FAILED))  # a budget may have left it untried


def _listed_configs(call: KernelCall) -> list[Config]:
    """Return the configs that a subclass with a loop of its own is likely to ask about."""
    try:
        return call.pruned_configs()
    except Exception as error:  # that loop need not prune as Triton does
        logger.info("%s: each config is searched by itself, since pruning raises %r", call.name, error)
        return []


def _choose_once(call: KernelCall) -> AbstractContextManager[object]:
    """Return the watch to keep over the winner's first launch."""
    tuner, state = call.tuner, _state_of(call.tuner)
    with state.choosing:
        if call.key in tuner.cache:
            return nullcontext()  # another thread was first
        configs = call.pruned_configs()
        if len(configs) == 1 and not _TIMES_A_LONE_CONFIG:
            tuner.cache[call.key] = configs[0]
            return nullcontext()
        state.keys.note(tuner, call.named, settings_of(tuner).buckets)
        began = time.monotonic()
        with call.arguments_on_show(), _outside_torch_modes():
            is_ours = getattr(tuner._bench, "__func__", None) is bench
            answer = state.search.run(call, configs) if is_ours else _ask_subclass(call, configs, state)
            tuner.bench_time, tuner.configs_timings = time.monotonic() - began, answer.timings
            call.reset(answer.winner)
        tuner.cache[call.key] = answer.winner
    _announce(call, answer)
    return _watch(call, answer)


def _ask_subclass(call: KernelCall, configs: list[Config], state: _State) -> Answer:
    """Let the subclass's timings decide, among the configs that the search has not ruled out."""
    outer, asking = state.asking, _Asking(configs)
    state.answer, state.asking = None, asking
    try:
        timings: Timings = {config: call.tuner._bench(*call.args, config=config, **call.kwargs) for config in configs}
    finally:
        state.asking = outer
    if asking.failure is not None:
        raise asking.failure
    searched: Answer | None = state.answer
    if searched is None:
        state.search.announce(call.name, f"{type(call.tuner).__name__}._bench times configs in its own way")
        return Answer(configs, min(timings, key=timings.__getitem__), timings)
    allowed = [config for config in timings if not searched.has_ruled_out(config)]
    allowed.sort(key=lambda config: config is not searched.winner)  # so that it wins a tie
    return dataclasses.replace(searched, winner=min(allowed or timings, key=timings.__getitem__), timings=timings)


@contextmanager
def _watch(call: KernelCall, answer: Answer) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            if answer.docket is not None and answer.winner in answer.configs:
                stack.enter_context(answer.docket.watching(answer.configs.index(answer.winner)))
        except Exception as error:
            cause = cause_of(error, call.tuner)
            logger.warning("%s: a fault in its first launch would not be remembered: %s", call.name, cause)
        yield


def _outside_torch_modes() -> AbstractContextManager[None]:
    from tunepool.runtime.torch_modes import outside_torch_modes

    return outside_torch_modes()


def _compile_all(call: KernelCall) -> Any:
    """`.warmup()` through an outer wrapper. Its tensors may be mocks, so nothing is timed and nothing chosen."""
    compiled = []
    for config in call.pruned_configs():
        try:
            compiled.append(call.tuner.fn.run(*call.args, **call.kwargs, **config.all_kwargs()))
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError) as error:  # those that Triton skips
            refusal = error
    if not compiled:
        raise refusal
    return compiled[0]


def _announce(call: KernelCall, answer: Answer) -> None:
    tuner, winner = call.tuner, answer.winner
    if (listener := getattr(knobs.autotuning, "listener", None)) is not None:
        listener(
            fn=innermost_kernel(tuner.fn),
            key=call.key,
            best_config=winner,
            configs_timings=tuner.configs_timings,
            duration=None if answer.cache_hit else tuner.bench_time,
            cache_hit=answer.cache_hit,
        )
    if knobs.autotuning.print and not answer.cache_hit:
        print(
            f"Triton autotuning for function {call.name},\nwith key as {call.key},\n"
            f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {winner};"
        )
