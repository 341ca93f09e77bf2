"""Finds the *sources* of a loop's input: what outlives the loop, and is used up by reading the items.

    rows = open("rows.txt")                    # a source
    for n, row in enumerate(map(parse, rows))  # `enumerate` and `map` are the loop's own

Reading ahead takes more from a source than the plain loop would, and a second run of the cell finds less in
it. An object outlives the loop if the names in the heading lead to it. It is a source if the items' iterator
leads to it too, and it is an iterator, a file or a queue, or reading is seen to move a position in it. Both
searches are bounded, so a source that lies deep among thousands of other objects is missed.
"""

import collections
import contextlib
import functools
import gc
import io
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from nbgpu._calls.inputs import direct_sources
from nbgpu._code.names import code_facts
from nbgpu._objects import traits
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util import own_attributes
from nbgpu._util.errors import Error
from nbgpu._util.installed import is_installed
from nbgpu._util.walk import Walk

_MOST_SEARCHED = 3000
_MOST_PARTS = 1000  # of one object
_MOST_SOURCES = 16  # the nearest
_CONTAINERS = (list, dict, set, collections.deque)
_UNTIL_SENTINEL = type(iter(int, 1))


class Same:
    """Equal to another that stands for the very same object. Where it can, it does not keep that alive."""

    def __init__(self, value: object) -> None:
        self.get: Callable[[], object]
        try:
            self.get = weakref.ref(value)
        except TypeError:
            self.get = lambda: value
        self._id = id(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._id == self._id and other.get() is self.get()


class Source(NamedTuple):
    """One source, with the variables that lead to it. The last of these is the nearest."""

    value: Same
    variables: list[str]
    is_stream: bool  # it is an iterator, a file or a queue
    is_bars_own: bool = False  # only a progress bar holds it, and that closes with the loop
    is_inner: bool = False  # the loop reads it through another source, which may have let go of it since

    @property
    def name(self) -> str:
        return self.variables[-1]


class Sources:
    """The sources of one run of a loop. It is made before the heading is evaluated.

    Args:
        heading: The code that makes the items.
        text: Its text.
        namespace: The notebook's variables.
        form: Whatever else decides what a pass gets, such as the text of nested loops.
    """

    def __init__(self, heading: CodeType, text: str, namespace: dict[str, Any], form: object = None) -> None:
        self.found: list[Source] = []  # those from which the items are taken one by one
        self.bars: list[Any] = []  # the progress bars that only this loop's iterators go through
        self.has_unknown = False  # the items come from calls of a function that need have no visible source
        self._heading, self._namespace = heading, namespace
        named = {name: namespace[name] for name in sorted(code_facts(heading).reads) if name in namespace}
        self._text = text, form, repr({name: value for name, value in named.items() if is_plain(value)})
        self._named = [Source(Same(each), [name], True) for name, each in named.items() if _is_stream(each)]
        self._watched: list[tuple[object, object]] = []  # with their positions before the first item
        self._reach = self._lasting = Walk((), _held_by)
        self._positions: list[object] = []

    @property
    def all(self) -> list[Source]:
        """Those that are read item by item, or else those that the heading may read, as `list(rows)` does."""
        return self.found or self._named

    def search(self, iterator: object, *, is_live: bool) -> None:
        """Look through the items' iterator, before its first item is read."""
        self._reach = reach = _walk([iterator], _read_by if is_live else direct_sources)
        reached = reach.finish()
        self._lasting = _walk(_named_by(self._heading, self._namespace), _held_by)
        lasting = self._lasting.finish()
        shared = [each for key, each in reached.items() if key in lasting]
        for each in itertools.islice(filter(_is_stream, shared), _MOST_SOURCES):
            self.found.append(self._source(each, is_stream=True))
        if is_live:
            functions = [each for each in lasting.values() if type(each) is FunctionType]
            self._watched = [(each, _position(each)) for each in (*shared, *functions)]
        for each in reached.values():
            if type(each) in traits.BARS:
                is_shared = any(id(step) in lasting and _is_stream(step) for step in reach.trail(each))
                self.bars += [] if is_shared else [each]
            elif type(each) is _UNTIL_SENTINEL:
                self.has_unknown |= not any(_is_own_method(part, lasting) for part in gc.get_referents(each))

    def observe(self) -> None:
        """Add what the reading so far has taken from, and let go of all else."""
        for value, before in self._watched:
            now = _position(value)
            has_grown = isinstance(now, int) and isinstance(before, int) and now > before  # as a cache does
            if now != before and not has_grown and not _is_stream(value):
                self.found.append(self._source(value, is_stream=False))
        self._watched, self.bars = [], []
        self._reach = self._lasting = Walk((), _held_by)

    def close(self) -> None:
        """Note where the run has left the sources."""
        self._positions = [_position(each.value.get()) for each in self.all]

    def go_on_from(self, earlier: "Sources") -> bool:
        """Whether the sources are an earlier run's, as that left them, so that they lack what it has read.

        Raises if that holds for only some, or the heading is not the same. The items would be others then.
        """
        present = [each.value for each in (self.all if earlier.found else self._named)]
        if not all(each.is_stream for each in earlier.all):  # Only reading would show them again.
            present += map(Same, _walk(_named_by(self._heading, self._namespace), _held_by))
        same = [
            each
            for each, position in zip(earlier.all, earlier._positions, strict=False)
            if each.value in present and _position(each.value.get()) == position
        ]
        outer = [each for each in earlier.all if not each.is_inner]
        needed = [each for each in outer if not each.is_bars_own] or outer
        is_whole = all(each in same for each in needed)
        if not (same and is_whole) and not any(each.is_stream for each in same):
            return False
        if not is_whole or self._text != earlier._text:
            raise self.refusal("what makes the loop's items of them has changed since", same[0])
        return True

    def refusal(self, reason: str, source: Source | None = None) -> Error:
        """The error for a run that cannot be resumed without the items that it took from a source."""
        name = (source or self.all[0]).name
        return Error(
            f"The loop cannot be resumed: the earlier run has taken items from `{name}`, and {reason}. "
            f"Make `{name}` anew, and then resume."
        )

    def _source(self, value: object, *, is_stream: bool) -> Source:
        trail = self._lasting.trail(value)
        variables = {name: each for name, each in list(self._namespace.items()) if not name.startswith("_")}
        names = {id(each): name for name, each in variables.items()}
        held = [step for step in trail if type(step) not in traits.BARS]
        is_bars_own = len(held) < len(trail) and id(value) not in _outside_bars(variables.values())
        leading = [names[id(step)] for step in (trail if is_bars_own else held) if id(step) in names]
        streams = [each for each in self.found if each.is_stream and not each.is_bars_own]
        way = self._reach.trail(value)[:-1] if id(value) in self._reach.found else trail[:-1]
        is_inner = any(each.value.get() is step for each in streams for step in way)
        return Source(Same(value), leading or [self._text[0]], is_stream, is_bars_own, is_inner)


def _walk(roots: Iterable[object], parts_of: Callable[[Any], Iterable[object]]) -> Walk:
    return Walk(roots, parts_of, most=_MOST_SEARCHED, widest=_MOST_PARTS)


def _outside_bars(roots: Iterable[object]) -> dict[int, object]:
    return _walk(roots, lambda each: () if type(each) in traits.BARS else _held_by(each)).finish()


def _is_stream(value: Any) -> bool:
    """Whether what is read from it is gone."""
    cls = type(value)
    if issubclass(cls, io.IOBase):
        with contextlib.suppress(Exception):
            return bool(value.closed or value.readable()) and "r" in _mode(value)
        return False
    return cls in traits.QUEUES or (issubclass(cls, Iterator) and cls not in weakref.ProxyTypes)


def _mode(file: Any) -> str:
    """A file's mode, with an "r" unless it is known to be only for writing."""
    mode = getattr(file, "mode", "r")
    return mode.replace("+", "r") if isinstance(mode, str) else "r"


def _is_own_method(function: object, lasting: Mapping[int, object]) -> bool:
    owner = getattr(function, "__self__", None)
    return _is_stream(owner) and id(owner) not in lasting and owner is not sys.stdin


def _position(value: Any) -> object:
    """What tells how much has been taken from an object: its length, its offset, or its whole numbers."""
    cls = type(value)
    if issubclass(cls, _CONTAINERS):
        return len(value)
    if issubclass(cls, io.IOBase):
        with contextlib.suppress(Exception):  # A text file does not tell while it is being iterated.
            return [getattr(value, "buffer", value).tell()]
        return None
    if cls is FunctionType:
        cells = [part for cell in value.__closure__ or () for part in gc.get_referents(cell)]
        parts = [*cells, *_named_by(value.__code__, value.__globals__)]
    elif cls in traits.BARS or cls in traits.QUEUES or issubclass(cls, type | ModuleType):
        return None
    else:
        parts = list(own_attributes(value).values())
    return [part for part in parts if type(part) is int]


def _read_by(value: Any) -> Iterable[object]:
    """The parts from which an object may take items. A data set gives them by index, which takes nothing."""
    cls = type(value)
    is_indexed = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not hasattr(cls, "__iter__")
    return () if is_indexed else _held_by(value)


def _held_by(value: Any) -> Iterable[object]:
    """What an object holds, and what the user's code in it names."""
    cls = type(value)
    if issubclass(cls, dict):
        is_globals = dict.__contains__(value, "__builtins__") or dict.__contains__(value, "__spec__")
        return () if is_globals else dict.values(value)
    if cls is list or cls is tuple:
        return value[: _MOST_PARTS + 1]  # type: ignore[no-any-return]
    if issubclass(cls, ModuleType | io.IOBase | logging.Logger) or cls in traits.QUEUES:
        return ()
    if issubclass(cls, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else ()
    if cls is FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, *_named_by(value.__code__, value.__globals__)]
    if cls is GeneratorType and value.gi_frame is not None:
        return [*gc.get_referents(value), *_named_by(value.gi_code, value.gi_frame.f_globals)]
    if (bar := traits.BARS.get(cls)) is not None:
        return [bar.items_of(value)]
    if _begins_anew(cls):
        return [part for name, part in own_attributes(value).items() if not name.startswith("_")]
    return itertools.islice(gc.get_referents(value), _MOST_PARTS)


def _begins_anew(cls: type) -> bool:
    """Whether it is a library's collection. An iterator that it keeps, as a `DataLoader` may, is reset."""
    is_collection = issubclass(cls, Sized) and issubclass(cls, Iterable) and not issubclass(cls, Iterator)
    is_standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    return is_collection and not (is_standard or issubclass(cls, tuple) or _is_users(cls.__module__))


def _named_by(code: CodeType, names: dict[str, Any]) -> list[object]:
    """The globals that some code reads, and the attributes that it may read of modules among them.

    A library's code names none, since its globals would lead everywhere.
    """
    if not _is_users(names.get("__name__", "__main__")):
        return []
    facts = code_facts(code)
    values = [names[name] for name in sorted(facts.reads) if name in names]
    modules = [own_attributes(each) for each in values if issubclass(type(each), ModuleType)]
    return values + [module[word] for module in modules for word in sorted(facts.words) if word in module]


@functools.lru_cache(maxsize=1024)
def _is_users(module_name: str) -> bool:
    if module_name == "__main__" or (module := sys.modules.get(module_name)) is None:
        return True
    return module_name not in sys.builtin_module_names and not is_installed(module)
