"""Reads an input into a running call, a bounded way ahead of the work. `map` and `imap` both use it."""

from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._calls.inputs import Input
from nbgpu._capture.items import LateItems
from nbgpu._capture.work import copied_state
from nbgpu._engine.call import Call
from nbgpu._engine.engine import Engine
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.pickler import is_plain

_AHEAD_PER_WORKER = 2
_QUICK = 0.002  # seconds


def is_light(payload: Any, seconds: float) -> bool:
    """Whether an item that has ended was small and quick."""
    return seconds < _QUICK and (type(payload) is not Payload or payload.is_small)


class Reader:
    """Takes each item as it is when yielded. `note` sees it first, with its index, in the same thread."""

    def __init__(
        self, engine: Engine, call: Call, items: Input, late: LateItems, note: Callable[[int, Any], None]
    ) -> None:
        self.count = 0  # of the items that it has read
        self.error: BaseException | None = None  # with which the input ended
        self._engine, self._call, self._note = engine, call, note
        self._source: tuple[Input, LateItems] | None = items, late
        self._sent, self._is_posted = 0, False

    @property
    def has_more(self) -> bool:
        return self._source is not None

    def room(self, ended: int, most: int) -> int:
        """How many items to read now that `ended` of them are out of the way.

        `most` is how far ahead to read in any case, for light items that would otherwise wait for messages.
        """
        ahead = max(_AHEAD_PER_WORKER * self._engine.workers.size, most)
        room = ahead - (self.count - ended)
        return room if room > most // 4 else 0

    def read(self, count: int, pause: Callable[[], bool] = lambda: False) -> None:
        """Read up to `count` items and have them run. A slow input is left early if `pause` says so."""
        payloads, last = self._call.payloads, self.count + count
        while payloads is not None and self.count < last and (source := self._source):
            items, late = source
            try:
                item = next(items)
                late.look_again()
                self._note(self.count, item)
                payloads[self.count] = late.payload(self.count, item)
                self.count += 1
                for description, name in late.shared_state.items():
                    self._call.warnings.setdefault(copied_state(name, description))
            except Exception as error:  # As in a loop, the items before it count.
                return self.close(None if isinstance(error, StopIteration) else error)
            # The next step may take any time, and a worker must not be idle while its item waits here.
            if items.is_live or not is_plain(item):
                self._send()
                if pause():
                    return
        self._send()

    def close(self, error: BaseException | None = None) -> None:
        """Read no more."""
        self.error, self._source = self.error if error is None else error, None
        self._engine.extend(self._call, self._unsent(), growing=False)

    def _send(self) -> None:
        if not self._is_posted and self._sent < self.count and self.has_more:
            self._is_posted = True
            self._engine.extend(self._call, self._unsent(), growing=True)

    def _unsent(self) -> Iterator[int]:
        """The engine's thread runs this, so one message serves for all items that are read until then."""
        self._is_posted = False
        first, self._sent = self._sent, self.count
        yield from range(first, self._sent)
