"""Launches are recorded with their inputs, and tuned without the program."""

import ast
import enum
import functools
import gc
import importlib
import inspect
import json
import linecache
import os
import pickletools
import shutil
import signal
import sys
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import recorded_program
import support
import tunepool
from ahead import choice_of, config_for, named, tuner_of
from support import PATIENCE, Journal, contents, in_a_fork, run_script, torchrun, tunepool_command
from tunepool.api.recording import tune_recording
from tunepool.recordings import folder as recordings
from tunepool.recordings.folder import Recording
from tunepool.recordings.loading import load
from tunepool.recordings.outline import outline_of
from tunepool.runtime.payload import user_code
from tunepool.runtime.payload.fingerprint import fingerprint
from tunepool.runtime.triton import kernels
from tunepool.runtime.triton.kernels import snapshot_of
from tunepool.search import misses, session
from tunepool.search.cases import run_on_threads

FIXTURE = Path(__file__).parents[1] / "data" / "recording_format_1.zip"
TUNEPOOL = (sys.executable, "-m", "tunepool")


@pytest.fixture(autouse=True)
def restored_process(monkeypatch):
    """Undo what tuning a recording changes in its process."""
    variables = dict(os.environ)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    misses.summarize()
    user_code.recorded_modules.clear()
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(variables)


@pytest.fixture
def job(tmp_path, monkeypatch, default_pool):
    """Return the recording into which this process records."""
    monkeypatch.setenv("TUNEPOOL_RECORD", str(tmp_path / "job"))
    return Recording(tmp_path / "job")


@pytest.fixture
def unpacked(tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path / "job")
    return Recording(tmp_path / "job")


def tune(job, pool):
    os.environ.pop("TUNEPOOL_RECORD", None)
    return tune_recording(job, list(job.launches().values()), pool, None)


def forbid_searches(monkeypatch):
    monkeypatch.setattr(session.Session, "run", lambda *_: pytest.fail("it has searched"))


def test_each_miss_is_recorded_once_and_is_a_cache_hit_after_tuning(device, job, pool, monkeypatch, caplog):
    kernel = named("recorded")
    configs = [config_for(size, device) for size in (1, 20, 30)]
    for _ in range(2):
        tuner = tuner_of(kernel, configs)
        assert [choice_of(tuner, size, device) for size in (20, 30, 20)] == [1, 1, 1]
    first, second = job.launches().values()
    assert first.regions[0].data == second.regions[0].data  # equal storages are saved once
    assert len(list((job.path / "data").iterdir())) == 3

    assert [result.best.config.kwargs["FOR"] for result in tune(job, pool)] == [20, 30]
    forbid_searches(monkeypatch)
    assert all(result.cache_hit for result in tune(job, pool))
    assert [choice_of(tuner_of(kernel, configs), size, device) for size in (20, 30)] == [20, 30]
    assert "another fingerprint" not in caplog.text

    # A key with a result is recorded again only if the kernel has gained a config.
    monkeypatch.setenv("TUNEPOOL_RECORD", str(job.path / ".." / "later"))
    assert choice_of(tuner_of(kernel, configs), 20, device) == 20
    assert not (job.path / ".." / "later").exists()
    assert choice_of(tuner_of(kernel, [*configs, config_for(40, device)]), 20, device) == 20
    assert len(Recording(job.path / ".." / "later").launches()) == 1


weights = torch.zeros(3)  # a hook below reads an attribute of this name, and so has it in its fingerprint


def hook_with_a_wide_fingerprint(arguments, reset_only=False):
    assert support.FAR
    assert not hasattr(arguments, "weights") or arguments.weights


def test_the_ids_are_the_programs_even_where_the_pickle_lacks_what_they_cover(device, job, pool, monkeypatch):
    def launch():
        configs = [config_for(size, device) for size in (1, 2)]
        return choice_of(tuner_of(named("wide"), configs, pre_hook=hook_with_a_wide_fingerprint), 2, device)

    launch()
    tune(job, pool)
    forbid_searches(monkeypatch)
    assert launch() == 2


