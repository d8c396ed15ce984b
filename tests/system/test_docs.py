"""These tests run the manual's snippets as they are written, and supply the names that each one takes for granted."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import PATIENCE, run_script

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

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
    out = torch.empty_like(x)
    block = config.get("BLOCK", 256)
    add[(triton.cdiv(len(x), block),)](x, y, out, len(x), block, num_warps=config["num_warps"])
    return out

n = 5000
x, y = make_arguments(n)
"""

# These parts of the tutorial's output depend on the run or on the device.
VARYING = [
    r"\b[0-9a-f]{8}\b",  # an id
    r"\d[\d,]*\.[\d.]+",  # a time, or Triton's version
    r"\d{4}-\d\d-\d\d \d\d:\d\d",
    r"(?<=BLOCK: )\d+(?=, SHIFT: 0)",  # the ranking of the correct configs
    r"cpu \(AMD EPYC\)",
    r"\b10000\b",
]


def code_blocks(page):
    """Return the language and the text of each code block of a page, in order."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def snippet(page, containing):
    """Return the page's one Python block that contains the given text."""
    (found,) = [text for language, text in code_blocks(page) if language == "python" and containing in text]
    return found


def run(folder, device, *parts):
    """Run the parts as one script after the prelude, and return the lines that it prints."""
    source = "\n".join([f"DEVICE = {device!r}", PRELUDE, *map(textwrap.dedent, parts)])
    output, _ = run_script(folder, source, env={"TUNEPOOL_HOME": str(folder / "home")})
    return output.splitlines()


