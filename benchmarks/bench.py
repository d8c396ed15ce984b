"""What the benchmarks share."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import triton


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")


def machine() -> str:
    cores = len(os.sched_getaffinity(0))
    return f"{torch.cuda.get_device_name()}, {cores} cores, torch {torch.__version__}, Triton {triton.__version__}"


def fresh_environment(scratch: Path, cache: str) -> dict[str, str]:
    """For a process with an empty store. Those with the same `cache` share compiles, and all share bytecode."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TUNEPOOL_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
    return environment | {"TRITON_CACHE_DIR": str(scratch / cache), "TUNEPOOL_HOME": tempfile.mkdtemp(dir=scratch)}
