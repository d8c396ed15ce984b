"""A reproducer shows a stored failure without tunepool, and passes once its kernel is fixed."""

import ast
import collections
import os
import shutil
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from reproducers import PASSED, WRONG, Case, edit, module_of, run
from triton.tools.tensor_descriptor import TensorDescriptor

import simulated_gpu
import tunepool
from support import FAR, PATIENCE, contents, in_a_fork, tunepool_command
from tunepool.pool import local
from tunepool.protocol.errors import BadValue
from tunepool.protocol.types import Outcome, OutputCheck, Status
from tunepool.repros import harness
from tunepool.runtime.payload import user_code

SIZE = 100
SOUND, DROPS_THE_TAIL, READS_BEYOND, WRITES_BEYOND, READS_BEFORE, CRASHES, HANGS, REFUSES = range(8)


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    yield Case(tmp_path)
    user_code.recorded_modules.clear()


@pytest.fixture
def gpu_case(case, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    return case


def double(x, out, flag, size, BLOCK: tl.constexpr, BUG: tl.constexpr, STRAY: tl.constexpr):
    tl.static_assert(BUG != 7)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BUG == 6:
        while tl.load(flag, volatile=True) == 0:
            pass
    values = tl.load(x + offsets + STRAY, mask=(offsets < size) | (BUG == 2))
    tl.store(out + offsets, 2 * values, mask=offsets < size - 3 * (BUG == 1) + (BUG == 3))


def launch_double(*bugs, device="cpu", size=SIZE, key=("size",), hook=None, **options):
    def launch():
        configs = [triton.Config({"BLOCK": 64, "BUG": bug}, pre_hook=hook) for bug in (SOUND, *bugs)]
        strays = triton.heuristics({"STRAY": lambda named: {CRASHES: FAR, READS_BEFORE: -8}.get(named["BUG"], 0)})
        kernel = tunepool.autotune(configs, list(key), **options)(strays(triton.jit(double)))
        x = torch.arange(1.0, size + 2, device=device)[1:]
        kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, torch.zeros_like(x), x.new_zeros(1), size)

    return launch


def run_alone(script, *arguments, wrapper=()):
    """Run a script in a new process that cannot import tunepool or the tests' modules."""
    blocker = script.parent.parent / "blocker"
    blocker.mkdir(exist_ok=True)
    (blocker / "tunepool.py").write_text("raise ImportError('tunepool is not installed')")
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(blocker), os.environ.get("PYTHONPATH")]))
    command = [*wrapper, sys.executable, script, *arguments]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, timeout=PATIENCE)
    return done.returncode, done.stdout


FAILURES = [
    (DROPS_THE_TAIL, Status.WRONG_RESULT, "out: 3 of 100 cells are wrong. out[97] is 0.0 and should be 198.0"),
    (READS_BEYOND, Status.OUT_OF_BOUNDS, "unmapped memory past the end of the storage of x crashed: Segmentation"),
    (READS_BEFORE, Status.OUT_OF_BOUNDS, "unmapped memory before the start of the storage of x crashed"),
    (WRITES_BEYOND, Status.OUT_OF_BOUNDS, "wrote out of bounds, past the end of the storage of out"),
    (CRASHES, Status.CRASHED, "the launch crashed: Segmentation fault"),
    (HANGS, Status.TIMEOUT, "the launch has not ended after 0.2 s"),
    (REFUSES, Status.ERROR, "the launch raised InterpreterError"),
]


@pytest.mark.parametrize(("bug", "status", "message"), FAILURES)
def test_a_reproducer_fails_as_its_trial_did_until_the_bug_is_gone(case, bug, status, message):
    case.record(launch_double(bug))
    case.store_outcomes(PASSED, Outcome(status), deadline=0.2 if bug == HANGS else None)
    script = case.write()
    exit_status, printed = run(script)
    assert (exit_status, message in printed) == (1, True), printed

    edit(script, f"BUG={bug}", "BUG=0")
    edit(script, "x + offsets + STRAY", "x + offsets")
    if bug == HANGS:
        edit(script, "timeout=0.2", f"timeout={PATIENCE}")
    if bug == DROPS_THE_TAIL:
        edit(script, "other=other_config", "other=other_config, launches=2")
    exit_status, printed = run(script)
    assert (exit_status, printed.startswith("The failure does not show")) == (0, True), printed


