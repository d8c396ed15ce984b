"""This module saves one call of an autotuned kernel into a recording.

The heuristics and the grid run now, for each config. So tuning needs neither them nor the library that has them.
The pickle is a dict whose fields are part of the format. tunepool's own classes go by their tags in it.
"""

import functools
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tunepool.options import DEFAULT_OPTIONS, Options
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Outcome, Problem, digest
from tunepool.recordings.callers import current_caller
from tunepool.recordings.folder import (
    ALIGNMENT,
    PIECE_BYTES,
    Contents,
    DoesNotFit,
    Recording,
    SavedLaunch,
    SavedRegion,
    too_large,
)
from tunepool.runtime.host import env
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.payload.tensors import Span
from tunepool.runtime.payload.user_code import noted_sources
from tunepool.runtime.torch_modes import is_capturing
from tunepool.runtime.triton.compile import compiler_variables
from tunepool.runtime.triton.kernels import source_id
from tunepool.runtime.triton.record import NeverLaunched
from tunepool.search.sweep import Sweep
from tunepool.strategies.space import Listed
from tunepool.workloads.autotuner_call import AutotunerCall
from tunepool.workloads.base import CannotIsolate, PreparedWorkload
from tunepool.workloads.kernel import KernelWorkload, PreparedKernel
from tunepool.workloads.triton import RecordedTritonKernel

_SAVED_OPTIONS = ("check", "timer", "race", "baseline", "timeout", "compile_timeout", "force")
_RUN = env.job() or uuid.uuid4().hex


class CannotRecord(Exception):
    """A launch cannot be saved. The message says why."""


@dataclass(frozen=True)
class UnsavedLaunch:
    """An unsaved launch is one call of a kernel in this process, with all that a search of it would be given."""

    workload: KernelWorkload
    space: Listed
    options: Options
    buckets: Mapping[str, Callable[[Any], Any]]

    def prepare(self, positions: Iterable[int]) -> PreparedKernel:
        workload = self.workload
        return workload.prepare(workload.own_device(), Sweep(workload, self.space, DEFAULT_OPTIONS), list(positions))


def save(folder: Path, launch: UnsavedLaunch, is_variant: bool = False, launch_id: str = "") -> None:
    """Save a launch with its inputs as they are now, unless this run has saved one with the same id.

    By default, launches with the same trials have the same id.
    """
    recording = Recording(folder)
    recording.create()
    if not isinstance(launch.workload.convention, AutotunerCall):
        raise CannotRecord("only the launches of Triton's autotuners can be")
    if is_capturing():
        raise CannotRecord("its inputs cannot be read while a CUDA graph is captured: call it once before")
    limit = env.recording_limit()
    try:
        _save(recording, launch, is_variant, limit, launch_id)
    except (BadValue, CannotIsolate, CannotSend, DoesNotFit, NeverLaunched, OSError) as error:
        raise CannotRecord(str(error)) from None


def id_of(problem: Problem, prepared: PreparedWorkload) -> str:
    """Return a hash of all that a launch's result is stored under. Launches that agree in it share one result."""
    prepared.identify_all()
    trials = sorted(each.trial_hash for each in prepared.trial_ids.values())
    return digest(problem.id, fingerprint(prepared.check, contents=True), *trials)


def _save(recording: Recording, launch: UnsavedLaunch, is_variant: bool, limit: int, launch_id: str) -> None:
    workload = launch.workload
    key = workload.convention.autotuner_key
    assert key is not None
    device = workload.own_device()
    problem = workload.problem_on(device)
    prepared = launch.prepare(launch.space.positions())
    launch_id = launch_id or id_of(problem, prepared)
    if is_variant:  # another process may make it as its first launch, and save it whole
        launch_id = digest(launch_id, "variant")
    if recording.has(launch_id, _RUN):
        return

    spans = prepared.inputs.spans
    if not is_variant and any(span.size > limit for span in spans):  # it is not worth reading
        raise too_large(sum(span.size for span in spans), limit)
    saved = _contents_of(launch, prepared)
    pickled = prepared.inputs.pack(saved, "the kernel, or one of its hooks or options,", by_tags=True)
    code = Contents.of(lambda: [pickled.data])
    # This waits for the GPU, whose work may be waiting for another rank. So it must come before the recording's lock.
    storages = {} if is_variant else {span: Contents.of(functools.partial(_pieces_of, span)) for span in spans}

    versions = env.own_versions()
    entry = SavedLaunch(
        id=launch_id,
        problem=problem.id,
        is_variant=is_variant,
        name=workload.name,
        module=str(workload.kernel.fn.__module__),
        source=source_id(workload.kernel),
        key=key.text,
        configs=launch.space.size,
        model=device.model,
        python=versions.python,
        triton=versions.triton,
        recorded_at=time.time(),
        run=_RUN,
        variables=env.to_record(compiler_variables()),
        own_modules=sorted(pickled.references.own_modules),
        pickle=code.data,
        regions=[
            SavedRegion(span.kind, span.address % ALIGNMENT, span.size, None if is_variant else storages[span].data)
            for span in spans
        ],
        caller=current_caller(),
    )
    recording.add(entry, [code, *storages.values()], _imported_modules(), limit)


def _contents_of(launch: UnsavedLaunch, prepared: PreparedKernel) -> dict[str, Any]:
    workload = launch.workload
    options = launch.options
    call = workload.convention
    assert isinstance(call, AutotunerCall)
    kernel, stages_hook = workload.shared_code(workload.target_on(workload.own_device()))
    launches: list[dict[str, Any] | str] = []
    for position in launch.space.positions():
        recorded = prepared.record(position)
        assert isinstance(recorded, Outcome | RecordedTritonKernel)
        launches.append(recorded.detail if isinstance(recorded, Outcome) else _fields_of(recorded.launch))
    code = [kernel, workload.timing.user_timer, *(each["hooks"] for each in launches if isinstance(each, dict))]
    judges = [] if workload.check is None else [workload.check.reference, workload.check.compare]
    return {
        # These have each value whose copy might hash otherwise, its fingerprint, and whether that counts contents.
        "fingerprints": [
            *((value, fingerprint(value), False) for value in code if value is not None),
            *((value, fingerprint(value, contents=True), True) for value in judges if value is not None),
        ],
        "kernel": kernel,
        "stages_hook": stages_hook,
        "args": call.args,
        "inputs": call.inputs,
        "key": _fields_of(call.autotuner_key),
        "buckets": dict(launch.buckets),
        "configs": list(launch.space),
        "launches": launches,  # in place of a launch, the error that its heuristics or its grid have raised
        "user_timer": workload.timing.user_timer,
        "modes": workload.torch_modes(),
        "options": {name: getattr(options, name) for name in _SAVED_OPTIONS} | _fields_of(options.policy),
    }


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _pieces_of(span: Span) -> Iterator[bytes]:
    return (span.part(offset, PIECE_BYTES).read() for offset in range(0, span.size, PIECE_BYTES))


def _imported_modules() -> dict[str, bytes]:
    """Return the user's own modules that pickled functions import in their bodies, by their paths in a package."""
    files = {}
    for name, source in noted_sources().items():
        if source.file is not None:
            stem = name if source.folders is None else f"{name}.__init__"
            files[stem.replace(".", os.sep) + ".py"] = source.text
    return files
