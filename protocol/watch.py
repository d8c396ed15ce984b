"""Timing how long a process has been stopped or silent, without counting a pause of the whole job."""

import time

FROZEN_SECONDS = 8  # longer than it takes to pause or resume all of a job's processes
LONGEST_GAP = 1.0


class Watch:
    """A watch measures for how long a condition has held.

    A gap between two looks counts for at most `LONGEST_GAP`, since the watching process may have been paused too.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._looked_at = time.monotonic()

    def seconds(self, holds: bool) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._seconds = self._seconds + min(self._looked_at - before, LONGEST_GAP) if holds else 0
        return self._seconds
