"""Lets stored pickles open, though they name private modules that have since moved."""

import functools
import importlib
import sys
from types import ModuleType

# By the module that a released pickle names: the module that has the objects today, and their names.
_FORMER_PATHS = {
    "nbgpu._api.background": ("nbgpu", ["Job"]),
    "nbgpu._api.default": ("nbgpu", ["default_pool"]),
    "nbgpu._api.functions": ("nbgpu", ["imap", "map", "setup"]),
    "nbgpu._api.latest": ("nbgpu", ["last"]),
    "nbgpu._api.spawning": ("nbgpu", ["spawn"]),
    "nbgpu._api.status": ("nbgpu", ["Status"]),
    "nbgpu._display.views": ("nbgpu", ["WorkerStatus"]),
    "nbgpu._runtime": ("nbgpu", []),
    "nbgpu._runtime.identity": ("nbgpu", ["device", "worker"]),
    "nbgpu._transfer.bars": ("nbgpu._libraries.tqdm", ["_LeftBehind", "_count"]),
    "nbgpu._transfer.cuda": ("nbgpu", ["DriverError"]),
    "nbgpu._transfer.exceptions": ("nbgpu", ["_Described"]),
    "nbgpu._worker.remote_trial": ("nbgpu._search.remote_trial", ["RemoteStudy", "RemoteTrial"]),
}


def install() -> None:
    """Have each former module answer for its objects. One that does not exist today gets a stand-in."""
    for path in _FORMER_PATHS:
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, path)


def _find(path: str, name: str) -> object:
    present, names = _FORMER_PATHS[path]
    if name not in names:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    return getattr(importlib.import_module(present), name)
