"""Sorts objects by how their state can be read, for `changes.Watch`. It imports no library."""

import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from nbgpu._transfer.pickling import bars
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.standard import GLOBAL_GENERATORS
from nbgpu._transfer.pickling.weak import REFERENCES
from nbgpu._util import ATOMS

Reader = Callable[[Any], tuple[object, list[object]]]
"""Gives an object's state: facts, which must stay equal, and parts, which must stay the same objects."""


class Kind(enum.Enum):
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
# By the top-level package and the name of a class or of one of its bases.
_INERT = {
    "builtins": "range code module ellipsis NotImplementedType member_descriptor getset_descriptor "
    "method_descriptor wrapper_descriptor classmethod_descriptor PyCapsule",
    "_abc": "_abc_data",
    "annotationlib": "ForwardRef",
    "beartype": "BeartypeConf",
    "collections": "_tuplegetter",
    "_collections": "_tuplegetter",
    "datetime": "date time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "logging": "Logger",
    "numpy": "ufunc number bool bool_ character datetime64 _ArrayFunctionDispatcher",
    "pandas": "BlockPlacement NAType BaseOffset _Period",
    "pathlib": "PurePath",
    "pyarrow": "Array ChunkedArray Table RecordBatch Schema DataType Scalar",
    "re": "Pattern",
    "torch": "dtype device Size layout memory_format qscheme ScriptFunction OpOverload OpOverloadPacket "
    "CustomOpDef",
    "triton": "JITFunction",
    "types": "GenericAlias UnionType",
    "typing": "_Final ForwardRef NewType NoDefaultType ParamSpec TypeAliasType TypeVar TypeVarTuple Union",
    "typing_extensions": "TypeAliasType",
    "uuid": "UUID",
}
# Reads the state that an opaque class leaves out of its pickle.
NOT_PICKLED = {"tokenizers.Tokenizer": lambda tokenizer: getattr(tokenizer, "encode_special_tokens", None)}
_COMPILERS = ("torch._dynamo", "torch._inductor")  # Their caches and counters change no result.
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
    """Whether all copies of a graph may have this very object in common."""
    kind = kind_of(type(value))
    if kind is Kind.CLASS:
        return not value.__flags__ & _HEAP_TYPE or is_importable(value)
    if kind is Kind.FUNCTION or kind is _read_cache:
        return is_importable(value)
    if kind is Kind.FROZEN:
        return all(map(is_inert, value))
    if kind is _read_dtype:
        return value.names is None
    if type(value) is types.BuiltinFunctionType:
        return is_inert(value.__self__)
    return kind is Kind.INERT or (kind is Kind.OPAQUE and _is_process_wide(value))


