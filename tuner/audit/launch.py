"""An `Audit` takes one launch to its report, through the store and a pool."""

import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from tunepool.audit.findings import Cause, ConfigReport, LaunchReport, judge
from tunepool.log import Progress
from tunepool.options import Options, SearchPolicy
from tunepool.pool.base import PoolHandle
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Outcome, Problem, Status, TimingMode, digest
from tunepool.recordings.callers import Caller
from tunepool.results import NoValidConfig
from tunepool.runtime.check import ReferenceReturns
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import cached_attribute
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.search.session import Session
from tunepool.search.sweep import Selection, Sweep
from tunepool.store.records import AUDIT, CLEAN_AUDIT, Description, LaunchScope, Record
from tunepool.store.store import ProblemStore, problem_on
from tunepool.strategies.space import Listed, plain_parameters
from tunepool.workloads.base import CannotIsolate
from tunepool.workloads.triton import TritonWorkload

# Changing this has every remembered launch audited once more. Do so when audits catch what a release let through.
_RULES = "audit 1"
_PRUNED_TO_ONE = "pruning has left no other config to compare it with"
_AS_LAUNCHED = "as launched"  # the label of a kernel's only config, if it has no autotuner


@dataclass(frozen=True)
class LaunchInfo:
    """This names one launch and tells it from others. All of it is known before the launch is audited."""

    kernel: str
    module: str
    text: str  # the launch's arguments
    signature: str  # their hash
    caller: Caller
    grid: str = ""  # its hash
    has_one_config: bool = False  # even before any pruning

    @property
    def id(self) -> str:
        """Return a hash that differs for each distinct launch of one kernel."""
        return digest(self.signature, self.grid)

    def report(self, **fields: Any) -> LaunchReport:
        """Return a report with these fields. Its id is by default one that is in no store."""
        fields.setdefault("id", digest(self.module, self.kernel, self.id))
        return LaunchReport(kernel=self.kernel, module=self.module, launch=self.text, caller=self.caller, **fields)


