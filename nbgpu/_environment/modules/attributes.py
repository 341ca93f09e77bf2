"""Gives imported modules the notebook's values during a call, and undoes what items assign there."""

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
class _Guard:
    holder: Any
    own: dict[Any, object] = field(default_factory=dict)  # the worker's values, in the places that are bound
    expected: dict[Any, object] = field(default_factory=dict)  # what an item is to find
    caches: dict[str, frozenset[str]] | None = None  # as in `Binding`
    watched: set[object] = field(default_factory=set)  # likewise
    watches: dict[Any, Watch] = field(default_factory=dict)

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
    def __init__(self) -> None:
        self._guards: dict[Home, _Guard] = {}
        self._lasting: set[int] = set()  # the ids of the values that a setup step has changed

    def __bool__(self) -> bool:
        return bool(self._guards)

    def bind(self, binding: Binding, *, for_one_item: bool = False) -> None:
        if binding.home not in self._guards:
            self._guards[binding.home] = _Guard(binding.home.find())
        guard = self._guards[binding.home]
        now = contents(guard.holder)
        if binding.caches is not None:
            guard.caches, guard.expected = binding.caches, dict(now)
        guard.watched.update(binding.watched)
        for key in (*binding.watched, *binding.values):
            guard.expected.setdefault(key, now.get(key, ABSENT))
        for key, value in binding.values.items():
            if not for_one_item:
                guard.own.setdefault(key, now.get(key, ABSENT))
                guard.expected[key] = value
            write(guard.holder, key, value)

    def unbind(self, binding: Binding) -> None:
        """Let go of its values."""
        guard = self._guards.get(binding.home)
        for key in binding.values.keys() & guard.own.keys() if guard else ():
            assert guard is not None
            guard.expected[key] = guard.own.pop(key)
            write(guard.holder, key, guard.expected[key])

    def undo_item(self) -> None:
        """Take back what the item has assigned, but for what it has loaded on first use."""
        changes = [(guard, key) for guard in self._guards.values() for key in guard.changed()]
        loaded = [guard.has_loaded(key) for guard, key in changes]
        for (guard, key), is_loaded in zip(changes, loaded, strict=True):
            value, before = contents(guard.holder).get(key, ABSENT), guard.expected.get(key, ABSENT)
            # Another module's loader may have run with the first, and will not run again.
            if is_loaded or (any(loaded) and before is None and in_place.is_loaded(value)):
                in_place.loads.setdefault(
                    (id(guard.holder), key), functools.partial(write, guard.holder, key, before)
                )
            elif not (_is_pythons(key, value) or key in guard.watched):
                write(guard.holder, key, before)
                continue
            guard.expected[key] = value
            guard.own.pop(key, None)

    def state(self) -> Iterator[tuple[Home, object, dict[str, object]]]:
        """Each of the user's modules and classes, with its holder and what passes must not change."""
        for home, guard in self._guards.items():
            if (caches := guard.caches) is not None:
                values = {
                    key: value for key, value in contents(guard.holder).items() if not _is_pythons(key, value)
                }
                tested = {key: _results_in(values.get(key)) for key in caches if key in caches[key]}
                yield (
                    home,
                    guard.holder,
                    {k: _brief(v) for k, v in values.items() if k not in caches} | tested,
                )

    def watch(self) -> None:
        """Prepare `keep_changes` to find changes in place as well."""
        for guard in self._guards.values():
            values = ((key, value) for key, value in guard.expected.items() if not _is_pythons(key, value))
            guard.watches = {
                key: Watch([_brief(value)], leniency=Leniency())
                for key, value in values
                if not is_inert(value)
            }

    def keep_changes(self, held: set[int]) -> frozenset[str]:
        """Keep what has been assigned or changed, or has an id in `held`, and give its labels."""
        labels: set[str] = set()
        for home, guard in self._guards.items():
            now = contents(guard.holder)
            used = [
                key for key, watch in guard.watches.items() if id(now.get(key)) in held or watch.has_changed()
            ]
            for key in {*guard.changed(), *used}:
                guard.expected[key] = now.get(key, ABSENT)
                guard.own.pop(key, None)
                self._lasting.add(id(now.get(key)))
                in_place.loads.pop((id(guard.holder), key), None)
                labels |= set() if _is_pythons(key, now.get(key)) else {home.label(key)}
            guard.watches = {}
        return frozenset(labels)

    def close(self) -> None:
        """Give the modules the worker's own values back."""
        self.undo_item()
        in_place.release(self._lasting)
        guards, self._guards = self._guards, {}
        for guard in guards.values():
            for key, value in guard.own.items():
                write(guard.holder, key, value)


def _is_pythons(key: object, value: object) -> bool:
    """Whether it comes with an import, or from the interpreter's or a compiler's own bookkeeping."""
    is_special = type(key) is str and bool(_BOOKKEEPING.match(key) or COMPILERS_OWN.search(key))
    return is_special or issubclass(type(value), ModuleType)


def _results_in(cache: Any) -> object:
    """What a cache holds that was not loaded, but counted or compared."""
    if type(cache) is set:
        return len(cache)
    parts = cache.values() if isinstance(cache, dict) else cache if isinstance(cache, list) else [cache]
    return tuple(part for part in parts if type(part) in (int, float))


def _brief(value: Any) -> object:
    """Of a long table only the length, since looking at all of it would take longer than most work."""
    return len(value) if type(value) in (dict, list, set) and len(value) > _LONG else value