def test_a_later_run_replaces_a_launch_and_its_old_data_goes(device, job, monkeypatch):
    for value in (1.0, 2.0):
        monkeypatch.setattr("tunepool.recordings.saving._RUN", f"the run with {value}")
        tuner = tuner_of(named("replaced"), [config_for(size, device) for size in (1, 2)])
        tuner[(1,)](torch.full((1,), value, device=device), 2)
    (saved,) = job.launches().values()
    assert load(job, saved).call.inputs["x"].tolist() == [2]
    job.remove_unused()
    assert {path.name for path in (job.path / "data").iterdir()} == {data.sha256 for data in saved.files}


def test_an_outline_follows_specializations_and_not_every_value():
    def outline(**arguments):
        return outline_of(arguments, constants={"BLOCK"})

    x = torch.zeros(64, 64)
    assert len({outline(seed=seed, scale=seed / 7) for seed in range(1 << 20, (1 << 20) + 2000)}) < 15
    different = [outline(size=size) for size in (1, 15, 16, 1 << 31)] + [outline(BLOCK=block) for block in (17, 19)]
    different += [outline(x=each) for each in (x, x.half(), x.flatten()[1:], triton.reinterpret(x, tl.int32))]
    different += [outline(x=TensorDescriptor.from_tensor(x, [side, side])) for side in (16, 32)]
    assert len(set(different)) == len(different)


class Mode(enum.IntEnum):
    COPY = 1


def test_a_launch_keeps_its_values_layouts_hooks_and_reference(device, job, pool, monkeypatch):
    bias = torch.full((1,), 5.0, device=device)  # it is no argument, so it is saved with the code

    def add_bias(arguments, reset_only=False):
        arguments["out"].copy_(bias)

    def reference(x, indices, out, mode):
        out.copy_(x[indices] + bias)

    @triton.jit
    def gather_onto(x, indices, out, mode, SHIFT: tl.constexpr):
        offsets = tl.arange(0, 4)
        tl.store(out + offsets, tl.load(out + offsets) + tl.load(x + tl.load(indices + offsets) + SHIFT))

    def launch():
        memory = torch.arange(64.0, device=device)
        x, out = memory[1:40], memory[41:45]
        configs = [triton.Config({"SHIFT": shift}) for shift in (1, 2, 0)]
        check = tunepool.Check(reference=reference)
        tuner = tunepool.autotune(configs, ["mode"], pre_hook=add_bias, check=check)(gather_onto)
        tuner[(1,)](x, torch.tensor([30, 2, 17, 0], device=device), out, Mode.COPY)
        return out.tolist()

    launch()
    (saved,) = job.launches().values()
    inputs = load(job, saved).call.inputs
    assert inputs["indices"].tolist() == [30, 2, 17, 0]
    assert inputs["out"].tolist() == [41, 42, 43, 44]
    assert inputs["out"].data_ptr() - inputs["x"].data_ptr() == 160
    assert inputs["x"].data_ptr() % 16 == 4

    (result,) = tune(job, pool)
    assert [trial.status for trial in result.trials] == ["wrong_result", "wrong_result", "ok"]
    assert result.verified == "reference"
    forbid_searches(monkeypatch)
    assert launch() == [36, 8, 23, 6]


