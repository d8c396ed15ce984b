"""How a config becomes a launch, by the user's functions. What they return is checked."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from triton.runtime.errors import OutOfResources

from tunepool.api.call import FAILED
from tunepool.api.in_process import put_back_afterwards, time_in_process
from tunepool.api.kernel_search import KernelSearch
from tunepool.api.ranking import Obstacle, Ranking
from tunepool.api.site import Site
from tunepool.api.subject import Candidate, Subject
from tunepool.compat.trial_arguments import TrialArguments
from tunepool.log import logger
from tunepool.options import Options
from tunepool.protocol.types import Outcome, Status
from tunepool.results import label
from tunepool.runtime.check import ignored_names
from tunepool.runtime.payload.arguments import input_signature
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.timers import low_memory_do_bench


@dataclass(frozen=True)
class Recipe:
    subject: Subject
    grid_fn: Callable[[Any], Any]
    args_fn: Callable[[Any], Any]
    launch_args_fn: Callable[[Any], Any] | None
    hints_fn: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        for name in ("grid_fn", "args_fn", "launch_args_fn", "hints_fn"):
            function = getattr(self, name)
            if not callable(function) and not (function is None and name in ("launch_args_fn", "hints_fn")):
                raise TypeError(f"{name} must be a function of a config, not {type(function).__name__}")

    def grid(self, config: object) -> Any:
        if isinstance(grid := self.grid_fn(config), tuple | list) and 1 <= len(grid) <= 3:
            return tuple(grid)
        if callable(grid):
            return grid
        raise TypeError(f"grid_fn must return a tuple of one to three sizes, not {label(grid)}")

    def args(self, config: object, *, for_real: bool = False) -> tuple[Any, ...]:
        own = for_real and self.launch_args_fn
        name, args = ("launch_args_fn", own(config)) if own else ("args_fn", self.args_fn(config))
        if not isinstance(args, tuple | list):
            raise TypeError(f"{name} must return a tuple of the kernel's arguments, not {type(args).__name__}")
        if len(args) > len(names := self.subject.arg_names):
            raise TypeError(f"{name} returned {len(args)} arguments, and the kernel takes {', '.join(names)}")
        return tuple(args)

    def tensors(self, config: object, *, for_real: bool = False) -> tuple[Any, ...]:
        return self.subject.as_tensors(self.args(config, for_real=for_real))

    def hints(self, config: object) -> dict[str, Any]:
        if not isinstance(hints := {} if self.hints_fn is None else self.hints_fn(config), Mapping):
            raise TypeError(f"hints_fn must return a dict of compiler options, not {type(hints).__name__}")
        return dict(hints)

    def search(self, site: Site, configs: Sequence[Any], *, retries: bool = True, keyed: bool = True) -> KernelSearch:
        """Unless the user's key says which launches are alike, a timing holds only for the very same one."""
        arguments = TrialArguments(self.subject.arg_names, on_gpu=site.target is not None)
        candidates = []
        for config in configs:
            args, hints = arguments.make(functools.partial(self.tensors, config)), self.hints(config)
            grid, values = self.grid(config), (fingerprint(config, contents=True), hints)
            kwargs = hints | {"grid": grid, "warmup": False}
            candidates.append(Candidate(config, values if keyed else (values, args, grid), args, kwargs))

        def imprint_of(index: int) -> str:
            return input_signature({"": self.tensors(configs[index], for_real=True)})

        if (check := site.options.check) is not None:
            ignored = ignored_names(check, self.subject.arg_names) | set(arguments.config_dependent)
            check = replace(check, ignore=tuple(ignored))
        return KernelSearch(site, candidates, arguments.inputs, check, imprint_of, retries)

    def in_this_process(self, configs: Sequence[Any], obstacle: Obstacle, options: Options) -> Ranking:
        subject, do_bench, failures = self.subject, low_memory_do_bench(), list[Outcome]()

        def bench(config: object) -> list[float]:
            args, grid, hints = self.tensors(config), self.grid(config), self.hints(config)
            hinted = subject.hinted(config, hints)
            try:
                with put_back_afterwards(subject.name, dict(zip(subject.arg_names, args, strict=False)) | hints):
                    return do_bench(lambda: subject.launch(hinted, grid, args))
            except subject.skipped as error:
                logger.info("%s: %s is skipped: %s", subject.name, label(config), error)
                status = Status.TOO_LARGE if isinstance(error, OutOfResources) else Status.COMPILE_ERROR
                failures.append(Outcome(status, f"{type(error).__name__}: {error}"))
                return list(FAILED)

        return time_in_process(subject.name, configs, bench, obstacle, options, last_failure=failures.pop)
