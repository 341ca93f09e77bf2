"""Tells the libraries that are installed from the modules that the user is working on."""

import contextlib
import functools
import glob
import os
import re
import sys
import sysconfig
from types import ModuleType

from nbgpu._util import own_attributes

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_OWN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def source_file(module: object) -> str | None:
    """A module's `__file__`, or None for one without, and for any other object. No lazy module is woken."""
    file = own_attributes(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return file if isinstance(file, str) else None


def is_installed(module: ModuleType) -> bool:
    file = source_file(module)
    return file is not None and is_installed_file(file)


def is_installed_file(file: str) -> bool:
    """Whether a file belongs to the standard library, to nbgpu, or to a package that pip has installed."""
    if file.startswith((_STANDARD, _OWN)) or any(folder in file for folder in _PACKAGE_FOLDERS):
        return True
    folders = (
        os.path.join(entry, "") for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)
    )
    inside = ((folder, file[len(folder) :]) for folder in folders if file.startswith(folder))
    return any(rest.partition(os.sep)[0] in _installed_in(folder) for folder, rest in inside)


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The top-level names that `pip install --target` has put into a folder."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
            names.update(re.split("[/,]", line, maxsplit=1)[0] for line in lines)
    return frozenset(names)
