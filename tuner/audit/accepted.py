"""A settings file can accept findings that are known, so that they do not fail an audit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunepool.audit.findings import Cause, ConfigReport

_CAUSES = [cause.value for cause in Cause if cause.is_a_finding]
_EXAMPLE = '["varies", { cause = "out_of_bounds", config = { BLOCK = 256 } }]'


@dataclass(frozen=True)
class Acceptance:
    """An acceptance is one entry of `accept`. It covers the configs that have these values, and so by default all."""

    cause: Cause
    config: Mapping[str, Any] = field(default_factory=dict)

    def covers(self, finding: ConfigReport) -> bool:
        return finding.cause is self.cause and all(
            name in finding.values and finding.values[name] == value for name, value in self.config.items()
        )


def acceptances(entries: object) -> list[Acceptance]:
    """Return the entries of a table's `accept`. Raise if they are malformed."""
    if not isinstance(entries, list):
        raise TypeError(f"accept must be a list, such as {_EXAMPLE}, not {entries!r}")
    return [_acceptance({"cause": entry} if isinstance(entry, str) else entry) for entry in entries]


def _acceptance(entry: object) -> Acceptance:
    if (
        not isinstance(entry, dict)
        or entry.keys() - {"cause", "config"}
        or not isinstance(entry.get("config", {}), dict)
    ):
        raise TypeError(
            f"an entry of accept must be a cause, or a cause with a config, as in {_EXAMPLE}, not {entry!r}"
        )
    if entry.get("cause") not in _CAUSES:
        raise ValueError(f"accept names the cause {entry.get('cause')!r}. There are: {', '.join(_CAUSES)}")
    return Acceptance(Cause(entry["cause"]), entry.get("config", {}))
