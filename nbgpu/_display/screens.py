"""Where a call's output goes: under a notebook's cell, or to a terminal or a log."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol, TextIO

from nbgpu._display.brief import shorten
from nbgpu._display.inbox import Display
from nbgpu._display.panel import Panel
from nbgpu._util.process import current_shell

_ERASE_DOWN = "\r\x1b[J"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Screen(Protocol):
    def write(self, stream: str, text: str) -> None:
        """Add whole lines."""

    def show(self, display: Display) -> None:
        """Add a display."""

    def update(self, display: Display) -> None:
        """Give a display that was shown its new content."""

    def draw(self, panel: Panel, now: float) -> None:
        """Show the panel, in place of the last one."""

    def finish(self, panel: Panel) -> None:
        """Replace the panel for good."""


def current_screen() -> Screen:
    """The screen of the code that is running now. It stays the same when other cells run later."""
    publisher = getattr(current_shell(), "display_pub", None)
    if getattr(publisher, "session", None) is not None:
        return Cell(publisher)
    return Terminal(publisher if hasattr(publisher, "outputs") else None)


class _RateLimit:
    """Keeps all calls together under a limit of Jupyter's server, which drops what exceeds it."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._paid_until = 0.0
        self._lock = threading.Lock()

    def spend(self, amount: float) -> None:
        now = time.monotonic()
        with self._lock:
            self._paid_until = max(self._paid_until, now) + amount / self._per_second
            wait = self._paid_until - now - 1  # One second's worth may go at once.
        if wait > 0:
            time.sleep(wait)


# The server allows 1000 messages and 1 MB of stream text a second, as a mean over three seconds.
_messages = _RateLimit(600)
_stream_bytes = _RateLimit(600_000)
_MOST_CHARACTERS = 50_000  # in one message; as JSON, a character takes up to six bytes


class Cell:
    """One cell of a notebook. Messages are sent by hand, as `print` and `display` follow the running cell."""

    def __init__(self, publisher: Any) -> None:
        self._publisher = publisher
        self._parent = publisher.parent_header
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._panel: Display | None = None

    def write(self, stream: str, text: str) -> None:
        file = self._streams[stream]
        if not isinstance(file, sys.modules["ipykernel.iostream"].OutStream):  # The user redirected it.
            _write(file, text)
            return
        text = text.encode(errors="replace").decode()
        for start in range(0, len(text), _MOST_CHARACTERS):
            part = text[start : start + _MOST_CHARACTERS]
            _stream_bytes.spend(len(json.dumps(part, ensure_ascii=False).encode()))
            self._send("stream", {"name": stream, "text": part})

    def show(self, display: Display) -> None:
        self.write("stdout", display.label + "\n")
        self._send_display("display_data", display)

    def update(self, display: Display) -> None:
        self._send_display("update_display_data", display)

    def draw(self, panel: Panel, now: float) -> None:
        forms = {"text/plain": panel.text, "text/html": panel.html}
        data = {mime: text.encode(errors="replace").decode() for mime, text in forms.items()}
        content = {"data": data, "metadata": {}}
        if self._panel is None:
            if panel.text:
                display = Display("", content)
                self._send_display("display_data", display)
                self._panel = display
        elif content != self._panel.content:
            self._panel.content = content
            self.update(self._panel)

    def finish(self, panel: Panel) -> None:
        self.draw(panel, 0)

    def _send_display(self, kind: str, display: Display) -> None:
        self._send(kind, {**display.content, "transient": {"display_id": display.id}})

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        for file in self._streams.values():  # What the cell itself has printed comes first.
            _write(file, "")
        _messages.spend(1)
        publisher = self._publisher
        publisher.session.send(publisher.pub_socket, kind, content, parent=self._parent, ident=kind.encode())


class Terminal:
    """The standard streams. On a terminal the panel is redrawn; a log gets a line now and then."""

    def __init__(self, capture: Any = None) -> None:
        self._capture = capture  # the display publisher of `%%capture`
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._drawn = False
        self._next_line_at = 0.0
        self._pause = 5.0

    def write(self, stream: str, text: str) -> None:
        _write(self._streams["stderr"], self._erase())
        _write(self._streams[stream], text)

    def show(self, display: Display) -> None:
        if self._capture is None:
            self.update(display)
        else:
            self._capture.publish(**display.content, transient={"display_id": display.id})

    def update(self, display: Display) -> None:
        if text := str(display.content["data"].get("text/plain", "")):
            self.write("stdout", "".join(f"{display.label} {line}\n" for line in text.splitlines()))

    def draw(self, panel: Panel, now: float) -> None:
        if self._can_redraw():
            _write(self._streams["stderr"], _drawing(panel.lines) if panel.lines else self._erase())
            self._drawn = bool(panel.lines)
        elif panel.lines and now >= self._next_line_at:
            self._next_line_at, self._pause = now + self._pause, min(2 * self._pause, 300)
            self.write("stderr", panel.lines[0] + "\n")

    def finish(self, panel: Panel) -> None:
        self.write("stderr", f"nbgpu: {panel.text}\n" if panel.text else "")

    def _erase(self) -> str:
        drawn, self._drawn = self._drawn, False
        return _ERASE_DOWN if drawn and self._can_redraw() else ""

    def _can_redraw(self) -> bool:
        file = self._streams["stderr"]
        if file is not sys.stderr:  # IPython swaps it while its prompt has the terminal.
            return False
        if os.environ.get("TERM") == "dumb" or (os.name == "nt" and "WT_SESSION" not in os.environ):
            return False
        with contextlib.suppress(AttributeError, ValueError):
            return file.isatty()
        return False


def _drawing(lines: Sequence[str]) -> str:
    """Draw from the cursor's row down, and return to that row.

    Erasing then never moves up, where it could meet a line that the program has printed meanwhile.
    """
    columns, rows = shutil.get_terminal_size()
    first, *rest = (shorten(line, columns - 2) for line in lines[: max(rows - 2, 1)])
    below = "".join(f"\n{line}" for line in rest) + f"\x1b[{len(rest)}A\r" if rest else ""
    return f"{_ERASE_DOWN}{_NO_WRAP}{below}{first} {_WRAP}"


def _write(file: TextIO | None, text: str) -> None:
    """Write and flush. A stream that is closed, missing or not Unicode is no reason to fail a call."""
    if file is not None:
        encoding = getattr(file, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            if text:
                file.write(text.encode(encoding, errors="replace").decode(encoding))
            file.flush()
