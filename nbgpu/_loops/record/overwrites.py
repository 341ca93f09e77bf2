"""Brings home what a pass has assigned in the notebook's objects: attributes, keys, globals, appended values.

    def hook(module, inputs, output):
        acts["last"] = output           # every pass overwrites this before it reads it

The first pass that does so shows which objects are concerned. It began from the true state, so its
assignments are right, and come home as a patch. From then on the plan lists those objects as `traced`, and
each record says what its pass read of them before it wrote that. The notebook compares this with what the
earlier passes have changed.
"""

import collections
import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from nbgpu._loops.plan import LoopPlan
from nbgpu._loops.record import tracing
from nbgpu._loops.record.tracing import Trace, Tracing, Unread
from nbgpu._loops.records import GLOBALS, ORDER, Place, Reads
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.ledger import CONTENT, ELEMENTS, Node, Path, is_same
from nbgpu._objects.parts import READ_ONLY, Shallow, part_at, read_shallow
from nbgpu._objects.patches import Delta, apply_patch
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.errors import type_and_text

_ABSENT = object()


class _Followed:
    """An object that the pass may have assigned to, with its state as the notebook was last told."""

    def __init__(self, path: Path, value: Any, first: Shallow, trace: Trace | None) -> None:
        self.path, self.value, self.first, self.told, self.trace = path, value, first, first, trace
        self.changed: list[Hashable] = []  # what differed from `first` at the last patch


