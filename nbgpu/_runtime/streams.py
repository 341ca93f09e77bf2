"""Gives the next item working `sys.stdout` and `sys.stderr`, whatever the last one did with them."""

import io
import sys
from typing import Any


class Streams:
    def __init__(self) -> None:
        self.keep_changes()

    def keep_changes(self) -> None:
        self._streams: tuple[Any, Any] = sys.stdout, sys.stderr

    def restore(self) -> None:
        out, err = self._streams
        if getattr(out, "closed", False) or getattr(err, "closed", False):
            self._streams = out, err = _reopened(out, 1), _reopened(err, 2)
        sys.stdout, sys.stderr = out, err


def _reopened(stream: Any, descriptor: int) -> Any:
    """Closing a standard stream leaves its descriptor open."""
    if not getattr(stream, "closed", False):
        return stream
    file = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, "utf-8", "backslashreplace", "\n", write_through=True)
