"""Hands a private mapping on to the next item, if nothing refers to it and nothing has written to it.

Mapping the pages of 512 MiB again, and unmapping them, takes about half as long as reading them.
"""

import contextlib
import functools
import mmap
import os
import weakref
from time import perf_counter

from nbgpu._transfer.host import Mapping
from nbgpu._transfer.parcel import Block

_WORTH_CHECKING = 8 << 20
_BYTES_CHECKED_PER_SECOND = 100 << 30  # an item that is quicker than the check is better off without it
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in the last byte of an entry of /proc/self/pagemap
_UNWRITTEN = bytes(
    flags for flags in range(256) if not flags & _SWAPPED and (flags & _OF_FILE or not flags & _PRESENT)
)

_spares: dict[bytes, dict[tuple[int, int], Mapping]] = {}  # by the segment's key, then by place in it


class Loan:
    """What arrays refer to in place of the mapping, so that it is known when the last one has gone."""

    def __init__(self, mapping: Mapping) -> None:
        self.__array_interface__ = mapping.__array_interface__


def borrow(block: Block) -> Mapping | Loan:
    """A private mapping of a block that is in a segment."""
    segment, place = block.segment, (block.offset, block.size)
    assert segment is not None
    if segment.key is None or block.size < _WORTH_CHECKING:
        return Mapping(segment.descriptor.number, *place)
    spare = _spares.setdefault(segment.key, {}).pop(place, None)
    mapping = spare or Mapping(segment.descriptor.number, *place)
    loan = Loan(mapping)
    weakref.finalize(loan, _take_back, segment.key, place, mapping, perf_counter()).atexit = False
    return loan


def forget(key: bytes) -> None:
    """The notebook has dropped that segment."""
    _spares.pop(key, None)


def _take_back(key: bytes, place: tuple[int, int], mapping: Mapping, since: float) -> None:
    was_worked_on = (perf_counter() - since) * _BYTES_CHECKED_PER_SECOND > place[1]
    with contextlib.suppress(OSError, KeyError):  # a sandbox has no page map; the segment is forgotten
        if was_worked_on and _is_unwritten(mapping.address, place[1]):
            _spares[key][place] = mapping


def _is_unwritten(address: int, size: int) -> bool:
    """A write gives a private mapping a page of its own, which is no longer the file's."""
    pages = -(-size // mmap.PAGESIZE)
    entries = os.pread(_page_map(os.getpid()), 8 * pages, 8 * (address // mmap.PAGESIZE))
    flags = entries[7::8]
    # Where a sandbox answers with zeros, no page counts as present.
    return len(flags) == pages and not flags.translate(None, _UNWRITTEN) and flags.count(0) < pages


@functools.cache
def _page_map(pid: int) -> int:
    """One for each process, since a fork would read that of its parent."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)
