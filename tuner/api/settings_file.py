"""Reading the TOML file that gives options to kernels by their names."""

import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tunepool.api.overrides import Overrides
from tunepool.client.advice import table_header
from tunepool.protocol.errors import BadValue

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_EXAMPLE = table_header("name")


@dataclass(eq=False)
class Table:
    """The options for the kernels whose names fit a pattern."""

    pattern: str
    overrides: Overrides

    @property
    def is_a_glob(self) -> bool:
        return any(character in self.pattern for character in "*?[")

    def matches(self, module: str, name: str) -> bool:
        """A pattern with a dot is about the kernel's module too."""
        return fnmatchcase(f"{module}.{name}" if "." in self.pattern else name, self.pattern)


def read_tables(path: Path) -> list[Table]:
    """Return a file's tables in the order in which they apply: the globs as they stand, and then the exact names."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadValue(f"cannot read the settings file {path}: {getattr(error, 'strerror', error)}") from None
    for name in document.keys() - {"kernels"}:
        raise BadValue(f"{path}: unknown field {name!r}. Each setting belongs under a line such as {_EXAMPLE}")
    kernels = document.get("kernels", {})
    if not isinstance(kernels, dict):
        raise BadValue(f"{path}: kernels must hold a table for each kernel, such as {_EXAMPLE}")
    tables = [_table(path, pattern, fields) for pattern, fields in kernels.items()]
    return sorted(tables, key=lambda table: not table.is_a_glob)


def _table(path: Path, pattern: str, fields: Any) -> Table:
    if not isinstance(fields, dict):
        raise BadValue(f"{path}: {pattern!r} belongs under a line that names a kernel, such as {_EXAMPLE}")
    return Table(pattern, Overrides.of_table(fields, f"{path}, {table_header(pattern)}"))
