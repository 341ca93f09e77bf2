"""Pickles for a process that `multiprocessing` spawns. They bring the notebook's definitions along."""

import collections
import functools
import io
import pickle
import sys
import uuid
import weakref
from collections.abc import Collection
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

from nbgpu._transfer.pickling import skeletons, type_hints
from nbgpu._transfer.pickling.pickler import SPAWN, Pickler, by_cloudpickle, reduces
from nbgpu._util import PickledCall

_CACHE = type(functools.cache(len))

# Classes that the parent's `__main__` does not name, so that plain pickle could not send an instance back.
_unnamed: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()


def dumps(value: object, known: Collection[str] = ()) -> bytes:
    """Pickle a value for a child. `known` are the globals that the child has, and keeps as they are."""
    file = io.BytesIO()
    pickler = _ChildPickler(file, known)
    pickler.dump(value)
    pickler.dump(pickler.named.copy())
    return file.getvalue()


def loads(content: bytes) -> Any:
    """Unpickle in the child, and bind the definitions in its `__main__`, where plain pickle seeks them."""
    unpickler = pickle.Unpickler(io.BytesIO(content))
    value = unpickler.load()
    _globals().update(unpickler.load())
    return value


class _ChildPickler(Pickler):
    """Pickles the notebook's definitions by value, but for those whose names the child has in `known`."""

    purpose = SPAWN
    # With multiprocessing's reducers, tensors go through shared memory, as in torch's own loader.
    dispatch_table = collections.ChainMap(
        cloudpickle.Pickler.dispatch_table, vars(ForkingPickler)["_extra_reducers"]
    )

    def __init__(self, file: io.BytesIO, known: Collection[str]) -> None:
        super().__init__(file)
        self._known = known
        self.named: dict[str, object] = {}

    def reduce_definition(self, value: Any) -> Any:
        """Reduce a function or a class. The notebook's goes by value, unless the child has it."""
        if value.__module__ != "__main__":
            return by_cloudpickle(self, value)
        if _globals().get(name := value.__qualname__) is value:
            if name in self._known:
                return name
            self.named[name] = value
        if isinstance(value, type):
            return self._reduce_class(value)
        if type(value) is _CACHE:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if value.__globals__ is _globals():
            return self._reduce_function(value)
        return by_cloudpickle(self, value)

    def _reduce_class(self, kind: type) -> Any:
        token = None
        if self.named.get(kind.__qualname__) is not kind:
            token = _tokens.setdefault(kind, uuid.uuid4().hex)
            _unnamed[token] = kind
        make, arguments, state = skeletons.take_apart(kind, by_cloudpickle(self, kind))
        arguments = token, kind.__qualname__, type(kind), kind.__bases__, make, arguments
        return _empty_class, arguments, state, None, None, _fill_class

    def _reduce_function(self, function: FunctionType) -> Any:
        """Reduce it with the child's `__main__` as its globals, where an initializer binds its names."""
        self.globals_ref.setdefault(id(function.__globals__), PickledCall(_globals))
        reduced = by_cloudpickle(self, type_hints.with_readable_annotations(function))
        _, slots = reduced[2]
        slots["__globals__"] = {k: v for k, v in slots["__globals__"].items() if k not in self._known}
        return reduced


reduces("builtins", "type function", SPAWN)(_ChildPickler.reduce_definition)
reduces("functools", _CACHE.__name__, SPAWN)(_ChildPickler.reduce_definition)


def _globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _cached(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _empty_class(
    token: str | None, qualname: str, meta: type, bases: tuple[type, ...], make: Any, arguments: Any
) -> type:
    if token is not None and token in _unnamed:
        return _unnamed[token]
    kind = skeletons.make_empty(qualname, meta, bases, make, arguments, _is_notebooks)
    if token is not None:
        _unnamed[token], _tokens[kind] = kind, token
        ForkingPickler.reducer_override = _reduce_unnamed  # type: ignore[assignment, method-assign]
    return kind


def _is_notebooks(kind: type) -> bool:
    return kind.__module__ == "__main__"


def _fill_class(kind: type, state: skeletons.State) -> None:
    skeletons.fill(kind, state, frozenset(vars(kind)))


def _reduce_unnamed(pickler: ForkingPickler, value: object) -> Any:
    if issubclass(type(value), type) and value in _tokens:
        return _unnamed_class, (_tokens[value],)  # type: ignore[index]
    return NotImplemented


def _unnamed_class(token: str) -> type:
    return _unnamed[token]
