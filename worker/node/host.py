"""What the pools of one host share: its cores and its GPUs."""

import math
import os
import tempfile
from pathlib import Path

import psutil

from tunepool.protocol.folders import own_folder

_BYTES_PER_COMPILER = 1 << 30


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quotas and the free memory."""
    limits = [len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_PER_COMPILER]
    cgroup = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroup / name).is_file() for name in files):
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (cgroup / name).is_file() and (most := (cgroup / name).read_text().strip()).isdigit():
            limits.append(int(most) // _BYTES_PER_COMPILER)
    return max(1, int(min(limits)))


def lock_folder() -> Path:
    return own_folder(Path(tempfile.gettempdir(), f"tunepool-locks-{os.getuid()}"))


def core_names() -> list[str]:
    """Pools that are pinned to different cores take different locks."""
    return [f"core-{core}" for core in sorted(os.sched_getaffinity(0))]
