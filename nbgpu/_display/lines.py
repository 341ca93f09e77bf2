"""Turns the raw text of one stream into finished lines, and the lines that are still being drawn."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_HEAD, _TAIL = 8000, 2000  # the characters of an overlong line that are kept
_MOST_ROWS = 24
_SETTLE_SECONDS = 0.5

_CONTROL = re.compile(r"([\n\r\b]|\x1b\[[0-9;?]{0,40}[@-ln-~])")  # all but colours, which end in "m"
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[[0-9;?]{0,40})?\Z")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_END_OF_BAR = re.compile(r"([\]%|]|\d/\d+)\Z")  # A warning that was written onto a bar's row ends otherwise.


@dataclass(slots=True)
class _Row:
    """One row of the emulated terminal. `redrawn` means that it was overwritten, as a progress bar's is."""

    text: str = ""
    cut: int = 0  # characters missing after the first _HEAD
    redrawn: bool = False
    left_at: float | None = None  # when the cursor was first seen below this row

    def add(self, text: str) -> None:
        self.text += text
        if (excess := len(self.text) - _HEAD - _TAIL) > 0:
            self.cut += excess
            self.text = self.text[:_HEAD] + self.text[-_TAIL:]

    def __str__(self) -> str:
        text = self.text.rstrip() if self.redrawn else self.text
        if not self.cut:
            return text
        return f"{text[:_HEAD]} [nbgpu: {self.cut:,} characters left out] {text[_HEAD:]}"


class Lines:
    """As much of a terminal as progress bars need.

    An ordinary line is finished by its newline. A redrawn or blank one is held back for a moment, because
    tqdm also writes newlines to reach a nested bar, and then moves the cursor up again. A finished bar goes
    to `finished_bar`, if that is given.
    """

    def __init__(
        self, finished: Callable[[str], None], finished_bar: Callable[[str], None] | None = None
    ) -> None:
        self._finished = finished
        self._finished_bar = finished_bar or finished
        self._rows = [_Row()]
        self._cursor = 0
        self._overwrite = False  # whether the next text replaces the cursor's row
        self._after_newline = False
        self._nested = False  # whether the cursor has ever moved up
        self._unfinished_escape = ""

    def write(self, text: str) -> None:
        text, self._unfinished_escape = self._unfinished_escape + text, ""
        if escape := _UNFINISHED_ESCAPE.search(text, max(len(text) - 50, 0)):
            text, self._unfinished_escape = text[: escape.start()], escape.group()
        for position, part in enumerate(_CONTROL.split(text)):
            if position % 2:
                self._control(part)
            elif part:
                self._draw(part)

    @property
    def is_idle(self) -> bool:
        """Whether all that has been written is finished."""
        return len(self._rows) == 1 and not (self._rows[0].text or self._overwrite or self._unfinished_escape)

    def open_lines(self) -> list[str]:
        """What is not finished yet, without colours."""
        return [text for row in self._rows if (text := _COLOUR.sub("", str(row)).rstrip())]

    def settle(self, now: float) -> None:
        """Finish the rows that the cursor has stayed below for a while."""
        for row in self._rows[: self._cursor]:
            row.left_at = now if row.left_at is None else row.left_at
        while self._cursor and (left := self._rows[0].left_at) is not None and now - left >= _SETTLE_SECONDS:
            self._finish(1)

    def catch_up(self) -> None:
        """Finish the rows above the cursor early, so that they come before some later output."""
        if not self._nested:
            self._finish(self._cursor)

    def end(self) -> None:
        """Finish all rows, as no more text will come."""
        if self._after_newline:  # What lies under a closed bar is only its own stale copy.
            del self._rows[self._cursor :]
        while self._rows and len(self._rows) > self._cursor and not self._rows[-1].text:
            self._rows.pop()
        self._finish(len(self._rows))

    def _draw(self, text: str) -> None:
        if self._overwrite:
            self._rows[self._cursor] = _Row(redrawn=True)
        self._rows[self._cursor].add(text)
        self._overwrite = self._after_newline = False

    def _control(self, control: str) -> None:
        row = self._rows[self._cursor]
        if control == "\n":
            self._newline()
        elif control == "\r" or control[-1] == "G":
            self._overwrite = True
        elif control == "\b":
            row.text = row.text[:-1]
        elif control[-1] in "AF":
            self._up(int(control[2:-1]) if control[2:-1].isdigit() else 1)
        elif control[-1] == "K" and (self._overwrite or control[2] == "2"):
            self._rows[self._cursor] = _Row(redrawn=True)

    def _newline(self) -> None:
        row = self._rows[self._cursor]
        self._cursor += 1
        if self._cursor == len(self._rows):
            self._rows.append(_Row())
        if row.text and not row.redrawn:
            self._finish(self._cursor)
        elif self._cursor > _MOST_ROWS:
            self._finish(1)
        self._overwrite = bool(self._rows[self._cursor].text)
        self._after_newline = True

    def _up(self, rows: int) -> None:
        self._cursor = max(self._cursor - rows, 0)
        for row in self._rows[self._cursor :]:
            row.left_at = None
        self._nested = self._overwrite = True
        self._after_newline = False

    def _finish(self, count: int) -> None:
        """Hand the first `count` rows to the callbacks, and forget them."""
        rows, self._rows = self._rows[:count], self._rows[count:]
        self._cursor = max(self._cursor - count, 0)
        for row in rows:
            text = str(row)
            if row.redrawn and _END_OF_BAR.search(_COLOUR.sub("", text)):
                self._finished_bar(text)
            elif text or not (row.redrawn or self._nested):  # A bar that wiped itself leaves nothing.
                self._finished(text)
