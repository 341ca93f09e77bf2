"""Gives a worker's modules the notebook's values during a call, and undoes what items assign there.

Every item is to find the modules as the notebook has them, and the next call as the worker had them. Two
things are exempt: what an item has loaded into a cache on first use, and what a setup cell assigns. A whole
loop has no caches, and `Attributes.state` gives its audit all that a pass could change.
"""

import functools
import inspect
import operator
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from nbgpu._code.names import COMPILERS_OWN
from nbgpu._environment.modules import in_place
from nbgpu._environment.modules.module_objects import is_code
from nbgpu._environment.modules.places import ABSENT, Binding, Home, contents, write
from nbgpu._objects.contents import fingerprint
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.ledger import reachable
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.parts import is_opaque, read_shallow
from nbgpu._objects.watch import Watch

_LONG = 10_000  # elements
_BOOKKEEPING = re.compile(
    r"__(warningregistry|slotnames|annotat\w+|builtins|spec|loader|path|dict|weakref|dataclass_fields)__|_abc_impl"
)


class _OwnValue:
    """Stands in `Attributes.state` for a value that was not sent, and that a ledger cannot read, or slowly.

    Nothing can undo a change to such a value. So once it has changed, it counts as changed by every pass.
    """

    def __init__(self, value: object, unreadable: set[int]) -> None:
        self.value = value
        # A compiled function changes as it compiles, and holds no state of the user's.
        roots = [] if is_code(value, is_exact=True) else [value]
        skip = {*in_place.filled(), *unreadable}
        self._watch = Watch(roots, skip, leniency=Leniency())

    @classmethod
    def of(cls, value: Any) -> "_OwnValue | None":
        """A stand-in, unless a ledger serves as well."""
        parts = reachable([value], stop=in_place.filled()).values()
        unreadable = [part for part in parts if is_opaque(part) and fingerprint(part, ()) is None]
        if not (unreadable or _is_long(value) or id(value) in in_place.own_parts):
            return None
        # What lies behind a file or a connection is its own machinery. A thread's variables are the user's.
        return cls(value, {id(part) for part in unreadable if not isinstance(part, threading.local)})

    def token(self) -> object:
        """A constant that equals the last one only if the value is as it was."""
        value = self.value  # No watch sees how far a generator has come.
        has_run = type(value) is GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED
        return object() if has_run or self._watch.has_changed() else id(value)


@dataclass
class _BoundHome:
    """A module, class or other home in which the call has bound places."""

    holder: Any
    own: dict[Any, object] = field(default_factory=dict)  # the worker's values, in the places that are bound
    expected: dict[Any, object] = field(default_factory=dict)  # what an item is to find
    caches: dict[str, frozenset[str]] | None = None  # as in `Binding`
    watched: set[object] = field(default_factory=set)  # likewise
    is_users: bool = False  # likewise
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
        self._own_values: dict[int, tuple[object, _OwnValue | None]] = {}  # by id; None where none suits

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
        if binding.is_users and type(bound.holder) is FunctionType:  # An item may give it attributes.
            self.bind(Binding(binding.home.at("__dict__"), {}, caches={}))
        bound.is_users |= binding.is_users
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
        """The user's modules, classes and functions, each with its holder and all that a pass may change."""
        for home, bound in self._homes.items():
            if bound.is_users:
                yield home, bound.holder, self._variables(home, bound)

    def _variables(self, home: Home, bound: _BoundHome) -> dict[str, object]:
        """The values in a home, by name. Those of a function are all that it holds."""
        if type(bound.holder) is FunctionType:
            return read_shallow(bound.holder).attributes
        now = contents(bound.holder)
        keys = now.keys() & bound.expected.keys() if bound.caches is None else now.keys()
        values = {key: now[key] for key in keys if not _is_pythons(key, now[key])}
        own = {key: each for key, each in values.items() if key not in bound.own}
        # The code does not reach what was left out on purpose, so it is enough to see that it is still there.
        values |= {
            key: id(each) for key, each in own.items() if each is bound.expected.get(key) and _is_long(each)
        }
        own = {key: each for key, each in own.items() if each is values[key] is bound.expected.get(key)}
        for address, part in in_place.unsent.items():
            if address.home == home and (address.links or now.get(address.name) is part):
                own[address.path] = part
        return values | {key: self._shown(each) for key, each in own.items() if not is_inert(each)}

    def _shown(self, value: object) -> object:
        """One of the worker's own values itself, or the token of its `_OwnValue`."""
        if id(value) not in self._own_values:
            self._own_values[id(value)] = value, _OwnValue.of(value)
        stand_in = self._own_values[id(value)][1]
        return value if stand_in is None else stand_in.token()

    def watch(self) -> None:
        """Prepare `keep_changes` to find changes in place as well."""
        for bound in self._homes.values():
            values = ((key, value) for key, value in bound.expected.items() if not _is_pythons(key, value))
            bound.watches = {
                key: Watch([value], leniency=Leniency()) for key, value in values if not is_inert(value)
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
        homes, self._homes, self._own_values = self._homes, {}, {}
        for bound in homes.values():
            for key, value in bound.own.items():
                write(bound.holder, key, value)


def _is_long(value: Any) -> bool:
    return type(value) in (dict, list, set) and len(value) > _LONG


def _is_pythons(key: object, value: object) -> bool:
    """Whether it comes with an import, or from the interpreter's or a compiler's own bookkeeping."""
    is_special = type(key) is str and bool(_BOOKKEEPING.match(key) or COMPILERS_OWN.search(key))
    return is_special or issubclass(type(value), ModuleType)
