"""A `Table` has the winning configs of Triton autotuners by kernel, GPU model and key. This file reads and prints one.

The checks of a table's file are in `loader.py`, so that a library's copy of the loader accepts the same files.
"""

import json
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tunepool.protocol.errors import BadValue
from tunepool.tables import loader


class Pick(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pick is the config to use for one key. Its values are as `loader.plain` gives them."""

    key: dict[str, Any]  # by argument
    dtypes: dict[str, Any] = {}  # by argument; a pick that has none is for any dtypes
    config: dict[str, Any]


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An entry has the picks for one kernel on one GPU model. A hand-written one may lack `triton` and `source`."""

    triton: str = ""  # the version that they were tuned with
    source: str = ""  # as in `AutotunerDescription`
    picks: list[Pick]
    bad: list[dict[str, Any]] = []  # configs that were wrong, crashed or hung on some key, and so are never guessed


class Table(Struct, frozen=True):
    """A table has an entry for each kernel, which it knows as "module.name", and each GPU model."""

    kernels: dict[str, dict[str, Entry]] = {}

    def entry_for(self, module: str, name: str, source: str, model: str) -> Entry | None:
        """Return the entry under a kernel's full name, or its name and source in another module, or its bare name."""
        entries = {kernel: models[model] for kernel, models in self.kernels.items() if model in models}
        moved = [kernel for kernel, entry in entries.items() if kernel.endswith(f".{name}") and entry.source == source]
        for kernel in (f"{module}.{name}", *sorted(moved), name):
            if kernel in entries:
                return entries[kernel]
        return None


def read(path: Path | str) -> Table:
    """Return the table in a file, or raise a BadValue that names the file and what is wrong with it."""
    try:
        return msgspec.convert({"kernels": loader.read_kernels(Path(path))}, Table)
    except OSError as error:
        raise BadValue(f"cannot read the table {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise BadValue(str(error)) from error


def to_text(table: Table) -> str:
    """Return the contents of a table's file. All of it is sorted, and each pick is a line, so that it diffs well."""
    kernels = []
    for kernel, entries in sorted(table.kernels.items()):
        models = [f"{canonical(model)}: {_entry_text(entries[model])}" for model in sorted(entries)]
        kernels.append(f"{canonical(kernel)}: {_block('{}', models)}")
    fields = [f'"kind": {canonical(loader.KIND)}', f'"format": {loader.FORMAT}']
    fields.append(f'"kernels": {_block("{}", kernels)}')
    return _block("{}", fields) + "\n"


def canonical(value: Any) -> str:
    """Return a plain value as one line of JSON, in the form in which it is read back. Equal values get one text."""
    return json.dumps(loader.parse(json.dumps(value)), sort_keys=True)


def order_of(value: Any) -> tuple[Any, ...]:
    """Return what plain values of any types are sorted and compared by. Numbers go by size, and 64.0 equals 64."""
    if isinstance(value, dict):
        return 3, [(name, order_of(value[name])) for name in sorted(value)]
    if isinstance(value, list):
        return 2, [order_of(item) for item in value]
    if isinstance(value, int | float):
        return 1, value
    return 0, json.dumps(value)


def _entry_text(entry: Entry) -> str:
    picks = sorted(entry.picks, key=lambda pick: order_of([pick.dtypes, pick.key]))
    fields = [f'"triton": {canonical(entry.triton)}', f'"source": {canonical(entry.source)}']
    fields.append(f'"picks": {_block("[]", map(_pick_text, picks))}')
    if entry.bad:
        fields.append(f'"bad": {_block("[]", map(canonical, sorted(entry.bad, key=order_of)))}')
    return _block("{}", fields)


def _pick_text(pick: Pick) -> str:
    fields = [f'"{name}": {canonical(getattr(pick, name))}' for name in ("key", "config", "dtypes")]
    return "{" + ", ".join(fields) + "}"


def _block(brackets: str, items: Iterable[str]) -> str:
    lines = textwrap.indent(",\n".join(items), "  ")
    return f"{brackets[0]}\n{lines}\n{brackets[1]}" if lines else brackets
