"""Run a notebook cell over many items on all your GPUs, and get the values back.

%load_ext nbgpu

%%gpu_map j in range(4) -o results
X.cuda() ** j
"""

from types import FunctionType
from typing import TYPE_CHECKING, Any

from nbgpu import _libraries, _util
from nbgpu._api import former_paths as _former_paths
from nbgpu._api.functions import imap, last, map, setup
from nbgpu._api.futures import Job
from nbgpu._api.optimize import optimize
from nbgpu._api.pool import Pool, default_pool
from nbgpu._api.results import Results
from nbgpu._api.spawn import spawn
from nbgpu._api.tracking import item, log
from nbgpu._calls.results import Missing
from nbgpu._devices import DriverError
from nbgpu._devices.identity import WorkerInfo, device, worker
from nbgpu._display.pool_status import Status
from nbgpu._display.views import WorkerStatus
from nbgpu._magics import load_ipython_extension
from nbgpu._tracking.current import ItemInfo
from nbgpu._transfer.pickling.exceptions import _Described
from nbgpu._util.errors import (
    Error,
    ItemTimeout,
    OptionError,
    RemoteError,
    TransferError,
    Warning,
    WorkerDied,
)
from nbgpu._util.import_hooks import when_imported as _when_imported

if TYPE_CHECKING:
    from nbgpu._dataloader.loader import DataLoader

__version__ = _util.VERSION
__all__ = [
    "DataLoader",
    "Error",
    "ItemInfo",
    "ItemTimeout",
    "Job",
    "Missing",
    "OptionError",
    "Pool",
    "RemoteError",
    "Results",
    "TransferError",
    "Warning",
    "WorkerDied",
    "WorkerInfo",
    "default_pool",
    "device",
    "imap",
    "item",
    "last",
    "log",
    "map",
    "optimize",
    "setup",
    "spawn",
    "worker",
]

# Not exports, but a pickle may hold them: in a pool's status, or in an item's error.
_STORED = (DriverError, Status, WorkerStatus, _Described)


def _publish(*definitions: Any) -> None:
    """Name `nbgpu` as the module of these and of their methods, so that a pickle survives any new layout."""
    for definition in definitions:
        methods = [each for each in vars(definition).values() if isinstance(each, FunctionType)]
        for each in (definition, *methods):
            each.__module__ = __name__


def __getattr__(name: str) -> Any:
    if name != "DataLoader":
        raise AttributeError(f"module 'nbgpu' has no attribute {name!r}")
    from nbgpu._dataloader.loader import DataLoader  # It imports torch.

    return DataLoader


def _joblib_backend(**options: Any) -> Any:
    from nbgpu._api.joblib_backend import JoblibBackend

    return JoblibBackend(**options)


_publish(*(globals()[name] for name in __all__ if name != "DataLoader"), *_STORED, load_ipython_extension)
_former_paths.install()
_libraries.install()
_when_imported("joblib", lambda joblib: joblib.register_parallel_backend("nbgpu", _joblib_backend))
_when_imported("torch", lambda torch: torch.serialization.add_safe_globals([Results, Missing]))
