"""Finds the pass that has read what an earlier one assigned, while its worker still had the old value."""

from collections.abc import Hashable

from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._loops.records import GLOBALS, ORDER, Place, Reads, Record
from nbgpu._objects.ledger import ELEMENTS, Path, label


class StalePlaces:
    """The attributes, keys and globals that the passes of one round have changed so far."""

    def __init__(self) -> None:
        self._parts: dict[Path, set[Hashable]] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, record: Record) -> None:
        for path, part in record.get("assigned", ()):
            self._parts.setdefault(path, set()).add(part)

    def check(self, record: Record) -> None:
        """Raise unless the pass is known to have overwritten each of them, or to have left it alone."""
        for path, parts in self._parts.items():
            read = _first_read(parts, record.get("reads", {}).get(path))
            if read:
                raise conflict_over((path, min(read, key=str)))


def _first_read(stale: set[Hashable], reads: Reads | None) -> set[Hashable]:
    if reads is None:
        return stale
    singly, before_whole = reads
    found = stale & {*singly, *((ELEMENTS, None) if any(type(each) is not str for each in singly) else ())}
    return found if before_whole is None else found | stale.difference(before_whole)


def variable_of(place: Place) -> str:
    path, part = place
    return str(part if path == GLOBALS else path[0])


def conflict_over(place: Place) -> Conflict:
    path, part = place
    is_attribute = type(part) is str and part not in (ELEMENTS, ORDER)
    root, *steps = [*path, str(part)] if is_attribute else path
    changed = label([str(root).replace(":", "."), *steps])
    reason = f"a pass changes `{changed}`, which the next one starts from"
    return Conflict(reason, [variable_of(place)], Remedy.RETRY)
