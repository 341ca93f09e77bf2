"""What the code of a divided loop calls while a worker runs one pass of it."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbgpu._checkpoint.keys import keys_of
from nbgpu._code.names import code_facts
from nbgpu._environment import to_notebook
from nbgpu._loops.notebook_code import NotebookCode
from nbgpu._loops.plan import PASS, LoopPlan, Reach
from nbgpu._loops.record import batches, first_use, tracing
from nbgpu._loops.record.audit import Audit, Refused
from nbgpu._loops.record.log_handlers import LogHandlers
from nbgpu._loops.record.pass_files import PassFiles, UnsharedFiles
from nbgpu._loops.record.recorder import Recorder, Unsendable
from nbgpu._loops.record.seeding import Seeding
from nbgpu._loops.records import CUT_SHORT
from nbgpu._loops.streams import STREAMS
from nbgpu._loops.surroundings import LOGGERS, Surroundings
from nbgpu._objects import traits
from nbgpu._objects.patches import snapshot
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util import own_attributes
from nbgpu._util.torch_internals import MODULE_TABLES

_ABSENT = object()


class RunningPass:
    """The global `PASS` in a worker. `divide.program` puts calls of its methods into the loop's body."""

    def __init__(
        self,
        plan: LoopPlan,
        names: dict[str, Any],
        audit: Audit,
        recorder: Recorder,
        files: PassFiles | UnsharedFiles,
        handlers: LogHandlers,
    ) -> None:
        self.audit, self.recorder, self.files = audit, recorder, files
        self.has_broken = True
        self.has_told_of_error = False  # by a step
        self.seeding = Seeding()
        self._functions_read: set[str] = set()  # the globals of the functions that steps have been given
        self._plan, self._names, self._handlers = plan, names, handlers
        self._echoes: dict[str, str] = {}  # the digests of the echoed variables that a peek gave whole
        self._mirrored: dict[tuple[int, Any], tuple[int, dict[Any, Any], object]] = {}  # step, home, value
        self._undo = contextlib.ExitStack()
        if any(step.has_settings for step in plan.steps):
            self._surroundings = Surroundings(
                only_torch=not any(step.has_surroundings for step in plan.steps)
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A block for the body. At its end, the assignments of `mirror` are undone."""
        self._names[PASS] = self
        self.seeding.begin(self._names)
        try:
            with self._undo:
                yield
        except NameError:
            self.caught()
            raise
        finally:
            self.seeding.end()
            del self._names[PASS]

    def go_on(self) -> None:
        """Note that the body has ended without `break`."""
        self.has_broken = False

    def caught(self) -> None:
        """Refuse if the error that is being handled comes from a name that only earlier passes have bound."""
        error = sys.exc_info()[1]
        if isinstance(error, Refused | Unsendable):  # A bare `except` has caught it.
            raise error
        name = error.name if type(error) is NameError else None
        if name in self._plan.withheld | self._plan.assigned_globals and name not in self._names:
            raise Refused([name], f"a pass's work reads `{name}` as the passes before it have left it")

    def listed(self, values: Any) -> object:
        """Turn an iterator into a list, so that it can be sent as an operand."""
        return list(values) if isinstance(values, Iterator) else values

    def batch(self, item: object, readers: Any) -> object:
        """Read the batches that the placeholders in an item stand for."""
        return batches.read_batches(item, readers, self.audit, self._plan)

    def record(self, number: int, operands: list[Any]) -> None:
        """Add the event for a step that the pass has reached."""
        if self._mirrored:
            self._repeat_mirrors()
        self._add_event(number, operands)

    def cut_short(self, number: int, first: Callable[[], list[Any]]) -> None:
        """Add the event for a step whose operands have raised, unless the `first` of them have."""
        if isinstance(sys.exc_info()[1], Exception):
            with contextlib.suppress(Exception):
                self._add_event(number, first(), {CUT_SHORT: True})

    def _add_event(self, number: int, operands: list[Any], settings: dict[str, object] | None = None) -> None:
        step = self._plan.steps[number]
        self.has_told_of_error |= step.tells_of_error
        if step.has_settings and settings is None:
            settings = self._surroundings.changes(only_torch=not step.has_surroundings)
        if step.may_print and (loggers := self._handlers.own_loggers()):
            settings = {**(settings or {}), LOGGERS: loggers}
        if step.may_draw and (streams := self.seeding.news()):
            settings = {**(settings or {}), STREAMS: streams}
        with first_use.paused(), tracing.suspended():
            names, watched = self._bound(step.names), list(self._bound(step.watched).values())
            if self._plan.read_by_functions:
                self._note_functions([*operands, *names.values()])
                if step.reach > Reach.OPERANDS:
                    names |= self._bound(sorted(self._functions_read & self._plan.read_by_functions))
            self.recorder.add(number, step, operands, names, watched, settings)
        if step.is_marked:
            self.files.stamp = stamp = len(self.recorder.events)
            self.files.stage = stamp if step.may_end else self.files.stage
            to_notebook.mark(stamp)

    def mirror(self, number: int, value: object, owner: Any, key: Any, is_attribute: bool) -> None:
        """Make an assignment here, for as long as the pass runs, and have the notebook make it too."""
        self._repeat_mirrors()
        self.audit.assigned.update(map(id, [owner, *_tables(owner)]))
        with first_use.paused():
            self._undo.callback(_assign(owner, key, value, is_attribute))
        self._add_event(number, [value])
        with tracing.suspended():
            home = own_attributes(owner) if is_attribute else owner if isinstance(owner, dict) else {}
            if key in home:
                self._mirrored[id(home), key] = number, home, home[key]

    def _repeat_mirrors(self) -> None:
        """Record again each such assignment whose place the work has since given another value."""
        for (at, key), (number, home, value) in list(self._mirrored.items()):
            with tracing.suspended():
                now = home.get(key, _ABSENT)
            if now is _ABSENT:
                raise Refused([], f"a pass removes `{key}`, which it has assigned")
            if now is not value:
                self._mirrored[at, key] = number, home, now
                self._add_event(number, [now])

    def peek(self, number: int, name: str, read: Callable[[], object]) -> object:
        """Read from the copy of a variable that the bookkeeping writes to.

        The event has a digest of the value, so that the notebook can confirm that it has the same at that
        point.
        """
        try:
            value = read()
            key = _key_of(value)
        except Exception as error:
            self.caught()
            raise Refused([name], f"a pass looks in `{name}` for what is not there yet ({error!r})") from None
        self.record(number, [key])
        self._echoes |= {each: key for each in self._plan.echoed if self._names.get(each) is value}
        return value

    def end(self, is_last: bool) -> dict[str, str]:
        """Record the last values of the names. Gives those that are to be unbound, as in `Record`."""
        plan = self._plan
        self._repeat_mirrors()
        self.recorder.unpatchable += [n for n, key in self._echoes.items() if _key_of(self._names[n]) != key]
        wanted = plan.results
        if not (is_last or self.has_broken):  # The next pass binds these anew, so only cheap ones are sent.
            wanted -= {name for name in plan.always_bound if not is_plain(self._names.get(name))}
        streams = self.seeding.news() if is_last or self.has_broken or self.seeding.has_reported else None
        with first_use.paused(), tracing.suspended():
            lost = self.recorder.end(self._bound(sorted(wanted)), {STREAMS: streams} if streams else None)
        unbound = {
            name: "" if _is_handle(self._names[name]) else error.reason for name, error in lost.items()
        }
        return dict.fromkeys(plan.deleted - self._names.keys(), "") | unbound

    def _note_functions(self, values: list[object]) -> None:
        """Note the globals that the notebook's functions among some values read. A step may call them."""
        while values:
            found = NotebookCode(values, self._names)
            new = {name for code in found for name in code_facts(code).reads} - self._functions_read
            self._functions_read |= self._plan.read_by_functions if found.is_cut_short else new
            values = [] if found.is_cut_short else list(self._bound(new).values())

    def _bound(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._names[name] for name in names if name in self._names}


def _key_of(value: object) -> str:
    """A digest that is equal for equal values, also in another process."""
    return keys_of([value])[0][0]


def _tables(owner: object) -> list[object]:
    """Where a torch module keeps what is assigned to it."""
    return [table for name in MODULE_TABLES if (table := own_attributes(owner).get(name))]


def _assign(owner: Any, key: Any, value: object, is_attribute: bool) -> Callable[[], None]:
    """Assign an attribute or an item, and give a function that undoes it."""
    if is_attribute:
        was_own, old = key in own_attributes(owner), getattr(owner, key, _ABSENT)
        setattr(owner, key, value)
        if old is _ABSENT or (not was_own and key in own_attributes(owner)):
            return lambda: delattr(owner, key)
        return lambda: setattr(owner, key, old)
    is_new = hasattr(owner, "keys") and key not in owner
    old = None if is_new else owner[key] if isinstance(owner, dict | list) else snapshot(owner[key])
    owner[key] = value
    return (lambda: owner.__delitem__(key)) if is_new else lambda: owner.__setitem__(key, old)


def _is_handle(value: object) -> bool:
    """Whether it is a file, a bar or the like, which nobody expects to use after its pass."""
    is_bar = type(value) in traits.BARS
    is_writer = type(value).__name__.lower().endswith("writer")
    return is_bar or is_writer or isinstance(value, io.IOBase | Iterator | contextlib.AbstractContextManager)
