"""These functions replace `run` and `_bench` of Triton's `Autotuner`, both for the decorator and for `install`.

The search is imported when one is first needed, since this file may be loaded while torch is still being imported.
"""

import functools
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import triton
from triton import Config, knobs
from triton.backends import backends
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, driver
from triton.runtime.errors import OutOfResources, PTXASError

from tunepool.advice import advice_to_share_searches
from tunepool.api.buckets import Bucketing
from tunepool.api.settings import KernelSettings, options_of_install, with_overrides
from tunepool.log import logger
from tunepool.results import FAILED_TIMING, NoValidConfig, is_failed_timing
from tunepool.runtime.host import env
from tunepool.runtime.triton.kernels import innermost_kernel, is_interpreted
from tunepool.runtime.triton.launch import ZeroArguments
from tunepool.search import fallback
from tunepool.workloads import base

if TYPE_CHECKING:
    from tunepool.options import Options
    from tunepool.recordings.choosing import RecordedKey
    from tunepool.recordings.saving import UnsavedLaunch
    from tunepool.search.crashes import CrashRecorder
    from tunepool.search.search import Search
    from tunepool.workloads.triton import TritonWorkload

_TRITON_TIMES_A_LONE_CONFIG = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)
_MOST_PRIOR_WINNERS = 64
_MANY_KEY_VALUES = 10
_UNKNOWN_TIMING = [sys.float_info.max] * len(FAILED_TIMING)  # it beats only a failure, should a subclass compare them

Timings = dict[Config, Any]  # as in `Autotuner.configs_timings`, where the least wins


