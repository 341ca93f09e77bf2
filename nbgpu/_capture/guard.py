"""Tells whether the notebook's variables are still as the workers have them.

The workers get their copies when a call begins. While a growing call runs, the user's code runs in the
notebook too (an input, or a loop's bookkeeping), and may bind a name anew or change an object in place.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Generic, TypeVar

from nbgpu._objects.ledger import is_same
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.parts import parts, read_shallow
from nbgpu._objects.watch import Watch

Key = TypeVar("Key", bound=Hashable)

UNBOUND = object()  # the value of a name that has none
_SHARE_OF_TIME = 0.02  # for the objects that are too large to check every time


class Guard(Generic[Key]):
    """Watches what some names are bound to, and the content of groups of objects, each under a key.

    Without a `leniency` every difference counts, as it must where the answer decides what a worker is sent.
    With one, a filled cache or an equal constant is no change, as suits a warning or a loop's check.
    """

    def __init__(self, leniency: type[Leniency] | None = None) -> None:
        self._leniency = leniency
        self._namespace: Mapping[str, object] = {}
        self._bound: Mapping[str, object] = {}
        self._roots: dict[Key, list[object]] = {}
        self._watches: dict[Key, Watch] = {}
        self._verdicts: dict[Key, bool] = {}
        self._exempt: dict[int, object] = {}
        self._due = 0.0  # when to check the large groups next

    def watch_names(self, namespace: Mapping[str, object], values: Mapping[str, object]) -> None:
        """Expect these names of `namespace` to keep these values."""
        self._namespace, self._bound = namespace, values

    def rebound(self) -> list[str]:
        """The names that have another value now, or none."""
        now = self._namespace.get
        names = [name for name, value in self._bound.items() if now(name, UNBOUND) is not value]
        if self._leniency is None:
            return names
        return [name for name in names if not is_same(now(name, UNBOUND), self._bound[name])]

    def watch(self, groups: Mapping[Key, Sequence[object]]) -> None:
        """Expect these objects, and all that they hold, to stay as they are. A known key is left as it is."""
        fresh = {key: list(roots) for key, roots in groups.items() if key not in self._roots}
        if fresh:
            self._roots |= fresh
            self._take_as_they_are(fresh)

    def is_small(self, key: Key) -> bool:
        """Whether a check of that group takes only microseconds."""
        return self._watches[key].is_small

    def is_unchanged(self, key: Key) -> bool:
        """Check one group. The answer holds until `look_again`, so that asking often costs nothing."""
        if key not in self._verdicts:
            self._verdicts[key] = not self._watches[key].has_changed()
        return self._verdicts[key]

    def look_again(self) -> None:
        """Forget the answers of `is_unchanged`, since the user's code has run."""
        self._verdicts.clear()

    def changed(self, *, thorough: bool = False) -> list[Key]:
        """The groups that have changed. Unless it is to be `thorough`, it checks large ones only at times."""
        start = perf_counter()
        thorough |= start > self._due
        keys = [
            key for key, each in self._watches.items() if (thorough or each.is_small) and each.has_changed()
        ]
        if thorough:
            self._postpone(start)
        return keys

    def changed_among(self, keys: Iterable[Key]) -> list[Key]:
        """Those of these groups that have changed, however large they are."""
        return [key for key in keys if self._watches[key].has_changed()]

    def objects(self, key: Key) -> Sequence[object]:
        """The changeable objects in a group."""
        return self._watches[key].objects

    def renew(self, keys: Iterable[Key]) -> None:
        """Take these groups as they are now."""
        self._take_as_they_are(keys)

    def exempt(self, value: object, *, with_parts: bool) -> None:
        """Stop watching an object that is meant to change. Unless `with_parts`, what it holds now stays."""
        if id(value) in self._exempt:
            return
        self._exempt[id(value)] = value
        keys = list(self._holders(value))
        if not with_parts:
            for key in keys:
                self._roots[key] += [part for _, part in parts(value, read_shallow(value))]
        self._take_as_they_are(keys)

    def accept(self, value: object) -> None:
        """Take an object, and the groups that hold it, as they are now."""
        self._take_as_they_are(list(self._holders(value)))

    def _holders(self, value: object) -> Iterator[Key]:
        is_class = isinstance(value, type)  # A watch does not list the classes that it reads.
        return (key for key, watch in self._watches.items() if is_class or id(value) in watch.ids)

    def _take_as_they_are(self, keys: Iterable[Key]) -> None:
        start = perf_counter()
        for key in keys:
            leniency = None if self._leniency is None else self._leniency()
            self._watches[key] = Watch(self._roots[key], self._exempt, leniency=leniency)
            self._verdicts.pop(key, None)
        self._postpone(start)

    def _postpone(self, start: float) -> None:
        self._due = start + (perf_counter() - start) / _SHARE_OF_TIME
