"""An audit's summary can be written as JUnit XML, with a test case for each launch."""

from collections import defaultdict
from xml.etree import ElementTree

from tunepool.audit.findings import LaunchReport
from tunepool.audit.summary import Summary
from tunepool.audit.text import headline
from tunepool.text import printable


def junit_of(summary: Summary) -> bytes:
    """Return the contents of the JUnit file. Control characters are escaped, since XML cannot hold them."""
    failures: defaultdict[str, list[str]] = defaultdict(list)  # the lines of each launch's findings, by its id
    notes: defaultdict[str, list[str]] = defaultdict(list)  # and of all else that is said about its configs
    for group in summary.groups:
        for launch, configs in group.launches:
            lines = (failures if group.fails else notes)[launch.id]
            lines += [headline(group), *filter(None, [group.in_common, launch.caller.test, launch.caller.site])]
            for config in configs:
                lines += [f"  {config.config}", *(f"    {line}" for line in config.detail.splitlines())]

    suite = ElementTree.Element("testsuite", name="tunepool audit")
    for report in summary.reports:
        case = ElementTree.SubElement(suite, "testcase", {name: printable(text) for name, text in _attributes(report)})
        if report.not_audited:
            tag = "error" if report.has_failed else "skipped"
            ElementTree.SubElement(case, tag, message=printable(report.not_audited))
        if report.id in failures:
            failure = ElementTree.SubElement(case, "failure", message=printable(failures[report.id][0]))
            failure.text = "\n".join(map(printable, failures[report.id]))
        if report.id in notes:
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, notes[report.id]))
    suite.set("tests", str(len(summary.reports)))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    contents: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return contents


def _attributes(report: LaunchReport) -> list[tuple[str, str]]:
    name = f"{report.launch}, compiled for {report.gpu}" if report.is_compile_only else report.launch
    return [
        ("classname", f"{report.module}.{report.kernel}"),
        ("name", name),
        ("time", f"{report.ended - report.began:.3f}"),
    ]
