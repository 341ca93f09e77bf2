"""The notebook's variables that the work reads: what else can reach them, and whether they have changed.

The workers have copies from when their round began. In the notebook, the bookkeeping or the input may reach
the same objects under another name, or the same memory through a view:

    W = net.weight.data
    for j in range(3):
        W[:, j] = 0                 # bookkeeping, since it writes to `W`
        scores.append(net(x))       # work, which reads `net`

Where the text shows the write, as here, that is found before it happens. Where a step calls code that may
write, the variables within its reach are checked after it.
"""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbgpu._capture.guard import Guard
from nbgpu._code.paths import Access, Via
from nbgpu._code.writes import Write, WriteKind
from nbgpu._environment import generator_objects
from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide.program import Program, Step
from nbgpu._loops.notebook_code import is_outlet_class
from nbgpu._loops.views import Memory
from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, Reader, State, is_inert, kind_of
from nbgpu._objects.ledger import differences
from nbgpu._objects.leniency import Leniency, is_vouched_cache, read_class
from nbgpu._objects.parts import CONTAINERS, Shallow, is_frame, is_network_class, parts, read_shallow
from nbgpu._util import ATOMS, own_attributes
from nbgpu._util.walk import Walk

_LONG = 1000  # elements


class AliasConflict(Conflict):
    """The bookkeeping writes to what the work reads under another name. It is the first of the `names`."""


class _VouchedLeniency(Leniency):
    """Overlooks random generators, and the caches that a library's file vouches for. Nothing is guessed."""

    def kind_of(self, cls: type) -> Kind | Reader:
        kind = kind_of(cls)
        if kind is Kind.CLASS:
            return read_class
        if generator_objects.is_generator_class(cls) or cls in traits.BARS:
            return Kind.INERT
        if read := traits.LASTING_STATE.get(cls):
            return lambda value: (read(value, None), [])
        # A torch module is far quicker to read strictly, and only the work runs it.
        has_caches = kind is Kind.VISIBLE and traits.CACHES.all(cls) and not is_network_class(cls)
        return _read_without_caches if has_caches else kind


def _read_without_caches(value: object) -> State:
    own = {name: part for name, part in own_attributes(value).items() if not is_vouched_cache(value, name)}
    facts = {name: repr(part) if type(part) in ATOMS else None for name, part in own.items()}
    return facts, [part for part in own.values() if type(part) not in ATOMS]


class WorkVariables:
    """Watches the `captured` variables during one round."""

    def __init__(self, program: Program, namespace: dict[str, Any], captured: Mapping[str, object]) -> None:
        self.read_by_steps: set[str] = set()  # those of which a step can read a part under another name
        self.are_items_written = False  # a step may write to what the loop's items are part of
        self._program, self._namespace = program, namespace
        unwatched = program.plan.copied | program.division.roles.peeked
        self._values = {name: value for name, value in captured.items() if name not in unwatched}
        self._guard = Guard[str](_VouchedLeniency)
        self._guard.watch_names(namespace, self._values)
        self._is_watching = False
        self._within_reach: dict[Step, set[str]] = {}
        self._handed_over: set[str] = set()  # those of which a pass has given a part to the bookkeeping
        self._patched: dict[int, tuple[str, object, Shallow]] = {}  # with the variable, and as last patched

    def begin(self) -> None:
        """Take the variables as they are now, unless that has been done."""
        if not self._is_watching:
            self._is_watching = True
            self._guard.watch({name: [value] for name, value in self._values.items()})

    def check_steps(self, items: Iterable[object]) -> None:
        """Find what the steps can reach. Raises if one plainly writes to that. `items` are some passes'."""
        division, steps = self._program.division, self._program.steps
        if not steps:
            return
        work = {
            name: _Extent([*_changeable([value]), *self._guard.objects(name)])
            for name, value in self._values.items()
        }
        of_items = _Extent(_held_by(items))
        for statement in division.roles.steps:
            for write in division.survey.writes(statement):
                if (
                    division.survey.variable(write.name)
                    and write.name
                    in self._namespace.keys() - division.roles.outlets - division.survey.targets
                ):
                    owners = owners_of(self._namespace[write.name], write)
                    self.are_items_written |= of_items.meets(owners)
                    self._check_write(write, [name for name in work if work[name].meets(owners)])
        for write, earlier in self._mirrors_after_work():
            owners = owners_of(self._namespace[write.name], write)
            self._check_write(
                write, [name for name in sorted(work.keys() & earlier) if work[name].meets(owners)]
            )
        overlaps: dict[str, set[str]] = {}
        for name in {name for step in steps for name in step.reads} & self._namespace.keys():
            held = [] if name in self._values else _held_by([self._namespace[name]])
            overlaps[name] = {other for other in work if other == name or work[other].meets(held)}
            self.read_by_steps |= overlaps[name] - {name}
            if any(step.calls_code and name in step.reads for step in steps):
                self.are_items_written |= of_items.meets(held or self._guard_objects(name))
        for step in steps:
            # A frame copies what it shares before it writes, or not, depending on its library's settings.
            frames = (name for name in step.names if is_frame(self._namespace.get(name)))
            names = step.reads if step.calls_code else () if step.is_peek or step.only_binds else frames
            found = set().union(*(overlaps.get(name, ()) for name in names))
            self._within_reach[step] = {name for name in found if not is_inert(self._values[name])}

    def hand_over(self, names: Iterable[object]) -> None:
        """Note that the bookkeeping has been given parts of these variables, and may keep them."""
        for name in (self._values.keys() & names) - self._handed_over:  # A function brings its globals.
            reached = self._program.division.survey.reads(ast.Name(name, ast.Load())) & self._values.keys()
            self._handed_over.update(each for each in reached if not is_inert(self._values[each]))

    def at_risk_from(self, step: Step) -> set[str]:
        """The variables that a step may change."""
        reached = self._within_reach.get(step, set())
        return reached | self._handed_over if step.may_change else reached

    def changed(self, suspects: Iterable[str] = ()) -> list[str]:
        """The variables among these that have changed, and all that have been bound anew."""
        patched = self._patched and [
            name for name, value, was in self._patched.values() if differences(was, _glance(value))
        ]
        return self._guard.rebound() or patched or self._guard.changed_among(suspects)

    def changed_at_all(self, *, thorough: bool) -> list[str]:
        """The same among all. Unless it is to be `thorough`, it looks at large ones only at times."""
        return self.changed() or self._guard.changed(thorough=thorough)

    def is_checked_always(self, name: str) -> bool:
        return self._namespace.get(name) is not self._values.get(name) or self._guard.is_small(name)

    @contextlib.contextmanager
    def patching(self, value: object, name: str) -> Iterator[None]:
        """A block that makes a pass's own assignments in an object of this variable."""
        self._guard.exempt(value, with_parts=False)
        yield
        if name in self._values:
            self._patched[id(value)] = name, value, _glance(value)

    def accept(self, value: object) -> None:
        """Take a model as it is now."""
        self._guard.accept(value)
        if id(value) in self._patched:
            self._patched[id(value)] = *self._patched[id(value)][:2], _glance(value)

    def exempt(self, value: object) -> None:
        """Stop watching a model that the passes overwrite."""
        self._guard.exempt(value, with_parts=True)
        self._patched.pop(id(value), None)

    def accept_names(self, names: Iterable[str]) -> None:
        """Take these variables as they are now."""
        names = self._values.keys() & names
        self._values.update({name: self._namespace[name] for name in names if name in self._namespace})
        for name in names - self._namespace.keys():
            del self._values[name]
        self._guard.renew(names)

    def _mirrors_after_work(self) -> Iterator[tuple[Write, set[str]]]:
        """Each assignment on both sides, with the other names that the pass reads before it."""
        roles, survey = self._program.division.roles, self._program.division.survey
        places = set()
        for position, statement in enumerate(survey.body):
            for write in survey.writes(statement) if roles.is_mirror(statement) else ():
                if write.path not in places and write.name in self._namespace:
                    places.add(write.path)
                    earlier = [each for each in survey.body[:position] if not roles.is_mirror(each)]
                    yield write, survey.reads(*earlier, statement) - {write.name}

    def _guard_objects(self, name: str) -> Sequence[object]:
        return self._guard.objects(name) if name in self._values else ()

    def _check_write(self, write: Write, readers: list[str]) -> None:
        if readers:
            raise AliasConflict(
                f"the loop writes to `{write.name}`, and so to `{readers[0]}`, which its work reads",
                [write.name, readers[0]],
                lines=[write.line],
            )


