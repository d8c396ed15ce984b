"""Triton kernels travel by value, as their source and just those globals that the source names.

This file takes a kernel apart, rebuilds it in a worker, and lists the helpers and constants that it depends on.
"""

import ast
import functools
import inspect
import linecache
import marshal
import sys
import textwrap
import types
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import Autotuner
from triton.runtime.jit import ConstexprFunction, JITCallable, JITFunction

from tunepool.protocol.types import digest

_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_MOST_PARSED = 512  # each search reads the sources of its kernel and helpers several times

_Path = tuple[str, ...]  # the attributes that are taken from a name in turn: ("math", "exp") for `tl.math.exp`


def is_interpreted(value: object) -> bool:
    """Return whether the value is a kernel of Triton's interpreter, without importing the interpreter."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return interpreter is not None and isinstance(value, interpreter.InterpretedFunction)


def is_kernel(value: object) -> bool:
    return isinstance(value, JITFunction) or is_interpreted(value)


def innermost_kernel(wrapped: Any) -> Any:
    """Return the `triton.jit` function under any `triton.heuristics` and similar wrappers."""
    while not is_kernel(wrapped):
        if not hasattr(wrapped, "fn"):
            raise TypeError(f"expected a function under @triton.jit, got {wrapped!r}")
        wrapped = wrapped.fn
    return wrapped


def is_foreign_function(value: object) -> bool:
    """Return whether the value is a function or kernel from outside Triton and Python, whatever its name says."""
    function = value.fn if isinstance(value, JITCallable) else value
    if not isinstance(function, types.FunctionType):
        return False
    return not _is_of_triton_or_python(str(function.__globals__.get("__name__")))


def _is_of_triton_or_python(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "triton" or package in sys.stdlib_module_names


@dataclass(frozen=True)
class KernelSnapshot:
    """A KernelSnapshot holds all that is needed to rebuild a `triton.jit` function in another process."""

    code: bytes  # marshalled
    names: tuple[str, str, str]  # module, name, qualified name
    lines: list[str]  # as in the file, decorators included
    source: str  # as Triton compiles it
    scope: dict[str, Any]  # the globals that it uses
    closure: dict[str, Any]
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None
    annotations: dict[str, Any]
    options: dict[str, Any]
    pre_run_hooks: list[Any]
    hash: str | None
    location: tuple[str, int] = ("", 1)  # the file and the first line, as in `code`

    @property
    def identity(self) -> tuple[object, ...]:
        """Return the parts that count in a fingerprint."""
        return self.source, self.scope, self.closure, self.defaults, self.keyword_defaults, self.options

    def for_this_python(self) -> "KernelSnapshot":
        """Return the snapshot with its code compiled from its source, for a Python that cannot read `code`."""
        # The function around the kernel makes the names of its closure free variables again.
        module = ast.parse(f"def outer({', '.join(self.closure)}): pass")
        (outer,) = module.body
        assert isinstance(outer, ast.FunctionDef)
        outer.body = ast.parse(self.source).body
        file, first_line = self.location
        code = compile(module, file, "exec", dont_inherit=True)
        for _ in ("outer", "the kernel"):
            code = [each for each in code.co_consts if isinstance(each, types.CodeType)][-1]
        return replace(self, code=marshal.dumps(code.replace(co_firstlineno=first_line)))


def snapshot_of(kernel: Any) -> KernelSnapshot | None:
    """Return a snapshot of a kernel, or None if the value is no kernel or is one of Triton's own."""
    if not (is_kernel(kernel) or isinstance(kernel, ConstexprFunction)) or _is_tritons_own(kernel):
        return None
    fn = kernel.fn
    if is_interpreted(kernel):
        lines = getattr(kernel, "raw_src", None) or inspect.getsourcelines(fn)[0]
        source = _without_decorators(lines)
    else:
        lines = kernel.raw_src
        source = kernel.src
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return KernelSnapshot(
        code=marshal.dumps(fn.__code__),
        names=(fn.__module__, fn.__name__, fn.__qualname__),
        lines=lines,
        source=source,
        scope=_used_globals(source, fn, is_interpreted(kernel)),
        closure={name: cell.cell_contents for name, cell in cells},
        defaults=fn.__defaults__,
        keyword_defaults=fn.__kwdefaults__,
        annotations=fn.__annotations__,
        options=_jit_options(kernel),
        pre_run_hooks=getattr(kernel, "pre_run_hooks", []),
        hash=_current_hash(kernel),
        location=(fn.__code__.co_filename, fn.__code__.co_firstlineno),
    )


