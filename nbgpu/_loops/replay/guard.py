"""Watches the notebook's own variables while the workers have copies. Bookkeeping must leave them alone."""

import sys
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any

from nbgpu._environment.generator_objects import is_generator_class
from nbgpu._objects.kinds import Kind, Reader, kind_of
from nbgpu._objects.ledger import is_same
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.parts import parts, read_shallow
from nbgpu._objects.watch import Watch

_SHARE_OF_TIME = 0.05  # for the variables that are too large to check after every pass


class _Reading(Leniency):
    """An input may draw from a generator. A torch module is far quicker to read strictly."""

    def kind_of(self, cls: type) -> Kind | Reader:
        if issubclass(cls, getattr(sys.modules.get("torch.nn"), "Module", ())):
            return kind_of(cls)
        return Kind.INERT if is_generator_class(cls) else super().kind_of(cls)


class Guard:
    def __init__(self, variables: Mapping[str, object], namespace: dict[str, Any]) -> None:
        self._variables, self._namespace = variables, namespace
        self._exempt: dict[int, object] = {}
        self._beside: dict[str, list[object]] = {}  # further roots, under the variable that held them
        self._watches: dict[str, Watch] = {}
        self._due = 0.0

    def begin(self) -> None:
        """Take note of the variables, unless that has been done."""
        if self._variables and not self._watches:
            self._watch(self._variables)

    def changed(self, *, thorough: bool = False) -> str | None:
        """The name of a variable that is no longer as the workers have it."""
        for name, value in self._variables.items():
            if not is_same(self._namespace.get(name, self), value):
                return name
        start = perf_counter()
        thorough |= start > self._due
        watches = self._watches.items()
        found = next(
            (name for name, watch in watches if (thorough or watch.is_small) and watch.has_changed()), None
        )
        if thorough:
            self._postpone(start)
        return found

    def exempt(self, value: object, *, with_parts: bool) -> None:
        """Stop watching an object that the loop changes on both sides."""
        if id(value) not in self._exempt:
            self._exempt[id(value)] = value
            names = self._holders(value)
            for name in () if with_parts else names:
                self._beside.setdefault(name, []).extend(
                    part for _, part in parts(value, read_shallow(value))
                )
            self._watch(names)

    def accept(self, value: object) -> None:
        """Take an object as it is now."""
        self._watch(self._holders(value))

    def _holders(self, value: object) -> list[str]:
        return [
            name for name, watch in self._watches.items() if id(value) in watch.ids or isinstance(value, type)
        ]

    def _watch(self, names: Iterable[str]) -> None:
        start = perf_counter()
        for name in names:
            roots = [self._variables[name], *self._beside.get(name, ())]
            self._watches[name] = Watch(roots, self._exempt, leniency=_Reading())
        self._postpone(start)

    def _postpone(self, start: float) -> None:
        self._due = start + (perf_counter() - start) / _SHARE_OF_TIME
