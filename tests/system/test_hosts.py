"""A daemon whose coordinator, nodes and client are separate hosts. Compiles are real, and the GPU is fake."""

import json
import struct
from contextlib import ExitStack

import pytest

from cluster import until
from hosts import Hosts, why_unavailable
from support import PATIENCE

pytestmark = pytest.mark.slow
DELAY_SECONDS = 0.01
BOTH_DO_BOTH = ("cpu", 1), ("cpu", 1)
ONE_RUNS_AND_ONE_COMPILES = ("cpu", 0), ("none", 1)
PRELUDE = """
import json, os, time, simulated_gpu, torch, triton, triton.language as tl, tunepool
from triton.language.extra import libdevice
simulated_gpu.plug_in()

@simulated_gpu.jit
def exponential(x, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, libdevice.exp(tl.load(x + offsets)))

def blocks(count, **options):
    '''Return configs with different binaries. Only the last has one warp, so it is by far the fastest.'''
    warps = [2] * (count - 1) + [1]
    return [triton.Config({"BLOCK": 2 ** (count - n)}, num_warps=warps[n], **options) for n in range(count)]

def autotune(kernel, configs, **options):
    '''Tune and launch a kernel, and print how many configs have a time, and the winner's warps.'''
    tuned = tunepool.autotune(configs, key=[], timeout=600)(kernel)
    tuned[(1,)](torch.zeros(1024), **options)
    timed = [timing for timing in tuned.configs_timings.values() if timing[0] < float("inf")]
    print(json.dumps([len(timed), tuned.best_config.num_warps]))
"""


@pytest.fixture(scope="module")
def shared_hosts(tmp_path_factory, private_caches):
    reason = why_unavailable()
    if reason is not None:
        pytest.skip(reason)
    with ExitStack() as stack:
        hosts = Hosts(stack, tmp_path_factory.mktemp("hosts"))
        hosts.network.delay(DELAY_SECONDS)
        for node in hosts.nodes:
            node.variables["PTXAS_OPTIONS"] = "--opt-level=1"
            # Triton reads that on import, which a GPU's worker has done before it meets a client, and a cpu's has not.
            (node.site_packages / "triton_early.pth").write_text("import triton\n")
        hosts.laptop.variables["TUNEPOOL_STRICT"] = "1"
        yield hosts


@pytest.fixture
def hosts(shared_hosts):
    for host in shared_hosts.all:
        host.forget()
    yield shared_hosts
    print(shared_hosts.logs())


def finish(client):
    """Wait for a client that must succeed, and return the values that it has printed, and its stderr."""
    output, errors = client.communicate(timeout=PATIENCE)
    print(errors)
    assert client.returncode == 0
    return [json.loads(line) for line in output.splitlines()], errors


def run(hosts, body, **variables):
    return finish(hosts.laptop.start_script(PRELUDE + body, **variables))


def on_nodes(hosts, journal):
    """Return the `compiles` or `launches` of both nodes."""
    return [entry for node in hosts.nodes for entry in getattr(node, journal)]


def test_a_host_sees_no_other_hosts_files(hosts):
    body = """
import importlib.util, json, os, socket, tempfile
installed = [importlib.util.find_spec(name).origin for name in ("torch", "triton", "tunepool")]
print(json.dumps([socket.gethostname(), [*installed, os.getcwd(), tempfile.gettempdir()]]))
print(json.dumps([path for path in OTHERS if os.path.exists(path)]))
"""
    others = [__file__, pytest.__file__, *(str(host.folder) for host in (hosts.coordinator, *hosts.nodes))]
    ((name, own_paths), visible), _ = finish(hosts.laptop.start_script(f"OTHERS = {others}{body}"))
    assert name == "laptop"
    assert all(path.startswith(f"{hosts.laptop.folder}/") for path in own_paths)
    assert visible == []


# Files that only the client has. Each multiplies by a factor of its own, which then shows in the cubin.

LIBRARY = """
target triple = "nvptx64-nvidia-cuda"
define float @{name}(float %x) alwaysinline {{
  %y = fmul float %x, {factor}
  ret float %y
}}
"""
PTX = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry exponential(.param .u64 x) {{
  .reg .b64 %address;
  .reg .f32 %value;
  ld.param.u64 %address, [x];
  ld.global.f32 %value, [%address];
  mul.f32 %value, %value, {factor};
  st.global.f32 [%address], %value;
  ret;
}}
"""
OWN_LIBRARY, OWN_LIBDEVICE, OWN_PTX, EDITED_LIBRARY = FACTORS = 1234.5, 2345.5, 3456.5, 4567.5
OWN_FILES = """
LIBRARY = os.path.abspath("library.ll")
PTX = os.path.abspath("kernel.ptx")

