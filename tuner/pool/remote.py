"""A daemon that others share, as one of its clients sees it."""

import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from tunepool.log import logger
from tunepool.pool import local as inventory
from tunepool.pool.base import PoolHandle
from tunepool.protocol import messages as m
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.status import PoolStatus
from tunepool.protocol.transport import Connection, Disconnected, Refused
from tunepool.protocol.types import Device, Problem
from tunepool.runtime.host.env import own_versions

PATIENCE = 120.0
_FIRST_CONTACT_SECONDS = 2.0  # a daemon that has never answered is more likely misspelt than restarting
_SETTLING_SECONDS = 5.0  # for which nodes may still be joining a coordinator that has just started
_RETRY_SECONDS = 0.1
_ANSWER_SECONDS = 60.0
_Answer = TypeVar("_Answer", bound=m.Message)


def new_name() -> str:
    return f"client-{uuid.uuid4().hex}"


def ask(connection: Connection, question: m.Message, kind: type[_Answer]) -> _Answer:
    """And close the connection."""
    with closing(connection):
        connection.send(question)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            if isinstance(answer := connection.receive(left), kind):
                return answer
    raise Disconnected(f"the coordinator has not answered for {_ANSWER_SECONDS:g} s")


def status_of(endpoint: Endpoint) -> PoolStatus:
    """At the first try, or not at all."""
    return ask(Connection(endpoint, new_name()), m.AskStatus(), m.StatusReport).status


class RemotePool:
    def __init__(self, endpoint: Endpoint, home: Path, patience: float = PATIENCE) -> None:
        self.closed = False
        self._endpoint, self._home, self._patience = endpoint, home, patience
        self._has_answered = False

    def start(self) -> PoolStatus:
        """Make sure that it is there, and will have this process."""
        status = self._ask(m.AskStatus(), m.StatusReport).status
        if mismatch := status.coordinator.versions.mismatch(own_versions(), "client"):
            raise Refused(f"cannot use the coordinator at {self._endpoint.address}: {mismatch}")
        return status

    def venue(self, model: str | None) -> PoolHandle:
        """The caller knows its own GPU, so a stored result for that needs no daemon."""
        own = inventory.current_gpu() if model is not None and not model.startswith("cpu") else None
        device = own if own is not None and own.model == model else self._device(model)

        def with_such_a_device() -> "RemotePool":
            self._device(device.model)
            return self

        return PoolHandle(with_such_a_device if device is own else lambda: self, (device,), self._home, shared=True)

    def forget(self, problems: Sequence[Problem], trial: str | None = None) -> None:
        self._ask(m.Forget(tuple(problems), trial), m.Forgotten)

    def connect(self, name: str) -> Connection:
        """It waits for a coordinator that is being restarted."""
        began, said = time.monotonic(), False
        while True:
            try:
                connection = Connection(self._endpoint, name)
            except Disconnected as error:
                waited = time.monotonic() - began
                if self.closed or waited > (self._patience if self._has_answered else _FIRST_CONTACT_SECONDS):
                    raise
                if self._has_answered and not said:
                    logger.warning("%s (trying again for %g s)", error, self._patience)
                    said = True
                time.sleep(_RETRY_SECONDS)
            else:
                self._has_answered = True
                return connection

    def trouble(self) -> str | None:
        return "the pool was closed" if self.closed else None

    def close(self) -> None:
        self.closed = True

    def _ask(self, question: m.Message, kind: type[_Answer]) -> _Answer:
        give_up_at = time.monotonic() + self._patience
        while True:
            connection = self.connect(new_name())
            try:
                return ask(connection, question, kind)
            except Disconnected:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(_RETRY_SECONDS)

    def _device(self, model: str | None) -> Device:
        """It waits for a daemon that has no devices yet."""
        give_up_at, said = time.monotonic() + self._patience, False
        while True:
            status = self.start()
            devices = [each.device for each in status.devices if each.state != "leaving"]
            devices.sort(key=lambda device: device.target is None)
            cpus = [device for device in devices if device.target is None]
            if cpus and model == inventory.cpu(0).model and all(device.model != model for device in cpus):
                return cpus[0]  # Triton's interpreter does not care which processor
            try:
                if devices:
                    return inventory.of_one_model(devices, model)[0]
            except ValueError:
                if status.coordinator.uptime_seconds > _SETTLING_SECONDS:
                    raise
            if self.closed or time.monotonic() > give_up_at:
                raise RuntimeError(f"no node with a device has joined {self._endpoint.address} in {self._patience:g} s")
            if not said:
                logger.info("waiting for a node with %s to join %s", model or "a device", self._endpoint.address)
                said = True
            time.sleep(_RETRY_SECONDS)
