"""The one walk over a graph of objects.

Its users differ only in what they take for an object's parts, and in how far they are willing to look:

    walk = Walk([trainer], gc.get_referents, most=5000)
    has_lock = any(type(each) is LockType for each in walk)
    is_sure = has_lock or not walk.is_cut_short

It lies this low because the picklers need it too. `_objects.parts` says what an object holds.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from nbgpu._util import ATOMS

_NO_PARTS = ()  # Most objects of a large graph are leaves, and telling so by identity saves a call.


class Walk:
    """Visits what `roots` are or hold: each object once, the nearest first, and no number or string.

    Args:
        roots: The objects to begin with.
        parts_of: Gives what an object holds. It is called once for each, just after that has been visited.
        skip: The ids of objects that are neither visited nor looked into.
        most: With so many objects found, it looks into no further one.
        widest: It takes only so many parts of one object.
        deepest: It goes only so many steps from a root.

    If a limit has kept it from an object, `is_cut_short` is true, and not having found something proves
    nothing. `found` holds the objects by id, so that no id is used again while the walk lives.
    """

    def __init__(
        self,
        roots: Iterable[object],
        parts_of: Callable[[Any], Iterable[object]],
        *,
        skip: Container[int] = (),
        most: float = math.inf,
        widest: int | None = None,
        deepest: float = math.inf,
    ) -> None:
        self.found: dict[int, Any] = {}
        self.is_cut_short = False
        self._holders: dict[int, object] = {}
        self._parts_of, self._skip = parts_of, skip
        self._most, self._widest, self._deepest = most, widest, deepest
        self._roots: list[Any] = []
        self._take(roots, None, self._roots)

    def __iter__(self) -> Iterator[Any]:
        """Do the walk. It can be done only once, and stops where the caller does."""
        found, most, take = self.found, self._most, self._take
        parts_of = self._parts_of if self._widest is None else self._first_parts_of
        level, self._roots, depth = self._roots, [], 0
        while level:
            following: list[Any] = []
            may_descend = depth < self._deepest
            for value in level:
                yield value
                if may_descend and len(found) < most:
                    parts = parts_of(value)
                    if parts is not _NO_PARTS:
                        take(parts, value, following)
                elif not self.is_cut_short:
                    self.is_cut_short = self._has_new(parts_of(value))
            level, depth = following, depth + 1

    def finish(self) -> dict[int, Any]:
        """Do the whole walk, and give `found`."""
        for _ in self:
            pass
        return self.found

    def holder(self, value: object) -> Any:
        """The object in which a found one was first met. For a root it is None."""
        return self._holders[id(value)]

    def trail(self, value: object) -> list[Any]:
        """The objects on a shortest way from a root to a found one, with both ends."""
        trail = [value]
        while (holder := self.holder(trail[-1])) is not None:
            trail.append(holder)
        return trail[::-1]

    def _first_parts_of(self, value: object) -> Iterable[object]:
        assert self._widest is not None
        first = list(itertools.islice(self._parts_of(value), self._widest + 1))
        self.is_cut_short |= len(first) > self._widest
        return first[: self._widest]

    def _has_new(self, parts: Iterable[object]) -> bool:
        keys = (id(part) for part in parts if type(part) not in ATOMS)
        return any(key not in self.found and key not in self._skip for key in keys)

    def _take(self, parts: Iterable[object], holder: object, level: list[Any]) -> None:
        found, holders, skip = self.found, self._holders, self._skip
        for part in parts:
            if type(part) not in ATOMS and (key := id(part)) not in found and key not in skip:
                found[key], holders[key] = part, holder
                level.append(part)


class PathWalk(Walk):
    """A walk that also notes how each object is reached.

    Both `roots` and `parts_of` give pairs: a selector, such as an attribute's name, and the object.
    """

    def __init__(
        self,
        roots: Iterable[tuple[Any, object]],
        parts_of: Callable[[Any], Iterable[tuple[Any, object]]],
        **limits: Any,
    ) -> None:
        self._selectors: dict[int, Any] = {}
        super().__init__(roots, parts_of, **limits)

    def selector(self, value: object) -> Any:
        """What leads from its `holder` to a found object."""
        return self._selectors[id(value)]

    def _has_new(self, parts: Iterable[Any]) -> bool:
        return super()._has_new(part for _, part in parts)

    def _take(self, parts: Iterable[Any], holder: object, level: list[Any]) -> None:
        found, holders, selectors, skip = self.found, self._holders, self._selectors, self._skip
        for selector, part in parts:
            if type(part) not in ATOMS and (key := id(part)) not in found and key not in skip:
                found[key], holders[key], selectors[key] = part, holder, selector
                level.append(part)
