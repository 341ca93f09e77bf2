"""Tells how many of a graph's entries to open, and sorts the open ones into groups."""

import itertools
import sys
from collections.abc import Iterable

from nbgpu._protocol.messages import Entry
from nbgpu._worker.groups import Group, OpenEntry


def count_to_open(entries: list[Entry]) -> int:
    """How many are needed, going by the packages that are imported. Each may refer to earlier ones."""
    needed = (n for n in range(len(entries), 0, -1) if (entries[n - 1].package or "sys") in sys.modules)
    return next(needed, 0)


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
