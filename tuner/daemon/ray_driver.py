"""Joining a Ray cluster as a driver, promptly or not at all."""

import atexit
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tunepool.protocol import endpoints
from tunepool.runtime.host.processes import POLL_SECONDS, Lifetime

_DIAL_SECONDS, _JOIN_SECONDS = 5, 30
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would build an environment from the working folder
    "RAY_DEDUP_LOGS": "0",  # the nodes' lines are alike, and each counts
}


@contextmanager
def ray_driver(address: str, lifetime: Lifetime) -> Iterator[str]:
    """It gives the IP address by which Ray knows this host."""
    os.environ.update(_RAY_SETTINGS)  # Ray reads them as it is imported
    try:
        import ray
    except ModuleNotFoundError as error:
        raise OSError(f"Ray clusters need tunepool's extra `ray`, or `pip install ray`: {error}") from error
    atexit.unregister(ray.shutdown)  # it would wait for a `ray.init` that has been given up
    try:
        _dial(address)
        _join(address, lifetime)
    except Exception as error:  # Ray's have no common class
        raise OSError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield ray.util.get_node_ip_address()
    finally:
        ray.shutdown()


def _dial(address: str) -> None:
    """Ray would keep trying a closed port."""
    if address != "auto":
        socket.create_connection(endpoints.host_and_port(f"tcp://{address}"), _DIAL_SECONDS).close()


def _join(address: str, lifetime: Lifetime) -> None:
    """On a thread, since `ray.init` has no deadline, and keeps Python from handling signals."""
    import ray

    errors: list[Exception] = []

    def init() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            errors.append(error)

    handler, give_up_at = signal.getsignal(signal.SIGTERM), time.monotonic() + _JOIN_SECONDS
    (thread := threading.Thread(target=init, daemon=True)).start()
    while thread.is_alive():
        if lifetime.over:
            raise InterruptedError("told to end before it answered")
        if time.monotonic() > give_up_at:
            raise TimeoutError(
                f"no answer in {_JOIN_SECONDS} s. Is that its head, and has `ray start` run on this host?"
            )
        thread.join(POLL_SECONDS)
    signal.signal(signal.SIGTERM, handler)  # Ray's native one would end the process without a drain
    if errors:
        raise errors[0]
