"""A Triton autotuner's options are its decorator's or those of `install`, with a settings file's laid over them.

`install` loads this file. The options' own modules are heavier, and are imported only if there are any options.
"""

import atexit
import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunepool.advice import table_header
from tunepool.api.buckets import Bucketing
from tunepool.log import logger
from tunepool.protocol.errors import BadValue
from tunepool.runtime.host import env

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

if TYPE_CHECKING:
    from tunepool.api.overrides import Overrides
    from tunepool.options import Options

_EXAMPLE = table_header("name")
options_of_install: list["Overrides"] = []  # it has one entry if `install` was given any options
_applied: set["Overrides"] = set()


@dataclass(frozen=True)
class KernelSettings:
    """A kernel's settings are all that has been set for one autotuner."""

    options: "Options | None"  # None stands for the defaults
    buckets: Mapping[str, Bucketing]
    skip: bool = False  # the autotuner is left to Triton
    is_recording: bool = False


@dataclass(eq=False)
class Table:
    """A table of a settings file has the options for the kernels whose names fit a pattern."""

    pattern: str
    overrides: "Overrides"

    @property
    def is_a_glob(self) -> bool:
        return any(character in self.pattern for character in "*?[")

    def matches(self, module: str, name: str) -> bool:
        """Return whether it is about that kernel. A pattern with a dot is matched against the module's name too."""
        return fnmatchcase(f"{module}.{name}" if "." in self.pattern else name, self.pattern)


def set_options_of_install(options: Mapping[str, Any]) -> None:
    """Replace the options of the autotuners that `tunepool.autotune` has not made."""
    if not options:
        options_of_install.clear()
        return
    from tunepool.api.overrides import Overrides

    options_of_install[:] = [Overrides.from_install(options)]


def tables() -> list[Table]:
    """Return the settings file's tables. The file is read once, so a program may change its working folder later."""
    path = env.settings_file()
    if path is None or env.in_worker() or env.disabled():
        return []
    return _read_once(path)


def with_overrides(own: KernelSettings, function: Any, arg_names: Sequence[str], key: Sequence[str]) -> KernelSettings:
    """Return an autotuner's own settings with those of `install` and of the settings file laid over them."""
    layers = list(options_of_install) if own.options is None else []
    layers += [table.overrides for table in tables() if table.matches(function.__module__, function.__name__)]
    if layers or tables():
        _warn_at_exit()
    _applied.update(layers)
    if not layers:
        return own
    try:
        return _apply(layers, own, arg_names, key)
    except BadValue:
        raise
    except (TypeError, ValueError) as error:
        origins = " and ".join(layer.origin for layer in layers)
        raise BadValue(f"the settings of {function.__name__}, from {origins}: {error}") from None


def _apply(
    layers: list["Overrides"], own: KernelSettings, arg_names: Sequence[str], key: Sequence[str]
) -> KernelSettings:
    from tunepool.options import DEFAULT_OPTIONS

    options = own.options or DEFAULT_OPTIONS
    buckets = dict(own.buckets)
    skip = False
    policy: dict[str, Any] = {}
    for layer in layers:
        options = layer.apply_to(options, arg_names)
        policy |= layer.policy_fields()
        buckets |= layer.buckets_for(key)
        skip = layer.skips(skip)
    options = replace(options, policy=replace(options.policy, **policy))
    return KernelSettings(options, {} if skip else buckets, skip)


@functools.cache
def _read_once(name: str) -> list[Table]:
    return read_tables(Path(name).expanduser())


def read_tables(path: Path) -> list[Table]:
    """Return a file's tables in the order in which they apply: the globs as they stand, and then the exact names."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadValue(f"cannot read the settings file {path}: {getattr(error, 'strerror', error)}") from None
    unknown = [field for field in document if field != "kernels"]
    if unknown:
        raise BadValue(f"{path}: unknown field {unknown[0]!r}. Each setting belongs under a line such as {_EXAMPLE}")
    kernels = document.get("kernels", {})
    if not isinstance(kernels, dict):
        raise BadValue(f"{path}: kernels must hold a table for each kernel, such as {_EXAMPLE}")
    found = [_read_table(path, pattern, fields) for pattern, fields in kernels.items()]
    return sorted(found, key=lambda table: not table.is_a_glob)


def _read_table(path: Path, pattern: str, fields: Any) -> Table:
    from tunepool.api.overrides import Overrides

    if not isinstance(fields, dict):
        raise BadValue(f"{path}: {pattern!r} belongs under a line that names a kernel, such as {_EXAMPLE}")
    return Table(pattern, Overrides.from_table(fields, f"{path}, {table_header(pattern)}"))


@functools.cache
def _warn_at_exit() -> None:
    """Warn of unused settings at exit. Call it only once a kernel is launched, since a launcher has settings too."""
    atexit.register(_warn_of_unused_settings)


def _warn_of_unused_settings() -> None:
    installed = [overrides for overrides in options_of_install if overrides in _applied]
    for overrides in installed + [table.overrides for table in tables()]:
        if overrides not in _applied:
            logger.warning("%s matched no autotuned kernel that this process launched", overrides.origin)
            continue
        for field, name in sorted(overrides.unused_names, key=str):
            where = "in its key" if field == "buckets" else "as an argument"
            logger.warning("%s: %s names %r, which none of its kernels has %s", overrides.origin, field, name, where)
