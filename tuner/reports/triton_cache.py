"""This file exports winners as entries of Triton's own autotune cache, which `Autotuner.check_disk_cache` reads."""

import base64
import hashlib
import json
import math
from pathlib import Path

from tunepool.reports.shipping import Shipment, config_arguments, is_listed, require_folder, survives_json
from tunepool.runtime.host import env
from tunepool.store.tuned_keys import TunedKey

_LONGEST_NAME = 150  # Triton cuts a kernel's name to this


def add_triton_cache(shipment: Shipment, folder: Path) -> None:
    """Add a file to the shipment for each key that the installed Triton would look up in this cache folder."""
    require_folder(folder)
    installed = env.own_versions().triton
    shipment.leave_out_unusable(lambda tuned: _why_ignored(tuned, installed))
    shipment.require_one_model()
    for tuned in shipment.take(shipment.keys, _name_of_folder):
        shipment.files[_path_of(tuned, folder)] = _contents(tuned)
    for tuned in shipment.keys:
        if tuned.autotuner.cache_entry is not None and shipment.failed_on(tuned):
            path = _path_of(tuned, folder)
            if path not in shipment.files and path not in shipment.removed and path.is_file():
                shipment.removed.append(path)
                shipment.notes.append(f"removed {path}, since a config has failed on its key and it has no new winner")
    if shipment.files:
        shipment.notes.append(f"run the program with TRITON_CACHE_DIR={folder} and TRITON_CACHE_AUTOTUNING=1")


def _why_ignored(tuned: TunedKey, installed: str) -> str | None:
    """Return why Triton would not find an entry for this key, or would misread it. Return None if it would use it."""
    autotuner = tuned.autotuner
    entry = autotuner.cache_entry
    winner = tuned.winners[0]
    if entry is None:
        return "Triton's interpreter reads no cache"
    if tuned.problem.triton != installed:
        return f"it is for Triton {tuned.problem.triton}, and must be exported with that installed, not {installed}"
    if autotuner.has_pre_hook:
        return "Triton reads no cache for configs with a pre_hook"
    if autotuner.has_own_loop:
        return f"{autotuner.classes[0]} chooses among the configs in its own way"
    if not autotuner.tritons_key:
        return "Triton reads no cache for an empty key"
    if not entry.key or " at 0x" in "".join([entry.key, *entry.configs]):
        return "its key or configs have a tensor or an object that prints differently in each run"
    if not survives_json(list(winner.values()), tuned):
        return "its config may have a value that JSON changes, such as a tuple or a dtype"
    if not is_listed(winner, tuned):
        return "its winner is not among the configs that the kernel had at its last use"
    return None


def _path_of(tuned: TunedKey, folder: Path) -> Path:
    return folder / _name_of_folder(tuned) / f"{tuned.problem.name[:_LONGEST_NAME]}.autotune.json"


def _name_of_folder(tuned: TunedKey) -> str:
    from triton.runtime.cache import triton_key  # the other formats should not wait for this import

    entry = tuned.autotuner.cache_entry
    assert entry is not None
    texts = [triton_key(), entry.backend, entry.kernel, entry.variables, entry.key, *entry.configs]
    return base64.b32encode(hashlib.sha256("-".join(texts).encode()).digest()).decode().rstrip("=")


def _contents(tuned: TunedKey) -> bytes:
    """Return an entry that has only the winner, since Triton takes the fastest config that it finds there."""
    time_us = tuned.time_us
    quantiles_ms = [time_us / 1000 if time_us is not None and math.isfinite(time_us) else 0] * 3
    timings = [[config_arguments(tuned.winners[0]), quantiles_ms]]
    return json.dumps({"key": tuned.autotuner.tritons_key, "configs_timings": timings}).encode()
