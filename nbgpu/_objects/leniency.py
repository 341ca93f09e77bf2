"""Has a `Watch` overlook what merely using an object changes.

Reading a library's object often fills a cache in it, or moves a counter. A worker opens its copy anew even
then, which costs only time. But where a change leads to a warning, as for a variable that items have
promised only to read, such changes must not count.
"""

import sys
from typing import Any

from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, Reader, caches_of, kind_of
from nbgpu._transfer.pickling.type_hints import DEFERRED
from nbgpu._util import ATOMS
from nbgpu._util.installed import is_installed
from nbgpu._util.libraries import package_of

_CACHE_WORDS = ("cache", "call_count", "warning")  # in the names of any library's caches and counters
_CONTAINERS = (dict, list, set, tuple)


class Leniency:
    """Tells a `Watch` how to read each class, so that it finds only what the user has changed.

    Of a library's object that is its public attributes, and the content of those private ones that hold
    something to begin with, as a module's `_parameters` do. It remembers those, so it serves one watch.
    """

    def __init__(self) -> None:
        self._private: dict[int, list[object]] = {}
        self._guesses: dict[tuple[int, str], bool] = {}  # by the id of a class, and an attribute's name

    def kind_of(self, cls: type) -> Kind | Reader:
        """Takes the place of `kinds.kind_of`."""
        kind = kind_of(cls)
        if kind is Kind.CLASS:
            return read_class
        if kind not in (Kind.VISIBLE, Kind.OPAQUE) or not is_from_a_library(cls):
            return kind
        if issubclass(cls, _CONTAINERS) or cls.__name__ in ("Generator", "RandomState"):
            return kind
        return self._read if cls.__dictoffset__ else Kind.INERT

    def _read(self, value: Any) -> tuple[object, list[object]]:
        own = object.__getattribute__(value, "__dict__")
        public = {
            name: part
            for name, part in own.items()
            if name[:1] != "_" and not self._may_be_cache(value, name)
        }
        if id(value) not in self._private:
            self._private[id(value)] = [
                part
                for name, part in own.items()
                if name[:1] == "_" and _holds_something(part) and not self._may_be_cache(value, name)
            ]
        facts = {name: repr(part) if type(part) in ATOMS else None for name, part in public.items()}
        parts = [part for part in public.values() if type(part) not in ATOMS]
        return facts, parts + self._private[id(value)]

    def _may_be_cache(self, value: object, name: str) -> bool:
        """Whether merely using a library's object may change this attribute. A guess, fit for warnings."""
        key = id(type(value)), name
        if key not in self._guesses:
            self._guesses[key] = _looks_like_a_cache(type(value), name)
        return self._guesses[key] or is_vouched_cache(value, str(name))


def read_class(cls: type) -> tuple[object, list[object]]:
    """Read a class without what Python fills in by itself: caches, and annotations that are empty."""
    own = vars(cls).copy()
    for name in (*caches_of(cls), "__slotnames__"):
        own.pop(name, None)
    for name in ("__annotations__", *DEFERRED):
        if not own.get(name):
            own.pop(name, None)
    return list(own), [type(cls), *cls.__bases__, *own.values()]


def is_from_a_library(cls: type) -> bool:
    """Whether an installed package defines it. Python's own classes do not count."""
    package = package_of(cls)
    module = sys.modules.get(package)
    return package not in sys.stdlib_module_names and module is not None and is_installed(module)


def is_vouched_cache(value: object, name: str) -> bool:
    """Whether a library's file says that no result depends on this attribute of the object."""
    return any(is_cached(value, name) for is_cached in traits.CACHES.all(type(value)))


def _holds_something(part: object) -> bool:
    return type(part) not in ATOMS and not (isinstance(part, _CONTAINERS) and not part)


def _looks_like_a_cache(cls: type, name: str) -> bool:
    is_lazy = any(hasattr(type(vars(base).get(name)), "__get__") for base in cls.__mro__)
    return is_lazy or any(word in str(name) for word in _CACHE_WORDS)