@pytest.mark.slow
def test_a_tuned_recordings_failure_shows_without_tunepool(case, monkeypatch):
    from tunepool.api.recording import tune_recording

    def reference(x, out, flag, size):
        out.copy_(2 * x)

    case.record(launch_double(DROPS_THE_TAIL, check=tunepool.Check(reference), race=False))
    monkeypatch.setenv("TUNEPOOL_HOME", str(case.store.folder))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with tunepool.Pool(["cpu"]) as pool:
        tune_recording(case.recording, list(case.recording.launches().values()), pool, None)
    with case.store.opened("read") as database:
        (problem,) = database.problems()
        (wrong,) = (each for each in database.load(problem.id).records.values() if each.outcome.status != "ok")
    folder = case.folder / "repro"
    printed = tunepool_command(
        case.store.folder, "results", "repro", "double", "--trial", wrong.trial[:8], "-o", folder
    )
    assert printed.startswith(f"Wrote {folder / 'repro.py'}")
    assert "Note:" not in (folder / "repro.py").read_text()
    shutil.rmtree(case.recording.path)
    status, printed = run_alone(folder / "repro.py")
    assert status == 1
    assert printed.startswith("The failure shows: launch 1 disagrees with the reference\nout: 3 of 100 cells")


def test_an_edit_that_breaks_the_other_config_is_not_the_failure(case):
    case.record(launch_double(DROPS_THE_TAIL))
    case.store_outcomes(PASSED, WRONG)
    script = case.write()
    assert run(script, "--once") == (0, "The config was launched once. Its outputs were not checked.\n")
    edit(script, "2 * values", "2 * valves")
    status, printed = run(script)
    assert (status, printed.startswith("The check cannot run: the other config's launch raised")) == (2, True)


def test_outputs_that_vary_are_shown_without_another_config(case):
    def shuffle(named):
        named["x"].uniform_()

    case.record(launch_double(CRASHES, hook=shuffle))
    varies = Outcome(Status.WRONG_RESULT, output_checks={"out": OutputCheck("a", deterministic=False)})
    case.store_outcomes(varies, origin="audit/build")
    status, printed = run(case.write())
    assert (status, "launch 2 disagrees with its own first launch, so its outputs vary" in printed) == (1, True)


def test_a_side_of_an_undecided_vote_is_compared_with_the_other_side(case):
    case.record(launch_double(READS_BEYOND, DROPS_THE_TAIL))
    sides = [Outcome(Status.OK, output_checks={"out": OutputCheck(group, informative=True)}) for group in "aab"]
    case.store_outcomes(*sides, origin="audit/build")
    script = case.write(0)
    assert "# Compared with: BLOCK: 64, BUG: 1" in script.read_text()
    assert run(script)[0] == 1


def sums(x, partial, scratch, size, BLOCK: tl.constexpr, SKIPS: tl.constexpr):
    total = 0.0
    for offset in range(BLOCK - SKIPS):
        index = tl.program_id(0) * BLOCK + offset
        total += tl.load(x + index, mask=index < size, other=0.0)
    tl.store(partial + tl.program_id(0), total)
    tl.store(scratch, BLOCK)


