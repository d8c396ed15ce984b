"""`tunepool.tune`: the search for any callable."""

import inspect
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tunepool.api import winner_files
from tunepool.client.driver import Driver, compiler_settings
from tunepool.client.plan import Options, Plan
from tunepool.client.pool import Pool, venue_for
from tunepool.client.results import Result, label
from tunepool.client.shelf import Shelf, problem_on
from tunepool.protocol.digest import digest
from tunepool.protocol.identity import fingerprint
from tunepool.protocol.jobs import Blob, Builder, Compile, Device, Job
from tunepool.protocol.payload.check import DEFAULT_CHECK, Check, argument_names, ignored_names
from tunepool.protocol.payload.code import CodePickler
from tunepool.protocol.payload.entries import Brief, BuiltCall, Call, Program
from tunepool.protocol.payload.memory import Exporter
from tunepool.protocol.triton.compile import compiler_identity
from tunepool.search.space import SpaceLike, configs_of
from tunepool.store.manifest import Files


def tune(
    fn: Callable[..., object],
    space: SpaceLike,
    args: tuple[Any, ...] | Callable[[], tuple[Any, ...]] = (),
    *,
    build: Callable[[Any], object] | None = None,
    key: object = None,
    check: Check | None = DEFAULT_CHECK,
    timeout: float = 30,
    compile_timeout: float = 120,
    gpu: str | None = None,
    force: bool = False,
    pool: Pool | None = None,
) -> Result:
    """Find the config in `space` for which `fn(config, *args)` is fastest. `fn` runs only in workers.

    Args:
        fn: does the work once. The Triton kernels that it launches are compiled in parallel.
        space: a list or iterator of configs, a callable that gives one, or a dict of axes to cross.
        args: a tuple, or a function that makes one in the worker.
        build: runs as `build(config)` in a compile worker; `fn` gets its result in place of the config.
        key: names what the code and the arguments' layouts do not show. Without it nothing is stored.
        check: how outputs are compared; None for not at all.
        timeout: seconds for one call of `fn`.
        compile_timeout: seconds for one compile, or one call of `build`.
        gpu: the GPU model to use, or a part of its name, where the pool has several.
        force: ignore what is stored.
        pool: the pool to use, in place of the default one.

    Raises:
        NoValidConfig: every config failed.
    """
    options = Options(timeout, compile_timeout, force, pool, check)
    _check_arguments(fn, args, build, gpu)
    args = args if callable(args) else tuple(args)
    configs = configs_of(space)
    name = getattr(fn, "__name__", type(fn).__name__)
    parameters = _parameters(fn)
    named: dict[str, object] = {"args": args}
    if not callable(args):
        named = dict(zip(argument_names(parameters, len(args)), args, strict=False))
    inputs = Exporter(named | {f"fn ({name})": fn})
    if check is not None:
        inputs.pack(check, "check")
        if not callable(args):
            ignored_names(check, argument_names(parameters, len(args)))
    packed_build = None if build is None else CodePickler().pack(build, "build")
    ids = [str(n) if key is None else digest(fingerprint(config, contents=True)) for n, config in enumerate(configs)]
    jobs = _told_apart([_job(trial, config, inputs, packed_build) for trial, config in zip(ids, configs, strict=True)])
    venue = venue_for(pool, gpu)
    program = Program(fn, args)
    identity = None
    if key is not None:
        identity = digest(fingerprint((program, build)), fingerprint(key, contents=True), _compiler(venue.devices[0]))
    packed = inputs.pack(Brief(program, inputs.views(), parameters, check), "fn with its args")
    shelf = Shelf(venue.home, problem_on(venue.devices[0], identity, name, label(key), "tune"), key is not None)

    def files_of(winner: int, artifacts: Mapping[str, Blob]) -> Files:
        built = next((task.id for task in jobs[winner].compiles), "")
        return winner_files.of_callable(fn, configs[winner], named, artifacts, built)

    plan = Plan(shelf, inputs, packed, configs, enumerate(jobs), None if key is None else files_of)
    return Driver(plan, venue, options).run().result


def _check_arguments(fn: object, args: object, build: object, gpu: object) -> None:
    if hasattr(fn, "warmup") and hasattr(fn, "run"):
        raise TypeError("fn is a Triton kernel: pass a function that launches it, or use @tunepool.autotune")
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not (isinstance(args, tuple | list) or callable(args)):
        raise TypeError(f"args must be a tuple or a function that returns one, not {type(args).__name__}")
    if build is not None and not callable(build):
        raise TypeError(f"build must be callable, not {type(build).__name__}")
    if gpu is not None and not isinstance(gpu, str):
        raise TypeError(f"gpu must be the name of a GPU model, not {gpu!r}; a Pool chooses devices")


def _parameters(fn: Callable[..., object]) -> tuple[str, ...]:
    """The names that `fn` has for its arguments, after the config."""
    try:
        found = inspect.signature(fn).parameters.values()
    except ValueError:  # many functions that are written in C have no signature
        return ()
    return tuple(each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))[1:]


def _job(identity: str, config: object, inputs: Exporter, packed_build: Blob | None) -> Job:
    text = label(config)
    what = f"the config {text}"
    if packed_build is None:
        entry, compiles = inputs.pack(Call(config), what), []
    else:
        # Never shared: `build` may read files or anything else that its pickle does not show.
        task = Compile(uuid.uuid4().hex, Builder.PYTHON, packed_build, CodePickler().pack(config, what))
        entry, compiles = inputs.pack(BuiltCall(task.id), what), [task]
    # The arguments' layouts are part of the problem, so all launches of a job are alike.
    return Job(identity, text, "call", entry, tuple(compiles))


def _told_apart(jobs: list[Job]) -> list[Job]:
    """A dict's order is no part of its identity, unless it is all that tells two configs apart."""
    labels = defaultdict(set)
    for job in jobs:
        labels[job.id].add(job.label)
    return [replace(job, id=digest(job.id, job.label)) if len(labels[job.id]) > 1 else job for job in jobs]


def _compiler(device: Device) -> str:
    if device.target is None:
        return compiler_settings().get("TRITON_INTERPRET", "")
    return digest(compiler_identity(device.target), compiler_settings().get("TRITON_DEBUG", ""))
