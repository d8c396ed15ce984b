"""This module picks a Triton kernel's config from a table that tunepool has written. It needs only Python itself.

    @triton.autotune(configs, key=["M", "N"], prune_configs_by={"early_config_prune": tuned.prune("matmul")})

`tunepool results export TABLE --format table --loader FILE.py` writes this file, and overwrites any edits.
"""

import enum
import functools
import json
import logging
import math
import numbers
import os
import platform
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

TABLE = "table.json"  # relative to this file's folder
KIND = "tunepool table"
FORMAT = 1

Prune = Callable[..., Any]

_NEARLY_ZERO = 1 / math.e  # a size of 0 counts as this, which no key has
_WANT_ALL_CONFIGS = "TUNEPOOL_RECORD", "_TUNEPOOL_AUDIT_FOLDER"  # `tunepool audit` sets the second
_lock = threading.Lock()


def prune(kernel: str, first: Prune | None = None, *, guess: bool = True) -> Prune:
    """Return an `early_config_prune` that leaves the table's config for the launch's key, or for the nearest key.

    `kernel` is the function's name, with its module if need be. `first` is the kernel's own `early_config_prune`.
    Triton tunes as usual if the table has nothing for this kernel and GPU, or without `guess` nothing for this key.
    """

    def early_config_prune(configs: Any, named_args: Mapping[str, Any], /, **kwargs: Any) -> Any:
        if first is not None:
            configs = first(configs, named_args, **kwargs)
        if not configs or _is_on("TUNEPOOL_FORCE") or any(map(os.environ.get, _WANT_ALL_CONFIGS)):
            return configs
        entry = _entry(kernel, _model())
        arguments = {**named_args, **kwargs}
        dtypes = {name: str(value.dtype) for name, value in arguments.items() if hasattr(value, "dtype")}
        for config, is_exact in choices(entry, arguments, dtypes, configs):
            if is_exact or guess:
                _skip_timing()
                return [config]
        logging.getLogger(__name__).info("%s has no config for this launch of %s, so Triton tunes it", TABLE, kernel)
        return [config for config in configs if not is_among(config, entry.get("bad", []))] or configs

    return early_config_prune


def choices(
    entry: Mapping[str, Any], arguments: Mapping[str, Any], dtypes: Mapping[str, str], configs: list[Any]
) -> Iterator[tuple[Any, bool]]:
    """Yield those of the configs that an entry picks, the nearest key's first, and whether that key is the launch's."""
    picks = entry.get("picks", [])
    key = {name: plain(arguments[name]) for pick in picks for name in pick["key"] if name in arguments}

    def distance_to(pick: Mapping[str, Any]) -> tuple[int, float, float]:
        tuned_dtypes = pick.get("dtypes") or dtypes  # a pick that names no dtypes is for all of them
        return distance(with_dtypes(key, dtypes), with_dtypes(pick["key"], tuned_dtypes))

    for pick in sorted(picks, key=lambda pick: (distance_to(pick), not pick.get("dtypes"))):
        config = matching(pick["config"], configs)
        is_exact = not any(distance_to(pick))
        if config is not None and (is_exact or not is_among(config, entry.get("bad", []))):
            yield config, is_exact


def with_dtypes(key: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Any]:
    """Return a key and its arguments' dtypes as one mapping, which `distance` compares."""
    return {**key, **{f"{name}.dtype": dtype for name, dtype in dtypes.items()}}


