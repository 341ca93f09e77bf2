"""Lets pickles of the first release open, though they name private modules that have since moved."""

import sys
from collections.abc import Mapping
from types import ModuleType

_FORMER_PATHS = {
    "nbgpu._api.background": ["Job"],
    "nbgpu._api.default": ["default_pool"],
    "nbgpu._api.functions": ["imap", "map", "setup"],
    "nbgpu._api.latest": ["last"],
    "nbgpu._api.spawning": ["spawn"],
    "nbgpu._api.status": ["Status"],
    "nbgpu._display.views": ["WorkerStatus"],
    "nbgpu._runtime": [],
    "nbgpu._runtime.identity": ["device", "worker"],
    "nbgpu._transfer.cuda": ["DriverError"],
    "nbgpu._transfer.exceptions": ["_Described"],
}


def install(names: Mapping[str, object]) -> None:
    """Give each former module its objects from `names`. One that no longer exists gets a stand-in."""
    for path, held in _FORMER_PATHS.items():
        vars(sys.modules.setdefault(path, ModuleType(path))).update({name: names[name] for name in held})
