"""A fast GPU kernel autotuner that survives configs that crash."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunepool import compat, export
    from tunepool.api.autotune import autotune
    from tunepool.api.install import install, uninstall
    from tunepool.api.tune import sweep, tune
    from tunepool.client.pool import Pool, connect
    from tunepool.client.results import NoValidConfig, Result, Trial
    from tunepool.protocol.payload.building import Files, TooLarge, build_target
    from tunepool.protocol.payload.check import Check
    from tunepool.search.space import Space
    from tunepool.search.strategy import Strategy

__version__ = "0.1.0"

__all__ = [
    "Check",
    "Files",
    "NoValidConfig",
    "Pool",
    "Result",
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
    "Check": "protocol.payload.check",
    "Files": "protocol.payload.building",
    "TooLarge": "protocol.payload.building",
    "build_target": "protocol.payload.building",
    "Pool": "client.pool",
    "connect": "client.pool",
    "NoValidConfig": "client.results",
    "Result": "client.results",
    "Trial": "client.results",
    "Space": "search.space",
    "Strategy": "search.strategy",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "export"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
