"""This module finds out which test and which line of a program have made the present launch."""

import sys
import traceback
from types import FrameType

from msgspec import Struct

from tunepool.runtime.host import env

_WRAPPERS = ("tunepool", "triton", "contextlib")


class Caller(Struct, frozen=True):
    """A caller says where a launch came from."""

    test: str = ""
    site: str = ""  # the file and line of the launch


def current_caller() -> Caller:
    """Return the test that is running, if any, and the innermost line outside Triton, tunepool and autotuners."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    site = next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames if not _is_a_wrapper(frame)), "")
    # A backward pass runs on a thread of its own, where only pytest's variable tells the test.
    return Caller(env.current_test() or next(filter(None, map(_test_in, frames)), ""), site)


def _is_a_wrapper(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _WRAPPERS or (frame.f_code.co_name == "run" and hasattr(frame.f_locals.get("self"), "arg_names"))


def _test_in(frame: FrameType) -> str:
    code = frame.f_code
    is_a_test = code.co_name.startswith("test") and not _is_a_wrapper(frame)
    return f"{code.co_filename}::{code.co_name}" if is_a_test else ""
