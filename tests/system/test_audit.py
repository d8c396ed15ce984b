"""An audit finds the bad configs of real launches, spares the program, and keeps searches from those configs."""

import itertools
import json
import os
import subprocess
import sys
import textwrap
import time
from xml.etree import ElementTree

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

import tunepool
from sample_bugs import BUGS, LIBRARY, SOUND_KERNEL, bad_configs
from support import FAR, PATIENCE, spin, tunepool_command, tunepool_run
from tunepool.api import audit_hooks, audited_program, autotuner
from tunepool.audit.folder import AuditFolder
from tunepool.audit.plan import Plan
from tunepool.pool.pool import current_home
from tunepool.protocol.types import Target
from tunepool.recordings import kept
from tunepool.runtime.host import env
from tunepool.runtime.triton.targets import targets_named
from tunepool.search import misses
from tunepool.store.store import Store
from tunepool.tables import table


def double(x, out, size, stride, BLOCK: tl.constexpr, BUG: tl.constexpr):
    tl.static_assert(BUG != "refused")
    if BUG == "drops the tail":
        size = size // BLOCK * BLOCK
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at * stride, mask=(at < size) | (BUG == "reads on"))
    tl.store(out + at, 2 * values, mask=at < size)


def config(block, bug="", **options):
    return triton.Config({"BLOCK": block, "BUG": bug}, **options)


def launch(kernel, device, size=64, x=None, **constants):
    """Launch `double`, and check its output."""
    x = torch.rand(size, device=device) + 1 if x is None else x
    out = torch.zeros(len(x), device=device)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), x.stride(0), **constants)
    assert torch.equal(out, 2 * x)


class Audits:
    """This object makes the test's own process a program under `tunepool audit`."""

    def __init__(self, folder, patch):
        self._folders = (folder / f"audit {number}" for number in itertools.count())
        self._patch = patch

    def begin(self, **plan):
        """Start over, as a new process under a new command would."""
        self._folder = AuditFolder(next(self._folders))
        self._folder.path.mkdir()
        self._folder.create(Plan(**plan))
        self._patch.setenv(env.AUDIT_FOLDER, str(self._folder.path))
        audited_program._verdicts.clear()
        tunepool.install()

    def end(self):
        self._patch.delenv(env.AUDIT_FOLDER)

    @property
    def reports(self):
        return self._folder.reports()

    @property
    def causes(self):
        return [[each.cause.value for each in report.configs] for report in self.reports]


