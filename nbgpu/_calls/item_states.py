"""What a map remembers of its items, so that a value is never reused for an item that has changed since.

The items of a list are the user's own to keep, so a key of each one's content is enough. A live input may
reuse one object for all its items, so each is copied as it is yielded.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from nbgpu._calls.inputs import Input
from nbgpu._capture.items import common_parts
from nbgpu._capture.mementos import Memento, Mementos, content_key, edited, key_and_parts
from nbgpu._transfer.pickling.pickler import is_plain


class ListedItems:
    """The content of each item of a list, as it was when the item ran.

    What many items hold, or the notebook has under a name, is read only once for all.
    """

    def __init__(self, items: Sequence[object], namespace: Mapping[str, object]) -> None:
        self._items, self._namespace = items, namespace
        self._common: dict[int, object] | None = None  # by id, those parts
        self._keys: dict[int, object] = {}

    def note(self, positions: Iterable[int]) -> None:
        """Take note of these items, which are about to run."""
        changeable = [position for position in positions if not is_plain(self._items[position])]
        if not changeable:
            return
        is_first = self._common is None
        if is_first:
            shared = [*common_parts(list(self._items)), *self._namespace.values()]
            self._common = {id(value): value for value in shared if not is_plain(value)}
        keys, met = self._read(changeable)
        self._keys |= keys
        if is_first:
            self._common = met  # The notebook's other variables must not be kept alive.

    def edited(self) -> set[int]:
        """The positions of the items that differ now, or of which that cannot be told."""
        now, _ = self._read(position for position, item in enumerate(self._items) if not is_plain(item))
        return {position for position, key in now.items() if key is None or key != self._keys.get(position)}

    def _read(self, positions: Iterable[int]) -> tuple[dict[int, object], dict[int, object]]:
        """Each item's key, or None if it cannot be pickled; and the common parts that the items hold."""
        common = self._common or {}
        keys: dict[int, object] = dict.fromkeys(positions)
        of_common: dict[int, object] = {}
        for position in keys:
            with contextlib.suppress(Exception):  # Sending it fails too, and says why.
                key, parts = key_and_parts(self._items[position], lambda part: id(part) in common)
                for part in parts:
                    if id(part) in common and id(part) not in of_common:
                        of_common[id(part)] = content_key(part)
                keys[position] = key, [of_common.get(id(part)) for part in parts]
        return keys, {key: common[key] for key in of_common}


class YieldedItems:
    """The items of a live input, each as it was when it was yielded, and the input while it has more.

    `is_unchanged` is as for `Mementos`.
    """

    def __init__(self, items: Input, is_unchanged: Callable[[object], bool] = lambda _: False) -> None:
        self.unread: Input | None = items
        self.is_cut_short = False  # the input raised or was interrupted, so the rest cannot be had
        self.changed: set[str] = set()  # the variables that it changed, and that items have seen so
        self._mementos = Mementos(is_unchanged)
        self._items: list[Any] = []  # each is a `Memento`, or an item that needs none

    def add(self, item: object, *, may_change: bool = True) -> None:
        if may_change and not is_plain(item):
            with contextlib.suppress(Exception):  # Sending it fails too, and says why.
                item = self._mementos.of(item)
        self._items.append(item)

    @contextlib.contextmanager
    def reading(self, noted: Callable[[], int] = lambda: -1) -> Iterator[None]:
        """Give up the input if the block raises: it may have lost an item, and a generator has ended.

        That is not so if the number of items that have been `noted` is all that were asked for.
        """
        try:
            yield
        except BaseException:
            if self.unread is None or self.unread.asked != noted():
                self.end(is_whole=False)
            raise

    def end(self, *, is_whole: bool) -> None:
        self.unread, self.is_cut_short = None, not is_whole

    def read_the_rest(self, *after_each_step: Callable[[], None], seconds: float = math.inf) -> None:
        """Read on without running the items, to the end or for that long."""
        deadline = monotonic() + seconds
        with self.reading():
            for item in self.unread or ():
                for note in after_each_step:
                    note()
                self.add(item)
                if monotonic() > deadline:
                    return
        self.unread = None

    def settle(self) -> None:
        """Keep the items themselves in place of their copies, where the input has left them unchanged."""
        self._mementos = Mementos()  # The earlier one holds the call's variables.
        if self.unread is None:
            for each in self._items:
                if type(each) is Memento:
                    each.settle()

    def edited(self) -> set[int]:
        """The positions of the items that have been changed in place since the call."""
        return edited({position: each for position, each in enumerate(self._items) if type(each) is Memento})

    def glimpse(self, index: int) -> object:
        """An item for a message, from any thread."""
        each = self._items[index]
        with contextlib.suppress(Exception):
            return each.glimpse() if type(each) is Memento else each
        return ...

    def values(self) -> list[Any]:
        return [each.value() if type(each) is Memento else each for each in self._items]


def read_first(items: Input) -> list[Any]:
    """All items at once, for a call that needs them before it can begin."""
    if not items.is_live:
        return items.read_all()
    yielded = YieldedItems(items)
    yielded.read_the_rest()
    yielded.settle()
    return yielded.values()
