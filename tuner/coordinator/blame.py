"""What a worker's death says about the work that it held."""

import signal
from dataclasses import dataclass

from tunepool.protocol.messages import Fatal, WorkerExited
from tunepool.protocol.types import Outcome, Status
from tunepool.runtime.host.processes import describe_exit, is_crash

# How often work is started again after a death that says nothing about it.
ATTEMPTS = 3


@dataclass(frozen=True)
class Death:
    outcome: Outcome  # the verdict, had the work been one config alone
    job: int | None = None  # the job that was running, if the worker lived to tell
    stalled: bool = False
    with_node: bool = False
    counts: bool = True  # towards ATTEMPTS. Not if another client's work may have been the cause.
    edge: str = ""  # where the launch had guard pages, if it had any

    @property
    def from_outside(self) -> bool:
        return self.outcome.status is Status.ERROR

    def given_up(self) -> Outcome:
        return Outcome(Status.ERROR, f"lost its worker {ATTEMPTS} times; the last time: {self.outcome.detail}")


def explain(exited: WorkerExited, report: Fatal | None, overdue: float | None, compiling: bool) -> Death:
    """`report` is the worker's own; `overdue` is the config's deadline, if the worker was stopped for missing it."""
    if report is not None:
        status, cause = report.outcome.status, report.outcome.detail
    elif overdue is not None and exited.returncode != -signal.SIGSTOP:
        status = Status.COMPILE_TIMEOUT if compiling else Status.TIMEOUT
        cause = f"{'compilation timeout' if compiling else 'timeout'}: not finished after {overdue:g} s"
    else:
        crashed = Status.COMPILE_CRASH if compiling else Status.CRASHED
        status = crashed if is_crash(exited.returncode) else Status.ERROR
        cause = f"the worker {describe_exit(exited.returncode)}"
    exceptions = () if report is None else report.outcome.exceptions
    outcome = Outcome(status, f"{cause}\n{exited.output}".strip(), exceptions=exceptions)
    return Death(outcome, report.job if report else None, edge=exited.edge)


def with_its_node(reason: str, report: Fatal | None, alone: bool) -> Death:
    """Only what the worker had lived to tell counts. A missed deadline does not: its host may have stood still."""
    if report is not None:
        return Death(report.outcome, report.job)
    return Death(Outcome(Status.ERROR, reason), with_node=True, counts=alone)


def stalled(exited: WorkerExited, seconds: float) -> Death:
    cause = f"starting, importing or making the arguments was not finished after {seconds:g} s"
    return Death(Outcome(Status.ERROR, f"{cause}\n{exited.output}".strip()), stalled=True)
