"""Notes which files the work of a pass opens. Two passes with one `best.pt` would read each other's."""

import builtins
import contextlib
import io
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._protocol.records import FileUse

# Libraries share these among processes on purpose.
_NOT_THE_USERS = re.compile(
    r"^/(dev|proc|sys)/|[/\\](\.\w+|__pycache__|(site|dist)-packages|torchinductor_\w*)[/\\]|\.(lock|pyc?)$"
)
_MOST_READ = 64  # names of files that a pass only reads; a data set has millions


@contextlib.contextmanager
def noting_files(uses: dict[FileUse, int], cell: str, names: dict[str, Any]) -> Iterator[None]:
    """Fill `uses`, each with its line in the file `cell`. `names` are the globals, with IPython's `open`."""

    def note(file: object, mode: str) -> None:
        kind = "append" if "a" in mode else "write" if "w" in mode or "x" in mode else "read"
        if isinstance(file, str | os.PathLike) and isinstance(path := os.path.abspath(file), str):
            is_wanted = kind != "read" or len(uses) < _MOST_READ or (path, "write") in uses
            if is_wanted and (path, kind) not in uses and not _NOT_THE_USERS.search(path):
                uses[path, kind] = _line_in(cell)

    def noting(opener: Callable[..., Any], usual_mode: str) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            mode = args[1] if len(args) > 1 else keywords.get("mode", usual_mode)
            note(args[0] if args else keywords.get("file"), str(mode))
            return opener(*args, **keywords)

        return call

    openers = [(vars(builtins), "open", "r"), (vars(io), "open", "r")]
    if getattr(names.get("open"), "__wrapped__", None) is io.open:
        openers.append((names, "open", "r"))
    if saving := sys.modules.get("torch.serialization"):  # It writes in C++.
        openers.append((vars(saving), "_open_zipfile_writer", "w"))
    with contextlib.ExitStack() as undo:
        for home, name, mode in openers:
            undo.callback(home.__setitem__, name, home[name])
            home[name] = noting(home[name], mode)
        yield


def _line_in(cell: str) -> int:
    frames = traceback.walk_stack(sys._getframe())
    return next((line for frame, line in frames if frame.f_code.co_filename == cell), 0)
