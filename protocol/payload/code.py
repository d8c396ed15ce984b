"""Pickling that sends the user's own code by value, so that no worker imports or re-runs it."""

import dataclasses
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from tunepool.protocol.imports import note_imports, remember_lines
from tunepool.protocol.jobs import Blob
from tunepool.protocol.ownership import is_installed, is_local, is_local_function
from tunepool.protocol.payload import operators
from tunepool.protocol.payload.reach import names_used, path_to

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
        if (reduced := operators.reduce(value)) is not NotImplemented:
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
            from tunepool.protocol.triton.kernels import reduce

            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        return super().reducer_override(value)

    def _reduce_code(self, code: types.CodeType) -> Any:
        names = names_used(code)
        self._names_in_code |= names
        arguments = marshal.dumps(code), self._text_of(code.co_filename)
        if called := operators.operators_named(names):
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
