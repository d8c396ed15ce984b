"""These tests cover the HTML report, and the command `tunepool report` that makes it from a JSON file or the store."""

import json
import math
import re
import shutil
import zipfile
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from results_by_hand import activity, failed, failed_case, needing, result, small_sweep, timed, triton_result
from stores_by_hand import add_audit
from support import contents, run_script, tunepool_command
from tunepool import export
from tunepool.protocol.types import Outcome, Problem, Resources, Status, digest
from tunepool.reports.cases import cases_of
from tunepool.reports.resource_plot import resource_plot
from tunepool.store.records import AutotunerDescription, Description, LaunchScope, Record, SaveRecord, SaveWinner
from tunepool.store.store import Store
from tunepool.store.winners import Winners

FORMAT_1 = Path(__file__).parents[1] / "data" / "export_format_1.json"


class Page(HTMLParser):
    """A Page parses a report, checks its tags and links, and finds elements in its sections."""

    def __init__(self, path):
        super().__init__()
        self._tree = TreeBuilder()
        self._open_tags = []
        self.feed(path.read_text("utf-8"))
        self.root = self._tree.close()
        ids = [each.get("id") for each in self.root.findall(".//*[@id]")]
        assert len(ids) == len(set(ids))
        assert {link.get("href")[1:] for link in self.root.iter("a")} <= set(ids)

    def handle_starttag(self, tag, attributes):
        if tag != "meta":
            self._open_tags.append(tag)
            self._tree.start(tag, dict(attributes))

    def handle_endtag(self, tag):
        assert self._open_tags.pop() == tag
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def find(self, section, path="."):
        return self.root.findall(f".//section[@id='{section}']/{path}")

    def text(self, section):
        return text_of(self.find(section)[0])

    def rows(self, section, table="table"):
        return [[text_of(cell) for cell in row] for row in self.find(section, f".//{table}//tr")]

    def kernels(self):
        """Return the heading of each kernel's section, with the rows of its winners."""
        sections = self.root.findall(".//section[@class='kernel']")
        return {text_of(each.find("h2")): self.rows(each.get("id"), "div[@class='winners']")[1:] for each in sections}


def text_of(element):
    """Return an element's text with single spaces, and with "x" for the multiplication sign."""
    return " ".join("".join(element.itertext()).replace("\N{MULTIPLICATION SIGN}", "x").split())


@pytest.fixture
def page_of(tmp_path):
    return lambda results: Page(export.to_html(results, tmp_path / "page.html"))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return Page(export.to_html(small_sweep(), tmp_path_factory.mktemp("page") / "page.html"))


def test_each_case_has_its_winner_and_gain_or_its_error(page):
    assert page.rows("winners")[1:] == [
        ["16", "10.00", "25.00", "2.50x", "64", "4", "4", "1", "majority"],
        ['[32, "causal"]', "20.00", "", "", "32", "4", "4", "2", "no"],
        ["größer", "Failed: the arguments did not fit", "0", "0", ""],
    ]
    assert "did not fit second line" in page.text("cases")


def test_the_winner_ranks_first_even_if_an_eliminated_config_has_a_lower_time(page):
    assert page.rows("cases", "table[@class='ranking']")[1:4] == [
        ["winner 1", "10.00", "1.00x", "8.00 to 12.00 µs", "5", "64", "4"],
        ["2", "9.90", "0.99x", "9.90 to 9.90 µs", "1", "64", "8"],
        ["baseline 3", "25.00", "2.50x", "24.00 to 26.00 µs", "3", "32", "4"],
    ]


def test_each_value_is_measured_against_the_winner_of_its_case(page):
    assert page.rows("effects")[1:] == [
        ["BLOCK", "32", "2.50x", "●"],
        ["64", "●", "1.50x"],
        ["256", "failed", "failed"],
        ["512", "untried", "failed"],
        ["warps", "4", "●", "●"],
        ["8", "1.00x", "untried"],
    ]
    assert ["4", "", "1.00x", "1.75x", "0/2"] in page.rows("cases", "table[@class='levels']")


def test_failures_are_grouped_across_cases(page):
    crashes, too_large = map(text_of, page.find("failures", "details"))
    assert crashes.startswith("2 crashed illegal access")
    assert 'Cases 16, [32, "causal"] In common' in crashes
    assert "In commonBLOCK=256 2 configs" in crashes
    assert too_large.startswith("1 too_large needs 300000 bytes")


