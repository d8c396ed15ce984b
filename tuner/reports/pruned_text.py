"""This module gives pruned configs as Python source to paste, and as the JSON that has the same facts."""

from collections import Counter
from typing import Any

from tunepool.reports.measured import Config
from tunepool.reports.pruning import Key, Pruned
from tunepool.reports.shipping import config_arguments
from tunepool.strategies.space import WHOLE
from tunepool.text import counted

_TRITONS_OPTIONS = {"num_warps", "num_ctas", "num_stages"}


def as_json(pruned: Pruned) -> dict[str, Any]:
    """Return the object that `tunepool results prune --json` prints for one list of configs."""
    first = pruned.keys[0].result
    picks = Counter(key.pick_among(pruned.kept) for key in pruned.keys)
    return {
        "name": first.problem.name,
        "module": first.module or None,
        "models": list(dict.fromkeys(key.result.problem.model for key in pruned.keys)),
        "tried": len(pruned.configs),
        "kept": [
            {
                "config_values": config.values,
                "python": python_of(config, first.autotuner is not None),
                "keys": picks[config],
            }
            for config in pruned.kept
        ],
        "is_smallest": pruned.is_smallest,
        "fewest_possible": pruned.fewest_possible,
        "compile_s": {
            "tried": pruned.compile_seconds(pruned.configs),
            "kept": pruned.compile_seconds(pruned.kept),
            "unknown": pruned.unknown_compiles,
        },
        "keys": [_key_json(pruned, key) for key in pruned.keys],
        "bad": [{"config_values": config.values, "result": each.problem.id} for config, each in pruned.bad.items()],
        "remarks": _remarks(pruned),
    }


def _key_json(pruned: Pruned, key: Key) -> dict[str, Any]:
    pick = key.pick_among(pruned.kept)
    return {
        "id": key.result.problem.id,
        "key": key.result.key_text,
        "model": key.result.problem.model,
        "timed": len(key.result.timings),
        "best_us": key.best.median,
        "kept": pruned.kept.index(pick),
        "time_us": key.timings[pick].median,
        "slower_percent": 100 * key.behind(pick),
        "samples": len(key.timings[pick].samples),
        "is_certain": pruned.is_certain(key),
    }


def as_python(pruned: Pruned) -> list[str]:
    """Return the lines of a list of the kept configs, with all else in comments."""
    facts = as_json(pruned)
    keys = facts["keys"]
    least = "No fewer do." if pruned.is_smallest else "Fewer may do: the search for them was cut short."
    lines = [
        f"# {pruned.keys[0].result.kernel} on {' and '.join(facts['models'])}",
        f"# {len(pruned.kept)} of {counted(len(pruned.configs), 'config')}, for {counted(len(keys), 'key')} "
        f"within {100 * pruned.within:g}% of the best. {least}",
        f"# {_compile_time(pruned)}",
        "configs = [",
        *(f"    {each['python']},  # {counted(each['keys'], 'key')}" for each in facts["kept"]),
        "]",
    ]
    for key, fewest_samples in zip(keys, map(pruned.samples_in_doubt, pruned.keys), strict=True):
        model = f" on {key['model']}" if len(facts["models"]) > 1 else ""
        doubt = "" if fewest_samples is None else f", but too few samples to tell ({fewest_samples})"
        lines.append(
            f"# {key['key']}{model}: config {key['kept'] + 1} takes {key['time_us']:,.2f} us, "
            f"{key['slower_percent']:.1f}% above the best of {key['timed']}{doubt}"
        )
    for config, result in pruned.bad.items():
        status = next(failure.status for each, failure in result.failures.items() if each.names & config.names)
        lines.append(f"# Never kept, as {status} in {result.title}: {config.label}")
    lines += [f"# {remark}" for remark in facts["remarks"]]
    return [*lines, "# A shape that is unlike all of these keys may be far slower with this list."]


def python_of(config: Config, is_an_autotuners: bool) -> str:
    """Return an expression for a config: a `triton.Config`, or what `tune` was given."""
    values = {name: _with_tuples(value) for name, value in (config.values or {}).items()}
    prints_like_tritons = values.keys() >= _TRITONS_OPTIONS and config.label.partition(":")[0] in values
    if is_an_autotuners or prints_like_tritons:
        arguments = config_arguments(values)
        if arguments["num_ctas"] == 1:
            del arguments["num_ctas"]
        constants = arguments.pop("kwargs")
        options = "".join(f", {name}={value!r}" for name, value in arguments.items() if value is not None)
        return f"triton.Config({constants!r}{options})"
    if not config.label.startswith("{"):
        if list(values) == [WHOLE]:
            return repr(values[WHOLE])
        if list(values) == [str(index) for index in range(len(values))]:
            return repr(tuple(values.values()))
    return repr(values)


def _with_tuples(value: Any) -> Any:
    """Turn lists into tuples. The store has both as lists, and only a tuple can be a kernel's constant."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _compile_time(pruned: Pruned) -> str:
    before = pruned.compile_seconds(pruned.configs)
    after = pruned.compile_seconds(pruned.kept)
    if before is None or after is None:
        return "The compile time that this saves is unknown, since the store has none for these configs."
    text = f"Compiling each config once takes {after:,.1f} s in place of {before:,.1f} s, which saves "
    text += f"{before - after:,.1f} s."
    if pruned.unknown_compiles:
        text += f" That leaves out {counted(pruned.unknown_compiles, 'config')} whose compile time is unknown."
    return text


def _remarks(pruned: Pruned) -> list[str]:
    remarks = []
    autotuners = [key.result.autotuner for key in pruned.keys]
    if any(each and each.has_pre_hook for each in autotuners):
        remarks.append("Some of this kernel's configs have a pre_hook, which is not stored. Add it again.")
    if not all(each and each.is_plain for each in autotuners):
        names = {
            name: None
            for config in pruned.kept
            for name, value in (config.values or {}).items()
            if isinstance(value, str | list | dict)
        }
        if names:
            remarks.append(f"Check {', '.join(names)}: an object such as a dtype or an enum is stored as its name.")
    may_be_fewer = pruned.fewest_possible < len(pruned.kept)
    if may_be_fewer:
        remarks.append(f"The samples are too few to rule out that {pruned.fewest_possible} would do.")
    if may_be_fewer or not all(map(pruned.is_certain, pruned.keys)):
        remarks.append("To give every config a finalist's samples, tune again with race=False and force=True.")
    return remarks
