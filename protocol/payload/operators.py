"""Operators made with `torch.library.custom_op`. They live in torch's dispatcher, so a worker must define them again.

This file does not import torch: where torch is not loaded, there are no operators.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from tunepool.protocol.ownership import is_local_function

_defined: dict[str, Any] = {}  # torch holds its operators weakly


@dataclass(frozen=True)
class Definition:
    """All that has been registered for one operator."""

    schema: str
    function: Callable[..., Any]
    kernels: dict[str | None, Callable[..., Any]]  # by device type
    fake: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    setup_context: Callable[..., Any] | None
    vmap: Callable[..., Any] | None
    autocast: dict[str, Any]  # dtypes, by device type


def operators_named(names: Container[str]) -> list[Any]:
    """Return the custom operators that code with these names may call as `torch.ops.<namespace>.<name>`."""
    if "ops" not in names:
        return []
    return [op for _, op in sorted(_registry().items()) if op._namespace in names and op._name in names]


def operator_identity(value: Any) -> tuple[object, ...] | None:
    """Return what identifies an operator, or None for any other value."""
    if _is(value, "torch._library.custom_ops", "CustomOpDef"):
        return value._qualname, _definition(value)
    if (path := _path_in_torch_ops(value)) is not None:
        return path, _operators_under(path)
    return None


def reduce(value: Any) -> Any:
    """Reduce an operator as a pickler's `reducer_override` does, or return NotImplemented for any other value."""
    if (path := _path_in_torch_ops(value)) is not None:
        return _from_torch_ops, (path, _operators_under(path))
    if not _is(value, "torch._library.custom_ops", "CustomOpDef"):
        return NotImplemented
    if not is_users_operator(value):
        return _imported, (_author(value).__module__, value._qualname)
    definition, tags = _definition(value), [tag.name for tag in value._tags or ()]
    # The definition comes as state, so that its functions may call the operator.
    return _declare, (value._qualname, value._schema, tags, set(definition.kernels)), definition, None, None, _define


def is_users_operator(op: Any) -> bool:
    """Return whether it has to travel, since importing a module would not define it."""
    author = _author(op)
    return not inspect.isfunction(author) or is_local_function(author) or "<locals>" in author.__qualname__


def _author(op: Any) -> Any:
    """Return the function that was decorated. `triton_op` wraps it in one of its own."""
    is_triton_op = getattr(op._init_fn, "__module__", None) == "torch._library.triton"
    return inspect.getclosurevars(op._init_fn).nonlocals["fn"] if is_triton_op else op._init_fn


def _is(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _registry() -> Any:
    return getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})


def _path_in_torch_ops(value: Any) -> tuple[str, ...] | None:
    if _is(value, "torch._ops", "OpOverloadPacket") or _is(value, "torch._ops", "OpOverload"):
        return tuple(str(value).split("."))
    return (value.name,) if _is(value, "torch._ops", "_OpNamespace") else None


def _operators_under(path: tuple[str, ...]) -> list[Any]:
    """Return the custom operators of a namespace in `torch.ops`, or the one that a longer path names."""
    return [op for name, op in sorted(_registry().items()) if name.split("::")[: len(path)] == list(path[:2])]


def _definition(op: Any) -> Definition:
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in op._backend_fns.items()
    }
    # Older releases of torch have an attribute for each device type.
    older = {device: getattr(op, f"_autocast_{device}_dtype", None) for device in ("cpu", "cuda")}
    autocast = {device: dtype for device, dtype in getattr(op, "_autocast_dtype", older).items() if dtype is not None}
    functions = op._abstract_fn, op._backward_fn, op._setup_context_fn, op._vmap_fn
    return Definition(op._schema, op._init_fn, kernels, *functions, autocast)


def _imported(module: str, name: str) -> Any:
    importlib.import_module(module)
    return _registry()[name]


def _from_torch_ops(path: tuple[str, ...], defined_first: list[Any]) -> Any:
    found = importlib.import_module("torch").ops
    for name in path:
        found = getattr(found, name)
    return found


def _declare(name: str, schema: str, tags: list[str], devices: set[str | None]) -> Any:
    """Return the worker's operator of that name. A new one would invalidate that which other searches still hold."""
    import torch
    from torch._library.custom_ops import CustomOpDef

    op = _registry().get(name)
    if op is None or op._schema != schema or not op._backend_fns.keys() <= devices:
        namespace, short_name = name.split("::")
        unset: Any = None
        op = CustomOpDef(namespace, short_name, schema, unset, [getattr(torch.Tag, tag) for tag in tags])
    _defined[name] = op
    return op


def _define(op: Any, definition: Definition) -> None:
    op._init_fn, op._abstract_fn = definition.function, definition.fake
    op._backward_fn, op._setup_context_fn = definition.backward, definition.setup_context
    for device, kernel in definition.kernels.items():
        op.register_kernel(device, kernel)
    if definition.vmap is not None:
        op.register_vmap(definition.vmap)
    for device, dtype in definition.autocast.items():
        op.register_autocast(device, dtype)
