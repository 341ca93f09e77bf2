"""The screen of a script: a terminal, or a log."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from nbgpu._display.brief import shorten
from nbgpu._display.inbox import Display
from nbgpu._display.panel import Panel

_ERASE_DOWN = "\r\x1b[J"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Terminal:
    """A `Screen` on the standard streams. A terminal's panel is redrawn; a log gets a line now and then."""

    notice_stream = "stderr"  # A program's stdout is its own.

    def __init__(self, capture: Any = None) -> None:
        self._capture = capture  # the display publisher of `%%capture`
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._drawn = False
        self._next_line_at = 0.0
        self._pause = 5.0

    def write(self, stream: str, text: str) -> None:
        write_to(self._streams["stderr"], self._erase())
        write_to(self._streams[stream], text)

    def show(self, display: Display) -> None:
        if self._capture is None:
            self.update(display)
        else:
            self._capture.publish(**display.content, transient={"display_id": display.id})

    def update(self, display: Display) -> None:
        if text := str(display.content["data"].get("text/plain", "")):
            self.write("stdout", "".join(f"{display.label} {line}\n" for line in text.splitlines()))

    def send_held(self, now: float, *, everything: bool) -> None:
        """A terminal holds nothing back."""

    def held_lines(self) -> list[str]:
        return []

    def reserve(self) -> None:
        """The panel follows the output here, and needs no place."""

    def draw(self, panel: Panel, now: float) -> None:
        if self._can_redraw():
            write_to(self._streams["stderr"], _drawing(panel.lines) if panel.lines else self._erase())
            self._drawn = bool(panel.lines)
        elif panel.lines and now >= self._next_line_at:
            self._next_line_at, self._pause = now + self._pause, min(2 * self._pause, 300)
            self.write("stderr", panel.lines[0] + "\n")

    def finish(self, panel: Panel) -> None:
        self.write("stderr", f"nbgpu: {panel.text}\n" if panel.text else "")

    def _erase(self) -> str:
        """The codes that erase the panel, if one is drawn. It then counts as erased."""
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
    """The codes that draw these lines from the cursor's row down, and return to that row.

    Erasing then never moves up, where it could meet a line that the program has printed meanwhile.
    """
    columns, rows = shutil.get_terminal_size()
    first, *rest = (shorten(line, columns - 2) for line in lines[: max(rows - 2, 1)])
    below = "".join(f"\n{line}" for line in rest) + f"\x1b[{len(rest)}A\r" if rest else ""
    return f"{_ERASE_DOWN}{_NO_WRAP}{below}{first} {_WRAP}"


def write_to(file: TextIO | None, text: str) -> None:
    """Write and flush. A stream that is closed, missing or not Unicode is no reason to fail a call."""
    if file is not None:
        encoding = getattr(file, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            if text:
                file.write(text.encode(encoding, errors="replace").decode(encoding))
            file.flush()
