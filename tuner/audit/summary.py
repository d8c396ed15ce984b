"""A `Summary` groups the reports of an audit's launches by kernel and cause."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tunepool.audit.accepted import Acceptance
from tunepool.audit.findings import Cause, ConfigReport, LaunchReport
from tunepool.audit.in_common import Values, in_common

KIND = "tunepool.audit"
FORMAT = 1


@dataclass
class Group:
    """A group is the configs of one kernel that have the same cause on one GPU, with the launches that show it."""

    cause: Cause
    is_accepted: bool
    launches: list[tuple[LaunchReport, list[ConfigReport]]]
    launches_audited: int  # of the kernel, on that GPU
    repro: str = ""  # the script that shows it, if one has been written

    @property
    def first(self) -> LaunchReport:
        return self.launches[0][0]

    @property
    def fails(self) -> bool:
        return self.cause.is_a_finding and not self.is_accepted

    @property
    def configs(self) -> list[ConfigReport]:
        """Return each config once, as it was on the first launch that shows it."""
        return _distinct(config for _, configs in self.launches for config in configs)

    @property
    def configs_audited(self) -> int:
        return len(_distinct(config for launch, _ in self.launches for config in launch.configs))

    @property
    def in_common(self) -> str:
        """Return a sentence on what sets these configs apart from those that are sound on all of these launches."""
        if self.configs_audited == 1:
            return ""
        if self.cause is Cause.DISAGREEMENT:
            return f"Either side may be right. On one side: {in_common(*self._two_sides(), others='other')}"
        sound = self._always_sound()
        if not sound and any(launch.sound for launch, _ in self.launches):
            return "Some configs are sound on one of these launches, but none is on all."
        if not sound and not self.cause.is_a_finding:
            return ""
        return in_common([config.values for config in self.configs], sound)

    def _two_sides(self) -> tuple[list[Values], list[Values]]:
        """Return the configs that agree with the first on the first launch, and the others."""
        _, configs = self.launches[0]
        one: list[Values] = [config.values for config in configs if config.detail == configs[0].detail]
        return one, [config.values for config in configs if config.values not in one]

    def _always_sound(self) -> list[Values]:
        everything = [config for launch, _ in self.launches for config in launch.configs]
        bad = {repr(config.values) for config in everything if config.cause.is_a_finding or config.cause is self.cause}
        passed = _distinct(config for config in everything if config.cause is Cause.PASSED)
        return [config.values for config in passed if repr(config.values) not in bad]


class Summary:
    """A summary is the result of a whole audit."""

    def __init__(self, reports: Sequence[LaunchReport], accepted_for: Callable[[str, str], list[Acceptance]]) -> None:
        """Group the reports. `accepted_for` is given a kernel's module and name."""
        self.reports = reports
        self.audited = [report for report in reports if not report.not_audited and not report.is_compile_only]
        self.not_audited = [report for report in reports if report.not_audited]
        self.groups: list[Group] = []
        by_kernel = defaultdict(list)
        for report in reports:
            if not report.not_audited:
                by_kernel[report.module, report.kernel, report.gpu].append(report)
        for (module, kernel, _), launches in by_kernel.items():
            self.groups += _groups_of(launches, accepted_for(module, kernel))
        self.groups.sort(key=lambda group: (not group.cause.is_a_finding, group.is_accepted))

    @property
    def findings(self) -> list[Group]:
        """Return the groups that are findings, the accepted ones among them."""
        return [group for group in self.groups if group.cause.is_a_finding]

    @property
    def fails(self) -> bool:
        return any(group.fails for group in self.groups)

    @property
    def nothing_fits(self) -> list[LaunchReport]:
        """Return the launches whose every config is too large for its GPU, or is refused."""
        return [report for report in self.reports if report.nothing_fits]

    @property
    def partly_checked(self) -> list[LaunchReport]:
        """Return the launches on which a config has passed without one of the checks."""
        return [report for report in self.audited if report.gap]

    @property
    def counts(self) -> dict[str, Any]:
        """Return the totals. A pair is one config on one launch, and counts only if this audit has launched it."""
        fresh = [report for report in self.audited if not report.remembered]
        return {
            "kernels": len({(report.module, report.kernel) for report in self.audited}),
            "launches": len(self.audited),
            "remembered": len(self.audited) - len(fresh),
            "partly_checked": len(self.partly_checked),
            "not_audited": len(self.not_audited),
            "pairs": sum(config.cause.was_launched for report in fresh for config in report.configs),
            "unchecked": sum(config.cause is Cause.UNCHECKED for report in fresh for config in report.configs),
            "seconds": _covered_seconds(fresh),
            "findings": sum(group.fails for group in self.groups),
            "accepted": sum(group.is_accepted for group in self.groups),
        }

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "kind": KIND,
            "format": FORMAT,
            "counts": self.counts,
            "findings": [_group_as_json(group) for group in self.findings],
            "nothing_fits": [report.id for report in self.nothing_fits],
            "launches": [_launch_as_json(report) for report in self.reports],
        }


def _groups_of(launches: list[LaunchReport], accepted: list[Acceptance]) -> list[Group]:
    """Group the configs that have not passed on these launches, which are of one kernel and GPU."""
    groups: dict[tuple[Cause, bool], Group] = {}
    for launch in launches:
        found = defaultdict(list)
        for config in launch.configs:
            if config.cause is not Cause.PASSED:
                is_accepted = any(acceptance.covers(config) for acceptance in accepted)
                found[config.cause, is_accepted].append(config)
        for (cause, is_accepted), configs in found.items():
            group = groups.setdefault((cause, is_accepted), Group(cause, is_accepted, [], len(launches)))
            group.launches.append((launch, configs))
    return list(groups.values())


def _launch_as_json(report: LaunchReport) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(report)
    del fields["superseded"]  # it only tells which kept inputs to delete
    return fields


def _group_as_json(group: Group) -> dict[str, Any]:
    return {
        "kernel": group.first.kernel,
        "module": group.first.module,
        "gpu": group.first.gpu,
        "cause": group.cause.value,
        "accepted": group.is_accepted,
        "configs": [config.values for config in group.configs],
        "in_common": group.in_common,
        "repro": group.repro or None,
        "launches": [launch.id for launch, _ in group.launches],
        "tests": list(dict.fromkeys(launch.caller.test for launch, _ in group.launches if launch.caller.test)),
    }


def _distinct(configs: Iterable[ConfigReport]) -> list[ConfigReport]:
    by_values: dict[str, ConfigReport] = {}
    for config in configs:
        by_values.setdefault(repr(config.values), config)
    return list(by_values.values())


def _covered_seconds(reports: Iterable[LaunchReport]) -> float:
    """Return for how long at least one of these audits was under way."""
    seconds = 0.0
    covered_until = 0.0
    for report in sorted(reports, key=lambda report: report.began):
        seconds += max(0, report.ended - max(report.began, covered_until))
        covered_until = max(covered_until, report.ended)
    return seconds
