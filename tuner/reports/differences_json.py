"""This module gives the differences of two sides as the JSON of `tunepool results diff`, and judges its gate."""

import statistics
from typing import Any

from tunepool.reports.differences import Differences, NewFailure, Pair, winners_timing
from tunepool.reports.measured import Measured
from tunepool.text import counted

LISTED_PERCENT = 3  # a winner that is slower by less is listed only if the gate is tighter
NO_TIMES = "no key has a time on both sides"


def as_json(differences: Differences, fail_above: float | None) -> dict[str, Any]:
    """Return the object that `--json` prints. The text output is made from it too."""
    pairs = differences.pairs
    listed = LISTED_PERCENT if fail_above is None else min(LISTED_PERCENT, fail_above)
    ratios = [pair.timings[1].median / pair.timings[0].median for pair in pairs if pair.timings]
    slower = sorted((pair for pair in pairs if pair.is_slower_by(listed)), key=lambda pair: -(pair.slower_percent or 0))

    def with_certainty(pair: Pair) -> dict[str, Any]:
        limit = fail_above if fail_above is not None and pair.is_slower_by(fail_above) else listed
        return _pair(pair) | {"is_certain": pair.is_certainly_slower_by(limit)}

    return {
        "matched": len(pairs),
        "timed": len(ratios),
        "same_samples": sum(pair.is_same_run for pair in pairs),
        "mean_slower_percent": 100 * (statistics.geometric_mean(ratios) - 1) if ratios else None,
        "listed_above_percent": listed,
        "slower": list(map(with_certainty, slower)),
        "faster": [_pair(pair) for pair in pairs if (pair.slower_percent or 0) < -listed],
        "changed": [_pair(pair) for pair in pairs if pair.has_new_pick],
        "new_failures": list(map(_failure, differences.failures)),
        "only_old": [_place(result) | _side(result) for result in differences.only_old],
        "only_new": [_place(result) | _side(result) for result in differences.only_new],
        "superseded": dict(zip(("old", "new"), differences.superseded, strict=True)),
        "gate": None if fail_above is None else _gate(differences, fail_above),
    }


def _gate(differences: Differences, percent: float) -> dict[str, Any]:
    pairs = differences.pairs
    counts = {
        ("key", f"more than {percent:g}% slower"): sum(pair.is_slower_by(percent) for pair in pairs),
        ("key", "left without a winner"): sum(pair.has_lost_its_winner for pair in pairs),
        ("new failure", "of a bad config"): sum(each.failure.is_bad for each in differences.failures),
    }
    reasons = [f"{counted(count, noun)} {what}" for (noun, what), count in counts.items() if count]
    if not any(pair.timings for pair in pairs):
        reasons.append(NO_TIMES)
    return {"fail_above": percent, "passed": not reasons, "reasons": reasons}


def _place(result: Measured) -> dict[str, Any]:
    return {
        "name": result.problem.name,
        "module": result.module or None,
        "model": result.problem.model,
        "key": result.key_text,
        "key_values": result.key,
        "dtypes": result.dtypes or None,
    }


def _side(result: Measured) -> dict[str, Any]:
    winner = result.winners[0] if result.winners else None
    timing = winners_timing(result)
    return {
        "id": result.problem.id or None,
        "triton": result.problem.triton or None,
        "config": winner and winner.label,
        "config_values": winner and winner.values,
        "time_us": timing and timing.median,
        "samples": len(timing.samples) if timing else 0,
    }


def _pair(pair: Pair) -> dict[str, Any]:
    return _place(pair.old if pair.new.key is None else pair.new) | {
        "old": _side(pair.old),
        "new": _side(pair.new),
        "slower_percent": pair.slower_percent,
        "old_pick_now_us": pair.old_pick_now and pair.old_pick_now.median,
    }


def _failure(new: NewFailure) -> dict[str, Any]:
    return _place(new.result) | {
        "id": new.result.problem.id or None,
        "is_audit": new.result.is_audit and bool(new.result.problem.id),
        "config": new.config.label,
        "config_values": new.config.values,
        "status": new.failure.status,
        "detail": new.failure.detail,
        "is_bad": new.failure.is_bad,
        "before": new.before,
    }
