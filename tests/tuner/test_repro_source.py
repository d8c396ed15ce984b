"""Kernels and hooks from many modules are written as one module, which compiles and behaves as they do."""

import enum
import functools
import pickle
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from reproducers import module_of
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from tunepool.repros.function_text import CannotWrite
from tunepool.repros.source import Source
from tunepool.runtime.payload.code import CodePickler

PRELUDE = "import torch, triton, triton.language as tl\n"
LIBRARY = {
    "first_ops": """
        from triton.language.extra import libdevice
        from triton.language.extra.libdevice import rsqrt

        LIMIT = tl.constexpr(3)
        exp = tl.exp
        max = tl.maximum

        @triton.jit(noinline=False)
        def helper(x, shift: tl.constexpr = LIMIT):  # "é" shifts the columns
            return max(libdevice.tanh(exp(x)), rsqrt(x)) + shift + LIMIT
    """,
    "second_ops": """
        from __future__ import annotations
        import triton, triton.language as language

        LIMIT = language.constexpr(5)
        LIMIT_2 = language.constexpr(7)

        @triton.constexpr_function
        def twice(number):
            return max(2 * number, 1)

        @triton.jit
        def exp(x):
            return language.exp2(x) * twice(LIMIT) + LIMIT_2

        @triton.jit
        def helper(x, unused: language.constexpr = None):
            exp_2 = exp(x)
            return exp_2 * LIMIT
    """,
    "the_kernels": """
        import typing
        import first_ops, second_ops
        from first_ops import helper as softened
        from second_ops import helper

        class Tile(typing.NamedTuple):
            rows: int

        DTYPE = tl.constexpr(tl.float16)

        def make(offset):
            @triton.jit(do_not_specialize=["size"])
            def kernel(
                x: torch.Tensor, size: tl.int64, ACTIVATION: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr = 16
            ):
                '''é'''
                cells = x + tl.arange(0, WIDTH) + offset + TILE.rows
                values = softened(helper(tl.load(cells))) + first_ops.exp(1.0) + second_ops.LIMIT + first_ops.LIMIT
                tl.store(cells + size, ACTIVATION(values).to(DTYPE))
            return kernel

        kernel = make(tl.constexpr(2))
    """,
}


def written(folder, **values):
    """Return a module that has the values under their names, and its text."""
    source = Source(tuple(values))
    lines = [f"{name} = {source.expression(value)}" for name, value in values.items()]
    text = "\n".join([source.imports, source.definitions, *lines, ""])
    return module_of(folder / "written.py", text), text


def ttir_of(kernel, constants):
    target = GPUTarget("cuda", 90, 32)
    backend = make_backend(target)
    options = backend.parse_options({"enable_fp_fusion": True})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, {"x": "*fp32", "size": "i64"} | dict.fromkeys(constants, "constexpr"), constants)
    code = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, code, backend.get_module_map(), context)
    return backend.make_ttir(module, {}, options, 90).str_nodebug()


@pytest.mark.seam
def test_a_librarys_kernel_compiles_to_the_same_code_without_the_library(tmp_path, monkeypatch):
    for name, text in LIBRARY.items():
        text = textwrap.dedent(text)
        module = module_of(tmp_path / f"{name}.py", text if "__future__" in text else PRELUDE + text)
        monkeypatch.setitem(sys.modules, name, module)
    constants = {"ACTIVATION": module.second_ops.exp, "TILE": module.Tile(4), "WIDTH": 16}
    expected = ttir_of(module.kernel, constants)
    kernel, saved = pickle.loads(CodePickler().pack((module.kernel, constants), "it").data)
    for name in LIBRARY:
        monkeypatch.delitem(sys.modules, name)

    script, text = written(tmp_path, main=kernel, constants=saved)
    assert ttir_of(script.main, script.constants) == expected
    assert [(each.annotation, each.do_not_specialize, each.default) for each in script.main.params] == [
        (each.annotation, each.do_not_specialize, each.default) for each in module.kernel.params
    ]
    assert '# "é" shifts the columns' in text
    assert "_ops" not in text


def test_hooks_keep_their_closures_defaults_and_helpers(tmp_path):
    library = module_of(
        tmp_path / "hooks.py",
        textwrap.dedent("""
            import math as names
            STEP = 2
            def helper(value: "Anything", step=STEP):
                return names.floor(value) + step
            def adding(names):
                return lambda named: [helper(named[STEP]) for STEP in names] + [STEP]
            hooks = [adding(["a"]), adding(["b"]), lambda named: "first", lambda named: "second"]
            STEP = 10
        """),
    )
    hooks = [*library.hooks, functools.partial(library.helper, step=5)]
    script, _ = written(tmp_path, hooks=hooks)
    named = {"a": 1.5, "b": 2.5}
    assert [hook(named) for hook in script.hooks[:4]] == [[3, 10], [4, 10], "first", "second"]
    assert script.hooks[4](1.5) == 6


def test_a_function_whose_file_has_changed_is_refused_and_leaves_nothing_behind(tmp_path):
    text = "import math\ndef inner(x):\n    return x + x\ndef outer(x):\n    return math.pi * inner(x)\n"
    library = module_of(tmp_path / "edited.py", text)
    (tmp_path / "edited.py").write_text(text.replace("x + x", "x * x") + "\n")
    source = Source(())
    with pytest.raises(CannotWrite, match="in outer, the source of inner is no longer in"), source.all_or_nothing():
        source.expression(library.outer)
    assert ("math" in source.imports, source.definitions) == (False, "")


class Mode(enum.IntEnum):
    FAST = 3


def test_enums_and_tritons_own_values_are_written(tmp_path):
    own = [tl.PropagateNan.ALL, tl.sum, tl.pointer_type(tl.int8), triton.cdiv, torch.bfloat16]
    script, _ = written(tmp_path, mode=Mode.FAST, own=own)
    assert (script.mode, script.mode.name, script.own) == (3, "FAST", own)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_any_plain_value_comes_back_from_one_line(value):
    text = Source(()).expression(value)
    assert text.isprintable()
    assert repr(eval(text)) == repr(value)
