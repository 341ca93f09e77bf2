"""A log that the notebook and the workers of one loop all append to, and all read.

Its order settles which pass came to a file first, without a lock or a message. And since it is a file, what
undoes a change outlasts the process that has made it. Its folder also holds the files that were set aside.
"""

import itertools
import json
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

Entry = list[Any]
"""A word, the index of a pass, and what the word says of it."""

CHANGE = "change"  # the fields of a `Change`, and the keys that it claims
ENDED = "ended"  # the pass has finished; the folder that is to be its shelf, if one is to outlast a kill
UNDONE = "undone"  # the notebook has taken back its changes to files

_LOG, _WORDS = "log", "words"
_TURN, _LATEST = range(2)
_serials = itertools.count(1)


class Journal:
    """One process's view of the journal in `folder`. One thread at a time uses it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.position = 0  # how many entries have been read
        with open(os.path.join(folder, _WORDS), "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._words = memoryview(self._memory).cast("q")
        self._writer = _open_to_append(os.path.join(folder, _LOG))
        self._reader = open(os.path.join(folder, _LOG), "rb", buffering=0)  # noqa: SIM115 (until `close`)
        self._latest, self._unread = 0, b""

    @staticmethod
    def create(folder: str) -> None:
        """Make an empty journal in a folder."""
        for name, content in {_LOG: b"", _WORDS: bytes(16)}.items():
            with open(os.path.join(folder, name), "xb") as file:
                file.write(content)

    @property
    def turn(self) -> int:
        """The index of the oldest pass that the notebook has not finished with."""
        return self._words[_TURN]

    @turn.setter
    def turn(self, index: int) -> None:
        self._words[_TURN] = index

    @property
    def has_news(self) -> bool:
        """Whether there may be entries to read. It costs no system call."""
        return self._words[_LATEST] != self._latest or b"\n" in self._unread

    def add(self, *entry: object) -> None:
        # A line that a full disk has cut short must not spoil the next.
        os.write(self._writer, b"\n%s\n" % json.dumps(entry).encode())
        self._words[_LATEST] = next(_serials) << 24 | os.getpid() & 0xFFFFFF

    def read(self) -> Iterator[Entry]:
        """The entries that are new. `position` counts each before it is given."""
        self._latest = self._words[_LATEST]
        *lines, self._unread = (self._unread + self._reader.readall()).split(b"\n")
        for line in filter(None, lines):
            if line.endswith(b"]"):
                self.position += 1
                yield json.loads(line)

    def new_path(self) -> str:
        """A path in the folder that nothing else has."""
        return os.path.join(self.folder, f"{os.getpid()}-{next(_serials)}")

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        self._reader.close()
        os.close(self._writer)


def _open_to_append(path: str) -> int:
    if sys.platform != "win32":
        return os.open(path, os.O_WRONLY | os.O_APPEND)
    import _winapi
    import msvcrt

    # With O_APPEND the C library seeks and then writes, and another process may come between.
    append_data, share_all = 0x4, 0x7
    handle = _winapi.CreateFile(path, append_data, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
