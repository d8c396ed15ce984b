"""The search for one call of a Triton autotuner: in a pool, or failing that in this process."""

import ast
import dataclasses
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from triton import Config
from triton.runtime import Autotuner

from tunepool.api.call import FAILED, KernelCall, own_do_bench
from tunepool.api.fallback import cause_of
from tunepool.api.in_process import put_back_afterwards, time_in_process
from tunepool.api.kernel_search import FAILURES_AT_LAUNCH, KernelSearch
from tunepool.api.kernel_settings import settings_of
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.api.site import DECORATOR, Site
from tunepool.api.subject import Candidate
from tunepool.api.triton_kernel import TritonKernel
from tunepool.options import EVENTS, Options
from tunepool.protocol.types import Outcome, Status
from tunepool.results import NoValidConfig, Trial
from tunepool.runtime.payload.arguments import find_pointer_distance, find_raw_pointer, input_signature, leaves_of
from tunepool.runtime.payload.entries import UserTimer
from tunepool.runtime.timers import low_memory_do_bench
from tunepool.runtime.torch_modes import without_traces
from tunepool.runtime.triton.kernels import is_interpreted, is_kernel, take_apart
from tunepool.runtime.triton.launch import HookFailed, Hooks
from tunepool.runtime.triton.record import Recorder

_EXCEPTION = re.compile(r"\w+:")  # how a trial's detail begins if it raised, and its worker was not lost


def in_a_pool(call: KernelCall, configs: Sequence[Config], leads: Sequence[Config]) -> Ranking | Obstacle:
    """Search in a pool. `leads` are the configs that have won for other keys."""
    tuner, options = call.tuner, _options(call.tuner, configs)
    try:
        subject = TritonKernel(tuner.fn)
    except TypeError as error:
        return Obstacle(str(error))
    do_bench = own_do_bench(tuner)
    timer = None if do_bench is None else UserTimer(do_bench, restores=bool(tuner.restore_value))
    site = Site(subject, call.key, DECORATOR, options, timer)
    candidates = [
        Candidate(each, each.all_kwargs(), call.args, call.kwargs | each.all_kwargs(), call.hooks(each), _bulk(each))
        for each in configs
    ]
    inputs = call.without_grid
    before_any_reset = input_signature(inputs)
    search = KernelSearch(site, candidates, inputs, options.check, lambda index: before_any_reset)
    try:
        return _run(call, subject, search, leads)
    except Exception as error:
        return search.obstacle(cause_of(error, tuner))


def _run(call: KernelCall, subject: TritonKernel, search: KernelSearch, leads: Sequence[Config]) -> Ranking | Obstacle:
    try:
        ranking = search.run(leads)
    except NoValidConfig as error:
        return _after_all_failed(call, subject, search, error)
    if isinstance(ranking, Ranking) and (trial := _failed_only_in_a_worker(call, ranking.trials)) is not None:
        return search.obstacle(trial.detail)
    return ranking


def _after_all_failed(call: KernelCall, subject: TritonKernel, search: KernelSearch, error: NoValidConfig) -> Obstacle:
    """Raise the error, unless the launch may work in the caller all the same."""
    launched = next((trial.config for trial in error.trials if trial.status in FAILURES_AT_LAUNCH), None)
    if launched is not None and (cause := _addresses_in_launch(call, subject, launched)):
        return search.obstacle(cause, trusts_launches=False)
    trials = search.trials
    raised = [index for index, trial in trials.items() if _has_raised(trial)]
    if not raised:
        raise error
    others = {index: Outcome(trial.status, trial.detail) for index, trial in trials.items() if index not in raised}
    # Without the store's verdicts, which are the workers'.
    return Obstacle(f"it works here, but in a worker: {trials[raised[0]].detail}", None, others, otherwise=error)


