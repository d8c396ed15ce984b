"""This file exports winners as the files of fla's FLA_CONFIG_DIR, which `fla/ops/utils/cache.py` reads.

A file has the entries of all kernels of one function name, by the MD5 of their keys. The fields `gpu`, `module` and
`source` are for the next export, and fla ignores them.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tunepool.protocol.errors import BadValue
from tunepool.reports.shipping import Shipment, config_arguments, require_folder, survives_json
from tunepool.store.tuned_keys import ConfigValues, TunedKey
from tunepool.tables.table import order_of

_CACHED_AUTOTUNER = "fla.ops.utils.cache.CachedAutotuner"
# Importing the function would first import all of fla, whose kernels would then have their autotuners.
_EARLY_CONFIGURATION = """import importlib.util, runpy
fla_folder = importlib.util.find_spec("fla").submodule_search_locations[0]
runpy.run_path(f"{fla_folder}/ops/utils/cache.py")["configure_fla_cache_autotune"]()
"""

_Entries = dict[str, dict[str, Any]]


def add_fla_configs(shipment: Shipment, folder: Path) -> None:
    """Add a file to the shipment for each of fla's kernels, merged with the one that is in this folder."""
    require_folder(folder)
    shipment.leave_out_unusable(_why_unusable)
    shipment.require_one_model()
    model = next((tuned.problem.model for tuned in shipment.remaining), None)
    by_name: defaultdict[str, list[TunedKey]] = defaultdict(list)
    for keys in shipment.latest_versions():
        if _is_flas(keys[0]) and model in (None, keys[0].problem.model):
            by_name[keys[0].problem.name] += keys
    for name, keys in by_name.items():
        _add_file(shipment, folder / f"{name}.json", keys)
    if shipment.exported:
        _add_instructions(shipment, folder)


def _is_flas(tuned: TunedKey) -> bool:
    return _CACHED_AUTOTUNER in tuned.autotuner.classes or tuned.autotuner.module.startswith("fla.")


def _why_unusable(tuned: TunedKey) -> str | None:
    """Return why fla would not find an entry for this key, or would misread it. Return None if it would use it."""
    autotuner = tuned.autotuner
    if not _is_flas(tuned):
        return "it is not one of fla's kernels, nor under fla_cache_autotune"
    if autotuner.has_pre_hook:
        return "fla would launch the config without its pre_hook"
    if autotuner.has_own_loop:
        return f"{autotuner.classes[0]} chooses among the configs in its own way"
    if not survives_json([*tuned.key.values(), *tuned.winners[0].values()], tuned):
        return "its key or config may have a value that JSON changes, such as a tuple or a dtype"
    return None


def _add_file(shipment: Shipment, path: Path, keys: list[TunedKey]) -> None:
    """Add the file for these keys, whose kernels have the same name."""
    model = keys[0].problem.model
    old = _read(path, model)
    entries = _entries_that_still_hold(_entries_in(old), keys, shipment)
    for key_hash in _leave_out_clashes(shipment, keys, entries):
        entries.pop(key_hash, None)
    for tuned in shipment.take(keys, _hash_of):
        entries[_hash_of(tuned)] = {
            "autotune_key": tuned.autotuner.tritons_key,
            "config": config_arguments(tuned.winners[0]),
            "module": tuned.autotuner.module,
            "source": tuned.autotuner.source,
        }
    if entries == _entries_in(old) and all(tuned.problem in shipment.left_out for tuned in keys):
        return
    # fla guesses from any entry that has an `autotune_key`, and needs only the hash for an exact match.
    modules = {tuned.autotuner.module for tuned in keys} | {entry.get("module") for entry in entries.values()}
    is_shared = len(modules - {None}) > 1
    bad = shipment.bad_for(keys[0])
    for entry in entries.values():
        if is_shared or _values_of(entry["config"]) in bad:
            entry.pop("autotune_key", None)
    # It guesses the first one that fits. The largest key comes first, since a config takes no longer on less work.
    order = sorted(entries, key=lambda each: (order_of(entries[each].get("autotune_key")), each), reverse=True)
    contents = {
        "kernel_name": keys[0].problem.name,
        "triton_version": keys[0].problem.triton,
        "gpu": model,
        "default_config": None if is_shared else _default(old, [entries[each] for each in order], bad),
        "autotune_entries": {each: entries[each] for each in order},
    }
    shipment.files[path] = (json.dumps(old | contents, indent=2) + "\n").encode()


