"""Tells which failures may be the fault of the workers that a pool has added, and not of the item.

Neighbours can cost an item its memory, its time limit, a port or a lock. Libraries have no common way to say
so, and so this goes by the words of the error. Any other failure is the item's own: to run that item again
would only repeat its effects.
"""

import re

from nbgpu import _devices as devices
from nbgpu._protocol.messages import ItemId
from nbgpu._util.errors import ItemTimeout, WorkerDied, type_and_text

_SIGNS = re.compile(
    r"out of (shared )?memory|(not enough|insufficient|free) memory|alloc|resource.?(exhausted|temporarily)"
    r"|(cublas|cudnn|cusolver|cufft|cusparse)(_status)?_(internal|not_init|execution)|unable to find .*engine"
    r"|already in use|too many open files|no space left|start new thread|is locked|timed out|timeout"
    r"|killed by signal|exited unexpectedly",
    re.IGNORECASE,
)


def lacks_room(error: BaseException) -> bool:
    """Whether an error says that there was not enough memory, or no room for a process on the GPU."""
    return isinstance(error, MemoryError) or devices.is_out_of_memory(error) or devices.is_gpu_taken(error)


class Suspects:
    """The failed items that are to run alone, and the kinds of failure that have come there too."""

    def __init__(self) -> None:
        self._tried: dict[ItemId, type] = {}
        self._cleared: set[type] = set()

    def takes(self, item: ItemId, error: BaseException) -> bool:
        """Say whether an item that has failed among neighbours is to run again without them."""
        if type(error) in self._cleared or not _may_be_of_neighbours(error):
            return False
        self._tried[item] = type(error)
        return True

    def clears(self, item: ItemId, error: BaseException) -> bool:
        """Say whether an item has failed alone as it did among neighbours, who are then not to blame."""
        if self._tried.pop(item, None) is not type(error):
            return False
        self._cleared.add(type(error))
        return True


def _may_be_of_neighbours(error: BaseException) -> bool:
    return isinstance(error, WorkerDied | ItemTimeout) or _SIGNS.search(type_and_text(error)) is not None