def percent_of(element, attribute):
    return float(element.get(attribute).removesuffix("%"))


def test_each_config_is_plotted_at_its_time_and_resources_and_those_that_spill_are_marked(page_of):
    page = page_of(triton_result())
    points = {point.get("class"): point for point in page.find("resources", ".//g")}
    assert list(points) == ["point", "point spills baseline", "point winner"]
    title = "baseline: 40.00 µs BLOCK=256 255 registers, 100 spills, 128 KiB shared, 6.25% occupancy"
    assert text_of(points["point spills baseline"]) == title

    # Each of the winner's values is also a tick of its axis.
    labels = page.find("resources", ".//svg/text[@dy='16']")
    for circle, value in zip(points["point winner"].findall("circle"), ["128", "0", "64", "25%"], strict=True):
        assert [label.text for label in labels if label.get("x") == circle.get("cx")] == [value]
    times = {label.text: percent_of(label, "y") for label in page.find("resources", ".//svg/text[@dy='4']")}
    heights = [percent_of(point.find("circle"), "cy") for point in points.values()]
    assert heights == [times["20"], times["40"], times["10"]]
    assert times["40"] < times["20"] < times["10"]

    assert "The winner has 128 registers, no spills, 64 KiB shared, 25% occupancy." in page.text("resources")
    assert "1 of 3 configs spills, at best 4.00x the winner's time." in page.text("resources")


def test_the_ranking_has_each_configs_resources(page_of):
    page = page_of(triton_result())
    assert [row[-4:] for row in page.rows("cases", "table[@class='ranking']")] == [
        ["Registers", "Spills", "Shared, KiB", "Occupancy"],
        ["128", "0", "64", "25%"],
        ["32", "0", "8", "100%"],
        ["255", "100", "128", "6.25%"],
    ]
    assert [tag.text for tag in page.find("cases", ".//span[@class='tag bad']")] == ["100"]


def test_results_without_resources_have_no_plot(page):
    assert not page.find("resources")


def test_a_json_export_makes_the_same_plot(tmp_path):
    tunepool_command(tmp_path, "report", export.to_json(triton_result(), tmp_path / "one.json"))
    assert (tmp_path / "one.html").read_bytes() == export.to_html(triton_result(), tmp_path / "direct").read_bytes()


def test_a_plot_of_too_many_configs_keeps_their_range_the_winner_and_the_baseline():
    trials = [needing(timed(n, 10 + n), 32, 0, 0, 1) for n in (7, *range(1000))]
    plot = resource_plot(*cases_of(result(*trials, baseline=4)), max_points=4)
    assert [point.trial.time_us for point in plot.points] == [1009, 675, 342, 10, 13, 17]
    assert plot.timed == 1001
    assert "Spills per thread" not in [panel.title for panel in plot.panels]


COUNTS = st.none() | st.integers(0, 300) | st.integers(0, 2**62)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(0, 1e18), COUNTS, COUNTS, COUNTS, st.floats(0, 1)), min_size=1, max_size=4))
def test_every_point_lies_within_a_panel_and_the_axis_of_time_has_a_few_ticks(values):
    trials = [needing(timed(index, time_us), *resources) for index, (time_us, *resources) in enumerate(values)]
    plot = resource_plot(*cases_of(result(*trials)), max_points=10)
    assert len(plot.points) == len(trials)
    for point in plot.points:
        assert 0 <= point.y <= 100
        assert all(any(panel.left < x < panel.left + panel.width for panel in plot.panels) for x in point.xs)
    assert 2 <= len(plot.time_ticks) <= 7


def test_a_device_keeps_its_lane_through_a_restart(page):
    names = [name.get("title") for name in page.find("timeline", "div/span[@title]")]
    lanes = page.find("timeline", "div/svg")
    bars = [[(bar.get("class"), bar.get("x"), bar.get("width")) for bar in lane] for lane in lanes]
    assert dict(zip(names, bars, strict=False)) == {
        "GPU-0": [
            ("load", "10.0%", "10.0%"),
            ("trial", "20.0%", "10.0%"),
            ("failure", "20.0%", "10.0%"),
            ("restart", "30.0%", "10.0%"),
            ("race", "40.0%", "40.0%"),
        ],
        "GPU-1": [("trial", "80.0%", "20.0%")],
        "compile-1": [("compile", "0.0%", "20.0%")],
    }
    assert re.findall(r"(\d+)% busy", page.text("timeline")) == ["60", "20", "20"]


