"""Under Triton's `Autotuner`, each config is launched with the caller's arguments plus its own values and hooks."""

import ast
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import triton.testing
from triton import Config
from triton.runtime import Autotuner

from tunepool.protocol.types import FAULTS_AT_LAUNCH, Outcome, Status
from tunepool.results import FAILED_TIMING, NoValidConfig, is_failed_timing
from tunepool.runtime.check import ReferenceReturns
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.arguments import find_pointer_distance, find_raw_pointer, input_signature, leaves_of
from tunepool.runtime.payload.entries import UserTimer
from tunepool.runtime.payload.fingerprint import stored_name
from tunepool.runtime.timers import low_memory_do_bench
from tunepool.runtime.torch_modes import is_capturing, without_traces
from tunepool.runtime.triton.kernels import is_kernel, snapshot_of
from tunepool.runtime.triton.launch import Hook, HookFailed, Hooks
from tunepool.runtime.triton.record import Recorder
from tunepool.workloads.base import CannotIsolate, Configs, Fallback, InProcessTimer
from tunepool.workloads.kernel import (
    AutotunerKey,
    CallingConvention,
    ConfigLaunch,
    KernelWorkload,
    SearchLaunches,
    holds_raw_addresses,
)
from tunepool.workloads.preserve import preserve_arguments

_SKIPPED_BY_TRITON = Outcome(Status.ERROR, "it did not compile, or is too large; TRITON_PRINT_AUTOTUNING=1 says which")


