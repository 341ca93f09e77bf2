"""What a worker reports of one pass of a loop. Checkpoints store it, so it is plain data."""

from typing import Any, TypedDict

from nbgpu._objects.ledger import Path
from nbgpu._worker.files import FileUse

FORMAT = 1
END = -1  # in place of a step's number, for the event that ends a pass

Event = tuple[int, dict[str, object] | None, Any]
"""A step's number, the settings of torch that a `with` had changed, and its content.

The content is a tuple of the step's operands and a dict of the names to bind. Unless all are plain, it is a
pickle of these, of a list of patches, and of the objects to which later events may refer.
"""

Facet = tuple[Path, str]
"""The path of a model, and a part of its state that a pass can overwrite as a whole.

The text begins with the kind: "weights", "mode", "place" (device and dtype), "gradients", "fit" or
"parameter". The rest tells which submodule or parameter, and how. A pass depends on an earlier one if it uses
a kind of facet that the earlier one has changed, and has not overwritten that facet first.
"""


class Record(TypedDict):
    """All that the notebook needs to check one pass, and to replay its bookkeeping."""

    format: int
    shape: str  # as in `LoopPlan`
    counters: tuple[object, ...]  # their values as the pass began
    events: list[Event]
    places: list[tuple[Path, str]]  # each object of the notebook's in the pickles: its path and class name
    leaves: list[object]  # the arrays and the like that the pickles name
    with_history: list[int]  # the leaves that were part of an autograd graph
    size: int  # roughly its bytes
    has_broken: bool  # the pass ended with `break`
    is_full: bool  # it has the last value of every name that the pass bound
    unbound: dict[str, str]  # names without a last value; and the reason, where it is worth telling
    overwritten: list[Facet]  # before the pass used them
    used: list[Facet]  # with only the kind as their text
    changed: list[Facet]  # left otherwise than the pass found them
    generators: list[Path]  # the random generators that it drew from
    files: dict[FileUse, int]  # with the line of the cell that opened it
    doubts: list[str]  # the parts of libraries' objects that it changed
    refusal: tuple[list[str], str] | None  # the variables that tie it to other passes, and how
