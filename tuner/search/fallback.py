"""This module decides which errors make a search fall back to the caller's own process, and warns of that.

`install` loads this file, so it must not import torch.
"""

import os
import signal
import sys
import traceback
import weakref

from tunepool.log import logger
from tunepool.protocol.errors import BadState, PoolKeepsDying, UsageError
from tunepool.results import NoValidConfig, NoWorker
from tunepool.runtime.backends.cuda_driver import DriverError
from tunepool.runtime.host import env
from tunepool.strategies.base import Strategy
from tunepool.version import __version__
from tunepool.workloads.base import CannotIsolate, Fallback, FallbackReason, Workload

_FRAMES_SHOWN = 3
_announced: set[int] = set()  # the ids of kernels and autotuners, since a subclass may define equality
os.register_at_fork(after_in_child=_announced.clear)


def reason_or_raise(error: Exception, workload: Workload) -> FallbackReason:
    """Return why this error of a search in a pool leads to the fallback. Raise the error if it does not."""
    if isinstance(error, CannotIsolate):
        return error.reason
    if isinstance(error, workload.isolation_errors):
        return FallbackReason(str(error))
    if isinstance(error, NoWorker):
        check = workload.check
        has_users_check = check is not None and (check.reference is not None or check.compare is not None)
        if has_users_check and error.in_users_code:
            raise error  # an error in the user's reference or `compare` is for the user to see
        return FallbackReason(without_frames(error.reason))
    if workload.fallback is not Fallback.ON_ANY_ERROR:
        raise error
    raise_unless_recoverable(error, workload.expected_errors)
    return FallbackReason(describe(error), unexpected_error=repr(error))


def raise_unless_recoverable(error: Exception, expected: tuple[type[Exception], ...]) -> None:
    """Raise the error if it is the program's own or one that the program expects. Under TUNEPOOL_STRICT, raise any."""
    if isinstance(error, expected) or is_the_programs(error) or env.strict():
        raise error


def describe(error: Exception) -> str:
    """Return how a warning reports an error of the pool or of tunepool itself."""
    if isinstance(error, OSError | PoolKeepsDying):
        return f"the pool cannot be used: {error}"
    lines = traceback.format_exception(error, limit=-_FRAMES_SHOWN, chain=False)
    return f"tunepool {__version__} has met an unexpected error. Please file a bug report with this:\n{''.join(lines)}"


def announce(name: str, cause: str) -> None:
    """Warn that a kernel is tuned in this process, or raise under TUNEPOOL_STRICT."""
    refuse_if_strict(name, cause)
    logger.warning("%s: tuning in this process, as Triton does, unprotected and unchecked: %s", name, cause)


def announce_once(owner: object, name: str, cause: str) -> None:
    """Announce the fallback, unless that has been done for this kernel or autotuner."""
    refuse_if_strict(name, cause)
    if id(owner) not in _announced:
        _announced.add(id(owner))
        weakref.finalize(owner, _announced.discard, id(owner))
        announce(name, cause)


def refuse_if_strict(name: str, cause: str) -> None:
    """Raise if TUNEPOOL_STRICT is set, which forbids tuning in this process."""
    if env.strict():
        raise BadState(f"cannot tune {name} in isolation, and TUNEPOOL_STRICT is set: {cause}")


def is_the_programs(error: Exception) -> bool:
    """Return whether the error is the doing of the user's program, and not of tunepool or its host."""
    if isinstance(error, UsageError | NoValidConfig):
        return True
    # A kernel that the program launched earlier has killed its context.
    if isinstance(error, getattr(sys.modules.get("torch"), "AcceleratorError", ())):
        return True
    if isinstance(error, DriverError) and error.status.is_config_fault:
        return True
    # A signal handler, such as that of a timeout, raises wherever the program happens to be.
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handler_codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = type(frame.f_locals.get("self"))
        is_users_strategy = issubclass(owner, Strategy) and not owner.__module__.startswith("tunepool.")
        if frame.f_code in handler_codes or is_users_strategy:
            return True
    return False


def without_frames(reason: str) -> str:
    """Return a worker's last words without the frames of its traceback, for a warning."""
    return "\n".join(line for line in reason.splitlines() if line and not line.startswith(("  ", "Traceback")))
