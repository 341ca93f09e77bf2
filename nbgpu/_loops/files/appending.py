"""The file object that a pass gets for appending.

What is written to it may have to wait for the pass's turn.
"""

import codecs
import contextlib
import io
import os
import weakref
from collections.abc import Callable
from typing import Any

_WITH_MARK = {"utf-8-sig", "utf-16", "utf-32"}  # what these write depends on whether the file is empty
_open_files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()


class _RawFile(io.RawIOBase):
    """Offers its bytes to `hold_back`, and opens the real file only if that declines, or more is asked of it.

    It may outlive its pass, as a log handler's does. So each write goes by the pass that is running then.
    """

    mode = "ab"

    def __init__(self, name: Any, path: str, hold_back: Callable[[str, bytes], bool]) -> None:
        self.name, self.is_being_wrapped = name, True
        self._path, self._hold_back = path, hold_back

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        content = bytes(data)
        return len(content) if self._hold_back(self._path, content) else self._real().write(content)

    def tell(self) -> int:
        return 0 if self.is_being_wrapped else self._real().seek(0, os.SEEK_END)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        is_idle = (offset, whence) == (0, os.SEEK_CUR)  # A buffer does this before each flush.
        return 0 if is_idle else self._real().seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        size = self.tell() if size is None else size
        os.truncate(self._path, size)
        return size

    def fileno(self) -> int:
        if self.is_being_wrapped:  # Python 3.10 asks, to learn a terminal's encoding.
            raise io.UnsupportedOperation("fileno")
        return self._real().fileno()

    def close(self) -> None:
        super().close()
        if (file := vars(self).pop("_file", None)) is not None:
            file.close()

    def _real(self) -> io.FileIO:
        """The real file. It is opened anew each time, so that the running pass is seen to append."""
        fresh = io.FileIO(self._path, "a")
        if "_file" in vars(self):
            fresh.close()
        file: io.FileIO = vars(self).setdefault("_file", fresh)
        return file


def is_plain_append(mode: object, encoding: str | None = None, **others: Any) -> bool:
    """Whether `open` with these arguments only adds to a file, whatever is in that."""
    is_text = mode in ("a", "at", "ta")
    if not (is_text or mode in ("ab", "ba")) or others.get("opener") or not others.get("closefd", True):
        return False
    if not is_text:
        return not (encoding or others.get("errors") or others.get("newline"))
    with contextlib.suppress(LookupError, TypeError):
        return others.get("buffering") != 0 and codecs.lookup(encoding or "ascii").name not in _WITH_MARK
    return False


def open_to_append(
    path: str, hold_back: Callable[[str, bytes], bool], arguments: dict[str, Any]
) -> io.IOBase:
    """What `open` would give for these arguments, on top of a `_RawFile`."""
    raw = _RawFile(os.fspath(arguments["file"]), path, hold_back)
    file: Any = raw
    buffering = arguments.get("buffering", -1)
    if buffering:
        file = io.BufferedWriter(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if "b" not in arguments["mode"]:
        options = {name: arguments.get(name) for name in ("encoding", "errors", "newline")}
        file = io.TextIOWrapper(file, line_buffering=buffering == 1, **options)  # type: ignore[arg-type]
        file.mode = arguments["mode"]
    raw.is_being_wrapped = False
    raw.write(b"")  # which makes the file
    _open_files.add(file)
    return file  # type: ignore[no-any-return]


def flush_open_files() -> None:
    """Flush what a pass has left open, so that its bytes count as that pass's."""
    for file in list(_open_files) if _open_files else ():
        with contextlib.suppress(ValueError):  # It is closed.
            file.flush()