def test_launches_that_cannot_be_recorded_are_named_and_the_program_goes_on(device, job, monkeypatch, caplog):
    @tunepool.autotune([triton.Config({"BLOCK": block}) for block in (1, 2)], key=["size"])
    @triton.jit
    def store_one(x, size, BLOCK: tl.constexpr):
        tl.store(x, 1)

    monkeypatch.setenv("TUNEPOOL_RECORD_LIMIT", "1")
    other = torch.zeros(4, device=device)
    inputs = [torch.full((count,), size, device=device) for size, count in enumerate([100_000, 100_000, 200_000])]
    inputs.append(torch.tensor([0, other.data_ptr()], device=device))
    for size, x in enumerate(inputs):
        store_one[(1,)](x, size)
        assert x[0] == 1
    assert [launch.key for launch in job.launches().values()] == ["size=0"]
    assert "(size=1) is not recorded: it needs 0.8 MiB beside the 0.8 MiB that the recording holds" in caplog.text
    assert "(size=2) is not recorded: it needs 1.5 MiB, and --record-limit is 1.0 MiB" in caplog.text
    assert "(size=3) is not recorded: the argument x holds raw addresses" in caplog.text
    caplog.clear()
    misses.summarize()
    assert caplog.text.count("NOT recorded") == 3


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_killed_process_leaves_the_launches_that_it_had_finished(device, job, writes):
    tuner = tuner_of(named("killed"), [config_for(size, device) for size in (1, 2)])
    choice_of(tuner, 1, device)

    def die_while_writing():
        syncs = iter(range(2 * writes - 2))  # each file is synced, and then its folder
        os.fsync = lambda _: next(syncs, None) is None and os.kill(os.getpid(), signal.SIGKILL)
        tuner[(1,)](torch.ones(1), 2)

    assert in_a_fork(die_while_writing) == -signal.SIGKILL
    assert [launch.key for launch in job.launches().values()] == ["size=1"]
    tuner[(1,)](torch.ones(1), 2)
    assert [launch.key for launch in job.launches().values()] == ["size=1", "size=2"]
    job.verify(job.launches())
    assert sorted(os.listdir(job.path)) == ["data", "launches", "recording.json"]


def test_the_settings_of_the_tuning_apply(device, job, pool, tmp_path, monkeypatch):
    configs = [config_for(size, device) for size in (1, 2, 3)]
    for name in ("budgeted", "skipped"):
        choice_of(tuner_of(named(name), configs), 3, device)
    settings = tmp_path / "settings.toml"
    settings.write_text("[kernels.budgeted]\nmax_trials = 2\ntime_budget = 600\n[kernels.skipped]\nskip = true\n")
    monkeypatch.setenv("TUNEPOOL_SETTINGS", str(settings))
    monkeypatch.setattr("tunepool.api.settings._warn_at_exit", lambda: None)
    budgeted, skipped = tune(job, pool)
    assert len(budgeted.trials) == 2
    assert skipped is None


def test_a_launch_that_fails_keeps_no_other_from_being_tuned(device, job, pool, caplog):
    class NeedsAPackage:
        def __call__(self, *_, **__):
            pass

        def __reduce__(self):
            return __import__, ("not_installed_here",)

    configs = [config_for(size, device) for size in (1, 2)]
    choice_of(tuner_of(named("unloadable"), configs, pre_hook=NeedsAPackage()), 2, device)
    choice_of(tuner_of(named("all_wrong"), configs, check=tunepool.Check(reference=lambda x, _: x.add_(7))), 2, device)
    choice_of(tuner_of(named("sound"), configs), 2, device)
    unloadable, all_wrong, sound = tune(job, pool)
    assert "cannot load unloadable (size=2): ModuleNotFoundError: No module named 'not_installed_here'" in caplog.text
    assert (unloadable.best, all_wrong.best, sound.best.config) == (None, None, configs[1])


# The format.


def edit_launch(job, **fields):
    ((path, _),) = job.launches().items()
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.seam
@pytest.mark.parametrize("python", [None, "3.0"], ids=["as it is", "from another Python"])
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_format_1_is_tuned_with_any_triton_and_its_program_finds_the_result(unpacked, installed, pool, python):
    if python is not None:
        edit_launch(unpacked, python=python)
    unpacked.verify(unpacked.launches())
    (result,) = tune(unpacked, pool)
    assert [trial.status for trial in result.trials] == ["ok", "ok"]
    assert result.verified == "majority"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TUNEPOOL_FORCE")
        forbid_searches(patch)
        recorded_program.main()


def test_the_current_format_has_a_file_that_later_versions_must_open():
    assert FIXTURE.name == f"recording_format_{recordings.FORMAT}.zip"


