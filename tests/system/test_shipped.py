"""A library is tuned on the simulated GPU and exported. Triton then reads the exports where tunepool is absent."""

import json

import pytest

from stores_by_hand import export
from support import run_script

LIBRARY = """
import triton, triton.language as tl

def scale(x, size, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)

CONFIGS = [triton.Config({"BLOCK": 8}, num_warps=warps) for warps in (4, 1)]
"""

TUNING = """
import library, simulated_gpu, torch, triton, tunepool

simulated_gpu.plug_in()
tunepool.install()
triton.autotune(library.CONFIGS, key=["size"])(simulated_gpu.jit(library.scale))[(1,)](torch.zeros(8), 64)
"""

USE = """
import sys
sys.modules["tunepool"] = None  # so that it cannot be imported
import json, types, torch, triton, library, tuned
from triton.backends.compiler import GPUTarget

triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
torch.cuda.is_available = lambda: True
torch.cuda.get_device_name = lambda: MODEL

def launches(size, **options):
    '''Return the number of warps of each launch that one call of a new autotuner makes.'''
    warps = []
    kernel = triton.jit(library.scale)
    kernel.run = lambda *args, num_warps, **kwargs: warps.append(num_warps)
    do_bench = lambda launch, quantiles: launch() or [1, 1, 1]
    triton.autotune(library.CONFIGS, key=["size"], do_bench=do_bench, **options)(kernel)[(1,)](torch.zeros(8), size)
    return warps

found = {"loader": [launches(size, prune_configs_by={"early_config_prune": tuned.prune("scale")}) for size in (64, 99)]}
found["neither"] = launches(64)
triton.knobs.autotuning.cache = True
found["cache"] = [launches(size) for size in (64, 99)]
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.seam
def test_without_tunepool_triton_times_nothing_with_its_cache_or_with_the_loader(tmp_path):
    home = tmp_path / "home"
    (tmp_path / "library.py").write_text(LIBRARY)
    run_script(tmp_path, TUNING, env={"TUNEPOOL_HOME": str(home), "TUNEPOOL_DEVICES": "cpu", "TUNEPOOL_STRICT": "1"})
    assert "TRITON_CACHE_AUTOTUNING=1" in export(home, tmp_path / "cache", "triton")
    export(home, tmp_path / "tuned.json", "table", "--loader", tmp_path / "tuned.py")
    (model,) = json.loads((tmp_path / "tuned.json").read_text())["kernels"]["library.scale"]
    output, _ = run_script(tmp_path, f"MODEL = {model!r}\n{USE}", env={"TRITON_CACHE_DIR": str(tmp_path / "cache")})
    assert json.loads(output) == {"loader": [[1], [1]], "neither": [4, 1, 4], "cache": [[1], [4, 1, 4]]}