@tl.core.extern
def scale(value, _semantic=None):
    symbols = {(tl.float32,): ("scale", tl.float32)}
    return tl.core.extern_elementwise("", "", [value], symbols, is_pure=True, _semantic=_semantic)

@simulated_gpu.jit
def scaled(x, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, scale(tl.load(x + offsets)))
"""


@pytest.fixture
def own_files(hosts):
    """Give the client its files, and return the variable that makes one of them its libdevice."""
    hosts.offer(*ONE_RUNS_AND_ONE_COMPILES)
    home = hosts.laptop.home
    (home / "library.ll").write_text(LIBRARY.format(name="scale", factor=OWN_LIBRARY))
    (home / "libdevice.ll").write_text(LIBRARY.format(name="__nv_expf", factor=OWN_LIBDEVICE))
    (home / "kernel.ptx").write_text(PTX.format(factor=OWN_PTX))
    return {"TRITON_LIBDEVICE_PATH": home / "libdevice.ll"}


def factors_in(cubins):
    """Return the factors by which each cubin multiplies."""
    return [tuple(factor for factor in FACTORS if struct.pack("<f", factor) in cubin) for cubin in cubins]


def test_a_decorated_kernel_is_compiled_with_the_clients_own_files(hosts, own_files):
    body = """
autotune(scaled, blocks(2), extern_libs={"own": LIBRARY})
autotune(exponential, blocks(2))
autotune(exponential, blocks(2, ir_override=PTX))
"""
    printed, _ = run(hosts, OWN_FILES + body, **own_files)
    assert printed == [[2, 1]] * 3
    assert factors_in(hosts.laptop.launches) == [(OWN_LIBRARY,), (OWN_LIBDEVICE,), (OWN_PTX,)]
    assert set(factors_in(hosts.nodes[0].launches)) == {(OWN_LIBRARY,), (OWN_LIBDEVICE,), (OWN_PTX,)}
    assert set(hosts.laptop.launches) <= set(hosts.nodes[0].launches)
    assert not any("--opt-level=1" in arguments for arguments in on_nodes(hosts, "compiles"))  # This client has none.

    # A file with the same path and other bytes is another file.
    (hosts.laptop.home / "library.ll").write_text(LIBRARY.format(name="scale", factor=EDITED_LIBRARY))
    run(hosts, OWN_FILES + 'autotune(scaled, blocks(2), extern_libs={"own": LIBRARY})', **own_files)
    assert factors_in(hosts.laptop.launches)[-1] == (EDITED_LIBRARY,)


@pytest.mark.seam
def test_a_functions_kernels_are_compiled_on_another_node_with_the_clients_own_files_and_modules(hosts, own_files):
    (hosts.laptop.home / "tiles").mkdir()
    (hosts.laptop.home / "tiles/__init__.py").write_text("from .sizes import BLOCK")
    (hosts.laptop.home / "tiles/sizes.py").write_text("BLOCK = 8")
    body = f"""
import pytest
simulated_gpu.name_the_gpu(pytest.MonkeyPatch())

def by_global(warps, x):
    import tiles
    scaled[(1,)](x, tiles.BLOCK, num_warps=warps, extern_libs={{"own": LIBRARY}})

def by_constant(warps, x):
    scaled[(1,)](x, 16, num_warps=warps, extern_libs={{"own": "{hosts.laptop.home}/library.ll"}})

def by_closure(path):
    return lambda warps, x: exponential[(1,)](x, 8, num_warps=warps, ir_override=path)

def by_variable(warps, x):
    exponential[(1,)](x, 8, num_warps=warps)

for fn in (by_global, by_constant, by_closure(PTX), by_variable):
    result = tunepool.tune(fn, [2, 1], (torch.zeros(16),))
    print(json.dumps([trial.detail or trial.status for trial in result.trials]))
