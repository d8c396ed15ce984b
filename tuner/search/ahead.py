"""A front end that knows a search's configs before it has the inputs can have them compiled ahead, on idle cores.

The binaries go into Triton's cache, where the search's own compiles find them. Nothing is stored or reported.
"""

import atexit
import functools
import os
import queue
import threading
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from tunepool.log import Progress, logger
from tunepool.options import Options, SearchPolicy, Timing
from tunepool.pool.pool import handle_for
from tunepool.protocol.types import TimingMode
from tunepool.runtime.host import env
from tunepool.runtime.host.threads import make_parsing_thread_safe
from tunepool.search.session import Cancelled, Session
from tunepool.search.sweep import Selection, Sweep
from tunepool.store.store import ProblemStore
from tunepool.strategies.space import Space
from tunepool.workloads.base import Workload

_THREADS = 4  # with the compiles of this many searches queued, no core waits for the end of one
_JOIN_SECONDS = 2.0


class CompilesAhead:
    """These are the compiles of one later search. They run behind those of every search that has begun."""

    def __init__(self, workload: Workload, space: Space, positions: Sequence[int], options: Options) -> None:
        """Queue the compiles of the configs at these positions, unless the store has the search's result."""
        self._pool = handle_for(options.pool, workload.required_model() or options.gpu)
        self._problem = workload.problem_on(self._pool.devices[0])
        self._workload = replace(workload, check=None, timing=Timing(untimed=TimingMode.COMPILE_ONLY))
        self._space = space
        self._positions = list(positions)
        self._options = replace(options, policy=SearchPolicy(max_trials=1), baseline=None)
        self._cancelled = threading.Event()
        _background().add(self)

    def cancel(self) -> None:
        """Drop the compiles that have not ended, except those that a search is waiting for."""
        self._cancelled.set()

    def run(self) -> None:
        """Have the pool compile the configs, and wait for that."""
        try:
            if not (self._cancelled.is_set() or self._has_a_stored_result()):
                self._session().run(ignore_before=0, published=())
        except Cancelled:
            pass
        except Exception as error:  # the search meets the same error, and decides what becomes of it
            logger.debug("%s: nothing is compiled ahead: %r", self._workload.title, error)

    def _has_a_stored_result(self) -> bool:
        if self._options.force or env.force():
            return False
        return bool(ProblemStore(self._pool.home, self._problem).winner_folders())

    def _session(self) -> Session:
        workload = self._workload
        sweep = Sweep(workload, self._space, self._options)
        sweep.cancelled = self._cancelled
        selection = Selection(sweep)
        selection.positions = self._positions
        prepared = workload.prepare(self._pool.devices[0], sweep, self._positions)
        # A pool admits one search of a problem at a time, and the real one must not wait for this.
        unstored = ProblemStore(self._pool.home, structs.replace(self._problem, id=sweep.id), in_use=False)
        progress = Progress(workload.title, total=None, quiet=True)
        return Session(workload, prepared, selection, unstored, self._pool, self._options, progress, ruled_out={})


class _Background:
    """The background is the threads that take the queued compiles in order."""

    def __init__(self) -> None:
        make_parsing_thread_safe()
        self._waiting = queue.SimpleQueue[CompilesAhead | None]()
        self._unfinished: set[CompilesAhead] = set()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(_THREADS)]
        for thread in self._threads:
            thread.start()
        atexit.register(self._end)

    def add(self, compiles: CompilesAhead) -> None:
        self._unfinished.add(compiles)
        self._waiting.put(compiles)

    def _work(self) -> None:
        for compiles in iter(self._waiting.get, None):
            compiles.run()
            self._unfinished.discard(compiles)

    def _end(self) -> None:
        """End the threads, so that none starts a pool while the interpreter shuts down."""
        for compiles in self._unfinished.copy():
            compiles.cancel()
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)


_background = functools.cache(_Background)
os.register_at_fork(after_in_child=_background.cache_clear)
