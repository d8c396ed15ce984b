"""An audit's reports become a summary, its JSON and its JUnit file."""

import itertools
import json
import random
import re
from xml.etree import ElementTree

import pytest

from tunepool.audit.accepted import acceptances
from tunepool.audit.findings import Cause, ConfigReport, LaunchReport, judge
from tunepool.audit.folder import AuditFolder
from tunepool.audit.in_common import in_common
from tunepool.audit.junit import junit_of
from tunepool.audit.plan import Plan
from tunepool.audit.summary import Summary
from tunepool.audit.text import summary_lines
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Outcome, Status
from tunepool.recordings.callers import Caller
from tunepool.runtime.triton.targets import targets_named

SPACE = [{"BM": m, "BN": n, "warps": w} for m, n, w in itertools.product((32, 64, 128, 256), (32, 64, 128), (4, 8))]


def report(name, causes, detail="why", **fields):
    """Return a launch's report, in which the configs BLOCK = 1, 2, ... have these causes."""
    configs = [
        ConfigReport(f"trial{block}", f"BLOCK: {block}", {"BLOCK": block}, Cause(cause), detail * (cause != "passed"))
        for block, cause in enumerate(causes, 1)
    ]
    defaults = {"kernel": "kernel", "module": "lib", "gpu": "H100", "caller": Caller(f"test_{name}", "lib.py:3")}
    return LaunchReport(id=name, launch=name, configs=configs, **defaults | fields)


def summary_of(*reports, accept=()):
    return Summary(reports, lambda module, kernel: acceptances(list(accept)))


@pytest.mark.parametrize(
    ("is_bad", "expected"),
    [
        (lambda c: c["warps"] == 8, "They all have warps = 8, and no sound config does."),
        (lambda c: c["BM"] > 64, "They all have BM >= 128, and no sound config does."),
        (lambda c: c["BM"] < 128 and c["BN"] == 64, "They all have BN = 64 and BM <= 64, and no sound config does."),
        (lambda c: c["BM"] in (32, 256), "They all have BM = 32 or 256, and no sound config does."),
        (lambda c: c["BM"] == c["BN"], "They all have BM <= 128, but that is also true of 12 of the 18 sound configs."),
    ],
)
def test_what_bad_configs_have_in_common(is_bad, expected):
    assert in_common(list(filter(is_bad, SPACE)), list(itertools.filterfalse(is_bad, SPACE))) == expected


@pytest.mark.parametrize("seed", range(50))
def test_the_sentence_is_true_of_any_configs(seed):
    rng = random.Random(seed)
    configs = rng.sample(SPACE, rng.randint(2, 10))
    count = rng.randint(1, len(configs) - 1)
    bad, sound = configs[:count], configs[count:]
    sentence = in_common(bad, sound)
    tests = [
        f"{name} in ({values.replace(' or ', ',')},)" if relation == "=" else f"{name} {relation} {values}"
        for name, relation, values in re.findall(r"(\w+) ([<>]?=) (\d+(?: or \d+)*)", sentence)
    ]

    def fits(config):
        return all(eval(test, dict(config)) for test in tests)

    assert all(map(fits, bad))
    others = re.search(r"also true of (\d+)", sentence)
    assert sum(map(fits, sound)) == (int(others[1]) if others else 0 if tests else len(sound))


@pytest.mark.parametrize(
    ("status", "exceptions", "beside_a_pass", "alone", "alone_for_another_gpu"),
    [
        ("compile_error", ("CompileTimeAssertionFailure",), "refused", "refused", "refused"),
        ("compile_error", ("PTXASError", "CalledProcessError"), "refused", "refused", "refused"),
        ("compile_error", ("CompilationError", "ValueError"), "compile_error", "compile_error", "refused"),
        ("compile_error", ("RuntimeError",), "compile_crash", "compile_crash", "compile_crash"),
        ("too_large", ("OutOfResources",), "too_large", "too_large", "too_large"),
        ("error", ("HookFailed", "KeyError"), "error", "unchecked", "refused"),
        ("error", ("HookFailed", "ImportError"), "unchecked", "unchecked", "unchecked"),
        ("error", (), "unchecked", "unchecked", "unchecked"),
        ("out_of_memory", ("OutOfMemoryError",), "unchecked", "unchecked", "unchecked"),
    ],
)
def test_the_cause_of_a_failure(status, exceptions, beside_a_pass, alone, alone_for_another_gpu):
    failed = {0: Outcome(Status(status), exceptions=exceptions)}
    assert judge(failed | {1: Outcome(Status.OK)}, True, False)[0][0] == beside_a_pass
    assert judge(failed, True, False)[0][0] == alone
    assert judge(failed, False, True)[0][0] == alone_for_another_gpu


