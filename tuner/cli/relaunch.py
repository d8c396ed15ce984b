"""`tunepool run --checkpoint-dir`: launching a command again after a config has faulted in it."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from tunepool.cli.failure import fail, say
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import FAULT_SIGNALS, describe_exit, die_with_parent
from tunepool.store import journal
from tunepool.store.records import LaunchScope, SaveRecord
from tunepool.store.store import Store

_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_AWAITED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD}


def run_with_relaunches(command: list[str], environment: Mapping[str, str], checkpoint: Path, attempts: int) -> int:
    """Return the last attempt's return code."""
    home, began = Store(checkpoint, say), time.time()
    with home.up_to_date("write", create=True):
        pass  # a store that cannot be used is refused before the command has done any work
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, the exit status would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    for attempt in range(1, attempts + 1):
        with tempfile.NamedTemporaryFile(prefix="tunepool-report-") as report:
            variables = env.for_attempt(checkpoint, Path(report.name), began if attempt > 1 else None)
            returncode, told_to_end = _attempt(command, {**environment, **variables}, mask)
            changes = journal.changes_in(Path(report.name), say)
        faults = [
            each for each in changes if isinstance(each, SaveRecord) and each.record.launch == LaunchScope.IN_CALLER
        ]
        killed = returncode < 0 and -returncode not in FAULT_SIGNALS
        if returncode == 0 or not faults or killed or told_to_end or signal.sigpending() & _ENDING:
            return returncode
        home.apply(changes)
        blamed = "; ".join(dict.fromkeys(f"{each.record.label} of {each.problem.name}" for each in faults))
        sequel = (
            f"Launching it again: attempt {attempt + 1} of {attempts}" if attempt < attempts else "That was the last"
        )
        say(f"the command {describe_exit(returncode)} after a fault in {blamed}. {sequel}.")
    fail(
        f"giving up after {attempts} attempts, each ended by a config that faulted and is marked bad in {checkpoint}. "
        "Check the kernel's inputs. If they are sound, run the command again to go on, or raise --max-attempts."
    )


def _attempt(command: list[str], environment: Mapping[str, str], mask: set[int | signal.Signals]) -> tuple[int, bool]:
    """The return code, and whether somebody asked for the command to end."""
    parent, told_to_end = os.getpid(), False

    def prepare() -> None:
        die_with_parent(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
    while process.poll() is None:
        if (arrived := signal.sigwaitinfo(_AWAITED)).si_signo != signal.SIGCHLD:
            told_to_end |= arrived.si_signo in _ENDING and signal.getsignal(arrived.si_signo) != signal.SIG_IGN
            # The keyboard's signals have reached the whole process group.
            if arrived.si_code <= 0 or arrived.si_signo not in (signal.SIGINT, signal.SIGQUIT):
                process.send_signal(arrived.si_signo)
    return process.returncode, told_to_end


def end_as(returncode: int) -> NoReturn:
    """End this process as the command ended."""
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # this one's core must not replace the command's
        if -returncode != signal.SIGKILL:
            signal.signal(-returncode, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-returncode])
        signal.raise_signal(-returncode)
    # A container's first process survives its own signals.
    raise SystemExit(returncode if returncode >= 0 else 128 - returncode)
