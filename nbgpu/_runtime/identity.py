"""Which worker this process is, if it is one."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's `index` among `count`, and the notebook's index of its `gpu`, which is None on the CPU."""

    __module__ = "nbgpu"

    index: int
    count: int
    gpu: int | None


own: WorkerInfo | None = None
own_device: int | None = None


def worker() -> WorkerInfo | None:
    """The worker that runs this code, or None in the notebook."""
    return own


def device() -> "torch.device":
    """The device to use here: in a worker its own, and in the notebook the current GPU or else the CPU."""
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = own_device if own else current_gpu()
    return torch.device("cpu") if index is None else torch.device("cuda", index)


def current_gpu() -> int:
    """Unlike `torch.cuda.current_device`, this does not start CUDA."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda and cuda.is_initialized() else 0
