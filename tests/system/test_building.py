"""What `build` is given and what it may return. The adapters of other languages rely on these."""

import dataclasses
import inspect
import os
import runpy
import tempfile
from pathlib import Path

import pytest

import simulated_gpu
import tunepool
from support import Journal, act, statuses, tunepool_command


def test_build_target_gives_the_gpu_only_inside_build(cpu_pool, monkeypatch):
    def tune():
        return tunepool.tune(lambda built: None, [0], build=lambda _: tunepool.build_target(), pool=cpu_pool)

    assert tune().built is None
    simulated_gpu.name_the_gpu(monkeypatch)
    target = tune().built
    assert target.arch == 90
    assert target.shared_memory == 232_448
    with pytest.raises(RuntimeError, match="thread in which tunepool calls build"):
        tunepool.build_target()


@pytest.mark.parametrize("key", [None, "built"])
def test_the_result_has_what_was_built_for_the_winner(cpu_pool, key):
    def tune(**options):
        return tunepool.tune(lambda built: act(built["pause"]), [30, 1], key=key, pool=cpu_pool, **options)

    first, second = (tune(build=lambda config: {"pause": config}) for _ in range(2))
    assert first.built == second.built == {"pause": 1}
    assert second.cache_hit == (key is not None)
    assert tunepool.tune(act, [1], key=key, pool=cpu_pool).built is None


def test_built_files_are_saved_in_the_winners_folder_and_rebuilt_only_if_it_is_damaged(cpu_pool, tmp_path):
    journal = Journal(tmp_path)

    def build(config):
        journal.add(config)
        return tunepool.Files({"pause.txt": str(config).encode(), "lib_c++.so": b"\x7fELF", "manifest.json": b""})

    def tune():
        return tunepool.tune(lambda files: act(int(files["pause.txt"])), [30, 1], build=build, key=0, pool=cpu_pool)

    expected = {"pause.txt": b"1", "lib_c++.so": b"\x7fELF", "manifest.json": b""}
    assert tune().built == expected
    hit = tune()
    assert hit.built == expected
    assert hit.cache_hit
    assert type(hit.built) is tunepool.Files
    assert sorted(journal.read()) == ["1", "30"]

    home = Path(os.environ["TUNEPOOL_HOME"])
    tunepool_command(home, "results", "export", tmp_path / "tuned.zip")
    tunepool_command(tmp_path / "other", "results", "import", tmp_path / "tuned.zip")
    assert [path.read_bytes() for path in (tmp_path / "other").rglob("build-lib_c++.so")] == [b"\x7fELF"]

    next(home.rglob("build-pause.txt")).write_bytes(b"")
    assert tune().built == expected
    assert sorted(journal.read()) == ["1", "1", "30"]


def test_files_that_cannot_be_saved_and_configs_that_are_too_large_say_so(cpu_pool):
    def too_large():
        raise tunepool.TooLarge("it needs 300 KiB")

    def build(config):
        if config == "big":
            too_large()
        return config if callable(config) else tunepool.Files(config)

    space = [{"../up": b""}, {".hidden": b""}, {1: b""}, {"text": "no bytes"}, {}, "big", too_large, lambda: None]
    result = tunepool.tune(act, space, build=build, pool=cpu_pool)
    assert statuses(result) == ["error"] * 5 + ["too_large"] * 2 + ["ok"]
    words = ["'../up'", "'.hidden'", "name 1", "text is str, not bytes", "without any file", "300 KiB", "300 KiB", ""]
    for expected, trial in zip(words, result.trials, strict=True):
        assert expected in trial.detail


def test_build_reads_the_source_that_the_caller_has_and_not_the_workers_file(cpu_pool, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def kernel():\n    return 'mine'\n")
    kernel = runpy.run_path(str(file))["kernel"]

    def build(config):
        file.write_text("# as on another host\n" * 9)
        return inspect.getsource(kernel)

    assert "return 'mine'" in tunepool.tune(lambda text: None, [0], build=build, pool=cpu_pool).built


def test_a_field_of_the_users_dataclass_gains_no_default_on_the_way(cpu_pool):
    @dataclasses.dataclass
    class Tile:
        size: int

    def build(config):
        return [field.default is field.default_factory is dataclasses.MISSING for field in dataclasses.fields(config)]

    assert tunepool.tune(lambda built: None, [Tile(1)], build=build, pool=cpu_pool).built == [True]


def test_a_temporary_folder_that_build_makes_outlasts_the_pool():
    with tunepool.Pool(["cpu"]):
        folder = tunepool.tune(os.listdir, [0], build=lambda config: tempfile.mkdtemp()).built
    assert os.path.dirname(folder) == tempfile.gettempdir()
    os.rmdir(folder)


@pytest.mark.slow
@pytest.mark.parametrize("tunables", [None, "glibc.malloc.check=0"])
def test_a_daemons_build_gets_its_nodes_own_tunables(cluster, monkeypatch, tunables):
    if tunables is None:
        monkeypatch.delenv("GLIBC_TUNABLES", False)
    else:
        monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    cluster.serve()
    cluster.node(devices="cpu", cores=1)
    pool = cluster.connect()
    result = tunepool.tune(lambda built: None, [0], build=lambda _: os.environ.get("GLIBC_TUNABLES"), pool=pool)
    assert result.built == tunables
