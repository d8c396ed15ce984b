"""Other autotuners' calling conventions."""

from tunepool.api.launch import autotune_launch, clear_autotune_cache

__all__ = ["autotune_launch", "clear_autotune_cache"]
