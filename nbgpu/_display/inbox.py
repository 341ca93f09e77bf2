"""Gathers what workers say, from any thread and in bounded memory, until it is shown."""

import itertools
import threading
from functools import partial
from typing import Any, NamedTuple

from nbgpu._display.backlog import Backlog, Budget
from nbgpu._display.displays import Display, Displays
from nbgpu._display.layout import counted
from nbgpu._display.lines import Lines

_LINE = 100  # the least that a line costs, in characters
_DISPLAY = 50_000  # the least that a display costs, in bytes
_BUDGETS = {
    "line": Budget(burst=2000 * _LINE, per_second=50 * _LINE, tail=200 * _LINE),
    "display": Budget(burst=300 * _DISPLAY, per_second=2 * _DISPLAY, tail=10 * _DISPLAY),
    "failure": Budget(burst=10, per_second=0.1, tail=2),
    "notice": Budget(burst=100, per_second=1, tail=20),
}
_MOST_OPEN_LINES = 32
_OPEN_LINE_WIDTH = 160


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
    def __init__(self, now: float) -> None:
        self._lock = threading.RLock()
        self._began = now
        self._order = itertools.count()
        self._backlogs: dict[str, Backlog[_Entry]] = {}
        self._sources: dict[int, _Source] = {}
        self._changed: dict[str, Display] = {}

    def text(self, worker: int, label: str, stream: str, text: str) -> None:
        with self._lock:
            streams = self._source(worker, label).streams
            if stream not in streams:
                streams[stream] = Lines(partial(self._add_line, label, stream))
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
        """Queue nbgpu's own words: a "failure" or a "notice"."""
        with self._lock:
            self._add(kind, Text("stderr", text + "\n"), 1)

    def end_lines(self) -> None:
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
            for kind, backlog in self._backlogs.items():
                head, left_out, tail = backlog.take(now, everything=everything)
                entries += [*head, _gap(kind, left_out, tail[0]), *tail] if left_out else head + tail
        return [entry.output for entry in sorted(entries, key=lambda entry: entry.order)]

    def take_changed(self) -> list[Display]:
        """The displays on the screen that have new content."""
        with self._lock:
            changed, self._changed = self._changed, {}
        return list(changed.values())

    def open_lines(self) -> list[str]:
        with self._lock:
            found = [
                f"{source.label} {_ends(line)}"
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
        if kind not in self._backlogs:
            self._backlogs[kind] = Backlog(_BUDGETS[kind], self._began)
        self._backlogs[kind].add(_Entry(next(self._order), output), cost)


def _gap(kind: str, count: int, following: _Entry) -> _Entry:
    # Only lines of one stream are sure to stay in order on the screen.
    stream = following.output.stream if isinstance(following.output, Text) else "stderr"
    return _Entry(following.order - 0.5, Text(stream, f"nbgpu: {counted(count, kind)} left out here\n"))


def _ends(line: str) -> str:
    half = _OPEN_LINE_WIDTH // 2
    return line if len(line) <= _OPEN_LINE_WIDTH else f"{line[:half]}…{line[1 - half :]}"
