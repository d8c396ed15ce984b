"""This module turns the results in a store into cases for the report. It imports neither torch nor Triton.

The store has no baselines or timelines, so these cases have none either. The page shows no compile times.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tunepool.protocol.types import Problem, Status
from tunepool.reports.cases import RESOURCES, ExportedCase, ExportedTrial, LabelledTrial, as_text, natural_order
from tunepool.reports.kernels import KernelCases
from tunepool.store import overview
from tunepool.store.records import Description, StoredResults, is_audit
from tunepool.store.store import Store
from tunepool.store.winners import RESULT, SOURCE, Winners
from tunepool.strategies.space import WHOLE

_SHOWN_HASH_LENGTH = 8


class StoredCase(ExportedCase, frozen=True):
    """This is a case from the store, with the id by which `tunepool results` knows it."""

    id: str


class _Code(NamedTuple):
    """This tells kernels of one name apart. A field is empty if the store does not have it."""

    is_described: bool
    module: str
    source: str  # a hash


@dataclass(frozen=True)
class _Entry:
    """An _Entry is all that the report needs of one problem."""

    problem: Problem
    description: Description | None
    trials: list[ExportedTrial]
    best: int | None  # an index into `trials`
    verified: str | None
    code: _Code


def stored_kernels(store: Store, problems: Iterable[Problem], on_error: Callable[[str], None]) -> list[KernelCases]:
    """Return the problems as cases, grouped by kernel and GPU model. A damaged winner's folder goes to `on_error`."""
    by_name = defaultdict(list)
    with store.opened("read") as database:
        for problem in problems:
            entry = _entry(store, problem, database.load(problem.id), database.description(problem.id), on_error)
            by_name[problem.name].append(entry)
    return [kernel for name in sorted(by_name, key=natural_order) for kernel in _kernels_of_one_name(by_name[name])]


def _entry(
    store: Store,
    problem: Problem,
    stored: StoredResults,
    description: Description | None,
    on_error: Callable[[str], None],
) -> _Entry:
    rows = overview.trials(stored, description)
    timings = {each.trial: each.outcome.samples for each in stored.records.values() if each.outcome.status is Status.OK}
    trials = [_trial(row, timings.get(row["id"], ())) for row in rows]
    timed = {row["id"]: index for index, row in enumerate(rows) if row["status"] == Status.OK}
    folder = Winners(store.folder, problem.id).intact(on_error).get(stored.latest_winner)
    files = folder.files if folder else {}
    verified = folder.result.get("verified") if folder and RESULT in files else "unknown"
    if description and description.autotuner:
        code = _Code(True, description.autotuner.module, description.autotuner.source)
    else:
        source = hashlib.sha256(files[SOURCE]).hexdigest() if SOURCE in files else ""
        code = _Code(description is not None, "", source)
    return _Entry(problem, description, trials, timed.get(stored.latest_winner), verified, code)


def _trial(row: dict[str, Any], samples: Sequence[float]) -> ExportedTrial:
    """Return one of `overview.trials` with its samples, and with its config's parameters if those are known."""
    status = Status(row["status"])
    has_time = row["time_us"] is not None and math.isfinite(row["time_us"])  # A `do_bench` may return infinity.
    config = row["config_values"]
    kind = LabelledTrial if config is None else ExportedTrial
    return kind(
        config={WHOLE: row["config"]} if config is None else config,
        status=status,
        time_us=row["time_us"] if has_time else None,
        samples_us=[sample for sample in samples if math.isfinite(sample)] if has_time else [],
        compile_s=0,
        detail=row["detail"],
        **{name: row[name] for name in RESOURCES},
    )


def _kernels_of_one_name(entries: Sequence[_Entry]) -> list[KernelCases]:
    """Group the results that have one name by their code and GPU model. Audits come last, by their GPU model."""
    codes = {entry.code for entry in entries if not is_audit(entry.problem)}
    groups = defaultdict(list)
    audits = defaultdict(list)
    for entry in entries:
        if is_audit(entry.problem):
            audits[entry.problem.model].append(entry)
        else:
            groups[_likely_code(entry.code, codes), entry.problem.model].append(entry)
    codes = {code for code, _ in groups}
    tuned = [_kernel(group, _variant(code, codes)) for (code, _), group in sorted(groups.items())]
    return tuned + [_kernel(group, "audit") for _, group in sorted(audits.items())]


