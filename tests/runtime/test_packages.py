"""Which installed packages a workload names, and which versions a host is found to have."""

import importlib
import sys
from importlib import metadata

import pytest

from support import install_package
from tunepool.protocol.types import UNKNOWN_VERSION, Environment
from tunepool.runtime.host.packages import version_of
from tunepool.runtime.payload.code import CodePickler
from tunepool.search.portable import portable_environment

OWN = Environment("client", {"TRITON_DUMP_MIR": "/home/dumps", "TRITON_DEBUG": "1"}, {}, ("/home/code",), "/home")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Return a folder on the import path, whose modules are forgotten after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__")):
            del sys.modules[name]


def portable(value, shares_host=False):
    pickled = CodePickler().pack(value, "it")
    return portable_environment(OWN, [pickled], [], is_for_a_gpu=False, shares_host=shares_host)


def packages_of(value):
    packages = portable(value).packages
    assert packages.pop("torch") == metadata.version("torch").partition("+")[0]
    return packages


def test_a_version_is_found_without_an_import_however_the_package_is_installed(folder):
    install_package(folder, "plain", "1.2")
    install_package(folder, "renamed", "2.0.dev1+gabc", distribution="other-name")
    install_package(folder, "vendor.first", "3.0", distribution="vendor-first")
    install_package(folder, "vendor.second", "4.0+cu128", distribution="vendor-second")
    (folder / "copied").mkdir()
    (folder / "copied/__init__.py").write_text("from ._version import __version__\nraise SystemExit")
    (folder / "copied/_version.py").write_text("__version__: str = '5.0'")
    (folder / "bare.py").touch()
    importlib.invalidate_caches()
    expected = {
        "plain": "1.2",
        "renamed": "2.0.dev1+gabc",
        "vendor.first": "3.0",
        "vendor.second": "4.0",
        "vendor.third": None,
        "copied": "5.0",
        "bare": UNKNOWN_VERSION,
        "absent": None,
        "": None,
        "../odd": None,
        "sklearn": metadata.version("scikit-learn"),
        "zmq": metadata.version("pyzmq"),
    }
    assert {package: version_of(package) for package in expected} == expected
    assert not {"plain", "vendor", "copied"} & sys.modules.keys()


def test_a_package_is_named_by_a_module_a_function_an_instance_or_an_import(folder):
    source = "def function(): pass\nclass Thing: pass"
    for name in ("as_module", "as_function", "as_instance", "vendor.in_a_body", "unnamed"):
        install_package(folder, name, "1.0", source=source)
    import as_module
    import unnamed  # noqa: F401
    from as_function import function
    from as_instance import Thing

    def workload(thing=Thing()):  # noqa: B008
        import json

        import only_on_the_nodes
        from vendor import in_a_body

        return as_module, function, in_a_body, json, only_on_the_nodes

    assert packages_of(workload) == dict.fromkeys(
        ["as_function", "as_instance", "as_module", "vendor.in_a_body"], "1.0"
    )
    assert packages_of(lambda: None) == {}


OWN_TOOLS = """
import at_the_top

try:
    import tried
except ImportError:
    import in_its_place

def compute():
    _inner()

def _inner():
    import when_called

def plot():
    import if_verbose

def unused():
    import never

class Model:
    def __call__(self):
        import implicitly

    def train(self):
        import never
"""
NEEDED = {"at_the_top", "when_called"}
OPTIONAL = {"if_verbose", "implicitly"}


@pytest.mark.parametrize("as_a_global", [False, True])
def test_a_node_needs_only_what_is_sure_to_be_imported_and_unused_code_does_not_count(folder, as_a_global):
    for name in {*NEEDED, *OPTIONAL, "tried", "in_its_place", "never"}:
        install_package(folder, name, "1.0")
    (folder / "own_tools.py").write_text(OWN_TOOLS)
    import own_tools as tools

    def uses_the_global(verbose):
        tools.compute()
        if verbose:
            tools.plot()

    def imports_it(verbose):
        import own_tools

        own_tools.compute()
        if verbose:
            own_tools.plot()

    environment = portable(uses_the_global if as_a_global else imports_it)
    optional = set(environment.optional_packages)
    needed = environment.packages.keys() - optional - {"torch"}
    if as_a_global:  # The module travels with all that it has imported here.
        assert (needed, optional) == (NEEDED | {"tried"}, OPTIONAL)
    else:
        assert (needed, optional) == (NEEDED, OPTIONAL | {"tried", "in_its_place"})


def test_a_damaged_install_is_reported_and_spoils_no_other(folder, caplog):
    (install_package(folder, "damaged", "1.0") / "METADATA").write_bytes(b"Version: \xe9")
    (install_package(folder, "neighbour", "1.0") / "RECORD").write_bytes(b"\xe9")
    install_package(folder, "renamed", "2.0", distribution="zz-other")
    assert (version_of("damaged"), version_of("renamed")) == (UNKNOWN_VERSION, "2.0")
    assert "cannot find the version of damaged" in caplog.text


def test_paths_stay_at_home_unless_a_node_shares_the_host():
    away = portable(None)
    assert (away.settings, away.path, away.folder) == ({"TRITON_DEBUG": "1"}, (), "")
    here = portable(None, shares_host=True)
    assert here.on_host(here.host).path == OWN.path
    assert here.on_host("another") == away


def test_the_compilers_files_are_found_beside_the_users_modules(folder):
    (folder / "lib").mkdir()
    for name in ("lib/used.ll", "lib/unused.ll", "lib/weights.bin"):
        (folder / name).write_text(name)
    (folder / "own_paths.py").write_text(
        "import os\nPATH = os.path.join(os.path.dirname(__file__), 'lib', 'used.ll')\nDATA = 'lib/weights.bin'"
    )

    def workload():
        import own_paths

        return own_paths.PATH

    pickled = CodePickler().pack(workload, "it")
    files = portable_environment(OWN, [pickled], [], is_for_a_gpu=True, shares_host=False).files
    assert files.pop("libdevice").data.startswith(b"BC")
    assert [blob.data for blob in files.values()] == [b"lib/used.ll"]
