"""Which worker this process is, if it is one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from nbgpu._devices.cuda.libraries import current_gpu, is_available, torch_device

if TYPE_CHECKING:
    import torch


class ListsGpus:
    """A base for frozen dataclasses with `gpu` and `gpus`. If only `gpu` is given, it fills in `gpus`."""

    gpu: int | None
    gpus: tuple[int, ...]

    def __post_init__(self) -> None:
        if not self.gpus and self.gpu is not None:
            object.__setattr__(self, "gpus", (self.gpu,))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()  # A pickle of release 0.1 has no `gpus`.


@dataclass(frozen=True)
class WorkerInfo(ListsGpus):
    """A worker's `index` among `count`, and the notebook's indices of its `gpus`.

    `gpu` is the first of these, or None on the CPU.
    """

    index: int
    count: int
    gpu: int | None
    gpus: tuple[int, ...] = ()


own: WorkerInfo | None = None  # set as a worker starts; None in the notebook
own_device: int | None = None  # the index by which the worker itself knows its first GPU


def worker() -> WorkerInfo | None:
    """Return the worker that runs this code, or None in the notebook."""
    return own


def device() -> "torch.device":
    """Return the device to use here: a worker's first, or in the notebook the current GPU or else the CPU."""
    import torch

    gpu = (own_device if own else current_gpu()) if is_available() else None
    return cast(torch.device, torch_device(gpu))
