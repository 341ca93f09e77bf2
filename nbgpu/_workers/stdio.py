"""A worker's standard streams, in Python and in C."""

import ctypes
import faulthandler
import io
import sys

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
    """Make output live, and crashes talkative. The interpreter was started with `-u`."""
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