def _likely_code(code: _Code, codes: set[_Code]) -> _Code:
    """Return a result's code. One without a winner's folder has no source, and gets the only one that it may have."""
    fitting = [other for other in codes if other.source and other._replace(source="") == code]
    return fitting[0] if len(fitting) == 1 else code


def _variant(code: _Code, codes: set[_Code]) -> str:
    """Return the words that tell this code from the others of its name."""
    parts = []
    if code.module and any(other.module != code.module for other in codes if other.is_described):
        parts.append(f"in {code.module}")
    if any(other != code and other._replace(source=code.source) == code for other in codes):
        parts.append(f"source {code.source[:_SHOWN_HASH_LENGTH] or 'unknown'}")
    if not code.is_described and any(other.is_described for other in codes):
        parts.append("without parameters")
    return ", ".join(parts)


def _kernel(entries: Sequence[_Entry], variant: str) -> KernelCases:
    """Return one kernel's results as cases, each labelled with the parts in which its key differs from the others."""
    keys = [_key_parts(entry) for entry in entries]
    shared = {name: value for name, value in keys[0].items() if all(key.get(name) == value for key in keys)}
    if all(key == shared for key in keys):  # No part differs, so the labels have the key, but for its dtypes.
        shared = {part: value for part, value in shared.items() if part.kind != "key"}
    cases = []
    for entry, key in zip(entries, keys, strict=True):
        own = {part: value for part, value in key.items() if part not in shared}
        cases.append(_case(entry, _key_text(own) or "no key"))
    cases.sort(key=lambda case: natural_order(case.label))
    problem = entries[0].problem
    return KernelCases(problem.name, problem.model, cases, variant, _key_text(shared), is_audit(problem))


class _Part(NamedTuple):
    """A _Part names one value that can tell two results of a kernel apart."""

    kind: Literal["key", "dtype", "triton"]
    argument: str = ""  # empty for a key that is only a text


def _key_parts(entry: _Entry) -> dict[_Part, str]:
    """Return the text of each argument in a result's key, of each tensor's dtype, and of its Triton version."""
    description = entry.description
    # The description of a sweep's case has the sweep's key, but not the case's label.
    if description and isinstance(description.key, dict) and entry.problem.origin != "sweep":
        parts = {_Part("key", name): f"{name}={as_text(value)}" for name, value in description.key.items()}
    else:
        parts = {_Part("key"): entry.problem.key}
    if description and description.autotuner:
        dtypes = description.autotuner.dtypes
        parts |= {_Part("dtype", name): dtype.removeprefix("torch.") for name, dtype in dtypes.items()}
    if entry.problem.triton:
        parts[_Part("triton")] = f"Triton {entry.problem.triton}"
    return parts


def _key_text(parts: dict[_Part, str]) -> str:
    """Return text such as "M=64, N=128 · a, b: float16 · Triton 3.6.0"."""
    by_dtype = defaultdict(list)
    for part, text in parts.items():
        if part.kind == "dtype":
            by_dtype[text].append(part.argument)
    pieces = [
        ", ".join(text for part, text in parts.items() if part.kind == "key"),
        *(f"{', '.join(arguments)}: {dtype}" for dtype, arguments in by_dtype.items()),
        parts.get(_Part("triton"), ""),
    ]
    return " · ".join(filter(None, pieces))


def _case(entry: _Entry, label: str) -> StoredCase:
    if entry.best is not None or is_audit(entry.problem):
        error = ""
    elif any(trial.status is Status.OK for trial in entry.trials):
        error = "the search has not finished, or its winner has failed since"
    else:
        error = "every config that was tried has failed"
    return StoredCase(
        id=entry.problem.id,
        label=label,
        name=entry.problem.name,
        gpu=entry.problem.model,
        timer="",
        cache_hit=True,
        verified=entry.verified,
        error=error,
        best=entry.best,
        baseline=None,
        gain=None,
        trials=entry.trials,
        timeline=[],
    )
