"""What a pass gets in place of a loader's batch, where the workers read the data set.

`replay.batches` tells how that comes about, and `record.batches` reads them.
"""

from collections.abc import Callable
from typing import Any

READERS = "_nbgpu_readers"
"""The global that has each loader's `BatchReader` while the loop runs. Only an identifier is captured."""


class Placeholder:
    """Stands for one batch. `read` holds the batch itself, if the notebook has read that already.

    Args:
        loader: The position of its loader's reader in `READERS`.
        number: Its own position among that loader's batches.
        indices: Those of its samples.
        label: Describes the data set.
    """

    def __init__(self, loader: int, number: int, indices: Any, label: str) -> None:
        self.loader, self.number, self.indices, self.label = loader, number, indices, label
        self.read: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"batch {self.number} of {self.label}"


def placeholders_in(item: object) -> list[Placeholder]:
    """Those in an item of `zip` and `enumerate`, in the order in which they were made."""
    if type(item) is tuple:
        return [each for part in item for each in placeholders_in(part)]
    return [item] if type(item) is Placeholder else []


def with_batches(item: Any, read: Callable[[Placeholder], object]) -> Any:
    """The same item with a batch in the place of each."""
    if type(item) is Placeholder:
        return item.read[0] if item.read else read(item)
    return tuple([with_batches(part, read) for part in item]) if placeholders_in(item) else item