"""
    printed, _ = run(hosts, OWN_FILES + body, **own_files)
    assert printed == [["ok", "ok"]] * 4
    runner, compiler = hosts.nodes
    assert set(factors_in(runner.launches)) == {(OWN_LIBRARY,), (OWN_PTX,), (OWN_LIBDEVICE,)}
    assert (len(runner.compiles), len(compiler.compiles)) == (0, 8)


def test_each_config_is_compiled_once_with_the_clients_options_and_the_client_launches_a_timed_binary(hosts):
    hosts.offer(*BOTH_DO_BOTH)
    printed, _ = run(hosts, "autotune(exponential, blocks(6))", PTXAS_OPTIONS="--opt-level=2")
    assert printed == [[6, 1]]
    assert hosts.laptop.compiles == []
    compiles = on_nodes(hosts, "compiles")
    assert len(compiles) == len(set(on_nodes(hosts, "launches"))) == 6
    assert all("--opt-level=2" in arguments and "--opt-level=1" not in arguments for arguments in compiles)
    (launched,) = hosts.laptop.launches
    assert launched == max(on_nodes(hosts, "launches"), key=on_nodes(hosts, "launches").count)


@pytest.mark.parametrize(("package", "other_version"), [("absent_there", None), ("older_there", "1.0")])
def test_a_node_without_the_clients_version_of_a_package_takes_no_part(hosts, package, other_version):
    hosts.offer(*BOTH_DO_BOTH)
    unfit, fit = hosts.nodes  # The first to have joined would be the first to get work.
    hosts.laptop.install(package, "2.0")
    fit.install(package, "2.0")
    if other_version is not None:
        unfit.install(package, other_version)
    body = f"""
import {package}
autotune(exponential, blocks(4, pre_hook=lambda arguments: {package}.VERSION))
"""
    printed, errors = run(hosts, body)
    assert printed == [[4, 1]]
    assert (unfit.compiles, unfit.launches) == ([], [])
    (warning,) = (line for line in errors.splitlines() if package in line)
    assert unfit.name in warning
    assert fit.name not in warning


# Cuts, in the middle of a search of eight configs.

PAUSING = """
def pause(arguments):
    home = os.path.expanduser("~")
    if arguments["BLOCK"] == 16 and os.path.exists(f"{home}/pause"):
        os.rename(f"{home}/pause", f"{home}/paused")
        while os.path.exists(f"{home}/paused"):
            time.sleep(0.02)

autotune(exponential, blocks(8, pre_hook=pause))
"""


def start_and_pause(hosts):
    """Start a search whose fifth config waits in its hook, and return the client and the node at which it waits."""
    hosts.offer(*BOTH_DO_BOTH)
    for node in hosts.nodes:
        (node.home / "pause").touch()
    client = hosts.laptop.start_script(PRELUDE + PAUSING)

    def paused_nodes():
        assert client.poll() is None, client.communicate()[1]
        return [node for node in hosts.nodes if (node.home / "paused").exists()]

    (paused,) = until(paused_nodes)
    for node in hosts.nodes:
        (node.home / "pause").unlink(missing_ok=True)
    return client, paused


def test_a_nodes_work_moves_to_the_other_when_its_link_is_cut_and_it_joins_again(hosts):
    client, lost = start_and_pause(hosts)
    (other,) = set(hosts.nodes) - {lost}
    with hosts.network.cut(lost):
        (lost.home / "paused").unlink()
        printed, _ = finish(client)
        assert printed == [[8, 1]]
        assert hosts.joined() == [other]
    assert lost.launches[-1] in other.launches

    until(lambda: hosts.joined() == hosts.nodes)
    hosts.offer(*(("cpu", 1) if node is lost else ("none", 1) for node in hosts.nodes))
    lost.forget()
    assert run(hosts, "autotune(exponential, blocks(2, num_stages=1))")[0] == [[2, 1]]
    assert lost.launches


def test_a_client_whose_link_is_cut_resumes_without_repeating_its_finished_trials(hosts):
    client, paused = start_and_pause(hosts)
    until(lambda: hosts.status().searches[0].done >= 6)  # One more may be queued behind the one that waits.
    with hosts.network.cut(hosts.laptop):
        until(lambda: not hosts.status().searches)
        (paused.home / "paused").unlink()
        for node in hosts.nodes:
            node.forget()
    printed, errors = finish(client)
    assert printed == [[8, 1]]
    assert "the search goes on with a new connection" in errors
    (winner,) = hosts.laptop.launches  # It is timed again in the race.
    assert len(set(on_nodes(hosts, "launches")) - {winner}) in (1, 2)
    assert len(on_nodes(hosts, "compiles")) <= 3
