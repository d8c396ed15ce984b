"""`install`, `uninstall` and `tunepool run`: libraries that nobody has edited."""

import signal
import sys
import textwrap

import pytest
import torch
import triton
from triton.runtime import Autotuner

import tunepool
from kernels import CRASHER, SIZE, add_one, blocks, failed, grid, launch_on_zeros, tuned
from support import FAR, Doorbell, Journal, start_tunepool_run, torchrun, tunepool_run


def make_autotuner(kind, configs=None, reset_to_zero=None):
    """Return an autotuner of this class around `add_one`. Its default configs include one that crashes."""
    kernel = triton.jit(add_one)
    return kind(kernel, kernel.arg_names, configs or [CRASHER, *blocks(512, 1024)], ["size"], reset_to_zero, None)


class WithPresets(Autotuner):
    """This autotuner writes a config for size 10 into its own cache."""

    def run(self, *args, **kwargs):
        self.cache[10, "torch.float32"] = triton.Config({"BLOCK": 16})
        return super().run(*args, **kwargs)


class WithItsOwnLoop(Autotuner):
    """This autotuner times its configs without calling `Autotuner.run`."""

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.configs_timings = {config: self._bench(*args, config=config, **kwargs) for config in self.configs}
        return self.fn.run(*args, **kwargs, **min(self.configs_timings, key=self.configs_timings.get).all_kwargs())


class WithAFilter(Autotuner):
    """This autotuner refuses to time its largest block."""

    def _bench(self, *args, config, **kwargs):
        return [float("inf")] * 3 if config.kwargs["BLOCK"] == 1024 else super()._bench(*args, config=config, **kwargs)


@pytest.mark.seam
@pytest.mark.parametrize("kind", [Autotuner, WithPresets, WithItsOwnLoop, WithAFilter])
def test_autotuners_made_before_install_are_protected_whatever_their_class(request, device, kind, caplog):
    kernel = make_autotuner(kind)
    request.getfixturevalue("installed")
    assert launch_on_zeros(kernel, device) == [1]
    assert failed(kernel) == ([CRASHER, *blocks(1024)] if kind is WithAFilter else [CRASHER])
    assert caplog.text.count("best is") == 1


@pytest.mark.seam
def test_a_config_written_to_the_cache_is_used_without_a_search(installed, device, caplog):
    kernel = make_autotuner(WithPresets)
    x = torch.zeros(SIZE, device=device)
    kernel[grid](x, 10)
    assert kernel.best_config.kwargs == {"BLOCK": 16}
    assert x.sum().item() == 10
    assert caplog.text == ""


@pytest.mark.seam
def test_hooks_that_are_set_on_an_autotuner_run_in_the_trials(installed, device, tmp_path):
    journal = Journal(tmp_path)
    kernel = make_autotuner(Autotuner, reset_to_zero=["x"])
    kernel.pre_hook = lambda arguments, reset_only=False: journal.add(f"{reset_only} {len(kernel.configs)}")
    assert launch_on_zeros(kernel, device) == [1]
    assert set(journal.read()) == {"False 3", "True 3"}


@pytest.mark.seam
def test_a_subclass_that_times_in_its_own_way_is_named(installed, device, caplog):
    class Guessing(Autotuner):
        def _bench(self, *args, config, **kwargs):
            return -config.kwargs["BLOCK"]

    kernel = make_autotuner(Guessing)
    assert launch_on_zeros(kernel, device) == [1]
    assert kernel.best_config.kwargs == {"BLOCK": 1024}
    assert "Guessing._bench times configs in its own way" in caplog.text


@pytest.mark.seam
def test_a_subclass_that_catches_errors_does_not_get_a_crasher_launched(installed, device):
    class Forgiving(Autotuner):
        def _bench(self, *args, **kwargs):
            try:
                return super()._bench(*args, **kwargs)
            except Exception:
                return [float("inf")] * 3

    with pytest.raises(tunepool.NoValidConfig):
        launch_on_zeros(make_autotuner(Forgiving, [CRASHER, triton.Config({"BLOCK": 512, "STRAY": FAR})]), device)


def test_uninstall_gives_back_tritons_own_methods():
    before = dict(vars(Autotuner))
    tunepool.uninstall()
    for _ in range(2):
        tunepool.install()
    assert Autotuner.run is not before["run"]
    tunepool.uninstall()
    assert dict(vars(Autotuner)) == before


@pytest.mark.seam
def test_disable_leaves_everything_to_triton(installed, device, monkeypatch, caplog):
    def once(launch, quantiles):
        launch()
        return [1.0] * 3

    earlier = tuned(None, blocks(512, 1024), do_bench=once)
    monkeypatch.setenv("TUNEPOOL_DISABLE", "1")
    later = tuned(None, blocks(512, 1024), do_bench=once)
    assert type(later) is Autotuner
    # Triton's own trials run on the caller's tensor, so each adds one.
    assert launch_on_zeros(earlier, device) == launch_on_zeros(later, device) == [3]
    assert caplog.text == ""
    tunepool.uninstall()
    tunepool.install()
    assert Autotuner.run.__module__.startswith("triton.")


