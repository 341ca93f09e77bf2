"""The functions that take the place of `open`, `os.stat` and the like while a claimant observes.

An audit event tells neither that a call has ended nor what it has found, and can change nothing. A module may
keep one of these functions, so each works for whichever claimant is observing, or for none.
"""

import errno
import functools
import glob
import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from types import BuiltinFunctionType, FrameType
from typing import Any

from nbgpu._files import accesses, library_files
from nbgpu._files.accesses import StandIn, telling
from nbgpu._files.in_c import FILE_FUNCTIONS
from nbgpu._files.uses import OF_CALLS, Access, UsesOf
from nbgpu._loops.files import guards
from nbgpu._loops.files.claimant import Claimant
from nbgpu._util.libraries import imported, require

# A cell's own `open` calls IPython's.
_ALIASES_OF_OPEN = {"builtins": "open", "IPython.core.interactiveshell": "io_open", "tarfile": "bltn_open"}
_PARAMETERS = ("file", "mode", "buffering", "encoding", "errors", "newline", "closefd", "opener")
_LOOKING = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
_ASKING_ONLY = {*_LOOKING, "realpath", "_joinrealpath", "resolve"}
_OF_PATHS = ("genericpath", "posixpath", "ntpath", "pathlib")


def stand_ins(*, in_notebook: bool = False) -> list[StandIn]:
    """Those for the functions as they are now.

    The notebook has no hook, and needs more.
    """
    wrappers = {"io.open": _opening, "os.listdir": telling, "os.scandir": _scanning, "os.mkdir": _making}
    wrappers = (dict.fromkeys(OF_CALLS, telling) if in_notebook else {}) | wrappers
    places: list[tuple[Any, str, Any, UsesOf | None]] = []
    for call, wrap in {**wrappers, "os.stat": _looking, "os.lstat": _looking, "os.access": _looking}.items():
        module, name = call.split(".")
        uses_of = OF_CALLS.get(call) if in_notebook else None
        places += [(home, name, wrap, uses_of) for home in accesses.homes_of(name, import_module(module))]
    for module, name in _ALIASES_OF_OPEN.items():
        if home := imported(module):
            require(home, name)
            places.append((home, name, _opening, OF_CALLS["io.open"] if in_notebook else None))
    if hasattr(glob, "_glob1"):  # Without that, a pattern counts as a listing of all its folder.
        places.append((glob, "_glob1", _matching, None))
    for name in _LOOKING:  # On Windows these are in C.
        if isinstance(getattr(os.path, name, None), BuiltinFunctionType):
            places.append((os.path, name, _looking, None))
    in_c = filter(None, (each.stand_in() for each in FILE_FUNCTIONS))  # A worker has wrapped most for good.
    return [*in_c] + [
        (home, name, accesses.stand_in(wrap, getattr(home, name), uses_of))
        for home, name, wrap, uses_of in places
    ]


def _claimant() -> Claimant | None:
    observer = accesses.current()
    return observer if isinstance(observer, Claimant) else None


def _opening(function: Any, uses_of: UsesOf | None) -> Callable[..., Any]:
    usual = telling(function, uses_of)

    def call(*args: Any, **keywords: Any) -> Any:
        mode = args[1] if len(args) > 1 else keywords.get("mode")
        if type(mode) is str and "a" in mode and (claimant := _claimant()):
            file = claimant.open_to_append(dict(zip(_PARAMETERS, args, strict=False)) | keywords)
            if file is not None:
                return file
        return usual(*args, **keywords)

    return call


def _scanning(function: Any, uses_of: UsesOf | None) -> Callable[..., Any]:
    """Wrap `os.scandir`, which would read the folder only later, when another pass may have changed it."""

    def scan(*args: Any, **keywords: Any) -> Any:
        entries, claimant = function(*args, **keywords), _claimant()
        return entries if claimant is None or claimant.is_busy else _Scan(entries)

    return telling(scan, uses_of)


class _Scan:
    """Is used as the iterator of `os.scandir` is, and has read all entries at once."""

    def __init__(self, entries: Iterable[os.DirEntry[Any]]) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __enter__(self) -> "_Scan":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _looking(function: Any, _: None) -> Callable[..., Any]:
    only_answers = "stat" not in function.__name__

    def call(path: Any, *args: Any, **keywords: Any) -> Any:
        claimant = _claimant()
        if claimant is None or claimant.is_busy or keywords.get("dir_fd") is not None:
            return function(path, *args, **keywords)
        kind = Access.LOOK if only_answers or _asks_only(sys._getframe(1)) else Access.STAT
        real, is_there = claimant.locked(claimant.tell_of, kind, path), False
        try:
            releases, answer = claimant.releases, function(path, *args, **keywords)
            if real is None or not claimant.locked(claimant.is_hidden, real) or library_files.is_theirs(real):
                is_there = answer is not False
                return answer if releases == claimant.releases else call(path, *args, **keywords)
            if only_answers:
                return False
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        finally:
            if real is not None:
                if not (is_there or library_files.is_theirs(real)):
                    claimant.locked(claimant.note_missing, real, guards.place_of_look())
                claimant.accessed()

    return call


def _asks_only(frame: FrameType | None) -> bool:
    """Whether the caller is one of Python's own functions that keep no more of a status than its kind."""
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_OF_PATHS):
        if frame.f_code.co_name in _ASKING_ONLY:
            return True
        frame = frame.f_back
    return False


def _matching(function: Any, _: None) -> Callable[..., Any]:
    """Wrap the function with which `glob` finds the names in one folder that fit a pattern."""

    def call(folder: Any, pattern: Any, *args: Any, **keywords: Any) -> Any:
        claimant = _claimant()
        listing = functools.partial(function, folder, pattern, *args, **keywords)
        is_simple = claimant is not None and type(pattern) is str and not (args and args[0] is not None)
        names = (
            claimant.locked(claimant.match, folder or ".", pattern, listing)
            if claimant and is_simple
            else None
        )
        return listing() if names is None else names

    return call


def _making(function: Any, uses_of: UsesOf | None) -> Callable[..., Any]:
    usual = telling(function, uses_of)

    def call(path: Any, *args: Any, **keywords: Any) -> None:
        claimant = _claimant()
        if claimant is None or claimant.is_busy:
            return function(path, *args, **keywords)  # type: ignore[no-any-return]
        real, is_new = claimant.locked(claimant.real_path, path), True
        try:
            usual(path, *args, **keywords)
        except FileExistsError:
            if not (real and claimant.locked(claimant.is_forestalled, real) and os.path.isdir(path)):
                raise
            is_new = False
        return claimant.locked(claimant.note_made, real or "", is_new)  # type: ignore[no-any-return]

    return call
