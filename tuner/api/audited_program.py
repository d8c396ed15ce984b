"""This front end audits the launches of a program under `tunepool audit`, each before it is made.

The program then launches a config that has just passed, so that a bad one neither ends it nor spoils later inputs.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton import Config
from triton.runtime import Autotuner

from tunepool.api import autotuner
from tunepool.api.autotuner import Call
from tunepool.audit import auditor
from tunepool.audit.arguments import grid_signature, signature_of, text_of
from tunepool.audit.findings import Cause, LaunchReport
from tunepool.audit.folder import AuditFolder
from tunepool.audit.launch import AuditGroup, LaunchInfo
from tunepool.audit.plan import Plan
from tunepool.log import logger
from tunepool.options import Options
from tunepool.pool.base import PoolHandle
from tunepool.pool.pool import current_home, handle_for
from tunepool.recordings import kept
from tunepool.recordings.callers import current_caller
from tunepool.recordings.saving import CannotRecord, UnsavedLaunch, save
from tunepool.results import NoValidConfig
from tunepool.runtime.torch_modes import is_capturing, outside_torch_modes
from tunepool.search.frozen import Chooser
from tunepool.workloads.triton import TritonWorkload


@dataclass(frozen=True)
class _Verdict:
    """A verdict says what the program does at one distinct launch."""

    config: Config | None = None  # with None it goes on as under `tunepool run`
    refusal: str = ""  # why it must not be launched at all
    may_depend_on_zeros: bool = False  # its checks had a gap, which other values in the same tensors may close


_FATAL = (Cause.CRASHED, Cause.TIMEOUT)
# The other causes come last. If every config has one, the program gets Triton's own error, which its tests may expect.
_LEAST_HARMFUL_FIRST = (
    Cause.PASSED,
    Cause.DISAGREEMENT,
    Cause.OUT_OF_BOUNDS,
    Cause.VARIES,
    Cause.WRONG_RESULT,
    Cause.UNCHECKED,
    *_FATAL,
)
_group = AuditGroup()
# By the autotuner's id, the ids of its configs and the launch's signature. Each entry keeps those objects alive.
_verdicts: dict[tuple[object, ...], tuple[_Verdict, object]] = {}


def config_for(folder: Path, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config | None:
    """Audit a launch unless this process has done so, and return the config that the program should launch.

    Raise `NoValidConfig` if the launch would take the program down, whichever config it had.
    """
    with outside_torch_modes():
        call = autotuner.call_of(tuner, args, kwargs)
        verdict = _known_or_new_verdict(AuditFolder(folder), call)
    if verdict.refusal:
        raise NoValidConfig(verdict.refusal)
    return verdict.config


def _known_or_new_verdict(folder: AuditFolder, call: Call) -> _Verdict:
    tuner = call.tuner
    arguments = call.positional | call.kwargs
    signature = signature_of(arguments)
    grid = grid_signature(arguments.get("grid"))
    # A library's tests may replace the list of configs.
    identity: tuple[object, ...] = id(tuner), *map(id, tuner.configs), signature, grid
    verdict, _ = _verdicts.get(identity, (None, None))
    if verdict is not None and verdict.may_depend_on_zeros and not is_capturing():
        identity += (tuple(autotuner.unsaved_launch(call, tuner.configs).prepare([]).inputs.all_zeros()),)
        verdict, _ = _verdicts.get(identity, (None, None))
    if verdict is None:
        module = str(tuner.base_fn.__module__)
        info = LaunchInfo(
            call.name, module, text_of(arguments), signature, current_caller(), grid, len(tuner.configs) == 1
        )
        verdict = _audit(folder, info, call)
        if not is_capturing():  # otherwise it may still be launched outside a capture
            _verdicts[identity] = verdict, (tuner, *tuner.configs)
    return verdict


def _audit(folder: AuditFolder, info: LaunchInfo, call: Call) -> _Verdict:
    if autotuner.is_left_to_triton(call.tuner):
        is_skipped = autotuner.settings_of(call.tuner).skip
        folder.add(auditor.not_audited(info, auditor.SKIPPED if is_skipped else "its GPU is not NVIDIA's"))
        return _Verdict()
    try:
        configs = autotuner.pruned_configs(call) if len(call.tuner.configs) > 1 else list(call.tuner.configs)
    except Exception as error:  # Triton prunes only for a new key, and the program will then get this error
        folder.add(auditor.not_audited(info, f"pruning raises {type(error).__name__}: {error}"))
        return _Verdict()
    launch = autotuner.unsaved_launch(call, configs)
    workload = launch.workload
    assert isinstance(workload, TritonWorkload)

    plan = _plan_in(folder.path)
    if is_capturing():
        reports = [auditor.not_audited(info, "it is made while a CUDA graph is captured: make it once before")]
    elif not folder.admits(f"{info.module}.{info.kernel}", info.id, plan.max_launches):
        reports = [auditor.not_audited(info, f"--max-launches is {plan.max_launches}")]
    else:
        reports = auditor.Auditor(plan, _pool_for, _group).reports_on(info, workload, launch.space, launch.options)
    for report in reports:
        folder.add(report)
        _keep_inputs(report, launch)
    if reports[0].not_audited:
        return _Verdict(_known_config(launch) if len(configs) > 1 else None)
    return _verdict_on(reports[0], configs, preferred=call.tuner.cache.get(call.key))


@functools.cache
def _plan_in(folder: Path) -> Plan:
    return AuditFolder(folder).plan()


def _pool_for(workload: TritonWorkload, options: Options) -> PoolHandle:
    return handle_for(options.pool, workload.required_model())


def _verdict_on(report: LaunchReport, configs: list[Config], preferred: Config | None) -> _Verdict:
    """Return the least harmful config, which is the key's last one if that is as good as any."""
    pairs = zip(report.configs, configs, strict=True)
    best, config = min(pairs, key=lambda pair: (_harm(pair[0].cause), pair[1] is not preferred))
    if best.cause not in _FATAL:
        return _Verdict(config, may_depend_on_zeros=bool(report.gap))
    problem = f"{report.kernel} is not launched, since no config has survived its audit"
    advice = "If it cannot run alone in a worker, give it `skip = true` in the settings file."
    return _Verdict(refusal=f"{problem}. The first is {best.cause.value}: {best.detail}\n{advice}")


