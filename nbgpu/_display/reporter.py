"""Everything that the user sees of one call while it runs."""

import itertools
import logging
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any

from nbgpu._display import log_records
from nbgpu._display.brief import brief, brief_error
from nbgpu._display.cell import Cell
from nbgpu._display.formatting import counted
from nbgpu._display.inbox import Display, Inbox, Text
from nbgpu._display.live_panel import QUICK_SECONDS, LivePanel
from nbgpu._display.screens import current_screen
from nbgpu._display.views import Progress

_CHANGES_SECONDS = 0.5  # between two updates of a display
_MOST_STREAM_CHANGES = 10  # in one batch of lines; each change between stdout and stderr costs a message
_MOST_KINDS = 8
_MOST_INDICES = 5


class Reporter:
    """Shows a call's output and progress under the cell, or on the terminal, where it was made.

    The methods that take something only gather it, and suit any thread. `refresh` and `close` show it.

    Args:
        progress: Gives the call's state for the panel. With None, the panel has only the workers' open lines.
        quiet: Show no panel and none of the items' output.
        noun: What one of the call's items is called: "item", "worker" or "call".
        waiting_for: Names the other calls that hold this one up, if there are any.
        held_lines: Gives further lines for the panel, of output that does not come through the reporter.
    """

    def __init__(
        self,
        progress: Callable[[], Progress] | None,
        *,
        quiet: bool = False,
        noun: str = "item",
        waiting_for: Callable[[], str] = str,
        held_lines: Callable[[], list[str]] = list,
    ) -> None:
        now = monotonic()
        self._quiet = quiet
        self.noun = noun
        self._screen = current_screen()
        self._inbox = Inbox(now, self._screen.notice_stream)
        self._panel = LivePanel(self._screen, progress, noun, now, quiet=quiet)
        self._waiting_for, self._held_lines = waiting_for, held_lines
        self._says_wait_at = now + QUICK_SECONDS if quiet or progress is None else math.inf
        self._showing = threading.RLock()
        self._unsent: deque[Text | Display] = deque()  # outlives an interrupted refresh
        self._records: deque[tuple[logging.LogRecord, list[logging.Handler]]] = deque()
        self._changes_at = now + QUICK_SECONDS
        self._closed = False

    def text(self, worker: int, item: int | None, stream: str, text: str) -> None:
        """Take any chunk of a worker's "stdout" or "stderr"."""
        if not self._quiet:
            self._inbox.text(worker, self._label(worker, item), stream, text)

    def rich(self, worker: int, item: int | None, kind: str, content: dict[str, Any]) -> None:
        """Take a "display_data", "update_display_data" or "clear_output" message."""
        if not self._quiet:
            self._inbox.rich(worker, self._label(worker, item), kind, content)

    def log(self, record: logging.LogRecord, handlers: list[logging.Handler]) -> None:
        """Take a log record. Its handlers run in the thread that shows the call, and print to its cell."""
        if handlers:
            self._records.append((record, handlers))
            if self._closed:
                self._hand_over_records()

    def failure(self, item: int, value: object, error: BaseException, *, with_line: bool = True) -> None:
        """Take an item's final failure."""
        if self._quiet and self._panel.first_failure:
            return
        name, text = _failed_name(self.noun, item, value), brief_error(error)
        self._panel.first_failure = self._panel.first_failure or f"{name}: {text}"
        if with_line and not self._quiet:
            self._inbox.say("failure", f"nbgpu: {name} failed: {text}")

    def notice(self, text: str) -> None:
        """Take a routine line from nbgpu itself, which even a quiet call shows."""
        self._inbox.say("notice", f"nbgpu: {text.removeprefix('nbgpu: ')}")

    def warning(self, text: str) -> None:
        """Take a line about something that is amiss, which even a quiet call shows."""
        self._inbox.say("warning", f"nbgpu: {text.removeprefix('nbgpu: ')}")

    def summarize_failures(self, errors: Mapping[int, BaseException], total: int) -> None:
        """Take a summary of the failures. Even a quiet call shows it: it may be the only sign of them."""
        if errors:
            self._inbox.end_lines()
            self.warning(_failure_summary(self.noun, errors, total))

    def refresh(self) -> None:
        """Show what has gathered, and draw the panel if that is due."""
        with self._showing:
            self._hand_over_records()
            now = monotonic()
            if now >= self._says_wait_at and (blocker := self._waiting_for()):
                self._says_wait_at = math.inf
                self.notice(f"waiting for {blocker}.")
            wrote = self._show_output(now)
            if self._closed:
                self._screen.send_held(now, everything=True)
                return
            if now >= self._changes_at:
                self._changes_at = now + _CHANGES_SECONDS
                self._show_changes()
            self._screen.send_held(now, everything=False)
            if self._panel.is_due(now):
                lines = [*self._held_lines(), *self._inbox.open_lines(), *self._screen.held_lines()]
                self._panel.draw(lines, self._waiting_for(), now)
            elif wrote:
                self._panel.restore(now)

    def close(self, outcome: str, *, has_news: bool = False) -> None:
        """Show the rest, and how the call ended: "done", "failed", "interrupted" and so on.

        With `has_news`, even a quick call gets a summary.
        """
        with self._showing:
            self._closed, self._waiting_for, self._held_lines = True, str, list
            if has_news:
                self._panel.force_summary()
            self._hand_over_records()
            self._inbox.end_lines()
            self._show_output(monotonic())
            self._show_changes()
            self._screen.send_held(monotonic(), everything=True)
            self._panel.finish(outcome)

    def reserve_panel(self) -> None:
        """Keep the panel's place, as the caller itself is about to print."""
        with self._showing:
            self._panel.reserve()

    def follow(self) -> None:
        """Draw the panel under the running cell too, which is about to wait for the call."""
        with self._showing:
            if not (self._quiet or self._closed) and isinstance(cell := current_screen(), Cell):
                self._panel.follow(cell)

    def show_panel(self, progress: Callable[[], Progress], outcome: Callable[[], str]) -> bool:
        """Draw the panel under the running cell now, even after the end. False outside a notebook."""
        if not isinstance(cell := current_screen(), Cell):
            return False
        with self._showing:
            if self._closed:
                self._panel.show_summary(cell, progress(), outcome())
            else:
                self._panel.add(cell)
                self.refresh()
        return True

    def drop_table(self) -> None:
        """Take the table of results out of the summary under the running cell, which shows the results."""
        with self._showing:
            if isinstance(cell := current_screen(), Cell):
                self._panel.drop_table(cell.run_id)

    def _label(self, worker: int, item: int | None) -> str:
        return f"[worker {worker}]" if item is None or self.noun != "item" else f"[{self.noun} {item}]"

    def _hand_over_records(self) -> None:
        with self._showing:
            for _ in range(len(self._records)):  # Workers may add them as fast as they are taken.
                log_records.hand_over(*self._records.popleft())

    def _show_output(self, now: float) -> bool:
        if taken := self._inbox.take(now, everything=self._closed):
            self._unsent.extend(_batched(taken))
        wrote = bool(self._unsent)
        if wrote and self._inbox.has_item_output and not self._closed:
            self._panel.reserve()
        while self._unsent:
            output = self._unsent[0]
            if isinstance(output, Text):
                self._screen.write(*output)
            else:
                output.shown = True  # First, so that a change made meanwhile is not missed.
                self._screen.show(output)
            self._unsent.popleft()
        return wrote

    def _show_changes(self) -> None:
        for display in self._inbox.take_changed():
            self._screen.update(display)


