"""What the user sees of a search: a bar or log lines while it runs, and a summary at its end."""

import logging
import math
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunepool.protocol.types import Status
from tunepool.results import Result, Trial, failures_by_cause, indented, label

if TYPE_CHECKING:
    import rich.progress

logger = logging.getLogger("tunepool")
_QUIET_SECONDS = 1.0
_LINE_SECONDS = 5.0
_DETAIL_LINES = 4
# These are routine in a large space, so the summary names only a few of each cause.
_ROUTINE, _ROUTINE_SHOWN = (Status.TOO_LARGE, Status.COMPILE_ERROR), 5
_terminal = threading.Lock()  # one bar at a time


class _DefaultHandler(logging.Handler):
    """Prints to stderr, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None and logger.handlers == [self] and not logging.getLogger().handlers:
            try:
                print(f"tunepool: {record.getMessage()}", file=sys.stderr, flush=True)
            except (OSError, ValueError):
                self.handleError(record)


logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class Progress:
    """Of a search, or of all the cases of a sweep, each on its own thread."""

    def __init__(self, name: str, total: int | None, quiet: bool = False) -> None:
        self._name, self._total = name, total
        self._began = time.monotonic()
        self._next_line = math.inf if quiet else self._began + _QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None
        self._counts: dict[int, tuple[int, int]] = {}  # tried and failed, by case
        self._lock = threading.Lock()

    def update(self, case: int, done: int, failed: int) -> None:
        with self._lock:
            self._counts[case] = done, failed
            if time.monotonic() >= self._next_line and logger.isEnabledFor(logging.INFO):
                self._show(*map(sum, zip(*self._counts.values(), strict=True)))

    def finish(self, case: int, done: int, failed: int) -> None:
        with self._lock:
            self._counts[case] = done, failed

    def _show(self, done: int, failed: int) -> None:
        racing = ", racing" if done == self._total else ""
        if self._bar is None and sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False):
            self._bar = self._start_bar()
        if self._bar is not None:
            self._bar.update(
                self._bar.task_ids[0], completed=done, state=f"{failed} failed{racing}" if failed else racing[2:]
            )
        else:
            count = done if self._total is None else f"{done} of {self._total}"
            logger.info("tuning %s: %s configs tried, %d failed%s", self._name, count, failed, racing)
            self._next_line = time.monotonic() + _LINE_SECONDS

    def _start_bar(self) -> "rich.progress.Progress":
        from rich import console, progress

        bar = progress.Progress(
            progress.TextColumn("tuning {task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[state]}", markup=False),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self._name, total=self._total, state="")
        bar.start()
        return bar

    def close(self) -> None:
        with self._lock:
            self._next_line = math.inf
            if self._bar is not None:
                self._bar.stop()
                self._bar = None
                _terminal.release()

    def summarize(self, title: str, result: Result, unverified_reason: str, dropped: int) -> None:
        checked = f"not verified: {unverified_reason}" if unverified_reason else f"verified by {result.verified}"
        winner = f"{title}: best is {label(result.best.config)} at {result.best.time_us:,.2f} us"
        if result.gain is not None:
            winner += f", {result.gain:.2f}x as fast as the baseline"
        if result.cache_hit:
            logger.info("%s (stored result for %s; %s)", winner, result.gpu, checked)
        else:
            timed = sum(trial.status is Status.OK for trial in result.trials)
            seconds = time.monotonic() - self._began
            effort = f"{timed} of {len(result.trials)} configs timed on {result.gpu} in {seconds:.1f} s"
            effort += f", and {dropped} more not waited for" if dropped else ""
            logger.info("%s (%s; %s)", winner, effort, checked)
        if result.baseline is not None and result.baseline.status is not Status.OK:
            logger.warning("%s: there is no gain to report, since the baseline is %s", title, result.baseline.status)


def log_failures(name: str, trials: Sequence[Trial]) -> None:
    for group in failures_by_cause(trials):
        logger.log(logging.INFO if group[0].status in _ROUTINE else logging.WARNING, "%s", _failures(name, group))


def _failures(name: str, group: list[Trial]) -> str:
    status = group[0].status
    shown = group[:_ROUTINE_SHOWN] if status in _ROUTINE else group
    detail = group[0].detail.splitlines()
    if status is Status.CRASHED:
        del detail[_DETAIL_LINES:]  # a crash's stack comes innermost first
    elif len(detail) > _DETAIL_LINES:
        detail[_DETAIL_LINES // 2 : -_DETAIL_LINES // 2] = ["..."]
    lines = [f"{name}: {len(group)} x {status}", *(f"  {label(trial.config)}" for trial in shown)]
    if len(shown) < len(group):
        lines.append(f"  and {len(group) - len(shown)} more")
    return "\n".join([*lines, indented("\n".join(detail))])
