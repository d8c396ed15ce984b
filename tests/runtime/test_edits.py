"""Any change to what a function runs changes its fingerprint, and moving code about does not."""

import importlib
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap

import pytest

from support import run_script
from tunepool.runtime.payload.fingerprint import fingerprint

PRELUDE = "import ctypes, dataclasses, enum, functools, types, numpy, torch\ndef use(*values): return values\n"
# Each source defines `fn`. Changing N must change the fingerprint of those in EDITED, and of none in UNCHANGED.
EDITED = {
    "named partial": "fn = functools.update_wrapper(functools.partial(use, N), use)",
    "class decorator": """
        class Decorator:
            def __init__(self, function, value):
                self.value = value
                functools.update_wrapper(self, function)
            def __call__(self): return self.value
        fn = Decorator(use, N)""",
    "class decorator over a library's function": """
        class Decorator:
            def __init__(self, function): functools.update_wrapper(self, function)
            def __call__(self): return N
        fn = Decorator(torch.nn.functional.softmax)""",
    "wraps of a library's function": """
        @functools.wraps(torch.nn.functional.softmax)
        def fn(): return N""",
    "a library's decorator over a library's function": "fn = torch.set_grad_enabled(N == 1)(torch.nn.functional.relu)",
    "cached function": "@functools.cache\ndef fn(): return N",
    "enum method": "class Mode(enum.Enum):\n A = 1\n def size(self): return N\nMODE = Mode.A\nfn = lambda: MODE",
    "enum property of a mixin": """
        class Sized:
            @property
            def size(self): return N
        class Mode(Sized, enum.Enum): A = 1
        fn = functools.partial(use, Mode.A)""",
    "metaclass": "class Meta(type):\n def size(cls): return N\nclass Tile(metaclass=Meta): pass\nfn = lambda: Tile",
    "cached_property": "class Tile:\n @functools.cached_property\n def size(self): return N\nfn = lambda: Tile",
    "singledispatch": "fn = functools.singledispatch(use)\nfn.register(int, lambda value: N)",
    "global array": "TILES = numpy.array([N])\nfn = lambda: TILES",
    "global tensor": "SCALES = torch.full((2, 3), N / 2).T\nfn = lambda: SCALES",
    "table of integers": "TABLE = torch.arange(4096) * N\nfn = lambda: TABLE",
    "array in containers": "TILES = {'a': [types.SimpleNamespace(rows=numpy.array([N]))]}\nfn = lambda: TILES",
    "array as a default": "def fn(tiles=numpy.array([N])): pass",
    "array as a keyword's default": "def fn(*, tiles=numpy.array([N])): pass",
    "array in a closure": "fn = (lambda tiles: lambda: tiles)(numpy.array([N]))",
    "array in a class": "class Tile:\n ROWS = numpy.array([N])\nfn = lambda: Tile",
    "array in a partial": "fn = functools.partial(use, tiles=numpy.array([N]))",
    "array of a method's object": "class T:\n def go(self): pass\nt = T()\nt.rows = numpy.array([N])\nfn = t.go",
    "array in an object's partial": "class T:\n __call__ = use\nfn = functools.partial(T(), numpy.array([N]))",
    "array in a cache's partial": "fn = functools.partial(functools.cache(use), torch.tensor([N]))",
    "array in a module": "class M(torch.nn.Module):\n forward = use\nfn = M()\nfn.tiles = numpy.array([N])",
    "array in an enum": "class Mode(enum.Enum):\n A = (torch.tensor([N]),)\nMODE = Mode.A\nfn = lambda: MODE",
    "attribute of an enum's member": "class Mode(enum.Enum):\n A = 1\nM = Mode.A\nM.size = N\nfn = lambda: M",
    "attribute of an enum": "class Mode(enum.Enum):\n A = 1\nMode.size = N\nM = Mode.A\nfn = lambda: M",
    "attribute of a cached function": "fn = functools.cache(use)\nfn.size = N",
    "attribute of a singledispatch": "fn = functools.singledispatch(use)\nfn.size = N",
    "deleter": "class Tile:\n size = property(use, None, lambda self: N)\nfn = lambda: Tile",
    "wraps of a library's class": "@functools.wraps(torch.nn.ReLU, updated=())\nclass R:\n n = N\nfn = lambda: R",
    "order of a dict": "STAGES = {N: 0, 3 - N: 0}\nfn = lambda: STAGES",
    "order of a dict that is listed too": "T = {N: 0, 3 - N: 0}\nfn = lambda: (T[1], [each for each in T])",
    "order of a dict that is passed on": "T = {N: 0, 3 - N: 0}\nfn = lambda: use(T, 0)[0]",
    "order of a dict that a helper lists": "T = {N: 0, 3 - N: 0}\nb = lambda: T.items()\nfn = lambda: (T[1], b())",
    "value in a table": "T = {'b': N, 'a': 0}\nfn = lambda: T['b']",
}
UNCHANGED = {
    "moved class": "LINES\n@dataclasses.dataclass\nclass Tile:\n rows: int = 3\n cols: int = 4\nfn = lambda: Tile",
    "moved class in a function": "LINES\ndef fn():\n class Tile:\n  rows: int = 3\n  def f(self): return 300",
    "moved enum": "LINES\nclass Mode(enum.Enum):\n A = 1\n def size(self) -> int: return 1\nfn = lambda: Mode.A",
    "captured input": "X = torch.full((257,), float(N))\nfn = lambda: X",
    "captured parameter": "W = torch.nn.Parameter(torch.full((2,), float(N)))\nfn = lambda: W",
    "order of a table": "T = {N: 0, 3 - N: 0}\nfn = lambda key: (T[use(key)[0] + 1], T.get(key), key in T)",
    "state of a module": "NORM = torch.nn.BatchNorm1d(2)\nNORM.running_mean += N\nfn = lambda: NORM",
    "combined flags": """
        class Flags(enum.Flag):
            A, B = 1, 1 << 1
        if N > 1: Flags.A | Flags.B
        fn = lambda: Flags""",
    "order of keywords": "fn = functools.partial(use, **dict([('a', 1), ('b', 2)][:: 3 - 2 * N]))",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that imports a source anew, as a program's next run would, and fingerprints its `fn`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source):
        (tmp_path / "edited.py").write_text(source)
        importlib.invalidate_caches()
        for name in [name for name in sys.modules if name.partition(".")[0] in ("edited", "tiles", "vendor")]:
            del sys.modules[name]
        return fingerprint(importlib.import_module("edited").fn)

    return load


def versions(source):
    """Return two versions of a source: in the second, N is 2 and not 1, and LINES moves the code down."""
    source = PRELUDE + textwrap.dedent(source)
    first = re.sub(r"\bN\b", "1", source.replace("LINES", ""))
    second = re.sub(r"\bN\b", "2", source.replace("LINES", "\n" * 300))
    return first, second


@pytest.mark.parametrize("name", EDITED)
def test_an_edit_changes_the_fingerprint(load, name):
    first, second = versions(EDITED[name])
    assert load(first) == load(first) != load(second)


@pytest.mark.parametrize("name", UNCHANGED)
def test_what_does_not_change_the_work_does_not_count(load, name):
    first, second = versions(UNCHANGED[name])
    assert load(first) == load(second)


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.parametrize("package", ["tiles", "vendor.tiles"])
@pytest.mark.parametrize(
    "source",
    ["import {0} as tiles\nfn = lambda: tiles", "from {0} import size\nfn = lambda: size", "def fn():\n import {0}"],
)
def test_an_upgrade_of_a_package_without_a_version_counts(load, tmp_path, monkeypatch, source, package, has_record):
    def installed(prefix, release):
        site = tmp_path / prefix / "site-packages"
        folder = package.replace(".", "/")
        (site / folder).mkdir(parents=True)
        (site / folder / "__init__.py").write_text("from .inner import size")
        (site / folder / "inner.py").write_text(f"def size(): return {release}")
        if has_record:
            info = site / f"{package.replace('.', '_')}-{release}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {package}\nVersion: {release}\n")
            (info / "RECORD").write_text(f"{folder}/inner.py,sha256={release},1\n../bin/tool,sha256={site},1\n")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(site)
            return load(source.format(package))

    assert installed("here", 1) == installed("elsewhere", 1) != installed("upgraded", 2)


