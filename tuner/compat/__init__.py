"""These front ends have the calling conventions of cuTile's tuners."""

from typing import Any

from tunepool.compat.exhaustive import exhaustive_search, tune_module
from tunepool.compat.launch import autotune_launch, clear_autotune_cache

__all__ = ["autotune_launch", "clear_autotune_cache", "exhaustive_search"]


def __getattr__(name: str) -> Any:
    if name in ("Measurement", "TuningResult"):
        return getattr(tune_module(), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
