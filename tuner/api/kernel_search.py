"""The search step of a Triton autotuner: record each config's launch, run the search, load the winner."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from triton import Config

from tunepool.api.addresses import holder_of_addresses
from tunepool.api.call import KernelCall, Timings, own_do_bench, quantiles_ms
from tunepool.client import devices
from tunepool.client.driver import NoWorker, Options, Plan, problem_id, run_search
from tunepool.client.pool import Venue, venue_for
from tunepool.client.progress import logger
from tunepool.client.results import NoValidConfig, Result, Trial, label
from tunepool.protocol.digest import digest
from tunepool.protocol.identity import fingerprint
from tunepool.protocol.jobs import Job, Outcome, Status
from tunepool.protocol.payload.check import Check
from tunepool.protocol.payload.code import CannotSend
from tunepool.protocol.payload.entries import Brief, Program, Timer
from tunepool.protocol.payload.memory import Exporter
from tunepool.protocol.triton import load
from tunepool.protocol.triton.compile import compiler_identity, pack_kernel
from tunepool.protocol.triton.kernels import is_interpreted
from tunepool.protocol.triton.launch import HookFailed
from tunepool.protocol.triton.record import NeverLaunched, Recorder, Recording, innermost_kernel
from tunepool.store.keeper import Keeper

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "MemoryError")


class NotIsolated(Exception):
    """The launch cannot be repeated in a worker, through no fault of any config."""

    def __init__(self, cause: str, outcomes: dict[int, Outcome] | None = None) -> None:
        super().__init__(cause)
        self.known_bad = {index: each for index, each in (outcomes or {}).items() if each.status.condemns}


def search_kernel(call: KernelCall, configs: Sequence[Config]) -> Timings:
    try:
        kernel = innermost_kernel(call.tuner.fn)
    except TypeError as error:
        raise NotIsolated(str(error)) from None
    search = _KernelSearch(call, kernel, configs)
    try:
        result = search.run()
    except (CannotSend, NeverLaunched, torch.OutOfMemoryError) as error:
        cause, outcomes = str(error), {}
    except NoWorker as error:
        # The reference runs as the inputs are loaded, and an error of its own is for the user to see.
        if search.has_reference and not any(words in error.reason for words in _OUT_OF_MEMORY):
            raise
        cause, outcomes = _last_words(error.reason), error.outcomes
    except NoValidConfig as error:
        if not (cause := next(filter(None, map(_obstacle, error.trials)), "")):
            raise
        outcomes = {index: Outcome(trial.status, trial.detail) for index, trial in enumerate(error.trials)}
    else:
        call.cache_hit = result.cache_hit
        return _timings(result)
    raise NotIsolated(cause, search.stored_outcomes() | outcomes)


def _obstacle(trial: Trial) -> str:
    """What kept the config from running, if that was being in a worker."""
    if trial.status is Status.OUT_OF_MEMORY:
        return "a worker ran out of memory"
    return trial.detail if trial.status is Status.ERROR and trial.detail.startswith(HookFailed.__name__) else ""


class _KernelSearch:
    def __init__(self, call: KernelCall, kernel: Any, configs: Sequence[Config]) -> None:
        self._call, self._kernel, self._configs = call, kernel, configs
        self._options: Options = getattr(call.tuner, "tunepool_options", None) or Options()
        self.has_reference = self._options.check is not None and self._options.check.reference is not None
        self._venue = _venue(kernel, self._options)
        self._target = None if is_interpreted(kernel) else self._venue.devices[0].target
        self._recorder = Recorder(call.tuner.fn, self._target)
        self._recordings: dict[int, Recording] = {}
        do_bench = own_do_bench(call.tuner)
        self._timer = None if do_bench is None else Timer(do_bench, restores=bool(call.tuner.restore_value))
        compiler = "interpreter" if self._target is None else compiler_identity(self._target)
        timing = [] if self._timer is None else [fingerprint(self._timer)]
        self._identity = digest(fingerprint(kernel), fingerprint(call.key), compiler, *timing)

    def run(self) -> Result:
        call, kernel = self._call, self._kernel
        if (holder := holder_of_addresses(call, on_gpu=self._target is not None)) is not None:
            raise CannotSend(f"the argument {holder} holds raw addresses, which mean nothing in another process")
        inputs = Exporter(call.without_grid, lambda name: f"the argument {name}")
        names, compiled = tuple(kernel.arg_names), self._target is not None
        brief = Brief(Program(kernel), inputs.views(), names, self._check(inputs), self._timer, compiled)
        packed = inputs.pack(brief, "the kernel" if self._timer is None else "the kernel, or its do_bench,")
        plan = Plan(
            *(call.name, label(call.key), self._identity, inputs, packed, self._configs, self._jobs(inputs)),
            wants_artifacts=True,
            race=self._timer is None,
        )
        conclusion = run_search(plan, self._venue, self._options)
        winner = self._recordings[conclusion.winner]
        if winner.specialization is not None:
            artifact = conclusion.artifacts[winner.specialization.compile_id(kernel)]
            load.install(kernel, winner.key, winner.specialization, artifact)
        return conclusion.result

    def _check(self, inputs: Exporter) -> Check | None:
        """With the reference bound to the arguments, as the caller passed them."""
        if (check := self._options.check) is None:
            return None
        try:
            inputs.pack(check, "check")
        except CannotSend as error:
            raise TypeError(str(error)) from error  # no reason to tune unchecked
        if check.reference is None:
            return check
        accepted = inspect.signature(check.reference).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        names = set(self._kernel.arg_names) if takes_any else set(self._kernel.arg_names) & accepted.keys()
        kwargs = {name: value for name, value in self._call.kwargs.items() if name in names}
        # Triton takes no notice of autograd, which would forbid writing to a copy.
        bound = functools.partial(_without_grad, check.reference, self._call.args, kwargs)
        return dataclasses.replace(check, reference=bound)

    def _jobs(self, inputs: Exporter) -> Iterator[tuple[int, Job | Outcome]]:
        packed_kernel = None if self._target is None else pack_kernel(self._kernel)
        order = list(range(len(self._configs)))
        if self._timer is None:  # else a tie goes to the first in the list, as in Triton
            order.sort(key=lambda index: -_bulk(self._configs[index]))
        for index in order:
            try:
                recording = self._record(index)
            except (NeverLaunched, torch.OutOfMemoryError):
                raise
            except Exception as error:
                yield index, Outcome(Status.ERROR, f"{type(error).__name__}: {error}")
                continue
            text, specialization = label(self._configs[index]), recording.specialization
            entry = inputs.pack(recording.launch, f"the config {text}, or one of its hooks,")
            compiles = (specialization.task(self._kernel, packed_kernel),) if specialization and packed_kernel else ()
            trial, launch = self._identities(index)
            yield index, Job(trial, text, launch, entry, compiles)

    def _record(self, index: int) -> Recording:
        if index not in self._recordings:
            call, config = self._call, self._configs[index]
            kwargs = call.kwargs | config.all_kwargs()
            self._recordings[index] = self._recorder.record(call.args, kwargs, call.hooks(config))
        return self._recordings[index]

    def _identities(self, index: int) -> tuple[str, str]:
        """Of a recorded config's trial, and of its launch."""
        launch, specialization = self._recordings[index].launch, self._recordings[index].specialization
        trial = self._configs[index].all_kwargs(), launch.hooks, specialization and specialization.identity
        return fingerprint(trial), fingerprint((launch.args, launch.kwargs, launch.grid))

    def stored_outcomes(self) -> dict[int, Outcome]:
        """Read here, since it takes no worker."""
        if self._options.ignores_store:
            return {}
        store = Keeper(Path(self._venue.daemon.startup.home))
        stored = store.recall(problem_id(self._identity, self._venue.devices[0]))
        for complaint in store.flush():
            logger.warning("%s: %s", self._call.name, complaint)
        outcomes = {}
        for index in range(len(self._configs)) if stored.records else ():
            try:
                self._record(index)
            except Exception:  # nothing is stored of it, and Triton's own loop will meet the same error
                continue
            if (record := stored.about(*self._identities(index))) is not None:
                outcomes[index] = record.outcome
        return outcomes


