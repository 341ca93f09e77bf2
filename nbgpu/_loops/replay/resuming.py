"""Ties the loops of a running cell to those of the run that it goes on from.

`history.py` finds that run. For each loop, `progress.py` then decides what is left to do, and `tape.py` has
the items that its input no longer gives.
"""

import ast
import traceback
from collections.abc import Callable
from typing import Any

from nbgpu._calls.options import Options
from nbgpu._calls.resume import no_items_left
from nbgpu._calls.sources import Sources
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LoopCell
from nbgpu._loops.replay import history
from nbgpu._loops.replay.history import CellText, LoopKey, body_text
from nbgpu._loops.replay.left_files import Copies
from nbgpu._loops.replay.leftovers import copy_files
from nbgpu._loops.replay.progress import NO_SKIPPING, LoopProgress, cannot_go_on_plainly, was_plain
from nbgpu._loops.replay.tape import Tape
from nbgpu._util.errors import Error


class Resumption:
    """The `loops` that one run of a cell has mapped, and what it has of an earlier run. That may be nothing.

    Args:
        cell: The cell, which is about to run.
        cell_id: The front end's id of it, if there is one.
        namespace: The notebook's variables.
        named: What the name of `-o` holds.
        options: Those on its line.
        tell: Says a line, unless it has been said.
    """

    def __init__(
        self,
        cell: LoopCell,
        cell_id: str | None,
        namespace: dict[str, Any],
        named: object,
        options: Options,
        tell: Callable[[str], None],
    ) -> None:
        self.loops: dict[LoopKey, LoopProgress] = {}
        self._cell, self._namespace, self._options, self._tell = cell, namespace, options, tell
        self._text = CellText.of(cell, cell_id)
        self.run = history.begin(self._text, named, options)
        self._earlier, self._was_plain = dict(self.run.loops), frozenset(self.run.plain)
        self._before = {key: each.variables() for key, each in self._earlier.items()}  # the cell begins
        self._copies: Copies | None = None
        self._plain: set[ast.For] = set()  # the loops that have not been mapped

    def begin(self) -> None:
        """Before the cell does anything, raise if it cannot be resumed, or say so if there is no need."""
        if not self._options["resume"]:
            return
        has_only_plain = self.run.has_stopped_in_plain and not self._earlier
        if has_only_plain or any(each.is_plain for each in self._earlier.values()):
            raise was_plain()
        if not self._earlier and self._options["checkpoint"] is None:
            self._tell("--resume finds no earlier run of this cell to go on from, so all of it runs.")

    def copy_files(self) -> None:
        """Copy what finished passes have left in files, if a line before a loop may wipe that out."""
        last = max((each.lineno for each in self._cell.loops), default=0)
        if any(isinstance(each, ast.Call) and each.lineno < last for each in ast.walk(self._cell.tree)):
            earlier = [each.leftovers for each in self._earlier.values() if self._options["resume"]]
            self._copies = copy_files(earlier, self._options["checkpoint"])

    def end(self, error: BaseException | None) -> None:
        """Remember the run. `error` is what the cell has raised."""
        run, has_ended = self.run, error is None
        for progress in self.loops.values():
            progress.close(has_ended=has_ended)
        if self.loops or has_ended:
            run.note_end(self._text, has_ended=has_ended)
        if error is None:
            run.loops, run.has_stopped_in_plain = dict(self.loops), False
        else:
            run.has_stopped_in_plain |= self._is_in_plain_loop(error)
        run.plain.update(map(body_text, self._plain))
        self._earlier, self._before, self._copies = {}, {}, None
        history.end(run, is_resumed=self._options["resume"])

    def key(self, loop: ast.For) -> LoopKey:
        targets = ", ".join(sorted(syntax.names_bound(loop.target)))
        return targets, sum(each == targets for each, _ in self.loops)

    def earlier(self, loop: ast.For, folder: str | None) -> LoopProgress | None:
        """The earlier run of a loop that is about to be mapped, with this folder in the checkpoint."""
        earlier = self._earlier.get(self.key(loop))
        if not self._options["resume"]:
            return earlier if earlier is not None and earlier.folder == folder else None
        if earlier is None and self._earlier:
            self._tell(
                f"--resume runs all of the loop in line {loop.lineno}, which has no passes to go on from."
            )
        return earlier

    def add(
        self, key: LoopKey, progress: LoopProgress, earlier: LoopProgress | None, again: frozenset[int]
    ) -> None:
        """Note a loop that is mapped now, and have it go on from `earlier`, as in `LoopProgress`."""
        try:
            if earlier is not None:
                progress.go_on_from(earlier, again, self._before[key])
            progress.leftovers.begin_run(progress.folder)
            progress.check_repeat()
        except Error as error:
            raise self.refusal(error) from None
        if self._copies is not None:
            progress.leftovers.files.find_wiped(self._copies)
        self._earlier.pop(key, None)
        self._before.pop(key, None)
        self.loops[key] = self.run.loops[key] = progress

    def tape_for(self, loop: ast.For, sources: Sources, *, is_evaluated: bool) -> Tape | None:
        """The earlier run's passes, if that has taken them from the same sources.

        Before the heading `is_evaluated`, this can be told only where the heading itself did the taking.
        """
        earlier = self._mapped_earlier(loop)
        if earlier is None or not earlier.tape.kept or (earlier.tape.sources.found and not is_evaluated):
            return None
        tape = earlier.tape
        try:
            if not sources.go_on_from(tape.sources):
                return None
            if tape.loss and any(each.is_stream for each in tape.sources.all):
                raise tape.sources.refusal(tape.loss)
        except Error as error:
            raise self.refusal(error) from None
        return None if tape.loss else tape

    def deferral_of(self, loop: ast.For) -> tuple[bool, int | None]:
        """Whether the run that is resumed has passes of a loop, and the first whose batch the notebook read.

        A pass is known by its item, so this run must have placeholders for the same passes as that had.
        """
        earlier = self._mapped_earlier(loop) if self._options["resume"] else None
        if earlier is None or (last := max((*earlier.applied, *earlier.records), default=None)) is None:
            return False, None
        until = earlier.deferred_until
        return True, until if until is not None and until <= last else None

    def note_empty(self, loop: ast.For) -> None:
        """Note that a loop has no items. Raise if it had some, which it may have used up."""
        if self._options["resume"] and self._mapped_earlier(loop) is not None:
            raise self.refusal(no_items_left())
        self._plain.add(loop)

    def note_plain(self, loop: ast.For) -> None:
        """Note that a loop runs in the notebook from its start. Raise if that records a pass twice."""
        earlier = self._mapped_earlier(loop)
        if earlier is not None and earlier.has_part_left():
            raise self.refusal(cannot_go_on_plainly())
        has_run = self.run.has_stopped_in_plain or body_text(loop) in self._was_plain
        if (earlier is not None and earlier.applied) or (has_run and self.run.loops):
            self._tell(NO_SKIPPING)
        self._plain.add(loop)

    def refusal(self, error: Error) -> Error:
        """Take back what the cell has assigned to its loops' variables, as it cannot be resumed after all."""
        for values in () if self.loops else self._before.values():
            self._namespace.update(values)
        return error

    def _mapped_earlier(self, loop: ast.For) -> LoopProgress | None:
        """A loop that was not mapped had no key, and so is not to be taken for the next with its targets."""
        if not self._earlier or body_text(loop) in self._was_plain:
            return None
        return self._earlier.get(self.key(loop))

    def _is_in_plain_loop(self, error: BaseException) -> bool:
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code is self._cell.code:
                return any(each.lineno <= line <= (each.body[-1].end_lineno or 0) for each in self._plain)
        return False
