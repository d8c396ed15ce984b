"""This module joins a Ray cluster as what Ray calls a driver, and gives up if the cluster does not answer soon."""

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

_CONNECT_SECONDS = 5
_JOIN_SECONDS = 30
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would build an environment from the working folder.
    "RAY_DEDUP_LOGS": "0",  # The nodes log similar lines, and Ray would show only one of them.
}


@contextmanager
def ray_driver(address: str, lifetime: Lifetime) -> Iterator[str]:
    """Stay connected to the cluster during the block, and yield the IP address by which Ray knows this host."""
    os.environ.update(_RAY_SETTINGS)  # Ray reads them as it is imported.
    try:
        import ray
    except ModuleNotFoundError as error:
        raise OSError(f"Ray clusters need tunepool's extra `ray`, or `pip install ray`: {error}") from error
    atexit.unregister(ray.shutdown)  # At exit it would wait for a `ray.init` that has timed out.
    try:
        _check_port(address)
        _join(address, lifetime)
    except Exception as error:  # Ray's errors have no common base class.
        raise OSError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield ray.util.get_node_ip_address()
    finally:
        ray.shutdown()


def _check_port(address: str) -> None:
    """Raise at once if nothing listens at the address. Ray would keep trying a closed port."""
    if address != "auto":
        socket.create_connection(endpoints.host_and_port(f"tcp://{address}"), _CONNECT_SECONDS).close()


def _join(address: str, lifetime: Lifetime) -> None:
    """Call `ray.init` on a thread, since it has no deadline and keeps Python from handling signals."""
    import ray

    errors: list[Exception] = []

    def init() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            errors.append(error)

    own_handler = signal.getsignal(signal.SIGTERM)
    deadline = time.monotonic() + _JOIN_SECONDS
    thread = threading.Thread(target=init, daemon=True)
    thread.start()
    while thread.is_alive():
        if lifetime.over:
            raise InterruptedError("told to end before it answered")
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"no answer in {_JOIN_SECONDS} s. Is that its head, and has `ray start` run on this host?"
            )
        thread.join(POLL_SECONDS)
    signal.signal(signal.SIGTERM, own_handler)  # Ray's native handler would end the process without draining.
    if errors:
        raise errors[0]
