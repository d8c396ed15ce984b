"""Under cuTile's calling conventions, the user's functions give each config's grid, arguments and hints."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tunepool.log import logger
from tunepool.results import label
from tunepool.runtime.check import ignored_names
from tunepool.runtime.payload.arguments import input_signature, leaves_of, on_other_storages
from tunepool.runtime.payload.tensors import UNINITIALIZED, is_plain_tensor, storage_span
from tunepool.runtime.timers import low_memory_do_bench
from tunepool.workloads.base import Configs, Fallback, InProcessTimer
from tunepool.workloads.kernel import CallingConvention, ConfigLaunch, KernelWorkload, SearchLaunches, refusal_of
from tunepool.workloads.preserve import preserve_arguments


@dataclass(frozen=True, eq=False)
class LaunchSpec(CallingConvention):
    """A launch spec is the user's functions of a config. Its methods call them, and check what they return."""

    grid_fn: Callable[[Any], Any]
    args_fn: Callable[[Any], Any]
    launch_args_fn: Callable[[Any], Any] | None = None
    hints_fn: Callable[[Any], Any] | None = None
    # Without a key of the user's that says which launches are alike, a timing holds only for the very same launch.
    is_keyed: bool = True

    fallback = Fallback.IF_NOT_ISOLATED

    def __post_init__(self) -> None:
        for name in ("grid_fn", "args_fn", "launch_args_fn", "hints_fn"):
            function = getattr(self, name)
            is_left_out = function is None and name in ("launch_args_fn", "hints_fn")
            if not (callable(function) or is_left_out):
                raise TypeError(f"{name} must be a function of a config, not {type(function).__name__}")

    def grid(self, config: object) -> Any:
        grid = self.grid_fn(config)
        if isinstance(grid, tuple | list) and 1 <= len(grid) <= 3:
            return tuple(grid)
        if callable(grid):
            return grid
        raise TypeError(f"grid_fn must return a tuple of one to three sizes, not {label(grid)}")

    def hints(self, config: object) -> dict[str, Any]:
        hints = {} if self.hints_fn is None else self.hints_fn(config)
        if not isinstance(hints, Mapping):
            raise TypeError(f"hints_fn must return a dict of compiler options, not {type(hints).__name__}")
        return dict(hints)

    def trial_args(self, workload: KernelWorkload, config: object) -> tuple[Any, ...]:
        """Return the arguments on which a config is tried, with torch's views of any other library's arrays."""
        return workload.as_tensors(_checked_args("args_fn", self.args_fn(config), workload.arg_names))

    def real_args(self, workload: KernelWorkload, config: object) -> tuple[Any, ...]:
        """Return the arguments of the caller's own launch, as the user's function gives them."""
        if self.launch_args_fn is None:
            return _checked_args("args_fn", self.args_fn(config), workload.arg_names)
        return _checked_args("launch_args_fn", self.launch_args_fn(config), workload.arg_names)

    def make(self, workload: KernelWorkload, configs: Configs, planned: Sequence[int]) -> SearchLaunches:
        arguments = _SharedArguments(workload.arg_names, on_gpu=not workload.is_interpreted)
        launches = {}
        for position in planned:
            config = configs.config_at(position)
            args = arguments.make(functools.partial(self.trial_args, workload, config))
            hints = self.hints(config)
            grid = self.grid(config)
            values: Any = configs.fingerprint_at(position), hints
            if not self.is_keyed:
                values = values, args, grid
            launches[position] = ConfigLaunch(config, values, args, hints | {"grid": grid, "warmup": False})
        check = workload.check
        if check is not None:
            ignored = ignored_names(check, workload.arg_names) | set(arguments.config_dependent)
            check = replace(check, ignore=tuple(ignored))
        return SearchLaunches(launches, arguments.inputs, check)

    def compile_cost(self, config: Any) -> float:
        return 0

    def owner(self, workload: KernelWorkload) -> object:
        return workload.kernel

    def input_signature(self, workload: KernelWorkload, config: Any) -> str:
        return signature_of(workload, self.real_args(workload, config))

    @contextmanager
    def timer_in_process(self, workload: KernelWorkload, configs: Configs) -> Iterator[InProcessTimer]:
        yield functools.partial(self._time, workload, low_memory_do_bench())

    def _time(self, workload: KernelWorkload, do_bench: Callable[..., Any], config: object) -> Any:
        args = self.trial_args(workload, config)
        grid = self.grid(config)
        hints = self.hints(config)
        kernel = workload.with_hints(config, hints)
        try:
            with preserve_arguments(workload.name, dict(zip(workload.arg_names, args, strict=False)) | hints):
                return do_bench(functools.partial(workload.launch, kernel, grid, args))
        except workload.compile_errors as error:
            logger.info("%s: %s is skipped: %s", workload.name, label(config), error)
            return refusal_of(error)


