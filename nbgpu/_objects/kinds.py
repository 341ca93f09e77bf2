"""Sorts classes by how the state of their instances can be read.

A class that is written in Python is judged by its layout. One that keeps state in C is opaque, unless `KINDS`
has a row for it. A row is a `Kind`, or a `Reader` that picks out the state.
"""

import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.standard import global_generator_place
from nbgpu._transfer.pickling.weak import REFERENCES
from nbgpu._util import ATOMS
from nbgpu._util.libraries import ClassTable

State = tuple[object, list[object]]
"""An object's state: a value that must stay equal, and the parts, which must stay the same objects."""

Reader = Callable[[Any], State]
"""Gives the state of an object whose class needs a rule of its own."""


class Kind(enum.Enum):
    """A way to read an object's state. Each value says to which objects it applies."""

    INERT = "nothing can change it, or it belongs to the process and a new copy would be the same object"
    VISIBLE = "the garbage collector's list of what it refers to is all of its state"
    FROZEN = "a tuple or frozenset"
    CLASS = "a class"
    FUNCTION = "a Python function"
    TENSOR = "a torch tensor"
    STORAGE = "the memory of torch tensors"
    ARRAY = "a NumPy array"
    WEAK = "a weak reference or proxy"
    OPAQUE = "only its pickle tells its state"


# A Python class that extends one of these keeps all else in its `__dict__` and its slots.
_VISIBLE = {
    *(object, dict, list, set, tuple, frozenset, int, float, str, bytes, slice, functools.partial),
    *(
        collections.OrderedDict,
        collections.defaultdict,
        collections.deque,
        property,
        staticmethod,
        classmethod,
    ),
    *(types.SimpleNamespace, types.CellType, types.MethodType, types.MappingProxyType),
    types.BuiltinFunctionType,
}
KINDS = ClassTable[Kind | Reader]()
"""The classes that cannot be judged by their layout. The rows of a library are in its file."""

MACHINERY = ["nbgpu._worker", "nbgpu._files"]
"""Prefixes of module names. Their classes hold no state of the user's, and count as inert."""

_HEAP_TYPE, _POINTER = 1 << 9, tuple.__itemsize__
_kinds: "weakref.WeakKeyDictionary[type, Kind | Reader]" = weakref.WeakKeyDictionary()


def kind_of(cls: type) -> Kind | Reader:
    """How to read the instances of a class."""
    try:
        return _kinds[cls]
    except KeyError:
        return _kinds.setdefault(cls, _classify(cls))
    except TypeError:  # Its metaclass has made it unhashable.
        return Kind.OPAQUE


def is_inert(value: Any) -> bool:
    """Whether an object need not be watched: nobody can change it, or every copy would be this very one."""
    kind = kind_of(type(value))
    if kind is Kind.CLASS:
        return not value.__flags__ & _HEAP_TYPE or is_importable(value)
    if kind is Kind.FUNCTION or kind is _read_cache:
        return is_importable(value)
    if kind is Kind.FROZEN:
        return all(map(is_inert, value))
    if kind is read_dtype:
        return value.names is None
    if type(value) is types.BuiltinFunctionType:
        return is_inert(value.__self__)
    return kind is Kind.INERT or (kind is Kind.OPAQUE and _is_process_wide(value))


def _is_process_wide(value: object) -> bool:
    """Whether it is a standard stream, or a library's global random generator."""
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return any(value is stream for stream in streams) or global_generator_place(value) is not None