def autotuner_identity(value: Any) -> tuple[object, ...] | None:
    """Return the parts of an autotuner that count in a fingerprint, or None for any other value.

    The results that its searches have left in it do not count.
    """
    if not isinstance(value, Autotuner):
        return None
    pre_hook = value.user_defined_pre_hook and value.pre_hook
    post_hook = value.user_defined_post_hook and value.post_hook
    pruning = value.early_config_prune, value.perf_model, value.configs_top_k
    return value.fn, value.configs, value.keys, value.reset_to_zero, (pre_hook, post_hook), pruning


def reduce_triton_object(value: Any) -> Any:
    """Reduce a kernel or dtype as a pickler's `reducer_override` does, or return NotImplemented for other values."""
    snapshot = snapshot_of(value)
    if snapshot is not None:
        # The snapshot comes as state, so that kernels may refer to each other.
        return _blank_kernel, (type(value),), snapshot, None, None, _restore_kernel
    if is_kernel(value) or isinstance(value, ConstexprFunction):
        return _imported, (value.fn.__module__, value.fn.__qualname__)
    if type(value) is tl.dtype:
        # Kernels compare dtypes with `is`.
        for name, known in vars(tl).items():
            if known is value:
                return _imported, (tl.__name__, name)
    return NotImplemented


def compilable(value: Any, twins: dict[int, Any]) -> Any:
    """Return a `JITFunction` for a kernel of Triton's interpreter, so that it can be compiled. Other values stay.

    Its helpers are converted too. `twins` has the kernels that have been converted, by the ids of their originals.
    """
    if isinstance(value, tl.constexpr) and is_interpreted(value.value):
        return tl.constexpr(compilable(value.value, twins))
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is not value:  # a trimmed one
        module = types.ModuleType(value.__name__)
        vars(module).update({name: compilable(item, twins) for name, item in vars(value).items()})
        return module
    snapshot = snapshot_of(value) if is_interpreted(value) else None
    if snapshot is None:
        return value
    if id(value) not in twins:
        twin = twins[id(value)] = _blank_kernel(JITFunction)
        scope, closure = (
            {name: compilable(item, twins) for name, item in names.items()}
            for names in (snapshot.scope, snapshot.closure)
        )
        # Triton could not hash it here, where its own helpers are interpreted too.
        _restore_kernel(twin, replace(snapshot, scope=scope, closure=closure, hash=digest(full_source(value))))
    return twins[id(value)]


def _is_tritons_own(kernel: Any) -> bool:
    return str(kernel.fn.__module__).startswith("triton.")


def _without_decorators(lines: list[str]) -> str:
    first = next(n for n, line in enumerate(lines) if line.lstrip().startswith("def "))
    return textwrap.dedent("".join(lines[first:]))


def _jit_options(kernel: Any) -> dict[str, Any]:
    if is_interpreted(kernel):
        return {name: value for name, value in kernel.kwargs.items() if name != "launch_metadata"}
    if isinstance(kernel, JITFunction):
        return {name: getattr(kernel, name) for name in _JIT_OPTIONS} | {"repr": kernel._repr}
    return {}


def _current_hash(kernel: Any) -> str | None:
    """Return Triton's hash of the kernel, if it has one that still holds.

    The hash travels because Triton 3.6 computes a different one depending on which helper it hashed first.
    """
    known: str | None = getattr(kernel, "hash", None)
    if known is None or known.startswith("recursion:"):
        return None
    for (name, _), (hashed_value, scope) in kernel.used_global_vals.items():
        if scope.get(name) != hashed_value:
            return None
    return known


