"""This is a client's side of a daemon that others share."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from tunepool.log import logger
from tunepool.pool import local
from tunepool.pool.base import WAS_CLOSED, PoolHandle, PoolProvider
from tunepool.protocol import messages as m
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.status import PoolStatus
from tunepool.protocol.transport import Connection, Disconnected, Refused
from tunepool.protocol.types import Device, PoolKind, Problem
from tunepool.runtime.host.addresses import host_id
from tunepool.runtime.host.env import own_versions

PATIENCE = 120.0
_FIRST_CONTACT_SECONDS = 2.0  # a daemon that has never answered is more likely misspelt than restarting
_SETTLING_SECONDS = 5.0  # for which nodes may still be joining a coordinator that has just started
_CONFIRMED_SECONDS = 60.0
_PROBLEMS_PER_MESSAGE = 1000
_RETRY_SECONDS = 0.1
_ANSWER_SECONDS = 60.0
_Answer = TypeVar("_Answer", bound=m.Message)


def new_name() -> str:
    return f"client-{uuid.uuid4().hex}"


def ask(connection: Connection, question: m.Message, kind: type[_Answer]) -> _Answer:
    """Send one request, and return its reply."""
    connection.send(question)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        answer = connection.receive(left)
        if isinstance(answer, kind):
            return answer
    raise Disconnected(f"the coordinator has not answered for {_ANSWER_SECONDS:g} s")


def _ask_once(connection: Connection, question: m.Message, kind: type[_Answer]) -> _Answer:
    """Send one request, return its reply, and close the connection."""
    with closing(connection):
        return ask(connection, question, kind)


def statuses_of(endpoint: Endpoint) -> Iterator[PoolStatus]:
    """Yield a daemon's latest status whenever the next is wanted, over one connection. Raise if that is lost."""
    with closing(Connection(endpoint, new_name())) as connection:
        while True:
            yield ask(connection, m.AskStatus(), m.StatusReport).status


def status_of(endpoint: Endpoint) -> PoolStatus:
    """Return a daemon's status. Raise at once if it does not answer."""
    return _ask_once(Connection(endpoint, new_name()), m.AskStatus(), m.StatusReport).status


def cancel_search(endpoint: Endpoint, search: str) -> bool:
    """End the search with this id on a daemon, and return whether it was open."""
    return _ask_once(Connection(endpoint, new_name()), m.CancelSearch(search), m.CancelAnswer).was_open


class DaemonProvider(PoolProvider):
    """This provider is a client's link to a daemon. It waits out a restart of the daemon, for `patience` seconds."""

    def __init__(self, endpoint: Endpoint, home: Path, patience: float = PATIENCE) -> None:
        self.closed = False
        self._endpoint = endpoint
        self._home = home
        self._patience = patience
        self._has_answered = False
        self._confirmed_until: dict[str, float] = {}  # for how long each model is taken to be there
        self._hosts: set[str] = set()  # those of the nodes, as of the last status

    def start(self) -> PoolStatus:
        """Make sure that the daemon is there and accepts this process, and return its status."""
        report = self._ask(m.AskStatus(), m.StatusReport)
        status = report.status
        mismatch = status.coordinator.versions.mismatch(own_versions(), "client")
        if mismatch:
            raise Refused(f"cannot use the coordinator at {self._endpoint.address}: {mismatch}")
        self._hosts = set(report.hosts)
        return status

    def has_a_node_here(self) -> bool:
        return host_id() in self._hosts

    def handle(self, model: str | None) -> PoolHandle:
        own = local.current_gpu() if model is not None and not model.startswith("cpu") else None
        if own is not None and own.model == model:  # a stored result for the caller's own GPU needs no daemon
            return PoolHandle(self, PoolKind.DAEMON, (own,), self._home, is_confirmed=False)
        return PoolHandle(self, PoolKind.DAEMON, (self._wait_for_device(model),), self._home)

    def coordinator_for(self, handle: PoolHandle) -> "DaemonProvider":
        model = handle.devices[0].model
        # Asking takes a connection and its round trips, and a library has many small searches in a row.
        if not handle.is_confirmed and time.monotonic() > self._confirmed_until.get(model, 0):
            self._wait_for_device(model)
            self._confirmed_until[model] = time.monotonic() + _CONFIRMED_SECONDS
        return self

    def forget(self, problems: Sequence[Problem], trial: str | None = None) -> None:
        """Clear these problems from the daemon's store, or only one trial's verdicts."""
        for start in range(0, len(problems), _PROBLEMS_PER_MESSAGE):
            self._ask(m.Forget(tuple(problems[start : start + _PROBLEMS_PER_MESSAGE]), trial), m.Forgotten)

    def connect(self, name: str) -> Connection:
        """Return a new connection. Wait for a coordinator that is being restarted."""
        began = time.monotonic()
        has_warned = False
        while True:
            try:
                connection = Connection(self._endpoint, name)
            except Disconnected as error:
                patience = self._patience if self._has_answered else _FIRST_CONTACT_SECONDS
                if self.closed or time.monotonic() - began > patience:
                    raise
                if self._has_answered and not has_warned:
                    logger.warning("%s (trying again for %g s)", error, self._patience)
                    has_warned = True
                time.sleep(_RETRY_SECONDS)
            else:
                self._has_answered = True
                return connection

    def trouble(self) -> str | None:
        return WAS_CLOSED if self.closed else None

    def close(self) -> None:
        self.closed = True

    def _ask(self, question: m.Message, kind: type[_Answer]) -> _Answer:
        give_up_at = time.monotonic() + self._patience
        while True:
            connection = self.connect(new_name())
            try:
                return _ask_once(connection, question, kind)
            except Disconnected:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(_RETRY_SECONDS)

    def _wait_for_device(self, model: str | None) -> Device:
        """Return one of the daemon's devices of that model. Wait for a daemon that has no devices yet."""
        give_up_at = time.monotonic() + self._patience
        has_warned = False
        while True:
            status = self.start()
            devices = [each.device for each in status.devices if each.state != "leaving"]
            devices.sort(key=lambda device: device.target is None)
            cpus = [device for device in devices if device.target is None]
            if cpus and model == local.cpu(0).model and all(device.model != model for device in cpus):
                return cpus[0]  # Triton's interpreter does not care which processor
            try:
                if devices:
                    return local.of_one_model(devices, model)[0]
            except ValueError:
                if status.coordinator.uptime_seconds > _SETTLING_SECONDS:
                    raise
            if self.closed or time.monotonic() > give_up_at:
                raise RuntimeError(f"no node with a device has joined {self._endpoint.address} in {self._patience:g} s")
            if not has_warned:
                logger.info("waiting for a node with %s to join %s", model or "a device", self._endpoint.address)
                has_warned = True
            time.sleep(_RETRY_SECONDS)
