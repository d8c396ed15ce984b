"""This file pickles the user's own code by value, so that no worker imports it or runs its modules again.

That includes operators made with `torch.library.custom_op`. They live in torch's dispatcher, so a worker must define
them again. Stored pickles call the functions here that rebuild values, so those have tags in `protocol/tags.py`.
"""

import dataclasses
import functools
import importlib
import inspect
import io
import linecache
import marshal
import os
import pathlib
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from tunepool.protocol import tags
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

LRU_CACHE_TYPE = type(functools.cache(int))

_by_value_lock = threading.RLock()  # cloudpickle's list of by-value modules is global
_declared_operators: dict[str, Any] = {}  # this keeps them alive in a worker, since torch holds them weakly


class CannotSend(TypeError):
    """Something that a worker needs cannot be pickled."""


def module_contents(module: types.ModuleType) -> dict[str, Any]:
    """Return the attributes of a module that travel with it."""
    return {name: value for name, value in vars(module).items() if not name.startswith("__") or name == "__file__"}


class PickledFunction(NamedTuple):
    """A PickledFunction describes a function that a pickle holds by value, without keeping its globals alive."""

    name: str
    code: types.CodeType
    package: str | None
    is_member: bool  # it may have come along with its module or class, though nothing calls it


@dataclass
class References:
    """References are what a pickle needs from the host that loads it, as far as its pickler has seen."""

    modules: set[str] = dataclasses.field(default_factory=set)  # those that unpickling imports
    functions: list[PickledFunction] = dataclasses.field(default_factory=list)
    paths: set[str] = dataclasses.field(default_factory=set)  # those of its `pathlib` objects
    own_modules: set[str] = dataclasses.field(default_factory=set)  # the user's, whose code it holds by value