def test_a_pickle_names_none_of_our_modules_but_that_of_the_tags(device, job):
    options = {"buckets": {"size": [8]}, "check": tunepool.Check(rtol=0.1), "reset_to_zero": ["x"]}
    choice_of(tuner_of(named("tagged"), [config_for(size, device) for size in (1, 2)], **options), 2, device)
    (saved,) = job.launches().values()
    pickled = (job.path / "data" / saved.pickle.sha256).read_bytes()
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("tunepool") and text in sys.modules} == {"tunepool.protocol.tags"}


def test_hooks_of_another_python_are_refused_by_name(device, job, pool, caplog):
    configs = [config_for(size, device) for size in (1, 2)]
    choice_of(tuner_of(named("hooked"), configs, pre_hook=lambda *_, **__: None), 2, device)
    edit_launch(job, python="3.0")
    (result,) = tune(job, pool)
    assert "as bytecode of Python 3.0" in result.error


@pytest.mark.seam
def test_a_kernel_with_a_closure_is_rebuilt_for_another_python():
    step = tl.constexpr(3)

    @triton.jit
    def advance(x, BLOCK: tl.constexpr = 4):
        tl.store(x, step)

    snapshot = snapshot_of(advance)
    rebuilt = object.__new__(type(advance))
    kernels._restore_kernel(rebuilt, replace(snapshot, code=b"unreadable", hash=None).for_this_python())
    assert fingerprint(rebuilt) == fingerprint(advance)
    assert rebuilt.cache_key == advance.cache_key


@pytest.fixture
def frequent_switches():
    """Have threads take turns as often as they can, and garbage collections come as often as in a program."""
    interval = sys.getswitchinterval()
    thresholds = gc.get_threshold()
    sys.setswitchinterval(1e-6)
    gc.set_threshold(700)
    yield
    sys.setswitchinterval(interval)
    gc.set_threshold(*thresholds)


def side_by_side(function, items):
    tasks = {index: functools.partial(function, item) for index, item in enumerate(items)}
    results = run_on_threads(tasks, threading.Event())
    return [results[index] for index in tasks]


@pytest.mark.seam
@pytest.mark.parametrize("kind", [triton.JITFunction, InterpretedFunction])
def test_kernels_of_one_file_that_are_rebuilt_at_once_each_keep_their_own_source(kind, monkeypatch):
    def first(x):
        tl.store(x, 1)

    def second(x):
        tl.store(x, 2)

    snapshots = [snapshot_of(kind(function)) for function in (first, second)]
    whole_file = linecache.getlines(__file__)
    both_are_reading = threading.Barrier(2, timeout=PATIENCE)
    read = inspect.getsourcelines

    def read_together(function):
        both_are_reading.wait()
        assert linecache.getlines(__file__) == whole_file  # other threads pickle and report code of this file
        return read(function)

    def rebuild(snapshot):
        kernel = object.__new__(kind)
        kernels._restore_kernel(kernel, snapshot)
        return kernel

    with monkeypatch.context() as patch:
        patch.setattr(inspect, "getsourcelines", read_together)
        rebuilt = side_by_side(rebuild, snapshots)
    for kernel, snapshot in zip(rebuilt, snapshots, strict=True):
        again = snapshot_of(kernel)
        assert (again.lines, again.source, again.location) == (snapshot.lines, snapshot.source, snapshot.location)
        if kind is InterpretedFunction:
            code = kernel.rewrite().__code__
            assert code is not kernel.fn.__code__  # the interpreter keeps a function whose source it cannot read
            assert (code.co_name, code.co_filename, code.co_firstlineno) == (kernel.__name__, *snapshot.location)
        else:
            assert kernel.cache_key == kind(first if kernel.__name__ == "first" else second).cache_key


