"""Starts a function of nbgpu in a new interpreter. This file is also the script that the interpreter runs."""

import contextlib
import importlib
import importlib.util
import json
import os
import sys


def command(function: str, *args: object) -> list[str]:
    """The command line that calls "module:function" with arguments that JSON can carry."""
    return [sys.executable, "-u", __file__, json.dumps([_import_path(), function, args])]


def _import_path() -> list[str]:
    """This process's `sys.path`, in an order in which a user's `random.py` cannot hide the real one."""
    entries = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    with contextlib.suppress(OSError):  # the working directory may have been deleted
        here = os.path.realpath(os.getcwd())
        entries.sort(key=lambda entry: os.path.realpath(entry) == here and not _is_library(entry))
    return sorted(entries, key=lambda entry: not _is_standard(entry))


def _is_standard(entry: str) -> bool:
    return entry == os.path.dirname(os.__file__) or os.path.basename(entry) in ("lib-dynload", "DLLs")


def _is_library(entry: str) -> bool:
    return _is_standard(entry) or entry.endswith(("site-packages", "dist-packages"))


def _import_own_package() -> None:
    """Import the nbgpu that this file belongs to, without putting its neighbours on the path."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    spec = importlib.util.spec_from_file_location("nbgpu", os.path.join(root, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["nbgpu"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["nbgpu"])


def _main() -> None:
    sys.path[:], function, args = json.loads(sys.argv.pop())
    _import_own_package()
    module, _, name = function.partition(":")
    getattr(importlib.import_module(module), name)(*args)


if __name__ == "__main__":
    _main()
