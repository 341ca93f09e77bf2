"""Finds the files through which passes on other machines have reached each other, where no journal tells."""

import os
from collections.abc import Mapping

from nbgpu._loops.conflicts import LateConflict
from nbgpu._loops.records import FileUse


class SharedFiles:
    """The files that the passes so far have opened.

    `overwritten` and `appended_to` name the first that several of them have written, and none has read.
    """

    def __init__(self) -> None:
        self.overwritten: str | None = None
        self.appended_to: str | None = None
        self._earlier: dict[FileUse, int] = {}

    def add(self, uses: Mapping[FileUse, int]) -> None:
        """Note the files of one more pass, each with the line that opened it.

        Raises if it reads a file that another pass has written, or writes one that another has read.
        """
        for (path, kind), line in uses.items():
            other = {"read": "write", "write": "read"}.get(kind)
            if other is not None and (path, other) in self._earlier:
                reason = f"one pass reads the file `{os.path.basename(path)}`, which another writes"
                raise LateConflict(
                    reason,
                    lines=list(filter(None, [line, self._earlier[path, other]])),
                    advice="Give each pass a file of its own, with its item in the name.",
                )
        for path, kind in uses.keys() & self._earlier.keys():
            if kind == "write":
                self.overwritten = self.overwritten or os.path.basename(path)
            elif kind == "append":
                self.appended_to = self.appended_to or os.path.basename(path)
        self._earlier.update(uses)
