"""A private pool serves this host's devices with child processes, over a Unix socket."""

import atexit
import contextlib
import functools
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tunepool.pool.base import WAS_CLOSED, Coordinator, PoolHandle, PoolProvider
from tunepool.protocol.endpoints import Endpoint
from tunepool.protocol.errors import BadState, BadValue
from tunepool.protocol.startup import CoordinatorStartup, NodeStartup, Startup
from tunepool.protocol.types import Device, PoolKind
from tunepool.runtime.backends import cuda_driver
from tunepool.runtime.host import env
from tunepool.runtime.host.files import PrivateFolder
from tunepool.runtime.host.processes import (
    FROZEN_SECONDS,
    ConditionTimer,
    ForkSafeLock,
    command_of,
    describe_exit,
    environment_of,
    is_stopped,
)

if TYPE_CHECKING:
    from tunepool.protocol.transport import Connection

_STOP_SECONDS = 30
SILENT_SECONDS = 60  # longer than a coordinator waits for a locked store
_LAST_OUTPUT_CHARACTERS = 2000


def gpus() -> tuple[Device, ...]:
    """Return the visible GPUs, or none if there is no driver or it finds none. Any other trouble is raised."""
    try:
        return cuda_driver.visible_gpus()
    except cuda_driver.DriverError as error:
        if error.code in cuda_driver.NO_GPU:
            return ()
        raise


def current_gpu() -> Device | None:
    """Return torch's current GPU, without initializing CUDA in torch, or None if there is no GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)  # another thread may still be importing torch
    index = cuda.current_device() if cuda is not None and cuda.is_initialized() else 0
    return gpus()[index] if gpus() else None


@functools.cache
def _processor() -> str:
    with open("/proc/cpuinfo") as description:
        found = re.search(r"^model name\s*: (.*)", description.read(), re.MULTILINE)
    return found[1] if found else platform.machine()


def cpu(number: int) -> Device:
    return Device(f"cpu:{number}", f"cpu ({_processor()})")


def resolve(names: str | Iterable[object]) -> tuple[Device, ...]:
    """Return the devices that a user has named."""
    if names == "all":
        if not gpus():
            raise BadValue('"all" found no GPU; name the device "cpu" to run without one')
        return gpus()
    if not isinstance(names, Iterable):
        raise TypeError(f'devices must be "all" or a list such as ["cuda:0"], not {names!r}')
    devices: list[Device] = []
    for name in split_names(names):
        cpus = sum(each.target is None for each in devices)
        device = cpu(cpus) if name == "cpu" else _gpu(name)
        if device in devices:
            raise BadValue(f"the device {name!r} is listed twice")
        devices.append(device)
    if not devices:
        raise BadValue("the list of devices is empty")
    return tuple(devices)


def split_names(names: str | Iterable[object]) -> list[str]:
    """Return the names of devices from a list of them, or from one text with commas."""
    listed = names.split(",") if isinstance(names, str) else names
    return [str(name).strip() for name in listed]


def _gpu(name: str) -> Device:
    current = current_gpu() if name == "cuda" else None
    if current is not None:
        return current
    for index, device in enumerate(gpus()):
        if name in (f"cuda:{index}", device.id):
            return device
    known = ", ".join(f'"cuda:{index}" ({device.id})' for index, device in enumerate(gpus()))
    raise BadValue(f'unknown device {name!r}: this process has "cpu" and {known or "no GPU"}')


def of_one_model(devices: Sequence[Device], model: str | None) -> tuple[Device, ...]:
    """Return the devices of one search. Timings of different models are never compared, so all are of one model."""
    models = list(dict.fromkeys(device.model for device in devices))
    if model is None:
        current = current_gpu() if len(models) > 1 else None
        matches = [current.model if current and current.model in models else models[0]]
    elif model in models:
        matches = [model]
    else:
        matches = [each for each in models if model.lower() in each.lower()]
    if len(matches) != 1:
        trouble = "several models" if matches else "no device"
        raise BadValue(f"the GPU model {model!r} matches {trouble} in this pool, which has {models}")
    return tuple(device for device in devices if device.model == matches[0])


def connect_to_private_pool(address: str, name: str) -> "Connection":
    """Return a new connection with this name to the coordinator at this address."""
    # A pool's start waits for the import of this file, and needs no connection.
    from tunepool.protocol.transport import Connection

    return Connection(Endpoint(address, private=True), name)


class ProcessGroup:
    """A process group is some child programs that share a private folder, and end with this process."""

    def __init__(self) -> None:
        self.closed = False  # as against dead
        self._private = PrivateFolder()
        self.owner = os.getpid()
        self.folder = self._private.path
        self.socket = Path(self.folder, "socket")
        self.address = f"ipc://{self.socket}"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._death: str | None = None
        self._frozen: defaultdict[str, ConditionTimer] = defaultdict(ConditionTimer)  # by role
        atexit.register(self.close)

    def start(self, programs: Mapping[str, Startup]) -> None:
        """Start each of these programs. The keys are their roles, by which messages name them."""
        for role, startup in programs.items():
            with Path(self.folder, f"{role}.log").open("wb") as log:
                self._processes[role] = subprocess.Popen(
                    command_of(startup),
                    cwd=self.folder,
                    env=environment_of(startup),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the caller to deal with
                )

    @property
    def is_ours(self) -> bool:
        """Return False in a forked child, which leaves its parent's pool alone."""
        return self.owner == os.getpid()

    @property
    def has_failed(self) -> bool:
        """Return whether a program has been seen to end with an error of its own, as against a signal."""
        return any((process.returncode or 0) > 0 for process in self._processes.values())

    def trouble(self) -> str | None:
        """Return how the pool died, or None while it runs."""
        if self.closed:
            return WAS_CLOSED
        self._death = self._death or self._diagnose()
        return self._death

    def _diagnose(self) -> str | None:
        if not os.path.isdir(self.folder):
            return f"the pool's temporary folder {self.folder} has been removed"
        for role, process in self._processes.items():
            returncode = process.poll()
            if returncode is not None:
                return f"the pool's {role} {describe_exit(returncode)}\n{self.last_output(role)}".strip()
            if self._frozen[role].seconds(is_stopped(process.pid)) > FROZEN_SECONDS:
                return f"the pool's {role} has been frozen for {FROZEN_SECONDS} s"
        return None

    def last_output(self, role: str) -> str:
        """Return the end of what that program has printed."""
        with contextlib.suppress(FileNotFoundError):  # the temporary folder may have been swept
            return Path(self.folder, f"{role}.log").read_text(errors="replace")[-_LAST_OUTPUT_CHARACTERS:]
        return ""

    def close(self) -> None:
        self.closed = True
        self._end()
        self._clean_up()

    def _end(self) -> None:
        processes = self._processes.values() if self.is_ours else ()
        for process in processes:
            process.terminate()
            process.send_signal(signal.SIGCONT)  # a frozen one would not act on the first
        for process in processes:
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _clean_up(self) -> None:
        atexit.unregister(self.close)
        self._private.close()


