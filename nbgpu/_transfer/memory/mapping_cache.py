"""Copy-on-write mappings of shared memory, kept to serve one item after another and one call after another.

Mapping the pages of 512 MiB again, and unmapping them, takes about half as long as reading them. A mapping
can serve again if nothing has written to it. Linux's page table tells that without a look at the content:
a write gives the process a page of its own, which is no longer the file's.
"""

import contextlib
import functools
import mmap
import os
import sys
import weakref
from time import perf_counter

from nbgpu._devices.host import Mapping, at
from nbgpu._transfer.memory.payload import Block

_WORTH_CHECKING = 8 << 20
_BYTES_CHECKED_PER_SECOND = 100 << 30  # an item that is quicker than the check is better off without it
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in the last byte of an entry of /proc/self/pagemap
_UNWRITTEN = bytes(
    flags for flags in range(256) if not flags & _SWAPPED and (flags & _OF_FILE or not flags & _PRESENT)
)

_spares: dict[bytes, dict[tuple[int, int], Mapping]] = {}  # by the segment's key, then by place in it


class PrivateMapping:
    """A copy-on-write mapping of one block.

    Arrays hold this object. When the last has gone, an unwritten mapping goes back into the cache.
    """

    def __init__(self, block: Block) -> None:
        segment, place = block.segment, (block.offset, block.size)
        assert segment is not None
        key = segment.key if block.size >= _WORTH_CHECKING else None
        spare = _spares.setdefault(key, {}).pop(place, None) if key else None
        self._mapping = spare or Mapping(segment.descriptor.number, *place)
        self._size = block.size
        self._share_present: float | None = None  # at the last look that found it unwritten
        self.__array_interface__ = self._mapping.__array_interface__
        if key:
            weakref.finalize(self, _take_back, key, place, self._mapping, perf_counter()).atexit = False

    def covers(self, address: int) -> bool:
        return 0 <= address - self._mapping.address < self._size

    def is_written(self) -> bool | None:
        """Whether a page differs from the segment's. None where the system does not say."""
        return _look(self._mapping.address, self._size)[0]

    def renew(self, seconds: float) -> bool:
        """Make sure that it has the segment's content, after an item that took `seconds`. Say whether it has.

        Only the objects that are to have that content again may view it. Where items read a small part each,
        dropping the pages is quicker than looking at them.
        """
        is_quick = seconds * _BYTES_CHECKED_PER_SECOND < self._size
        if self._share_present is not None and (is_quick or self._share_present < 0.5):
            return self._mapping.drop_pages()
        is_written, self._share_present = _look(self._mapping.address, self._size)
        return is_written is False


def page_faults() -> object:
    """A value that stays equal only while no mapping gets its first write to a page."""
    assert sys.platform != "win32"  # which has no mappings
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt or object()  # A sandbox may not count them.


def forget(key: bytes) -> None:
    """Unmap the spare mappings of a segment that the notebook has dropped."""
    _spares.pop(key, None)


def _take_back(key: bytes, place: tuple[int, int], mapping: Mapping, since: float) -> None:
    """Put a mapping that no array views into the cache, if it is unwritten and was worth the look."""
    was_worked_on = (perf_counter() - since) * _BYTES_CHECKED_PER_SECOND > place[1]
    with contextlib.suppress(KeyError):  # The segment is forgotten
        if was_worked_on and _look(mapping.address, place[1])[0] is False:
            _spares[key][place] = mapping


def _look(address: int, size: int) -> tuple[bool | None, float]:
    """Whether a mapping has been written to, and the share of its pages that are present."""
    pages = -(-size // mmap.PAGESIZE)
    at(address, 1)[0]  # Where a sandbox answers with zeros, not even this page counts as present.
    try:
        flags = os.pread(_page_map(os.getpid()), 8 * pages, 8 * (address // mmap.PAGESIZE))[7::8]
    except OSError:
        return None, 0
    if len(flags) != pages or not flags[0]:
        return None, 0
    return bool(flags.translate(None, _UNWRITTEN)), 1 - flags.count(0) / pages


@functools.cache
def _page_map(pid: int) -> int:
    """The descriptor of this process's page table. Cached by `pid`, or a fork would read its parent's."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)
