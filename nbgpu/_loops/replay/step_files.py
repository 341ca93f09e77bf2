"""The claimant for the bookkeeping of one pass, and for what the notebook does on behalf of its work."""

import array
import contextlib
import os
from collections.abc import Callable, Container, Iterator
from typing import Any

from nbgpu._files import library_files
from nbgpu._files.accesses import StandIn
from nbgpu._files.uses import Access
from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._loops.files.claimant import NEVER, Claimant, Touch
from nbgpu._loops.files.claims import EXISTENCE, LISTING, MAKING, READING, SHARED, Claims, digest, name_of
from nbgpu._loops.files.stand_ins import stand_ins
from nbgpu._loops.records import FileReport

_USING = (Access.READ, Access.LIST, Access.UPDATE, Access.MOVE)


def notebooks_stand_ins(namespace: dict[str, Any], bound: Container[str]) -> list[StandIn]:
    """All that it takes to observe the notebook, also where a variable is one of these functions.

    The variables that the loop binds are left alone.
    """
    found = stand_ins(in_notebook=True)
    by_function = {id(getattr(home, name)): stand_in for home, name, stand_in in found}
    variables = _Variables()
    variables.__dict__ = namespace
    return found + [
        (variables, name, by_function[id(each)])
        for name, each in namespace.items()
        if id(each) in by_function and name not in bound
    ]


class _Variables:
    """An object whose attributes are the notebook's variables."""


def touches_in(report: FileReport) -> Iterator[tuple[int, int, int, int]]:
    """The digest of each key that the work has used, with the fields of its `Touch`."""
    numbers = iter(array.array("q", report["touched"]))
    return zip(numbers, numbers, numbers, numbers, strict=True)


class StepFiles(Claimant):
    """Observes the notebook during a pass's turn. `clear` gets later passes out of the way of a key.

    The work has run before any of its steps. So a step must not meet it in a file that it used after that
    step.
    """

    is_in_notebook = True

    def __init__(
        self, claims: Claims, index: int, report: FileReport | None, clear: Callable[[str], None]
    ) -> None:
        super().__init__(claims, index)
        self.is_for_work = False  # it is repeating what the work has done
        self._clear, self._report = clear, report
        self._later: dict[int, Touch] | None = None
        self._temporary = (
            tuple(os.path.join(each, "") for each in report.get("temporary", ())) if report else ()
        )
        self.needed: set[str] = set()  # the keys whose content the steps have used, and not made
        self.is_repeat = False  # of steps whose changes to files have stayed

    def real_path(self, file: object, *, follows_link: bool = False) -> str | None:
        path = super().real_path(file, follows_link=follows_link)
        if path is not None and self._temporary and os.path.join(path, "").startswith(self._temporary):
            reason = "a line of the bookkeeping uses a temporary file, which its pass has removed by then"
            raise Conflict(reason, (), Remedy.PLAIN_PASS, advice="Give that file a place that stays.")
        return path

    def access(self, kind: Access, path: str) -> None:
        if kind is Access.REMOVE and self.is_repeat and os.path.isdir(os.path.dirname(path)):
            with contextlib.suppress(FileExistsError):  # Their first run has removed it.
                os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        if kind is Access.REMOVE_FOLDER:
            self.needed.discard(LISTING + path)
        elif kind in _USING and not self.is_for_work and not library_files.is_theirs(path):
            self._note_needed(LISTING + path if kind is Access.LIST else path)
        super().access(kind, path)

    def changed_after_use(self) -> str | None:
        """A key that the steps have needed, and changed too."""
        return next(filter(self._has_written, self.needed), None)

    def may_match(self, folder: str) -> bool:
        self._note_needed(LISTING + folder)
        return True

    def _note_needed(self, key: str) -> None:
        if key.startswith(LISTING) or not self._has_written(key):
            self.needed.add(key)

    def _has_written(self, key: str) -> bool:
        return key in self.touched and self.touched[key].written_at != NEVER

    def _read(self, key: str) -> None:
        """A step cannot run again as spoilt work can, so later passes are told to keep off first."""
        if not self._claims.is_being_read(key):
            self._claims.add(READING, self._index, key)
        super()._read(key)
        if key.startswith(EXISTENCE):
            self.note_touch(MAKING + key.removeprefix(EXISTENCE), is_write=False)

    def wait_for_turn(self, key: str) -> None:
        self._clear(key)

    def note_touch(self, key: str, *, is_write: bool) -> None:
        if self._later is None:
            touches = touches_in(self._report) if self._report and self._report["stamp"] else ()
            self._later = {each[0]: Touch(*each[1:]) for each in touches if max(each[2:]) > 0}
        work = None if self.is_for_work or not self._later else self._later.get(digest(key))
        if work is None:
            return
        is_written = work.written_at > self.stamp and not (is_write and key.startswith(SHARED))
        if is_written or (is_write and work.read_at > self.stamp):
            reason = (
                f"a pass's work uses `{name_of(key)}` after its bookkeeping has, and one of them writes it"
            )
            raise Conflict(
                reason, (), Remedy.PLAIN_PASS, advice="Use that file in one line of the loop only."
            )
