"""The search step of a Triton autotuner: record each config's launch, run the search, load the winner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton import Config
from triton.runtime import Autotuner

from tunepool.client import devices
from tunepool.client.driver import Options, Plan, run_search
from tunepool.client.pool import Venue, venue_for
from tunepool.client.results import Result, label
from tunepool.protocol.digest import digest
from tunepool.protocol.identity import fingerprint
from tunepool.protocol.jobs import Blob, Job, Outcome, Status
from tunepool.protocol.payload.entries import Program
from tunepool.protocol.payload.memory import Exporter
from tunepool.protocol.triton import load
from tunepool.protocol.triton.compile import compiler_identity, pack_kernel
from tunepool.protocol.triton.kernels import is_interpreted
from tunepool.protocol.triton.launch import Hook, Hooks, ZeroArguments
from tunepool.protocol.triton.record import Recorder, Recording, innermost_kernel


@dataclass(frozen=True)
class KernelCall:
    tuner: Autotuner
    key: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`


def search_kernel(call: KernelCall, configs: Sequence[Config], options: Options) -> Result:
    kernel = innermost_kernel(call.tuner.fn)
    name = kernel.__name__
    _check_configs(call, configs)
    venue = _venue(kernel, options)
    target = None if is_interpreted(kernel) else venue.devices[0].target
    recorder = Recorder(call.tuner.fn, target)
    named = dict(zip(kernel.arg_names, call.args, strict=False)) | call.kwargs
    inputs = Exporter({f"the argument {n} of {name}": value for n, value in named.items() if n != "grid"})
    packed_kernel = None if target is None else pack_kernel(kernel)
    recordings: dict[int, Recording] = {}

    def jobs() -> Iterator[tuple[int, Job | Outcome]]:
        for index, config in sorted(enumerate(configs), key=lambda pair: -_bulk(pair[1])):
            try:
                recordings[index] = recorder.record(call.args, call.kwargs | config.all_kwargs(), _hooks(call, config))
            except Exception as error:
                yield index, Outcome(Status.ERROR, f"{type(error).__name__}: {error}")
            else:
                yield index, _job(config, recordings[index], inputs, kernel, packed_kernel)

    compiler = "interpreter" if target is None else compiler_identity(target)
    identity = digest(fingerprint(kernel), fingerprint(call.key), compiler)
    program = inputs.pack(Program(kernel), f"the kernel {name}")
    plan = Plan(name, label(call.key), identity, inputs, program, configs, jobs(), wants_artifacts=True)
    conclusion = run_search(plan, venue, options)
    winner = recordings[conclusion.winner]
    if winner.specialization is not None:
        artifact = conclusion.artifacts[winner.specialization.compile_id(kernel)]
        load.install(kernel, winner.key, winner.specialization, artifact)
    return conclusion.result


def _check_configs(call: KernelCall, configs: Sequence[Config]) -> None:
    if not configs:
        raise ValueError("the search space is empty: pruning left no config")
    for config in configs:
        if not isinstance(config, Config):
            raise TypeError(f"configs must be triton.Config objects, not {type(config).__name__}")
        if conflicts := call.kwargs.keys() & config.kwargs.keys():
            raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))}: the configs set them too")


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


def _hooks(call: KernelCall, config: Config) -> Hooks:
    """`restore_value` needs none: a worker restores all that a launch changes."""
    tuner = call.tuner
    before: list[Hook] = [config.pre_hook] if config.pre_hook else []
    if tuner.user_defined_pre_hook:
        before.append(tuner.pre_hook)
    elif tuner.reset_to_zero:
        before.append(ZeroArguments(tuple(tuner.reset_to_zero)))
    return Hooks(tuple(before), tuner.post_hook if tuner.user_defined_post_hook else None)


def _job(config: Config, recording: Recording, inputs: Exporter, kernel: Any, packed_kernel: Blob | None) -> Job:
    launch, specialization, text = recording.launch, recording.specialization, label(config)
    entry = inputs.pack(launch, f"the config {text}, or one of its hooks,")
    compiles = () if specialization is None or packed_kernel is None else (specialization.task(kernel, packed_kernel),)
    identity = fingerprint((config.all_kwargs(), launch.hooks, specialization and specialization.identity))
    return Job(identity, text, fingerprint((launch.args, launch.kwargs, launch.grid)), entry, compiles)
