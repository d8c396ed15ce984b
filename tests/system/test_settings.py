"""Options for kernels that the user cannot edit: those of `install`, and the settings file."""

import logging
import re
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl

import tunepool
from kernels import blocks, failed
from support import tunepool_command, tunepool_run
from tunepool import Check
from tunepool.api.autotuner import settings_of


def double(x, out, scratch, size, BLOCK: tl.constexpr):
    """Double `x` into `out`. The largest tile leaves another value in `scratch` than the others do."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < size), offsets < size)
    tl.store(scratch, 1.0 + (BLOCK == 128))


def doubled(x, out):
    out.copy_(2 * x)


def make_kernel(decorator=triton.autotune, **options):
    """Return a new autotuner around `double`."""
    return decorator(blocks(16, 32, 64, 128), ["size"], **options)(triton.jit(double))


def launch(kernel, device, size=100):
    """Launch the kernel, check its output, and return the kernel."""
    x, out, scratch = (torch.ones(length, device=device) for length in (size, size, 1))
    kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, out=out, scratch=scratch.zero_(), size=size)
    assert out.unique().tolist() == [2]
    return kernel


@pytest.fixture
def write_settings(tmp_path, monkeypatch):
    """Return a function that writes a text to a new file, and makes that the settings file."""

    def write_settings(text):
        path = tmp_path / f"settings {len(list(tmp_path.iterdir()))}.toml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        monkeypatch.setenv("TUNEPOOL_SETTINGS", str(path))
        return path

    monkeypatch.setenv("TUNEPOOL_FORCE", "1")
    yield write_settings
    tunepool.uninstall()


def test_the_settings_that_a_warning_suggests_keep_the_config(default_pool, device, write_settings, caplog):
    tunepool.install()
    assert failed(launch(make_kernel(), device)) == blocks(128)
    assert 'check=tunepool.Check(ignore=["scratch"])' in caplog.text
    write_settings(re.search(r"--settings`:\n(.*\n.*)", caplog.text)[1])
    caplog.clear()
    assert failed(launch(make_kernel(), device)) == []
    assert "verified by majority" in caplog.text


def test_install_takes_the_decorators_options_and_skips_names_that_a_kernel_lacks(default_pool, device, write_settings):
    tunepool.install(check=Check(ignore=["scratch", "other"]), buckets={"size": [128], "M": [1]})
    kernel = launch(launch(make_kernel(), device), device, size=90)
    assert failed(kernel) == []
    assert len(kernel.cache) == 1
    tunepool.install(max_trials=2, check=None)
    assert len(launch(make_kernel(), device).configs_timings) == 2


def test_a_file_gives_a_reference_and_buckets_to_the_decorator_too(
    default_pool, device, write_settings, caplog, monkeypatch
):
    monkeypatch.setitem(sys.modules, "references", sys.modules[__name__])
    write_settings("""
        [kernels."dou*"]
        reference = "references:doubled"
        buckets.size = "triton:next_power_of_2"
    """)
    kernel = launch(launch(make_kernel(tunepool.autotune, check=Check(ignore="scratch")), device), device, size=90)
    assert failed(kernel) == []
    assert len(kernel.cache) == 1
    assert "verified by reference" in caplog.text


def test_a_skipped_kernel_is_left_to_triton(default_pool, device, write_settings, caplog):
    write_settings("[kernels.double]\nskip = true")
    tunepool.install()
    with caplog.at_level(logging.INFO):
        kernel = launch(make_kernel(do_bench=lambda launch, quantiles: [1.0] * 3), device)
    assert len(kernel.configs_timings) == 4
    assert failed(kernel) == []
    assert caplog.text == ""


def test_an_exact_name_overrules_globs_and_globs_overrule_the_code(write_settings):
    write_settings(f"""
        [kernels.double]
        timeout = 1
        strategy = "random"
        atol = {{ out = 0.5, other = 2 }}
        [kernels."*"]
        timeout = 2
        compile_timeout = 2
        max_trials = 3
        ignore = "scratch"
        [kernels."{__name__}.*"]
        compile_timeout = 4
        [kernels."elsewhere.*"]
        check = false
    """)
    tunepool.install(timeout=9, seed=9, check=Check(ignore="x", compare=torch.equal))
    options = settings_of(make_kernel()).options
    assert options.timeout == 1
    assert options.compile_timeout == 4
    assert vars(options.policy) == {"strategy": "random", "max_trials": 3, "time_budget": None, "seed": 9}
    assert options.check == Check(atol={"out": 0.5}, ignore=["scratch", "x"])
    assert settings_of(make_kernel(tunepool.autotune)).options.policy.seed is None


def test_a_table_that_changes_nothing_for_a_kernel_keeps_its_stored_results(write_settings):
    write_settings('[kernels."*"]\nignore = ["other"]\nrtol.other = 1')
    assert settings_of(make_kernel()).options.check == Check()


def test_a_file_from_windows_reads_like_any_other(write_settings):
    write_settings(b"\xef\xbb\xbf# Gr\xc3\xb6\xc3\x9fe\r\n[kernels.double]\r\ncheck = false\r\n")
    assert settings_of(make_kernel()).options.check is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[kernels.a]\nignored = ["x"]', """[kernels."a"]: unknown field 'ignored'. Did you mean ignore?"""),
        ("[kernels.fla.ops]\nskip = true", "unknown field 'ops'. A name with dots needs quotes"),
        ("[kernel.a]\nskip = true", "unknown field 'kernel'"),
        ("[kernels]\nskip = true", "'skip' belongs under a line that names a kernel"),
        ("[[kernels]]\nskip = true", "kernels must hold a table for each kernel"),
        ("[kernels._dyt_*]", "line 1, column 15"),
        ('[kernels.a]\nskip = "true"', "skip must be true or false, not 'true'"),
        ('[kernels.a]\nrtol = "1e-2"', "rtol must be a number"),
        ("[kernels.a]\natol.x = -1", "atol of 'x' must be finite and not negative"),
        ("[kernels.a]\nignore = [1.5]", "ignore takes the names or positions"),
        ("[kernels.a]\ntimeout = 0", "timeout must be a positive, finite number of seconds"),
        ("[kernels.a]\nmax_trials = 2.5", "max_trials must be a whole number"),
        ('[kernels.a]\nstrategy = "best"', "strategy must be 'exhaustive'"),
        ("[kernels.a]\nbuckets = [1, 2]", "buckets must be a table by argument name"),
        ('[kernels.a]\nbuckets.M = ["1"]', "the buckets of 'M' must be a list of upper bounds"),
        ('[kernels.a]\nreference = "torch.mm"', 'reference must name a function as "module:function"'),
        ("[kernels.a]\ncheck = false\nrtol = 1", "rtol has no effect beside check = false"),
        ('[kernels.a]\ncompare = "a:b"\natol = 1', "atol has no effect beside compare"),
        ("[kernels.a]".encode("utf-16"), "can't decode"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_anything_runs(write_settings, tmp_path, text, words):
    path = write_settings(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{re.escape(words)}"):
        tunepool.install()
    assert words in tunepool_command(tmp_path, "run", "--settings", path, "--", "no such command", status=2)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('strategy = "random"', "the settings of double, from .*needs max_trials or time_budget"),
        ('reference = "no_such_module:f"', "reference names 'no_such_module:f', which cannot be imported"),
        ('compare = "broken_module:f"', "compare names 'broken_module:f', which cannot be imported: division"),
        ('buckets.size = "math:pi"', "buckets names 'math:pi', which is not a function"),
    ],
)
def test_a_mistake_that_shows_only_with_a_kernel_is_raised_at_its_launch(
    write_settings, line, words, tmp_path, monkeypatch
):
    (tmp_path / "broken_module.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    write_settings(f"[kernels.double]\n{line}")
    tunepool.install()
    with pytest.raises(ValueError, match=words):
        launch(make_kernel(), "cpu")


def test_install_names_a_wrong_option(write_settings):
    with pytest.raises(TypeError, match=r"no option 'timout'\. Did you mean timeout"):
        tunepool.install(timout=1)
    with pytest.raises(TypeError, match=r"check must be a tunepool\.Check"):
        tunepool.install(check=False)


def test_names_that_matched_nothing_are_warned_of_at_exit_but_not_by_a_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "my settings.toml").write_text('[kernels.add_on]\n[kernels."add_*"]\nignore = ["x", "y"]')
    (tmp_path / "job.py").write_text(
        "import kernels, torch, triton\n"
        "triton.autotune(kernels.blocks(8), [])(triton.jit(kernels.add_one))[(1,)](torch.zeros(8), 8)"
    )
    launcher = (
        f"import subprocess, sys, triton; subprocess.run([sys.executable, {str(tmp_path / 'job.py')!r}], cwd='/')"
    )
    status, _, errors = tunepool_run(
        "--settings", "my settings.toml", "--", sys.executable, "-c", launcher, cwd=tmp_path
    )
    assert status == 0
    assert [line.partition(".toml, ")[2] for line in errors.splitlines()] == [
        """[kernels."add_*"]: ignore names 'y', which none of its kernels has as an argument""",
        '[kernels."add_on"] matched no autotuned kernel that this process launched',
    ]
