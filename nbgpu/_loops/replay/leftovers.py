"""What a run of a loop knows of its output and its files, and hands on to the run that resumes it."""

import glob
import math
import os
from collections.abc import Iterable

from nbgpu._loops.files.claims import name_of
from nbgpu._loops.replay.appended_rows import AppendedRows
from nbgpu._loops.replay.held_output import HeldOutput
from nbgpu._loops.replay.left_files import Copies, LeftFiles
from nbgpu._loops.replay.notes import add_note, read_notes

_ROWS, _WRITERS, _READS = "appended.jsonl", "written.jsonl", "read.jsonl"  # in a checkpoint


class Leftovers:
    """One object serves a run and all that go on from it."""

    def __init__(self) -> None:
        self.output: dict[int, HeldOutput] = {}  # of passes before their turn
        self.shelves: dict[str, str] = {}  # by the name in a pass's `FileReport`
        self.rows = AppendedRows()
        self.files = LeftFiles(self.rows)
        self.confirmed: set[str] = set()  # the names of reports that had read earlier passes' files in time
        self.unrepeatable = ""  # a file that has changed since the bookkeeping of a pass has read it
        self.first_new = math.inf  # the first pass that this run has not taken over from an earlier one
        self._store: str | None = None

    def begin_run(self, folder: str | None) -> None:
        """Take in what the loop's folder in a checkpoint knows, and from now on add to that."""
        folder = folder and os.path.abspath(os.path.expanduser(folder))
        self.rows.begin_run(folder and os.path.join(folder, _ROWS))
        self.files.begin_run(folder and os.path.join(folder, _WRITERS))
        self._store, self.first_new = folder and os.path.join(folder, _READS), math.inf
        for kind, text in read_notes(self._store):
            if kind == "confirmed":
                self.confirmed.add(text)
            else:
                self.unrepeatable = text

    def note_running(self, index: int) -> None:
        self.first_new = min(self.first_new, index)
        if self.files.wiped:
            self.files.have_run.add(index)

    def confirm(self, name: str) -> None:
        if name not in self.confirmed:
            self.confirmed.add(name)
            add_note(self._store, "confirmed", name)

    def note_unrepeatable(self, key: str) -> None:
        if not self.unrepeatable:
            self.unrepeatable = name_of(key)
            add_note(self._store, "changed", self.unrepeatable)


def copy_files(earlier: Iterable[Leftovers], checkpoint: str | os.PathLike[str] | None) -> Copies:
    """Copy the files that the passes of earlier runs have left, or those in a checkpoint."""
    found = list(earlier)
    pattern = checkpoint and os.path.join(glob.escape(os.path.expanduser(checkpoint)), "loop-*")
    for folder in glob.glob(pattern) if pattern else ():
        found.append(Leftovers())
        found[-1].begin_run(folder)
    written = (path for each in found for path in each.files.paths())
    return Copies(written, (path for each in found for path in each.rows.paths()))
