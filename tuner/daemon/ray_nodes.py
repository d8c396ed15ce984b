"""The nodes that a daemon asks Ray for. Ray places them, reserves their devices and starts lost ones again."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray

from tunepool.daemon.ray_task import NodeDied, run_node
from tunepool.protocol.startup import NodeStartup

logger = logging.getLogger(__name__)
_STOP_SECONDS = 10


class RayNodes:
    def __init__(self, startup: NodeStartup, kinds: Sequence[str] | None, needs_all: bool) -> None:
        """One node for each of `kinds`, or for each GPU. `needs_all`: whether one that cannot run is an error."""
        hosts = [host["Resources"] for host in ray.nodes() if host["Alive"]]
        gpus = sum(int(host.get("GPU", 0)) for host in hosts)
        if not (kinds := kinds or ["cuda"] * gpus):
            raise OSError("the Ray cluster has no GPU now; name the devices to wait for (cuda,cuda), or use cpu,cpu")
        share = int(min((host.get("CPU", 0) // host["GPU"] for host in hosts if host.get("GPU", 0) >= 1), default=1))
        # A fresh process for each, since CUDA reads only once which GPU it may see.
        options: dict[str, Any] = {"max_calls": 1, "max_retries": -1, "retry_exceptions": [NodeDied]}
        task = ray.remote(**options)(run_node)
        self._needs_all, self._tasks, cpus = needs_all, list[Any](), 0
        for kind in kinds:
            reserved = startup.cores if startup.cores is not None else share if kind == "cuda" else 1
            node = replace(startup, cores=max(1, reserved) if startup.cores is None else reserved)
            placed = task.options(num_cpus=reserved, num_gpus=int(kind == "cuda"), scheduling_strategy="SPREAD")
            self._tasks.append(placed.remote(node, kind))
            cpus += reserved
        asked = f"{kinds.count('cuda')} GPUs and {cpus} CPUs"
        logger.info("asked Ray for %d nodes, with %s in all", len(kinds), asked)
        if kinds.count("cuda") > gpus or cpus > sum(host.get("CPU", 0) for host in hosts):
            logger.warning("the Ray cluster does not have %s, so some nodes wait until it grows", asked)

    def tend(self) -> None:
        """A task ends only if its node cannot run."""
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
        """Once the coordinator has stopped listening, so that they have nothing to finish."""
        for task in self._tasks:
            ray.cancel(task)
        if self._tasks:
            ray.wait(self._tasks, num_returns=len(self._tasks), timeout=_STOP_SECONDS)