def test_partial_sums_and_ignored_outputs_are_not_what_fails(case):
    def launch():
        configs = [triton.Config({"BLOCK": 4, "SKIPS": 0}), triton.Config({"BLOCK": 8, "SKIPS": 1})]
        kernel = tunepool.autotune(configs, [], check=tunepool.Check(ignore=[2]))(triton.jit(sums))
        kernel[lambda meta: (triton.cdiv(14, meta["BLOCK"]),)](torch.rand(14) + 1, torch.zeros(4), torch.zeros(1), 14)

    case.record(launch)
    case.store_outcomes(PASSED, WRONG)
    script = case.write()
    status, printed = run(script)
    assert (status, "partial: " in printed, "scratch" in printed) == (1, True, False)
    edit(script, "BLOCK - SKIPS", "BLOCK")
    edit(script, "other=other_config", "other=other_config, launches=1")
    assert run(script)[0] == 0


Pair = collections.namedtuple("Pair", ["first", "second"])


def takes_anything(whole, part, pair, floats, descriptor, nothing, empty, scale, DTYPE: tl.constexpr, N: tl.constexpr):
    pass


def test_the_arguments_keep_their_values_layouts_aliasing_and_alignment(case, monkeypatch):
    whole = torch.randn(8, 16)
    given = {
        "whole": whole,
        "part": whole.view(torch.float16).t()[1:, ::2],
        "pair": Pair(whole[0].expand(3, 16), (torch.randn(5).to(torch.float8_e4m3fn), -1)),
        "floats": triton.reinterpret(torch.arange(6, dtype=torch.int8), tl.float8e5),
        "descriptor": TensorDescriptor.from_tensor(whole, [4, 4]),
        "nothing": None,
        "empty": torch.zeros(0, 3),
        "scale": float("-inf"),
        "DTYPE": tl.bfloat16,
    }
    kernel = tunepool.autotune([triton.Config({"N": number}) for number in (1, 2)], [])(triton.jit(takes_anything))
    case.record(lambda: kernel[(1,)](**given))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED))
    path = case.write()
    monkeypatch.setitem(sys.modules, "repro_harness", harness)
    script = module_of(path, path.read_text())
    reproducer = harness.Reproducer(script.failing_config, script.STORAGES, path.with_name("repro_inputs.pt"))
    reproducer._load()
    found = script.failing_config(reproducer._exact_inputs()).arguments

    def tensors_of(named):
        return [named["whole"], named["part"], named["pair"].first, named["pair"].second[0], named["floats"].base]

    def layout_of(tensor):
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % 64

    for ours, original in zip(tensors_of(found), tensors_of(given), strict=True):
        assert layout_of(ours) == layout_of(original)
        assert torch.equal(ours.contiguous().view(torch.uint8), original.contiguous().view(torch.uint8))
    start = found["whole"].data_ptr()
    assert [each.data_ptr() - start for each in (found["part"], found["pair"][0], found["descriptor"].base)] == [
        2,
        0,
        0,
    ]
    assert (found["floats"].dtype, found["descriptor"].block_shape, found["empty"].shape) == (
        tl.float8e5,
        [4, 4],
        (0, 3),
    )
    assert [found[name] for name in ("nothing", "scale", "DTYPE", "N")] == [None, float("-inf"), tl.bfloat16, 2]
    assert run(path)[0] == 0


class Clearing:
    """This hook has no source that a script could hold."""

    def __call__(self, named):
        named["x"].zero_()
        named["flag"].fill_(3)


def test_a_hook_without_source_is_replaced_by_its_zeroing_and_its_other_effects_are_named(case, caplog):
    case.record(launch_double(CRASHES, hook=Clearing(), reset_to_zero=["out"]))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED))
    text = case.write().read_text()
    assert "reset_to_zero=['x', 'out']" in text
    assert "# Note: A pre_hook that changes flag is left out: it holds a Clearing" in text
    assert "A pre_hook that changes flag is left out" in caplog.text


def test_a_wrong_result_needs_something_to_be_compared_with(case):
    def reference(x, out, flag, size):
        import numpy

        out.copy_(torch.tensor(numpy.multiply(x, 2)))

    case.record(launch_double(CRASHES, check=tunepool.Check(reference)))
    case.store_outcomes(WRONG)
    with pytest.raises(BadValue, match=r"no config has passed.*reference is left out.*needs the module numpy"):
        case.write()


