"""The manual's snippets, as they are written. Each test supplies the names that its snippet takes for granted."""

import importlib.metadata
import re
import textwrap
from pathlib import Path

import pytest

from support import run_script

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow

PRELUDE = """
import functools, torch, triton, triton.language as tl, tunepool

@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)

def make_arguments(size):
    return torch.rand(size, device=DEVICE), torch.rand(size, device=DEVICE)

def fn(config, x, y):
    out, block = torch.empty_like(x), config.get("BLOCK", 256)
    add[(triton.cdiv(len(x), block),)](x, y, out, len(x), block, num_warps=config["num_warps"])
    return out

x, y = make_arguments(n := 5000)
"""


def snippet(page, holding):
    (found,) = (each for each in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S) if holding in each)
    return found


def run(folder, device, *parts):
    source = "\n".join([f"DEVICE = {device!r}", PRELUDE, *map(textwrap.dedent, parts)])
    return run_script(folder, source, env={"TUNEPOOL_HOME": str(folder / "home")})[0].splitlines()


def test_the_readmes_callable_and_sweep(device, tmp_path):
    # A test has one GPU at most.
    tune = snippet("README.md", "tunepool.tune(").replace('"cuda:0", "cuda:1"', repr(device))
    given = """
        space, default = {"BLOCK": [128, 1024], "num_warps": [4]}, {"BLOCK": 128, "num_warps": 4}
        cases = {size: functools.partial(make_arguments, size) for size in (16, 512)}
    """
    (best,) = run(tmp_path, device, tune, given, snippet("README.md", "tunepool.sweep("))
    assert best.startswith("{'BLOCK': ")
    assert "baseline" in (tmp_path / "report.html").read_text()


def test_a_sweep_and_a_strategy_of_ones_own(device, tmp_path):
    given = 'moe, DEFAULT = fn, {"BM": 64, "BN": 64, "num_warps": 4, "num_stages": 3}'
    sweep = snippet("docs/sweeps.md", "tunepool.Space(")
    sweep = sweep if device == "cuda" else sweep.replace('"all"', '["cpu"]')
    lines = run(tmp_path, device, given, sweep, snippet("docs/sweeps.md", "class Descent"))
    assert [line.split()[0] for line in lines] == ["1", "16", "256", "4096"]


def test_a_reference(device, tmp_path):
    given = 'configs = [triton.Config({"BM": rows, "BN": 32, "BK": 32}) for rows in (16, 32)]'
    body = """:
    rows, all_of_them = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, 32)
    product = tl.dot(tl.load(a + rows * K + all_of_them), tl.load(b + all_of_them[:, None] * N + all_of_them))
    tl.store(c + rows * N + all_of_them, product)
"""
    use = """
        a, b, c = (torch.randn(32, 32, device=DEVICE, dtype=torch.float16) for _ in range(3))
        matmul[lambda meta: (32 // meta["BM"],)](a, b, c, 32, 32, 32)
        print(torch.allclose(c, a @ b, atol=0.05))
    """
    kernel = snippet("docs/checks.md", "def reference").replace(": ...\n", body)
    assert run(tmp_path, device, given, kernel, use) == ["True"]


@pytest.mark.gpu
def test_autotune_launch(tmp_path):
    launch = snippet("docs/autotune-launch.md", "autotune_launch(")
    assert run(tmp_path, "cuda", "out = torch.zeros_like(x)", launch, "print(torch.equal(out, x + y))") == ["True"]


def test_the_adapter_for_c_prints_what_it_says(tmp_path):
    source = snippet("docs/adding-a-language.md", "def tune_c")
    assert run_script(tmp_path, source)[0] == source.rpartition("# ")[2]


def test_the_command_for_other_vendors_installs_all_but_torch_and_triton():
    required = [each for each in importlib.metadata.requires("tunepool") if "extra ==" not in each]
    names = sorted({re.match(r"[\w-]+", each)[0] for each in required} - {"torch", "triton"})
    assert f"pip install --no-deps .\npip install {' '.join(names)}\n" in (ROOT / "docs" / "moving.md").read_text()