@pytest.mark.usefixtures("frequent_switches")
def test_launches_that_import_parts_of_one_package_are_loaded_side_by_side(device, job, tmp_path, monkeypatch, request):
    parts = [f"part_{number}" for number in range(4)]
    package = tmp_path / "site-packages" / "package_of_hooks"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("".join(f"from .{part} import hook\n" for part in parts))
    for part in parts:
        (package / f"{part}.py").write_text("def hook(arguments, reset_only=False):\n    pass\n")
    monkeypatch.syspath_prepend(package.parent)

    def forget_the_package():
        for name in (package.name, *(f"{package.name}.{part}" for part in parts)):
            sys.modules.pop(name, None)

    request.addfinalizer(forget_the_package)
    configs = [config_for(size, device) for size in (1, 2)]
    for part in parts:
        hook = importlib.import_module(f"{package.name}.{part}").hook
        choice_of(tuner_of(named(part), configs, pre_hook=hook), 2, device)
    launches = job.launches().values()
    all_have_begun = threading.Barrier(len(parts), timeout=PATIENCE)

    def load_with_the_others(launch):
        all_have_begun.wait()
        return load(job, launch).kernel.__name__

    for _ in range(50):  # Python's locks of the package and of its parts deadlock only in some orders
        forget_the_package()
        assert sorted(side_by_side(load_with_the_others, launches)) == parts


@pytest.mark.usefixtures("frequent_switches")
def test_threads_may_parse_while_a_collection_runs_python_code():
    source = Path(__file__).read_text()

    def let_others_run(phase, counts):
        """Run Python code during a collection, as a finalizer does, so that another thread can take the GIL."""

    def parse_at(depth):
        return parse_at(depth - 1) if depth else {len(ast.parse(source).body) for _ in range(20)}

    gc.callbacks.append(let_others_run)
    try:
        found = side_by_side(parse_at, range(4))
    finally:
        gc.callbacks.remove(let_others_run)
    assert found == [{len(ast.parse(source).body)}] * 4


def largest_data(job):
    return max((job.path / "data").iterdir(), key=lambda path: path.stat().st_size)


