"""`tunepool audit` and the processes of its command exchange the plan and the reports through a temporary folder.

plan.json               what the command line has asked for
reports/<id>-<n>.json   one `LaunchReport`, from the first process that has made that launch
launches/<kernel>/<id>  an empty file for each launch that counts towards the kernel's limit
"""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from tunepool.audit.findings import LaunchReport
from tunepool.audit.plan import Plan
from tunepool.protocol.types import digest
from tunepool.runtime.host.files import Lock


class AuditFolder:
    """An AuditFolder holds an audit's plan and reports. Many processes may use it at once, and may be killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._plan = path / "plan.json"
        self._reports = path / "reports"

    def create(self, plan: Plan) -> None:
        self._reports.mkdir()
        self._plan.write_bytes(msgspec.json.encode(plan))

    def plan(self) -> Plan:
        return msgspec.json.decode(self._plan.read_bytes(), type=Plan)

    def admits(self, kernel: str, launch: str, limit: int | None) -> bool:
        """Return whether this launch is among the first `limit` distinct launches of its kernel, in all processes."""
        if limit is None:
            return True
        folder = self.path / "launches" / digest(kernel)
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder.with_suffix(".lock")):
            if len(os.listdir(folder)) < limit:
                (folder / launch).touch()
            return (folder / launch).exists()

    def add(self, report: LaunchReport) -> None:
        """Save a report, unless the launch has one already that says as much."""
        path = self._reports / f"{report.id}-{report.strength}.json"
        with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
            json.dump(msgspec.to_builtins(report), draft)  # msgspec's encoder refuses a path's lone surrogates
            draft.flush()
            os.link(draft.name, path)

    def reports(self) -> list[LaunchReport]:
        """Return one report for each launch, in the order in which their audits began."""
        found = [msgspec.convert(json.loads(path.read_bytes()), LaunchReport) for path in self._reports.iterdir()]
        return without_repeats(found)


def without_repeats(reports: list[LaunchReport]) -> list[LaunchReport]:
    """Return each launch's report of the highest `strength`, in the order in which their audits began."""
    by_id: dict[str, LaunchReport] = {}
    for report in sorted(reports, key=lambda report: (-report.strength, report.remembered, report.began)):
        by_id.setdefault(report.id, report)
    return sorted(by_id.values(), key=lambda report: report.began)