class _Extent:
    """Some changeable objects, and the memory of the arrays among them."""

    def __init__(self, objects: Sequence[object]) -> None:
        self._objects, self._ids = objects, set(map(id, objects))
        self._memory: Memory | None = None

    def meets(self, others: Sequence[object]) -> bool:
        if not self._ids.isdisjoint(map(id, others)):
            return True
        arrays = list(filter(_is_array, others))
        if arrays and self._memory is None:
            self._memory = Memory(filter(_is_array, self._objects))
        return any(self._memory and self._memory.overlapping(each) for each in arrays)


def _glance(value: Any) -> Shallow:
    """What an object holds directly. Of a long container, which each pass may add to, only the length."""
    if type(value) in CONTAINERS and len(value) > _LONG:
        return Shallow([len(value)], {})
    return read_shallow(value)


def _is_array(value: object) -> bool:
    return kind_of(type(value)) in (Kind.TENSOR, Kind.ARRAY)


def _parts(value: object) -> list[object]:
    kind = kind_of(type(value))
    if is_inert(value) or is_outlet_class(type(value)):
        return []
    if not isinstance(kind, Kind):
        return kind(value)[1]
    shallow = read_shallow(value)
    if ATOMS.issuperset(map(type, shallow.elements)):
        shallow = Shallow([], shallow.attributes)
    return [part for selector, part in parts(value, shallow) if selector != "__class__"]


def _held_by(values: Iterable[object]) -> list[object]:
    return _changeable(Walk(values, _parts))


def _changeable(values: Iterable[object]) -> list[object]:
    return [each for each in values if not is_inert(each)]


def owners_of(variable: object, write: Write) -> list[object]:
    """The objects that a write may change: all to which its path can lead."""
    accesses = write.path.accesses
    in_place = write.is_call or write.kind is WriteKind.AUGMENT
    level, owners = [variable], list[object]()
    for position, access in enumerate(accesses):
        if position == len(accesses) - 1 and not write.is_call:
            owners += level
            if not in_place:
                level = []
        level = [part for value in level for part in _follow(value, access)]
    return _changeable([*owners, *level])


def _follow(value: object, access: Access) -> list[object]:
    """What one access may lead to. In an array or a frame, that is still a part of the same."""
    if _is_array(value) or is_frame(value):
        return [value]
    if access.via is Via.ATTRIBUTE and access.key in own_attributes(value):
        return [own_attributes(value)[access.key]]
    if access.via is Via.KEY and type(value) is dict:
        return [value.get(access.key)]
    if access.via is not Via.ATTRIBUTE and isinstance(value, dict | list | tuple):
        return _parts(value)
    return [value, *_held_by(_parts(value))]
