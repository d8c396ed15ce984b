"""This module finds a function's source and the globals that it reads, and edits that source in place."""

import ast
import itertools
import linecache
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class CannotWrite(Exception):
    """A value cannot be written as source that needs only torch and Triton. The message says why."""


@dataclass(frozen=True)
class Reference:
    """A reference is one use of a global, with the attributes that are taken from it: `tl.math.exp`."""

    path: tuple[str, ...]
    nodes: tuple[ast.expr, ...]  # for `tl`, `tl.math` and `tl.math.exp`
    value: object  # of the global


class FunctionText:
    """A FunctionText is the source of one function without its decorators, and the edits that are to be made to it."""

    def __init__(self, source: str, function: types.FunctionType, is_compiled: bool = False) -> None:
        """Take a `def` statement. `is_compiled` says that Triton's rules for names hold in it, and not Python's."""
        self.source = source
        self.is_compiled = is_compiled
        self._function = function
        (definition,) = ast.parse(source).body
        assert isinstance(definition, ast.FunctionDef)
        self._definition = definition
        self.name = definition.name
        self._edits: dict[ast.AST, str] = {}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        try:
            self._scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        except ValueError:
            raise CannotWrite(f"{self.name} uses a variable that has no value") from None

    def defaults(self) -> Iterator[tuple[ast.expr, Any]]:
        """Yield each default argument, with the value that it was given when the function was defined."""
        arguments = self._definition.args
        yield from zip(reversed(arguments.defaults), reversed(self._function.__defaults__ or ()), strict=False)
        for parameter, node in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            if node is not None:
                yield node, (self._function.__kwdefaults__ or {})[parameter.arg]

    def annotations(self) -> Iterator[tuple[ast.expr, Any]]:
        """Yield each annotation of the signature, with its value."""
        nodes = {each.arg: each.annotation for each in _parameters(self._definition.args)}
        for name, node in (nodes | {"return": self._definition.returns}).items():
            if node is not None:
                yield node, self._function.__annotations__.get(name, "")

    def can_evaluate(self, node: ast.expr) -> bool:
        """Return whether every name in an expression is known."""
        return all(each.id in self._scope for each in ast.walk(node) if isinstance(each, ast.Name))

    def references(self) -> list[Reference]:
        """Return each use of a global or of a variable of the closure, except in what has been replaced."""
        return list(self._references_in(self._definition, frozenset()))

    def _references_in(self, node: ast.AST, local_names: frozenset[str]) -> Iterator[Reference]:
        if node in self._edits:
            return
        nodes = [node]
        while isinstance(nodes[0], ast.Attribute):
            nodes.insert(0, nodes[0].value)
        root = nodes[0]
        if isinstance(root, ast.Name):
            if root.id in self._scope and root.id not in local_names:
                attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
                path = (root.id, *(each.attr for each in attributes))
                yield Reference(path, (root, *attributes), self._scope[root.id])
            return
        inside = local_names | self._locals_of(node)
        for name, child in ast.iter_fields(node):
            for each in child if isinstance(child, list) else [child]:
                if isinstance(each, ast.AST):
                    is_outside = isinstance(node, ast.FunctionDef | ast.Lambda) and name != "body"
                    yield from self._references_in(each, local_names if is_outside else inside)

    def _locals_of(self, node: ast.AST) -> set[str]:
        if not isinstance(node, _SCOPES):
            return set()
        assigned = set(_assigned_in(node))
        if self.is_compiled:  # unlike Python, Triton reads a global until a local of the same name is assigned
            assigned = {name for name in assigned if not isinstance(self._scope.get(name), tl.constexpr | JITCallable)}
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            assigned |= {each.arg for each in _parameters(node.args)}
        return assigned

    def replace(self, node: ast.expr, text: str) -> None:
        self._edits[node] = text

    def replace_reference(self, reference: Reference, length: int, name: str) -> None:
        """Put a name in place of the first `length` parts of a reference."""
        self.replace(reference.nodes[length - 1], name)

    def renamed(self, name: str) -> str:
        """Return the source with its edits, as the definition of `name`."""
        data = self.source.encode()  # the parser counts bytes
        line_starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
        spans = []
        node: Any
        for node, text in self._edits.items():
            start = line_starts[node.lineno - 1] + node.col_offset
            spans.append((start, line_starts[node.end_lineno - 1] + node.end_col_offset, text))
        for start, end, text in sorted(spans, reverse=True):
            data = data[:start] + text.encode() + data[end:]
        return re.sub(r"def\s+\w+", f"def {name}", data.decode().rstrip(), count=1)


def _parameters(arguments: ast.arguments) -> list[ast.arg]:
    named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [*named, *filter(None, [arguments.vararg, arguments.kwarg])]


def _assigned_in(scope: ast.AST) -> Iterator[str]:
    """Yield the names that a scope binds by itself, and not in the scopes within it."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            yield node.name
        if not isinstance(node, _SCOPES):
            yield from _assigned_in(node)


def text_of_function(function: types.FunctionType) -> FunctionText:
    """Return the text of a plain function or lambda. A recording has only its bytecode, so this reads its file."""
    node = _definition_of(function.__code__)
    if isinstance(node, ast.Lambda):
        definition = ast.parse("def lambda_function(): pass").body[0]
        assert isinstance(definition, ast.FunctionDef)
        definition.args = node.args
        definition.body = [ast.Return(node.body)]
        node = definition
    node.decorator_list = []
    for each in ast.walk(node):
        if isinstance(each, ast.Global | ast.Nonlocal):
            raise CannotWrite(f"{node.name} keeps state in {each.names[0]}")
    return FunctionText(ast.unparse(node), function)


def imports_of(text: FunctionText) -> Iterator[str]:
    """Yield the modules that a function imports in its body."""
    for node in ast.walk(ast.parse(text.source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def _definition_of(code: types.CodeType) -> ast.FunctionDef | ast.Lambda:
    """Return the statement or lambda from which some code was compiled, if its file still has that."""
    file = code.co_filename
    gone = CannotWrite(f"the source of {code.co_name} is no longer in {file}")
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        module = compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        raise gone from None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    nodes = [node for node in nodes if _place_of(node) == (code.co_name, code.co_firstlineno)]
    nodes.sort(key=lambda node: node.col_offset)
    codes = [
        each for each in _codes_in(module) if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    if len(nodes) == len(codes):
        for node, compiled in zip(nodes, codes, strict=True):
            if compiled == code:
                return node
    raise gone


def _place_of(node: ast.FunctionDef | ast.Lambda) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from _codes_in(each)