def signature_of(workload: KernelWorkload, args: tuple[Any, ...]) -> str:
    """Return a hash of the sizes and indices among a launch's arguments."""
    return input_signature({"": workload.as_tensors(args)})


def _checked_args(function_name: str, args: object, parameters: Sequence[str]) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"{function_name} must return a tuple of the kernel's arguments, not {type(args).__name__}")
    if len(args) > len(parameters):
        raise TypeError(f"{function_name} returned {len(args)} arguments, and the kernel takes {', '.join(parameters)}")
    return tuple(args)


class _ZeroNewTensors(TorchFunctionMode):
    """This mode fills the tensors of `torch.empty` and the like with zeros."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in UNINITIALIZED:
            result.detach().zero_()
        return result


class _SharedArguments:
    """Shared arguments are one set of inputs, from an `args_fn` that may make new tensors for every config.

    Tensors that hold the same for all configs become one, so that they travel once and their results can be compared.
    """

    def __init__(self, names: Sequence[str], on_gpu: bool) -> None:
        self._names = names
        self._gpus = [torch.cuda.current_device()] if on_gpu else []
        self._storages: defaultdict[str, list[torch.UntypedStorage]] = defaultdict(list)
        # For each argument, this has one value for each way in which it lies in memory.
        self._variants: defaultdict[str, dict[tuple[object, ...], Any]] = defaultdict(dict)

    @property
    def inputs(self) -> dict[str, Any]:
        """Return all the variants of each argument."""
        return {name: tuple(variants.values()) for name, variants in self._variants.items()}

    @property
    def config_dependent(self) -> list[str]:
        """Return the arguments that differ before the launch, and so cannot be compared after it."""
        return [name for name, variants in self._variants.items() if len(variants) > 1]

    def make(self, args_fn: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Return one config's arguments, over the storages of earlier configs where those hold the same."""
        # Random values come out alike each time, and the program's own random numbers stay as they were.
        with torch.random.fork_rng(self._gpus), _ZeroNewTensors():
            args = args_fn()
        chosen: dict[int, torch.UntypedStorage] = {}
        return tuple(self._share(name, value, chosen) for name, value in zip(self._names, args, strict=False))

    def _share(self, name: str, value: Any, chosen: dict[int, torch.UntypedStorage]) -> Any:
        """Return one argument over known storages. `chosen` keeps the aliasing among this call's arguments."""
        addresses = []

        def known(storage: torch.UntypedStorage) -> torch.UntypedStorage:
            if storage.data_ptr() not in chosen:
                taken = {each.data_ptr() for each in chosen.values()}
                chosen[storage.data_ptr()] = self._equal_storage(name, storage, taken)
            addresses.append(chosen[storage.data_ptr()].data_ptr())
            return chosen[storage.data_ptr()]

        shared = on_other_storages(value, known)
        tensors = [leaf for _, leaf in leaves_of({name: shared}) if is_plain_tensor(leaf)]
        layouts = [(each.dtype, each.storage_offset(), each.shape, each.stride()) for each in tensors]
        self._variants[name].setdefault((*addresses, *layouts), shared)
        return shared

    def _equal_storage(self, name: str, storage: torch.UntypedStorage, taken: set[int]) -> torch.UntypedStorage:
        """Return an earlier storage of that argument with the same bytes, or else keep and return this one."""
        for earlier in self._storages[name]:
            if earlier.data_ptr() not in taken and _has_same_bytes(earlier, storage):
                return earlier
        self._storages[name].append(storage)
        return storage


def _has_same_bytes(one: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    if (one.device, one.nbytes()) != (other.device, other.nbytes()):
        return False
    return one.data_ptr() == other.data_ptr() or storage_span(one).has_the_bytes_of(storage_span(other))
