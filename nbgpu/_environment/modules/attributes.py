"""Gives a worker's modules the notebook's values during a call, and undoes what items assign there.

Every item is to find the modules as the notebook has them, and the next call as the worker had them. Two
things are exempt: what an item has loaded into a cache on first use, and what a setup cell assigns.
"""

import functools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nbgpu._code.names import COMPILERS_OWN
from nbgpu._environment.modules import in_place
from nbgpu._environment.modules.places import ABSENT, Binding, Home, contents, write
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.watch import Watch

_LONG = 10_000  # elements
_BOOKKEEPING = re.compile(
    r"__(warningregistry|slotnames|annotat\w+|builtins|spec|loader|path|dict|weakref|dataclass_fields)__|_abc_impl"
)


@dataclass
class _BoundHome:
    """A module, class or other home in which the call has bound places."""

    holder: Any
    own: dict[Any, object] = field(default_factory=dict)  # the worker's values, in the places that are bound
    expected: dict[Any, object] = field(default_factory=dict)  # what an item is to find
    caches: dict[str, frozenset[str]] | None = None  # as in `Binding`
    watched: set[object] = field(default_factory=set)  # likewise
    watches: dict[Any, Watch] = field(default_factory=dict)  # during a setup cell, for changes in place

    def changed(self) -> list[Any]:
        """The keys whose values are not as expected."""
        now, expected = contents(self.holder), self.expected
        if len(now) == len(expected) and all(map(operator.is_, now.values(), expected.values())):
            return []
        keys = expected.keys() if self.caches is None else expected.keys() | now.keys()
        return [key for key in keys if now.get(key, ABSENT) is not expected.get(key, ABSENT)]

    def has_loaded(self, key: Any) -> bool:
        """Whether the key is that of a cache which this worker has filled."""
        tested = (self.caches or {}).get(key, ()) if key not in self.own else ()
        return any(in_place.is_loaded(contents(self.holder).get(each, ABSENT)) for each in tested)


class Attributes:
    """The places in a worker's modules that one call has bound, with the values to put back."""

    def __init__(self) -> None:
        self._homes: dict[Home, _BoundHome] = {}
        self._lasting: set[int] = set()  # the ids of the values that a setup cell has changed

    def __bool__(self) -> bool:
        return bool(self._homes)

    def bind(self, binding: Binding, *, for_one_item: bool = False) -> None:
        """Put the notebook's values into their places. With `for_one_item`, `undo_item` takes them back."""
        if binding.home not in self._homes:
            self._homes[binding.home] = _BoundHome(binding.home.find())
        bound = self._homes[binding.home]
        now = contents(bound.holder)
        if binding.caches is not None:
            bound.caches, bound.expected = binding.caches, dict(now)
        bound.watched.update(binding.watched)
        for key in (*binding.watched, *binding.values):
            bound.expected.setdefault(key, now.get(key, ABSENT))
        for key, value in binding.values.items():
            if not for_one_item:
                bound.own.setdefault(key, now.get(key, ABSENT))
                bound.expected[key] = value
            write(bound.holder, key, value)

    def unbind(self, binding: Binding) -> None:
        """Put the worker's own values back into a binding's places, so that the notebook's can be freed."""
        bound = self._homes.get(binding.home)
        if bound is None:
            return
        for key in binding.values.keys() & bound.own.keys():
            bound.expected[key] = bound.own.pop(key)
            write(bound.holder, key, bound.expected[key])

    def undo_item(self) -> None:
        """Take back what the item has assigned, but for what it has loaded on first use."""
        changes = [(bound, key) for bound in self._homes.values() for key in bound.changed()]
        loaded = [bound.has_loaded(key) for bound, key in changes]
        for (bound, key), is_loaded in zip(changes, loaded, strict=True):
            value, before = contents(bound.holder).get(key, ABSENT), bound.expected.get(key, ABSENT)
            # Another module's loader may have run with the first, and will not run again.
            if is_loaded or (any(loaded) and before is None and in_place.is_loaded(value)):
                in_place.loads.setdefault(
                    (id(bound.holder), key), functools.partial(write, bound.holder, key, before)
                )
            elif not (_is_pythons(key, value) or key in bound.watched):
                write(bound.holder, key, before)
                continue
            bound.expected[key] = value
            bound.own.pop(key, None)

    def state(self) -> Iterator[tuple[Home, object, dict[str, object]]]:
        """The user's modules and classes, each with its holder and the values that a pass must not change."""
        for home, bound in self._homes.items():
            caches = bound.caches
            if caches is None:
                continue
            now = contents(bound.holder)
            values = {key: value for key, value in now.items() if not _is_pythons(key, value)}
            others = {key: _brief(value) for key, value in values.items() if key not in caches}
            tested = {key: _results_in(values.get(key)) for key in caches if key in caches[key]}
            yield home, bound.holder, others | tested

    def watch(self) -> None:
        """Prepare `keep_changes` to find changes in place as well."""
        for bound in self._homes.values():
            values = ((key, value) for key, value in bound.expected.items() if not _is_pythons(key, value))
            bound.watches = {
                key: Watch([_brief(value)], leniency=Leniency())
                for key, value in values
                if not is_inert(value)
            }

    def keep_changes(self, held: set[int]) -> frozenset[str]:
        """After a setup cell, make what it has assigned or changed the worker's own. Give the labels.

        `held` has the ids of the cell's lasting variables. A module's value that is one of them stays too.
        """
        labels: set[str] = set()
        for home, bound in self._homes.items():
            now = contents(bound.holder)
            used = [
                key for key, watch in bound.watches.items() if id(now.get(key)) in held or watch.has_changed()
            ]
            for key in {*bound.changed(), *used}:
                bound.expected[key] = now.get(key, ABSENT)
                bound.own.pop(key, None)
                self._lasting.add(id(now.get(key)))
                in_place.loads.pop((id(bound.holder), key), None)
                if not _is_pythons(key, now.get(key)):
                    labels.add(home.label(key))
            bound.watches = {}
        return frozenset(labels)

    def close(self) -> None:
        """Give the modules the worker's own values back."""
        self.undo_item()
        in_place.release(self._lasting)
        homes, self._homes = self._homes, {}
        for bound in homes.values():
            for key, value in bound.own.items():
                write(bound.holder, key, value)


def _is_pythons(key: object, value: object) -> bool:
    """Whether it comes with an import, or from the interpreter's or a compiler's own bookkeeping."""
    is_special = type(key) is str and bool(_BOOKKEEPING.match(key) or COMPILERS_OWN.search(key))
    return is_special or issubclass(type(value), ModuleType)


def _results_in(cache: Any) -> object:
    """The numbers in a cache, or the size of a set. They are results, and nothing that was loaded."""
    if type(cache) is set:
        return len(cache)
    parts = cache.values() if isinstance(cache, dict) else cache if isinstance(cache, list) else [cache]
    return tuple(part for part in parts if type(part) in (int, float))


def _brief(value: Any) -> object:
    """The value to compare. For a long table that is its length, since all of it would take too long."""
    return len(value) if type(value) in (dict, list, set) and len(value) > _LONG else value