def is_among(config: Any, listed: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether a `triton.Config` has all the plain values of one of the listed configs."""
    return any(matching(values, [config]) is not None for values in listed)


def plain(value: Any, depth: int = 8) -> Any:
    """Return a value of a key or a config as a table has it. Whatever JSON cannot hold, or is large, becomes text."""
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if type(value).__name__ == "constexpr":
        return plain(value.value, depth)
    is_container = isinstance(value, list | tuple | Mapping)
    dimensions = getattr(value, "ndim", 0)
    # Printing a tensor would wait for the GPU.
    if hasattr(value, "data_ptr") or dimensions or (is_container and (not depth or len(value) > 256)):
        return f"<{type(value).__name__}>"
    if isinstance(value, Mapping):
        return {str(name): plain(item, depth - 1) for name, item in value.items()}
    if is_container:
        return [plain(item, depth - 1) for item in value]
    text = getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))
    return str(text)[:1000].encode(errors="backslashreplace").decode()


def matching(values: Mapping[str, Any], configs: Iterable[Any]) -> Any:
    """Return the `triton.Config` that has these plain values, or None. It may have others too, but as few as can be."""
    fitting = []
    for config in configs:
        own = plain(config.all_kwargs())
        if all(own.get(name) == value for name, value in values.items()):
            fitting.append((len(own), config))
    return min(fitting, key=lambda each: each[0])[1] if fitting else None


def distance(wanted: Mapping[str, Any], tuned: Mapping[str, Any]) -> tuple[int, float, float]:
    """Return how far a tuned key is from the wanted one. Both have plain values, by name, and the least is nearest.

    The count of differing flags, dtypes and texts decides first, and then the ratios of the numbers. In a tie the
    larger key is nearer, since a config takes no longer on less work.
    """
    mismatches = 0
    steps = []
    for name in sorted(wanted.keys() | tuned.keys()):
        for ours, theirs in _pairs(wanted.get(name), tuned.get(name)):
            if _is_size(ours) and _is_size(theirs):
                steps.append(math.log2(ours or _NEARLY_ZERO) - math.log2(theirs or _NEARLY_ZERO))
            elif ours != theirs:
                mismatches += 1
    return mismatches, round(sum(map(abs, steps)), 9), sum(steps)


def _pairs(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    """Return the values to compare. Two shapes of the same length are compared size by size."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [pair for index, item in enumerate(ours) for pair in _pairs(item, theirs[index])]
    return [(ours, theirs)]


def _is_size(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def read_kernels(path: Path) -> dict[str, Any]:
    """Return a table's entries by kernel and GPU model. If it is not valid, raise a ValueError that says where."""
    try:
        table = parse(path.read_bytes())
        _check_type(table, "the top level", dict)
        if table.get("kind") != KIND:
            raise ValueError(f"its 'kind' must be {KIND!r}, not {table.get('kind')!r}")
        if isinstance(table.get("format"), int) and table["format"] > FORMAT:
            raise ValueError(f"it has format {table['format']}, which takes a newer tunepool, or its loader")
        _check_fields(table, "the top level", {"kind": str, "format": int, "kernels": dict}, {})
        for kernel, entries in table["kernels"].items():
            _check_type(entries, kernel, dict)
            for model, entry in entries.items():
                _check_entry(entry, f"{kernel} on {model}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path} as a table: {error}") from None
    return dict(table["kernels"])


def parse(text: bytes | str) -> Any:
    """Return the value of a JSON text in any Unicode encoding, with 64 for 64.0. No object may have a name twice."""

    def number(digits: str) -> float:
        value = float(digits)
        if not math.isfinite(value):
            raise ValueError(f'{digits} is not a finite number: write "inf", "-inf" or "nan"')
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {}
        for name, value in pairs:
            if name in found:
                raise ValueError(f"an object has {name!r} twice")
            found[name] = value
        return found

    return json.loads(text, parse_float=number, parse_constant=number, object_pairs_hook=unique)


def _check_entry(entry: Any, where: str) -> None:
    _check_fields(entry, where, {"picks": list}, {"triton": str, "source": str, "bad": list})
    for config in entry.get("bad", []):
        _check_type(config, f"a bad config of {where}", dict)
    first_with: dict[str, int] = {}
    for number, pick in enumerate(entry["picks"], 1):
        _check_fields(pick, f"pick {number} of {where}", {"key": dict, "config": dict}, {"dtypes": dict})
        key = json.dumps(with_dtypes(pick["key"], pick.get("dtypes", {})), sort_keys=True)
        if first_with.setdefault(key, number) != number:
            raise ValueError(f"picks {first_with[key]} and {number} of {where} have the same key")


def _check_fields(value: Any, where: str, required: dict[str, type], optional: dict[str, type]) -> None:
    _check_type(value, where, dict)
    known = required | optional
    for name in value:
        if name not in known:
            raise ValueError(f"{where} has the unknown field {name!r}; it may have {', '.join(known)}")
        _check_type(value[name], f"{name!r} in {where}", known[name])
    for name in required:
        if name not in value:
            raise ValueError(f"{where} has no {name!r}")


def _check_type(value: Any, where: str, expected: type) -> None:
    if type(value) is not expected:
        words = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}
        raise ValueError(f"{where} must be {words[expected]}, not {json.dumps(value)[:40]}")


@functools.cache
def _kernels() -> dict[str, Any]:
    return read_kernels(Path(__file__).resolve().parent / TABLE)


def _entry(kernel: str, model: str) -> Mapping[str, Any]:
    """Return the entry under the kernel's full name, or else under its bare one, or else an empty entry."""
    kernels = _kernels()
    names = [name for name in kernels if "." in name and f".{name}".endswith(f".{kernel}")]
    if kernel in names:
        names = [kernel]
    if len(names) > 1:
        raise ValueError(f"{TABLE} has {' and '.join(names)}: give prune() one of these names in place of {kernel!r}")
    for name in [*names, kernel.rpartition(".")[2]]:
        if model in kernels.get(name, {}):
            return dict(kernels[name][model])
    return {}


def _model() -> str:
    """Return the name of the current GPU, on which Triton launches, or that of the CPU under Triton's interpreter."""
    if _is_on("TRITON_INTERPRET"):
        found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return f"cpu ({found[1] if found else platform.machine()})"
    torch = sys.modules.get("torch")
    return str(torch.cuda.get_device_name()) if torch is not None and torch.cuda.is_available() else ""


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on", "y")


def _skip_timing() -> None:
    """Keep Triton 3.7 and older from timing the one config that pruning leaves. Later versions do not time it."""
    version = getattr(sys.modules.get("triton"), "__version__", "")
    if not re.match(r"3\.[4-7]\.", version):
        return
    # Triton does not pass the autotuner to `early_config_prune`. Other callers, such as `warmup`, time nothing.
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = [frame for frame in stack if frame.f_globals.get("__name__") == "triton.runtime.autotuner"][:2]
    if [frame.f_code.co_name for frame in frames] == ["prune_configs", "run"]:
        tuner = frames[0].f_locals["self"]
        if tuner is frames[1].f_locals["self"]:
            with _lock:
                stand_in = vars(tuner).get("check_disk_cache") or _CacheHit(tuner)
                if hasattr(stand_in, "threads"):  # otherwise someone else has replaced the method
                    stand_in.threads.add(threading.get_ident())


class _CacheHit:
    """A _CacheHit stands in for an autotuner's disk cache until the launches that wait for it have asked it.

    After a hit, Triton times nothing, writes nothing and does not run the `reset_to_zero` hook.
    """

    def __init__(self, tuner: Any) -> None:
        self.threads: set[int] = set()
        self._tuner = tuner
        self._uses_disk = tuner.cache_results
        tuner.check_disk_cache = self
        tuner.cache_results = True

    def __call__(self, key: Any, configs: list[Any], benchmark: Callable[[], None]) -> bool:
        tuner = self._tuner
        with _lock:
            self.threads.discard(threading.get_ident())
            if not self.threads and vars(tuner).get("check_disk_cache") is self:
                tuner.cache_results = self._uses_disk
                del tuner.check_disk_cache
        if len(configs) == 1:
            tuner.cache[key] = configs[0]
            return True
        if self._uses_disk:  # another thread's launch, for which the table has nothing
            return bool(type(tuner).check_disk_cache(tuner, key, configs, benchmark))
        benchmark()
        return False
