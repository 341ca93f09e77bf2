"""Keeps what a pass has shown from being shown twice, where the pass is discarded and runs again.

The oldest pass is live, and a stream's text cannot be taken back. So its second run leaves out each line and
each log record that the first has shown, and as many displays. What differs between the runs is shown.
"""

import contextlib
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._loops.replay.held_output import STREAMS
from nbgpu._util.log_handlers import is_console
from nbgpu._util.process import current_shell

_MOST_REMEMBERED = 2_000_000  # characters
_DISPLAY = ("display", "")


class Repeats:
    """Follows the output of the pass whose turn it is, in one thread."""

    def __init__(self) -> None:
        self._text: dict[str, list[str]] = {}  # by stream, what this run of the pass has written
        self._room = _MOST_REMEMBERED
        self._shown: Counter[tuple[object, str]] = Counter()  # its displays and log records
        self._hidden = Counter[tuple[object, str]]()  # what earlier runs have shown, and this not yet
        self._partial: dict[str, str] = {}  # by stream, the start of a line that may be hidden
        self._begun: dict[str, str] = {}  # by stream, the last line of the run before

    @property
    def hides(self) -> bool:
        return bool(self._hidden)

    @property
    def is_within_line(self) -> bool:
        return any(not texts[-1].endswith(("\n", "\r")) for texts in self._text.values())

    def next_pass(self) -> None:
        if self._text or self._shown or self._hidden:
            self._text, self._shown, self._hidden, self._room = {}, Counter(), Counter(), _MOST_REMEMBERED

    def next_run(self) -> None:
        """Note that the pass is discarded."""
        hidden = self._hidden + self._shown
        for stream, texts in self._text.items():
            lines = "".join(texts).splitlines(keepends=True)
            hidden.update((stream, line) for line in lines)
            self._begun[stream] = lines[-1]
        self.next_pass()
        self._hidden = hidden

    @contextlib.contextmanager
    def watching(self, *, only_text: bool) -> Iterator[None]:
        """A block in which the pass shows output. Text is cheap to follow, and the rest not quite."""
        with contextlib.ExitStack() as undo:
            for stream in STREAMS:
                _wrap(undo, getattr(sys, stream), "write", self._writer(stream, undo))
            if self._hidden or not only_text:
                _wrap(undo, getattr(current_shell(), "display_pub", None), "publish", self._publish)
                _wrap(undo, logging.Handler, "handle", self._handle)
            yield

    def _writer(self, stream: str, undo: contextlib.ExitStack) -> Callable[..., int]:
        def write(usual: Callable[[str], int], text: str) -> int:
            if type(text) is not str:
                return usual(text)
            if self._room > 0 and text:
                self._room -= len(text)
                self._text.setdefault(stream, []).append(text)
            if not self._hidden:
                return usual(self._partial.pop(stream, "") + text)
            for line in (self._partial.pop(stream, "") + text).splitlines(keepends=True):
                if not line.endswith(("\n", "\r")) and "\r" not in text:
                    self._partial[stream] = line
                elif new := self._new_part(stream, line):
                    usual(new)
            return len(text)

        if self._hidden:
            undo.callback(self._end_line, stream, getattr(sys, stream).write)
        return write

    def _end_line(self, stream: str, write: Callable[[str], int]) -> None:
        if (line := self._partial.pop(stream, "")) and (new := self._new_part(stream, line)):
            write(new)

    def _new_part(self, stream: str, line: str) -> str:
        """What has not been shown of a line. An earlier run may have ended in the middle of it."""
        if self._take((stream, line)):
            return ""
        begun = self._begun.get(stream, "")
        if begun and line.startswith(begun) and self._take((stream, begun)):
            return line.removeprefix(begun)
        return line

    def _publish(self, usual: Callable[..., None], *args: Any, **keywords: Any) -> None:
        if not keywords.get("update"):
            self._shown[_DISPLAY] += 1
            if self._take(_DISPLAY):
                return
        usual(*args, **keywords)

    def _handle(self, usual: Callable[..., Any], handler: logging.Handler, record: logging.LogRecord) -> Any:
        if not is_console(handler):  # which is followed as text
            with contextlib.suppress(Exception):  # The handler is to report a faulty message.
                key = handler, record.getMessage()
                self._shown[key] += len(self._shown) < _MOST_REMEMBERED // 100
                if self._take(key):
                    return False
        return usual(handler, record)

    def _take(self, key: tuple[object, str]) -> bool:
        """Whether this has been shown already. It then counts no more."""
        if not self._hidden[key]:
            return False
        self._hidden[key] -= 1
        if not self._hidden[key]:
            del self._hidden[key]
        return True


def _wrap(undo: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have this thread's calls of a method go through `wrapper`, which is given the method first."""
    own = getattr(owner, "__dict__", None)
    if own is None or not hasattr(owner, name):
        return
    usual, thread, is_own = getattr(owner, name), threading.get_ident(), name in own

    def call(*args: Any, **keywords: Any) -> Any:
        is_followed = threading.get_ident() == thread and own.get(name) is call
        return wrapper(usual, *args, **keywords) if is_followed else usual(*args, **keywords)

    undo.callback(lambda: setattr(owner, name, usual) if is_own else own.pop(name, None))
    setattr(owner, name, call)
