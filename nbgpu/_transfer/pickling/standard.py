"""Reducers for objects of the standard library that pickle would refuse, or would copy when it should not."""

import contextlib
import copyreg
import functools
import io
import random
import sys
from types import MemberDescriptorType
from typing import Any

from nbgpu._transfer.pickling import deserializer, weak
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.pickler import (
    RECORD,
    SEND,
    SPAWN,
    STORE,
    Pickler,
    as_usual,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.libraries import imported, package_of, private

EXCEPTION_ARGS = vars(BaseException)["args"]  # a subclass may have put anything under that name
# `AttributeError.obj` may be a whole model; the others travel in their own way.
_NOT_SENT = {"obj", "message", "exceptions", "__suppress_context__", "__weakref__"}
GLOBAL_GENERATORS = {"random": "_inst"}
"""By module, the name of the generator behind its functions. Each process has its own, and none is copied."""

COPIED_GENERATOR = "a random generator, so every item draws the same numbers from it"


def _attribute(module: str, name: str) -> object:
    __import__(module)
    return getattr(sys.modules[module], name)


def global_generator_place(value: object) -> tuple[str, str] | None:
    """The module and the name of a global generator. For any other value, None."""
    for home, name in list(GLOBAL_GENERATORS.items()):
        if (module := imported(home)) is not None and private(module, name) is value:
            return home, name
    return None


@reduces("random", "Random", SEND)
def reduce_generator(serializer: Serializer, generator: object) -> Any:
    """Reduce a random generator. `from random import random` holds the global one as its `self`."""
    if place := global_generator_place(generator):
        return _attribute, place
    if type(generator) is random.SystemRandom:
        return random.SystemRandom, ()
    serializer.met_shared_state(COPIED_GENERATOR, unless_own=True)
    return NotImplemented


@reduces("dataclasses", "_MISSING_TYPE", SEND)
def reduce_missing(serializer: Serializer, missing: object) -> Any:
    """Dataclasses compare with `MISSING` by identity, so it must arrive as the receiver's own."""
    return _attribute, ("dataclasses", "MISSING")


@reduces("_io", "_IOBase", SEND)
def reduce_file(serializer: Serializer, file: object) -> Any:
    """The standard streams become the receiver's own. Any other open file is refused."""
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return _attribute, ("sys", name)
    if isinstance(file, io.TextIOWrapper):  # cloudpickle would send what it holds, as a StringIO
        raise TypeError("cannot pickle an open file")
    return NotImplemented


@reduces("functools", "_lru_cache_wrapper", SEND)
def reduce_cache(serializer: Serializer, cached: Any) -> Any:
    """Reduce a function under `functools.cache`. It arrives with an empty cache."""
    if is_importable(cached):
        return NotImplemented
    own = vars(cached).keys() - {"cache_parameters", "cache_clear"}
    attributes = {name: value for name, value in vars(cached).items() if name in own}
    return _new_cache, (cached.__wrapped__, cached.cache_parameters()), attributes


def _new_cache(function: Any, parameters: dict[str, Any]) -> object:
    keeper = deserializer.current().buffers.keep_calls
    return functools.lru_cache(**parameters)(function) if keeper is None else keeper(function, parameters)


@reduces("functools", "cached_property", SEND, SPAWN, STORE)
def reduce_cached_property(pickler: object, prop: "functools.cached_property[object]") -> Any:
    return type(prop), (prop.func,), {"attrname": prop.attrname}  # before Python 3.12 it holds a lock


@reduces("builtins", "BaseException", SEND)
def reduce_exception(serializer: Serializer, error: BaseException) -> Any:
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
    """The attributes and the filled slots of an exception."""
    members = (vars(base).items() for base in type(error).__mro__)
    slots = {name for items in members for name, each in items if isinstance(each, MemberDescriptorType)}
    found = {}
    for name in slots - _NOT_SENT:
        with contextlib.suppress(Exception):
            found[name] = getattr(error, name)
    return {**{name: value for name, value in found.items() if value is not None}, **vars(error)}


def without_init(kind: Any, args: tuple[object, ...]) -> BaseException:
    """Make an exception without its `__init__`, which may take other arguments than it stores."""
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    try:
        error: BaseException = builtin.__new__(kind, *args)
    except TypeError:  # a class written in C has its own layout
        error = kind.__new__(kind, *args)
    EXCEPTION_ARGS.__set__(error, args)
    return error


def set_attribute(error: BaseException, name: str, value: object) -> None:
    BaseException.__setattr__(error, name, value)  # also on a frozen dataclass


def _reduce_partial_method(pickler: object, method: Any) -> Any:
    """From Python 3.14 on, pickle would call its `__new__` without the function that this requires."""
    return copyreg._reconstructor, (type(method), object, None), vars(method)  # type: ignore[attr-defined]


def _reduce_weak(pickler: Pickler, value: object) -> Any:
    return weak.reduce_weak(value, pickler.holds)


if sys.version_info >= (3, 14):
    reduces("functools", "partialmethod")(_reduce_partial_method)
for _cls in weak.WEAK:  # Their names differ between Pythons.
    reduces(package_of(_cls), _cls.__name__, SEND, RECORD, STORE)(_reduce_weak)
# A loop's record must see into these, as they may hold the notebook's own objects.
reduces("builtins", "BaseException", RECORD)(as_usual)
reduces("random", "Random", RECORD)(as_usual)
