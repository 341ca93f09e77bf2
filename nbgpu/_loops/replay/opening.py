"""Opens a pass's record in the notebook: finds the objects that it refers to, and unpickles its events."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._loops.divide.program import Program
from nbgpu._loops.event_pickles import open_event, salvage_event, with_lost_history
from nbgpu._loops.records import END, Record
from nbgpu._loops.replay.grid import Targets
from nbgpu._loops.replay.patching import Patcher
from nbgpu._loops.views import view_of
from nbgpu._objects.ledger import label
from nbgpu._util.errors import TransferError, type_and_text

_KEEP_LESS = "Keep only the parts that you need."


class OpenedEvent(NamedTuple):
    """An `Event`, with its content unpickled."""

    number: int
    settings: dict[str, object] | None
    operands: tuple[object, ...]
    names: dict[str, object]
    patches: Sequence[tuple[str, Any, Any]] = ()
    roots: Sequence[object] = ()  # the objects to which later events may refer

    @property
    def has_objects(self) -> bool:
        return bool(self.roots)


class OpenedRecord:
    """The `events` of one pass. Opening them changes nothing in the notebook, and may raise a `Conflict`.

    `objects` are those of the notebook's variables that the record refers to, without the items'.
    """

    def __init__(
        self, record: Record, targets: Targets, program: Program, patcher: Patcher, gpu: int | None
    ) -> None:
        self.has_broken, self.unbound = record["has_broken"], dict(record["unbound"])
        self.events: list[OpenedEvent] = []
        self.objects: list[object] = []
        self.given: set[str] = set()  # the variables of which the bookkeeping gets a part
        self.has_items = False  # it refers to a part of the pass's item
        self._record, self._program, self._patcher, self._gpu = record, program, patcher, gpu
        self._places: dict[int, object] = {}
        self._variables: dict[int, str] = {}  # by the id of an object
        wanted: dict[object, list[int]] = {}
        for number, (path, _) in enumerate(record["places"]):
            wanted.setdefault(path[0], []).append(number)
        for name in wanted:
            if isinstance(name, str):
                found = self._locate(
                    wanted[name], targets[name] if name in targets else patcher.variable(name)
                )
                self.has_items |= name in targets
                self.objects += [] if name in targets else found
                self._variables |= dict.fromkeys(map(id, found), name)
        tables: dict[str, Any] = {}
        for position, (number, settings, content) in enumerate(record["events"]):
            if type(content) is bytes:
                tables = tables or self._tables()
                self.events.append(OpenedEvent(number, settings, *self._opened(content, number, tables)))
                self._locate(wanted.get(position, []), self.events[-1].roots)
            else:
                self.events.append(OpenedEvent(number, settings, *content))
        if self.objects:
            self._find_given()

    def variable_of(self, value: object) -> str:
        return self._variables.get(id(value), "")

    def _find_given(self) -> None:
        """An object that is only the target of a patch is not given to the bookkeeping."""
        patched = {id(target) for event in self.events for _, target, _ in event.patches}
        patched -= {id(each) for event in self.events for each in event.roots}
        self.given = {self.variable_of(each) for each in self.objects if id(each) not in patched}

    def _tables(self) -> dict[str, Any]:
        record = self._record
        leaves = list(record["leaves"])
        for position in record["with_history"]:
            leaves[position] = with_lost_history(leaves[position])
        try:
            views = [view_of(self._places[base], layout) for base, layout in record.get("views", ())]
        except ValueError as error:
            raise Conflict(f"a pass keeps a view, and {error}", advice="Keep a copy of it.") from None
        return {"p": self._places, "l": leaves, "v": views}

    def _opened(self, data: bytes, number: int, tables: dict[str, Any]) -> Any:
        try:
            return open_event(data, tables, self._gpu)
        except Exception as error:
            reason = f"a value of the pass cannot be rebuilt in the notebook ({type_and_text(error)})"
        if number == END:
            with contextlib.suppress(Exception):
                content, faults = salvage_event(data, tables)
                self.unbound |= {name: f"rebuilding it raises {fault}" for name, fault in faults.items()}
                return content
        lines = [] if number == END else [self._program.steps[number].line]
        raise Conflict(reason, (), Remedy.PLAIN_PASS, lines=lines, advice=_KEEP_LESS, error=TransferError)

    def _locate(self, numbers: list[int], root: object) -> list[object]:
        """Find the objects under `root` that the record refers to by these numbers."""
        for number in numbers:
            path, class_name = self._record["places"][number]
            with contextlib.suppress(LookupError):
                value = self._patcher.follow(root, path[1:])
                if type(value).__name__ == class_name:
                    self._places[number] = value
            if number not in self._places:
                reason = f"a pass refers to `{label(path)}`, which is not as the worker had it"
                raise Conflict(
                    reason, (), Remedy.PLAIN_PASS, advice="Have the loop keep a copy of that part."
                )
        return [self._places[number] for number in numbers]
