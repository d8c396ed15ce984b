"""A search's summary shortens each failure's detail, and keeps the line that names its cause."""

from tunepool import Trial
from tunepool.log import log_failures
from tunepool.protocol.types import Status


def test_a_compilers_error_line_is_kept_from_the_middle_of_its_output(caplog):
    cause = "<stdin>:3:5: error: static assertion failed"
    lines = [
        "CalledProcessError: cc",
        "In function 'kernel':",
        "note: here",
        cause,
        "3 | code",
        "  | ^",
        "",
        "(at a.py:1)",
    ]
    with caplog.at_level("INFO", "tunepool"):
        log_failures("kernel", [Trial(1, Status.COMPILE_ERROR, detail="\n".join(lines))])
    shown = [line.strip() for line in caplog.messages[0].splitlines()[2:]]
    assert shown == [*lines[:2], cause, "...", "| ^", lines[-1]]