def run_command(folder, command):
    """Run one of the tutorial's commands, and return all that it prints."""
    program, *arguments = shlex.split(command)
    programs = {"python": [sys.executable], "tunepool": [sys.executable, "-m", "tunepool"]}
    process = subprocess.run(
        [*programs[program], *arguments],
        cwd=folder,
        env=os.environ | {"TUNEPOOL_HOME": str(folder / "home")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert process.returncode == 0, process.stdout
    return process.stdout


def pattern_of(shown_line):
    """Return a pattern for a line of the tutorial's output, in which `...` and the varying parts match anything."""
    fixed_parts = re.split("|".join([r"\.\.\.", *VARYING]), " ".join(shown_line.split()))
    return ".*".join(map(re.escape, fixed_parts))


def check_console_block(folder, block):
    """Run each command of a block, and check that it prints every line that is shown below it."""
    for transcript in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, *shown_lines = transcript.splitlines()
        output = run_command(folder, command)
        printed_lines = [" ".join(line.split()) for line in output.splitlines()]
        for shown in shown_lines:
            pattern = pattern_of(shown)
            assert any(re.fullmatch(pattern, line) for line in printed_lines), f"{shown}\nis not in\n{output}"


def test_the_tutorial_prints_what_it_shows(device, tmp_path):
    script = tmp_path / "add.py"
    for language, text in code_blocks("docs/tutorial.md"):
        if language == "python" and not script.exists():
            script.write_text(text)
        elif language == "python":
            # The reader adds this line below the one that defines `configs`.
            script.write_text(re.sub(r"^configs = .*\n", rf"\g<0>{text}", script.read_text(), flags=re.MULTILINE))
        elif language == "console":
            if device == "cuda":
                text = text.replace("the worker died of SIGSEGV (Segmentation fault)", "...illegal memory access...")
                text = re.sub(r"(?<=\S)  +(?=config$|BLOCK: )", " ... ", text, flags=re.MULTILINE)  # the resources
            check_console_block(tmp_path, text)
    assert "configs.append" in script.read_text()


@pytest.mark.slow
def test_the_steps_to_ship_a_table_leave_a_library_that_times_nothing(device, tmp_path):
    (tmp_path / "mylib").mkdir()
    script = ["set -e"]
    for language, text in code_blocks("docs/shipping.md"):
        if language == "python":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "diff":
            old, new = ("".join(line[1:] for line in text.splitlines(True) if line[0] == sign) for sign in "-+")
            (tmp_path / "edited.py").write_text((tmp_path / "mylib/ops.py").read_text().replace(old, new))
            script += ["cp edited.py mylib/ops.py", "export TRITON_PRINT_AUTOTUNING=1 PYTEST_ADDOPTS=-s"]
        else:
            script.append(text)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell = subprocess.run(["bash", "-c", "\n".join(script)], cwd=tmp_path, env=os.environ | path, capture_output=True)
    output = shell.stdout.decode()
    assert shell.returncode == 0, output + shell.stderr.decode()
    assert "2 tuned, 0 stored already, 0 failed" in output
    assert output.count("2 passed") == 2
    assert "Autotuning kernel" not in output
    assert "tuned.prune" in (tmp_path / "mylib/ops.py").read_text()


def test_the_readmes_tune_and_sweep_run(device, tmp_path):
    # A test has one GPU at most.
    tune = snippet("README.md", "tunepool.tune(").replace('"cuda:0", "cuda:1"', repr(device))
    given = """
        space = {"BLOCK": [128, 1024], "num_warps": [4]}
        default = {"BLOCK": 128, "num_warps": 4}
        cases = {size: functools.partial(make_arguments, size) for size in (16, 512)}
    """
    (best,) = run(tmp_path, device, tune, given, snippet("README.md", "tunepool.sweep("))
    assert best.startswith("{'BLOCK': ")
    assert "baseline" in (tmp_path / "report.html").read_text()


def test_the_sweep_prints_a_winner_for_each_case(device, tmp_path):
    given = """
        moe = fn
        DEFAULT = {"BM": 64, "BN": 64, "num_warps": 4, "num_stages": 3}
    """
    sweep = snippet("docs/sweeps.md", "tunepool.Space(")
    if device == "cpu":
        sweep = sweep.replace('"all"', '["cpu"]').replace("max_trials=60", "max_trials=8")
    lines = run(tmp_path, device, given, sweep)
    assert [line.split()[0] for line in lines] == ["1", "16", "256", "4096"]


def test_the_custom_strategy_finds_a_winner_for_each_case(device, tmp_path):
    given = """
        space = {"BLOCK": [128, 256, 512], "num_warps": [4, 8]}
        cases = {size: functools.partial(make_arguments, size) for size in (16, 512)}
    """
    greedy = snippet("docs/sweeps.md", "class Greedy")
    use = "print([result.best.status == 'ok' for result in results.values()])"
    assert run(tmp_path, device, given, greedy, use) == ["[True, True]"]


def test_the_kernel_with_a_reference_gives_the_right_product(device, tmp_path):
    given = 'configs = [triton.Config({"BM": rows, "BN": 32, "BK": 32}) for rows in (16, 32)]'
    body = """:
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.arange(0, 32)
    product = tl.dot(tl.load(a + rows * K + columns), tl.load(b + columns[:, None] * N + columns))
    tl.store(c + rows * N + columns, product)
"""
    use = """
        a, b, c = (torch.randn(32, 32, device=DEVICE, dtype=torch.float16) for _ in range(3))
        matmul[lambda meta: (32 // meta["BM"],)](a, b, c, 32, 32, 32)
        print(torch.allclose(c, a @ b, atol=0.05))
    """
    kernel = snippet("docs/checks.md", "def reference").replace(": ...\n", body)
    assert run(tmp_path, device, given, kernel, use) == ["True"]


@pytest.mark.gpu
def test_autotune_launch_gives_the_right_sum(tmp_path):
    launch = snippet("docs/autotune-launch.md", "autotune_launch(")
    assert run(tmp_path, "cuda", "out = torch.zeros_like(x)", launch, "print(torch.equal(out, x + y))") == ["True"]


def test_the_adapter_for_c_prints_what_it_says(tmp_path):
    source = snippet("docs/adding-a-language.md", "def tune_c")
    output, _ = run_script(tmp_path, source)
    last_comment = source.rpartition("# ")[2]
    assert output == last_comment


def test_the_command_for_other_vendors_installs_all_but_torch_and_triton():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = sorted({re.match(r"[\w-]+", each)[0] for each in required} - {"torch", "triton"})
    assert f"pip install --no-deps .\npip install {' '.join(names)}\n" in (ROOT / "docs" / "moving.md").read_text()


def test_the_map_of_a_search_names_only_files_and_code_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    the_map = page[page.index("## One search, file by file") : page.index("## Inputs and outputs")]
    quoted = set(re.findall(r"`([\w./]+)`", the_map))
    files = {name for name in quoted if name.endswith(".py")}
    paths = [ROOT / name if name.startswith(("runtime/", "worker/")) else ROOT / "tuner" / name for name in files]
    assert [path for path in paths if not path.is_file()] == []

    sources = "".join(
        path.read_text()
        for folder in ("tuner", "runtime", "worker", "protocol")
        for path in (ROOT / folder).rglob("*.py")
    )
    defined = set(re.findall(r"(?:def|class) (\w+)", sources))
    names = {part for name in quoted - files if "/" not in name for part in name.split(".")}
    assert sorted(names - defined) == []
