"""What happens to files during one pass's turn, while its bookkeeping is replayed."""

import contextlib
import functools
import os
from collections.abc import Callable, Container
from typing import Any

from nbgpu._files import undo
from nbgpu._files.accesses import StandIn
from nbgpu._loops.records import FileReport
from nbgpu._loops.replay.loop_files import LoopFiles
from nbgpu._loops.replay.step_files import StepFiles

_REWRITING = (undo.REPLACED, undo.EDITED)


class FileTurn:
    """Repeats, between the steps, what the work has done to files and is not in place. Observes the steps.

    Args:
        files: The loop's.
        index: The pass's.
        report: That of its work.
        clear: As in `StepFiles`.
        outlets: By path, the open files that the steps may append to, where that is to be noted.
        starts: The sizes of those that the pass may have logged to already, from before it did.
    """

    def __init__(
        self,
        files: LoopFiles,
        index: int,
        report: FileReport | None,
        clear: Callable[[str], None],
        outlets: dict[str, Any],
        starts: dict[str, int],
    ) -> None:
        self._files, self._index, self._report, self._outlets = files, index, report, outlets
        self._of_work = list(files.claims.changes.get(index, ()))
        self._starts = sizes_of(outlets) | files.sizes_before(index) | starts
        self._tasks = sorted(self._tasks_for(report), key=lambda task: task[0])[::-1] if report else []
        self._steps = StepFiles(files.claims, index, report, clear)
        self._steps.is_repeat = files.is_repeat(index)
        self._is_whole = False  # all that the work has done is in place
        for path, size in self._starts.items():
            files.rows.note_size(path, size)

    def begin(self, stand_ins: list[StandIn]) -> None:
        self._steps.begin(stand_ins)

    def reach(self, position: int) -> None:
        """Catch up with the work, as far as it had come before the event at this position."""
        steps = self._steps
        steps.is_for_work = True
        while self._tasks and self._tasks[-1][0] <= position:
            self._tasks.pop()[1]()
        steps.stamp, steps.is_for_work = position, False

    def stop(self) -> None:
        """Observe no more, and undo what the work has done beyond the point that was reached."""
        self._steps.end()
        has_undone = self._files.undo_beyond(self._index, self._steps.stamp, self._report)
        self._is_whole = not (has_undone or self._tasks)

    def finish(self, name: str | None, logs: Container[str]) -> None:
        """Note that the pass counts. `name` is what `AppendedRows` knows it by, if it may be a repetition."""
        files = self._files
        files.claims.catch_up()
        files.note_needed(self._index, self._steps.needed, self._steps.changed_after_use())
        sizes_of(self._outlets)
        changes, appended = files.claims.changes.get(self._index, ()), files.sizes_before(self._index)
        rewritten = {each.path for each in changes if each.kind in _REWRITING}
        if name is not None:
            for path, start in (appended | self._starts).items():
                if path not in rewritten:
                    files.rows.settle(self._index, log_name(name) if path in logs else name, path, start)
            made = {each.path for each in changes if each.kind == undo.MADE and appended.get(each.path) != 0}
            for path in filter(os.path.isfile, made | rewritten):
                files.left.note_written(name, path)
        for path in {each.path for each in self._of_work if each.kind in _REWRITING}:
            files.rows.note_overwritten(self._index, path)
        if self._report is not None and self._is_whole:
            files.drop_shelf(self._report)

    def _tasks_for(self, report: FileReport) -> list[tuple[int, Callable[[], None]]]:
        """What the notebook has to do for the work, each with its stamp."""
        tasks: list[tuple[int, Callable[[], None]]] = []
        in_place = set(self._files.sizes_before(self._index))
        if (shelf := self._files.shelf_of(report)) is not None:
            for stamp, path, name in undo.shelved(shelf) or ():
                tasks.append((stamp, functools.partial(undo.put_in_place, shelf, path, name)))
                in_place.add(path)
        for stamp, path, data, is_written in report["appended"]:
            if not (is_written and path in in_place):
                tasks.append((stamp, functools.partial(self._append, path, data)))
        return tasks

    def _append(self, path: str, data: bytes) -> None:
        with (
            contextlib.suppress(FileNotFoundError),
            open(path, "ab") as file,
        ):  # The loop has removed its folder.
            self._steps.locked(self._files.rows.note_size, path, file.tell())
            file.write(data)


def log_name(name: str) -> str:
    """What a pass's rows in logs go by. They may be missing, since a log may be rotated."""
    return f"{name} log"


def sizes_of(files: dict[str, Any]) -> dict[str, int]:
    """Flush open files, and have each go on at its end, which another writer may have moved."""
    sizes = dict.fromkeys(files, 0)
    for path, file in files.items():
        with contextlib.suppress(ValueError):  # The loop has closed it.
            sizes[path] = file.seek(0, os.SEEK_END)
    return sizes