@pytest.mark.parametrize(
    ("others", "sections"),
    [
        ({}, ["winners", "timeline", "resources", "effects", "cases", "failures"]),
        ({3: result(timed(1, 1))}, ["kernels", "timeline", "kernel-1"]),
    ],
)
def test_users_text_is_escaped_and_the_page_loads_nothing_else(page_of, tmp_path, others, sections):
    text = "\"'></title></svg><script>{{7*7}}&lt;\udc80\u202e"
    timeline = activity("trial", text, text, 0, 1, text, text), activity("compile", text, f"{text}2", 0, 1, text)
    trials = needing(timed({text: text}, 1), 32, 0, 0, 1), timed({text: [text]}, 2), failed({text: text}, text)
    case = result(*trials, name=text, gpu=text, timer=text, verified=text, timeline=timeline)
    page = page_of({text: case, 2: replace(failed_case(text), name=text, gpu=text)} | others)
    for section in sections:
        assert "\"'></title></svg><script>{{7*7}}&lt;\\udc80\\u202e" in page.text(section)
    source = (tmp_path / "page.html").read_text("utf-8")
    assert not re.search(r'<script|<link|src=|url\(|@import|href="[^#]', source)
    assert "default-src 'none'" in source


@pytest.mark.parametrize(
    ("results", "section", "expected"),
    [
        (result(timed(7, 3)), "winners", "matmul 3.00 7"),
        (result(timed({}, 0), timed({"a": 1}, 0), baseline=1), "cases", "2 within 5% of the winner"),
        (result(timed(1, 3), failed(2, ""), baseline=1), "winners", "3.00 crashed"),
        (result(timed(1, float("inf")), timed(2, 1)), "timeline", "No worker's activity"),
        (result(timed(1, 1), timeline=(activity("restart", "cpu:0", "w", 5, 4),)), "timeline", "1 restart"),
        ({1: failed_case("all failed", failed(1, "boom")), 2: failed_case("")}, "failures", "1 crashed boom"),
    ],
)
def test_results_with_little_to_show_still_make_a_page(page_of, results, section, expected):
    assert expected in page_of(results).text(section)


def test_a_large_search_makes_a_small_page_that_says_what_it_leaves_out(page_of, tmp_path):
    trials = [timed({"n": n}, 10 + n) for n in range(2100)] + [failed({"n": -n}, "boom") for n in range(1, 10)]
    timeline = [activity("trial", "GPU-0", "device", n / 100, (n + 0.5) / 100) for n in range(10_000)]
    timeline += [activity("compile", "host", f"compile-{n}", n, n + 1) for n in range(40)]
    page = page_of(result(*trials, baseline=2099, timeline=tuple(timeline)))
    assert "Showing 2,001 of 2,100 timed configs" in page.text("cases")
    assert "baseline 2,100" in page.text("cases")
    assert "Showing 16 of 2,109 values" in page.text("cases")
    assert "Showing 8 of 9 configs" in page.text("failures")
    for expected in ("10,000 trials", "50% busy", "share a bar", "8 compile workers with the fewest"):
        assert expected in page.text("timeline")
    assert len(page.find("timeline", ".//rect")) < 400
    assert (tmp_path / "page.html").stat().st_size < 1e6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_makes_the_same_page_from_a_file_that_an_editor_saved(tmp_path, encoding):
    path = export.to_json(small_sweep(), tmp_path / "sweep.v2.json")
    reformatted = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
    path.write_text(reformatted, encoding, newline="\r\n")
    assert tunepool_command(tmp_path, "report", path) == f"Wrote {tmp_path}/sweep.v2.html.\n"
    assert (tmp_path / "sweep.v2.html").read_bytes() == export.to_html(small_sweep(), tmp_path / "direct").read_bytes()