@dataclass(frozen=True, kw_only=True, eq=False)
class AutotunerCall(CallingConvention):
    """An autotuner call is one call of an autotuned kernel. It only reads the autotuner's attributes."""

    tuner: Autotuner
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`
    pre_hook: Hook | None  # `restore_value` needs none, since a worker restores all that a launch changes
    post_hook: Hook | None
    tritons_bench: Callable[..., Any]  # Triton's own `Autotuner._bench`, for the fallback
    expected_errors: tuple[type[Exception], ...] = ()
    launch_hash: str = ""  # as in `AutotunerKey`

    fallback = Fallback.ON_ANY_ERROR

    @property
    def inputs(self) -> dict[str, Any]:
        """Return the arguments by name. The grid is not among them: it is evaluated in the caller."""
        named = dict(zip(self.tuner.arg_names, self.args, strict=False)) | self.kwargs
        return {name: value for name, value in named.items() if name != "grid"}

    @property
    def autotuner_key(self) -> AutotunerKey:
        tuner = self.tuner
        named = {name: value for name, value in self.inputs.items() if name in tuner.arg_names}
        classes = [kind for kind in type(tuner).__mro__ if issubclass(kind, Autotuner)]
        return AutotunerKey(
            names=tuple(tuner.keys),
            values={name: named[name] for name in tuner.keys if name in named},
            dtypes={name: str(value.dtype) for name, value in named.items() if hasattr(value, "dtype")},
            launch_hash=self.launch_hash,
            classes=tuple(".".join(stored_name(kind)) for kind in classes),
        )

    @cached_attribute
    def signature(self) -> str:
        """Return a hash of the inputs' sizes and indices, as they were before any hook ran on them."""
        return "" if is_capturing() else input_signature(self.inputs)

    @property
    def user_timer(self) -> UserTimer | None:
        """Return the autotuner's own timing method, if it has one."""
        do_bench = own_do_bench(self.tuner)
        return None if do_bench is None else UserTimer(do_bench, restores=bool(self.tuner.restore_value))

    def make(self, workload: KernelWorkload, configs: Configs, planned: Sequence[int]) -> SearchLaunches:
        self.signature  # noqa: B018 - it is computed now, before `reset_to_zero` changes the inputs
        launches = {}
        for position, config in enumerate(configs.space):
            values = config.all_kwargs()
            launches[position] = ConfigLaunch(config, values, self.args, self.kwargs | values, self._hooks(config))
        return SearchLaunches(launches, self.inputs, workload.check)

    def compile_cost(self, config: Config) -> float:
        return tile_per_warp(config)

    def owner(self, workload: KernelWorkload) -> object:
        return self.tuner

    def input_signature(self, workload: KernelWorkload, config: Config) -> str:
        return self.signature

    @contextmanager
    def timer_in_process(self, workload: KernelWorkload, configs: Configs) -> Iterator[InProcessTimer]:
        tuner = self.tuner
        has_hooks = any(self._hooks(config) != Hooks() for config in configs.space)
        runs_users_code = has_hooks or not is_kernel(tuner.fn)
        with preserve_arguments(workload.name, self.inputs, declared=(*tuner.restore_value, *tuner.reset_to_zero)):
            timed = AutotunerWithTimer(tuner, dict(zip(tuner.arg_names, self.args, strict=False)))
            with without_traces() if runs_users_code else nullcontext():  # it slows every launch
                yield functools.partial(self._time_with_triton, timed)

    def raise_if_isolation_failed(
        self, workload: KernelWorkload, configs: Configs, outcomes: Mapping[int, Outcome], error: NoValidConfig | None
    ) -> None:
        if error is None:
            self._look_for_hooks_that_need_the_caller(configs, outcomes)
            return
        if any(ReferenceReturns.__name__ in outcome.exceptions for outcome in outcomes.values()):
            return  # the launch would work here only because nothing checks it
        self._look_for_addresses(workload, configs, outcomes)
        raised = [position for position, outcome in outcomes.items() if _has_raised(outcome)]
        if raised:
            others = {position: outcome for position, outcome in outcomes.items() if not _has_raised(outcome)}
            cause = f"it works here, but in a worker: {outcomes[raised[0]].detail}"
            raise CannotIsolate(cause, known_bad=others, error_if_wrong=error)

    def _hooks(self, config: Config) -> Hooks:
        before = tuple(hook for hook in (config.pre_hook, self.pre_hook) if hook)
        return Hooks(before, self.post_hook)

    def _time_with_triton(self, timed: "AutotunerWithTimer", config: Config) -> Any:
        timing = self.tritons_bench(timed, *self.args, config=config, **self.kwargs)
        return _SKIPPED_BY_TRITON if is_failed_timing(timing) else timing

    def _look_for_hooks_that_need_the_caller(self, configs: Configs, outcomes: Mapping[int, Outcome]) -> None:
        """Raise `CannotIsolate` if a hook has raised in a worker and does not here, as one that grows a workspace."""
        for position, outcome in outcomes.items():
            if outcome.status is not Status.ERROR or HookFailed.__name__ not in outcome.exceptions:
                continue
            config = configs.config_at(position)
            kwargs = self.kwargs | config.all_kwargs()
            try:
                Recorder(self.tuner.fn, None).try_hooks(self.args, kwargs, self._hooks(config))
            except Exception:
                continue  # the error is the config's own, and its trial has reported it
            raise CannotIsolate(outcome.detail)

    def _look_for_addresses(self, workload: KernelWorkload, configs: Configs, outcomes: Mapping[int, Outcome]) -> None:
        """Raise `CannotIsolate` if an argument, or one that a heuristic adds, depends on where the tensors are."""
        launched = [position for position, outcome in outcomes.items() if outcome.status in FAULTS_AT_LAUNCH]
        if not launched:
            return
        values = configs.config_at(launched[0]).all_kwargs()
        launch = Recorder(self.tuner.fn, None).record(self.args, self.kwargs | values, Hooks()).launch
        named = dict(zip(workload.arg_names, launch.args, strict=False)) | launch.kwargs
        leaves = [(name, leaf) for name, leaf in leaves_of(named) if name not in values]
        # In a worker such an argument fails every launch, so only the other verdicts hold here.
        known_bad = {
            position: outcome
            for position, outcome in outcomes.items()
            if outcome.status.is_config_fault and outcome.status not in FAULTS_AT_LAUNCH
        }
        holder = find_raw_pointer(leaves, on_gpu=not workload.is_interpreted)
        if holder is not None:
            raise CannotIsolate(holds_raw_addresses(holder), known_bad)
        holder = find_pointer_distance(leaves, _names_of_bounds(workload.kernel))
        if holder is not None:
            cause = f"the argument {holder} holds the distance between two tensors, which differs in another process"
            raise CannotIsolate(cause, known_bad)


class AutotunerWithTimer:
    """This stands in for an autotuner in Triton's `_bench`. It adds tunepool's timer if the autotuner has none."""

    def __init__(self, tuner: Autotuner, nargs: dict[str, Any]) -> None:
        self.nargs = nargs  # where Triton's methods look for the positional arguments
        self._tuner = tuner
        self._timer = own_do_bench(tuner) or low_memory_do_bench()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)

    def do_bench(self, *args: Any, **kwargs: Any) -> Any:
        timing = self._timer(*args, **kwargs)
        if is_failed_timing(timing):  # the config has run, and must not pass for one that Triton has skipped
            return [sys.float_info.max] * len(FAILED_TIMING)
        return timing


def tile_per_warp(config: Config) -> int:
    """Return roughly a warp's share of a tile, with which a compile's time grows."""
    sizes = [value for value in config.kwargs.values() if type(value) is int and value > 0]
    return math.prod(sizes) // int(getattr(config, "num_warps", None) or 1)


def own_do_bench(tuner: Autotuner) -> Callable[..., Any] | None:
    """Return the user's timing method, if any. Triton turns `warmup`, `rep` and `use_cuda_graph` into one."""
    is_assigned = vars(tuner).get("do_bench", triton.testing.do_bench) is not triton.testing.do_bench
    is_overridden = type(tuner).do_bench is not Autotuner.do_bench
    if is_assigned or is_overridden or tuner._do_bench is not None:
        return tuner.do_bench  # type: ignore[no-any-return]
    return None


def _has_raised(outcome: Outcome) -> bool:
    """Return whether a trial failed with an exception, as against losing its worker."""
    return outcome.status in (Status.ERROR, Status.COMPILE_ERROR) and bool(outcome.exceptions)


def _names_of_bounds(kernel: Any) -> set[str]:
    """Return the names that the kernel compares with, as its masks do with sizes."""
    snapshot = snapshot_of(kernel)
    names: set[str] = set()
    for node in ast.walk(ast.parse(snapshot.source if snapshot else "")):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return names