@dataclass(frozen=True)
class Call:
    """This is one call of an autotuned kernel, with its key."""

    tuner: Autotuner
    key: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`
    launch_hash: str = ""  # the end of the key, if a subclass's own loop makes the call

    @property
    def name(self) -> str:
        return str(self.tuner.base_fn.__name__)

    @property
    def positional(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False))


@dataclass(frozen=True)
class _Answer:
    """An answer is a search's result in Triton's terms. It keeps none of the call's tensors alive."""

    configs: list[Config]
    winner: Config
    timings: Timings  # of the configs that were tried
    cache_hit: bool = False
    crashes: "CrashRecorder | None" = None
    input_signature: str = ""

    def has_rejected(self, config: Config) -> bool:
        """Return whether the config was one of the search's, and has failed or was left untried."""
        return config in self.configs and is_failed_timing(self.timings.get(config, list(FAILED_TIMING)))


@dataclass
class _BenchLoop:
    """A bench loop is a series of `_bench` calls, one for each config, which a single search answers."""

    configs: list[Config] | None = None  # None if the loop is a subclass's own, and so has configs of its own
    launch_hash: str = ""  # of the arguments that `answer` is about
    answer: _Answer | None = None
    failure: Exception | None = None  # of the search, which a subclass may have caught


@dataclass
class _State:
    """This is what tunepool keeps for one autotuner."""

    # There are two locks, since a subclass that `run` waits for may call `_bench` on another thread.
    choosing: threading.RLock = field(default_factory=threading.RLock)
    benching: threading.RLock = field(default_factory=threading.RLock)
    loop: _BenchLoop = field(default_factory=_BenchLoop)
    prior_winners: list[Config] = field(default_factory=list)  # the latest first; the autotuner's cache may be no dict
    key_values: defaultdict[str, set[object]] = field(default_factory=lambda: defaultdict(set))  # by argument
    recorded: dict[tuple[Any, ...], "RecordedKey"] = field(default_factory=dict)  # by key


class _ThreadsSearches(threading.local):
    """This has the code of each kernel whose search is under way on the current thread."""

    def __init__(self) -> None:
        self.kernels: list[object] = []


displaced: dict[str, Callable[..., Any]] = {}  # Triton's methods by name, while `install` has put ours in their place
audited_run: Callable[..., Any] | None = None  # under `tunepool audit`, every launch goes through this
_under_way = _ThreadsSearches()
# These are kept beside the autotuners, which must stay fit for pickling and forking. They go by the autotuners' ids,
# since a subclass may define equality.
settings_by_tuner: dict[int, KernelSettings] = {}
_states: dict[int, _State] = {}
os.register_at_fork(after_in_child=_states.clear)


def run(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    """Launch the kernel with the best config for its key, and search for that first if the key is new."""
    if audited_run is not None:
        return audited_run(_run, tuner, args, kwargs)
    return _run(tuner, args, kwargs)


def _run(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    settings = settings_of(tuner)
    if len(tuner.configs) <= 1:
        return _launch(tuner, tuner.configs[0], args, kwargs)
    key = tuning_key(tuner, args, kwargs, settings.buckets)
    if key in tuner.cache:
        if settings.is_recording:
            _record_if_a_variant(Call(tuner, key, args, kwargs))
        return _launch(tuner, tuner.cache[key], args, kwargs)
    if is_left_to_triton(tuner):
        return _tritons("run")(tuner, *args, **kwargs)
    call = Call(tuner, key, args, kwargs)
    if kwargs.get("warmup"):
        return _compile_all(call)
    answer = _choose_once(call)
    with _watching_first_launch(call, answer):
        return _launch(tuner, tuner.cache[key], args, kwargs)


def bench(tuner: Autotuner, /, *args: Any, config: Config, **kwargs: Any) -> Any:
    """Return one config's timing, for a subclass that asks so. The first question starts the search for them all."""
    if env.in_worker():
        from tunepool.workloads.autotuner_call import AutotunerWithTimer

        timed = AutotunerWithTimer(tuner, getattr(tuner, "nargs", {}))
        return _tritons("_bench")(timed, *args, config=config, **kwargs)
    if is_left_to_triton(tuner) or kwargs.get("warmup"):
        return _tritons("_bench")(tuner, *args, config=config, **kwargs)
    from tunepool.runtime.torch_modes import outside_torch_modes

    state = _state_of(tuner)
    with state.benching, outside_torch_modes():
        if state.loop.failure is not None:
            raise state.loop.failure
        try:
            call = _call_keyed_by_its_launch(tuner, args, kwargs)
        except Exception as error:
            fallback.raise_unless_recoverable(error, _expected_errors(tuner))
            if env.frozen():
                raise
            fallback.announce_once(tuner, tuner.base_fn.__name__, fallback.describe(error))
        else:
            return _timing_of(config, call, state.loop)
        return _tritons("_bench")(tuner, *args, config=config, **kwargs)


def settings_of(tuner: Autotuner) -> KernelSettings:
    """Return an autotuner's settings, as they were at its first launch. Every launch pays for this."""
    settings = settings_by_tuner.get(id(tuner))
    if settings is None:
        settings = KernelSettings(vars(tuner).get("tunepool_options"), vars(tuner).get("tunepool_buckets", {}))
        if options_of_install or env.settings_file() is not None:
            settings = with_overrides(settings, tuner.base_fn, tuner.arg_names, tuner.keys)
        settings = replace(settings, is_recording=env.recording() is not None)
        settings_by_tuner[id(tuner)] = settings
        weakref.finalize(tuner, settings_by_tuner.pop, id(tuner), None)
    return settings


def tuning_key(
    tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any], buckets: Mapping[str, Bucketing]
) -> tuple[Any, ...]:
    """Return the key as Triton makes it, since programs look into `.cache`. Every launch pays for this."""
    parameters = tuner.arg_names
    named = dict(zip(parameters, args, strict=False))
    for name, value in kwargs.items():
        if name in parameters:
            named[name] = value
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    for name, bucket_of in buckets.items():
        if name in named:
            named[name] = bucket_of(named[name])
    return (*[named[name] for name in tuner.keys if name in named], *dtypes)


def launch_without_a_search(tuner: Autotuner, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launch the kernel with this config, and leave the autotuner as a search with that winner would."""
    if len(tuner.configs) > 1:
        call = call_of(tuner, args, kwargs)
        if call.key not in tuner.cache:
            tuner.bench_time = 0.0
            tuner.configs_timings = {config: _UNKNOWN_TIMING.copy()}
            _reset_for_the_launch(call, config)
        tuner.cache[call.key] = config
    return _launch(tuner, config, args, kwargs)


def call_of(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return the autotuner's call with these arguments, under the key that its settings give them."""
    return Call(tuner, tuning_key(tuner, args, kwargs, settings_of(tuner).buckets), args, kwargs)


@contextmanager
def choosing(tuner: Autotuner, pruned: list[Config], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Config]:
    """Give the config that `run` would launch after this pruning, to a block that launches it in some other way."""
    call = call_of(tuner, args, kwargs)
    answer = _choose_once(call, pruned)
    with _watching_first_launch(call, answer):
        yield tuner.cache[call.key]


def _reset_for_the_launch(call: Call, winner: Config) -> None:
    """Run the hook that Triton runs between a search and the real launch."""
    pre_hook = _pre_hook_of(call.tuner)
    if pre_hook is not None:
        pre_hook(call.positional | call.kwargs | winner.all_kwargs(), reset_only=True)


def _launch(tuner: Autotuner, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    values = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | values)
    return tuner.fn.run(*args, **kwargs, **values)


def _tritons(method: str) -> Callable[..., Any]:
    """Return Triton's own method of that name, whether or not `install` has displaced it."""
    return displaced.get(method) or getattr(Autotuner, method)


def _state_of(tuner: Autotuner) -> _State:
    if id(tuner) not in _states:
        weakref.finalize(tuner, _states.pop, id(tuner), None)
    return _states.setdefault(id(tuner), _State())


# Choosing a config for a new key.


def _choose_once(call: Call, pruned: list[Config] | None = None) -> _Answer | None:
    """Put the key's winner into the autotuner's cache. Return the search's answer, unless no search was needed."""
    from tunepool.runtime.torch_modes import outside_torch_modes

    tuner = call.tuner
    state = _state_of(tuner)
    with state.choosing:
        if call.key in tuner.cache:
            return None  # another thread was first
        configs = pruned or pruned_configs(call)
        if len(configs) == 1 and not _TRITON_TIMES_A_LONE_CONFIG:
            tuner.cache[call.key] = configs[0]
            return None
        began = time.monotonic()
        with _showing_arguments(call), outside_torch_modes():
            answer = _answer_to(call, configs, state)
            tuner.bench_time = time.monotonic() - began
            tuner.configs_timings = answer.timings
            _reset_for_the_launch(call, answer.winner)
        tuner.cache[call.key] = answer.winner
    _tell_tritons_listeners(call, answer)
    return answer


def _answer_to(call: Call, configs: list[Config], state: _State) -> _Answer:
    """Return the answer for a new key: from a table or a frozen process, or else from a search."""
    has_own_bench = getattr(call.tuner._bench, "__func__", None) is not bench
    if has_own_bench and env.frozen():  # such a subclass's searches are stored under the keys that `bench` makes
        answer = _without_a_search(_call_keyed_by_its_launch(call.tuner, call.args, call.kwargs), configs)
    else:
        answer = _without_a_search(call, configs)
    if answer is not None:
        return answer
    _warn_of_many_key_values(call, state)
    return _ask_subclass(call, configs, state) if has_own_bench else _search(call, configs)


def _search(call: Call, configs: list[Config]) -> _Answer:
    """Search these configs. No error of tunepool's own ends a program that Triton would have run."""
    state = _state_of(call.tuner)
    kernel = call.tuner.base_fn.__code__
    is_nested = kernel in _under_way.kernels
    _under_way.kernels.append(kernel)
    search = None
    try:
        try:
            search = _new_search(call, configs, state.prior_winners)
            answer = _run_search(search, configs, is_nested)
        except Exception as error:
            if search is not None and search.has_raised_in_a_launch:
                raise  # Triton would have raised it too
            fallback.raise_unless_recoverable(error, _expected_errors(call.tuner))
            _announce_last_resort(call, search, error)
            answer = None
        answer = answer or _last_resort_search(call, configs, search)
    finally:
        _under_way.kernels.pop()
    others = [config for config in state.prior_winners if config is not answer.winner]
    state.prior_winners = [answer.winner, *others][:_MOST_PRIOR_WINNERS]
    return answer


def _new_search(call: Call, configs: list[Config], prior_winners: list[Config]) -> "Search":
    from tunepool.search.search import Search
    from tunepool.strategies.space import Listed

    workload, options = _workload_and_options(call, configs)
    return Search(workload, Listed(configs), options, prior_winners=prior_winners)


def _workload_and_options(call: Call, configs: list[Config]) -> tuple["TritonWorkload", "Options"]:
    from tunepool.options import DEFAULT_OPTIONS
    from tunepool.workloads.autotuner_call import AutotunerCall
    from tunepool.workloads.kernel import DECORATOR
    from tunepool.workloads.triton import TritonWorkload

    tuner = call.tuner
    options = (settings_of(tuner).options or DEFAULT_OPTIONS).for_configs(configs)
    convention = AutotunerCall(
        tuner=tuner,
        args=call.args,
        kwargs=call.kwargs,
        pre_hook=_pre_hook_of(tuner),
        post_hook=None if _is_tritons_hook(tuner.post_hook) else tuner.post_hook,
        tritons_bench=_tritons("_bench"),
        expected_errors=_expected_errors(tuner),
        launch_hash=call.launch_hash,
    )
    timing = options.timing_with(convention.user_timer)
    workload = TritonWorkload(
        fn=tuner.fn, convention=convention, key=call.key, origin=DECORATOR, check=options.check, timing=timing
    )
    return workload, options


def _run_search(search: "Search", configs: list[Config], is_nested: bool) -> _Answer:
    from tunepool.workloads.kernel import timings_ms

    if is_nested:  # in a pool it could wait for the lock that the outer search holds
        result = search.fall_back(base.FallbackReason("it is launched during its own search"))
    else:
        result = search.run()
    by_position = {trial.position: timing for trial, timing in zip(result.trials, timings_ms(result), strict=True)}
    timings = {configs[position]: timing for position, timing in by_position.items()}
    timings[result.best.config] = by_position[result.best.position]  # the winner may be listed twice
    signature = search.input_signature(result.best.position)
    return _Answer(configs, result.best.config, timings, result.cache_hit, search.crashes, signature)


def _announce_last_resort(call: Call, search: "Search | None", error: Exception) -> None:
    """Warn that tunepool itself has failed, unless the fallback has just warned of the same error."""
    cause = fallback.describe(error)
    reason = None if search is None else search.fallback_reason
    if reason is None:
        fallback.announce_once(call.tuner, call.name, cause)
    elif reason.unexpected_error != repr(error):
        fallback.announce(call.name, cause)


def _last_resort_search(call: Call, configs: list[Config], search: "Search | None") -> _Answer:
    """Time the configs with nothing of tunepool's in the loop, but leave out those that are known to be bad."""
    known_bad = {} if search is None else search.known_bad
    timings = {config: list(FAILED_TIMING) for config in configs}
    tried = [config for position, config in enumerate(configs) if position not in known_bad]
    with _showing_arguments(call):
        for config in tried:
            timings[config] = _tritons("_bench")(call.tuner, *call.args, config=config, **call.kwargs)
    return _Answer(configs, min(tried, key=timings.__getitem__), timings)


def _expected_errors(tuner: Autotuner) -> tuple[type[Exception], ...]:
    """Return the errors that are raised in place of causing a fallback.

    A user of the decorator should see that their daemon is unreachable. A program under `install` should keep running.
    """
    return (ConnectionError,) if "tunepool_options" in vars(tuner) else ()


def _pre_hook_of(tuner: Autotuner) -> Any:
    """Return the hook that runs before each trial: the user's, or one that does `reset_to_zero`, or None."""
    if not _is_tritons_hook(tuner.pre_hook):
        return tuner.pre_hook
    return ZeroArguments(tuple(tuner.reset_to_zero)) if tuner.reset_to_zero else None


def _is_tritons_hook(hook: object) -> bool:
    """Return whether Triton made the hook. Subclasses replace hooks without setting `user_defined_pre_hook`."""
    return bool(getattr(hook, "__module__", None) == Autotuner.__module__)


def pruned_configs(call: Call) -> list[Config]:
    """Return the configs that the autotuner's own pruning leaves for this call."""
    with _showing_arguments(call):
        configs = list(call.tuner.prune_configs(call.kwargs))
    if not configs:
        raise ValueError("the search space is empty: pruning left no config")
    for config in configs:
        if not hasattr(config, "all_kwargs"):  # Triton takes any object with the same members
            raise TypeError(f"configs must be triton.Config objects, not {type(config).__name__}")
        conflicts = sorted(call.kwargs.keys() & config.kwargs.keys())
        if conflicts:
            raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)}: the configs set them too")
    return configs


@contextmanager
def _showing_arguments(call: Call) -> Iterator[None]:
    """Put the positional arguments where Triton's own methods look for them."""
    before = getattr(call.tuner, "nargs", None)
    call.tuner.nargs = call.positional
    try:
        yield
    finally:
        call.tuner.nargs = before


@contextmanager
def _watching_first_launch(call: Call, answer: _Answer | None) -> Iterator[None]:
    """Mark the winner bad if it faults within the block. If that cannot be arranged, the launch goes ahead anyway."""
    with ExitStack() as stack:
        try:
            if answer is not None and answer.crashes is not None and answer.winner in answer.configs:
                position = answer.configs.index(answer.winner)
                stack.enter_context(answer.crashes.watching(position, answer.input_signature))
        except Exception as error:
            fallback.raise_unless_recoverable(error, _expected_errors(call.tuner))
            cause = fallback.describe(error)
            logger.warning("%s: a fault in its first launch would not be remembered: %s", call.name, cause)
        yield


def _compile_all(call: Call) -> Any:
    """Serve `.warmup()` through an outer wrapper. Its tensors may be mocks, so nothing is timed and nothing chosen."""
    compiled = []
    for config in pruned_configs(call):
        try:
            compiled.append(call.tuner.fn.run(*call.args, **call.kwargs, **config.all_kwargs()))
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError) as error:  # Triton skips these too
            refusal = error
    if not compiled:
        raise refusal
    return compiled[0]


def _tell_tritons_listeners(call: Call, answer: _Answer) -> None:
    """Report the search as Triton would, to its listener and under TRITON_PRINT_AUTOTUNING."""
    tuner = call.tuner
    listener = getattr(knobs.autotuning, "listener", None)
    if listener is not None:
        listener(
            fn=innermost_kernel(tuner.fn),
            key=call.key,
            best_config=answer.winner,
            configs_timings=tuner.configs_timings,
            duration=None if answer.cache_hit else tuner.bench_time,
            cache_hit=answer.cache_hit,
        )
    if knobs.autotuning.print and not answer.cache_hit:
        print(
            f"Triton autotuning for function {call.name},\nwith key as {call.key},\n"
            f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {answer.winner};"
        )


def _warn_of_many_key_values(call: Call, state: _State) -> None:
    """Warn, once for each, of the key's arguments that cause one search after another."""
    named = call.positional | call.kwargs
    bucketed = settings_of(call.tuner).buckets
    for name in call.tuner.keys:
        values = state.key_values[name]
        if name not in named or name in bucketed or len(values) == _MANY_KEY_VALUES:
            continue
        try:
            values.add(hash(named[name]))  # the value itself may be a tensor, which must not be kept alive
        except TypeError:  # a subclass's cache may take lists
            values.add(repr(named[name]))
        if len(values) == _MANY_KEY_VALUES:
            message = "%s: the key argument %s has had %d values, and each takes a search of its own.\n%s"
            logger.warning(message, call.name, name, len(values), advice_to_share_searches(name, call.name))


# Choosing without a search: from a table, or in a frozen process.


def _without_a_search(call: Call, configs: list[Config]) -> _Answer | None:
    """Return the answer of a frozen process, or else that of a table which has this key. Otherwise return None."""
    if not env.frozen() and (env.table() is None or env.force()):
        return None
    from tunepool.recordings.choosing import choice_for, last_resort

    try:
        choice, recorded = choice_for(unsaved_launch(call, configs))
    except Exception as error:
        fallback.raise_unless_recoverable(error, ())
        cause = str(error) if isinstance(error, base.CannotIsolate) else fallback.describe(error)
        logger.warning("%s: no earlier result can be used, and nothing recorded: %s", call.name, cause)
        if not env.frozen():
            return None
        first = last_resort(call.name, call.key, configs)
        return _Answer(configs, first, {first: _UNKNOWN_TIMING.copy()}, cache_hit=True)
    if choice is None:
        return None
    if recorded is not None and not call.launch_hash:  # with that hash, each launch has a key of its own
        _state_of(call.tuner).recorded[call.key] = recorded
    winner = configs[choice.position]
    timing = _UNKNOWN_TIMING.copy() if choice.time_us is None else [choice.time_us / 1000] * len(FAILED_TIMING)
    return _Answer(configs, winner, {winner: timing}, True, choice.crashes, choice.input_signature)


def unsaved_launch(call: Call, configs: list[Config]) -> "UnsavedLaunch":
    """Return the call with all that a search of these configs would be given."""
    from tunepool.recordings.saving import UnsavedLaunch
    from tunepool.strategies.space import Listed

    workload, options = _workload_and_options(call, configs)
    return UnsavedLaunch(workload, Listed(configs), options, settings_of(call.tuner).buckets)


def _record_if_a_variant(call: Call) -> None:
    """Look at a later launch of a key, in a process that records. Every launch there pays for this."""
    recorded = _state_of(call.tuner).recorded.get(call.key)
    if recorded is None or call.kwargs.get("warmup"):
        return
    from tunepool.recordings.choosing import record_if_a_variant
    from tunepool.recordings.outline import outline_of
    from tunepool.runtime.torch_modes import outside_torch_modes

    with outside_torch_modes():
        outline = outline_of(call.positional | call.kwargs | {"grid": None}, recorded.constants)
        if outline not in recorded.outlines:
            recorded.outlines.add(outline)
            record_if_a_variant(unsaved_launch(call, recorded.configs), recorded)


# Subclasses that override `_bench`, or that call it from a loop of their own.


def _ask_subclass(call: Call, configs: list[Config], state: _State) -> _Answer:
    """Let the timings of a subclass's `_bench` decide, among the configs that the search has not rejected."""
    outer = state.loop
    loop = state.loop = _BenchLoop(configs)
    try:
        timings = {config: call.tuner._bench(*call.args, config=config, **call.kwargs) for config in configs}
    finally:
        # A later call of `_bench` about the same launch needs no new search.
        outer.answer = loop.answer
        outer.launch_hash = loop.launch_hash
        state.loop = outer
    if loop.failure is not None:
        raise loop.failure
    searched = loop.answer
    if searched is None:
        cause = f"{type(call.tuner).__name__}._bench times configs in its own way"
        fallback.announce_once(call.tuner, call.name, cause)
        return _Answer(configs, min(timings, key=timings.__getitem__), timings)
    allowed = [config for config in timings if not searched.has_rejected(config)]
    allowed.sort(key=lambda config: config is not searched.winner)  # so that the search's winner wins a tie
    return replace(searched, winner=min(allowed or timings, key=timings.__getitem__), timings=timings)


def _call_keyed_by_its_launch(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return the call with a hash of its arguments at the end of its key, since a subclass's key may be finer."""
    from tunepool.runtime.payload.fingerprint import fingerprint

    launch = fingerprint((args, {name: value for name, value in kwargs.items() if name != "grid"}))
    key = tuning_key(tuner, args, kwargs, settings_of(tuner).buckets)
    return Call(tuner, (*key, launch), args, kwargs, launch)


def _timing_of(config: Config, call: Call, loop: _BenchLoop) -> Any:
    """Return a config's timing from the loop's search, which runs now unless it has covered this config and launch."""
    launch = call.launch_hash
    if loop.answer is None or loop.launch_hash != launch or config not in loop.answer.configs:
        configs = _likely_configs(call) if loop.configs is None else loop.configs
        is_listed = config in configs
        try:
            configs = configs if is_listed else [config]
            loop.answer = _without_a_search(call, configs) or _search(call, configs)
        except Exception as error:
            if not is_listed and isinstance(error, NoValidConfig):
                logger.warning("%s", error)
                return list(FAILED_TIMING)
            if loop.configs is not None:
                loop.failure = error
            raise
        loop.launch_hash = launch
    return loop.answer.timings.get(config, list(FAILED_TIMING))  # a budget may have left it untried


def _likely_configs(call: Call) -> list[Config]:
    """Return the configs that a subclass with a loop of its own is likely to ask about."""
    try:
        return pruned_configs(call)
    except Exception as error:  # that loop need not prune as Triton does
        logger.info("%s: each config is searched by itself, since pruning raises %r", call.name, error)
        return []


# Autotuners that are left to Triton.


def is_left_to_triton(tuner: Autotuner) -> bool:
    """Return whether Triton's own search serves this autotuner."""
    # A worker never opens a pool, and is isolated already.
    return env.in_worker() or env.disabled() or settings_of(tuner).skip or _is_for_another_vendor(tuner)


def _is_for_another_vendor(tuner: Autotuner) -> bool:
    """Return whether the kernel runs on a GPU that is not NVIDIA's, and say so the first time."""
    kernel: Any = tuner
    while hasattr(kernel, "fn") and not is_interpreted(kernel):
        kernel = kernel.fn
    backend = None if is_interpreted(kernel) else _active_backend()
    if backend in (None, "cuda"):
        return False
    fallback.refuse_if_strict(tuner.base_fn.__name__, f"Triton's backend is {backend}, and a pool needs an NVIDIA GPU")
    _warn_of_backend_once(backend)
    return True


def _active_backend() -> str | None:
    """Return the name of the Triton backend that launches kernels, or None without any GPU."""
    if getattr(driver, "_active", None) is None and env.tritons_chosen_backend() is None:
        # Asking NVIDIA's driver would build it, which the workers do while the kernels compile.
        active = [name for name, backend in backends.items() if backend.driver.is_active()]
        if not active:
            return None
        if active == ["nvidia"]:
            return "cuda"
    return str(driver.active.get_current_target().backend)


@functools.cache
def _warn_of_backend_once(backend: str) -> None:
    logger.warning("Triton's backend is %s, and a pool needs an NVIDIA GPU: all kernels are left to Triton", backend)
