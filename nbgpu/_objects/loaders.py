"""What a library's file tells about its data loader, so that a whole loop's workers can read the data set.

A loader does two things: it chooses the indices of each batch, and it reads them. `Loading` has them apart.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from nbgpu._util.libraries import ClassTable

BatchReader = Callable[[Any], Any]
"""Gives the batch for some indices. It can be pickled if the data set can. It raises where it notices that
its batch would not be the loader's."""


class Loading(Protocol):
    """One iteration over a loader. Making it has no effect."""

    reader: BatchReader
    processes: int  # how many the loader starts to read in, or 0 if it reads in the caller's
    ahead: int  # for how many batches it takes the indices before they are asked for
    has_known_sampler: bool  # only the first indices may draw from a global generator, and none runs any code
    telling_words: frozenset[str]  # attributes by which code can tell in which process it reads

    def label(self) -> str:
        """The data set's class and length."""

    def begin(self) -> Iterator[Any]:
        """Draw from the random generators as `iter(loader)` does. Gives the indices of each batch."""

    def batches(self, indices: Iterator[Any], first: int) -> Iterator[Any]:
        """Read these as the loader does, in its own processes if it has any. It draws nothing for itself.

        `first` is the number of the first batch. Those before it must not have drawn random numbers.
        """


LOADERS = ClassTable[Callable[[Any], Loading | None]]()
"""Takes a loader apart. None says that only the loader itself can give its batches."""


def loading_of(value: object) -> Loading | None:
    take_apart = LOADERS.get(type(value))
    return None if take_apart is None else take_apart(value)
