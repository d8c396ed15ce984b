"""This module turns an exception into an Outcome: the status that it implies for a config, and a text for the user."""

import os
import subprocess
import traceback
from collections.abc import Iterator

import tunepool.runtime
from tunepool.protocol.types import Outcome, Status
from tunepool.runtime.build import TooLarge
from tunepool.runtime.payload.code import is_instance_of

_DETAIL_CHARACTERS = 4000
_SHELL_CANNOT_RUN = (126, 127)
_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory")  # CUDA and torch say so in a plain RuntimeError
# A line in these files says nothing to the user about where an error came from.
_OWN_CODE = (
    os.path.dirname(__file__) + os.sep,
    os.path.join(os.path.dirname(tunepool.runtime.__file__), "backends", ""),
    os.path.join(os.path.dirname(tunepool.runtime.__file__), "timers.py"),
)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that Python's traceback would show with it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or context


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and those that it was raised `from`. One that was merely being handled is no cause of it."""
    for each in _chain(error):
        yield each
        if each.__cause__ is None:
            return


def killed_tool(error: BaseException) -> int | None:
    """Return the return code of a program, such as `ptxas`, whose death by a signal led to this error."""
    causes = list(_causes(error))
    root = causes[-1]
    if not isinstance(root, subprocess.CalledProcessError) and root.__context__ and not root.__suppress_context__:
        causes.append(root.__context__)  # Triton raises its PTXASError without `from`
    codes = (cause.returncode for cause in causes if isinstance(cause, subprocess.CalledProcessError))
    return next((code for code in codes if code < 0), None)


def describe(error: BaseException) -> str:
    """Return a text with the exception, its causes, and the last line outside the worker that it passed through."""
    lines: list[str] = []
    for cause in _chain(error):
        text = f"{type(cause).__name__}: {cause}".strip()
        if isinstance(cause, subprocess.CalledProcessError) and cause.stderr:
            text += "\n" + os.fsdecode(cause.stderr)
        is_quoted_above = any(str(cause) and repr(cause) in earlier for earlier in lines)
        if not is_quoted_above:
            lines.append(text)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_CODE)]
    if frames and not type(error).__module__.startswith("triton."):
        lines.append(f"(at {frames[-1].filename}:{frames[-1].lineno})")
    text = "\n".join(lines)
    half = _DETAIL_CHARACTERS // 2
    return text if len(text) <= _DETAIL_CHARACTERS else f"{text[:half]}\n...\n{text[-half:]}"


def outcome_of(error: BaseException, otherwise: Status) -> Outcome:
    """Return the outcome of work that raised this error. It has the status `otherwise` unless the error implies one."""
    names = tuple(type(each).__name__ for each in _chain(error))
    if any(map(_is_interpreted_static_assertion, _chain(error))):
        names += ("CompileTimeAssertionFailure",)  # what the compiler would have raised
    return Outcome(_status_of(error) or otherwise, describe(error), exceptions=names)


def _is_interpreted_static_assertion(error: BaseException) -> bool:
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, AssertionError) and functions[-1:] == ["_new_static_assert"]


def _status_of(error: BaseException) -> Status | None:
    """Return the status that the error or one of its causes implies, if any."""
    for cause in _causes(error):
        if isinstance(cause, TooLarge) or is_instance_of(cause, "triton.runtime.errors", "OutOfResources"):
            return Status.TOO_LARGE
        if isinstance(cause, MemoryError) or is_instance_of(cause, "torch", "OutOfMemoryError"):
            return Status.OUT_OF_MEMORY
        if isinstance(cause, RuntimeError) and any(text in str(cause) for text in _OUT_OF_MEMORY_TEXTS):
            return Status.OUT_OF_MEMORY
        if isinstance(cause, OSError | ImportError):  # the host's fault, not the config's
            return Status.ERROR
        if isinstance(cause, subprocess.CalledProcessError) and cause.returncode in _SHELL_CANNOT_RUN:
            return Status.ERROR
    return None