@pytest.fixture
def audits(default_pool, tmp_path, monkeypatch):
    for owner, name in [(JITFunction, "run"), (InterpretedFunction, "run"), (autotuner, "audited_run")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    tunepool_command(current_home(), "results", "clear", "--all")  # The pool's store is shared with other tests.
    audits = Audits(tmp_path, monkeypatch)
    audits.begin()
    yield audits
    autotuner.audited_run = None
    tunepool.uninstall()
    del Autotuner.__init_subclass__
    audit_hooks.install.cache_clear()
    tunepool_command(current_home(), "results", "clear", "--all")


@pytest.mark.seam
def test_a_later_launch_of_a_key_shows_a_bug_and_the_program_is_spared(audits, device, request):
    configs = [config(64, "drops the tail"), config(64), config(128), config(32, "refused")]
    kernel = triton.autotune(configs, key=[])(triton.jit(double))
    for size in (64, 64, 40, 40):
        tunepool.uninstall()  # as a test's fixture may do
        launch(kernel, device, size)
    assert audits.causes == [["passed", "passed", "passed", "refused"], ["wrong_result", "passed", "passed", "refused"]]
    ragged = audits.reports[1]
    assert ragged.launch == "x=float32[40], out=float32[40], size=40, stride=1"
    assert ragged.caller.test == request.node.nodeid
    assert ragged.caller.site.startswith(f"{__file__}:")


@pytest.mark.slow
def test_strides_alignment_and_scalars_each_make_a_launch_distinct_up_to_the_limit(audits, device):
    audits.begin(max_launches=4)
    kernel = triton.jit(double)
    data = torch.rand(64, device=device)
    for x, block in [
        (data[8:24], 16),
        (data[4:20], 16),
        (data[1:17], 16),
        (data[:32:2], 16),
        (data[:16], 32),
        (data, 64),
    ]:
        launch(kernel, device, x=x, BLOCK=block, BUG="")
    assert [report.launch.partition(", out")[0] for report in audits.reports] == [
        "x=float32[16]",
        "x=float32[16] at +4 bytes",
        "x=float32[16] strides [2]",
        "x=float32[16]",
        "x=float32[64]",
    ]
    assert audits.causes == [["passed"]] * 4 + [[]]
    assert audits.reports[-1].not_audited == "--max-launches is 4"


@pytest.mark.slow
def test_a_pass_is_remembered_until_something_changes(audits, device, monkeypatch):
    def is_remembered(configs, repeats=2, **options):
        audits.begin(repeats=repeats)
        launch(tunepool.autotune(configs, key=[], **options)(triton.jit(double)), device)
        (report,) = audits.reports
        return report.remembered

    configs = [config(64), config(128)]
    assert [is_remembered(configs), is_remembered(configs)] == [False, True]
    assert "Nothing is stored" in tunepool_command(current_home(), "results", "list")
    assert not is_remembered(configs, repeats=3)
    assert not is_remembered([*configs, config(256)])
    assert not is_remembered(configs, check=tunepool.Check(rtol=0.1))
    monkeypatch.setenv("TUNEPOOL_FORCE", "1")
    assert not is_remembered(configs, check=tunepool.Check(rtol=0.1))


@pytest.mark.seam
def test_a_kernel_without_an_autotuner_is_checked_for_strays_and_a_crash_is_not_launched(audits, device):
    kernel = triton.jit(double)
    launch(kernel, device, x=torch.rand(8, device=device), BLOCK=32, BUG="reads on")
    x = torch.ones(2, device=device)
    with pytest.raises(tunepool.NoValidConfig, match="double is not launched"):
        kernel[(1,)](x, torch.zeros_like(x), 2, FAR, BLOCK=2, BUG="")
    assert audits.causes == [["out_of_bounds"], ["crashed"]]
    assert "past the end of the storage of x" in audits.reports[0].configs[0].detail


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_kernel_without_an_autotuner_is_checked_for_outputs_that_vary(audits, device):
    def stamp(out):
        tl.store(out + tl.arange(0, 8), time.monotonic_ns() % 2**31)  # only the interpreter can call Python

    triton.jit(stamp)[(1,)](torch.zeros(8, dtype=torch.int32))
    assert audits.causes == [["varies"]]


def on_every_seventh_launch(change):
    launches = []

    def hook(arguments):
        launches.append(None)
        if len(launches) % 7 == 0:
            change(arguments)

    return hook


@pytest.mark.slow
def test_a_rare_variation_is_found_and_not_forgotten_by_a_luckier_audit(audits, device, tmp_path):
    lucky = tmp_path / "lucky"

    def spoil(arguments):
        if not lucky.exists():
            arguments["x"][3] += 1

    for _ in range(2):
        audits.begin()
        configs = [config(64, pre_hook=on_every_seventh_launch(spoil)), config(128)]
        launch(triton.autotune(configs, key=[])(triton.jit(double)), device)
        assert audits.causes == [["varies", "passed"]]
        lucky.touch()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.slow
def test_a_hang_a_launch_that_raises_and_a_tie_are_findings(audits, device):
    configs = [config(64, pre_hook=lambda _: spin()), config(32, pre_hook=lambda _: 1 / 0), config(128)]
    launch(tunepool.autotune(configs, key=[], timeout=2)(triton.jit(double)), device)
    launch(triton.autotune([config(64), config(32, "drops the tail")], key=[])(triton.jit(double)), device, 40)
    assert audits.causes == [["timeout", "error", "passed"], ["disagreement", "disagreement"]]


def test_partial_sums_that_are_all_zeros_blame_no_config(audits, device):
    def with_partial_sums(x, out, sums, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at))
        tl.store(sums + tl.program_id(0), 0.0)

    configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
    kernel = triton.autotune(configs, key=[])(triton.jit(with_partial_sums))
    x = torch.rand(128, device=device)
    left_over = torch.tensor([0.0, 0.0, 5.0, 7.0], device=device)
    kernel[lambda meta: (128 // meta["BLOCK"],)](x, torch.zeros_like(x), left_over)
    assert audits.causes == [["passed"] * 3]
    assert "sums is not compared" in audits.reports[0].configs[0].detail


@pytest.mark.slow
def test_a_reference_overrules_a_wrong_majority(audits, device):
    def reference(x, out, size, stride):
        out.copy_(2 * x)

    configs = [config(16, "drops the tail"), config(32, "drops the tail"), config(64)]
    launch(tunepool.autotune(configs, key=[], check=tunepool.Check(reference))(triton.jit(double)), device, 40)
    assert audits.causes == [["wrong_result", "wrong_result", "passed"]]


def test_a_reference_that_returns_its_result_does_not_let_an_audit_pass(audits, device):
    check = tunepool.Check(lambda x, out, size, stride: 2 * x)
    with pytest.raises(ValueError, match=r"cannot audit .*double.*have it write into the same arguments"):
        launch(tunepool.autotune([config(32), config(64)], key=[], check=check)(triton.jit(double)), device)


@pytest.mark.slow
def test_a_subclass_that_chooses_by_itself_has_all_its_configs_audited(audits, device):
    class LastConfig(Autotuner):
        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs, **self.configs[-1].all_kwargs())

    kernel = triton.jit(double)
    configs = [config(32, "drops the tail"), config(64), config(128)]
    launch(LastConfig(kernel, kernel.arg_names, configs, [], None, None), device, 40)
    assert audits.causes == [["wrong_result", "passed", "passed"]]


@pytest.mark.slow
@pytest.mark.parametrize("second", ["whole storage", "other grid", "real values"])
def test_a_launch_that_hides_a_bug_does_not_stand_for_one_that_shows_it(audits, device, second):
    audits.begin(repeats=2)
    bug = {"whole storage": "reads on", "other grid": "", "real values": "drops the tail"}[second]
    kernel = triton.autotune([config(64, bug), config(8), config(4)], key=[])(triton.jit(double))
    first = torch.zeros(40, device=device) if second == "real values" else torch.rand(64, device=device)[:40].clone()
    launch(kernel, device, x=torch.rand(64, device=device)[:40] if second == "whole storage" else first)
    assert not audits.reports[0].findings
    if second == "other grid":
        kernel[lambda meta: (40 // meta["BLOCK"],)](first, torch.zeros_like(first), 40, 1)
    else:
        launch(kernel, device, 40)
    assert [each.values["BLOCK"] for report in audits.reports for each in report.findings] == [64]


@pytest.mark.slow
def test_a_minority_that_writes_a_tail_which_the_others_leave_out_is_not_ruled_out(audits, device):
    kernel = triton.autotune([config(block) for block in (8, 16, 32)], key=[])(triton.jit(double))
    x = torch.rand(40, device=device) + 1
    kernel[lambda meta: (40 // meta["BLOCK"],)](x, torch.zeros_like(x), 40, 1)
    assert audits.causes == [["disagreement"] * 3]


@pytest.mark.slow
def test_a_finding_is_lifted_by_a_full_pass_and_not_by_a_weaker_audit(audits, device):
    def ruled_out(blocks, rounding, **options):
        audits.begin(repeats=2)
        kernel = tunepool.autotune(list(map(config, blocks)), key=[], **options)(triton.jit(double))
        x = torch.rand(40, device=device) + 1
        kernel[lambda meta: ((40 + rounding) // meta["BLOCK"],)](x, torch.zeros_like(x), 40, 1)
        with Store(current_home(), pytest.fail).opened("read") as database:
            return [each.config["BLOCK"] for each in database.ruled_out("double")]

    assert ruled_out([4, 8, 32], rounding=0) == [32]
    assert ruled_out([4, 8, 32], rounding=0, check=None) == [32]
    assert ruled_out([4, 8, 16, 32], rounding=31) == []


def mended_double():
    def double(x, out, size, stride, BLOCK: tl.constexpr, BUG: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at * stride, mask=at < size), mask=at < size)

    return triton.jit(double)


@pytest.mark.slow
def test_prune_counts_a_finding_until_the_kernel_is_edited(audits, device):
    def bad_blocks():
        output = tunepool_command(current_home(), "results", "prune", "double", "--json")
        (found,) = json.loads(output[output.index("[\n") :])  # after any warning about the earlier source
        return [each["config_values"]["BLOCK"] for each in found["bad"]]

    configs = [config(64, "drops the tail"), config(64), config(128)]
    kernel = triton.autotune(configs, key=[])(triton.jit(double))
    audits.end()
    launch(kernel, device)
    assert bad_blocks() == []
    audits.begin(repeats=2)
    launch(kernel, device, 40)
    audits.end()
    assert bad_blocks() == [64]
    launch(triton.autotune(configs, key=[])(mended_double()), device)
    assert bad_blocks() == []


def test_a_launch_that_cannot_be_audited_says_why_and_still_runs(audits, device):
    def follow(table, out):
        tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))

    x = torch.ones(1, device=device)
    out = torch.zeros_like(x)
    triton.jit(follow)[(1,)](torch.tensor([x.data_ptr()], device=device), out)
    (report,) = audits.reports
    assert "the argument table holds raw addresses" in report.not_audited
    assert (report.has_failed, out.item()) == (False, 1)


@pytest.mark.slow
def test_no_search_frozen_process_or_export_picks_a_config_with_a_finding(audits, device, monkeypatch, tmp_path):
    monkeypatch.setenv("LAST_BUG", "")

    def note(arguments):
        os.environ["LAST_BUG"] = arguments["BUG"]

    def slow_unless_buggy(launch, quantiles):
        launch()
        return [1.0 if os.environ["LAST_BUG"] else 2.0] * len(quantiles)

    def unreachable(*arguments):
        raise ConnectionError("there is no pool")

    def bug_of_the_winner(size):
        configs = [
            config(32, "drops the tail", pre_hook=note),
            config(64, pre_hook=note),
            config(128, pre_hook=note),
        ]
        kernel = triton.autotune(configs, key=["size"], do_bench=slow_unless_buggy)(triton.jit(double))
        launch(kernel, device, size)
        return kernel.best_config.kwargs["BUG"]

    home = current_home()
    audits.end()
    assert bug_of_the_winner(64) == "drops the tail"
    audits.begin()
    bug_of_the_winner(40)
    (report,) = audits.reports
    audits.end()
    assert len(kept.launches_of(home, report.id)) == 1

    with monkeypatch.context() as patch:
        patch.setenv("TUNEPOOL_FROZEN", "1")
        assert bug_of_the_winner(64) == ""
        misses.summarize()
    assert bug_of_the_winner(64) == ""
    tunepool_command(home, "results", "export", tmp_path / "table.json", "--format", "table")
    with monkeypatch.context() as patch:
        patch.setattr("tunepool.search.search.handle_for", unreachable)
        assert bug_of_the_winner(128) == ""
    (tuned,) = [each for each in json.loads(tunepool_command(home, "results", "list", "--json")) if each["best"]]
    tunepool_command(home, "results", "export", tmp_path / "one.zip", tuned["id"])
    assert report.id in tunepool_command(tmp_path / "other", "results", "import", tmp_path / "one.zip", "--json")
    ((exported,),) = [models.values() for models in table.read(tmp_path / "table.json").kernels.values()]
    assert [pick.config["BUG"] for pick in exported.picks] == [""]
    assert [bad["BUG"] for bad in exported.bad] == ["drops the tail"]

    tunepool_command(home, "results", "clear", report.id)
    assert not kept.launches_of(home, report.id)
    assert bug_of_the_winner(64) == "drops the tail"


halved = None  # a test makes this helper, since a kernel is interpreted or not from when it is made


def multiply(a, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tile = at[:, None] * BLOCK + at[None, :]
    values = tl.load(a + tile % 16)
    tl.store(out + tile, halved(tl.dot(values, values)), mask=tile == 0)


@pytest.mark.seam
def test_configs_are_compiled_for_other_gpus_once_for_all_launches_that_share_binaries(audits, device, monkeypatch):
    def halved(values):
        return values / (2 * values.shape[0])

    monkeypatch.setitem(globals(), "halved", triton.jit(halved))
    small = Target(80, shared_memory=1024)
    audits.begin(targets=(small, *targets_named("sm_100")))
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=[])(triton.jit(multiply))
    for size in (16, 32):
        kernel[(1,)](torch.ones(size, dtype=torch.float16, device=device), torch.zeros(1, device=device))
    assert [report.gpu for report in audits.reports if report.is_compile_only] == ["sm_80", "sm_100"]
    assert audits.causes == [["passed", "passed"], ["passed", "too_large"], ["passed", "passed"], ["passed", "passed"]]


# The command.


def run_audit(folder, *arguments, cwd=None):
    """Run `tunepool audit` on a store in the folder, and return the process."""
    command = [sys.executable, "-m", "tunepool", "audit", *map(str, arguments)]
    environment = os.environ | {"TUNEPOOL_HOME": str(folder / "home")}
    process = subprocess.run(
        command, cwd=cwd or folder, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE
    )
    print(process.stderr)
    return process


@pytest.mark.slow
def test_the_sample_librarys_bugs_are_found_and_each_reproducer_fails_without_tunepool(device, tmp_path):
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    flags = ["--json", "--junit", tmp_path / "audit.xml", "--repros", tmp_path / "repros"]
    process = run_audit(tmp_path, *flags, "--", *pytest_command, cwd=LIBRARY)
    assert process.returncode == 1
    assert " passed" in process.stderr and " failed" not in process.stderr.partition("FINDING")[0]
    result = json.loads(process.stdout)
    assert SOUND_KERNEL in {launch["kernel"] for launch in result["launches"]}

    expected = bad_configs(device)
    blamed = {kernel: [] for kernel in expected}
    for finding in result["findings"]:
        kernel = finding["kernel"]
        blamed[kernel] += [{name: values[name] for name in expected[kernel][0]} for values in finding["configs"]]
        assert finding["cause"].replace("varies", "wrong_result") == BUGS[kernel].status
        assert finding["tests"] == [f"tests/test_samplelib.py::{BUGS[kernel].test}"]
    assert {kernel: sorted(map(str, configs)) for kernel, configs in blamed.items()} == {
        kernel: sorted(map(str, configs)) for kernel, configs in expected.items()
    }
    assert len(ElementTree.parse(tmp_path / "audit.xml").findall(".//failure")) == len(expected)

    without_tunepool = (
        "import runpy, sys; sys.modules['tunepool'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
    )
    for finding in result["findings"]:
        script = finding["repro"]
        command = [sys.executable, "-c", without_tunepool, script]
        run = subprocess.run(command, cwd=os.path.dirname(script), capture_output=True, text=True, timeout=PATIENCE)
        print(run.stdout, run.stderr)
        assert run.returncode != 0
        assert "The failure shows: " in run.stdout


@pytest.mark.slow
def test_a_recording_is_audited_without_its_program_and_a_finding_can_be_accepted(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEPOOL_HOME", str(tmp_path / "home"))
    program = "import torch, samplelib; samplelib.sum_squares(torch.rand(2, 1144, device=sys.argv[1]))"
    command = [sys.executable, "-c", f"import sys; {program}", device]
    assert tunepool_run("--record", tmp_path / "job", "--", *command, path=[LIBRARY])[0] == 0
    settings = """
        [kernels."samplelib.*"]
        accept = ["wrong_result"]
    """
    (tmp_path / "known.toml").write_text(textwrap.dedent(settings))
    process = run_audit(tmp_path, "job", "--settings", "known.toml")
    assert process.returncode == 0
    assert "Accepted: samplelib.squares.sum_squares_kernel" in process.stdout
    assert process.stdout.endswith("no findings, and 1 accepted.\n")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--", "sh", "-c", "exit 7"], 7, "No launch of a Triton kernel was seen"),
        (["--", "true"], 0, "No launch of a Triton kernel was seen"),
        (["no-such-job"], 127, "cannot run 'no-such-job'"),
        (["."], 3, "is no recording"),
        (["--compile-for", "sm_1", "--", "true"], 2, "'sm_1' is no GPU"),
        (["--repros", "--", "true"], 2, "--repros needs a value"),
        (["--devices", "bogus", "--", "true"], 2, "bogus"),
        (["--junit", "home/trials.sqlite", "--", "true"], 2, "part of a store"),
    ],
)
def test_the_exit_status(tmp_path, arguments, status, text):
    process = run_audit(tmp_path, *arguments)
    assert process.returncode == status
    assert text in process.stdout + process.stderr
