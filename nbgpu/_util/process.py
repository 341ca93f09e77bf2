"""This process's shell, working folder, file descriptors and garbage collector."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any


def current_shell() -> Any:
    """IPython's shell, or None in a plain script."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def current_folder() -> str | None:
    """The working folder, or None once it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


class Descriptor:
    """Owns a file descriptor, and closes it when dropped.

    In a message to a local worker, or from one, it arrives as a duplicate of the descriptor.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Making many objects is quicker so, and all their garbage is young."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
