"""Keeps a call's panel up to date: when it is drawn, with what, and under which cells.

The panel belongs under the cell that made the call. A background call outlives that cell, so a later cell
that waits for it or shows it gets a copy. Drawings come less often as the call grows old, and as they grow
large or slow.
"""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nbgpu._display import panel
from nbgpu._display.cell import Cell
from nbgpu._display.formatting import muted
from nbgpu._display.panel import Extras, Panel
from nbgpu._display.screens import Screen
from nbgpu._display.views import Progress, ResultRows
from nbgpu._util.errors import type_and_text

if TYPE_CHECKING:
    from nbgpu._display.curves import Curves

QUICK_SECONDS = 1.0  # a shorter call shows no panel
WITHDRAWN = "withdrawn"  # the outcome of a call whose work goes on in another way. It leaves no summary.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 2.0  # seconds between drawings, at first and after some minutes
_BYTES_PER_SECOND = 40_000
_SHARE_OF_TIME = 0.1  # the most that drawing may take
_MOST_COPIES = 3  # under other cells. An older one stays as it was last drawn.


class LivePanel:
    """The panel of one call. One thread at a time uses it."""

    def __init__(
        self, screen: Screen, progress: Callable[[], Progress] | None, noun: str, now: float, *, quiet: bool
    ) -> None:
        self.first_failure = ""
        self._own = None if quiet else screen
        self._copies: dict[str | None, Cell] = {}  # by the run of their cell
        self._progress = progress
        self._noun = noun
        self._began = now
        self._due_at = now + QUICK_SECONDS
        self._latest = Panel()
        self._drawn_on: list[Screen] = []
        self._without_table: dict[str | None, tuple[Cell, Panel]] = {}  # its summary, by the run of the cell
        self._bar_rows = 0
        self._curves: Curves | None = None

    def reserve(self) -> None:
        """Keep its place above the output that is about to be shown."""
        if self._own is not None and self._progress is not None:
            self._own.reserve()

    def force_summary(self) -> None:
        """Have the summary shown, however quick the call was."""
        if self._own is not None and self._progress is not None and self._own not in self._drawn_on:
            self._own.reserve()
            self._drawn_on.append(self._own)

    def follow(self, cell: Cell) -> None:
        """Draw under that cell too from now on, unless the panel is there."""
        if not self._is_own(cell) and cell.run_id not in self._copies:
            self._add_copy(cell)

    def add(self, cell: Cell) -> None:
        """Draw under that cell at once. It may have cleared a panel that it had."""
        if not self._is_own(cell) or self._own in self._drawn_on:
            self._add_copy(cell)
        self._due_at = 0.0

    def is_due(self, now: float) -> bool:
        return now >= self._due_at and bool(self._screens())

    def draw(self, open_lines: Sequence[str], waiting_for: str, now: float) -> None:
        """Draw the panel on all its screens, and choose when the next drawing is due."""
        started = time.thread_time()
        progress = self._progress() if self._progress else None
        if open_lines:  # Where one worker has a bar, the others will soon have theirs.
            busy = sum(worker.state == "busy" for worker in progress.workers[:8]) if progress else 0
            self._bar_rows = max(self._bar_rows, len(open_lines), busy)
        extras = self._extras(progress, self._screens(), live=True)._replace(
            waiting_for=waiting_for, drawn_at=time.strftime("%d %b %H:%M:%S %Z"), bar_rows=self._bar_rows
        )
        self._latest = panel.running(progress, open_lines, self._noun, extras)
        self._drawn_on = self._screens()
        for screen in self._drawn_on:
            screen.draw(self._latest, now)
        size = (len(self._latest.html) + len(self._latest.text)) * len(self._drawn_on)
        by_age = min(max((now - self._began) / 120, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        by_cost = (time.thread_time() - started) / _SHARE_OF_TIME
        self._due_at = now + max(by_age, by_cost, size / _BYTES_PER_SECOND)

    def restore(self, now: float) -> None:
        """Draw the last panel again, since on a terminal new output erases it."""
        if self._own is not None and self._own in self._drawn_on:
            self._own.draw(self._latest, now)

    def finish(self, outcome: str) -> None:
        """Replace it with the summary, wherever it was drawn."""
        screens, read_progress = self._drawn_on, self._progress
        self._progress, self._drawn_on, self._copies, self._latest = None, [], {}, Panel()
        last = Panel()
        if screens and read_progress is not None and outcome != WITHDRAWN:
            progress = read_progress()
            extras = self._extras(progress, screens, live=False)
            last = panel.summary(progress, outcome, self._noun, extras)
            if extras.table.text:
                shorter = panel.summary(progress, outcome, self._noun, extras._replace(table=Panel()))
                self._without_table = {
                    each.run_id: (each, shorter) for each in screens if isinstance(each, Cell)
                }
        for screen in screens:
            screen.finish(last)
        if outcome == WITHDRAWN and isinstance(self._own, Cell):
            self._own.leave_place()
        self._curves = None

    def show_summary(self, cell: Cell, progress: Progress, outcome: str) -> None:
        """Draw the summary of a call that has ended under one more cell."""
        cell.finish(panel.summary(progress, outcome, self._noun, self._extras(progress, [cell], live=False)))

    def drop_table(self, run_id: str | None) -> None:
        """Take the table of results out of the summary under that run of a cell."""
        if run_id in self._without_table:
            cell, shorter = self._without_table.pop(run_id)
            cell.finish(shorter)

    def _extras(self, progress: Progress | None, screens: Sequence[Screen], *, live: bool) -> Extras:
        extras = Extras(self.first_failure)
        if progress is None or (result_rows := progress.result_rows) is None or self._noun != "item":
            return extras
        is_in_notebook = any(isinstance(screen, Cell) for screen in screens)
        if not (is_in_notebook or result_rows.histories):  # A script's log is no place for its values.
            return extras
        try:
            curves, table = self._curves_and_table(result_rows, live)
        except Exception as error:  # It reads the user's objects as they change. That must not end the call.
            text = f"The trials cannot be shown: {type_and_text(error)}"
            return extras._replace(table=Panel(muted(text), text))
        return extras._replace(curves=curves, table=table)

    def _curves_and_table(self, result_rows: ResultRows, live: bool) -> tuple[Panel, Panel]:
        # These import numpy, which `import nbgpu` does not.
        from nbgpu._display.curves import Curves
        from nbgpu._display.results_table import has_content, table_html, table_text

        self._curves = self._curves or Curves()
        lines = self._curves.text(result_rows)
        curves = Panel(self._curves.html(result_rows), "\n".join(lines), lines)
        if not has_content(result_rows, live):
            return curves, Panel()
        return curves, Panel(table_html(result_rows, live), table_text(result_rows, live))

    def _is_own(self, cell: Cell) -> bool:
        return isinstance(self._own, Cell) and self._own.run_id == cell.run_id

    def _add_copy(self, cell: Cell) -> None:
        self._copies = dict([*self._copies.items(), (cell.run_id, cell)][-_MOST_COPIES:])

    def _screens(self) -> list[Screen]:
        return [*([] if self._own is None else [self._own]), *self._copies.values()]
