"""What travels: a pickle, and beside it the memory of its arrays and tensors."""

import os
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu._devices import memory
from nbgpu._util.errors import OptionError
from nbgpu._util.memory_files import has_memory_files
from nbgpu._util.process import Descriptor


@dataclass(frozen=True)
class Route:
    """Which ways to the receivers are open. The default, plain bytes, works everywhere."""

    shared: bool = False  # large host memory may go in anonymous shared files
    gpus: frozenset[str | None] = frozenset([None])  # the receivers' GPUs; None takes CUDA data by the host
    same_files: bool = False  # the receivers see the sender's file system
    same_gpus: bool = False  # each receiver has all of `gpus`

    def by_host(self) -> "Route":
        """The same without CUDA IPC. The receivers then get a snapshot, which the sender cannot change."""
        return Route(self.shared, same_files=self.same_files)


def best_route(gpus: frozenset[str | None], *, same_files: bool = True) -> Route:
    """The quickest route that the platform and NBGPU_TRANSFER allow."""
    forced = os.environ.get("NBGPU_TRANSFER", "")
    if forced not in ("", "host", "stream"):
        raise OptionError(f"NBGPU_TRANSFER is {forced!r}. Set it to 'host' or 'stream', or unset it.")
    if forced == "stream" or not has_memory_files():
        return Route(same_files=same_files)
    route = Route(True, gpus, same_files)
    return route.by_host() if forced == "host" else route


@dataclass(eq=False)
class Segment:
    """An anonymous file that nobody writes to any more. Segments with equal keys have equal content."""

    descriptor: Descriptor
    size: int
    key: bytes | None = None

    def __post_init__(self) -> None:
        open_segments.add(self)


open_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()


@dataclass(eq=False, slots=True)
class Block:
    """A stretch of memory on its way. Its content is in `data` or in `segment`, or `export` leads to it.

    An export comes with one of the others if some receiver is on another GPU.
    """

    size: int
    gpu: int | None  # where the sender has it
    data: bytes | None = None
    segment: Segment | None = None
    offset: int = 0  # in the segment
    export: memory.Export | None = None
    is_read_only: bool = False  # by the promise of `share`

    @property
    def on_gpu(self) -> bool:
        return self.gpu is not None


class ViewLocation(NamedTuple):
    """Where one array lies in a block. All in bytes."""

    block: int  # or, inverted, a block of the payload whose objects this one shares
    offset: int
    strides: tuple[int, ...]


class Payload(NamedTuple):
    """One or more pickles in a row, with the memory of their arrays.

    A pickle names an array by a number, and `locations` says where in `blocks` that lies.
    """

    data: bytes
    blocks: list[Block]
    locations: list[ViewLocation]
    on_gpu: bool

    @property
    def is_small(self) -> bool:
        """Whether it is a few plain bytes, with no tie to its sender."""
        inline = all(block.data is not None and block.export is None for block in self.blocks)
        return inline and len(self.data) + sum(block.size for block in self.blocks) < 1 << 16

    @property
    def is_lent(self) -> bool:
        """Whether its sender must keep GPU memory as it is until the payload has been opened."""
        return any(block.export for block in self.blocks)


def reference(entry: int, position: int) -> int:
    """How a pickle names an object of another: by that entry's number, and the position in its memo."""
    return entry << 32 | position


def referred(number: int) -> tuple[int, int]:
    """The entry and the position that a `reference` stands for."""
    return divmod(number, 1 << 32)