class Pickled(Blob):
    """A Pickled is a blob that a CodePickler has made. Only its bytes travel."""

    def __init__(self, data: bytes, references: References) -> None:
        super().__init__(data)
        self.references = references


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A CodePickler pickles the user's own functions, classes, modules, kernels and operators by value.

    If `with_text` is set, the source of the user's files goes along with their code. If `by_tags` is set, tunepool's
    own classes and functions are named by their tags, as they must be in a pickle that a later version will load.
    """

    def __init__(self, *, with_text: bool = False, by_tags: bool = False) -> None:
        self._by_tags = by_tags
        self._stream = io.BytesIO()
        self._with_text = with_text
        super().__init__(self._stream, protocol=pickle.HIGHEST_PROTOCOL)
        self._names_in_code: set[str] = set()
        self._references = References()
        self._member_names: dict[int, str] = {}  # of the modules that are pickled by value, by the members' ids
        self._texts: dict[str, str] = {}  # by file; reusing the same object has it pickled only once
        self._names_kept: frozenset[str] | None = None  # the attributes of the user's modules to keep; None keeps all
        self._being_reduced: object = None  # if pickling fails, this is the object to blame

    def pack(self, value: object, what: str) -> Pickled:
        """Pickle `value`, or raise CannotSend with an error in which `what` names it."""
        try:
            try:
                return self._attempt(value)
            except Exception:  # a module may hold a lock or a file that has nothing to do with this code
                return self._dump_with_trimmed_modules(value)
        except Exception as error:
            path = path_to(self._being_reduced, value)
            cause = f"it refers to {path}: {error}" if path else error
            raise CannotSend(f"{what} cannot be pickled, so it cannot be sent to a worker: {cause}") from error

    def _dump_with_trimmed_modules(self, value: object) -> Pickled:
        """Keep only those attributes of the user's modules that the code names. They bring in more code, so repeat."""
        self._names_in_code.clear()
        while True:
            self._names_kept = frozenset(self._names_in_code)
            blob = self._attempt(value)
            if self._names_kept == self._names_in_code:
                return blob

    def _attempt(self, value: object) -> Pickled:
        """Pickle a value from the start, forgetting any earlier attempt."""
        self._stream.seek(0)
        self._stream.truncate()
        self.clear_memo()
        self._references = References()
        self._member_names.clear()
        self.dump(value)
        return Pickled(self._stream.getvalue(), self._references)

    def reducer_override(self, value: Any) -> Any:
        self._being_reduced = value
        reduced = self._reduce(value)
        if isinstance(value, pathlib.PurePath):
            self._references.paths.add(str(value))
        elif reduced is NotImplemented:  # pickle goes on to name the value or its class
            self._references.modules.add(str(getattr(value, "__module__", "builtins")))
        elif isinstance(value, types.FunctionType):
            self._note_function(value)
        elif reduced[0] in (importlib.import_module, _imported_operator):
            _rebuild, (module, *_) = reduced
            self._references.modules.add(module)
        return reduced

    def _note_function(self, function: types.FunctionType) -> None:
        scope, _, _ = function.__qualname__.rpartition(".")
        is_method = bool(scope) and not scope.endswith("<locals>")
        pickled = PickledFunction(
            name=self._member_names.get(id(function), function.__name__),
            code=function.__code__,
            package=function.__globals__.get("__package__"),
            is_member=is_method or id(function) in self._member_names,
        )
        self._references.functions.append(pickled)

    def _reduce(self, value: Any) -> Any:
        if self._by_tags and isinstance(value, type | types.FunctionType):
            tag = tags.tag_of(value)
            # A local function cannot be looked up, and `functools.wraps` may have given the user's function our name.
            if tag is not None and "<" not in tag and tags.find(tag) is value:
                return tags.find, (tag,)
        if isinstance(value, types.CodeType):
            return self._reduce_code(value)
        if isinstance(value, types.FunctionType) and is_local_function(value):
            note_imports(value.__code__, value.__globals__.get("__package__"))
            self._references.own_modules.update(filter(is_local, [value.__globals__.get("__name__", "__main__")]))
        reduced = _reduce_operator(value)
        if reduced is not NotImplemented:
            return reduced
        if isinstance(value, types.ModuleType):
            return self._reduce_module(value)
        if isinstance(value, type | types.FunctionType) and is_local(value.__module__):
            return self._reduce_by_value(value)
        if isinstance(value, LRU_CACHE_TYPE) and is_local(value.__module__):
            return _lru_cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, functools.cached_property):  # before Python 3.12 it holds a lock
            return _cached_property, (type(value), value.func, value.attrname)
        if type(value) in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):  # `singledispatch` has one
            return type(value), (), None, None, iter(list(value.items()))
        if value is dataclasses.MISSING:  # a copy would give each field of the user's dataclasses a default
            return getattr, (dataclasses, "MISSING")
        if "triton.runtime.jit" in sys.modules:  # a process without Triton has no kernels, and need not import it
            from tunepool.runtime.triton.kernels import reduce_triton_object

            reduced = reduce_triton_object(value)
            if reduced is not NotImplemented:
                return reduced
        return super().reducer_override(value)

    def _reduce_code(self, code: types.CodeType) -> Any:
        names = names_used(code)
        self._names_in_code |= names
        arguments = marshal.dumps(code), self._text_of(code.co_filename)
        operators = operators_named(names)
        if operators:
            return _load_code, arguments, operators, None, None, _ignore_state
        return _load_code, arguments

    def _text_of(self, file: str) -> str:
        """Return a file's source if a worker needs it, or else "".

        A worker needs the source of a notebook's cell, which has no file, and of the user's code that a compiler may
        read, whose file may be on another host.
        """
        may_be_read = self._with_text or "jit" in self._names_in_code
        is_needed = not os.path.exists(file) or (may_be_read and not is_installed(file))
        if is_needed and file not in self._texts:
            self._texts[file] = "".join(linecache.getlines(file))
        return self._texts.get(file, "")

    def _reduce_module(self, module: types.ModuleType) -> Any:
        imported = sys.modules.get(module.__name__) is module
        if imported and not is_local(module.__name__):
            return importlib.import_module, (module.__name__,)  # cloudpickle misses subclasses, such as `torch.ops`
        contents = module_contents(module)
        if imported and self._names_kept is not None:
            contents = {name: value for name, value in contents.items() if name in self._names_kept}
        self._member_names |= {id(value): name for name, value in contents.items()}
        # The contents come as state, so that modules may refer to each other.
        return _blank_module, (module.__name__,), contents

    def _reduce_by_value(self, value: type | types.FunctionType) -> Any:
        """Have cloudpickle reduce one class or function by value, and leave its global list as it was."""
        self._references.own_modules.add(value.__module__)
        module = sys.modules.get(value.__module__)
        if module is None:  # the value is from a recording, and cloudpickle has no other way than by value
            return super().reducer_override(value)
        with _by_value_lock:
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
    """Do nothing. The state was pickled only so that unpickling it would define the operators in it."""


# Custom operators. Torch is not imported for their sake: a process that has not loaded it has none.


@dataclass(frozen=True)
class OperatorDefinition:
    """An OperatorDefinition holds all that has been registered for one custom operator."""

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
    return [op for _, op in sorted(_custom_operators().items()) if op._namespace in names and op._name in names]


def operator_identity(value: Any) -> tuple[object, ...] | None:
    """Return what identifies an operator, or None for any other value."""
    if _is_custom_operator(value):
        return value._qualname, _definition_of(value)
    path = _path_in_torch_ops(value)
    if path is not None:
        return path, _operators_under(path)
    return None