def _batched(outputs: list[Text | Display]) -> Iterator[Text | Display]:
    """Join neighbouring lines, so that they take few messages."""
    lines: list[Text] = []
    for output in outputs:
        if isinstance(output, Text):
            lines.append(output)
        else:
            yield from _joined(lines)
            yield output
            lines = []
    yield from _joined(lines)


def _joined(lines: list[Text]) -> Iterator[Text]:
    """Merge each run of lines of one stream. If the streams alternate too often, stdout goes first."""
    if sum(one.stream != other.stream for one, other in itertools.pairwise(lines)) > _MOST_STREAM_CHANGES:
        lines = sorted(lines, key=lambda line: line.stream == "stderr")
    for stream, run in itertools.groupby(lines, key=lambda line: line.stream):
        yield Text(stream, "".join(line.text for line in run))


def _failed_name(noun: str, index: int, value: object) -> str:
    if noun == "item":
        return f"item {index} ({brief(value, 60)})"
    if noun == "call":
        return f"a call with {brief(value, 60)}" if value else "a call"
    return f"{noun} {index}"


def _failure_summary(noun: str, errors: Mapping[int, BaseException], total: int) -> str:
    """One line for each type of exception, the commonest first, with the text of its first case."""
    by_type: defaultdict[type, list[int]] = defaultdict(list)
    for index in sorted(errors):
        by_type[type(errors[index])].append(index)
    kinds = sorted(by_type.values(), key=len, reverse=True)
    lines = [f"nbgpu: {len(errors):,} of {counted(total, noun)} failed:"]
    lines += [f"  {_named(noun, kind)}: {brief_error(errors[kind[0]])}" for kind in kinds[:_MOST_KINDS]]
    if rest := kinds[_MOST_KINDS:]:
        lines.append(f"  and {sum(map(len, rest)):,} more, with {counted(len(rest), 'other type')} of error")
    return "\n".join(lines)


def _named(noun: str, indices: list[int]) -> str:
    shown = ", ".join(map(str, indices[:_MOST_INDICES]))
    more = f" and {len(indices) - _MOST_INDICES:,} more" if len(indices) > _MOST_INDICES else ""
    return f"{noun}{'s' if len(indices) > 1 else ''} {shown}{more}"
