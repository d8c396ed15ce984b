"""Which errors of a search make an autotuner tune in the caller's process, and how it says so."""

import signal
import sys
import traceback

from tunepool.log import logger
from tunepool.protocol.errors import BadState, PoolKeepsDying, UsageError
from tunepool.results import NoValidConfig
from tunepool.runtime.backends.cuda_driver import DriverError
from tunepool.runtime.host import env
from tunepool.strategies.base import Strategy
from tunepool.version import __version__

_FRAMES_SHOWN = 3


def announce_fallback(name: str, cause: str, quietly: bool = False) -> None:
    refuse_if_strict(name, cause)
    if not quietly:
        logger.warning("%s: tuning in this process, as Triton does, unprotected and unchecked: %s", name, cause)


def refuse_if_strict(name: str, cause: str) -> None:
    if env.strict():
        raise BadState(f"cannot tune {name} in isolation, and TUNEPOOL_STRICT is set: {cause}")


def cause_of(error: Exception, tuner: object) -> str:
    """Return why this error leads to the fallback. Raise it if it is the program's own, or under TUNEPOOL_STRICT."""
    # A program that uses the decorator knows of its daemon. One that runs under `install` knows only Triton.
    expects_it = isinstance(error, ConnectionError) and "tunepool_options" in vars(tuner)
    if expects_it or _is_the_programs(error) or env.strict():
        raise error
    if isinstance(error, OSError | PoolKeepsDying):
        return f"the pool cannot be used: {error}"
    lines = traceback.format_exception(error, limit=-_FRAMES_SHOWN, chain=False)
    return f"tunepool {__version__} has met an unexpected error. Please file a bug report with this:\n{''.join(lines)}"


def _is_the_programs(error: Exception) -> bool:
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
