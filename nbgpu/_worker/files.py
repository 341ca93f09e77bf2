"""Notes which files an item or a pass opens. Two that write one `best.pt` would read each other's.

It replaces the functions that open files while the item runs. A library that opens them in C goes unseen.
"""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import re
import sys
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import Any

from nbgpu._util import torch_internals
from nbgpu._util.libraries import imported, require

FileUse = tuple[str, str]
"""A file's absolute path, and "read", "write" or "append"."""

# Libraries share these among processes on purpose.
_NOT_THE_USERS = re.compile(
    r"^/(dev|proc|sys)/|[/\\](\.\w+|__pycache__|(site|dist)-packages|torchinductor_\w*)[/\\]|\.(lock|pyc?)$"
)
# TensorBoard names its default folder by the second, and then shows all the files in it as one run.
_IN_DEFAULT_LOGS = re.compile(r"(runs[/\\]\w{3}\d\d_\d\d-\d\d-\d\d_[^/\\]*)[/\\]events\.out\.tfevents\..*")
_SLOW = 0.002  # seconds
_MOST_WRITTEN = 10_000
_MOST_READ = 64  # names of files that a pass only reads; a data set has millions

before_writing: Callable[[str, bool], None] | None = None
"""Is told of each file that `noting_files` finds is about to be written, and whether by appending."""

_listeners: list[Callable[[object, str], None]] = []


def noting_files(uses: dict[FileUse, int], cell: str = "") -> contextlib.ExitStack:
    """Add each file that is opened to `uses`, until the stack that it gives is closed.

    The value in `uses` is the line that was running in the source file `cell`, or 0. This is no
    `contextmanager`, since that assigns to an exception which passes through, and fails on a frozen one.
    """

    def note(file: object, mode: str) -> None:
        kind = "append" if "a" in mode else "write" if "w" in mode or "x" in mode else "read"
        if isinstance(file, str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(file))
            path = _IN_DEFAULT_LOGS.sub(r"\1", path) if kind == "write" else path
            is_wanted = kind != "read" or len(uses) < _MOST_READ or (path, "write") in uses
            if is_wanted and (path, kind) not in uses and not _NOT_THE_USERS.search(path):
                uses[path, kind] = _line_in(cell) if cell else 0
                if kind != "read" and before_writing is not None:
                    before_writing(path, kind == "append")

    with contextlib.ExitStack() as undo:
        _listeners.append(note)
        undo.callback(_listeners.remove, note)
        for home, name, mode in _openers():
            undo.callback(home.__setitem__, name, home[name])
            home[name] = _noting(home[name], mode)
        return undo.pop_all()


def _openers() -> list[tuple[dict[str, Any], str, str]]:
    """Each function that opens files: the dict that holds it, its name there, and its usual mode."""
    openers = [(vars(builtins), "open", "r"), (vars(io), "open", "r")]
    if shell := imported("IPython.core.interactiveshell"):  # A cell's own `open` calls this one.
        require(shell, "io_open")
        openers.append((vars(shell), "io_open", "r"))
    if saving := torch_internals.file_opener():
        openers.append((vars(saving[0]), saving[1], "w"))
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's paths have their own `open`.
        vars(accessor).setdefault("open", accessor.open)
        openers.append((vars(accessor), "open", "r"))
    return openers


@functools.cache
def _noting(opener: Callable[..., Any], usual_mode: str) -> Callable[..., Any]:
    """Wrap an opener so that it tells the listeners. A module may keep the wrapper, so there is only one."""

    def call(*args: Any, **keywords: Any) -> Any:
        mode = args[1] if len(args) > 1 else keywords.get("mode", usual_mode)
        for note in _listeners:
            note(args[0] if args else keywords.get("file"), str(mode))
        return opener(*args, **keywords)

    return staticmethod(call)  # A class that stores it must not make a method of it.


class WrittenFiles:
    """Reports each file that a call's items write, once. After a quick item that writes none, it stops."""

    def __init__(self, tell: Callable[[list[str]], None]) -> None:
        self.is_worth_watching = True
        self._tell = tell
        self._told: set[str] = set()

    def watching(self) -> contextlib.ExitStack:
        """A block for one item, at whose end the new files are reported."""
        uses: dict[FileUse, int] = {}
        stack = noting_files(uses)
        stack.callback(self._report, uses, perf_counter())
        return stack

    def _report(self, uses: dict[FileUse, int], start: float) -> None:
        paths = [path for path, kind in uses if kind == "write" and path not in self._told]
        self._told.update(paths)
        is_slow = perf_counter() > start + _SLOW
        self.is_worth_watching = (is_slow or bool(paths)) and len(self._told) < _MOST_WRITTEN
        if paths:
            self._tell(paths)


def _line_in(cell: str) -> int:
    frames = traceback.walk_stack(sys._getframe())
    return next((line for frame, line in frames if frame.f_code.co_filename == cell), 0)