def _harm(cause: Cause) -> int:
    return _LEAST_HARMFUL_FIRST.index(cause) if cause in _LEAST_HARMFUL_FIRST else len(_LEAST_HARMFUL_FIRST)


def _known_config(launch: UnsavedLaunch) -> Config | None:
    """Return what a frozen process would launch, or None if that is not known."""
    try:
        choice = Chooser(launch.workload, launch.space, current_home(launch.options.pool), launch.buckets).choose()
    except Exception as error:
        logger.warning("%s is searched, since no config can be chosen otherwise: %s", launch.workload.name, error)
        return None
    config: Config = launch.space.at(choice.position)
    return config


def _keep_inputs(report: LaunchReport, launch: UnsavedLaunch) -> None:
    """Keep a launch's inputs in the store for as long as it has findings, for its reproducers."""
    if report.remembered or report.not_audited:
        return
    home = current_home(launch.options.pool)
    recording = kept.own_recording(home)
    try:
        if report.findings:
            save(recording.path, launch, launch_id=report.id)
            kept.note(home, report.id, recording, report.id)
        elif not report.gap and kept.launches_of(home, report.id):
            kept.forget(home, [report.id])
        if report.superseded:
            kept.forget(home, report.superseded)
    except (CannotRecord, OSError, ValueError) as error:
        logger.warning("%s: its inputs are not kept, so there can be no reproducer: %s", report.kernel, error)
