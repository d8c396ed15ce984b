"""The pools of one host share its cores and its GPUs. This module counts the cores, and names the lock files."""

import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tunepool.runtime.host.files import own_folder

_BYTES_PER_COMPILER = 1 << 30


def usable_cores() -> int:
    """Return how many compilers can run at once, given this process's cores, its quotas and the free memory."""
    limits = [len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_PER_COMPILER]
    limits += cgroup_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    return max(1, int(min(limits)))


def cgroup_limits(mount: Path, membership: Path) -> Iterator[int]:
    """Yield the number of compilers that each CPU quota and memory limit allows, under cgroups v1 or v2."""
    for folder in _own_cgroups(mount, membership):
        quota = _read_fields(folder / "cpu.max")
        if not quota:
            quota = _read_fields(folder / "cpu.cfs_quota_us") + _read_fields(folder / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            yield math.ceil(int(quota[0]) / int(quota[1]))
        memory = _read_fields(folder / "memory.max") or _read_fields(folder / "memory.limit_in_bytes")
        if memory and memory[0].isdigit():
            yield int(memory[0]) // _BYTES_PER_COMPILER


def _own_cgroups(mount: Path, membership: Path) -> Iterator[Path]:
    """Yield this process's groups and all above them. Slurm and systemd set their limits on a group in between."""
    if not membership.is_file():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in {"", "cpu", "memory"}.intersection(controllers.split(",")):  # v2 names no controller
            yield from (mount / controller / each for each in (group, *group.parents))


def _read_fields(file: Path) -> list[str]:
    return file.read_text().split() if file.is_file() else []


def lock_folder() -> Path:
    """Return the folder of the lock files that all pools of this user share."""
    return own_folder(Path(tempfile.gettempdir(), f"tunepool-locks-{os.geteuid()}"))


def core_names() -> list[str]:
    """Return a lock's name for each usable core, so that pools on different cores take different locks."""
    return [f"core-{core}" for core in sorted(os.sched_getaffinity(0))]