def product(a, out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 32, "not this tile")
    cells = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(a + cells)
    tl.store(out + cells, tl.dot(tile, tile))


@pytest.mark.seam
@pytest.mark.parametrize(
    ("block", "outcome", "message"),
    [
        (32, Outcome(Status.COMPILE_ERROR), "the compile raised CompileTimeAssertionFailure"),
        (
            16,
            Outcome(Status.TOO_LARGE, "out of resource: shared memory, Required: 2048, Hardware limit: 100."),
            "the compile raised OutOfResources",
        ),
        (16, Outcome(Status.COMPILE_TIMEOUT), "the compile has not ended after 0.001 s"),
    ],
)
def test_a_compile_for_another_gpu_is_repeated_without_one_and_without_the_data(case, block, outcome, message):
    configs = [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": block})]
    kernel = tunepool.autotune(configs, [])(triton.jit(product))
    case.record(lambda: kernel[(1,)](torch.ones(64, 64), torch.ones(64, 64)))
    deadline = 0.001 if outcome.status is Status.COMPILE_TIMEOUT else None
    case.store_outcomes(PASSED, outcome, deadline=deadline, origin="audit/build", model="sm_80")
    script = case.write()
    assert sorted(os.listdir(script.parent)) == ["repro.py", "repro_harness.py"]
    status, printed = run(script)
    assert (status, message in printed) == (1, True), printed


@pytest.mark.seam
def test_a_compiled_kernels_failure_is_found_by_its_trial_and_needs_no_gpu(gpu_case):
    def record():
        simulated_gpu.be_the_caller(setattr)
        triton.runtime.driver.set_active(simulated_gpu.SimulatedDriver(lambda metadata: None))
        gpu_case.record(launch_double(REFUSES))

    assert in_a_fork(record) == 0
    gpu_case.store_outcomes(PASSED, Outcome(Status.COMPILE_ERROR), target=simulated_gpu.H100)
    script = gpu_case.write()
    assert "Note:" not in script.read_text()
    assert "check_compile(arch=90)" in script.read_text()
    assert run(script)[0] == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_a_gpus_reproducer_is_written_without_a_gpu_and_says_that_it_needs_one(case):
    case.record(launch_double(CRASHES))
    (file,) = case.recording.launches()
    file.write_text(file.read_text().replace('"host"', '"gpu"'))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED))
    script = case.write()
    assert "'x': harness.Storage(404, 'cuda'" in script.read_text()
    status, printed = run(script)
    assert (status, "this reproducer needs an NVIDIA GPU" in printed) == (2, True)


def test_the_launch_that_has_failed_is_chosen_among_those_of_its_key(case):
    case.record(launch_double(CRASHES, size=70, key=()))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED), noted=False)
    case.record(launch_double(CRASHES, HANGS, size=90, key=()))
    assert len({launch.problem for launch in case.recording.launches().values()}) == 1
    text = case.write(recording=case.recording.path).read_text()
    assert ("size=70" in text, "Note:" in text) == (True, False)

    os.remove(next(iter(case.recording.launches())))
    text = case.write(recording=case.recording.path).read_text()
    assert ("size=90" in text, "Note: The recorded launch may have other shapes" in text) == (True, True)


def test_a_recording_from_another_gpu_is_matched_by_its_key(case):
    case.record(launch_double(CRASHES, size=70))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED), noted=False, id="f" * 32, model="another")
    case.record(launch_double(CRASHES, size=90))
    text = case.write(recording=case.recording.path).read_text()
    assert ("size=70" in text, "Note: The launch was recorded on cpu" in text) == (True, True)

    os.remove(next(iter(case.recording.launches())))
    with pytest.raises(BadValue, match="has no launch of double with this key"):
        case.write(recording=case.recording.path)