@dataclass(frozen=True)
class AuditGroup:
    """The audits of one program or recording share their binaries, and are cancelled together."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    cancelled: threading.Event = field(default_factory=threading.Event)


class Audit:
    """An audit is the trials of all of one launch's configs on one model of GPU, with every check and no timing.

    The pool stores nothing of it. It is written to the store whole, as a problem of its own, once it has ended.
    """

    def __init__(
        self,
        info: LaunchInfo,
        workload: TritonWorkload,
        space: Listed,
        options: Options,
        pool: PoolHandle,
        audit_group: AuditGroup,
        command_began: float,
    ) -> None:
        self._info = info
        self._workload = workload
        self._space = space
        self._options = replace(options, policy=SearchPolicy(), baseline=None)
        self._pool = pool
        self._device = pool.devices[0]
        self._is_compile_only = workload.timing.mode is TimingMode.COMPILE_ONLY
        self._sweep = Sweep(workload, space, self._options)
        self._sweep.id = audit_group.id
        self._sweep.cancelled = audit_group.cancelled
        self._command_began = command_began  # the findings from before it may be of code that is fixed by now
        self._values = [plain_parameters(config) for config in space]
        self.prepared = workload.prepare(self._device, self._sweep, list(space.positions()))

    def run(self) -> LaunchReport:
        """Return the report, which has the configs in their order. Raise `CannotIsolate` if no worker can run them."""
        began = time.time()
        if not self._is_compile_only:
            # This waits for the GPU, whose work may be waiting for another rank. So it must come before the lock.
            self._session.locate_inputs()
        superseded: list[str] = []
        with self._store.locked():
            is_forced = self._options.force or env.force()
            earlier = {} if is_forced else self._earlier_records()
            outcomes = {
                position: each.outcome for position, each in earlier.items() if self._still_holds(position, each)
            }
            is_remembered = len(outcomes) == self._space.size and _is_clean(self._reports_of(outcomes))
            if not is_remembered:
                # A data race need not show in every audit.
                races = {position: outcome for position, outcome in outcomes.items() if outcome.varies}
                outcomes = self._run_in_pool()
                outcomes |= {position: races[position] for position in races if outcomes[position].status is Status.OK}
                if not _would_lose_a_finding(earlier, outcomes):
                    superseded = self._save(outcomes)
        return self._info.report(
            id=self._problem.id,
            gpu=self._problem.model,
            is_compile_only=self._is_compile_only,
            configs=self._reports_of(outcomes),
            remembered=is_remembered,
            superseded=superseded,
            began=began,
            ended=time.time(),
        )

    # Its ids.

    @cached_attribute
    def _problem(self) -> Problem:
        info = self._info
        build = self._workload.build_on(self._device)
        origin = f"{AUDIT}/{build}/{'' if self._is_compile_only else info.signature}"
        if not self._is_compile_only:
            identity = digest(origin, info.grid, fingerprint(self._values))
            return problem_on(self._device, identity, info.kernel, info.text, origin)
        # All the launches that have the same binaries are one problem.
        self.prepared.identify_all()
        identity = digest(origin, *(self._trial_at(position) for position in self._space.positions()))
        target = self._workload.target_on(self._device)
        assert target is not None
        return Problem(identity, info.kernel, info.text, f"sm_{target.arch}", origin, env.own_versions().triton)

    @cached_attribute
    def _store(self) -> ProblemStore:
        return ProblemStore(self._pool.home, self._problem, title=self._info.kernel)

    def _trial_at(self, position: int) -> str:
        if position not in self.prepared.trial_ids:
            self.prepared.identify_all()
        return self.prepared.trial_ids[position].trial_hash

    def _conditions_of(self, position: int, outcome: Outcome) -> str:
        """Return a hash of all that an outcome depends on besides its trial."""
        if self._is_compile_only:
            return _RULES
        parts = [_RULES, self._check_id, self.prepared.trial_ids[position].launch_hash]
        if outcome.status is Status.OK:
            parts.append(repr((self._workload.timing.audit_launches, env.no_guard_pages())))
        if outcome.status is Status.OK and outcome.detail:  # the checks may cover more on other values
            parts += self._zeros
        return digest(*parts)

    @cached_attribute
    def _check_id(self) -> str:
        return fingerprint(self.prepared.check, contents=True)

    @cached_attribute
    def _zeros(self) -> list[str]:
        return self.prepared.inputs.all_zeros()

    # The store.

    def _earlier_records(self) -> dict[int, Record]:
        """Return the records of an earlier audit of this launch whose configs are still the same, by position."""
        by_trial = {record.trial: record for record in self._store.load().records.values()}
        if not by_trial:  # identifying the trials takes time
            return {}
        trials = {position: self._trial_at(position) for position in self._space.positions()}
        return {position: by_trial[trial] for position, trial in trials.items() if trial in by_trial}

    def _still_holds(self, position: int, record: Record) -> bool:
        return record.check == self._conditions_of(position, record.outcome)

    def _save(self, outcomes: Mapping[int, Outcome]) -> list[str]:
        """Store the audit, and return the ids of the earlier ones that are deleted since it has overruled them."""
        reports = self._reports_of(outcomes)
        # If no config is sound, the fault is the kernel's, and searches gain nothing by leaving one out.
        has_a_sound_config = any(report.cause is Cause.PASSED for report in reports)
        records = []
        for position, report in enumerate(reports):
            rules_out = report.cause.is_a_finding and has_a_sound_config
            scope = LaunchScope.RULED_OUT if rules_out else LaunchScope.ANY
            outcome = outcomes[position]
            conditions = self._conditions_of(position, outcome)
            shown = structs.replace(outcome, detail=report.detail)
            records.append(Record(report.trial, scope, report.config, shown, check=conditions))
        problem = self._problem
        if not any(report.cause.is_a_finding for report in reports):
            problem = structs.replace(problem, origin=problem.origin.replace(AUDIT, CLEAN_AUDIT, 1))
        description = Description(self._info.text, {report.trial: report.values for report in reports})
        self._store.save_audit(problem, records, description)
        fully_checked = [report.values for report in reports if report.cause is Cause.PASSED and not report.detail]
        return self._store.forget_overruled_audits(fully_checked, self._command_began)

    # The pool.

    @cached_attribute
    def _session(self) -> Session:
        selection = Selection(self._sweep)
        selection.start_with_the_costliest(self._workload)
        problem = structs.replace(self._problem, model=self._device.model)
        unstored = ProblemStore(self._pool.home, problem, in_use=False, title=self._info.kernel)
        progress = Progress(self._info.kernel, total=None, quiet=True)
        return Session(
            self._workload, self.prepared, selection, unstored, self._pool, self._options, progress, ruled_out={}
        )

    def _run_in_pool(self) -> dict[int, Outcome]:
        done = self._session.run(ignore_before=0, published=())
        outcomes = dict(sorted(self._session.outcomes.items()))
        for outcome in outcomes.values():
            if ReferenceReturns.__name__ in outcome.exceptions:
                raise BadValue(f"cannot audit {self._info.kernel}: {outcome.detail}")
        if not self._is_compile_only:
            try:
                self.prepared.raise_if_isolation_failed(outcomes, NoValidConfig("") if done.winner is None else None)
            except CannotIsolate as error:
                if error.reason.error_if_wrong is None:  # otherwise it is a guess, which only a fallback could test
                    raise
            if self._space.size == 1 and not self._info.has_one_config and self._sweep.is_by_majority:
                (lone,) = outcomes.values()
                return {0: structs.replace(lone, detail=lone.detail or _PRUNED_TO_ONE)}
        return outcomes

    def _reports_of(self, outcomes: Mapping[int, Outcome]) -> list[ConfigReport]:
        judged = judge(outcomes, self._sweep.is_by_majority, self._is_compile_only)
        reports = []
        for position, values in enumerate(self._values):
            label = self._sweep.label_at(position) if values else _AS_LAUNCHED
            reports.append(ConfigReport(self._trial_at(position), label, values, *judged[position]))
        return reports


def _would_lose_a_finding(earlier: Mapping[int, Record], outcomes: Mapping[int, Outcome]) -> bool:
    """Return whether a config that was ruled out has now been neither rejected nor fully checked, as on zeros."""
    again = [outcomes[position] for position, record in earlier.items() if record.launch == LaunchScope.RULED_OUT]
    if any(outcome.status.is_config_fault for outcome in again):
        return False
    return any(outcome.detail for outcome in again)


def _is_clean(reports: list[ConfigReport]) -> bool:
    """Return whether another audit of the same configs would be of no use."""
    return all(report.cause in (Cause.PASSED, Cause.TOO_LARGE, Cause.REFUSED) for report in reports)
