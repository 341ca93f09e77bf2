"""The functions that take the place of `open`, `os.stat` and the like while a claimant observes.

An audit event tells neither that a call has ended nor what it has found, and can change nothing. A module may
keep one of these functions, so each works for whichever claimant is observing, or for none.
"""

import builtins
import errno
import functools
import io
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any

from nbgpu._files import accesses, library_files
from nbgpu._files.accesses import Access, StandIn
from nbgpu._loops.files import guards
from nbgpu._loops.files.claimant import Claimant
from nbgpu._util.libraries import imported, require

_PARAMETERS = ("file", "mode", "buffering", "encoding", "errors", "newline", "closefd", "opener")
_LOOKING = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
_ASKING_ONLY = {*_LOOKING, "realpath", "_joinrealpath", "resolve"}
_OF_PATHS = ("genericpath", "posixpath", "ntpath", "pathlib")


def stand_ins() -> list[StandIn]:
    """Those for the standard library's functions as they are now."""
    places: list[tuple[Any, str, Callable[..., Any]]] = [(builtins, "open", _opening)]
    if shell := imported("IPython.core.interactiveshell"):  # A cell's own `open` calls this one.
        require(shell, "io_open")
        places.append((shell, "io_open", _opening))
    for module, name, wrap in [
        (io, "open", _opening),
        *((os, name, _looking) for name in ("stat", "lstat", "access")),
        *((os, name, _ending) for name in ("listdir", "scandir")),
        (os, "mkdir", _making),
    ]:
        places += [(home, name, wrap) for home in accesses.homes_of(name, module)]
    for name in _LOOKING:  # On Windows these are in C.
        if isinstance(getattr(os.path, name, None), BuiltinFunctionType):
            places.append((os.path, name, _looking))
    return [(home, name, _stand_in(wrap, getattr(home, name))) for home, name, wrap in places]


@functools.cache
def _stand_in(wrap: Callable[..., Any], function: Any) -> Any:
    if isinstance(function, staticmethod):  # The code has put a stand-in back, after a patch of its own.
        return function
    # A class that stores it must not make a method of it.
    stand_in = staticmethod(functools.wraps(function)(wrap(function)))
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if function in able:
            able.add(stand_in)
    return stand_in


def _claimant() -> Claimant | None:
    observer = accesses.current()
    return observer if isinstance(observer, Claimant) else None


def _ending(function: Any) -> Callable[..., Any]:
    return accesses.telling(function, lambda *args, **keywords: ())


def _opening(function: Any) -> Callable[..., Any]:
    usual = _ending(function)

    def call(*args: Any, **keywords: Any) -> Any:
        mode = args[1] if len(args) > 1 else keywords.get("mode")
        if type(mode) is str and "a" in mode and (claimant := _claimant()):
            file = claimant.open_to_append(dict(zip(_PARAMETERS, args, strict=False)) | keywords)
            if file is not None:
                return file
        return usual(*args, **keywords)

    return call


def _looking(function: Any) -> Callable[..., Any]:
    only_answers = "stat" not in function.__name__

    def call(path: Any, *args: Any, **keywords: Any) -> Any:
        claimant = _claimant()
        if claimant is None or claimant.is_busy or keywords.get("dir_fd") is not None:
            return function(path, *args, **keywords)
        kind = Access.LOOK if only_answers or _asks_only(sys._getframe(1)) else Access.READ
        real, is_there = claimant.locked(claimant.tell_of, kind, path), False
        try:
            if real is None or not claimant.is_hidden(real) or library_files.is_theirs(real):
                answer = function(path, *args, **keywords)
                is_there = answer is not False
                return answer
            if only_answers:
                return False
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        finally:
            if real is not None:
                if not (is_there or library_files.is_theirs(real)):
                    claimant.locked(claimant.note_missing, real, guards.place_of_look())
                claimant.locked(claimant.accessed)

    return call


def _asks_only(frame: FrameType | None) -> bool:
    """Whether the caller is one of Python's own functions that keep no more of a status than its kind."""
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_OF_PATHS):
        if frame.f_code.co_name in _ASKING_ONLY:
            return True
        frame = frame.f_back
    return False


def _making(function: Any) -> Callable[..., Any]:
    def call(path: Any, *args: Any, **keywords: Any) -> None:
        claimant = _claimant()
        if claimant is None or claimant.is_busy:
            return function(path, *args, **keywords)  # type: ignore[no-any-return]
        real = claimant.locked(claimant.real_path, path)
        try:
            function(path, *args, **keywords)
        except FileExistsError:
            if not (real and claimant.locked(claimant.is_forestalled, real) and os.path.isdir(path)):
                raise
        return claimant.locked(claimant.note_made, real or "")  # type: ignore[no-any-return]

    return call
