"""The command `tunepool results diff` compares two stores or exports."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunepool.cli.output import USAGE_ERROR, JsonOption, fail, format_time, print_json, print_table, warn
from tunepool.store.errors import StoreError
from tunepool.text import printable

if TYPE_CHECKING:
    from tunepool.reports.measured import Measured

# As with diff(1), the exit status 1 is kept for differences.
_CANNOT_COMPARE = 2
_PLACE = ["kernel", "model", "key"]


def diff(
    old: Annotated[
        Path, typer.Argument(help="A store's folder, an archive, a table, or a file of tunepool.export.to_json.")
    ],
    new: Annotated[Path, typer.Argument(help="The same, after the change.")],
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if a winner is more than this much slower or is gone, or a config has gone bad.",
        ),
    ] = None,
    old_triton: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Take only this Triton's results from OLD, such as 3.6.")
    ] = None,
    new_triton: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Take only this Triton's results from NEW.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two stores or exports: slower winners, changed picks and new failures. Neither is changed."""
    # The other commands should not wait for these imports.
    from tunepool.reports import differences, differences_json
    from tunepool.reports.any_results import JSON_EXPORT

    if fail_above is not None and not 0 <= fail_above < math.inf:
        fail("--fail-above must be a number of percent, 0 or more", USAGE_ERROR)
    before = _read(old, old_triton)
    after = _read(new, new_triton)
    if (before[0].front_end == JSON_EXPORT) != (after[0].front_end == JSON_EXPORT):
        fail("a file of tunepool.export.to_json has no keys, so it can only be compared with another", _CANNOT_COMPARE)
    found = differences_json.as_json(differences.compare(before, after), fail_above)
    if as_json:
        print_json(found)
    else:
        _print_differences(found)
        _print_summary(found)
    if not found["matched"]:
        warn(printable(f"no key is on both sides. OLD has results for {_models(before)}, and NEW for {_models(after)}"))
    gate = found["gate"]
    if gate and not gate["passed"]:
        status = _CANNOT_COMPARE if gate["reasons"] == [differences_json.NO_TIMES] else 1
        fail(f"the gate has failed: {'; '.join(gate['reasons'])}", status)


def _read(path: Path, triton: str | None) -> "list[Measured]":
    """Return the results of one side, or exit if it has none."""
    from tunepool.reports.any_results import read_results

    try:
        results = read_results(path, lambda text: warn(printable(text)))
    except (StoreError, ValueError) as error:
        fail(printable(str(error)), _CANNOT_COMPARE)
    if not results:
        fail(printable(f"{path} has no results"), _CANNOT_COMPARE)
    if triton is None:
        return results
    chosen = [result for result in results if re.match(rf"{re.escape(triton)}\b", result.problem.triton)]
    if not chosen:
        versions = sorted({result.problem.triton or "an unknown version" for result in results})
        fail(printable(f"{path} has no results of Triton {triton}, only of {', '.join(versions)}"), _CANNOT_COMPARE)
    return chosen


def _models(results: "list[Measured]") -> str:
    return ", ".join(sorted({result.problem.model or "no GPU" for result in results}))


def _print_differences(found: dict[str, Any]) -> None:
    _print_section(
        f"Winners that are more than {found['listed_above_percent']:g}% slower",
        ["old us", "new us", "change", ""],
        [
            [*_place(pair), *_times(pair), "" if pair["is_certain"] else "too few samples to tell"]
            for pair in found["slower"]
        ],
    )
    _print_section(
        "Changed picks",
        ["old us", "new us", "change", "old pick now"],
        [[*_place(pair), *_times(pair), format_time(pair["old_pick_now_us"])] for pair in found["changed"]],
        ["\n".join(_pick(side, pair) for side in ("old", "new")) for pair in found["changed"]],
    )
    _print_failures(found["new_failures"])
    for side in ("old", "new"):
        rows = [[*_place(result), format_time(result["time_us"])] for result in found[f"only_{side}"]]
        _print_section(f"Only in {side.upper()}", ["us"], rows)


def _print_failures(failures: list[dict[str, Any]]) -> None:
    """Print one row for each config and status, however many keys it has failed on."""
    groups = defaultdict(list)
    for each in failures:
        kernel, model, _ = _place(each)
        groups[kernel, model, each["is_audit"], each["status"], each["before"], each["config"]].append(each)
    rows = []
    for (kernel, model, is_audit, status, before, config), group in groups.items():
        key = f"audit of {group[0]['key']}" if is_audit else group[0]["key"]
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        rows.append([kernel, model, key + others, before or "unknown", status, config])
    details = [group[0]["detail"].strip().partition("\n")[0] for group in groups.values()]
    _print_section("New failures", ["before", "now", "config"], rows, details)


def _print_section(title: str, headings: list[str], rows: list[list[str]], notes: Sequence[str] = ()) -> None:
    if rows:
        typer.echo(f"{title}:")
        print_table([*_PLACE, *headings], rows, notes)
        typer.echo()


def _print_summary(found: dict[str, Any]) -> None:
    typer.echo(
        f"Keys: {found['matched']} on both sides, {len(found['only_old'])} only in OLD, "
        f"{len(found['only_new'])} only in NEW."
    )
    if found["timed"]:
        typer.echo(
            f"Times: {found['timed']} compared, {len(found['slower'])} slower and {len(found['faster'])} faster by "
            f"more than {found['listed_above_percent']:g}%, {found['mean_slower_percent']:+.1f}% on average."
        )
    typer.echo(f"Changed picks: {len(found['changed'])}. New failures: {len(found['new_failures'])}.")
    if found["same_samples"]:
        typer.echo(f"Not timed again, since both sides have the same samples: {found['same_samples']}.")
    superseded = found["superseded"]
    if any(superseded.values()):
        typer.echo(f"Left out for later results: {superseded['old']} in OLD, {superseded['new']} in NEW.")
    if found["gate"] and found["gate"]["passed"]:
        typer.echo("The gate has passed.")


def _place(entry: dict[str, Any]) -> list[str]:
    return [".".join(filter(None, [entry["module"], entry["name"]])), entry["model"], entry["key"]]


def _pick(side: str, pair: dict[str, Any]) -> str:
    return printable(f"{side}: {pair[side]['config'] or 'no winner'}")


def _times(pair: dict[str, Any]) -> list[str]:
    change = "" if pair["slower_percent"] is None else f"{pair['slower_percent']:+.1f}%"
    return [format_time(pair["old"]["time_us"]), format_time(pair["new"]["time_us"]), change]
