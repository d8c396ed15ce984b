"""What the user sees of a search: a bar or log lines while it runs, and a summary at its end."""

import logging
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunepool.client.results import Result, Trial, failures_by_cause, indented, label
from tunepool.protocol.jobs import Status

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
    def __init__(self, name: str, model: str, total: int) -> None:
        self._name, self._model, self._total = name, model, total
        self._began = time.monotonic()
        self._next_line = self._began + _QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None

    def update(self, done: int, failed: int) -> None:
        now = time.monotonic()
        if now < self._next_line or not logger.isEnabledFor(logging.INFO):
            return
        state = (f"{failed} failed" if failed else "") + (" racing" if done == self._total else "")
        if self._bar is None and sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False):
            self._bar = self._start_bar()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, state=state)
        else:
            logger.info("tuning %s: %d of %d configs tried, %d failed", self._name, done, self._total, failed)
            self._next_line = now + _LINE_SECONDS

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
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
            _terminal.release()

    def summarize(self, result: Result, doubt: str) -> None:
        checked = f"not verified: {doubt}" if doubt else f"verified by {result.verified}"
        winner = f"{self._name}: best is {label(result.best.config)} at {result.best.time_us:,.2f} us"
        if result.cache_hit:
            logger.info("%s (stored result for %s; %s)", winner, self._model, checked)
            return
        timed = sum(trial.status is Status.OK for trial in result.trials)
        seconds = time.monotonic() - self._began
        effort = f"{timed} of {self._total} configs timed on {self._model} in {seconds:.1f} s"
        logger.info("%s (%s; %s)", winner, effort, checked)
        log_failures(self._name, result.trials)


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
