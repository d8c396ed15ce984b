"""One launch of a kernel can be a workload, in any language whose launches can be recorded.

Two things vary by themselves. A subclass of `KernelWorkload` knows the language. Its `CallingConvention` says
what arguments each config gets.
"""

import abc
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from triton.runtime.errors import OutOfResources

from tunepool.log import key_text
from tunepool.pool import local
from tunepool.protocol.errors import BadState, BadType
from tunepool.protocol.types import Blob, Device, Outcome, Problem, Status, Target, digest, quantiles_ms
from tunepool.results import NoValidConfig, Result, behind_the_winner, label
from tunepool.runtime.check import Check
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.arguments import find_raw_pointer, leaves_of
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.payload.entries import Program, WorkloadPayload
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Exporter
from tunepool.runtime.payload.user_code import names_read_by
from tunepool.runtime.torch_modes import TorchModes, is_capturing
from tunepool.runtime.triton.compile import StagesHook
from tunepool.runtime.triton.launch import HookFailed, Hooks, TimerFailed
from tunepool.runtime.triton.record import NeverLaunched
from tunepool.store.store import problem_on
from tunepool.store.winners import FolderContents
from tunepool.tables.loader import plain
from tunepool.workloads.base import (
    CannotIsolate,
    Configs,
    Fallback,
    InProcessTimer,
    PreparedWorkload,
    RecordedLaunch,
    TrialId,
    Workload,
)

DECORATOR = "autotune"  # the origin of a Triton autotuner's results