class _References(ast.NodeVisitor):
    """This visitor collects the names that a function reads, each with the attributes that it takes from them."""

    def __init__(self) -> None:
        self.paths: defaultdict[str, list[_Path]] = defaultdict(list)

    def visit_Name(self, node: ast.Name) -> None:
        self.paths[node.id].append(())

    def visit_Attribute(self, node: ast.Attribute) -> None:
        path: _Path = ()
        root: ast.expr = node
        while isinstance(root, ast.Attribute):
            path = (root.attr, *path)
            root = root.value
        if isinstance(root, ast.Name):
            self.paths[root.id].append(path)
        else:
            self.visit(root)


@functools.lru_cache(maxsize=_MOST_PARSED)
def _references_in(source: str) -> _References:
    references = _References()
    references.visit(ast.parse(source))
    return references


def _used_globals(source: str, fn: types.FunctionType, interpreted: bool) -> dict[str, Any]:
    """Return the globals that a kernel's source names."""
    references = _references_in(source)
    local_names = {*fn.__code__.co_varnames, *fn.__code__.co_cellvars, *fn.__code__.co_freevars}
    used = {}
    for name, value in list(fn.__globals__.items()):
        if value is tl or value is tl.core:  # the interpreter looks for these
            used[name] = value if interpreted else trimmed(value, references.paths.get(name, []))
        # Unlike Python, Triton reads a global until a local of the same name is assigned.
        elif name in references.paths and (name not in local_names or isinstance(value, tl.constexpr | JITCallable)):
            used[name] = trimmed(value, references.paths[name])
    return used


def trimmed(value: Any, paths: list[_Path]) -> Any:
    """Cut a module down to the attributes in use, since importing it in a compile worker could import torch."""
    if not isinstance(value, types.ModuleType) or () in paths:
        return value
    if _is_of_triton_or_python(value.__name__) and not any(_is_replaced(value, path) for path in paths):
        return value
    module = types.ModuleType(value.__name__)
    for name in sorted({path[0] for path in paths}):
        if hasattr(value, name):
            inner_paths = [path[1:] for path in paths if path[0] == name]
            setattr(module, name, trimmed(getattr(value, name), inner_paths))
    return module


def _is_replaced(module: types.ModuleType, path: _Path) -> bool:
    """Return whether the program has put its own function at a path in a module, which a worker's module would lack."""
    value: object = module
    for name in path:
        value = getattr(value, name, None)
    return is_foreign_function(value)


def _imported(module: str, name: str) -> Any:
    value: Any = __import__(module, fromlist=["_"])
    for attribute in name.split("."):
        value = getattr(value, attribute)
    return value


def _blank_kernel(kind: type) -> object:
    return object.__new__(kind)


def _restore_kernel(kernel: Any, snapshot: KernelSnapshot) -> None:
    """Initialize a blank kernel from a snapshot."""
    code = marshal.loads(snapshot.code)
    module, name, qualified_name = snapshot.names
    cells = tuple(types.CellType(snapshot.closure[free]) for free in code.co_freevars)
    fn = types.FunctionType(code, {"__name__": module, **snapshot.scope}, name, snapshot.defaults, cells or None)
    fn.__qualname__ = qualified_name
    fn.__kwdefaults__ = snapshot.keyword_defaults
    fn.__annotations__ = snapshot.annotations
    with _with_source(fn, snapshot.lines):
        if is_interpreted(kernel):
            kernel.__init__(fn, **snapshot.options)
            kernel.rewrite()
            kernel.raw_src = snapshot.lines  # for another snapshot, since the file may be gone
        else:
            base = JITFunction if isinstance(kernel, JITFunction) else ConstexprFunction
            base.__init__(kernel, fn, **snapshot.options)
            kernel._unsafe_update_src(snapshot.source)
            kernel.hash = snapshot.hash
    kernel.pre_run_hooks = snapshot.pre_run_hooks


