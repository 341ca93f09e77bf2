"""Everyday objects that pickle would refuse, or would copy when it should not."""

import contextlib
import functools
import io
import random
import sys
from types import MemberDescriptorType
from typing import Any

from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.definitions import is_importable, reduce_class
from nbgpu._transfer.pickling.pickler import BasePickler

EXCEPTION_ARGS = vars(BaseException)["args"]  # a subclass may have put anything under that name
# `AttributeError.obj` may be a whole model; the others travel in their own way.
_NOT_SENT = {"obj", "message", "exceptions", "__suppress_context__", "__weakref__"}
# Each process has its own of these. `from random import random` holds the first as its `self`.
GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
COPIED_GENERATOR = "a random generator, so every item draws the same numbers from it"


def _attribute(module: str, name: str) -> object:
    __import__(module)
    return getattr(sys.modules[module], name)


def reduce_generator(serializer: BasePickler, generator: object) -> Any:
    for module, name in GLOBAL_GENERATORS:
        if getattr(sys.modules.get(module), name, None) is generator:
            return _attribute, (module, name)
    if type(generator) is random.SystemRandom:
        return random.SystemRandom, ()
    serializer.met_shared_state(COPIED_GENERATOR, unless_own=True)
    return NotImplemented


def reduce_missing(serializer: BasePickler, missing: object) -> Any:
    return _attribute, ("dataclasses", "MISSING")


def reduce_file(serializer: BasePickler, file: object) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return _attribute, ("sys", name)
    if isinstance(file, io.TextIOWrapper):  # cloudpickle would send what it holds, as a StringIO
        raise TypeError("cannot pickle an open file")
    return NotImplemented


def reduce_cache(serializer: BasePickler, cached: Any) -> Any:
    if is_importable(cached):
        return NotImplemented
    own = vars(cached).keys() - {"cache_parameters", "cache_clear"}
    attributes = {name: value for name, value in vars(cached).items() if name in own}
    return _new_cache, (cached.__wrapped__, cached.cache_parameters()), attributes


def _new_cache(function: Any, parameters: dict[str, Any]) -> object:
    keeper = deserializer.current().buffers.keep_calls
    return functools.lru_cache(**parameters)(function) if keeper is None else keeper(function, parameters)


def reduce_cached_property(serializer: BasePickler, prop: "functools.cached_property[object]") -> Any:
    return type(prop), (prop.func,), {"attrname": prop.attrname}  # before Python 3.12 it holds a lock


def reduce_forward_reference(serializer: BasePickler, reference: type) -> Any:
    """Reduce beartype's stand-in for a hint in quotes. It looks its class up by name, so that goes too."""
    named: Any = vars(sys.modules["__main__"]).get(reference.__name__)
    if issubclass(type(named), type) and not is_importable(named):
        serializer.met(named)
    return reduce_class(serializer, reference)


def reduce_exception(serializer: BasePickler, error: BaseException) -> Any:
    """An exception that is data: part of a result, or of a captured variable."""
    if type(error).__module__ == "builtins" or type(error).__reduce__ is not BaseException.__reduce__:
        return NotImplemented
    return (
        without_init,
        (type(error), EXCEPTION_ARGS.__get__(error)),
        exception_attributes(error),
        None,
        None,
        _set_all,
    )


def _set_all(error: BaseException, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        set_attribute(error, name, value)


def exception_attributes(error: BaseException) -> dict[str, object]:
    members = (vars(base).items() for base in type(error).__mro__)
    slots = {name for items in members for name, each in items if isinstance(each, MemberDescriptorType)}
    found = {}
    for name in slots - _NOT_SENT:
        with contextlib.suppress(Exception):
            found[name] = getattr(error, name)
    return {**{name: value for name, value in found.items() if value is not None}, **vars(error)}


def without_init(kind: Any, args: tuple[object, ...]) -> BaseException:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    try:
        error: BaseException = builtin.__new__(kind, *args)
    except TypeError:  # a class written in C has its own layout
        error = kind.__new__(kind, *args)
    EXCEPTION_ARGS.__set__(error, args)
    return error


def set_attribute(error: BaseException, name: str, value: object) -> None:
    BaseException.__setattr__(error, name, value)  # also on a frozen dataclass
