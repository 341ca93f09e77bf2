"""Tells which failures may be the fault of the workers that a pool has added, and not of the item.

Neighbours can cost an item its memory, its time limit, a port or a lock, and libraries have no common way to
say so. So a failure counts as such unless it is of a kind that only the code itself can cause.
"""

from nbgpu import _devices as devices
from nbgpu._protocol.messages import ItemId
from nbgpu._util.errors import Error, ItemTimeout, WorkerDied, type_and_text

_OF_THE_CODE = (
    *(ArithmeticError, AssertionError, AttributeError, FileNotFoundError, ImportError, LookupError),
    *(NameError, NotImplementedError, RecursionError, SyntaxError, TypeError, ValueError, Error),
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
    if isinstance(error, WorkerDied | ItemTimeout) or "memory" in type_and_text(error).lower():
        return True
    return not (isinstance(error, _OF_THE_CODE) or type(error).__module__ == "__main__")