def _classify(cls: type) -> Kind | Reader:
    if cls in ATOMS or cls is object or (issubclass(cls, enum.Enum) and is_importable(cls)):
        return Kind.INERT
    if cls is tuple or cls is frozenset:
        return Kind.FROZEN
    if issubclass(cls, REFERENCES):
        return Kind.WEAK
    is_users = False
    for base in cls.__mro__:
        module, kind = str(base.__module__), KINDS.own(base)
        if kind is not None and kind is not Kind.INERT:
            return kind
        is_machinery = module.startswith(tuple(MACHINERY)) or base.__name__ == "cython_function_or_method"
        if kind is Kind.INERT or is_machinery:
            return Kind.OPAQUE if is_users else Kind.INERT  # The user's subclass may have added state.
        is_users |= module.partition(".")[0] == "__main__"
    is_visible = all(base in _VISIBLE or _adds_only_slots(base) for base in cls.__mro__)
    return Kind.VISIBLE if is_visible else Kind.OPAQUE


def _adds_only_slots(cls: Any) -> bool:
    """Whether a class adds to its base's layout no more than a `class` statement can."""
    base = cls.__base__
    room = len(slots_of(cls)) + (cls.__dictoffset__ != base.__dictoffset__)
    room += cls.__weakrefoffset__ != base.__weakrefoffset__
    is_python = cls.__flags__ & _HEAP_TYPE and not isinstance(
        vars(cls).get("__new__"), types.BuiltinFunctionType
    )
    return bool(is_python) and cls.__basicsize__ - base.__basicsize__ <= room * _POINTER


def slots_of(cls: type) -> list[Any]:
    """The descriptors of the slots that this very class declares."""
    members = vars(cls).values() if "__slots__" in vars(cls) else ()
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def caches_of(cls: type) -> tuple[str, ...]:
    """The attributes that Python fills as a class is used: a `Flag` keeps each combination that is made."""
    return ("_value2member_map_",) if issubclass(cls, enum.Flag) else ()


def read_attributes(value: Any, *without: str) -> State:
    """The state of an object that is all in its `__dict__`, but for the attributes in `without`."""
    own = {name: part for name, part in vars(value).items() if name not in without}
    return list(own), [type(value), *own.values()]


def _read_cache(function: Any) -> State:
    """Read a function under `functools.cache`, without its cache. A worker empties that between items."""
    return None, [vars(function)]


def read_dispatcher(function: Any) -> State:
    """Read a function under `functools.singledispatch`, without its cache of the classes it has met."""
    names, parts = read_attributes(function, "_clear_cache", "dispatch", "register", "registry")
    return names, [*parts, *function.registry, *function.registry.values()]


def read_dtype(dtype: Any) -> State:
    """Read a NumPy dtype. All that can change in it are the names of its fields."""
    return dtype.names, []


def _read_proxy(proxy: Any) -> State:
    """Read a manager's proxy. What it stands for is shared on purpose, and is no part of a copy."""
    return read_attributes(proxy, *(name for name in vars(proxy) if name[:1] == "_"))


KINDS.add("builtins", "type", Kind.CLASS)
KINDS.add("builtins", "function", Kind.FUNCTION)
KINDS.add("enum", "Flag", lambda member: read_attributes(member, "_inverted_"))  # a cache of `~member`
KINDS.add("functools", "_lru_cache_wrapper", _read_cache)
KINDS.add("_thread", "lock RLock", lambda lock: (repr(lock), []))
KINDS.add("multiprocessing", "BaseProxy", _read_proxy)
for _package, _names in {
    "builtins": "range code module ellipsis NotImplementedType member_descriptor getset_descriptor "
    "method_descriptor wrapper_descriptor classmethod_descriptor PyCapsule",
    "_abc": "_abc_data",
    "annotationlib": "ForwardRef",
    "collections": "_tuplegetter",
    "_collections": "_tuplegetter",
    "datetime": "date time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "logging": "Logger",
    "pathlib": "PurePath",
    "re": "Pattern",
    "types": "GenericAlias UnionType",
    "typing": "_Final ForwardRef NewType NoDefaultType ParamSpec TypeAliasType TypeVar TypeVarTuple Union",
    "typing_extensions": "TypeAliasType",
    "uuid": "UUID",
}.items():
    KINDS.add(_package, _names, Kind.INERT)
