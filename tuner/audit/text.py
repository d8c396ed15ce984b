"""These functions write an audit's summary for people, as lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tunepool.audit.findings import Cause, LaunchReport
from tunepool.audit.summary import Group, Summary
from tunepool.protocol.types import SHORT_ID_LENGTH
from tunepool.text import counted

_MOST_CONFIGS = 8
_MOST_LAUNCHES = 3
_MOST_DETAIL_LINES = 6
_MEANINGS = {
    Cause.WRONG_RESULT: "wrong results",
    Cause.VARIES: "outputs that vary from launch to launch",
    Cause.DISAGREEMENT: "outputs that differ, where either side may be right",
    Cause.OUT_OF_BOUNDS: "a read or write out of bounds",
    Cause.CRASHED: "a crash",
    Cause.TIMEOUT: "a launch that does not end",
    Cause.ERROR: "a launch that raises",
    Cause.COMPILE_CRASH: "a crash of the compiler",
    Cause.COMPILE_ERROR: "a compile error that Triton's autotuner does not skip",
    Cause.TOO_LARGE: "too large for the GPU",
    Cause.REFUSED: "refused by a static assertion or by the compiler",
    Cause.COMPILE_TIMEOUT: "not compiled in time",
    Cause.UNCHECKED: "could not be checked",
}


def summary_lines(summary: Summary) -> Iterator[str]:
    """Yield the summary. The findings and the totals come last, where a terminal still shows them."""
    for group in summary.groups:
        if not group.cause.is_a_finding:
            yield from _group_lines(group, most_launches=1 if group.cause is Cause.UNCHECKED else 0)
    yield from _by_kernel("NOTHING FITS", [(launch, _why_nothing_fits(launch)) for launch in summary.nothing_fits])
    yield from _by_kernel("Partly checked", [(launch, launch.gap) for launch in summary.partly_checked])
    yield from _by_kernel("Not audited", [(launch, launch.not_audited) for launch in summary.not_audited])
    for group in reversed(summary.findings):
        yield from _group_lines(group, _MOST_LAUNCHES)
    yield _totals(summary)


def headline(group: Group) -> str:
    """Return one line with a group's kernel, its cause, and how many configs and launches show it."""
    first = group.first
    if group.fails:
        prefix = "FINDING"
    elif group.is_accepted:
        prefix = "Accepted"
    else:
        prefix = "Listed"
    configs = f"{len(group.configs)} of {counted(group.configs_audited, 'config')}"
    launches = f"{len(group.launches)} of {counted(group.launches_audited, 'launch', 'es')}"
    cause = f"{group.cause.value} ({_MEANINGS[group.cause]})"
    return f"{prefix}: {first.module}.{first.kernel} on {first.gpu}: {cause} in {configs}, on {launches}"


def _group_lines(group: Group, most_launches: int) -> Iterator[str]:
    yield headline(group)
    if group.in_common:
        yield f"  {group.in_common}"
    if group.configs_audited > 1:
        yield from _at_most(_MOST_CONFIGS, [f"    {config.config}" for config in group.configs])
    for launch, configs in group.launches[:most_launches]:
        yield from _launch_lines(launch)
        ids = f"result {launch.id[:SHORT_ID_LENGTH]}, trial {configs[0].trial[:SHORT_ID_LENGTH]}"
        yield f"    {configs[0].config} ({ids}):"
        yield from _at_most(_MOST_DETAIL_LINES, [f"      {line}" for line in configs[0].detail.splitlines()])
    if 0 < most_launches < len(group.launches):
        yield f"  and {counted(len(group.launches) - most_launches, 'more launch', 'es')}"
    if group.repro:
        yield f"  reproducer: {group.repro}"
    yield ""


def _launch_lines(launch: LaunchReport) -> Iterator[str]:
    yield f"  launch: {launch.launch}"
    if launch.caller.test:
        yield f"    test: {launch.caller.test}"
    if launch.caller.site:
        yield f"    from: {launch.caller.site}"


def _why_nothing_fits(launch: LaunchReport) -> str:
    last_lines = launch.configs[0].detail.splitlines()[-_MOST_DETAIL_LINES:]  # a compiler's message ends with the cause
    return "\n".join([f"no config compiles and fits on {launch.gpu}", *last_lines])


def _by_kernel(heading: str, reasons: Iterable[tuple[LaunchReport, str]]) -> Iterator[str]:
    """Yield the launches that have the same kernel and reason together, with the first as an example."""
    groups = defaultdict(list)
    for launch, reason in reasons:
        groups[launch.module, launch.kernel, reason].append(launch)
    for (module, kernel, reason), launches in groups.items():
        first_line, *others = reason.splitlines()
        yield f"{heading}: {module}.{kernel}, on {counted(len(launches), 'launch', 'es')}: {first_line}"
        yield from (f"  {line}" for line in others)
        yield from _launch_lines(launches[0])
        yield ""


def _at_most(count: int, lines: Sequence[str]) -> Iterator[str]:
    yield from lines[:count]
    if len(lines) > count:
        yield f"    and {len(lines) - count} more"


def _totals(summary: Summary) -> str:
    if not summary.reports:
        return "No launch of a Triton kernel was seen, so nothing has been audited."
    counts = summary.counts
    parts = [f"{counted(counts['launches'], 'launch', 'es')} of {counted(counts['kernels'], 'kernel')} audited"]
    if counts["remembered"]:
        parts[0] += f" ({counts['remembered']:,} unchanged since an earlier audit)"
    if counts["partly_checked"]:
        parts.append(f"{counts['partly_checked']:,} of them only partly")
    if counts["not_audited"]:
        parts.append(f"{counts['not_audited']:,} not audited")
    parts.append(f"{counted(counts['pairs'], 'pair')} of config and launch checked in {counts['seconds']:.1f} s")
    if counts["unchecked"]:
        parts.append(f"{counts['unchecked']:,} more that could not be checked")
    targets = dict.fromkeys(report.gpu for report in summary.reports if report.is_compile_only)
    if targets:
        parts.append(f"also compiled for {' '.join(targets)}")
    findings = counted(counts["findings"], "finding") if counts["findings"] else "no findings"
    if counts["accepted"]:
        findings += f", and {counts['accepted']} accepted"
    return f"{', '.join(parts)}: {findings}."
