"""This file exports winners into a table, and copies the loader that reads the table without tunepool."""

import os
from collections import Counter
from pathlib import Path

from tunepool.protocol.errors import BadValue
from tunepool.reports.shipping import Shipment, full_name, without_repeats
from tunepool.store.store import is_part_of_a_store
from tunepool.store.tuned_keys import TunedKey
from tunepool.tables import loader, table
from tunepool.tables.table import Entry, Pick, Table


def add_table(shipment: Shipment, path: Path, loader_path: Path | None) -> None:
    """Add a table to the shipment, merged with the one that is at `path`, and its loader if that has a path."""
    is_new = not path.exists() or (path.is_file() and path.stat().st_size == 0)
    before = Table() if is_new else table.read(path)
    kernels = {name: dict(entries) for name, entries in before.kernels.items()}
    for keys in shipment.latest_versions():
        name = full_name(keys[0])
        model = keys[0].problem.model
        entry = _merged(shipment, keys, kernels.get(name, {}).get(model))
        if entry is not None:
            kernels.setdefault(name, {})[model] = entry
    if not shipment.exported and kernels == before.kernels:
        return
    shipment.files[path] = table.to_text(Table(kernels)).encode()
    if loader_path is not None:
        shipment.files[loader_path] = _loader_for(path, loader_path)
        counts = Counter(name.rpartition(".")[2] for name in kernels if "." in name)
        for name in sorted(name for name, count in counts.items() if count > 1):
            shipment.notes.append(f"several kernels in the table are called {name}: give prune() their modules too")


def _merged(shipment: Shipment, keys: list[TunedKey], old: Entry | None) -> Entry | None:
    """Return the entry for these keys of one kernel and GPU model, with what still holds of the old entry."""
    latest = keys[0]
    triton = latest.problem.triton
    source = latest.autotuner.source
    taken = shipment.take(keys, lambda tuned: [tuned.key, tuned.autotuner.dtypes])
    picks = [Pick(key=tuned.key, dtypes=tuned.autotuner.dtypes, config=tuned.winners[0]) for tuned in taken]
    bad = shipment.bad_for(latest)
    if old is not None and old.triton in ("", triton) and old.source in ("", source):
        picks += [pick for pick in old.picks if _still_holds(pick, keys, shipment)]
        bad = without_repeats([*old.bad, *bad])
    elif not picks:
        return old
    elif old is not None:
        cause = "another source of the kernel" if old.source not in ("", source) else f"Triton {old.triton}"
        shipment.notes.append(f"replaced the picks of {full_name(latest)} on {latest.problem.model}, made for {cause}")
    return Entry(triton=triton, source=source, picks=picks, bad=bad)


def _still_holds(pick: Pick, keys: list[TunedKey], shipment: Shipment) -> bool:
    """Return whether an old pick's key has no new winner, and its config has not failed on that key."""
    for tuned in keys:
        if pick.key != tuned.key or pick.dtypes not in ({}, tuned.autotuner.dtypes):
            continue
        if tuned.winners and pick.dtypes == tuned.autotuner.dtypes:
            return False
        if any(failed | pick.config == failed for failed in shipment.failed_on(tuned)):
            return False
    return True


def _loader_for(table_path: Path, path: Path) -> bytes:
    """Return the source of the loader, with the table's path as seen from the loader's folder."""
    table_file = os.path.realpath(table_path)
    file = os.path.realpath(path)
    if path.suffix != ".py" or file == table_file or is_part_of_a_store(path):
        raise BadValue(f"cannot write the loader to {path}: give it a file of its own that ends in .py")
    if path.exists():
        is_a_loader = path.is_file() and (path.stat().st_size == 0 or f'"{loader.KIND}"'.encode() in path.read_bytes())
        if not is_a_loader:
            raise BadValue(f"cannot write the loader to {path}: it exists, and is not a table's loader")
    relative = os.path.relpath(table_file, os.path.dirname(file))
    source = Path(loader.__file__).read_text(encoding="utf-8")
    return source.replace(f'TABLE = "{loader.TABLE}"', f"TABLE = {relative!a}", 1).encode()
