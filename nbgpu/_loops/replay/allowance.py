"""Bounds the memory that the records and items of finished passes take, as they wait for `--resume`."""

from nbgpu._loops.records import Record
from nbgpu._objects.patches import snapshot

ALLOWED = 32 << 20  # bytes
WHEN_COMPLETE = 1 << 20
OVERHEAD = 1024  # bytes of Python's own objects, for a record, an array or an item


class Allowance:
    """The memory that one run of a cell may fill with the records and items of passes that are done."""

    def __init__(self) -> None:
        self.spent = 0

    def claim(self, size: int) -> bool:
        fits = self.spent + size <= ALLOWED
        self.spent += size if fits else 0
        return fits


def size_of(record: Record) -> int:
    return record["size"] + OVERHEAD * (1 + len(record["leaves"]))


def spare_copy(record: Record) -> Record:
    """The same record, with arrays of its own: the notebook's variables take over those that are replayed."""
    return {**record, "leaves": list(map(snapshot, record["leaves"]))}
