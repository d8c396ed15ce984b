"""tunepool is a fast GPU kernel autotuner that survives configs that crash."""

import importlib
from typing import TYPE_CHECKING, Any

from tunepool import old_modules  # noqa: F401 - it installs an import hook
from tunepool.version import __version__ as __version__

if TYPE_CHECKING:
    from tunepool import compat, export
    from tunepool.api.autotune import autotune
    from tunepool.api.install import install, uninstall
    from tunepool.api.tune import sweep, tune
    from tunepool.pool.pool import Pool, connect
    from tunepool.results import NoValidConfig, Result, SearchCancelled, Trial
    from tunepool.runtime.build import Files, TooLarge, build_target
    from tunepool.runtime.check import Check
    from tunepool.strategies.base import Strategy
    from tunepool.strategies.space import Space

__all__ = [
    "Check",
    "Files",
    "NoValidConfig",
    "Pool",
    "Result",
    "SearchCancelled",
    "Space",
    "Strategy",
    "TooLarge",
    "Trial",
    "autotune",
    "build_target",
    "compat",
    "connect",
    "export",
    "install",
    "sweep",
    "tune",
    "uninstall",
]

# This file runs in every worker, so nothing is imported until it is asked for.
_MODULES = {
    "autotune": "api.autotune",
    "tune": "api.tune",
    "sweep": "api.tune",
    "install": "api.install",
    "uninstall": "api.install",
    "Check": "runtime.check",
    "Files": "runtime.build",
    "TooLarge": "runtime.build",
    "build_target": "runtime.build",
    "Pool": "pool.pool",
    "connect": "pool.pool",
    "NoValidConfig": "results",
    "Result": "results",
    "SearchCancelled": "results",
    "Trial": "results",
    "Space": "strategies.space",
    "Strategy": "strategies.base",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "export"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
