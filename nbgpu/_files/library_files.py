"""Tells the user's files from those that libraries share among processes on purpose.

Those are caches, lock files and the like. They are never undone, and nothing waits for them. A library that
is not known here costs only time: its cache counts as the user's file, which the first pass makes.
"""

import functools
import os
import re
import sys
from types import FrameType

from nbgpu._util.installed import is_installed_file

OWNERS = {"importlib", "_frozen_importlib", "zipimport", "pkgutil", "nbgpu._tracking"}
"""The code that uses only such files: packages, modules, and functions as "module:function". Libraries'
files add to it."""

_FOLDERS = re.compile(r"^/(dev|proc|sys)/|[/\\](__pycache__|(site|dist)-packages)[/\\]")
_PASSING_ON = {"genericpath", "logging", "nbgpu", "ntpath", "pathlib", "posixpath"}
_is_installed = functools.lru_cache(4096)(is_installed_file)


def is_in_their_folder(folder: str) -> bool:
    """Whether a folder is the system's, a package's or the usual one for caches. It ends in a separator."""
    if _FOLDERS.search(folder):
        return True
    caches = _real_folder(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return folder.startswith(caches) and not os.path.join(os.getcwd(), "").startswith(caches)


def is_theirs(path: str) -> bool:
    """Whether the running code uses this path for a library's own ends.

    The user's code may lie between such a library and the file, as a function that it maps does. Then it is
    the user's file, unless that code is a module which is being imported.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module == "__main__" or not isinstance(module, str):
            break
        if _is_owner(module, code.co_name):
            return True
        if code.co_name != "<module>" and code.co_filename[:1] != "<" and not _is_installed(code.co_filename):
            break
        frame = frame.f_back
    return path.endswith(".lock")


def is_users(frame: FrameType | None) -> bool:
    """Whether the user's own code has made a call, itself or through the standard library."""
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _PASSING_ON:
        frame = frame.f_back
    return frame is not None and not _is_installed(frame.f_code.co_filename)


def _is_owner(module: str, function: str) -> bool:
    return f"{module}:{function}" in OWNERS or not OWNERS.isdisjoint(_with_packages(module))


@functools.cache
def _with_packages(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


@functools.cache
def _real_folder(folder: str) -> str:
    return os.path.join(os.path.realpath(folder), "")
