"""Run a notebook cell over many items on all your GPUs, and get the values back.

%load_ext nbgpu

%%gpu_map j in range(4) -o results
X.cuda() ** j
"""

from typing import TYPE_CHECKING, Any

from nbgpu import _imports, _magics
from nbgpu._api.background import Job
from nbgpu._api.default import default_pool
from nbgpu._api.functions import imap, map, setup
from nbgpu._api.latest import last
from nbgpu._api.pool import Pool
from nbgpu._api.results import Missing, Results
from nbgpu._api.spawning import spawn
from nbgpu._errors import Error, ItemTimeout, OptionError, RemoteError, TransferError, Warning, WorkerDied
from nbgpu._runtime.identity import WorkerInfo, device, worker

if TYPE_CHECKING:
    from nbgpu._api.loader import DataLoader

__version__ = "0.1.0"
__all__ = [
    "DataLoader",
    "Error",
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
    "last",
    "map",
    "setup",
    "spawn",
    "worker",
]

load_ipython_extension = _magics.register


def __getattr__(name: str) -> Any:
    if name != "DataLoader":
        raise AttributeError(f"module 'nbgpu' has no attribute {name!r}")
    from nbgpu._api.loader import DataLoader  # It imports torch.

    return DataLoader


def _joblib_backend(**options: Any) -> Any:
    from nbgpu._api.joblib_backend import Backend

    return Backend(**options)


_imports.when_imported("joblib", lambda joblib: joblib.register_parallel_backend("nbgpu", _joblib_backend))
