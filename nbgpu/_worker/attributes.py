"""Gives imported modules the notebook's values during a call, and undoes what items assign there."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nbgpu._environment.places import ABSENT, Binding, Home, contents, write
from nbgpu._transfer.changes import Watch
from nbgpu._transfer.leniency import Leniency
from nbgpu._transfer.object_kinds import is_inert
from nbgpu._worker.namespace import COMPILERS_OWN


@dataclass
class _Guard:
    holder: Any
    own: dict[Any, object] = field(default_factory=dict)  # the worker's values, in the places that are bound
    expected: dict[Any, object] = field(default_factory=dict)  # what an item is to find
    caches: frozenset[str] | None = None  # as in `Binding`
    watches: dict[Any, Watch] = field(default_factory=dict)

    def changed(self) -> list[Any]:
        """The keys whose values are not as expected."""
        now, expected = contents(self.holder), self.expected
        if len(now) == len(expected) and all(map(operator.is_, now.values(), expected.values())):
            return []
        keys = expected.keys() if self.caches is None else expected.keys() | now.keys()
        return [key for key in keys if now.get(key, ABSENT) is not expected.get(key, ABSENT)]


class Attributes:
    def __init__(self) -> None:
        self._guards: dict[Home, _Guard] = {}

    def __bool__(self) -> bool:
        return bool(self._guards)

    def bind(self, binding: Binding, *, for_one_item: bool = False) -> None:
        if binding.home not in self._guards:
            self._guards[binding.home] = _Guard(binding.home.find())
        guard = self._guards[binding.home]
        now = contents(guard.holder)
        if binding.caches is not None:
            guard.caches, guard.expected = binding.caches, dict(now)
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
        has_loaded = any(key in (guard.caches or ()) and key not in guard.own for guard, key in changes)
        for guard, key in changes:
            value, before = contents(guard.holder).get(key, ABSENT), guard.expected.get(key, ABSENT)
            is_cache = key in (guard.caches or ()) and key not in guard.own
            # Another module's loader may have run with the first, and will not run again.
            if is_cache or _is_pythons(key, value) or (has_loaded and before is None):
                guard.expected[key] = value
                guard.own.pop(key, None)
            else:
                write(guard.holder, key, before)

    def state(self) -> Iterator[tuple[str, object, dict[str, object]]]:
        """Each of the user's modules and classes: its name, its holder, and its variables but for caches."""
        for home, guard in self._guards.items():
            if guard.caches is not None:
                items = contents(guard.holder).items()
                values = {k: v for k, v in items if k not in guard.caches and not _is_pythons(k, v)}
                yield ".".join([home.module, *map(str, home.steps)]), guard.holder, values

    def watch(self) -> None:
        """Prepare `keep_changes` to find changes in place as well."""
        for guard in self._guards.values():
            values = ((key, value) for key, value in guard.expected.items() if not _is_pythons(key, value))
            guard.watches = {
                key: Watch([value], leniency=Leniency()) for key, value in values if not is_inert(value)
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
                labels |= set() if _is_pythons(key, now.get(key)) else {home.label(key)}
            guard.watches = {}
        return frozenset(labels)

    def close(self) -> None:
        """Give the modules the worker's own values back."""
        self.undo_item()
        guards, self._guards = self._guards, {}
        for guard in guards.values():
            for key, value in guard.own.items():
                write(guard.holder, key, value)


def _is_pythons(key: object, value: object) -> bool:
    """Whether it comes with an import, or from the interpreter's or a compiler's own bookkeeping."""
    is_special = type(key) is str and (key in _BOOKKEEPING or COMPILERS_OWN.search(key) is not None)
    return is_special or issubclass(type(value), ModuleType)


_BOOKKEEPING = {
    *(
        "__warningregistry__",
        "__slotnames__",
        "__annotations__",
        "__annotations_cache__",
        "__annotate_func__",
    ),
    *("__builtins__", "__spec__", "__loader__", "__path__", "__dict__", "__weakref__", "_abc_impl"),
    "__dataclass_fields__",
}
