"""What a worker reports of one pass of a loop. Checkpoints store it, so it is plain data."""

from typing import Any, TypedDict

from nbgpu._objects.ledger import Path
from nbgpu._worker.files import FileUse

FORMAT = 1
END = -1  # in place of a step's number, for the event that ends a pass

Event = tuple[int, dict[str, object] | None, Any]
"""A step's number, the settings of torch that a `with` had changed, and its content.

That is a tuple of its operands and a dict of the names to bind. Unless all are plain, it is a pickle of
these, of a list of patches, and of the objects to which later events may refer.
"""

Facet = tuple[Path, str]
"""A model, and a side of it that a pass can overwrite. The first word of the text says which kind."""


class Record(TypedDict):
    format: int
    shape: str  # as in `LoopPlan`
    counters: tuple[object, ...]  # as the pass began
    events: list[Event]
    places: list[
        tuple[Path, str]
    ]  # of the notebook's objects that the pickles name, with their classes' names
    leaves: list[object]  # the arrays and the like that the pickles name
    with_history: list[int]  # the leaves that were part of an autograd graph
    size: int  # roughly its bytes
    has_broken: bool
    is_full: bool  # it has the last value of every name that the pass bound
    unbound: dict[str, str]  # names without a last value; and the reason, where it is worth telling
    overwritten: list[Facet]  # before the pass used them
    used: list[Facet]  # only the first word
    changed: list[Facet]
    generators: list[Path]  # that it drew from
    files: dict[FileUse, int]  # with the line of the cell that opened it
    doubts: list[str]  # the parts of libraries' objects that it changed
    refusal: tuple[list[str], str] | None  # the variables that tie it to other passes, and how
