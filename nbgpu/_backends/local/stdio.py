"""A worker's standard streams, in Python and in C."""

import contextlib
import ctypes
import faulthandler
import io
import os
import sys
from typing import Any

_LINE_BUFFERED = 1  # _IOLBF
_BUFFER_SIZE = 8192

if sys.platform == "win32":
    _libc = ctypes.CDLL("ucrtbase")
    _c_stdout = ctypes.c_void_p()  # fflush(NULL) flushes every stream
else:
    _libc = ctypes.CDLL(None)
    _c_stdout = ctypes.c_void_p.in_dll(_libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
_fflush = _libc.fflush


def prepare() -> None:
    """Have output appear line by line, in UTF-8, and a crash print its stack. Python runs with `-u`."""
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    if sys.platform != "win32":  # whose C library has no line buffering, so it stays unbuffered
        _libc.malloc.restype = ctypes.c_void_p
        buffer = ctypes.c_void_p(_libc.malloc(ctypes.c_size_t(_BUFFER_SIZE)))
        _libc.setvbuf(_c_stdout, buffer, _LINE_BUFFERED, ctypes.c_size_t(_BUFFER_SIZE))
    faulthandler.enable(2, all_threads=False)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this runs after every item, and `suppress` costs more than all the rest)
            stream.flush()
        except Exception:  # an item may have closed the stream, or put anything in its place
            pass
    _fflush(_c_stdout)


class Streams:
    """Gives the next item working streams, whatever the last one did with them or their descriptors."""

    def __init__(self) -> None:
        self._spares = os.dup(1), os.dup(2)
        self.keep_changes()

    def keep_changes(self) -> None:
        """Make the streams as they are now the ones that `restore` brings back, as after a setup step."""
        self._streams: tuple[Any, Any] = sys.stdout, sys.stderr
        for descriptor, spare in enumerate(self._spares, 1):
            with contextlib.suppress(OSError):  # It is closed.
                os.dup2(descriptor, spare, inheritable=False)

    def restore(self) -> None:
        os.dup2(self._spares[0], 1)
        os.dup2(self._spares[1], 2)
        out, err = self._streams
        if getattr(out, "closed", False) or getattr(err, "closed", False):
            self._streams = out, err = _reopened(out, 1), _reopened(err, 2)
        sys.stdout, sys.stderr = out, err


def _reopened(stream: Any, descriptor: int) -> Any:
    """The stream, or a new one if it is closed. Closing a standard stream leaves its descriptor open."""
    if not getattr(stream, "closed", False):
        return stream
    file = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, "utf-8", "backslashreplace", "\n", write_through=True)