def test_format_1_is_read_without_torch(tmp_path):
    script = f"""
        import sys
        from tunepool.cli.app import app
        app(["report", {str(FORMAT_1)!r}, "-o", "page.html"], standalone_mode=False)
        print(sorted({{"torch", "triton"}} & sys.modules.keys()))
    """
    assert run_script(tmp_path, script)[0] == "Wrote page.html.\n[]\n"
    page = Page(tmp_path / "page.html")
    assert page.rows("winners")[1] == ["16", "10.00", "25.00", "2.50x", "64", "4", "4", "1", "majority"]
    assert "1 restart" in page.text("timeline")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"format":1', '"format":2', "has format 2, and this tunepool reads up to format 1"),
        ('"format":1', '"format":"1"', "damaged at .format"),
        ('"kind":"tunepool.export"', '"triton_version":"3.6.0"', "no file of tunepool.export.to_json"),
        ("]}]}", "", "damaged, or is no JSON file: Expecting"),
        ("ö", "\udcf6", "can't decode byte 0xf6"),
        ('"best":0', '"best":4', "best is trial 4, but there are 4 trials"),
        ('"time_us":25.0', '"time_us":NaN', "damaged at .cases[0].trials[1].time_us: Expected a finite number"),
        ('"time_us":25.0', '"time_us":"25"', "damaged at .cases[0].trials[1].time_us: Expected `float | null`, got"),
        ('"time_us":25.0', '"time_us":25.0,"occupancy":25', "damaged at .cases[0].trials[1].occupancy"),
        ('"time_us":25.0', '"time_us":25.0,"spills":-1', "damaged at .cases[0].trials[1].spills"),
        ('"gain":2.5', '"gain":Infinity', "damaged at .cases[0].gain: Expected a finite number"),
        ("[9.9]", r'["\udc80"]', "damaged at .cases[0].trials[2].samples_us[0]: Expected `float`, got `str`"),
        ('"too_large"', r'"\udc80"', "damaged at .cases[1].trials[3].status: Invalid enum value"),
        ('"doing":"race",', "", "damaged at .cases[0].timeline[4].doing: Field required"),
        ('"cases":', '"results":', "damaged at .cases: Field required"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, old, new, expected):
    path = tmp_path / "bad.json"
    path.write_text(FORMAT_1.read_text("utf-8").replace(old, new), "utf-8", "surrogateescape")
    assert expected in tunepool_command(tmp_path, "report", path, status=1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"timer":', r'"added later":1,"\udc80":2,"timer":', "16 10.00"),
        ('"time_us":10.0', '"time_us":10', "16 10.00"),
        ('"label":16', '"label":NaN', "nan 10.00"),
        ('"label":16', r'"label":"\udc80"', r"\udc80 10.00"),
    ],
)
def test_an_edited_file_is_read_if_its_known_fields_are_valid(tmp_path, old, new, expected):
    path = tmp_path / "edited.json"
    path.write_text(FORMAT_1.read_text("utf-8").replace(old, new), "utf-8")
    tunepool_command(tmp_path, "report", path)
    first_winner = Page(tmp_path / "edited.html").rows("winners")[1]
    assert " ".join(first_winner[:2]) == expected


def test_a_missing_file_is_named(tmp_path):
    assert "cannot read" in tunepool_command(tmp_path, "report", tmp_path / "absent.json", status=1)
    assert contents(tmp_path) == {}


def test_the_command_never_overwrites_its_input(tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path / "sweep.html")
    (tmp_path / "link").symlink_to(path)
    before = contents(tmp_path)
    for options in ([], ["-o", tmp_path / "link"], ["-o", tmp_path / "absent" / ".." / "sweep.html"]):
        assert "would overwrite" in tunepool_command(tmp_path, "report", path, *options, status=1)
    assert contents(tmp_path) == before


