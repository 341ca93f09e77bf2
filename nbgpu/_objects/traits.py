"""What the libraries' files tell about their classes, beside how to read and to pickle them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from nbgpu._util.libraries import ClassSet, ClassTable

CACHES = ClassTable[Callable[[Any, str], bool]]()
"""Says whether an object's attribute of that name is a cache: using the object fills it, and no result
depends on it. A pass of a loop may change it, and so may an item that has promised only to read. The next
item still gets a new copy; a reader in `kinds.KINDS` spares that too."""

REFITS = ClassTable[Callable[[Any], bool]]()
"""Says whether an estimator's `fit` starts anew, whatever it was fitted to before."""

SCRATCH = ClassTable[Callable[[Any], Callable[[], None] | None]]()
"""For an object of which every use overwrites some part: gives a function that puts that part back as it is
now, or None if there is no such part. A worker calls it after each item, and needs no new copy."""

OPAQUE_STATE = ClassTable[Callable[[Any], object]]()
"""Reads all the state of an opaque object but its `__dict__`, in place of a pickle that is slow to make or
leaves something out. The value must stay equal for as long as that state does."""

LASTING_STATE = ClassTable[Callable[[Any, object], object]]()
"""Given an opaque object and its owner: the state that lasts from one use to the next, since the owner sets
all the rest each time. None says that all of its pickle counts. The owner is None where it is not known."""

STATE_AT_HOME = ClassTable[Callable[[Any], Any]]()
"""Turns the pickled state of a pass's object into the one that the notebook's object is to get."""

FRAMES = ClassTable[Callable[[Any, Any], None]]()
"""Tables of data. The function gives one, in place, the content of another."""

KEY_CONTENTS = ClassTable[Callable[[Any], tuple[str, list[object]]]]()
"""For an object whose pickle depends on how it was built: a word for its kind, and its content. A
checkpoint finds an item by these, so they must never change."""

HOLDS_THREADS = ClassTable[Callable[[Any], bool]]()
"""Says whether an object's attributes hold streams or threads. A checkpoint's recipe does not follow them."""

WRITERS = ClassSet()
"""What takes output, as a file, a bar or a tracker's run does. In a whole loop it stays in the notebook."""
for _package, _names in {
    "_csv": "writer",
    "csv": "DictWriter",
    "queue": "Queue",
    "shelve": "Shelf",
    "sqlite3": "Connection Cursor",
    "tarfile": "TarFile",
    "tempfile": "_TemporaryFileWrapper",
    "zipfile": "ZipFile",
}.items():
    WRITERS.include(_package, _names)

QUEUES = ClassSet()
"""What gives each of its values only once, as an iterator does, but by a method such as `get`."""
for _package, _names in {
    "_queue": "SimpleQueue",
    "multiprocessing": "Queue SimpleQueue _ConnectionBase",
    "queue": "Queue",
    "socket": "socket",
}.items():
    QUEUES.include(_package, _names)


class Bar(NamedTuple):
    """How to take a progress bar apart from its items, so that a loop can read those ahead of its count.

    Args:
        items_of: Gives the iterable that a bar is around, or None.
        total_of: Gives the number of items that it expects, or None.
        read_past: Given a bar and a function, has the next iteration over the bar give what the function
            makes of its items, and neither count nor close. Gives what calls that off; or None, where the bar
            is to be left as it is.
        iterate: Iterates over a bar, with these items in place of its own.
        with_items: A block in which an iteration that begins has these items in place of the bar's own. It
            gives False, and changes nothing, for a bar that may do more than to pass its items on.
    """

    items_of: Callable[[Any], object]
    total_of: Callable[[Any], int | None]
    read_past: Callable[[Any, Callable[[Iterable[Any]], Iterator[Any]]], Callable[[], None] | None]
    iterate: Callable[[Any, Iterable[Any]], Generator[Any, None, None]]
    with_items: Callable[[Any, object], AbstractContextManager[bool]]


class _BarTable(ClassTable[Bar]):
    def __contains__(self, cls: type) -> bool:
        return bool(self.all(cls))


BARS = _BarTable()
"""Progress bars."""

BAR_MAKERS: dict[tuple[str, str], Callable[..., Iterable[Any] | None]] = {}
"""By package and name, the functions and classes that make a bar. Given the same arguments, the value gives
the items that the bar would be around, or None."""

DRAWINGS = ClassSet()
"""Figures and their parts. Only their pickle tells their state, and merely showing them changes it."""

PLOT_RESULTS = ClassSet()
"""What plotting functions give back. A cell whose values are only these shows no table."""

ARRAYS = ClassSet()
"""Arrays with NumPy's interface."""

GPU_ARRAYS = ClassTable[Callable[[Any], int]]()
"""Arrays on a GPU, other than torch's. The function gives the address of the first element."""

DESCRIPTIONS = ClassTable[Callable[[Any], str]]()
"""Gives the few words that stand for an object in a table or a message."""

PICTURES = ClassTable[Callable[[Any], object]]()
"""Gives what an object's thumbnail is made from: one of Pillow's images, the bytes of a file, or None."""

THREAD_BOUND_PACKAGES = {"sqlite3", "_sqlite3", "tkinter", "_tkinter"}
"""The packages whose objects work only in the thread that made them, or only in the main one."""

DRAWING_MODULES: set[str] = set()
"""The modules whose functions draw on the current figure."""

TRACKER_MODULES: set[str] = set()
"""The modules whose functions log to the current run."""
