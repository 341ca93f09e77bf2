"""Tells a look at a folder that only guards its making from one on which more depends.

    if not os.path.exists("out"):
        os.makedirs("out")

Every pass may find `out` missing here, though in the plain loop only the first does, and all ends the same.
With one more line in that block it would not.
"""

import ast
import functools
import linecache
import re
import sys
from types import FrameType

from nbgpu._code.paths import callee_word

Place = tuple[str, int]
"""A source file and a line in it."""

_PASSING_ON = re.compile(r"(os|genericpath|posixpath|ntpath|pathlib|nbgpu|fsspec)\b")
_MAKING = re.compile(r"mkdirs?|makedirs")


def place_of_look() -> Place | None:
    """The line that has asked for the running look at a path. None if that is part of making a folder."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _PASSING_ON.match(str(frame.f_globals.get("__name__"))):
        if _MAKING.fullmatch(frame.f_code.co_name):
            return None
        frame = frame.f_back
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def is_guard(place: Place) -> bool:
    return place[1] in _guards_in("".join(linecache.getlines(place[0])))


@functools.lru_cache(32)
def _guards_in(source: str) -> set[int]:
    """The lines of the tests of those `if` statements that do no more than to make a folder."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        match node:
            case ast.If(test, [ast.Expr(ast.Call() as call)], []) if _MAKING.fullmatch(callee_word(call)):
                lines.update(range(test.lineno, (test.end_lineno or test.lineno) + 1))
    return lines