def test_each_kernel_and_gpu_has_its_own_parameters_effects_and_failures(page_of):
    shared = activity("load", "GPU-0", "device", 0, 1, "inputs")
    own = activity("trial", "GPU-0", "device", 1, 2, "TILE 8")
    crash = failed({"BLOCK": 256}, "boom")
    page = page_of(
        {
            "matmul (M=64)": result(timed({"BLOCK": 32}, 1), timed({"BLOCK": 64}, 2), crash, timeline=(shared,)),
            "scan: T=8": result(timed({"BLOCK": 128, "TILE": 8}, 7), crash, name="scan", timeline=(shared, own)),
            "matmul (M=64), launch 3": result(timed({"BLOCK": 64}, 3), timed({"BLOCK": 32}, 9)),
            "matmul M=128": replace(failed_case("no device"), gpu=""),
            "matmuls": result(timed({"BLOCK": 16}, 5), timed({"BLOCK": 8}, 10), baseline=1, gpu="L4"),
        }
    )
    assert page.kernels() == {
        "matmul NVIDIA H100 80GB HBM3": [
            ["M=64", "1.00", "32", "3", "1", "no"],
            ["M=64, launch 3", "3.00", "64", "2", "0", "no"],
            ["M=128", "Failed: no device", "0", "0", ""],
        ],
        "scan NVIDIA H100 80GB HBM3": [["T=8", "7.00", "128", "8", "2", "1", "no"]],
        "matmul L4": [["matmuls", "5.00", "10.00", "2.00x", "16", "2", "0", "no"]],
    }
    assert page.rows("kernels")[1] == ["matmul", "NVIDIA H100 80GB HBM3", "3", "1", "1.00 to 3.00", "", "5", "1"]
    assert page.rows("kernel-1", "table[@class='heat']")[1:] == [
        ["BLOCK", "32", "●", "3.00x"],
        ["64", "2.00x", "●"],
        ["256", "failed", "untried"],
    ]
    assert all("Failures by cause (1)" in page.text(section) for section in ("kernel-1", "kernel-2"))
    assert "gain" not in text_of(page.root.find(".//header"))
    bars = [text_of(bar) for bar in page.find("timeline", ".//rect")]
    assert bars == ["load: inputs (1 s)", "trial: scan TILE 8 (1 s)"]


def test_a_kernel_with_many_cases_leaves_room_for_the_others(page_of):
    results = {n: result(timed(1, 1), name="large") for n in range(200)}
    results |= {(kernel, n): result(timed(1, 1), name=f"small{kernel}") for kernel in range(70) for n in range(4)}
    page = page_of(results)
    assert sum(map(len, page.kernels().values())) == 480
    assert "Scroll the table for its 200 rows" in page.text("kernel-1")
    assert "Showing 20 of 200 cases" in page.text("kernel-1")
    assert len(page.find("kernel-71", ".//table[@class='ranking']")) == 4
    assert not page.find("timeline")


def store_result(
    home, name, key, times, *, model="H100", dtype="float16", module="ops", source="1" * 8, kind="autotune"
):
    """Store a result with a trial for each BLOCK in `times`. The first wins, and one without a time has crashed.

    `kind` is "autotune", "sweep", or "old" for a result without a description.
    """
    problem_id = digest(name, str(key), model, dtype, module, source, kind)
    problem = Problem(problem_id, name, str(key), model, kind, "3.6.0")
    changes = []
    for block, time_us in times.items():
        outcome = Outcome(Status.OK, samples=(time_us,)) if time_us else Outcome(Status.CRASHED, "boom")
        changes.append(SaveRecord(problem, Record(str(block), "" if time_us else "launch", f"BLOCK: {block}", outcome)))
    winner, winners_time = next(iter(times.items()))
    if winners_time:
        changes.append(SaveWinner(problem, "all", str(winner)))
        files = {"result.json": b'{"verified": "majority"}', "source.py": source.encode()}
        Winners(home, problem_id).publish(str(winner), files)
    store = Store(home, pytest.fail)
    store.apply(changes)
    if kind != "old":
        dtypes = {"a": f"torch.{dtype}", "b": f"torch.{dtype}", "index": "torch.int32"}
        autotuner = AutotunerDescription(module, source, "", dtypes, [], [], False, False, True, None)
        configs = {str(block): {"BLOCK": block} for block in times}
        with store.opened("write") as database:
            database.describe(problem, Description(key, configs, autotuner if kind == "autotune" else None))
    return problem


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    """Return a function that runs the command on the store `tmp_path`, from that folder, and reads its page."""
    monkeypatch.chdir(tmp_path)

    def report(*chosen):
        assert tunepool_command(tmp_path, "report", *chosen) == "Wrote tunepool-report.html.\n"
        return Page(tmp_path / "tunepool-report.html")

    return report


