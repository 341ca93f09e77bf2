"""Tells the libraries that are installed from the modules that the user is working on."""

import os
import sysconfig
from types import ModuleType

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_OWN = os.path.join(os.path.dirname(__file__), "")


def source_file(module: object) -> str | None:
    # Through the class, because a lazy module imports something at any look at its attributes.
    file = (
        object.__getattribute__(module, "__dict__").get("__file__")
        if issubclass(type(module), ModuleType)
        else None
    )
    return file if isinstance(file, str) else None


def is_installed(module: ModuleType) -> bool:
    file = source_file(module)
    return file is not None and is_installed_file(file)


def is_installed_file(file: str) -> bool:
    return file.startswith((_STANDARD, _OWN)) or any(folder in file for folder in _PACKAGE_FOLDERS)
