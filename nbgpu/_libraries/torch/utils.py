"""What `torch.utils` has: loaders with worker processes, and TensorBoard's writer."""

from typing import Any

from nbgpu._libraries.tensorboard import give_own_default_folder
from nbgpu._objects import traits
from nbgpu._objects.kinds import KINDS, State
from nbgpu._transfer.pickling.pickler import (
    reduces,
)
from nbgpu._util import own_attributes

_EPOCH = "_MultiProcessingDataLoaderIter"

traits.HOLDS_THREADS.add("torch", _EPOCH, lambda iterator: True)
traits.WRITERS.include("torch", "SummaryWriter")
give_own_default_folder("torch.utils.tensorboard.writer")


@reduces("torch", "DataLoader")
def _reduce_loader(pickler: object, loader: Any) -> Any:
    """Reduce a DataLoader without its persistent workers. Its copy starts its own."""
    if own_attributes(loader).get("_iterator") is None:
        return NotImplemented
    make, arguments, state, *rest = (*loader.__reduce_ex__(5), None)[:5]
    return make, arguments, {**state, "_iterator": None} if type(state) is dict else state, *rest


@KINDS.register("torch", _EPOCH)
def _read_epoch(iterator: Any) -> State:
    """Read a loader's iterator over worker processes. A persistent one starts anew for each epoch."""
    return None if iterator._persistent_workers else iterator._num_yielded, []
