"""Takes back what discarded passes have added to files, so that running them again finds none of it.

A pass that skips its work where its output exists, or that appends a line, would otherwise meet its own
first run. A file that it has overwritten stays so, until that pass writes it again.
"""

import contextlib
import os
from collections.abc import Callable, Iterable

from nbgpu._protocol.messages import Writing


def take_back(writes: Iterable[Writing], is_discarded: Callable[[int], bool]) -> list[str]:
    """Remove the files that the discarded passes have made, and cut off what they have appended.

    Gives the files that another pass has appended to as well, which are left as they are.
    """
    earlier: set[str] = set()
    discarded: dict[str, list[Writing]] = {}
    for each in writes:
        if not is_discarded(each.position):
            earlier.add(each.path)
        else:
            discarded.setdefault(each.path, []).append(each)
    for path in discarded.keys() - earlier:
        sizes = [each.size for each in discarded[path]]
        with contextlib.suppress(OSError):  # The pass has removed it, or was stopped before it made it.
            if None in sizes:
                os.remove(path)
            elif all(each.appends for each in discarded[path]):
                os.truncate(path, min(size for size in sizes if size is not None))
    return sorted(
        path for path in discarded.keys() & earlier if any(each.appends for each in discarded[path])
    )