@pytest.mark.seam
def test_install_refuses_a_bad_value_of_disable(installed, monkeypatch):
    tunepool.uninstall()
    monkeypatch.setenv("TUNEPOOL_DISABLE", "maybe")
    with pytest.raises(ValueError, match="TUNEPOOL_DISABLE must be 1 or 0"):
        tunepool.install()


@pytest.mark.slow
def test_run_protects_every_rank_of_an_unedited_program(device, tmp_path):
    source = f"""
    import os, torch, triton, triton.language as tl

    @triton.autotune([triton.Config({{"STRAY": s}}, num_warps=w) for s, w in (({FAR}, 1), (0, 1), (0, 2))], key=[])
    @triton.jit
    def kernel(x, STRAY: tl.constexpr):
        tl.store(x + STRAY, tl.load(x) + 1)

    x = torch.ones(1, device={device!r})
    kernel[(1,)](x)
    os.write(1, f"rank {{os.environ['RANK']}}: {{x.item()}}\\n".encode())
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    status, output, errors = tunepool_run("--", *torchrun(2), "train.py", cwd=tmp_path)
    assert status == 0, errors
    assert sorted(output.splitlines()) == ["rank 0: 2.0", "rank 1: 2.0"], errors
    assert "1 x crashed" in errors or "stored result" in errors


def test_run_passes_on_streams_arguments_and_the_exit_status():
    script = 'cat; printf "%s|" "$@"; echo oops >&2; exit 7'
    arguments = ("--help", "a b", "$HOME;", "--", "")
    expected = (7, "in --help|a b|$HOME;|--||", "oops\n")
    assert tunepool_run("--", "sh", "-c", script, "sh", *arguments, stdin="in ") == expected
    assert tunepool_run("sh", "-c", script, "sh", *arguments, stdin="in ") == expected
    assert tunepool_run("--", "sh", "-c", "yes | head -1") == (0, "y\n", "")


@pytest.mark.parametrize("flags", [[], ["--checkpoint-dir", "store"]])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_run_passes_on_signals(tmp_path, number, flags):
    bell = Doorbell(tmp_path)
    code = f"import signal; signal.signal({number:d}, signal.SIG_DFL); print(file=open({bell.path!r}, 'w'), flush=True)"
    with start_tunepool_run(*flags, "--", sys.executable, "-c", f"{code}; signal.pause()", cwd=tmp_path) as process:
        bell.wait()
        process.send_signal(number)
    assert process.returncode == -number


def test_run_names_a_command_that_cannot_start(tmp_path):
    status, _, errors = tunepool_run("--", "no-such-program")
    assert status == 127
    assert errors == "tunepool: cannot run 'no-such-program': No such file or directory\n"
    assert tunepool_run("--", str(tmp_path))[0] == 126
    assert tunepool_run()[0] == 2


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--record", "--", "true"], 2, "--record needs a value"),
        (["--checkpoint-dir", "--", "true"], 2, "--checkpoint-dir needs a value"),
        (["train.py"], 127, "Put `python` before"),
    ],
)
def test_run_names_a_slip_in_its_command_line(tmp_path, monkeypatch, arguments, status, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    returned, _, errors = tunepool_run(*arguments)
    assert (returned, words in errors) == (status, True), errors
    assert [file.name for file in tmp_path.iterdir()] == ["train.py"]


def test_run_changes_nothing_until_triton_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("THEIRS = True")
    code = """
    import importlib.util, sitecustomize, sys
    assert sitecustomize.THEIRS and not any(entry.endswith("boot") for entry in sys.path)
    assert importlib.util.find_spec("triton") and "tunepool" not in sys.modules
    import triton.runtime.autotuner
    assert not {"torch", "zmq"} & sys.modules.keys()
    print(triton.runtime.Autotuner.run.__module__, type(triton.__loader__).__name__)
    """
    result = tunepool_run("--", sys.executable, "-c", textwrap.dedent(code), path=[tmp_path])
    assert result == (0, "tunepool.api.autotuner SourceFileLoader\n", "")


@pytest.mark.parametrize(
    "use",
    ["install()", pytest.param("tune", marks=pytest.mark.slow), pytest.param("autotune", marks=pytest.mark.slow)],
)
def test_run_works_with_a_program_that_uses_tunepool_itself(use):
    code = f"import tunepool; tunepool.{use}; import triton; print(triton.runtime.Autotuner.run.__module__)"
    assert tunepool_run("--", sys.executable, "-c", code) == (0, "tunepool.api.autotuner\n", "")


def test_run_says_so_if_a_python_lacks_tunepool():
    status, _, errors = tunepool_run(
        "--", sys.executable, "-c", "import sys; sys.modules['tunepool'] = None; import triton"
    )
    assert status == 0
    assert "Triton's own autotuner is used" in errors