@pytest.mark.parametrize("is_from_an_index", [False, True])
def test_only_a_package_that_was_built_here_counts_by_its_extensions(load, tmp_path, monkeypatch, is_from_an_index):
    def installed(build):
        site = tmp_path / build / "site-packages"
        (site / "tiles").mkdir(parents=True)
        (site / "tiles" / "__init__.py").write_text("__version__ = '1'")
        (site / "tiles_cuda.so").write_text(build)
        info = site / "named_otherwise-1.dist-info"
        info.mkdir()
        (info / "RECORD").write_text("tiles/__init__.py,,\ntiles_cuda.so,,\n")
        if not is_from_an_index:
            (info / "direct_url.json").write_text("{}")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(site)
            return load("import tiles\nfn = lambda: tiles")

    assert (installed("first") == installed("second")) == is_from_an_index


EXTENSION = """
#include <Python.h>
static PyObject *size(PyObject *self, PyObject *unused) { return PyLong_FromLong(SIZE); }
static PyMethodDef methods[] = {{"size", size, METH_NOARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.slow
def test_a_rebuilt_extension_counts_however_it_is_reached(tmp_path):
    source = """
    import ctypes, pathlib, sys
    from tunepool.runtime.payload.fingerprint import fingerprint

    def in_its_body():
        import native

    before_the_import = fingerprint(in_its_body)
    import native as module
    from native import size
    assert fingerprint(in_its_body) == before_the_import
    PATH = pathlib.Path("native.so")
    FOLDER = "."
    sys.path.append("site-packages")
    from tiles import wrapper
    by_import = in_its_body, lambda: module, lambda: size, lambda: wrapper
    by_path = lambda: ctypes.CDLL("./native.so"), lambda: PATH, lambda: ctypes.CDLL(f"{FOLDER}/native.so.1")
    for fn in by_import + by_path:
        print(fingerprint(fn))
    """

    package = tmp_path / "site-packages" / "tiles"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = '1'\ndef wrapper():\n from . import native")

    def built(size):
        flags = "-shared", "-fPIC", f"-DSIZE={size}", f"-I{sysconfig.get_path('include')}"
        subprocess.run(["cc", *flags, "-xc", "-", "-o", tmp_path / "native.so"], input=EXTENSION.encode(), check=True)
        shutil.copy(tmp_path / "native.so", tmp_path / "native.so.1")
        shutil.copy(tmp_path / "native.so", package)
        return run_script(tmp_path, source)[0].split()

    first = built(1)
    second = built(2)
    assert len({*first, *second}) == 14
    assert built(1) == first
