"""This module words the line that a daemon's log has for each search, and makes peers' text safe for that log."""

from tunepool.protocol import messages as m
from tunepool.protocol.types import SHORT_ID_LENGTH, Problem

_LONGEST_TEXT = 1000


def escaped(text: str) -> str:
    """Return a peer's text on one line, and without any character that could control a terminal."""
    return ascii(text[:_LONGEST_TEXT])[1:-1]


def search_ended(
    search: str,
    problem: Problem,
    client: str,
    ending: m.Ending | None,
    seconds: float,
    trials: int = 0,
    device_seconds: float = 0,
) -> str:
    """Return the line for a search that has ended with this message, or with none since its client has left."""
    subject = escaped(f"search {search[:SHORT_ID_LENGTH]} of {client}, {problem.name} {problem.key} on {problem.model}")
    cost = f"{seconds:.1f} s, {trials} trials, {device_seconds:.2f} device seconds"
    return f"{subject}: {cost}; {escaped(_describe(ending))}"


def _describe(ending: m.Ending | None) -> str:
    if isinstance(ending, m.SearchDone):
        if ending.winner is None:
            return "done, with no valid config"
        return "done, from the store" if ending.cache_hit else "done"
    if isinstance(ending, m.SearchFailed):
        return f"failed: {ending.reason}"
    if isinstance(ending, m.SearchCancelled):
        return f"cancelled by {ending.by}"
    if isinstance(ending, m.StartOver):
        return "it starts over once there is more room"
    return "cancelled, since its connection has ended"