def _entries_that_still_hold(old: _Entries, keys: list[TunedKey], shipment: Shipment) -> _Entries:
    """Return copies of the old entries, but for those of an older source and those that have failed on their key."""
    sources = {tuned.autotuner.module: tuned.autotuner.source for tuned in keys}
    entries = {}
    for key_hash, entry in old.items():
        source = entry.get("source")
        if sources.get(entry.get("module", ""), source) == source:
            entries[key_hash] = dict(entry)
    for tuned in keys:
        key_hash = _hash_of(tuned)
        if key_hash in entries and _values_of(entries[key_hash]["config"]) in shipment.failed_on(tuned):
            del entries[key_hash]
    return entries


def _leave_out_clashes(shipment: Shipment, keys: list[TunedKey], entries: _Entries) -> set[str]:
    """Leave out the keys that two kernels of the same name have, and return their hashes."""
    modules: defaultdict[str, set[str]] = defaultdict(set)
    for tuned in keys:
        key_hash = _hash_of(tuned)
        module = tuned.autotuner.module
        old_entry = entries.get(key_hash, {})
        modules[key_hash] |= {module, old_entry.get("module", module)}
    clashes = {key_hash for key_hash in modules if len(modules[key_hash]) > 1}
    for tuned in keys:
        if _hash_of(tuned) in clashes:
            both = " and ".join(sorted(modules[_hash_of(tuned)]))
            shipment.leave_out(tuned, f"fla cannot tell apart the kernels of this name and key in {both}")
    return clashes


def _default(old: dict[str, Any], entries: list[dict[str, Any]], bad: list[ConfigValues]) -> Any:
    """Return the default that someone else has put in the file, or else the most frequent config that is not bad."""
    configs = [entry["config"] for entry in entries if "autotune_key" in entry]
    default = old.get("default_config") or (old if "kwargs" in old else None)  # fla's first files were one config
    exported = [entry["config"] for entry in _entries_in(old).values() if "module" in entry]
    if default is not None and default not in exported and _values_of(default) not in bad:
        return default
    return max(configs, key=configs.count, default=None)


def _read(path: Path, model: str) -> dict[str, Any]:
    """Return the contents of the file that is there, if any. Raise a BadValue if entries cannot be added to it."""
    if not path.exists():
        return {}
    try:
        old = json.loads(path.read_bytes())
        if not isinstance(old, dict) or not old.keys() & {"autotune_entries", "default_config", "kwargs"}:
            raise ValueError("it has neither autotune_entries nor a default_config")
        entries = _entries_in(old)
        if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
            raise ValueError("not all of its autotune_entries have a config with kwargs")
        if not _is_config(old.get("default_config") or {"kwargs": old.get("kwargs", {})}):
            raise ValueError("its default_config has no kwargs")
    except (ValueError, RecursionError) as error:
        raise BadValue(f"cannot read {path} as a file of fla's configs: {error}") from error
    if old.get("gpu", model) != model:
        raise BadValue(f"{path} is for {old['gpu']}: give {model} a folder of its own")
    return old


def _entries_in(contents: dict[str, Any]) -> _Entries:
    return contents.get("autotune_entries") or {}


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and _is_config(entry.get("config")) and isinstance(entry.get("module", ""), str)


def _is_config(config: Any) -> bool:
    return isinstance(config, dict) and isinstance(config.get("kwargs"), dict)


def _values_of(config: dict[str, Any]) -> ConfigValues:
    """Return the values of a config in fla's form, as `triton.Config.all_kwargs` would."""
    options = {name: value for name, value in config.items() if name != "kwargs" and value is not None}
    return {**config["kwargs"], **options}


def _hash_of(tuned: TunedKey) -> str:
    text = json.dumps(tuned.autotuner.tritons_key, separators=(",", ":"), sort_keys=True)
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _add_instructions(shipment: Shipment, folder: Path) -> None:
    shipment.notes.append(f"run the program with FLA_CONFIG_DIR={folder} and FLA_CACHE_MODE=strict")
    plain = [tuned for tuned in shipment.remaining if _CACHED_AUTOTUNER not in tuned.autotuner.classes]
    names = sorted({tuned.problem.name for tuned in plain})
    if names:
        shipment.notes.append(
            f"fla has these kernels under plain triton.autotune, which does not read their files: {', '.join(names)}.\n"
            "Either export them with --format triton as well, or run these lines before fla is imported:\n"
            + _EARLY_CONFIGURATION
        )
