"""This module makes Python safe for the threads on which tunepool reads kernels side by side."""

import ast
import functools
import sys
from typing import Any

from tunepool.runtime.host.processes import ForkSafeLock

# In these releases, two threads that parse at once can raise "SystemError: AST constructor recursion depth mismatch".
_PARSER_IS_SHARED = (3, 11) <= sys.version_info < (3, 11, 8)


@functools.cache
def make_parsing_thread_safe() -> None:
    """Put a lock around `ast.parse`, if this Python needs one. Triton, Inductor and tunepool all parse kernels."""
    if not _PARSER_IS_SHARED:
        return
    parse = ast.parse
    lock = ForkSafeLock()

    @functools.wraps(parse)
    def parse_alone(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return parse(*args, **kwargs)

    ast.parse = parse_alone