class PrivatePoolProcesses(ProcessGroup):
    """These are the two programs of a private pool: its coordinator and its node.

    A pool adds the devices that its searches name. If it begins with none, it expects those to be GPUs.
    """

    def __init__(
        self, devices: tuple[Device, ...], home: Path, predecessor: "PrivatePoolProcesses | None" = None
    ) -> None:
        super().__init__()
        # The coordinator keeps a journal here, from which its successor resumes whether or not the store is in use.
        self._handover = f"{self.folder}/handover"
        self._touched_at: int | None = None
        self._silence = ConditionTimer()
        if predecessor is not None:
            predecessor._hand_over(self._handover)
        coordinator = CoordinatorStartup(self.owner, self.address, str(home), self._handover)
        endpoint = Endpoint(self.address, private=True)
        node = NodeStartup(self.owner, endpoint, devices, folder=self.folder, expects_gpus=not devices)
        self.start({"coordinator": coordinator, "node": node})

    def connect(self, name: str) -> "Connection":
        return connect_to_private_pool(self.address, name)

    def _diagnose(self) -> str | None:
        trouble = self._diagnose_silence() or super()._diagnose()
        if trouble is not None and self.is_ours:
            # Before any client hears of it: a coordinator that sees a client leave forgets what is in flight.
            self._processes["coordinator"].kill()
        return trouble

    def _diagnose_silence(self) -> str | None:
        # The coordinator touches its socket's file as long as its loop runs.
        before = self._touched_at
        with contextlib.suppress(FileNotFoundError):  # the coordinator is starting, or will end for that reason
            self._touched_at = self.socket.stat().st_mtime_ns
        if before is not None and self._silence.seconds(self._touched_at == before) > SILENT_SECONDS:
            return f"the pool's coordinator has not run for {SILENT_SECONDS} s"
        return None

    def _hand_over(self, destination: str) -> None:
        if self.is_ours:
            self._end()
            with contextlib.suppress(FileNotFoundError):  # it had nothing to leave
                shutil.move(self._handover, destination)
        self._clean_up()


class PrivatePoolProvider(PoolProvider):
    """This provider runs a coordinator and a node as children of this process, and starts them anew if they die."""

    def __init__(self, names: str | Iterable[object] | None, home: Path) -> None:
        """Use the devices with these names. Without names, each search runs on the caller's current GPU."""
        self._follows_caller = names is None
        if names is not None:
            self._devices = resolve(names)
        elif not env.interpreting() and gpus():
            self._devices = gpus()
        else:
            self._devices = (cpu(0),)
        self._home = home
        self._lock = ForkSafeLock()
        self._closed = False
        self._running: PrivatePoolProcesses | None = None

    def start(self) -> Coordinator:
        with self._lock:
            if self._closed:
                raise BadState("this pool is closed")
            if any(device.target is not None for device in self._devices):
                cuda_driver.warn_if_under_mps()
            return self._running_pool()

    def _running_pool(self) -> Coordinator:
        """Return the pool, after starting it if there is none or it has died."""
        if self._running is None or not self._running.is_ours or self._running.trouble() is not None:
            self._running = PrivatePoolProcesses(self._devices, self._home, predecessor=self._running)
        return self._running

    def handle(self, model: str | None) -> PoolHandle:
        devices = self._devices
        current = current_gpu() if self._follows_caller else None
        if current is not None and current in devices:
            if model is None or model.lower() in current.model.lower():
                devices = (current,)
            else:
                devices = of_one_model(devices, model)[:1]
        return PoolHandle(self, PoolKind.PRIVATE, of_one_model(devices, model), self._home)

    def coordinator_for(self, handle: PoolHandle) -> Coordinator:
        return self.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._running is not None:
            self._running.close()
