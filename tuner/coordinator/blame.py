"""These rules decide whether a worker's exit is the fault of the work that it held."""

import signal
from dataclasses import dataclass

from tunepool.protocol.messages import Fatal, WorkerExited
from tunepool.protocol.types import Outcome, Status
from tunepool.runtime.host.processes import describe_exit, is_crash

# Work is given up once it has lost this many workers to causes that say nothing about it.
MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class WorkerFailure:
    """A WorkerFailure is the diagnosis of why a worker ended."""

    outcome: Outcome  # the config's outcome, if the worker held only one
    job: int | None = None  # the job that was running, if the worker could still report it
    stalled: bool = False  # it missed the deadline for starting, importing or loading
    node_lost: bool = False  # it went down with its whole node
    uses_attempt: bool = True  # False if another client's work may have been the cause
    guarded_edge: str = ""  # the side of an argument that had an unmapped page beside it in the last launch, if any

    @property
    def is_external(self) -> bool:
        """Return whether the cause lies outside the config, as a kill or a lost node does."""
        return self.outcome.status is Status.ERROR

    def given_up(self) -> Outcome:
        """Return the outcome of work for which this failure has used the last attempt."""
        return Outcome(Status.ERROR, f"lost its worker {MAX_ATTEMPTS} times; the last time: {self.outcome.detail}")


def diagnose_exit(
    exited: WorkerExited, report: Fatal | None, missed_timeout: float | None, compiling: bool
) -> WorkerFailure:
    """Return the diagnosis of a worker that its node has reaped.

    `report` is the worker's own account. `missed_timeout` is the config's timeout, if the worker was stopped for
    exceeding it.
    """
    if report is not None:
        detail = _with_output(report.outcome.detail, exited)
        outcome = Outcome(report.outcome.status, detail, exceptions=report.outcome.exceptions)
        return WorkerFailure(outcome, report.job, guarded_edge=exited.edge)
    if missed_timeout is not None and exited.returncode != -signal.SIGSTOP:
        status = Status.COMPILE_TIMEOUT if compiling else Status.TIMEOUT
        kind = "compilation timeout" if compiling else "timeout"
        cause = f"{kind}: not finished after {missed_timeout:g} s"
    else:
        status = Status.ERROR
        if is_crash(exited.returncode):
            status = Status.COMPILE_CRASH if compiling else Status.CRASHED
        cause = f"the worker {describe_exit(exited.returncode)}"
    return WorkerFailure(Outcome(status, _with_output(cause, exited)), guarded_edge=exited.edge)


def diagnose_lost_node(reason: str, report: Fatal | None, single_client: bool) -> WorkerFailure:
    """Return the diagnosis of a worker whose node is lost.

    Only the worker's own report can blame a config. A missed deadline cannot, since the host may have been paused.
    """
    if report is not None:
        return WorkerFailure(report.outcome, report.job)
    return WorkerFailure(Outcome(Status.ERROR, reason), node_lost=True, uses_attempt=single_client)


def diagnose_stall(exited: WorkerExited, seconds: float) -> WorkerFailure:
    """Return the diagnosis of a worker that missed a deadline while it ran no config."""
    cause = f"starting, importing or making the arguments was not finished after {seconds:g} s"
    return WorkerFailure(Outcome(Status.ERROR, _with_output(cause, exited)), stalled=True)


def _with_output(cause: str, exited: WorkerExited) -> str:
    return f"{cause}\n{exited.output}".strip()