def test_stored_results_are_labelled_by_the_parts_in_which_their_keys_differ(tmp_path, report_of):
    large = store_result(tmp_path, "matmul", {"M": 128, "N": 8}, {64: 4, 32: 6, 256: None})
    store_result(tmp_path, "matmul", {"M": 64, "N": 8}, {32: 2, 64: 3, 16: math.inf}, dtype="float32")
    page = report_of()
    assert "All tuned with N=8 · index: int32 · Triton 3.6.0" in page.text("winners")
    first, second = page.rows("winners")[1:]
    assert first[:3] == ["M=64 · a, b: float32", "2.00", "32"]
    assert second == ["M=128 · a, b: float16", "4.00", "64", "3", "1", "majority", large.id[:8]]
    assert page.rows("effects")[2:4] == [["32", "●", "1.50x"], ["64", "1.50x", "●"]]
    assert "1 crashed boom" in page.text("failures")
    assert not page.find("timeline")
    assert "compile" not in text_of(page.root.find(".//body"))


def test_stored_kernels_of_one_name_are_kept_apart(tmp_path, report_of):
    for options in ({}, {"model": "L4"}, {"source": "2" * 8}, {"module": "other"}, {"kind": "old"}):
        store_result(tmp_path, "scan", {"T": 8}, {32: 1, 64: 2}, **options)
    winners = {heading: [row[:3] for row in rows] for heading, rows in report_of().kernels().items()}
    assert winners == {
        "scan without parameters · H100": [["{'T': 8}", "1.00", "BLOCK: 32"]],
        "scan in ops, source 11111111 · H100": [["T=8", "1.00", "32"]],
        "scan in ops, source 11111111 · L4": [["T=8", "1.00", "32"]],
        "scan in ops, source 22222222 · H100": [["T=8", "1.00", "32"]],
        "scan in other · H100": [["T=8", "1.00", "32"]],
    }


def test_stored_functions_are_told_apart_by_their_source_and_keep_their_failed_cases(tmp_path, report_of):
    store_result(tmp_path, "<lambda>", "v1", {32: 1}, kind="sweep", source="lambda: first()")
    store_result(tmp_path, "<lambda>", "v1", {32: 1}, kind="sweep", source="lambda: second()")
    store_result(tmp_path, "layer", "v1[1]", {32: 1}, kind="sweep")
    store_result(tmp_path, "layer", "v1[2]", {32: None}, kind="sweep")
    kernels = report_of().kernels()
    assert [len(rows) for rows in kernels.values()] == [1, 1, 2]
    assert kernels["layer"][1][:2] == ["v1[2]", "No winner: every config that was tried has failed"]


def test_a_stored_winner_that_has_faulted_since_is_no_winner(tmp_path, report_of):
    problem = store_result(tmp_path, "scan", {}, {32: 1, 64: 2})
    fault = Record("32", LaunchScope.IN_CALLER, "BLOCK: 32", Outcome(Status.CRASHED, "in the caller"))
    Store(tmp_path, pytest.fail).apply([SaveRecord(problem, fault)])
    page = report_of()
    assert "no key No winner: the search has not finished, or its winner has failed since" in page.text("winners")
    assert "in the caller" in page.text("failures")


def test_a_trial_without_parameters_is_ranked_but_has_no_part_in_the_effects(tmp_path, report_of):
    problem = store_result(tmp_path, "scan", {"T": 8}, {32: 1, 64: 2})
    earlier = Record("16", "", "BLOCK: 16", Outcome(Status.OK, samples=(3.0,)))
    Store(tmp_path, pytest.fail).apply([SaveRecord(problem, earlier)])
    page = report_of()
    assert page.rows("cases", "table[@class='ranking']")[3][-2:] == ["", "BLOCK: 16"]
    assert [row[0] for row in page.rows("cases", "table[@class='levels']")] == ["value", "32", "64"]


def test_stored_resources_are_plotted_beside_trials_that_have_none(tmp_path, report_of):
    problem = store_result(tmp_path, "scan", {"T": 8}, {32: 1, 64: 2})
    outcome = Outcome(Status.OK, samples=(2.0,), resources=Resources(255, 12, 2048, 0.125))
    Store(tmp_path, pytest.fail).apply([SaveRecord(problem, Record("64", "", "BLOCK: 64", outcome))])
    page = report_of()
    (point,) = page.find("resources", ".//g[@class='point spills']")
    assert text_of(point) == "2.00 µs BLOCK=64 255 registers, 12 spills, 2 KiB shared, 12.5% occupancy"
    assert page.rows("cases", "table[@class='ranking']")[1][-5:] == ["32", "", "", "", ""]