DAMAGE = {
    "there is no such folder": lambda job: shutil.rmtree(job.path),
    "it has no recording.json": lambda job: (job.path / "recording.json").unlink(),
    "is not tunepool's": lambda job: (job.path / "recording.json").write_text("[]"),
    "has format 2": lambda job: (job.path / "recording.json").write_text('{"kind": "tunepool.recording", "format": 2}'),
    "is damaged: Expecting": lambda job: next((job.path / "launches").iterdir()).write_text("{"),
    "$.pickle.sha256": functools.partial(edit_launch, pickle={"sha256": "../recording.json", "size": 1}),
    "does not match its checksum": lambda job: os.truncate(largest_data(job), 10),
    "cannot be read (No such file": lambda job: largest_data(job).unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_recording_gets_an_error_and_changes_nothing(unpacked, tmp_path, message):
    DAMAGE[message](unpacked)
    before = contents(tmp_path)
    assert message in tunepool_command(tmp_path / "home", "tune", unpacked.path, status=1)
    assert contents(tmp_path) == before


def test_tuning_into_a_store_that_cannot_be_written_is_refused(unpacked, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write the store" in tunepool_command(tmp_path / "file" / "home", "tune", unpacked.path, status=1)


def test_a_folder_with_other_files_or_a_newer_recording_is_not_recorded_into(unpacked, tmp_path):
    DAMAGE["has format 2"](unpacked)
    before = contents(tmp_path)
    for folder, message in [(tmp_path, "it holds other files"), (unpacked.path, "has format 2")]:
        assert message in tunepool_command(tmp_path / "home", "run", "--record", folder, "--", "/no/command", status=2)
    assert contents(tmp_path) == before


# Whole programs.

RANKS_PROGRAM = """
import os, torch, triton
from ahead import choice_of, config_for, named

def hook(arguments):
    from own_package import helpers
    helpers.prepare(arguments)

configs = [config_for(size, DEVICE) for size in (1, 20, 21, 30)]
for config in configs:
    config.pre_hook = hook
tuner = triton.autotune(configs, ["size"])(named("of_ranks"))
sizes = (30, 20 + int(os.environ["RANK"]))
os.write(1, f"{[choice_of(tuner, size, DEVICE) for size in sizes]}\\n".encode())
"""


@pytest.mark.slow
def test_two_ranks_record_and_a_daemon_tunes_without_their_program(device, tmp_path, cluster):
    program = tmp_path / "program"
    (program / "own_package").mkdir(parents=True)
    (program / "own_package" / "__init__.py").write_text("")
    (program / "own_package" / "helpers.py").write_text("def prepare(arguments):\n    arguments['x'].zero_()\n")
    source = f"DEVICE = {device!r}\n{RANKS_PROGRAM}"
    environment = {"TUNEPOOL_HOME": str(tmp_path / "home")}
    wrapper = (*TUNEPOOL, "run", "--record", tmp_path / "job", "--", *torchrun(2), "--no-python")
    output, errors = run_script(program, source, env=environment, wrapper=wrapper)
    assert output.splitlines() == ["[1, 1]", "[1, 1]"]
    assert errors.count("2 keys had no result") == 2

    cluster.serve()
    cluster.node(devices="cpu" if device == "cpu" else "cuda:0", cores=2)
    hidden = program.rename(tmp_path / "hidden")
    command = ["tune", tmp_path / "job", "--report", tmp_path / "report.html"]
    client = environment | cluster.variables() | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    tuning = f"import sys; from tunepool.cli.app import app; app({list(map(str, command))})"
    output, errors = run_script(tmp_path, tuning, env=client)
    assert "3 tuned, 0 stored already, 0 failed" in output
    assert "another fingerprint" not in errors
    assert "of_ranks (size=21)" in (tmp_path / "report.html").read_text()

    hidden.rename(program)
    output, errors = run_script(program, source, env=environment | {"RANK": "1"}, wrapper=(*TUNEPOOL, "run", "--"))
    assert output == "[30, 21]\n"
    assert errors.count("stored result") == 2


ON_A_SIMULATED_GPU = """
import os, simulated_gpu, torch, triton, triton.language as tl, tunepool

compile_here = triton.JITFunction._do_compile
simulated_gpu.plug_in()
if "TUNEPOOL_RECORD" in os.environ:
    triton.JITFunction._do_compile = compile_here

def stages_hook(backend=None, stages=None, *rest):
    return "a key", "1"

if os.environ["HAS_A_STAGES_HOOK"] == "True":
    triton.knobs.runtime.add_stages_inspection_hook = stages_hook

configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in [(8, 64), (8, 2), (8, 1)]]

@tunepool.autotune(configs, key=[])
@simulated_gpu.jit
def kernel(x, stride, BLOCK: tl.constexpr):
    tl.store(x + stride * tl.arange(0, BLOCK), 1)

for stride in (1, 16, 32, 3):
    kernel[(1,)](torch.zeros(512), stride)
"""
TUNING_FOR_IT = """
import simulated_gpu
atexit.unregister(gc.freeze)  # with it, Triton would report leaks in any case
from tunepool.api import recording
from tunepool.cli.app import app

recording.handle_for = lambda pool, _: simulated_gpu._handle_for_a_kernel(pool, "H100")
app(["tune", "job"])
"""


@pytest.mark.slow
@pytest.mark.seam
@pytest.mark.parametrize("has_hook", [False, True], ids=["plain", "with a stages hook"])
def test_a_frozen_program_compiles_nothing_even_for_the_other_specializations_of_a_key(tmp_path, has_hook):
    def run(source, cache, **variables):
        own = {"TUNEPOOL_HOME": "home", "TUNEPOOL_DEVICES": "cpu", "TRITON_CACHE_DIR": str(tmp_path / cache)}
        return run_script(tmp_path, source, env=own | variables | {"HAS_A_STAGES_HOOK": str(has_hook)})

    run(ON_A_SIMULATED_GPU, "recording", TUNEPOOL_RECORD="job")
    assert [launch.is_variant for launch in Recording(tmp_path / "job").launches().values()] == [False, True, True]
    assert "leaked" not in run(TUNING_FOR_IT, "tuning")[1]
    run(ON_A_SIMULATED_GPU, "frozen", TUNEPOOL_FROZEN="1", TUNEPOOL_STRICT="1")
    # The first config has more threads than a block can have.
    assert Journal(tmp_path).read() == ["2"] * 4 + ["1"] * 4
    assert not list((tmp_path / "frozen").rglob("*.cubin"))