@contextmanager
def _with_source(fn: types.FunctionType, lines: list[str]) -> Iterator[None]:
    """Let `inspect` find these lines as a function's source within a block, whatever its file holds by now.

    Other threads read that file's entry in `linecache`. So the lines get an entry of their own, which `inspect` finds
    through `__wrapped__`, while Triton still takes the file's name from the function itself.
    """
    file = f"{fn.__code__.co_filename}, for {id(fn)}"
    code = fn.__code__.replace(co_filename=file)
    # `inspect.signature` follows `__wrapped__` too, so the copy needs the defaults and annotations.
    wrapped = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    wrapped.__kwdefaults__ = fn.__kwdefaults__
    wrapped.__annotations__ = fn.__annotations__
    linecache.cache[file] = (0, None, ["\n"] * (code.co_firstlineno - 1) + lines, file)
    vars(fn)["__wrapped__"] = wrapped
    try:
        yield
    finally:
        del vars(fn)["__wrapped__"]
        linecache.cache.pop(file, None)


class _Dependency(NamedTuple):
    """A _Dependency is a constant or a helper that a kernel reaches."""

    name: str
    value: Any  # a helper's is its KernelSnapshot
    is_hashed: bool  # Triton's own hash of the kernel covers it


def full_source(kernel: Any) -> str:
    """Return a kernel's source for people to read, after the constants and the helpers that it uses."""
    constants = []
    functions = []
    for name, value, _ in _dependencies({kernel.__name__: kernel}, {}):
        if isinstance(value, KernelSnapshot):
            functions.append(textwrap.dedent("".join(value.lines)))
        else:
            constants.append(f"# {name} = {value!r}\n")
    header = "".join(dict.fromkeys(constants))
    return "\n\n".join(filter(None, [header, *functions]))


def source_id(kernel: Any) -> str:
    """Return a hash of a kernel's source, helpers and plain constants. Its decorators and Triton do not count."""
    parts = []
    for name, value, _ in _dependencies({"": kernel}, {}):
        if isinstance(value, KernelSnapshot):
            parts.append(value.source.strip())
        elif isinstance(value, int | float | str):
            parts.append(f"{name} = {value!r}")
    return digest(*sorted(parts))


def unhashed_constants(*kernels: Any) -> list[str]:
    """Return the kernels' constants that Triton's hash leaves out. Its cache would miss an edit to one of them."""
    scope = {str(position): kernel for position, kernel in enumerate(kernels)}
    return [f"{name}={value!r}" for name, value, is_hashed in _dependencies(scope, {}) if not is_hashed]


def _dependencies(
    scope: dict[str, Any], seen: dict[int, object], names_in_body: Container[str] = ()
) -> Iterator[_Dependency]:
    """Yield the constants and kernels in a scope, and all that they reach. A helper comes before its caller."""
    for name, given in scope.items():
        is_constexpr = isinstance(given, tl.constexpr)
        value = given.value if is_constexpr else given
        if isinstance(value, types.ModuleType):
            is_trimmed = sys.modules.get(value.__name__) is not value
            if is_trimmed and id(value) not in seen:
                seen[id(value)] = value
                used = {f"{name}.{attribute}": item for attribute, item in vars(value).items() if "__" not in attribute}
                yield from _dependencies(used, seen)
        elif not callable(value):
            yield _Dependency(name, value, is_hashed=is_constexpr and name in names_in_body)
        elif id(value) not in seen:
            snapshot = snapshot_of(value)
            if snapshot is not None:
                seen[id(value)] = value
                yield from _dependencies(snapshot.scope | snapshot.closure, seen, _names_in_body(snapshot.source))
                yield _Dependency(name, snapshot, is_hashed=True)


@functools.lru_cache(maxsize=_MOST_PARSED)
def _names_in_body(source: str) -> set[str]:
    """Return the names that a function uses in its body, and so not just in its defaults or annotations."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    return {node.id for statement in function.body for node in ast.walk(statement) if isinstance(node, ast.Name)}
