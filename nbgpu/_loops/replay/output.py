"""Shows the output of a loop's passes as the plain loop would: in their order, and each among its steps'.

    for k in range(3):
        print("fold", k)            # the worker prints this,
        scores.append(train(k))
        print(max(scores))          # the notebook this, at the pass's turn,
        plot(k)                     # and the worker this

Each pass's output is held as it arrives. The oldest pass's is shown at once, up to its first step that may
print too. The worker marks each such step in its output, and the replay shows what lies between the marks.
All goes to the notebook's own streams, publisher and log handlers, as if the code had run there.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from nbgpu._display import iopub, log_records
from nbgpu._display.inbox import fit_line
from nbgpu._display.terminal import write_to
from nbgpu._loops.records import FIRST_WARNING
from nbgpu._loops.replay.held_output import LOG, STREAMS, HeldOutput, Piece
from nbgpu._loops.replay.repeats import Repeats
from nbgpu._protocol import messages as m
from nbgpu._protocol.logged import Logged
from nbgpu._util.log_handlers import is_console
from nbgpu._util.process import current_shell

_LIVE_AFTER = 0.3  # seconds; a quicker pass is shown only once it is known to count
_KERNELS_PAUSE = 0.2  # seconds, after which a kernel sends what a stream has gathered
_MOST_LINES = 32


class LoopOutput:
    """The `OutputHolder` of a loop's calls. `held` has the output of passes that an earlier run has finished.

    The workers' threads add to it. Only the thread of the cell shows it.
    """

    def __init__(self, held: dict[int, HeldOutput], *, is_quiet: bool) -> None:
        self.repeats = Repeats()
        self.before_showing: Callable[[], None] = lambda: None
        self._held, self._is_quiet = held, is_quiet
        self._live: int | None = None
        self._previous = Piece(0, 0.0, "", None)
        self._warnings: set[str] = set()  # the texts that passes have announced as first warnings
        self._left_out = ""  # such a text, which is about to come again

    def take_text(self, index: int, stream: str, text: str) -> None:
        if not self._is_quiet:
            self._of(index).write(stream, text)

    def take_message(self, index: int, message: m.Rich | m.Mark | Logged) -> None:
        if isinstance(message, m.Mark):
            self._of(index).mark(message.stamp)
        elif isinstance(message, Logged):
            self._of(index).add(LOG, message)
        elif not self._is_quiet:
            self._of(index).add(message.kind, message.content)

    def latest_lines(self, running: Iterable[int]) -> list[str]:
        found = ((index, self._held.get(index)) for index in sorted(running))
        return [
            fit_line(f"item {index}: {line}")
            for index, held in found
            for line in (held.latest_lines(is_live=index == self._live) if held else ())
        ][:_MOST_LINES]

    def size_of(self, index: int) -> int:
        return self._held[index].size if index in self._held else 0

    def forget(self, index: int) -> None:
        """Drop what a pass has not shown, as it is over or is to run anew."""
        self._held.pop(index, None)

    def keep_only(self, indices: Iterable[int]) -> None:
        for index in self._held.keys() - indices:
            del self._held[index]

    def show_live(self, index: int) -> None:
        """Show what the oldest pass has written so far."""
        held, self._live = self._held.get(index), index
        if held is not None and monotonic() > held.began + _LIVE_AFTER:
            self._show(held, 0, monotonic() + _KERNELS_PAUSE)

    def show(self, index: int, stamp: float = math.inf) -> None:
        """Show what a pass that has ended has written before so many events."""
        if (held := self._held.get(index)) is not None:
            held.end()
            self._show(held, stamp, math.inf)

    def withdraw(self, index: int) -> None:
        """Note that the oldest pass is to run again. If it has shown a part of a line, show the rest."""
        with self.repeats.watching(only_text=True):
            while self.repeats.is_within_line and (held := self._held.get(index)):
                if (piece := held.take(0)) is None or piece.kind not in STREAMS:
                    break
                self._show_piece(piece)
        self.repeats.next_run()

    def _of(self, index: int) -> HeldOutput:
        return self._held.get(index) or self._held.setdefault(index, HeldOutput())

    def _show(self, held: HeldOutput, stamp: float, deadline: float) -> None:
        with contextlib.ExitStack() as stack:
            watched: set[bool] = set()
            while monotonic() < deadline and (piece := held.take(stamp)):
                if piece.kind != LOG:
                    self.before_showing()
                is_text = piece.kind in STREAMS
                if is_text not in watched:
                    watched.add(is_text)
                    stack.enter_context(self.repeats.watching(only_text=is_text))
                self._show_piece(piece)

    def _show_piece(self, piece: Piece) -> None:
        _, time, kind, content = piece
        if kind == FIRST_WARNING:
            self._left_out = content["text"] if content["text"] in self._warnings else ""
            return self._warnings.add(content["text"])
        if kind == "stderr" and self._left_out:
            content, self._left_out = content.removeprefix(self._left_out), ""
        previous, self._previous = self._previous, piece._replace(content=None)
        if kind == LOG:
            record = content.record()
            handlers = log_records.handlers_for(record, content.loggers)
            return log_records.hand_over(record, [each for each in handlers if not is_console(each)])
        if kind not in STREAMS:
            return _publish(kind, content)
        if previous.kind in STREAMS and previous.kind != kind and abs(time - previous.time) > _KERNELS_PAUSE:
            iopub.pace(messages=1)
            write_to(getattr(sys, previous.kind), "")  # The kernel keeps no order between its streams.
        iopub.pace(characters=len(content))
        with contextlib.suppress(UnicodeError, ValueError):  # The cell has redirected it, to a lesser file.
            getattr(sys, kind).write(content)
        return None


def _publish(kind: str, content: dict[str, Any]) -> None:
    shell: Any = current_shell()
    iopub.pace(messages=2)  # The streams are flushed first.
    if kind == "clear_output":
        return shell.display_pub.clear_output(content["wait"])  # type: ignore[no-any-return]
    options = {"transient": content["transient"]} if content["transient"] else {}
    options |= {"update": True} if kind == "update_display_data" else {}
    return shell.display_pub.publish(data=content["data"], metadata=content["metadata"], **options)  # type: ignore[no-any-return]
