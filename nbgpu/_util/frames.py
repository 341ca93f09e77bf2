"""Keeps nbgpu's own frames out of the tracebacks that users read."""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def is_own(frame: FrameType) -> bool:
    """Whether a frame runs code of nbgpu's private modules."""
    return str(frame.f_globals.get("__name__")).startswith("nbgpu._")


def trimmed(traceback: TracebackType | None) -> TracebackType | None:
    """A copy of `traceback` without nbgpu's frames."""
    users = []
    while traceback is not None:
        if not is_own(traceback.tb_frame):
            users.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(users):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def without_own_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function, so that what it raises seems to come straight from the user's call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True  # IPython reads it
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if _is_own_fault(error):
                raise
            if isinstance(error, KeyboardInterrupt) and isinstance(error.__context__, KeyboardInterrupt):
                error.__context__ = None  # The button was pressed twice.
            BaseException.with_traceback(error, trimmed(error.__traceback__))
            if sys.version_info < (3, 11):
                _set_handled(error)
            raise

    return call


def _set_handled(error: BaseException) -> None:
    """Update `sys.exc_info()`, from which a bare `raise` takes the traceback in Python 3.10."""
    parts = [ctypes.py_object(each) for each in (type(error), error, error.__traceback__)]
    for part in parts:
        ctypes.pythonapi.Py_IncRef(part)  # The call takes over a reference to each.
    ctypes.pythonapi.PyErr_SetExcInfo(*parts)


def _is_own_fault(error: BaseException) -> bool:
    """Whether an error is a bug in nbgpu, whose report needs all its frames.

    That is a built-in exception that was raised in nbgpu's own code, and to which nobody has added a note.
    """
    if isinstance(error, SyntaxError):  # Only the user's code is compiled.
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    is_deliberate = hasattr(error, "__notes__") or type(error).__module__ != "builtins"
    return last is not None and is_own(last.tb_frame) and isinstance(error, Exception) and not is_deliberate
