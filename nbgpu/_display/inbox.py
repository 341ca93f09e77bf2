"""Gathers the text and rich output of workers, from any thread and in bounded memory, until it is shown.

Workers can print far more than a browser can show. So each kind of output has a `Budget`: a burst that is
shown at once, and then a steady rate. Of what exceeds that, only the newest is kept, and a line says how much
was left out. The kinds have budgets of their own, so that a flood of lines cannot hide a failure.
"""

import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from nbgpu._display.formatting import counted
from nbgpu._display.lines import Lines

T = TypeVar("T")
_REMEMBERED = 500  # an item can update or clear this many of its latest displays


class Budget(NamedTuple):
    """How much may be shown, in any unit of cost."""

    burst: float
    per_second: float
    tail: float  # how much of the newest is kept while the budget is spent


_LINE = 100  # the least that a line costs, in characters
_DISPLAY = 50_000  # the least that a display costs, in bytes
_BUDGETS = {
    "line": Budget(burst=2000 * _LINE, per_second=50 * _LINE, tail=200 * _LINE),
    "display": Budget(burst=300 * _DISPLAY, per_second=2 * _DISPLAY, tail=10 * _DISPLAY),
    "failure": Budget(burst=10, per_second=0.1, tail=2),
    "warning": Budget(burst=100, per_second=1, tail=20),
    "notice": Budget(burst=100, per_second=1, tail=20),
}
_MOST_OPEN_LINES = 32
_OPEN_LINE_WIDTH = 160


class Throttle(Generic[T]):
    """A queue with a token bucket, which keeps both ends of a flood and counts what it drops between.

    Entries join the head while there is credit, and otherwise the tail, whose oldest are dropped. Credit
    comes back only in `take`, so the memory is bounded even if nobody takes anything.
    """

    def __init__(self, budget: Budget, now: float) -> None:
        self._budget = budget
        self._credit = budget.burst
        self._credited_at = now
        self._head: list[T] = []
        self._tail: deque[tuple[T, float]] = deque()
        self._tail_cost = 0.0
        self._left_out = 0

    def add(self, entry: T, cost: float) -> None:
        if self._credit > 0 and not self._tail:
            self._credit -= cost
            self._head.append(entry)
            return
        self._tail.append((entry, cost))
        self._tail_cost += cost
        while self._tail_cost > self._budget.tail and len(self._tail) > 1:
            self._tail_cost -= self._tail.popleft()[1]
            self._left_out += 1

    def take(self, now: float, *, everything: bool = False) -> tuple[list[T], int, list[T]]:
        """What may be shown now: some entries, the number left out after them, and those that follow."""
        earned = (now - self._credited_at) * self._budget.per_second
        self._credit = min(self._credit + earned, self._budget.burst)
        self._credited_at = now
        head, self._head = self._head, []
        if not everything and self._credit < min(self._tail_cost, self._budget.tail):
            return head, 0, []
        left_out, tail = self._left_out, [entry for entry, _ in self._tail]
        self._credit -= self._tail_cost
        self._tail.clear()
        self._tail_cost, self._left_out = 0.0, 0
        return head, left_out, tail


@dataclass(eq=False)
class Display:
    """One rich output under the cell, with its latest content. The front end knows it by `id`."""

    label: str
    content: dict[str, Any]  # "data" and "metadata", as in the Jupyter protocol
    name: str | None = None  # the display id that the item gave it
    shown: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def size(self) -> int:
        """Roughly its bytes."""
        values = self.content["data"].values()
        return sum(len(value if isinstance(value, str | bytes) else str(value)) for value in values)


class Displays:
    """Follows one item's display messages, and calls `added` or `changed` with the display concerned.

    Each display gets an id of its own, and `clear_output` empties only this item's, so no item can change
    another's.
    """

    def __init__(
        self, label: str, added: Callable[[Display], None], changed: Callable[[Display], None]
    ) -> None:
        self._label = label
        self._added = added
        self._changed = changed
        self._filled: deque[Display] = deque(maxlen=_REMEMBERED)
        self._cleared: deque[Display] = deque(maxlen=_REMEMBERED)
        self._clear_on_next = False

    def handle(self, kind: str, message: dict[str, Any]) -> None:
        if kind == "clear_output":
            self._clear_on_next = True
            if not message.get("wait"):
                self._clear()
            return
        name = (message.get("transient") or {}).get("display_id")
        content = {"data": message.get("data") or {}, "metadata": message.get("metadata") or {}}
        if kind == "display_data" and self._clear_on_next:
            self._clear()
        named = [display for display in self._filled if display.name == name] if name else []
        for display in named:
            self._fill(display, content)
        if kind == "display_data":
            self._add(content, name)
        elif name and not named:  # The item has captured the handle of a display in the notebook.
            self._changed(Display(self._label, content, name, shown=True, id=name))

    def _add(self, content: dict[str, Any], name: str | None) -> None:
        if self._cleared:  # A loop that clears and draws again stays in one place.
            display = self._cleared.popleft()
            display.name = name
            self._fill(display, content)
        else:
            display = Display(self._label, content, name)
            self._added(display)
        self._filled.append(display)

    def _clear(self) -> None:
        self._clear_on_next = False
        while self._filled:
            display = self._filled.pop()
            self._fill(display, {"data": {"text/plain": ""}, "metadata": {}})
            self._cleared.appendleft(display)

    def _fill(self, display: Display, content: dict[str, Any]) -> None:
        display.content = content
        self._changed(display)