def test_the_command_says_why_it_writes_nothing(case):
    def refusal(trial, *arguments, status=1):
        command = ["results", "repro", "--trial", trial, "-o", case.folder / "repro", *arguments]
        return tunepool_command(case.store.folder, *command, status=status)

    case.record(launch_double(CRASHES))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED), noted=False)
    passed, crashed = case.trials
    assert "`TUNEPOOL_FORCE=1 tunepool run --record DIR -- COMMAND`, and give `--recording DIR`" in refusal(crashed)
    assert "has not failed" in refusal(passed)
    assert "no trial has the id 'none'" in refusal("none")
    assert "at least 4 characters" in refusal("a", status=2)
    assert "there is no such folder" in refusal(crashed, "--recording", case.folder / "absent")
    next((case.recording.path / "data").iterdir()).write_bytes(b"")
    assert "the recording is damaged" in refusal(crashed, "--recording", case.recording.path)
    assert not (case.folder / "repro").exists()


@pytest.mark.parametrize("origin", ["tune", "sweep", "autotune_launch/code/key/"])
def test_other_front_ends_have_no_reproducers(case, origin):
    case.record(launch_double(CRASHES))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED), origin=origin)
    with pytest.raises(BadValue, match=f"is a result of `{origin.partition('/')[0]}`"):
        case.write()


def test_users_text_stays_in_comments_and_only_an_earlier_reproducer_is_replaced(case):
    case.record(launch_double(CRASHES))
    case.store_outcomes(PASSED, Outcome(Status.CRASHED, 'a\rEVIL = 1\nEVIL = 2\x0c"""\x1b[2J'), model="\rEVIL = 3")
    script = case.write()
    text = script.read_text()
    assert ("EVIL" in text, "EVIL" in ast.dump(ast.parse(text)), "\x1b" in text) == (True, False, False)
    script.with_name("notes.txt").write_text("mine")
    assert case.write().read_text() == text

    script.write_text("print('mine')")
    before = contents(script.parent)
    with pytest.raises(BadValue, match=r"its repro\.py is no part of a reproducer"):
        case.write()
    assert contents(script.parent) == before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bug", "status", "message"),
    [
        (DROPS_THE_TAIL, Status.WRONG_RESULT, "out: 3 of 100 cells are wrong. out[97] is 0.0 and should be 198.0"),
        (READS_BEYOND, Status.OUT_OF_BOUNDS, "unmapped memory past the end of the storage of x raised"),
        (SOUND, Status.OUT_OF_BOUNDS, "The failure does not show: it runs, and stays within its storages"),
    ],
    ids=["wrong", "stray", "sound"],
)
def test_a_reproducer_runs_on_a_gpu(gpu_case, bug, status, message):
    gpu_case.record(launch_double(*filter(None, [bug]), REFUSES, device="cuda"))
    outcomes = [PASSED, Outcome(status)] if bug else [Outcome(status)]
    gpu_case.store_outcomes(*outcomes, target=local.current_gpu().target)
    script = gpu_case.write()
    assert "Note:" not in script.read_text()
    exit_status, printed = run_alone(script)
    assert (exit_status, message in printed) == (1 if bug else 0, True), printed


@pytest.mark.gpu
def test_an_audited_configs_compile_is_repeated_on_this_gpu(gpu_case):
    gpu_case.record(launch_double(REFUSES, device="cuda"))
    target = local.current_gpu().target
    gpu_case.store_outcomes(Outcome(Status.TOO_LARGE), target=target, origin="audit/build")
    status, printed = run_alone(gpu_case.write())
    assert (status, printed.startswith("The failure does not show: it compiles")) == (0, True), printed


@pytest.mark.gpu
def test_compute_sanitizer_names_the_stray_read(gpu_case):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        pytest.skip("needs compute-sanitizer")
    gpu_case.record(launch_double(READS_BEYOND, device="cuda"))
    gpu_case.store_outcomes(PASSED, Outcome(Status.OUT_OF_BOUNDS), target=local.current_gpu().target)
    _, printed = run_alone(gpu_case.write(), "--once", wrapper=[sanitizer])
    assert ("Invalid __global__ read" in printed, "double" in printed) == (True, True), printed
