"""What the libraries' files tell about their classes, beside how to read and to pickle them."""

from collections.abc import Callable
from typing import Any

from nbgpu._util.libraries import ClassSet, ClassTable

CACHES = ClassTable[Callable[[Any, str], bool]]()
"""Says whether an object's attribute of that name is a cache: using the object fills it, and no result
depends on it. A pass of a loop may change it, and so may an item that has promised only to read. The next
item still gets a new copy; a reader in `kinds.KINDS` spares that too."""

REFITS = ClassTable[Callable[[Any], bool]]()
"""Says whether an estimator's `fit` starts anew, whatever it was fitted to before."""

SCRATCH = ClassTable[Callable[[Any], tuple[str, ...]]]()
"""Gives the attributes that every use overwrites. A worker puts them back, and needs no new copy."""

UNPICKLED_STATE = ClassTable[Callable[[Any], object]]()
"""Reads the state that an opaque object leaves out of its pickle."""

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

BARS = ClassSet()
"""Progress bars."""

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
