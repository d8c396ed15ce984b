"""The options of each Triton autotuner: its decorator's or those of `install`, and over them the settings file's.

`install` loads this file. The options' own modules are heavier, and are imported only if there are any.
"""

import atexit
import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunepool.api.keys import Bucketing
from tunepool.log import logger
from tunepool.protocol.errors import BadValue
from tunepool.runtime.host import env

if TYPE_CHECKING:
    from tunepool.api.overrides import Overrides
    from tunepool.api.settings_file import Table
    from tunepool.options import Options


@dataclass(frozen=True)
class KernelSettings:
    """All that has been set for one autotuner."""

    options: "Options | None"  # None for the defaults
    buckets: Mapping[str, Bucketing]
    skip: bool = False  # it is left to Triton


# By the autotuners' ids: a subclass may define equality, and must stay fit for pickling.
_known: dict[int, KernelSettings] = {}
_installed: list["Overrides"] = []  # the options of `install`, if it has any
_applied: set["Overrides"] = set()


def use_for_tritons_autotuners(options: Mapping[str, Any]) -> None:
    """Replace the options of the autotuners that `tunepool.autotune` has not made."""
    if options:
        from tunepool.api.overrides import Overrides

        _installed[:] = [Overrides.of_install(options)]
    else:
        _installed.clear()
    _known.clear()


def tables() -> list["Table"]:
    """Return the settings file's tables. It is read once, so a program may change its working folder later."""
    path = env.settings_file()
    return [] if path is None or env.in_worker() or env.disabled() else _read(path)


@functools.cache
def _read(path: str) -> list["Table"]:
    from tunepool.api.settings_file import read_tables

    return read_tables(Path(path).expanduser())


def settings_of(tuner: Any) -> KernelSettings:
    """Return an autotuner's settings, as they were at its first launch. Every launch pays for this."""
    found = _known.get(id(tuner))
    if found is None:
        found = _known[id(tuner)] = _worked_out(tuner)
        weakref.finalize(tuner, _known.pop, id(tuner), None)
    return found


def _worked_out(tuner: Any) -> KernelSettings:
    own = KernelSettings(vars(tuner).get("tunepool_options"), vars(tuner).get("tunepool_buckets", {}))
    layers = list(_installed) if own.options is None else []
    layers += [each.overrides for each in tables() if each.matches(tuner.base_fn.__module__, tuner.base_fn.__name__)]
    if layers or tables():
        _warn_at_exit()
    _applied.update(layers)
    return _with_layers(own, layers, tuner) if layers else own


def _with_layers(own: KernelSettings, layers: list["Overrides"], tuner: Any) -> KernelSettings:
    from tunepool.options import Options

    options, buckets, skip = own.options or Options(), dict(own.buckets), False
    policy: dict[str, Any] = {}
    try:
        for layer in layers:
            options = layer.laid_over(options, tuner.arg_names)
            policy |= layer.policy_fields()
            buckets |= layer.buckets_for(tuner.keys)
            skip = layer.skips(skip)
        options = replace(options, policy=replace(options.policy, **policy))
    except BadValue:
        raise
    except (TypeError, ValueError) as error:
        origins = " and ".join(layer.origin for layer in layers)
        raise BadValue(f"the settings of {tuner.base_fn.__name__}, from {origins}: {error}") from None
    return KernelSettings(options, {} if skip else buckets, skip)


@functools.cache
def _warn_at_exit() -> None:
    """Warn of unused settings at exit, if a kernel was launched. A launcher such as torchrun has them too."""
    atexit.register(_warn_of_unused_settings)


def _warn_of_unused_settings() -> None:
    for overrides in (*(each for each in _installed if each in _applied), *(each.overrides for each in tables())):
        if overrides not in _applied:
            logger.warning("%s matched no autotuned kernel that this process launched", overrides.origin)
            continue
        for field, name in sorted(overrides.unused_names, key=str):
            where = "in its key" if field == "buckets" else "as an argument"
            logger.warning("%s: %s names %r, which none of its kernels has %s", overrides.origin, field, name, where)
