"""Triton kernels by value: the source, and just those globals that the source names."""

import ast
import inspect
import linecache
import marshal
import sys
import textwrap
import types
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.runtime import Autotuner
from triton.runtime.jit import ConstexprFunction, JITCallable, JITFunction

_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_Path = tuple[str, ...]


def is_interpreted(value: object) -> bool:
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return interpreter is not None and isinstance(value, interpreter.InterpretedFunction)


def is_kernel(value: object) -> bool:
    return isinstance(value, JITFunction) or is_interpreted(value)


def innermost_kernel(wrapped: Any) -> Any:
    """The `triton.jit` function under any `triton.heuristics` and similar wrappers."""
    while not is_kernel(wrapped):
        if not hasattr(wrapped, "fn"):
            raise TypeError(f"expected a function under @triton.jit, got {wrapped!r}")
        wrapped = wrapped.fn
    return wrapped


def is_foreign_function(value: object) -> bool:
    """Return whether it is a function or kernel that is neither Triton's nor Python's, whatever name it has taken."""
    function = value.fn if isinstance(value, JITCallable) else value
    if not isinstance(function, types.FunctionType):
        return False
    return not _is_of_triton_or_python(str(function.__globals__.get("__name__")))


def _is_of_triton_or_python(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "triton" or package in sys.stdlib_module_names


@dataclass(frozen=True)
class KernelSnapshot:
    code: bytes
    names: tuple[str, str, str]  # module, name, qualified name
    lines: list[str]  # as in the file, decorators included
    source: str  # as Triton compiles it
    scope: dict[str, Any]
    closure: dict[str, Any]
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None
    annotations: dict[str, Any]
    options: dict[str, Any]
    pre_run_hooks: list[Any]
    hash: str | None

    @property
    def identity(self) -> tuple[object, ...]:
        return self.source, self.scope, self.closure, self.defaults, self.keyword_defaults, self.options


def take_apart(kernel: Any) -> KernelSnapshot | None:
    """Return None for anything but a kernel of the user's or of a library."""
    if not (is_kernel(kernel) or isinstance(kernel, ConstexprFunction)) or _is_tritons_own(kernel):
        return None
    fn = kernel.fn
    if is_interpreted(kernel):
        lines = inspect.getsourcelines(fn)[0]
        source = _from_def(lines)
    else:
        lines, source = kernel.raw_src, kernel.src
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
        options=_options(kernel),
        pre_run_hooks=getattr(kernel, "pre_run_hooks", []),
        hash=_current_hash(kernel),
    )


def autotuner_identity(value: Any) -> tuple[object, ...] | None:
    """An autotuner, without what its searches have left in it. None for anything else."""
    if not isinstance(value, Autotuner):
        return None
    hooks = value.user_defined_pre_hook and value.pre_hook, value.user_defined_post_hook and value.post_hook
    pruning = value.early_config_prune, value.perf_model, value.configs_top_k
    return value.fn, value.configs, value.keys, value.reset_to_zero, hooks, pruning


def reduce(value: Any) -> Any:
    """A pickler's `reducer_override` for Triton's objects."""
    if (parts := take_apart(value)) is not None:
        # The parts come as state, so that kernels may refer to each other.
        return _blank, (type(value),), parts, None, None, _put_together
    if is_kernel(value) or isinstance(value, ConstexprFunction):
        return _imported, (value.fn.__module__, value.fn.__qualname__)
    if type(value) is tl.dtype:
        # Kernels compare dtypes with `is`.
        for name, known in vars(tl).items():
            if known is value:
                return _imported, (tl.__name__, name)
    return NotImplemented


def _is_tritons_own(kernel: Any) -> bool:
    return str(kernel.fn.__module__).startswith("triton.")


def _from_def(lines: list[str]) -> str:
    first = next(n for n, line in enumerate(lines) if line.lstrip().startswith("def "))
    return textwrap.dedent("".join(lines[first:]))


def _options(kernel: Any) -> dict[str, Any]:
    if is_interpreted(kernel):
        return {name: value for name, value in kernel.kwargs.items() if name != "launch_metadata"}
    if isinstance(kernel, JITFunction):
        return {name: getattr(kernel, name) for name in _JIT_OPTIONS} | {"repr": kernel._repr}
    return {}


def _current_hash(kernel: Any) -> str | None:
    """Triton's hash of the kernel, if it has one that still holds.

    It travels because 3.6 computes a different one depending on which helper it hashed first.
    """
    known: str | None = getattr(kernel, "hash", None)
    if known is None or known.startswith("recursion:"):
        return None
    used = kernel.used_global_vals.items()
    return None if any(scope.get(name) != value for (name, _), (value, scope) in used) else known


