"""The screen of a notebook's cell. It makes few outputs, since JupyterLab hides all after the 50th.

Each display is an output, and so is each stretch of one stream. The first ones are shown as they come. After
them, displays share galleries, and stderr is shown in blocks, at longer and longer intervals.
"""

import re
from typing import Any

from nbgpu._display.gallery import Gallery, fits_gallery
from nbgpu._display.inbox import Display, fit_line
from nbgpu._display.iopub import CellSender, text_and_html
from nbgpu._display.panel import Panel

_FREE_OUTPUTS = 16
_FIRST_PAUSE = 2.0  # seconds before the first block of stderr
_PAUSE_GROWTH = 3
_MOST_HELD = 500_000  # characters
_HELD_LINES_SHOWN = 3
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Cell:
    """A `Screen` for one call, under the run of a cell in which this object was made."""

    _left_empty_in: str | None = None  # the run of a cell in which a reserved place has not been filled
    _spare: tuple[str | None, Display] | None = None  # a run of a cell, and an empty place that no call has

    def __init__(self, publisher: Any) -> None:
        self._sender = sender = CellSender(publisher)
        self.run_id = sender.run_id
        self.notice_stream = (
            "stderr" if sender.is_redirected("stdout") or sender.is_redirected("stderr") else "stdout"
        )
        self._panel: Display | None = None
        self._outputs = 0
        self._last_stream: str | None = None  # of the last output, which more of that stream would join
        self._galleries: list[Gallery] = []
        self._held = ""
        self._held_since: float | None = None
        self._pause = _FIRST_PAUSE

    def write(self, stream: str, text: str) -> None:
        would_add_output = stream != self._last_stream and not self._sender.is_redirected(stream)
        if stream == "stderr" and (self._held or (would_add_output and self._is_crowded())):
            self._held += text
        else:
            self._write(stream, text)

    def show(self, display: Display) -> None:
        if not (self._is_crowded() and fits_gallery(display)):
            self._show_alone(display)
            return
        if not self._galleries or self._galleries[-1].is_full():
            self._galleries.append(Gallery())
        self._galleries[-1].add(display)

    def update(self, display: Display) -> None:
        gallery = next((gallery for gallery in self._galleries if display in gallery), None)
        if gallery is None:
            self._sender.update(display)
        elif fits_gallery(display):
            gallery.add(display)
        else:
            gallery.remove(display)
            self._show_alone(display)

    def send_held(self, now: float, *, everything: bool) -> None:
        for gallery in self._galleries:
            if forms := gallery.take_drawing(now, at_once=everything):
                gallery.display.content = text_and_html(*forms)
                self._put(gallery.display)
        if everything:  # The call's handle may live on.
            self._galleries.clear()
        if not self._held:
            return
        self._held_since = now if self._held_since is None else self._held_since
        if everything or now >= self._held_since + self._pause or len(self._held) > _MOST_HELD:
            self._write("stderr", self._held)
            self._held, self._held_since = "", None
            self._pause *= _PAUSE_GROWTH

    def held_lines(self) -> list[str]:
        lines = self._held.rsplit("\n", _HELD_LINES_SHOWN + 1)[-_HELD_LINES_SHOWN - 1 : -1]
        return [fit_line(_COLOUR.sub("", line)) for line in lines]

    def reserve(self) -> None:
        self._take_spare()
        # A quick call leaves its place empty. A loop of such calls must not leave one each.
        if self._panel is None and Cell._left_empty_in != self.run_id:
            Cell._left_empty_in = self.run_id
            self._panel = Display("", text_and_html("", ""))
            self._put(self._panel)

    def reserve_for_next(self) -> None:
        """Keep a place for the panel of the next call under this cell, above what comes meanwhile."""
        self.reserve()
        self.leave_place()

    def draw(self, panel: Panel, now: float) -> None:
        self._take_spare()
        content = text_and_html(panel.text and f"{panel.text}\n", panel.html)
        if self._panel is None:
            if panel.text:
                self._panel = Display("", content)
                self._put(self._panel)
        elif content != self._panel.content:
            if not self._panel.size() and Cell._left_empty_in == self.run_id:
                Cell._left_empty_in = None
            self._panel.content = content
            self._put(self._panel)

    def finish(self, panel: Panel) -> None:
        self.draw(panel, 0)

    def _take_spare(self) -> None:
        if self._panel is None and Cell._spare is not None and Cell._spare[0] == self.run_id:
            self._panel, Cell._spare = Cell._spare[1], None

    def leave_place(self) -> None:
        """Let the next call under this cell have the panel's place, which is empty."""
        if self._panel is not None:
            Cell._spare, self._panel = (self.run_id, self._panel), None

    def _is_crowded(self) -> bool:
        """Whether the call has made so many outputs that further ones must be gathered."""
        return self._outputs >= _FREE_OUTPUTS

    def _write(self, stream: str, text: str) -> None:
        self._sender.write(stream, text)
        if stream != self._last_stream and not self._sender.is_redirected(stream):
            self._outputs, self._last_stream = self._outputs + 1, stream

    def _show_alone(self, display: Display) -> None:
        self._write("stdout", display.label + "\n")
        self._add(display)

    def _put(self, display: Display) -> None:
        """Show a display of nbgpu's own, or update it."""
        if display.shown:
            self._sender.update(display)
        else:
            self._add(display)
            display.shown = True

    def _add(self, display: Display) -> None:
        self._sender.show(display)
        self._outputs, self._last_stream = self._outputs + 1, None
