"""A daemon can have Ray run its nodes. Ray places them, reserves their devices and starts lost ones again.

`RayNodes` submits one task for each device, and `run_node` is that task.
"""

import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray

from tunepool.pool import local
from tunepool.protocol.startup import REFUSED, NodeStartup
from tunepool.runtime.host.files import PrivateFolder
from tunepool.runtime.host.processes import POLL_SECONDS, command_of, describe_exit, environment_of

logger = logging.getLogger(__name__)
_STOP_SECONDS = 10
_STARTUP_SECONDS = 10  # A node that exits with an error within this time would do so again.
_LOG_TAIL_CHARACTERS = 1000


class NodeDied(Exception):
    """A task raises this to make Ray run it again, as Ray also does when it loses the task's process or host."""


class RayNodes:
    """This class submits, watches and cancels the Ray tasks that run a daemon's nodes."""

    def __init__(self, startup: NodeStartup, kinds: Sequence[str] | None, needs_all: bool) -> None:
        """Ask Ray for one node for each of `kinds` ("cuda" or "cpu"), or by default for each GPU in the cluster.

        If `needs_all` is set, `poll` raises when any node cannot run. Otherwise it raises only when none is left.
        """
        hosts = [host["Resources"] for host in ray.nodes() if host["Alive"]]
        cluster_gpus = sum(int(host.get("GPU", 0)) for host in hosts)
        cluster_cpus = sum(host.get("CPU", 0) for host in hosts)
        kinds = kinds or ["cuda"] * cluster_gpus
        if not kinds:
            raise OSError("the Ray cluster has no GPU now; name the devices to wait for (cuda,cuda), or use cpu,cpu")
        gpu_hosts = [host for host in hosts if host.get("GPU", 0) >= 1]
        cpus_per_gpu = int(min((host.get("CPU", 0) // host["GPU"] for host in gpu_hosts), default=1))

        # Each task gets a fresh process, since CUDA reads only once which GPU it may see.
        options: dict[str, Any] = {"max_calls": 1, "max_retries": -1, "retry_exceptions": [NodeDied]}
        task = ray.remote(**options)(run_node)
        self._needs_all = needs_all
        self._tasks: list[Any] = []
        total_cpus = 0
        for kind in kinds:
            if startup.cores is None:
                cpus = cpus_per_gpu if kind == "cuda" else 1
                node_startup = replace(startup, cores=max(1, cpus))
            else:
                cpus = startup.cores
                node_startup = startup
            placed = task.options(num_cpus=cpus, num_gpus=int(kind == "cuda"), scheduling_strategy="SPREAD")
            self._tasks.append(placed.remote(node_startup, kind))
            total_cpus += cpus

        total_gpus = kinds.count("cuda")
        resources = f"{total_gpus} GPUs and {total_cpus} CPUs"
        logger.info("asked Ray for %d nodes, with %s in all", len(kinds), resources)
        if total_gpus > cluster_gpus or total_cpus > cluster_cpus:
            logger.warning("the Ray cluster does not have %s, so some nodes wait until it grows", resources)

    def poll(self) -> None:
        """Report each task that has ended, which it does only if its node cannot run."""
        ended, self._tasks = ray.wait(self._tasks, timeout=0)
        for task in ended:
            try:
                reason = ray.get(task)
            except ray.exceptions.RayError as error:
                reason = f"{error}\nEvery host of the cluster needs this tunepool, in the Python that runs Ray."
            if self._needs_all or not self._tasks:
                raise OSError(f"a node on Ray cannot run: {reason}")
            logger.error("a node on Ray cannot run, and the others go on without it: %s", reason)

    def close(self) -> None:
        """Stop the nodes. Call this once the coordinator has stopped listening, so that they have nothing to finish."""
        for task in self._tasks:
            ray.cancel(task)
        if self._tasks:
            ray.wait(self._tasks, num_returns=len(self._tasks), timeout=_STOP_SECONDS)


def run_node(startup: NodeStartup, kind: str) -> str:
    """Run a node for one device, inside a Ray task, until the node exits.

    Raise NodeDied if it is worth starting again. Otherwise return the reason why it cannot run.
    """
    # Ray cancels a task through this handler, which Python leaves out if Ray was started in a script's background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    devices = local.gpus() if kind == "cuda" else (local.cpu(0),)
    if len(devices) != 1:
        return f"Ray has reserved one GPU, but CUDA finds {len(devices)} there"
    began = time.monotonic()
    with closing(PrivateFolder()) as folder:
        startup = replace(startup, owner=os.getpid(), devices=devices, folder=folder.path)
        # The node is a program of its own: it forks and reaps, which a process with Ray's threads cannot do safely.
        with subprocess.Popen(
            command_of(startup),
            env=environment_of(startup),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ray kills the task's process group, and the node must live to remove its files.
        ) as node:
            try:
                log_tail = _relay_log(node)
            finally:
                node.terminate()
    reason = f"it {describe_exit(node.returncode)}\n{log_tail}".strip()
    failed_to_start = node.returncode > 0 and time.monotonic() - began < _STARTUP_SECONDS
    if node.returncode == REFUSED or failed_to_start:
        return reason
    raise NodeDied(reason)


def _relay_log(node: "subprocess.Popen[bytes]") -> str:
    """Copy the node's log to stderr, which Ray forwards to the daemon, until the node exits. Return the log's end."""
    assert node.stderr is not None
    tail = ""
    while True:
        has_exited = node.poll() is not None
        # The wait has a timeout, since Ray's cancellation does not interrupt a system call.
        readable, _, _ = select.select([node.stderr], [], [], POLL_SECONDS)
        data = os.read(node.stderr.fileno(), 1 << 16) if readable else b""
        if data:
            text = data.decode(errors="replace")
            print(text, end="", file=sys.stderr, flush=True)
            tail = (tail + text)[-_LOG_TAIL_CHARACTERS:]
        elif has_exited:
            return tail
