"""Gives a loop's variables values that they had in an earlier run, so that it can go on from there."""

import collections
import gc
import sys
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._loops.replay.undo import Snapshot
from nbgpu._objects.kinds import Kind, is_inert, kind_of
from nbgpu._objects.parts import is_frame
from nbgpu._util.walk import Walk

_MOST_SEARCHED = 10_000


class BeforeGap:
    """The variables as they were when a run with `--keep-going` first went past a failed pass.

    That pass's bookkeeping must come before that of the later ones, so a resumed run returns to this point.
    """

    def __init__(
        self, index: int, changing: Iterable[str], bound: Iterable[str], namespace: dict[str, Any]
    ) -> None:
        self.index = index  # of the failed pass
        self._changing = {name: namespace.get(name) for name in changing}
        self._names, self._namespace = {*self._changing, *bound}, namespace
        self._values = {name: namespace[name] for name in self._names if name in namespace}
        self._snapshot = Snapshot(self._changing.values())

    @property
    def is_outdated(self) -> bool:
        """Whether a variable has been deleted, so that this may be all that keeps its value alive."""
        return not self._values.keys() <= self._namespace.keys()

    def restore(self) -> bool:
        """Put all back. False, with nothing done, if a change cannot be undone."""
        if not self._snapshot.restore():
            return False
        for name in self._names - self._values.keys():
            self._namespace.pop(name, None)
        self._namespace.update(self._values)
        return True


def can_be_rebound(names: Collection[str], namespace: dict[str, Any]) -> bool:
    """Whether nothing but these variables holds their values, or a changeable part of them.

    Anything else that did would go on with the present objects, and miss what the loop adds to the new ones.
    """
    walk = Walk(_changeable(map(namespace.get, names)), _parts, most=_MOST_SEARCHED)
    found, is_cut_short = walk.finish(), walk.is_cut_short
    del walk
    if is_cut_short or any(map(_is_view, found.values())):
        return False
    known = collections.Counter(id(part) for each in found.values() for part in _parts(each))
    known.update(id(namespace.get(name)) for name in names)
    found[0] = []  # It has only the references that the counting itself makes.
    others = {key: sys.getrefcount(found[key]) - known[key] for key in found}
    return max(others.values()) <= others[0]


def _parts(value: object) -> list[object]:
    return [] if is_frame(value) else _changeable(gc.get_referents(value))


def _changeable(values: Iterable[object]) -> list[object]:
    return [
        each for each in values if not (isinstance(each, type | FunctionType | ModuleType) or is_inert(each))
    ]


def _is_view(value: object) -> bool:
    is_array = kind_of(type(value)) in (Kind.TENSOR, Kind.ARRAY)
    return is_array and any(getattr(value, name, None) is not None for name in ("base", "_base"))