def _without_grad(reference: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    with torch.no_grad():
        return reference(*args, **kwargs)


def _venue(kernel: Any, options: Options) -> Venue:
    """The winner is launched by the caller, so it is chosen on the caller's model of device."""
    if is_interpreted(kernel):
        return venue_for(options.pool, devices.cpu(0).model)
    if (gpu := devices.current_gpu()) is None:
        raise RuntimeError(
            f"cannot tune {kernel.__name__}: no GPU is visible. To run Triton kernels on the CPU, "
            "set TRITON_INTERPRET=1 before importing triton"
        )
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"cannot tune {kernel.__name__} while a CUDA graph is captured: call it once before")
    return venue_for(options.pool, gpu.model)


def _bulk(config: Config) -> int:
    """Roughly a thread's share of a tile. Compile time grows with it, and the longest should not start last."""
    sizes = [value for value in config.kwargs.values() if type(value) is int and value > 0]
    return math.prod(sizes) // int(config.num_warps or 1)


def _last_words(reason: str) -> str:
    """Without the frames of a worker's traceback."""
    return "\n".join(line for line in reason.splitlines() if line and not line.startswith(("  ", "Traceback")))


def _timings(result: Result) -> Timings:
    """Libraries take the least for the winner, and a config that left the race early may have read lower."""
    timings = {trial.config: quantiles_ms(trial.samples) for trial in (*result.trials, result.best)}
    best = timings[result.best.config]
    if timings[min(timings, key=timings.__getitem__)] is not best:
        for timing in timings.values():
            if timing is not best:
                timing[0] = max(timing[0], math.nextafter(best[0], math.inf))
    return timings
