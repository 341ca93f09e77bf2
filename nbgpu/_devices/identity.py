"""Which worker this process is, if it is one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from nbgpu._devices.cuda.libraries import current_gpu, is_available, torch_device

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's `index` among `count`, and the notebook's index of its `gpu`, which is None on the CPU."""

    index: int
    count: int
    gpu: int | None


own: WorkerInfo | None = None
own_device: int | None = None


def worker() -> WorkerInfo | None:
    """Return the worker that runs this code, or None in the notebook."""
    return own


def device() -> "torch.device":
    """Return the device to use here: a worker's own, or in the notebook the current GPU or else the CPU."""
    import torch

    gpu = (own_device if own else current_gpu()) if is_available() else None
    return cast(torch.device, torch_device(gpu))