class _References(ast.NodeVisitor):
    """The names that a function reads, each with the attributes that it takes from them."""

    def __init__(self) -> None:
        self.paths: defaultdict[str, list[_Path]] = defaultdict(list)

    def visit_Name(self, node: ast.Name) -> None:
        self.paths[node.id].append(())

    def visit_Attribute(self, node: ast.Attribute) -> None:
        path: _Path = ()
        root: ast.expr = node
        while isinstance(root, ast.Attribute):
            path, root = (root.attr, *path), root.value
        if isinstance(root, ast.Name):
            self.paths[root.id].append(path)
        else:
            self.visit(root)


def _used_globals(source: str, fn: types.FunctionType, interpreted: bool) -> dict[str, Any]:
    references = _References()
    references.visit(ast.parse(source))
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
    """Cut a module down to the attributes in use: importing it in a compile worker could import torch."""
    if not isinstance(value, types.ModuleType) or () in paths:
        return value
    if _is_of_triton_or_python(value.__name__) and not any(_is_replaced(value, path) for path in paths):
        return value
    module = types.ModuleType(value.__name__)
    for name in sorted({path[0] for path in paths}):
        if hasattr(value, name):
            setattr(module, name, trimmed(getattr(value, name), [p[1:] for p in paths if p[0] == name]))
    return module


def _is_replaced(module: types.ModuleType, path: _Path) -> bool:
    """Return whether the program has put a function of its own there, which a worker's module would lack."""
    value: object = module
    for name in path:
        value = getattr(value, name, None)
    return is_foreign_function(value)


def _imported(module: str, name: str) -> Any:
    value: Any = __import__(module, fromlist=["_"])
    for attribute in name.split("."):
        value = getattr(value, attribute)
    return value


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _put_together(kernel: Any, parts: KernelSnapshot) -> None:
    code = marshal.loads(parts.code)
    module, name, qualified_name = parts.names
    cells = tuple(types.CellType(parts.closure[free]) for free in code.co_freevars)
    fn = types.FunctionType(code, {"__name__": module, **parts.scope}, name, parts.defaults, cells or None)
    fn.__qualname__, fn.__kwdefaults__ = qualified_name, parts.keyword_defaults
    fn.__annotations__ = parts.annotations
    with _source_at(code, parts.lines):
        if is_interpreted(kernel):
            kernel.__init__(fn, **parts.options)
            kernel.rewrite()
        else:
            base = JITFunction if isinstance(kernel, JITFunction) else ConstexprFunction
            base.__init__(kernel, fn, **parts.options)
            kernel._unsafe_update_src(parts.source)
            kernel.hash = parts.hash
    kernel.pre_run_hooks = parts.pre_run_hooks


@contextmanager
def _source_at(code: types.CodeType, lines: list[str]) -> Iterator[None]:
    """Let `inspect` find these lines, whatever the file holds by now."""
    filename = code.co_filename
    before = linecache.cache.get(filename)
    linecache.cache[filename] = (0, None, ["\n"] * (code.co_firstlineno - 1) + lines, filename)
    try:
        yield
    finally:
        linecache.cache.pop(filename, None)
        if before is not None:
            linecache.cache[filename] = before


def full_source(kernel: Any) -> str:
    """For people to read: the constants that it uses, its helpers, and the kernel."""
    reached = list(_reached({kernel.__name__: kernel}, {}))
    constants = dict.fromkeys(
        f"# {name} = {value!r}\n" for name, value, _ in reached if not isinstance(value, KernelSnapshot)
    )
    functions = [textwrap.dedent("".join(value.lines)) for _, value, _ in reached if isinstance(value, KernelSnapshot)]
    return "\n\n".join(filter(None, ["".join(constants), *functions]))


def unhashed_constants(*kernels: Any) -> list[str]:
    """What they read that Triton's own hash leaves out, so that its cache would serve code from before an edit."""
    reached = _reached({str(position): kernel for position, kernel in enumerate(kernels)}, {})
    return [f"{name}={value!r}" for name, value, hashed in reached if not hashed]


def _reached(
    scope: dict[str, Any], seen: dict[int, object], in_body: Container[str] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Each constant and each kernel's Parts, with its name and whether Triton hashes it. Helpers come first."""
    for name, given in scope.items():
        value = given.value if isinstance(given, tl.constexpr) else given
        if isinstance(value, types.ModuleType):
            if sys.modules.get(value.__name__) is not value and id(value) not in seen:
                seen[id(value)] = value
                used = {f"{name}.{attribute}": each for attribute, each in vars(value).items() if "__" not in attribute}
                yield from _reached(used, seen)
        elif not callable(value):
            yield name, value, isinstance(given, tl.constexpr) and name in in_body
        elif id(value) not in seen and (parts := take_apart(value)) is not None:
            seen[id(value)] = value
            (function,) = ast.parse(parts.source).body
            assert isinstance(function, ast.FunctionDef)
            names = {node.id for line in function.body for node in ast.walk(line) if isinstance(node, ast.Name)}
            yield from _reached(parts.scope | parts.closure, seen, names)
            yield name, parts, True
