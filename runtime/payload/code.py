"""Pickling that sends the user's own code by value, so that no worker imports or re-runs it."""

import dataclasses
import functools
import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tunepool.protocol.types import Blob
from tunepool.runtime.payload.user_code import (
    is_installed,
    is_local,
    is_local_function,
    names_used,
    note_imports,
    path_to,
    remember_lines,
)

_LRU_CACHE = type(functools.cache(int))
# cloudpickle's list of by-value modules is global.
_registry_lock = threading.RLock()


class CannotSend(TypeError):
    """Something that a worker needs cannot be pickled."""


def module_contents(module: types.ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("__") or name == "__file__"}


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *, with_text: bool = False) -> None:
        self._stream = io.BytesIO()
        self._with_text = with_text
        super().__init__(self._stream, protocol=pickle.HIGHEST_PROTOCOL)
        self._names_in_code: set[str] = set()
        self._texts: dict[str, str] = {}  # by file: the same object each time, so that it is pickled once
        self._names_kept: frozenset[str] | None = None  # of the user's modules; None keeps all
        self._latest: object = None  # the object that is being reduced, and so the culprit of a failure

    def pack(self, value: object, what: str) -> Blob:
        """Pickle `value`; `what` names it in the error if that fails."""
        try:
            try:
                return self._attempt(value)
            except Exception:
                # A module may hold a lock or a file that has nothing to do with this code. Keep only what
                # the code names, and again, since that brings in more code.
                self._names_in_code.clear()
                while True:
                    self._names_kept = frozenset(self._names_in_code)
                    blob = self._attempt(value)
                    if self._names_kept == self._names_in_code:
                        return blob
        except Exception as error:
            path = path_to(self._latest, value)
            cause = f"it refers to {path}: {error}" if path else error
            raise CannotSend(f"{what} cannot be pickled, so it cannot be sent to a worker: {cause}") from error

    def _attempt(self, value: object) -> Blob:
        self._stream.seek(0)
        self._stream.truncate()
        self.clear_memo()
        self.dump(value)
        return Blob(self._stream.getvalue())

    def reducer_override(self, value: Any) -> Any:
        self._latest = value
        if isinstance(value, types.CodeType):
            return self._reduce_code(value)
        if isinstance(value, types.FunctionType) and is_local_function(value):
            note_imports(value.__code__, value.__globals__.get("__package__"))
        if (reduced := _reduce_operator(value)) is not NotImplemented:
            return reduced
        if isinstance(value, types.ModuleType):
            return self._reduce_module(value)
        if isinstance(value, type | types.FunctionType) and is_local(value.__module__):
            return self._reduce_by_value(value)
        if isinstance(value, _LRU_CACHE) and is_local(value.__module__):
            return _lru_cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, functools.cached_property):  # before Python 3.12 it holds a lock
            return _cached_property, (type(value), value.func, value.attrname)
        if type(value) in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):  # `singledispatch` has one
            return type(value), (), None, None, iter(list(value.items()))
        if value is dataclasses.MISSING:  # a copy would give each field of the user's dataclasses a default
            return getattr, (dataclasses, "MISSING")
        if "triton.runtime.jit" in sys.modules:
            from tunepool.runtime.triton.kernels import reduce

            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        return super().reducer_override(value)

    def _reduce_code(self, code: types.CodeType) -> Any:
        names = names_used(code)
        self._names_in_code |= names
        arguments = marshal.dumps(code), self._text_of(code.co_filename)
        if called := operators_named(names):
            return _load_code, arguments, called, None, None, _ignore_state  # unpickling them defines them
        return _load_code, arguments

    def _text_of(self, file: str) -> str:
        """That of a notebook's cell, and of code that a compiler may read: a worker has neither's file."""
        may_be_read = self._with_text or "jit" in self._names_in_code
        wanted = not os.path.exists(file) or (may_be_read and not is_installed(file))
        if wanted and file not in self._texts:
            self._texts[file] = "".join(linecache.getlines(file))
        return self._texts.get(file, "")

    def _reduce_module(self, module: types.ModuleType) -> Any:
        imported = sys.modules.get(module.__name__) is module
        if imported and not is_local(module.__name__):
            return importlib.import_module, (module.__name__,)  # cloudpickle misses subclasses, such as `torch.ops`
        contents = module_contents(module)
        if imported and self._names_kept is not None:
            contents = {name: value for name, value in contents.items() if name in self._names_kept}
        # The contents come as state, so that modules may refer to each other.
        return _blank_module, (module.__name__,), contents

    def _reduce_by_value(self, value: type | types.FunctionType) -> Any:
        module = sys.modules[value.__module__]
        with _registry_lock:
            if module.__name__ != value.__module__ or module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


def _load_code(marshalled: bytes, text: str) -> types.CodeType:
    # Unlike cloudpickle's own way, marshal keeps the file name.
    code: types.CodeType = marshal.loads(marshalled)
    if text:
        remember_lines(code.co_filename, text)
    return code


def _blank_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def _lru_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(kind: type, function: Callable[..., Any], name: str | None) -> Any:
    descriptor = kind(function)
    descriptor.attrname = name
    return descriptor


def _ignore_state(value: object, state: object) -> None:
    pass


_defined: dict[str, Any] = {}  # torch holds its operators weakly


# Operators that are made with `torch.library.custom_op` live in torch's dispatcher, so a worker must define them again.
# Torch is not imported for them: where it is not loaded, there are no operators.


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


def _reduce_operator(value: Any) -> Any:
    """Reduce an operator as a pickler's `reducer_override` does, or return NotImplemented for any other value."""
    if (path := _path_in_torch_ops(value)) is not None:
        return _from_torch_ops, (path, _operators_under(path))
    if not _is(value, "torch._library.custom_ops", "CustomOpDef"):
        return NotImplemented
    if not is_users_operator(value):
        return _imported_operator, (_author(value).__module__, value._qualname)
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


def _imported_operator(module: str, name: str) -> Any:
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