class Text(NamedTuple):
    """Whole lines for "stdout" or "stderr"."""

    stream: str
    text: str


class _Entry(NamedTuple):
    order: float
    output: Text | Display


class _Source(NamedTuple):
    """The output of the item that a worker was last heard from."""

    label: str
    streams: dict[str, Lines]
    displays: Displays


class Inbox:
    """The output of one call. `notice_stream` is the stream for notices and finished bars, as in `Screen`."""

    def __init__(self, now: float, notice_stream: str) -> None:
        self.has_item_output = False  # anything but notices
        self._calm = notice_stream
        self._lock = threading.RLock()
        self._began = now
        self._order = itertools.count()
        self._throttles: dict[str, Throttle[_Entry]] = {}
        self._sources: dict[int, _Source] = {}
        self._changed: dict[str, Display] = {}

    def text(self, worker: int, label: str, stream: str, text: str) -> None:
        """Take any chunk of a worker's stream. A new `label` means that the worker's last item has ended."""
        with self._lock:
            streams = self._source(worker, label).streams
            if stream not in streams:
                add = partial(self._add_line, label)
                for_bars = self._calm if stream == "stderr" else stream
                streams[stream] = Lines(partial(add, stream), partial(add, for_bars))
            for name, lines in streams.items():
                if name != stream:
                    lines.catch_up()
            streams[stream].write(text)

    def rich(self, worker: int, label: str, kind: str, content: dict[str, Any]) -> None:
        with self._lock:
            source = self._source(worker, label)
            for lines in source.streams.values():
                lines.catch_up()
            source.displays.handle(kind, content)

    def say(self, kind: str, text: str) -> None:
        """Queue nbgpu's own words: a "failure", a "warning" or a "notice"."""
        with self._lock:
            self._add(kind, Text(self._calm if kind == "notice" else "stderr", text + "\n"), 1)

    def end_lines(self) -> None:
        """Finish every open line, as no more text will come."""
        with self._lock:
            for worker in sorted(self._sources):
                self._end(worker)

    def take(self, now: float, *, everything: bool) -> list[Text | Display]:
        """What may be shown now, in the order in which it came."""
        entries: list[_Entry] = []
        with self._lock:
            for source in self._sources.values():
                for lines in source.streams.values():
                    lines.settle(now)
            for kind, throttle in self._throttles.items():
                head, left_out, tail = throttle.take(now, everything=everything)
                entries += [*head, self._gap(kind, left_out, tail[0]), *tail] if left_out else head + tail
        return [entry.output for entry in sorted(entries, key=lambda entry: entry.order)]

    def take_changed(self) -> list[Display]:
        """The displays on the screen that have new content."""
        with self._lock:
            changed, self._changed = self._changed, {}
        return list(changed.values())

    def open_lines(self) -> list[str]:
        """The lines that workers are still drawing, such as progress bars, with their labels."""
        with self._lock:
            found = [
                f"{source.label} {fit_line(line)}"
                for _, source in sorted(self._sources.items())
                for lines in source.streams.values()
                for line in lines.open_lines()
            ]
        return found[:_MOST_OPEN_LINES]

    def _source(self, worker: int, label: str) -> _Source:
        if worker in self._sources and self._sources[worker].label != label:
            self._end(worker)
        if worker not in self._sources:
            self._sources[worker] = _Source(label, {}, Displays(label, self._add_display, self._change))
        return self._sources[worker]

    def _end(self, worker: int) -> None:
        for lines in self._sources.pop(worker).streams.values():
            lines.end()

    def _add_line(self, label: str, stream: str, line: str) -> None:
        reset = "\x1b[0m" if "\x1b[" in line else ""  # One item's colour must not tint the next one's line.
        text = f"{label} {line}{reset}\n"
        self._add("line", Text(stream, text), max(len(text), _LINE))

    def _add_display(self, display: Display) -> None:
        self._add("display", display, max(display.size(), _DISPLAY))

    def _change(self, display: Display) -> None:
        if display.shown:
            self._changed[display.id] = display

    def _add(self, kind: str, output: Text | Display, cost: float) -> None:
        self.has_item_output |= kind != "notice"
        if kind not in self._throttles:
            self._throttles[kind] = Throttle(_BUDGETS[kind], self._began)
        self._throttles[kind].add(_Entry(next(self._order), output), cost)

    def _gap(self, kind: str, count: int, following: _Entry) -> _Entry:
        """The line that says how much was left out, to go just before `following`."""
        # Only lines of one stream are sure to stay in order on the screen.
        stream = following.output.stream if isinstance(following.output, Text) else self._calm
        return _Entry(following.order - 0.5, Text(stream, f"nbgpu: {counted(count, kind)} left out here\n"))


def fit_line(line: str) -> str:
    """A line of the panel, cut in the middle if it is too long."""
    half = _OPEN_LINE_WIDTH // 2
    return line if len(line) <= _OPEN_LINE_WIDTH else f"{line[:half]}…{line[1 - half :]}"