@dataclass(frozen=True)
class ConfigLaunch:
    """A config's launch is the arguments that the kernel is called with for that config."""

    config: Any  # the caller's own object
    values: Any  # what identifies the config in the store
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`
    hooks: Hooks = field(default_factory=Hooks)


@dataclass(frozen=True)
class SearchLaunches:
    """These are the launches of all the configs of a search, over one set of inputs."""

    launches: dict[int, ConfigLaunch]  # by position
    inputs: dict[str, Any]  # every tensor of the launches, by the names of the kernel's arguments
    check: Check | None


@dataclass(frozen=True)
class AutotunerKey:
    """An AutotunerKey is the key of one call of a Triton autotuner, with the names of its parts."""

    names: tuple[str, ...]  # the autotuner's `keys`
    values: dict[str, Any]  # of those arguments, before any buckets
    dtypes: dict[str, str]  # by argument
    launch_hash: str  # a subclass with a loop of its own may have a finer key, so all arguments count; else empty
    classes: tuple[str, ...]  # as in `AutotunerDescription`

    @property
    def text(self) -> str:
        """Return the values as a message shows them."""
        return key_text(plain(self.values))

    def as_tuple(self, buckets: Mapping[str, Callable[[Any], object]]) -> tuple[Any, ...]:
        """Return the key as the autotuner's cache has it."""
        values = bucketed(self.values, buckets)
        return (*[values[name] for name in self.names if name in values], *self.dtypes.values())


class CallingConvention(abc.ABC):
    """A calling convention says how a config becomes a kernel's arguments, in one kind of front end."""

    fallback: ClassVar[Fallback]
    expected_errors: tuple[type[Exception], ...] = ()

    @property
    def autotuner_key(self) -> AutotunerKey | None:
        """Return the launch's key in full, if the launch is that of a Triton autotuner."""
        return None

    @abc.abstractmethod
    def make(self, workload: "KernelWorkload", configs: Configs, planned: Sequence[int]) -> SearchLaunches:
        """Return the launches of all the configs that the search may try."""

    @abc.abstractmethod
    def compile_cost(self, config: Any) -> float:
        """Return a rough measure of a config's compile time."""

    def raise_if_isolation_failed(  # noqa: B027
        self, workload: "KernelWorkload", configs: Configs, outcomes: Mapping[int, Outcome], error: NoValidConfig | None
    ) -> None:
        """Raise `CannotIsolate` if this convention knows that the failures came from being in a worker."""

    # Only a convention that falls back needs the rest.

    def owner(self, workload: "KernelWorkload") -> object:
        """Return the object for which the fallback is announced once."""
        raise NotImplementedError

    def input_signature(self, workload: "KernelWorkload", config: Any) -> str:
        """Return a hash of the sizes and indices on which the caller would launch a config."""
        raise NotImplementedError

    def timer_in_process(self, workload: "KernelWorkload", configs: Configs) -> AbstractContextManager[InProcessTimer]:
        """Give a timer that launches in this process."""
        raise NotImplementedError


class RecordedKernel(RecordedLaunch):
    """A recorded kernel is the recorded launch of one kernel, with the values by which the store identifies it."""

    identity: tuple[object, ...]  # what its binary and timing depend on, besides the config's values
    extent: tuple[object, ...]  # its arguments and grid

    def load_variants(self, files: FolderContents) -> None:
        """Spare the caller the compiles of the key's other launches, as far as a winner's folder has their binaries."""

    def refusal(self) -> Outcome | None:
        """Compile it in this process, and return why it cannot be launched here, as far as its language can tell."""
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class KernelWorkload(Workload):
    """A kernel workload is one launch of a kernel, whose winner the caller goes on to launch itself."""

    convention: CallingConvention
    origin: str  # the front end, as the store names it

    isolation_errors = (CannotSend, NeverLaunched, torch.OutOfMemoryError)
    reports_formats: ClassVar[bool]  # its binaries say in which precision they compute
    compile_errors: ClassVar[tuple[type[Exception], ...]]  # those of a config that cannot be compiled or loaded

    # What a language provides.

    @property
    @abc.abstractmethod
    def kernel(self) -> Any:
        """Return the language's own kernel object."""

    @property
    @abc.abstractmethod
    def arg_names(self) -> Sequence[str]:
        """Return the names of the kernel's parameters."""

    @property
    @abc.abstractmethod
    def is_interpreted(self) -> bool:
        """Return whether the kernel runs on the CPU, without a compile."""

    @property
    @abc.abstractmethod
    def code_id(self) -> str:
        """Return the hash of the kernel's code."""

    @abc.abstractmethod
    def compiler_id(self, target: Target) -> str:
        """Return a hash of the compiler's version, and of those of its settings that change a binary."""

    @abc.abstractmethod
    def shared_code(self, target: Target | None) -> tuple[Any, StagesHook | None]:
        """Return what travels once for all launches: the kernel, and the user's addition to the compiler, if any."""

    @abc.abstractmethod
    def recorder(self, target: Target | None) -> Callable[[ConfigLaunch], RecordedKernel]:
        """Return a function that records the launches of one search."""

    @abc.abstractmethod
    def as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments with torch's views in place of any other library's arrays."""

    @abc.abstractmethod
    def with_hints(self, config: object, hints: dict[str, Any]) -> Any:
        """Return the kernel with these compiler options, for `launch`."""

    @abc.abstractmethod
    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...]) -> None:
        """Launch a kernel from `with_hints` in this process, on the current stream."""

    # What all languages share.

    @property
    def title(self) -> str:
        return self.name

    @property
    def name_in_settings(self) -> str:
        return self.name if self.origin == DECORATOR else ""

    @property
    def is_stored(self) -> bool:
        return True

    @property
    def fallback(self) -> Fallback:
        return self.convention.fallback

    @property
    def owner(self) -> object:
        return self.convention.owner(self)

    @property
    def expected_errors(self) -> tuple[type[Exception], ...]:
        return self.convention.expected_errors

    def required_model(self) -> str:
        """Return the caller's own model of device, since the caller launches the winner."""
        device = self.own_device()
        if is_capturing():
            raise BadState(f"cannot tune {self.name} while a CUDA graph is captured: call it once before")
        return device.model

    def own_device(self) -> Device:
        """Return the device on which this process launches the kernel."""
        if self.is_interpreted:
            return local.cpu(0)
        gpu = local.current_gpu()
        if gpu is None:
            raise BadState(
                f"cannot tune {self.name}: no GPU is visible. To run Triton kernels on the CPU, "
                "set TRITON_INTERPRET=1 before importing triton"
            )
        return gpu

    def torch_modes(self) -> TorchModes:
        """Return the modes under which a worker runs its hooks and its reference."""
        return TorchModes.current()

    def refuse_raw_pointers(self, arguments: Mapping[str, Any], on_gpu: bool) -> None:
        """Raise `CannotIsolate` if an argument holds an address of this process."""
        holder = find_raw_pointer(leaves_of(arguments), on_gpu)
        if holder is not None:
            raise CannotIsolate(holds_raw_addresses(holder))

    def problem_on(self, device: Device) -> Problem:
        parts = [self.code_id, fingerprint(self.key), self.compiler_on(device)]
        if self.timing.user_timer is None:
            parts += self.timing.id_parts
        else:
            parts.append(fingerprint(self.timing.user_timer))
        if self.origin != DECORATOR:
            parts.append(self.origin)
        return problem_on(device, digest(*parts), self.name, label(self.key), self.origin)

    def target_on(self, device: Device) -> Target | None:
        """Return the GPU to compile for, or None if the kernel is interpreted."""
        return None if self.is_interpreted else device.target

    def compiler_on(self, device: Device) -> str:
        """Return what stands for the compiler in stored ids: its hash for this device, or a word if there is none."""
        target = self.target_on(device)
        return "interpreter" if target is None else self.compiler_id(target)

    def compile_cost(self, config: Any) -> float:
        if self.timing.user_timer is not None:
            return 0  # the configs keep their order, since a tie then goes to the first in the list, as in Triton
        return self.convention.compile_cost(config)

    def prepare(self, device: Device, configs: Configs, planned: Sequence[int]) -> "PreparedKernel":
        return PreparedKernel(self, self.target_on(device), configs, self.convention.make(self, configs, planned))

    def timer_in_process(self, configs: Configs) -> AbstractContextManager[InProcessTimer]:
        return self.convention.timer_in_process(self, configs)


class PreparedKernel(PreparedWorkload):
    """A prepared kernel records each config's launch when it is first needed.

    It pickles nothing until it is asked to, so that it can still identify the configs if they cannot be isolated.
    """

    has_winner_files = True

    def __init__(self, workload: KernelWorkload, target: Target | None, configs: Configs, made: SearchLaunches) -> None:
        self.check = made.check
        self.trial_ids = {}
        self._workload = workload
        self._target = target
        self._configs = configs
        self._launches = made.launches
        self.arguments = made.inputs  # by name
        self._recorder = workload.recorder(target)
        self._recorded: dict[int, RecordedKernel] = {}

    @cached_attribute
    def inputs(self) -> Exporter:
        self._workload.refuse_raw_pointers(self.arguments, on_gpu=self._target is not None)
        # A kernel sees only a tensor's address. Its Python attributes matter to the functions that a worker calls.
        hooks = [launch.hooks for launch in self._launches.values()]
        pre_run_hooks = getattr(self._workload.kernel, "pre_run_hooks", ())
        attributes = names_read_by((hooks, self.check, pre_run_hooks))
        return Exporter(self.arguments, lambda name: f"the argument {name}", attributes)

    @cached_attribute
    def payload(self) -> Blob:
        workload = self._workload
        inputs = self.inputs
        shared, stages_hook = workload.shared_code(self._target)
        inputs.pack(stages_hook, "Triton's add_stages_inspection_hook")
        payload = WorkloadPayload(
            program=Program(shared, modes=workload.torch_modes()),
            views=inputs.views(),
            parameters=tuple(workload.arg_names),
            check=self._check_for_a_worker(),
            timer=workload.timing.user_timer,
            compiled=self._target is not None and workload.reports_formats,
            graph=workload.timing.uses_graph,
            stages_hook=stages_hook,
        )
        what = "the kernel" if payload.timer is None else "the kernel, or its do_bench,"
        return inputs.pack(payload, what)

    def record(self, position: int) -> RecordedKernel | Outcome:
        try:
            return self._record(position)
        except (NeverLaunched, torch.OutOfMemoryError):
            raise  # these would be the same for every config
        except Exception as error:
            return _failure(Status.ERROR, error)

    def raise_if_isolation_failed(self, outcomes: Mapping[int, Outcome], error: NoValidConfig | None) -> None:
        if error is not None:
            for outcome in outcomes.values():
                _raise_if_caused_by_isolation(outcome)
        self._workload.convention.raise_if_isolation_failed(self._workload, self._configs, outcomes, error)

    def on_stale_binary(self, difference: str) -> None:
        raise CannotIsolate(difference, known_bad={})

    def identify_all(self) -> None:
        for position, launch in self._launches.items():
            try:
                self._record(position)
            except Exception:  # if the error is the config's own, its trial will meet it again
                self.trial_ids[position] = TrialId(fingerprint(launch.values), "", label(launch.config))

    def input_signature(self, position: int) -> str:
        return self._workload.convention.input_signature(self._workload, self._launches[position].config)

    def _record(self, position: int) -> RecordedKernel:
        if position not in self._recorded:
            launch = self._launches[position]
            recorded = self._recorder(launch)
            trial = fingerprint((launch.values, *recorded.identity))
            self.trial_ids[position] = TrialId(trial, fingerprint(recorded.extent), label(launch.config))
            self._recorded[position] = recorded
        return self._recorded[position]

    def _check_for_a_worker(self) -> Check | None:
        """Return the check with its reference bound to the arguments, as the caller passed them."""
        check = self.check
        if check is None:
            return None
        try:
            self.inputs.pack(check, "check")
        except CannotSend as error:
            raise BadType(str(error)) from error  # it is no reason to tune unchecked
        if check.reference is None:
            return check
        accepted = inspect.signature(check.reference).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        args = next(iter(self._launches.values())).args
        names = [name for name in self._workload.arg_names[len(args) :] if takes_any or name in accepted]
        kwargs = {name: self.arguments[name] for name in names if name in self.arguments}
        bound = functools.partial(_call_without_grad, check.reference, args, kwargs)
        return dataclasses.replace(check, reference=bound)


def bucketed(values: Mapping[str, Any], buckets: Mapping[str, Callable[[Any], object]]) -> dict[str, Any]:
    """Return a key's values by argument, with its bucket in place of each value that has buckets."""
    return {name: buckets[name](value) if name in buckets else value for name, value in values.items()}


def refusal_of(error: Exception) -> Outcome:
    """Return the failure of a config that this process could not compile or load."""
    status = Status.TOO_LARGE if isinstance(error, OutOfResources) else Status.COMPILE_ERROR
    return _failure(status, error)


def _failure(status: Status, error: Exception) -> Outcome:
    name = type(error).__name__
    return Outcome(status, f"{name}: {error}", exceptions=(name,))


def holds_raw_addresses(argument: str) -> str:
    """Return the reason why a launch with such an argument cannot be isolated."""
    return f"the argument {argument} holds raw addresses, which mean nothing in another process"


def timings_ms(result: Result) -> list[Any]:
    """Return each trial's timing as Triton keeps it. The winner's is the least, and a failure's is infinite."""
    timings = [quantiles_ms(trial.samples) if trial.reported is None else trial.reported for trial in result.trials]
    if result.best.reported is not None:
        return timings
    best = next(timing for timing, trial in zip(timings, result.trials, strict=True) if trial is result.best)
    best[0] = min(best[0], sys.float_info.max)  # a user's timer may give infinity, which is also a failure's timing
    if min(timings) is not best:
        for timing in timings:
            if timing is not best:
                timing[0] = behind_the_winner(timing[0], best[0])
    return timings


def _call_without_grad(reference: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    # A kernel takes no notice of autograd, which would forbid the reference to write to a copy.
    with torch.no_grad():
        return reference(*args, **kwargs)


def _raise_if_caused_by_isolation(outcome: Outcome) -> None:
    if outcome.status is Status.OUT_OF_MEMORY:
        raise CannotIsolate("a worker ran out of memory")
    outermost = outcome.exceptions[0] if outcome.exceptions else None
    if outcome.status is Status.ERROR and outermost in (HookFailed.__name__, TimerFailed.__name__):
        raise CannotIsolate(outcome.detail)