class Overwrites:
    """Follows one pass's assignments.

    Args:
        plan: Names the objects and the globals to trace.
        names: The pass's globals.
        node_of: Gives the node of one of the notebook's objects.
        is_exempt: Says of a node's attribute that it is not to come home this way.
        is_traceable: Says of an object that nothing holds a way past the tracing, as a bound `get` is.
    """

    def __init__(
        self,
        plan: LoopPlan,
        names: dict[str, Any],
        node_of: Callable[[object], Node | None],
        is_exempt: Callable[[Node, str], bool],
        is_traceable: Callable[[object], bool],
    ) -> None:
        self._plan, self._names, self._node_of, self._is_exempt = plan, names, node_of, is_exempt
        self._is_traceable = is_traceable
        self._followed: dict[int, _Followed] = {}
        self._settled: set[int] = set()  # the objects whose last patch has been given
        self._globals = sorted(plan.assigned_globals)

    def __bool__(self) -> bool:
        return bool(self._followed)

    def following(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the objects that the plan names are traced."""
        return self._tracing() if self._plan.traced or self._globals else contextlib.nullcontext()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with Tracing() as traced:
            for node in filter(None, list(map(self._node_at, self._plan.traced))):
                trace = Trace(self._token)
                if id(node.value) not in self._followed and self.can_take(node, set()):
                    is_traced = self._is_traceable(node.value) and traced.add(node.value, trace)
                    self._follow(node, trace if is_traced else None)
            if self._globals:
                first, trace = self._read_globals(), Trace(self._token)
                is_traced = traced.add_globals(self._names, self._globals, trace)
                self._followed[id(self._names)] = _Followed(
                    GLOBALS, None, first, trace if is_traced else None
                )
            yield

    def can_take(self, node: Node, aspects: set[str]) -> bool:
        """Whether a patch can repeat these changes."""
        cls = type(node.value)
        is_visible = kind_of(cls) is Kind.VISIBLE and not (node.is_opaque or cls in READ_ONLY)
        return is_visible and cls is node.cls and CONTENT not in aspects and node.path is not None

    def take(self, node: Node) -> None:
        """Follow an object that has turned out to be changed."""
        if id(node.value) not in self._followed:
            self._follow(node, None)

    def patches(self, *, is_last: bool = False) -> list[tuple[str, Any, object]]:
        """What the notebook must assign to catch up. An object gets none after its last."""
        patches: list[tuple[str, Any, object]] = []
        tracing.note_global_writes(self._names)
        for key, each in self._followed.items():
            if key not in self._settled and (delta := self._delta(each)):
                patches.append(("assign", each.value, delta))
        self._settled.update(self._followed if is_last else ())
        return patches

    def read_unseen(self, error: BaseException | None) -> list[Path]:
        """The lists that code in C may have met without their elements. `error` has ended the pass."""
        may_be_theirs = isinstance(error, TypeError) or (
            error is not None and Unread.__name__ in type_and_text(error)
        )
        return [
            each.path
            for each in self._followed.values()
            if each.trace and type(each.value) is list
            if each.trace.is_void
            or (may_be_theirs and not each.trace.is_cleared and each.trace.before_whole is None)
        ]

    def changed(self) -> list[Place]:
        """The places that the pass has left otherwise than it found them."""
        return [(each.path, token) for each in self._followed.values() for token in each.changed]

    def reads(self) -> dict[Path, Reads]:
        return {each.path: each.trace.summary() for each in self._followed.values() if each.trace}

    def builds_on_state(self) -> bool:
        """Whether it may have read something that it then changed, so that the next pass would too."""
        return any(
            each.trace is None or each.trace.before_whole is not None or each.trace.read & set(each.changed)
            for each in self._followed.values()
            if each.changed
        )

    def restore(self) -> None:
        """Make the objects as they were sent, so that the next pass can have the same copy."""
        for each in self._followed.values():
            if each.value is not None:
                apply_patch(each.value, ("parts", each.first))
        self._followed.clear()

    def _follow(self, node: Node, trace: Trace | None) -> None:
        assert node.shallow is not None and node.path is not None
        self._followed[id(node.value)] = _Followed(node.path, node.value, node.shallow, trace)

    def _node_at(self, path: Path) -> Node | None:
        try:
            root = pkgutil.resolve_name(path[0]) if ":" in path[0] else self._names[path[0]]
            return self._node_of(functools.reduce(part_at, path[1:], root))
        except (LookupError, AttributeError):  # An earlier pass has replaced it.
            return None

    def _token(self, key: object) -> Hashable:
        if is_plain(key):
            return (key,)
        node = self._node_of(key)
        return node and node.path and (None, node.path)

    def _read_globals(self) -> Shallow:
        return Shallow([], {name: self._names[name] for name in self._globals if name in self._names})

    def _delta(self, each: _Followed) -> Delta | None:
        """The difference from what the notebook has been told, and what was assigned an equal value."""
        if each.value is None:  # A global that is still hidden is as it was.
            now = Shallow([], each.told.attributes | self._read_globals().attributes)
            for name in (each.trace.read | each.trace.written if each.trace else set()) - self._names.keys():
                now.attributes.pop(name, None)  # type: ignore[call-overload]
        else:
            now = read_shallow(each.value)
        told, each.told, trace = each.told, now, each.trace
        assigned, was_emptied = (trace.assigned, trace.was_emptied) if trace else ({}, False)
        if trace:
            trace.assigned, trace.was_emptied = {}, False
        node = self._node_of(each.value)

        def counts(name: str) -> bool:
            return node is None or not self._is_exempt(node, name)

        touched = _differing(told.attributes, now.attributes) | (now.attributes.keys() & assigned)
        attributes = {name: part for name, part in now.attributes.items() if name in touched and counts(name)}
        removed = [name for name in touched - now.attributes.keys() if counts(name)]
        each.changed = [name for name in _differing(each.first.attributes, now.attributes) if counts(name)]
        each.changed += self._changed_elements(each.value, each.first.elements, now.elements)
        elements = _added(each.value, told.elements, now.elements, assigned) if not was_emptied else None
        if attributes or removed or elements != []:
            return attributes, removed, now.elements if elements is None else elements, elements is None
        return None

    def _changed_elements(self, value: object, first: list[Any], now: list[Any]) -> list[Hashable]:
        added = _added(value, first, now, {})
        if added is None or (added and not isinstance(value, dict)):
            return [ELEMENTS]
        return [*map(self._token, added[::2]), *([ORDER] if len(now) > len(first) else [])]


def _differing(before: dict[Any, Any], now: dict[Any, Any]) -> set[Any]:
    return {key for key in {*before, *now} if not is_same(before.get(key, _ABSENT), now.get(key, _ABSENT))}


def _added(value: object, before: list[Any], now: list[Any], assigned: dict[Any, None]) -> list[Any] | None:
    """What to append to a container, or to set in it by key, to get from one state to the other.

    None if that will not do, because something has gone or moved.
    """
    is_keyed = isinstance(value, dict)
    old, new = (before[::2], now[::2]) if is_keyed else (before, now)
    if len(new) < len(old) or not (all(map(operator.is_, old, new)) or all(map(is_same, old, new))):
        return None
    if not is_keyed:
        is_appendable = isinstance(value, list | collections.deque) or len(now) == len(before)
        return now[len(before) :] if is_appendable else None
    pairs = zip(range(1, len(now), 2), new, strict=True)
    return [
        part
        for at, key in pairs
        if at >= len(before) or not is_same(before[at], now[at]) or (key,) in assigned
        for part in (key, now[at])
    ]