def test_audits_have_a_part_of_their_own_that_asks_for_no_winner(tmp_path, report_of):
    outcomes = {32: Outcome(Status.OK), 64: Outcome(Status.WRONG_RESULT, "differs"), 128: Outcome(Status.CRASHED)}
    audit = add_audit(tmp_path, "size=<1000>", outcomes, name="scan", model="H100")
    page = report_of()
    assert page.rows("audits")[1:] == [["size=<1000>", "1", "1 crashed 1 wrong_result", audit[:8]]]
    assert "differs" in page.text("failures")

    store_result(tmp_path, "scan", {"T": 8}, {32: 1, 64: 2})
    page = report_of()
    assert page.rows("kernels")[1:] == [["scan", "1", "0", "1.00", "2", "0"], ["scan audit", "1", "", "", "3", "2"]]
    assert "winner" not in page.text("kernel-2") + text_of(page.root.find(".//header"))


def test_a_damaged_winners_folder_is_named_and_the_page_is_still_written(tmp_path):
    store_result(tmp_path, "scan", {"T": 8}, {32: 1})
    next(tmp_path.glob("winners/*/*/result.json")).write_text("{")
    assert "the winner's folder" in tunepool_command(tmp_path, "report", "-o", tmp_path / "page.html")
    assert Page(tmp_path / "page.html").rows("winners")[1][-2] == "unknown"


def test_results_are_chosen_by_name_or_id_and_a_file_by_its_path(tmp_path, report_of):
    store_result(tmp_path, "matmul", {"M": 1}, {32: 1})
    scans = [store_result(tmp_path, "scan", {"T": size}, {32: 1}) for size in (8, 16)]
    (tmp_path / "scan").mkdir()
    assert [row[0] for row in report_of("scan").rows("winners")[1:]] == ["T=8", "T=16"]
    kernels = report_of("matmul", scans[1].id[:4]).kernels()
    assert {name: [row[0] for row in rows] for name, rows in kernels.items()} == {"matmul": ["M=1"], "scan": ["T=16"]}
    shutil.copy(FORMAT_1, tmp_path / "sweep")
    assert tunepool_command(tmp_path, "report", "sweep") == "Wrote sweep.html.\n"


def test_a_wrong_choice_is_explained_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "nothing is stored in" in tunepool_command(tmp_path, "report", status=1)
    assert contents(tmp_path) == {}
    store_result(tmp_path, "scan", {"T": 8}, {32: 1})
    before = contents(tmp_path)
    assert "have the name or id 'scam'" in tunepool_command(tmp_path, "report", "scam", status=1)
    assert "without its module" in tunepool_command(tmp_path, "report", "kernels.scan", status=1)
    assert "cannot read scan.json" in tunepool_command(tmp_path, "report", "scan.json", status=1)
    assert "either one file, or results" in tunepool_command(tmp_path, "report", "scan", FORMAT_1, status=2)
    assert "part of a store" in tunepool_command(tmp_path, "report", "-o", "trials.sqlite", status=1)
    assert contents(tmp_path) == before


def test_a_released_store_is_reported_by_its_labels_without_torch(tmp_path):
    with zipfile.ZipFile(FORMAT_1.with_name("store_5f47eb7.zip")) as archive:
        archive.extractall(tmp_path / "home")
    script = """
        import os, sys
        os.environ["TUNEPOOL_HOME"] = "home"
        from tunepool.cli.app import app
        app(["report", "-o", "page.html"], standalone_mode=False)
        print(sorted({"torch", "triton"} & sys.modules.keys()))
    """
    assert run_script(tmp_path, script)[0] == "Wrote page.html.\n[]\n"
    page = Page(tmp_path / "page.html")
    assert page.kernels()["double"][2][:3] == ["'tune'", "69.42", "Tile(speed=<Speed.FAST: 'fast'>, rows=8)"]
    assert "Effect of each parameter" not in text_of(page.root.find(".//body"))
