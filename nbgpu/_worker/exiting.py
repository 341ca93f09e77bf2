"""Does what an interpreter does as it exits. A worker leaves by `os._exit`, so as not to wait for threads."""

import atexit
import contextlib
import gc
import io
import weakref
from collections.abc import Callable


def wind_up(drop_names: Callable[[], None]) -> None:
    """Run the exit handlers, call `drop_names` so that finalizers run, and flush the files still open."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    files = weakref.WeakSet(each for each in gc.get_objects() if type(each) in kinds)
    _flush(files)  # A handler may hang.
    atexit._run_exitfuncs()
    drop_names()
    gc.collect()
    _flush(files)


def _flush(files: "weakref.WeakSet[io.IOBase]") -> None:
    for file in list(files):
        with contextlib.suppress(Exception):  # It is closed, or its disk is full.
            file.flush()