def _reduce_operator(value: Any) -> Any:
    """Reduce an operator as a pickler's `reducer_override` does, or return NotImplemented for any other value."""
    path = _path_in_torch_ops(value)
    if path is not None:
        return _from_torch_ops, (path, _operators_under(path))
    if not _is_custom_operator(value):
        return NotImplemented
    if not is_users_operator(value):
        return _imported_operator, (_decorated_function(value).__module__, value._qualname)
    definition = _definition_of(value)
    tags = [tag.name for tag in value._tags or ()]
    arguments = value._qualname, value._schema, tags, set(definition.kernels)
    # The definition comes as state, so that its functions may call the operator.
    return _declare_operator, arguments, definition, None, None, _define_operator


def is_users_operator(op: Any) -> bool:
    """Return whether a custom operator has to travel, since importing a module would not define it."""
    function = _decorated_function(op)
    return not inspect.isfunction(function) or is_local_function(function) or "<locals>" in function.__qualname__


def _decorated_function(op: Any) -> Any:
    """Return the function that was decorated. `triton_op` wraps it in one of its own."""
    is_triton_op = getattr(op._init_fn, "__module__", None) == "torch._library.triton"
    return inspect.getclosurevars(op._init_fn).nonlocals["fn"] if is_triton_op else op._init_fn


def is_instance_of(value: object, module: str, name: str) -> bool:
    """Return whether the value is an instance of a class, without importing the class's module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _custom_operators() -> Any:
    """Return torch's custom operators, by qualified name."""
    return getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})


def _is_custom_operator(value: object) -> bool:
    return is_instance_of(value, "torch._library.custom_ops", "CustomOpDef")


def _path_in_torch_ops(value: Any) -> tuple[str, ...] | None:
    """Return the attribute names that lead from `torch.ops` to the value, or None if it is not found there."""
    if is_instance_of(value, "torch._ops", "OpOverloadPacket") or is_instance_of(value, "torch._ops", "OpOverload"):
        return tuple(str(value).split("."))
    if is_instance_of(value, "torch._ops", "_OpNamespace"):
        return (value.name,)
    return None


def _operators_under(path: tuple[str, ...]) -> list[Any]:
    """Return the custom operators of a namespace in `torch.ops`, or the one that a longer path names."""
    return [op for name, op in sorted(_custom_operators().items()) if name.split("::")[: len(path)] == list(path[:2])]


def _definition_of(op: Any) -> OperatorDefinition:
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in op._backend_fns.items()
    }
    # Older releases of torch have an attribute for each device type.
    older = {device: getattr(op, f"_autocast_{device}_dtype", None) for device in ("cpu", "cuda")}
    autocast = {device: dtype for device, dtype in getattr(op, "_autocast_dtype", older).items() if dtype is not None}
    return OperatorDefinition(
        schema=op._schema,
        function=op._init_fn,
        kernels=kernels,
        fake=op._abstract_fn,
        backward=op._backward_fn,
        setup_context=op._setup_context_fn,
        vmap=op._vmap_fn,
        autocast=autocast,
    )


def _imported_operator(module: str, name: str) -> Any:
    """Return a library's custom operator, after importing the module that defines it."""
    importlib.import_module(module)
    return _custom_operators()[name]


def _from_torch_ops(path: tuple[str, ...], defined_first: list[Any]) -> Any:
    """Return an entry of `torch.ops`. `defined_first` is passed only so that its operators are unpickled first."""
    found = importlib.import_module("torch").ops
    for name in path:
        found = getattr(found, name)
    return found


def _declare_operator(name: str, schema: str, tags: list[str], devices: set[str | None]) -> Any:
    """Return the worker's operator of this name, and create it only if there is none that fits.

    A new operator would invalidate the one that other searches still hold.
    """
    import torch
    from torch._library.custom_ops import CustomOpDef

    op = _custom_operators().get(name)
    if op is None or op._schema != schema or not op._backend_fns.keys() <= devices:
        namespace, short_name = name.split("::")
        unset: Any = None  # `_define_operator` sets the function
        op = CustomOpDef(namespace, short_name, schema, unset, [getattr(torch.Tag, tag) for tag in tags])
    _declared_operators[name] = op
    return op


def _define_operator(op: Any, definition: OperatorDefinition) -> None:
    """Register a definition's functions with an operator."""
    op._init_fn = definition.function
    op._abstract_fn = definition.fake
    op._backward_fn = definition.backward
    op._setup_context_fn = definition.setup_context
    for device, kernel in definition.kernels.items():
        op.register_kernel(device, kernel)
    if definition.vmap is not None:
        op.register_vmap(definition.vmap)
    for device, dtype in definition.autocast.items():
        op.register_autocast(device, dtype)
