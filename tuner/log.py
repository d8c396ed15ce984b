"""This module shows a search to the user: its progress, and a summary at its end."""

import logging
import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tunepool.protocol.messages import Queued
from tunepool.protocol.types import Status
from tunepool.results import Result, Trial, failures_by_cause, label
from tunepool.text import counted, indented

if TYPE_CHECKING:  # it is imported only once there is a bar to show
    import rich.progress

logger = logging.getLogger("tunepool")
_QUIET_SECONDS = 1.0
_LINE_SECONDS = 5.0
_DETAIL_LINES = 4
# These are routine in a large space, so the summary names only a few of each cause.
_ROUTINE = (Status.TOO_LARGE, Status.COMPILE_ERROR)
_ROUTINE_SHOWN = 5
_terminal = threading.Lock()  # it shows one bar at a time


class _DefaultHandler(logging.Handler):
    """This handler prints to stderr, unless the program has set up logging of its own."""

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
    """A progress display counts the trials of one search, or of all the cases of a sweep from their own threads."""

    def __init__(self, name: str, total: int | None, quiet: bool = False) -> None:
        self._name = name
        self._total = total
        self._began = time.monotonic()
        self._next_line = math.inf if quiet else self._began + _QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None
        self._done: dict[int, int] = {}  # by case
        self._failed: dict[int, int] = {}
        self._has_been_queued = False
        self._places: dict[int, Queued] = {}  # of the cases that wait for other searches
        self._lock = threading.Lock()

    def set_place(self, case: int, place: Queued | None) -> None:
        """Note behind how many searches a case is queued, if any. Of a sweep's cases, the foremost is announced."""
        with self._lock:
            before = self._queue_text()
            if place is not None and place.ahead:
                self._places[case] = place
            else:
                self._places.pop(case, None)
            text = self._queue_text()
            # Later waits, and a sweep's cases moving up, show only in the progress lines.
            has_moved = bool(before) and text != before and len(self._done) == 1
            if text and (has_moved or not self._has_been_queued):
                self._has_been_queued = True
                logger.warning("%s: %s", self._name, text)

    def _queue_text(self) -> str:
        if not self._places:
            return ""
        place = min(self._places.values(), key=lambda place: place.ahead)
        searches = counted(place.ahead, "search", "es")
        cases = "" if len(self._done) == 1 else f"{len(self._places)} of {len(self._done)} cases "
        return f"{cases}queued behind {searches}, waiting for {place.waits_for.value}"

    def update(self, case: int, done: int, failed: int, *, show: bool = True) -> None:
        """Set how many of a case's configs have been tried and have failed, and show the totals if it is time to."""
        with self._lock:
            self._done[case] = done
            self._failed[case] = failed
            if show and time.monotonic() >= self._next_line and logger.isEnabledFor(logging.INFO):
                self._show(sum(self._done.values()), sum(self._failed.values()))

    def close(self) -> None:
        """Remove the bar, and show no more progress."""
        with self._lock:
            self._next_line = math.inf
            if self._bar is not None:
                self._bar.stop()
                self._bar = None
                _terminal.release()

    def summarize(self, title: str, result: Result, unverified_reason: str, dropped: int) -> None:
        """Log the winner. `dropped` counts the configs that the search did not wait for at its end."""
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
            left_out = sum(trial.status is Status.LEFT_OUT for trial in result.trials)
            if left_out:
                effort += f", and {left_out} left out that would spill"
            if dropped:
                effort += f", and {dropped} more not waited for"
            logger.info("%s (%s; %s)", winner, effort, checked)
        if result.baseline is not None and result.baseline.status is not Status.OK:
            logger.warning("%s: there is no gain to report, since the baseline is %s", title, result.baseline.status)

    def _show(self, done: int, failed: int) -> None:
        activity = ["racing"] if done == self._total else []
        if self._places:
            activity = [self._queue_text()]
        if self._bar is None and sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False):
            self._bar = self._start_bar()
        if self._bar is not None:
            state = [f"{failed} failed", *activity] if failed else activity
            self._bar.update(self._bar.task_ids[0], completed=done, state=", ".join(state))
        else:
            count = done if self._total is None else f"{done} of {self._total}"
            logger.info(
                "tuning %s: %s", self._name, ", ".join([f"{count} configs tried", f"{failed} failed", *activity])
            )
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


class ProgressPart(Progress):
    """A progress part is one search of several that are no cases of one sweep, and still share one display."""

    def __init__(self, whole: Progress, index: int) -> None:
        super().__init__(name="", total=None, quiet=True)
        self._whole = whole
        self._index = index

    def set_place(self, case: int, place: Queued | None) -> None:
        self._whole.set_place(self._index, place)

    def update(self, case: int, done: int, failed: int, *, show: bool = True) -> None:
        self._whole.update(self._index, done, failed, show=show)


def log_failures(name: str, trials: Sequence[Trial]) -> None:
    """Log the failed trials, grouped by their causes."""
    for group in failures_by_cause(trials):
        level = logging.INFO if group[0].status in _ROUTINE else logging.WARNING
        logger.log(level, "%s", _describe_failures(name, group))


def _describe_failures(name: str, group: list[Trial]) -> str:
    status = group[0].status
    shown = group[:_ROUTINE_SHOWN] if status in _ROUTINE else group
    detail = [line for line in group[0].detail.splitlines() if line.strip()]
    if status is Status.CRASHED:
        del detail[_DETAIL_LINES:]  # a crash's stack comes innermost first
    elif len(detail) > _DETAIL_LINES:
        middle = slice(_DETAIL_LINES // 2, -_DETAIL_LINES // 2)
        compilers_errors = [line for line in detail[middle] if "error:" in line]
        detail[middle] = [*compilers_errors[:1], "..."]
    lines = [f"{name}: {len(group)} x {status}", *(f"  {label(trial.config)}" for trial in shown)]
    if len(shown) < len(group):
        lines.append(f"  and {len(group) - len(shown)} more")
    return "\n".join([*lines, indented("\n".join(detail))])


def key_text(key: object) -> str:
    """Return a key's plain values as a message shows them."""
    if isinstance(key, Mapping):
        return ", ".join(f"{name}={value}" for name, value in key.items()) or "no key"
    return str(key)