def test_findings_are_grouped_by_kernel_and_cause():
    summary = summary_of(
        report("even", ["passed", "passed", "passed", "too_large"]),
        report("ragged", ["passed", "passed", "wrong_result", "too_large"]),
        report("odd", ["passed", "wrong_result", "wrong_result", "too_large"]),
        report("other", ["crashed"], kernel="plain"),
    )
    wrong, crashed = summary.as_json()["findings"]
    assert wrong["configs"] == [{"BLOCK": 3}, {"BLOCK": 2}]
    assert wrong["tests"] == ["test_ragged", "test_odd"]
    assert wrong["in_common"] == "They all have BLOCK >= 2, and no sound config does."
    assert (crashed["kernel"], crashed["cause"], crashed["in_common"]) == ("plain", "crashed", "")
    text = "\n".join(summary_lines(summary))
    assert "wrong_result (wrong results) in 2 of 4 configs, on 2 of 3 launches" in text
    assert "Listed: lib.kernel on H100: too_large" in text
    assert text.endswith("4 launches of 2 kernels audited, 10 pairs of config and launch checked in 0.0 s: 2 findings.")


def test_configs_that_do_not_fit_are_reported_and_do_not_fail():
    summary = summary_of(report("large", ["too_large", "refused"], gpu="sm_86", is_compile_only=True))
    assert not summary.fails
    assert summary.as_json()["nothing_fits"] == ["large"]
    assert "NOTHING FITS: lib.kernel, on 1 launch: no config compiles and fits on sm_86" in summary_lines(summary)


@pytest.mark.parametrize(
    ("accept", "failing"),
    [
        (["crashed"], [("varies", 1)]),
        (["crashed", "varies"], []),
        (["varies", {"cause": "crashed", "config": {"BLOCK": 2}}], [("crashed", 3)]),
        (["varies", {"cause": "crashed", "config": {"OTHER": 2}}], [("crashed", 2), ("crashed", 3)]),
    ],
)
def test_only_what_is_accepted_does_not_fail(accept, failing):
    summary = summary_of(report("one", ["varies", "crashed", "crashed", "passed"]), accept=accept)
    groups = [group for group in summary.groups if group.fails]
    assert [(group.cause, each.values["BLOCK"]) for group in groups for each in group.configs] == failing
    assert summary.fails == bool(failing)


@pytest.mark.parametrize(
    "entries", ["varies", ["passed"], ["oob"], [{"config": {}}], [{"cause": "varies", "B": 1}], [1]]
)
def test_a_malformed_acceptance_is_refused(entries):
    with pytest.raises((TypeError, ValueError), match="accept"):
        acceptances(entries)


def test_junit_has_a_case_for_each_launch_and_holds_any_text():
    summary = summary_of(
        report("<sound>", ["passed", "too_large"]),
        report("bad", ["passed", "crashed"], detail="\x1b[0m ]]> &\udc80"),
        report("accepted", ["varies"]),
        report("left", [], not_audited="--max-launches is 3"),
        report("lost", [], not_audited="the pool cannot be used", has_failed=True),
        accept=["varies"],
    )
    suite = ElementTree.fromstring(junit_of(summary)).find("testsuite")
    assert [suite.get(total) for total in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "1"]
    assert {case.get("name"): [each.tag for each in case] for case in suite} == {
        "<sound>": ["system-out"],
        "bad": ["failure"],
        "accepted": ["system-out"],
        "left": ["skipped"],
        "lost": ["error"],
    }
    assert "test_bad" in suite.find("testcase/failure").text
    assert json.loads(json.dumps(summary.as_json()))["counts"]["accepted"] == 1


def test_processes_share_the_limit_and_one_report_for_each_launch(tmp_path):
    one, other = AuditFolder(tmp_path), AuditFolder(tmp_path)
    one.create(Plan())
    admitted = [folder.admits("kernel", launch, 2) for folder, launch in zip([one, other] * 2, "abca", strict=True)]
    assert admitted == [True, True, False, True]
    assert one.admits("another kernel", "c", 2)
    for folder, causes in [(one, ["passed"]), (other, ["varies"]), (one, ["passed"])]:
        folder.add(report("launch", causes, detail="\udc80"))
    assert other.reports() == [report("launch", ["varies"], detail="\udc80")]


def test_targets_are_named_as_nvcc_names_them():
    assert [target.arch for target in targets_named("sm_80, SM_90a,sm_90")] == [80, 90]
    with pytest.raises(BadValue, match=r"'a100' is no GPU.*sm_80"):
        targets_named("sm_80,a100")