def _addresses_in_launch(call: KernelCall, subject: TritonKernel, config: Config) -> str:
    """Return which argument depends on where this process has its tensors, counting those that heuristics add."""
    values = config.all_kwargs()
    launch = Recorder(call.tuner.fn, None).record(call.args, call.kwargs | values, Hooks()).launch
    named = dict(zip(subject.arg_names, launch.args, strict=False)) | launch.kwargs
    leaves = [(name, leaf) for name, leaf in leaves_of(named) if name not in values]
    if holder := find_raw_pointer(leaves, on_gpu=not is_interpreted(subject.kernel)):
        return f"the argument {holder} holds raw addresses, which mean nothing in another process"
    if holder := find_pointer_distance(leaves, _names_of_sizes(subject.kernel)):
        return f"the argument {holder} holds the distance between two tensors, which differs in another process"
    return ""


def _has_raised(trial: Trial) -> bool:
    return trial.status in (Status.ERROR, Status.COMPILE_ERROR) and bool(_EXCEPTION.match(trial.detail))


def _names_of_sizes(kernel: Any) -> set[str]:
    """Return the names that the kernel uses as bounds, as its masks do."""
    parts, names = take_apart(kernel), set()
    for node in ast.walk(ast.parse(parts.source if parts else "")):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return names


def _failed_only_in_a_worker(call: KernelCall, trials: Sequence[Trial]) -> Trial | None:
    """Return a trial whose hook has raised in a worker and does not here, such as one that grows a workspace."""
    for trial in trials:
        if trial.status is Status.ERROR and f"{HookFailed.__name__}: " in trial.detail:
            kwargs = call.kwargs | trial.config.all_kwargs()
            try:
                Recorder(call.tuner.fn, None).try_hooks(call.args, kwargs, call.hooks(trial.config))
            except Exception:
                continue  # the error is the config's own, and its trial has reported it
            return trial
    return None


def in_this_process(
    call: KernelCall,
    configs: Sequence[Config],
    leads: Sequence[Config],
    obstacle: Obstacle,
    bench: Callable[[Any, Config], Any],
) -> Ranking:
    """Search with Triton's own trials. `bench` takes an autotuner and a config."""
    tuner = call.tuner
    runs_users_code = not is_kernel(tuner.fn) or any(call.hooks(config) != Hooks() for config in configs)
    declared = *tuner.restore_value, *tuner.reset_to_zero
    with put_back_afterwards(call.name, call.without_grid, declared):
        timed = WithTimer(tuner)
        with without_traces() if runs_users_code else nullcontext():  # which slows every launch
            options = _options(tuner, configs)
            return time_in_process(call.name, configs, lambda config: bench(timed, config), obstacle, options, leads)


class WithTimer:
    """An autotuner as Triton's `_bench` sees it, with our timer unless it has its own. The autotuner is not changed."""

    def __init__(self, tuner: Autotuner) -> None:
        self._tuner = tuner
        self._timer = own_do_bench(tuner) or low_memory_do_bench()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)

    def do_bench(self, *args: Any, **kwargs: Any) -> Any:
        timing = self._timer(*args, **kwargs)
        # The config has run, and must not pass for one that Triton has skipped.
        return [sys.float_info.max] * 3 if isinstance(timing, list) and timing == list(FAILED) else timing


def _options(tuner: Autotuner, configs: Sequence[Config]) -> Options:
    """For one search. A baseline that has been pruned is not timed."""
    options = settings_of(tuner).options or Options()
    if own_do_bench(tuner) is not None:  # `install` and the settings file may have set these for many kernels
        options = dataclasses.replace(options, timer=EVENTS, race=True)
    baseline = options.baseline if options.baseline is not None and options.baseline in configs else None
    policy = options.policy.for_one_search()
    return dataclasses.replace(options, policy=policy, baseline=baseline, kernel=tuner.base_fn.__name__)


def _bulk(config: Config) -> int:
    """Roughly a thread's share of a tile."""
    sizes = [value for value in config.kwargs.values() if type(value) is int and value > 0]
    return math.prod(sizes) // int(getattr(config, "num_warps", None) or 1)
