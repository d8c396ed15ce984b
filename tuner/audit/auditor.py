"""An `Auditor` audits one launch on the GPU at hand and for the other targets, whatever goes wrong on the way."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tunepool.audit.findings import LaunchReport
from tunepool.audit.launch import Audit, AuditGroup, LaunchInfo
from tunepool.audit.plan import Plan
from tunepool.audit.targets import for_target
from tunepool.log import logger
from tunepool.options import Options, Timing
from tunepool.pool.base import PoolHandle
from tunepool.protocol.errors import BadState
from tunepool.protocol.types import Target, TimingMode
from tunepool.results import SearchCancelled
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.triton.record import NeverLaunched
from tunepool.search import fallback
from tunepool.search.session import Cancelled
from tunepool.strategies.space import Listed
from tunepool.workloads.base import CannotIsolate
from tunepool.workloads.triton import TritonWorkload

SKIPPED = "the settings skip it"


@dataclass(frozen=True)
class Auditor:
    """An auditor has what all the launches of one `tunepool audit` have in common."""

    plan: Plan
    pool_for: Callable[[TritonWorkload, Options], PoolHandle]
    audit_group: AuditGroup

    def reports_on(
        self, info: LaunchInfo, workload: TritonWorkload, space: Listed, options: Options
    ) -> list[LaunchReport]:
        """Return the launch's report, and then one for each other target."""
        workload = replace(workload, timing=Timing(untimed=TimingMode.AUDIT, audit_launches=self.plan.repeats))

        def audit_of(each: TritonWorkload) -> Audit:
            return Audit(
                info, each, space, options, self.pool_for(workload, options), self.audit_group, self.plan.began
            )

        own_audit = functools.cache(lambda: audit_of(workload))

        def compile_for(target: Target) -> LaunchReport:
            return audit_of(for_target(workload, own_audit().prepared, space, target)).run()

        reports = [_report_of(info, lambda: own_audit().run())]
        targets = () if reports[0].not_audited else self.plan.targets
        for target in targets:
            about_target = replace(info, signature=f"{info.signature} {target.arch}")
            reports.append(_report_of(about_target, functools.partial(compile_for, target)))
        for report in reports:
            _log(report)
        return reports


def not_audited(info: LaunchInfo, reason: str, has_failed: bool = False) -> LaunchReport:
    """Return the report of a launch that has had no audit."""
    now = time.time()
    return info.report(not_audited=reason, has_failed=has_failed, began=now, ended=now)


def _failed(info: LaunchInfo, error: Exception) -> LaunchReport:
    """Return the report of a launch whose audit has raised this error."""
    if isinstance(error, CannotIsolate | CannotSend | NeverLaunched):
        return not_audited(info, f"it cannot be run in a worker: {error}")
    is_explained = isinstance(error, BadState | torch.OutOfMemoryError)
    return not_audited(info, str(error) if is_explained else fallback.describe(error), has_failed=True)


def _report_of(info: LaunchInfo, audit: Callable[[], LaunchReport]) -> LaunchReport:
    try:
        return audit()
    except (Cancelled, SearchCancelled):
        raise
    except Exception as error:
        if fallback.is_the_programs(error):
            raise
        return _failed(info, error)


def _log(report: LaunchReport) -> None:
    """Show the progress, with a line for each launch that was not remembered."""
    if report.not_audited:
        logger.warning("%s is not audited: %s", report.kernel, report.not_audited)
    elif not report.remembered:
        verb = "compiled" if report.is_compile_only else "audited"
        counts = f"{len(report.sound)} of {len(report.configs)} configs passed, {len(report.findings)} with findings"
        logger.info("%s %s for %s in %.1f s: %s", verb, report.kernel, report.gpu, report.ended - report.began, counts)