def _is_process_wide(value: object) -> bool:
    generators = (getattr(sys.modules.get(module), name, None) for module, name in GLOBAL_GENERATORS)
    return any(
        value is each for each in (*generators, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    )


def _classify(cls: type) -> Kind | Reader:
    if cls in ATOMS or cls is object or (issubclass(cls, enum.Enum) and is_importable(cls)):
        return Kind.INERT
    if cls is tuple or cls is frozenset:
        return Kind.FROZEN
    if issubclass(cls, REFERENCES):
        return Kind.WEAK
    is_users = False
    for base in cls.__mro__:
        module, name = str(base.__module__), base.__name__
        package = module.partition(".")[0]
        if kind := _SPECIAL.get((package, name)):
            return kind
        is_machinery = (
            module.startswith((*_COMPILERS, "nbgpu._worker", "nbgpu._loops.record", "nbgpu._search"))
            or name == "cython_function_or_method"
        )
        if is_machinery or name in _INERT.get(package, "").split():
            return Kind.OPAQUE if is_users else Kind.INERT
        is_users |= package == "__main__"
    return (
        Kind.VISIBLE
        if all(base in _VISIBLE or _adds_only_slots(base) for base in cls.__mro__)
        else Kind.OPAQUE
    )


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


def _read_attributes(value: Any, *without: str) -> tuple[object, list[object]]:
    own = {name: part for name, part in vars(value).items() if name not in without}
    return list(own), [type(value), *own.values()]


def _read_pandas(value: Any) -> tuple[object, list[object]]:
    """A frame, series, index, array or dtype. Its caches are emptied, as they hold views of its data."""
    # An index's hash table is costly to fill, so it stays. It is made now, to count among the holders.
    engine = {"_engine": value._engine} if type(value).__name__ in ("Index", "DatetimeIndex") else {}
    for cache in ("_cache", "_item_cache"):
        vars(value).get(cache, {}).clear()
    vars(value).get("_cache", {}).update(engine)
    for accessor in vars(value).keys() & {"plot", *getattr(value, "_accessors", ())}:
        del vars(value)[accessor]
    names, parts = _read_attributes(value, "_cache", "_item_cache", "_flags", "_references", "_id")
    if hasattr(type(value), "_ndarray"):  # kept in C
        parts += value._ndarray, value._dtype
    return (names, getattr(vars(value).get("_flags"), "allows_duplicate_labels", None)), parts


def _read_block(block: Any) -> tuple[object, list[object]]:
    getattr(block, "_cache", {}).clear()
    return None, [block.values, block.mgr_locs]


def _read_cache(function: Any) -> tuple[object, list[object]]:
    """A function under `functools.cache`, without what it has cached. A worker empties that between items."""
    return None, [vars(function)]


def read_dispatcher(function: Any) -> tuple[object, list[object]]:
    """A function under `functools.singledispatch`, without its cache of the classes that it has met."""
    names, parts = _read_attributes(function, "_clear_cache", "dispatch", "register", "registry")
    return names, [*parts, *function.registry, *function.registry.values()]


def _read_dtype(dtype: Any) -> tuple[object, list[object]]:
    return dtype.names, []


def _read_bar(bar: Any) -> tuple[object, list[object]]:
    state = bars.state_of(bar)
    return list(state), list(state.values())


def _read_epoch(iterator: Any) -> tuple[object, list[object]]:
    """A loader's iterator over worker processes. A persistent one starts anew for each epoch."""
    return None if iterator._persistent_workers else iterator._num_yielded, []


def _read_proxy(proxy: Any) -> tuple[object, list[object]]:
    """A manager's proxy. What it stands for is shared on purpose, and is no part of a copy."""
    return _read_attributes(proxy, *(name for name in vars(proxy) if name[:1] == "_"))


_SPECIAL: dict[tuple[str, str], Kind | Reader] = {
    ("builtins", "type"): Kind.CLASS,
    ("builtins", "function"): Kind.FUNCTION,
    ("enum", "Flag"): lambda member: _read_attributes(member, "_inverted_"),  # a cache of `~member`
    ("functools", "_lru_cache_wrapper"): _read_cache,
    ("_thread", "lock"): lambda lock: (repr(lock), []),
    ("_thread", "RLock"): lambda lock: (repr(lock), []),
    ("multiprocessing", "BaseProxy"): _read_proxy,
    ("tqdm", "tqdm"): _read_bar,
    ("numpy", "ndarray"): Kind.ARRAY,
    ("numpy", "dtype"): _read_dtype,
    ("torch", "Tensor"): Kind.TENSOR,
    ("torch", "UninitializedTensorMixin"): Kind.OPAQUE,
    ("torch", "UntypedStorage"): Kind.STORAGE,
    ("torch", "_MultiProcessingDataLoaderIter"): _read_epoch,
    ("torch", "OptimizedModule"): Kind.VISIBLE,
    ("pandas", "Block"): _read_block,
    ("pandas", "BaseBlockManager"): lambda manager: (None, [*manager.axes, *manager.blocks]),
    **{("pandas", name): _read_pandas for name in ("NDFrame", "Index", "ExtensionArray", "ExtensionDtype")},
}
