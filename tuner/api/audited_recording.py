"""This front end audits the launches of a recording, side by side. `tunepool audit DIR` calls it."""

import functools
import sys
from collections import Counter
from collections.abc import Sequence

from tunepool.api.recording import MemoryBudget, devices_for, in_groups, settings_of
from tunepool.audit import auditor
from tunepool.audit.arguments import signature_of, text_of
from tunepool.audit.findings import LaunchReport
from tunepool.audit.folder import without_repeats
from tunepool.audit.launch import AuditGroup, LaunchInfo
from tunepool.audit.plan import Plan
from tunepool.log import logger
from tunepool.pool.base import PoolHandle
from tunepool.pool.pool import Pool
from tunepool.recordings import kept
from tunepool.recordings.folder import Recording, SavedLaunch
from tunepool.recordings.loading import load
from tunepool.runtime.host import env
from tunepool.runtime.triton.compile import reread_compiler_settings
from tunepool.search.cases import run_on_threads

_HAS_NO_VALUES = "a recording has the values of each key's first launch only. Audit the program for the others"


def audit_recording(
    recording: Recording, launches: Sequence[SavedLaunch], plan: Plan, pool: Pool, gpu: str | None
) -> list[LaunchReport]:
    """Return the reports of a recording's launches. This process takes on their compiler settings."""
    sys.path.insert(0, str(recording.modules))
    reports = []
    chosen = []
    counts: Counter[tuple[str, str]] = Counter()
    for launch in launches:
        if launch.is_variant:
            reports.append(auditor.not_audited(_unloaded(launch), _HAS_NO_VALUES))
        elif counts[launch.module, launch.name] == plan.max_launches:
            reports.append(auditor.not_audited(_unloaded(launch), f"--max-launches is {plan.max_launches}"))
        else:
            counts[launch.module, launch.name] += 1
            chosen.append(launch)

    memory = MemoryBudget()
    for group in in_groups(chosen):
        env.adopt_recorded(chosen[group[0]].variables)
        reread_compiler_settings()
        devices = devices_for(chosen[group[0]], pool, gpu)
        audit_group = AuditGroup()
        audit = functools.partial(_audit, recording, plan, devices, audit_group, memory)
        tasks = {index: functools.partial(audit, chosen[index]) for index in group}
        for found in run_on_threads(tasks, audit_group.cancelled).values():
            reports += found
    return without_repeats(reports)


def _unloaded(launch: SavedLaunch) -> LaunchInfo:
    return LaunchInfo(launch.name, launch.module, launch.key, launch.id, launch.caller)


def _audit(
    recording: Recording,
    plan: Plan,
    devices: PoolHandle,
    audit_group: AuditGroup,
    memory: MemoryBudget,
    launch: SavedLaunch,
) -> list[LaunchReport]:
    with memory.taking(sum(data.size for data in launch.files)):
        try:
            loaded = load(recording, launch)
            settings = settings_of(loaded)
        except Exception as error:  # unpickling runs the user's code, and imports packages
            reason = f"it cannot be loaded: {type(error).__name__}: {error}"
            return [auditor.not_audited(_unloaded(launch), reason, has_failed=True)]
        inputs = loaded.call.inputs
        info = LaunchInfo(launch.name, launch.module, text_of(inputs), signature_of(inputs), launch.caller)
        if settings.skip:
            return [auditor.not_audited(info, auditor.SKIPPED)]
        options = settings.options or loaded.options
        workload = loaded.workload(options, settings.buckets)
        launch_auditor = auditor.Auditor(plan, lambda workload, options: devices, audit_group)
        reports = launch_auditor.reports_on(info, workload, loaded.space, options)
    for report in reports:
        if report.findings:
            try:
                kept.note(devices.home, report.id, recording, launch.id)
            except OSError as error:
                logger.warning("%s: the store cannot note where its inputs are: %s", launch.title, error)
    return reports
