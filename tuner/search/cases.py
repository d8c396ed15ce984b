"""The cases of a sweep run side by side, each with a search and a thread of its own."""

import functools
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TypeVar

from tunepool.log import Progress, log_failures, logger
from tunepool.options import Options
from tunepool.pool.pool import handle_for
from tunepool.protocol.errors import PoolKeepsDying
from tunepool.protocol.types import Status
from tunepool.results import NoValidConfig, NoWorker, Result, Trial, label
from tunepool.runtime.host.processes import POLL_SECONDS
from tunepool.runtime.host.threads import make_parsing_thread_safe
from tunepool.search.search import Case, Search
from tunepool.search.strategy_runner import CASES_AT_ONCE
from tunepool.search.sweep import Sweep
from tunepool.strategies.space import Space
from tunepool.workloads.callable import CallableWorkload

_JOIN_SECONDS = 2.0
_Ending = TypeVar("_Ending")


def run_sweep(workloads: Sequence[CallableWorkload], space: Space, options: Options) -> list[Result]:
    """Search all the cases at once. A case that fails has a result without a winner, and any other error ends all."""
    name = workloads[0].name
    sweep = Sweep(workloads[0], space, options, cases=len(workloads))
    pool = handle_for(options.pool, options.gpu)
    with closing(Progress(name, sweep.most_trials)) as progress:
        searches = [
            Search(workload, space, options, case=Case(index, sweep, pool, progress))
            for index, workload in enumerate(workloads)
        ]
        for search in searches:
            search.prepare()
        _warn_of_equal_cases(searches, workloads)
        # The stored cases come first, so that the strategy begins with their winners.
        stored = [search.look_up() for search in searches]
        results = {index: result for index, result in enumerate(stored) if result is not None}
        open_searches = {index: search for index, search in enumerate(searches) if index not in results}
        for search in open_searches.values():
            search.check_configs_can_be_pickled()
        tasks = {index: functools.partial(_result_of, search) for index, search in open_searches.items()}
        results |= run_on_threads(tasks, sweep.cancelled)
    in_order = [results[index] for index in range(len(searches))]
    _log_failures_once(name, in_order)
    return in_order


def run_on_threads(searches: Mapping[int, Callable[[], _Ending]], cancelled: threading.Event) -> dict[int, _Ending]:
    """Call these functions side by side. If one raises, set `cancelled`, which ends the others, and raise that."""
    make_parsing_thread_safe()
    waiting = queue.SimpleQueue[int | None]()
    endings = queue.SimpleQueue[tuple[int, _Ending | BaseException]]()

    def work() -> None:
        for index in iter(waiting.get, None):
            if cancelled.is_set():
                return
            try:
                endings.put((index, searches[index]()))
            except BaseException as error:
                endings.put((index, error))

    # These are not an executor's threads: one that waits for another process's lock must not keep this process alive.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(len(searches), CASES_AT_ONCE))]
    for index in (*searches, *[None] * len(threads)):
        waiting.put(index)
    results: dict[int, _Ending] = {}
    try:
        for thread in threads:
            thread.start()
        while len(results) < len(searches):
            try:
                # A signal may be delivered to another thread. Python runs its handler only once this one wakes.
                index, ending = endings.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(ending, BaseException):
                raise ending
            results[index] = ending
    finally:
        cancelled.set()
        give_up_at = time.monotonic() + _JOIN_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, give_up_at - time.monotonic()))
    return results


def _result_of(search: Search) -> Result:
    try:
        return search.run_in_pool()
    except (NoValidConfig, NoWorker, PoolKeepsDying) as error:
        logger.error("%s", error)
        return search.failure(error)


def _warn_of_equal_cases(searches: Sequence[Search], workloads: Sequence[CallableWorkload]) -> None:
    titles = defaultdict(list)
    for search, workload in zip(searches, workloads, strict=True):
        # A problem that is not stored has a random id, but equal functions that make the arguments have equal pickles.
        is_known_by_its_pickle = callable(workload.args) and not workload.is_stored
        identity = search.prepared.payload.name if is_known_by_its_pickle else search.store.problem.id
        titles[identity].append(workload.title)
    for first, *others in titles.values():
        if others:
            logger.warning(
                "%s and %s are the same case: a label identifies nothing, nor do a tensor's values. "
                "If a lambda in a loop makes the arguments, use functools.partial instead.",
                first,
                ", ".join(others),
            )


def _log_failures_once(name: str, results: Sequence[Result]) -> None:
    """List each config that has failed, once for each of its statuses, however many cases it has failed in."""
    failed: dict[tuple[str, Status], Trial] = {}
    for result in results:
        if result.best is not None and not result.cache_hit:
            failed |= {(label(trial.config), trial.status): trial for trial in result.trials}
    log_failures(name, list(failed.values()))
