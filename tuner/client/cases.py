"""Running the cases of a sweep side by side, each with a driver and a thread of its own."""

import queue
import threading
import time
from collections.abc import Sequence

from tunepool.client.campaign import Campaign
from tunepool.client.conversation import NoWorker
from tunepool.client.driver import Driver
from tunepool.log import logger
from tunepool.protocol.errors import PoolKeepsDying
from tunepool.results import NoValidConfig, Result
from tunepool.search.strategy_runner import CASES_AT_ONCE

_PARTING_SECONDS = 2.0


def run_together(drivers: Sequence[Driver], campaign: Campaign, since: float) -> list[Result]:
    """A case that fails has a result without a winner. Any other error ends them all."""
    # The stored ones come first, so that the strategy begins with their winners.
    results = {case: hit.result for case, driver in enumerate(drivers) if (hit := driver.recall(since))}
    waiting = queue.SimpleQueue[int]()
    endings = queue.SimpleQueue[tuple[int, Result | BaseException]]()

    def work() -> None:
        while (case := waiting.get()) < len(drivers) and not campaign.cancelled.is_set():
            try:
                endings.put((case, _result_of(drivers[case])))
            except BaseException as error:
                endings.put((case, error))

    # Not an executor's threads: one that waits for another process's turn must not keep this process from ending.
    threads = [
        threading.Thread(target=work, daemon=True) for _ in range(min(len(drivers) - len(results), CASES_AT_ONCE))
    ]
    for case in range(len(drivers) + len(threads)):  # those beyond the last end the threads
        if case not in results:
            waiting.put(case)
    try:
        for thread in threads:
            thread.start()
        while len(results) < len(drivers):
            case, ending = endings.get()
            if isinstance(ending, BaseException):
                raise ending
            results[case] = ending
    finally:
        campaign.cancelled.set()
        give_up_at = time.monotonic() + _PARTING_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, give_up_at - time.monotonic()))
    return [results[case] for case in range(len(drivers))]


def _result_of(driver: Driver) -> Result:
    try:
        return driver.search().result
    except (NoValidConfig, NoWorker, PoolKeepsDying) as error:
        logger.error("%s", error)
        return driver.failure(error)
