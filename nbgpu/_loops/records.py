"""What a worker reports of one pass of a loop. Checkpoints store it, so it is plain data."""

import logging
from collections.abc import Hashable
from typing import Any, NamedTuple

from typing_extensions import NotRequired, TypedDict

from nbgpu._objects.ledger import Path
from nbgpu._transfer.pickling.exceptions import PackedError

FORMAT = 1
END = -1  # in place of a step's number, for the event that ends a pass
CUT_SHORT = "<cut short>"  # among an event's settings: an operand has raised, so only the lookup is done
FIRST_WARNING = "first warning"  # among a pass's displays: the text that follows is to be shown only once

Event = tuple[int, dict[str, object] | None, Any]
"""A step's number, the settings that hold for it, and its content.

The settings are the `surroundings` that a `with` had changed, and the states of generators that the pass has
seeded.

The content is a tuple of the step's operands and a dict of the names to bind. Unless all are plain, it is a
pickle of these, of a list of patches, and of the objects to which later events may refer.
"""

Facet = tuple[Path, str]
"""The path of a model, and a part of its state that a pass can overwrite as a whole.

The text begins with the kind: "weights", "mode", "place" (device and dtype), "gradients", "fit" or
"parameter". The rest tells which submodule or parameter, and how. A pass depends on an earlier one if it uses
a kind of facet that the earlier one has changed, and has not overwritten that facet first.
"""

Place = tuple[Path, Hashable]
"""An object's path, and a part of it: an attribute's name, a key as `(key,)`, `ELEMENTS` or `ORDER`."""
GLOBALS: Path = ()  # the path of the notebook's globals, whose attributes are their names
ORDER = "<order>"  # of a dict's keys

Reads = tuple[list[Hashable], list[Hashable] | None]
"""The parts of an object that a pass read before it wrote them; and, if it read the object as a whole, the
parts that it had written by then."""


FileUse = tuple[str, str]
"""A file's absolute path, and "read", "write" or "append"."""

Appended = tuple[int, str, bytes, bool]
"""A stamp, a path, the bytes that the work has appended there, and whether it has written them itself."""


NewHandler = tuple[str, str | None, int, logging.Formatter | None]
"""A log handler's file, or "stdout" or "stderr"; its encoding, its level and its formatter."""

HandlerChange = tuple[str, bool, int, bool, list[NewHandler | None]]
"""A logger's name, whether a pass has removed its handlers, its level, whether it propagates, and the
handlers that the pass has added."""


class FileReport(TypedDict):
    """What the work of a pass has done with files, in the terms of `_loops.files`."""

    name: str  # which no other has
    stamp: int  # at its end
    touched: bytes  # four numbers of 64 bits for each key: its digest, and the fields of its `Touch`
    appended: list[Appended]
    patterns: list[tuple[str, int]]  # as in `Claimant`
    has_missed: bool  # it has looked for something in vain, after a step
    temporary: NotRequired[list[str]]  # its own files and folders that are gone, if a step may have used them
    spoilt_by: str  # a key because of which it must run again, or ""


class Refusal(NamedTuple):
    """Why a pass has no effect but in its worker. A record with one is never stored."""

    names: list[str]  # the variables that tie it to other passes
    reason: str
    advice: str = ""
    is_lasting: bool = False  # every pass is likely to do the same


class Record(TypedDict):
    """All that the notebook needs to check one pass, and to replay its bookkeeping.

    A key that is not required is there only if it has something to say.
    """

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
    files: dict[FileUse, int]  # only from another machine; with the line of the cell that opened it, or 0
    refusal: Refusal | None
    since: NotRequired[int]  # as in `LoopPlan`
    views: NotRequired[
        list[tuple[int, Any]]
    ]  # that the pickles name: each one's base in `places`, and layout
    assigned: NotRequired[list[Place]]  # left otherwise than the pass found them
    reads: NotRequired[dict[Path, Reads]]  # for each object that was traced
    reseeded: NotRequired[dict[Path, Any]]  # the last states of the generator objects that it seeded
    is_by_chance: NotRequired[bool]  # it may build on what it assigned, with random numbers of its own
    file_report: NotRequired[FileReport]
    log_handlers: NotRequired[list[HandlerChange]]
    has_drawn: NotRequired[bool]  # from a stream that it has not seeded
    error: NotRequired[PackedError]  # with which it has ended. Such a record is never stored.
    is_only_told: NotRequired[bool]  # of that error: no step is to be done but those of an `except`
