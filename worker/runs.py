"""How many Run orders a worker has begun, in memory that its template can read after its death."""

import mmap


class RunCount:
    """Make it before the fork."""

    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 8)).cast("q")

    def add_one(self) -> None:
        self._shared[0] += 1

    def __int__(self) -> int:
        return self._shared[0]
