"""Sorts a graph's entries into groups, and tells whether a group's objects can serve another item."""

import itertools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from nbgpu._objects import traits
from nbgpu._objects.contents import Contents, MemoryRange
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.watch import Watch
from nbgpu._transfer.memory.buffers import Memory
from nbgpu._transfer.memory.mapping_cache import PrivateMapping
from nbgpu._transfer.pickling.deserializer import Deserializer

_MOST_UNWATCHED = 16  # items in a row, for a group that keeps changing
_QUICK = 0.002  # seconds; a check this short is always worth it


@dataclass(eq=False)
class OpenEntry:
    """One entry of a graph, and its objects while it is open."""

    label: str
    is_read_only: bool
    start: int  # of its pickle
    name: str = ""
    value: Any = None
    opening: Deserializer | None = None
    memo: dict[int, Any] | None = None
    binds: list[str] = field(default_factory=list)  # the globals that opening it binds
    blocks: set[int] = field(default_factory=set)
    refers_to: set["OpenEntry"] = field(default_factory=set)
    seconds: float = 0.0  # that its last opening took
    has_failed: bool = False  # It could not be opened, and the call does without it.


class Group:
    """Entries that share objects or memory, and so are checked and opened again together.

    A check pays only if it is quicker than opening, and if it often finds no change. So the group keeps
    count, and goes unwatched where that does not hold. An unwatched group is opened anew for every item.
    """

    def __init__(self, entries: list[OpenEntry]) -> None:
        self.entries = entries
        self.blocks = {block for entry in entries for block in entry.blocks}
        self.watch: Watch | None = None
        self.mappings: list[PrivateMapping] = []  # the private mappings, whose page table tells of writes
        self.is_spent = False  # an item was given a part that is not watched
        self.is_known_unchanged = False  # found so at the end of the last item
        self.notes: Any = None  # what a runner that audits has noted of the open group
        self.seconds = 0.0  # that its last opening took
        self.was_changed = False  # by some item
        self.cost = 0.0  # seconds spent on checks and further copies
        self._lenient_watch: Watch | None = None  # of a read-only group
        self._contents: Contents | None = None
        self._scratch: list[Callable[[], None]] = []  # each puts some back
        self._misses = 0  # checks in a row that found it changed or held
        self._slow_checks = 0  # checks in a row that took far longer than opening
        self._unwatched = 0  # openings that are still to go unwatched

    @property
    def label(self) -> str:
        """A name for messages: that of the entry which was slowest to open."""
        return max(self.entries, key=lambda entry: entry.seconds).label

    @property
    def size(self) -> int:
        """The bytes of the pickles that are open."""
        return sum(entry.opening.position - entry.start for entry in self.entries if entry.opening)

    def is_worth_watching(self) -> bool:
        """Say at each opening whether to watch. Not for a while after several changed copies in a row."""
        self._unwatched -= 1
        return self._unwatched < 0 and self._slow_checks < 3

    def begin_watch(
        self, memories: dict[int, Memory], names: dict[str, Any], skip: Container[int], owners: Container[int]
    ) -> None:
        """Note the state of the objects and their host memory. `skip` and `owners` are as in `Watch`."""
        own = [memories[block] for block in self.blocks]
        roots = [entry.value for entry in self.entries] + [each for memory in own for each in memory.owners]
        roots += [names.get(name) for entry in self.entries for name in entry.binds]
        self.watch = Watch(roots, skip, owners)
        self._scratch = _scratch_in(self.watch.objects)
        if self.entries[0].is_read_only:
            self._lenient_watch = Watch(roots, skip, owners, Leniency())
        # Where opening has written to a mapping, its pages no longer tell what an item writes.
        self.mappings = [
            memory.mapping for memory in own if memory.mapping and not memory.mapping.is_written()
        ]
        spans = [
            MemoryRange(m.address, m.size, None)
            for m in own
            if not m.on_gpu and m.mapping not in self.mappings
        ]
        self._contents = Contents(spans) if spans else None

    def reset_scratch(self) -> None:
        """Put back what a library overwrites at every use, which is not worth a new copy."""
        for put_back in self._scratch:
            put_back()

    def has_changed(self) -> bool:
        """Whether its objects may have changed, or its memory on the host outside the private mappings."""
        watch = self._lenient_watch or self.watch
        if watch is None or self.is_spent or watch.has_changed():
            return True
        return self._contents is not None and not self._contents.are_unchanged()

    def can_serve_again(self) -> bool:
        """Whether it is as it was opened, and nothing but the graph holds a part of it."""
        watch = self.watch
        if watch is None:
            return False
        start = perf_counter()
        is_unchanged = self.is_known_unchanged or not self.has_changed()
        self.is_known_unchanged = False
        self.was_changed |= not is_unchanged
        is_intact = is_unchanged and not watch.is_held(thorough=self.seconds > _QUICK)
        seconds = perf_counter() - start
        self.cost += seconds
        is_slow = seconds > _QUICK and seconds > 2 * self.seconds
        self._slow_checks = self._slow_checks + 1 if is_slow else 0
        self._misses = 0 if is_intact else self._misses + 1
        if self._misses > 2:
            self._unwatched = min(2 ** (self._misses - 3), _MOST_UNWATCHED)
        return is_intact and self._slow_checks < 3

    def close(self) -> None:
        """Drop the objects. The counts of how well watching pays are kept."""
        self.watch, self._contents, self.mappings, self.is_spent = None, None, [], False
        self._lenient_watch, self.notes, self.is_known_unchanged = None, None, False
        self._scratch = []
        for entry in self.entries:
            entry.value = entry.opening = entry.memo = None


def grouped(entries: list[OpenEntry]) -> list[Group]:
    """Join the entries that refer to each other's objects, or that view one block."""
    members = {entry: [entry] for entry in entries}
    first_to_view: dict[int, OpenEntry] = {}
    for entry in entries:
        for other in entry.refers_to | {first_to_view.setdefault(block, entry) for block in entry.blocks}:
            smaller, larger = sorted((members[entry], members[other]), key=len)
            if smaller is not larger:
                larger += smaller
                members.update(dict.fromkeys(smaller, larger))
    return [Group(each) for each in {id(each): each for each in members.values()}.values()]


def watched_ids(groups: Iterable[Group]) -> set[int]:
    """The ids of the objects that these groups watch."""
    return set(itertools.chain.from_iterable(group.watch.ids for group in groups if group.watch))


def _scratch_in(objects: list[object]) -> list[Callable[[], None]]:
    finders = {cls: finder for cls in set(map(type, objects)) if (finder := traits.SCRATCH.get(cls))}
    owners = [each for each in objects if type(each) in finders] if finders else []
    return list(filter(None, (finders[type(each)](each) for each in owners)))
