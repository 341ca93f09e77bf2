"""The items of a live input, each as it was when it was yielded."""

import contextlib
import math
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from nbgpu._calls.inputs import Input
from nbgpu._capture.kept import Keeper, Kept, edited
from nbgpu._transfer.pickling.pickler import is_plain


class Yielded:
    """Those read so far, and the input if it has more. `is_unchanged` is as for a `Keeper`."""

    def __init__(self, items: Input, is_unchanged: Callable[[object], bool] = lambda _: False) -> None:
        self.unread: Input | None = items
        self.is_cut_short = False  # the input raised or was interrupted, so the rest cannot be had
        self.changed: set[str] = set()  # the variables that it changed, and that items have seen so
        self._keeper = Keeper(is_unchanged)
        self._records: list[Any] = []

    def add(self, item: object, *, may_change: bool = True) -> None:
        record = item
        if may_change and not is_plain(item):
            with contextlib.suppress(Exception):  # Sending it fails too, and says why.
                record = self._keeper.keep(item)
        self._records.append(record)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """An input that is left by an exception may have lost an item, and a generator has ended."""
        try:
            yield
        except BaseException:
            self.end(is_whole=False)
            raise

    def end(self, *, is_whole: bool) -> None:
        self.unread, self.is_cut_short = None, not is_whole

    def read_the_rest(self, *after_each_step: Callable[[], None], seconds: float = math.inf) -> None:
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
        keeper, self._keeper = self._keeper, Keeper()
        if self.unread is None:
            for record in self._records:
                if type(record) is Kept:
                    keeper.settle(record)

    def edited(self) -> set[int]:
        """The positions of the items that have been changed in place since the call."""
        return edited({at: record for at, record in enumerate(self._records) if type(record) is Kept})

    def glimpse(self, index: int) -> object:
        """An item for a message, from any thread."""
        record = self._records[index]
        with contextlib.suppress(Exception):
            return record.glimpse() if type(record) is Kept else record
        return ...

    def values(self) -> list[Any]:
        return [record.value() if type(record) is Kept else record for record in self._records]


def read_first(items: Input) -> list[Any]:
    """All items at once, for a call that needs them before it can begin."""
    if not items.is_live:
        return items.read_all()
    yielded = Yielded(items)
    yielded.read_the_rest()
    yielded.settle()
    return yielded.values()
