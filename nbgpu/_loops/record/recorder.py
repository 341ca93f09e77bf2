"""Writes down the bookkeeping of one pass, so that the notebook can replay it.

A step may keep an object, as `append` does, or read it at once, as `+=` does. So the notebook gets each
object as it is at that step, and later a patch for whatever the pass does to it afterwards.
"""

import sys
from collections.abc import Mapping
from typing import Any

from nbgpu._loops.event_pickles import EventPickler, has_history
from nbgpu._loops.plan import Reach, StepPlan
from nbgpu._loops.record.audit import Audit
from nbgpu._loops.records import END, Event
from nbgpu._loops.views import Layout
from nbgpu._objects.blame import blame
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.ledger import Ledger, Node, Path, label, reachable
from nbgpu._objects.parts import is_tensor
from nbgpu._objects.patches import patch_of, snapshot, state_patch
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.torch_internals import storage_address, storage_holders

_MOST_CHECKED = 64  # objects, before each step; with more, the time would grow with the square of the steps
_LAST = StepPlan((), (), Reach.ALL, is_exposed=False, has_settings=False)


class Unsendable(BaseException):
    """A value cannot be pickled. It is no `Exception`, so that the loop's own handlers let it through."""

    def __init__(self, reason: str, culprit: object) -> None:
        self.reason, self.culprit = reason, culprit


class Recorder:
    """Gathers the events of one pass, with the places and leaves that their pickles name.

    `inputs` are the values of the loop's targets, which the notebook has too.
    """

    def __init__(self, audit: Audit, inputs: Mapping[str, object]) -> None:
        self.events: list[Event] = []
        self.places: list[tuple[Path, str]] = []
        self.leaves: list[object] = []
        self.views: list[tuple[int, Layout]] = []
        self.with_history: list[int] = []
        self.size = 0
        self.unpatchable: list[str] = []  # what has changed, and cannot be changed alike in the notebook
        self._audit = audit
        self._sent = Ledger(skip=audit)  # the item, and what earlier events have brought the notebook
        self._sent.add(inputs.items())
        self._unsent_inputs = dict(self._sent.nodes)  # the item's parts that no step has been given
        self._tracked: dict[int, Node] = {}  # the others that can still change
        self._unchecked = 0  # The first so many of those were not checked before a step that could read them.
        self._models: list[tuple[str, Any, object]] = []  # patches that no event has yet
        self._numbers: dict[int, int] = {}  # positions in `places`, by id
        self._last_roots: list[object] = []  # of the event that has ended the pass

    def add(
        self,
        number: int,
        plan: StepPlan,
        operands: list[Any],
        names: dict[str, Any],
        watched: list[object],
        settings: dict[str, object] | None = None,
    ) -> None:
        """Add the event of a step, with patches for what has changed and the step can see.

        Args:
            number: The step's number, or `END`.
            plan: How far the step can see.
            operands: The values that the worker has computed for it.
            names: The pass's own variables that it reads, which the notebook is to bind.
            watched: The worker's copies of the notebook's variables that it reads.
            settings: As in `Event`.
        """
        own = {id(operands[at]) for at in range(len(operands)) if _is_only_holder(operands, at)}
        values = [value for value in (*operands, *names.values()) if not is_plain(value)]
        held = reachable(values, stop=self._audit) if values else {}
        theirs = [*(value for key, value in held.items() if key in self._audit), *watched]
        if theirs and number != END:
            self._audit.check(theirs)
        self._models += self._audit.patches() if theirs or plan.reach is Reach.ALL else []
        if self._audit.overwrites:
            self._models += self._audit.overwrites.patches(is_last=number == END)
        patches = list(self._models)
        changed = self._changed(held, plan.reach, is_last=number == END)
        patches += [("object", node.value, patch) for node in changed if (patch := self._patch(node))]
        if not (values or patches):
            self.events.append((number, settings, (tuple(operands), names)))
            return
        roots = [value for value in values if id(value) not in own]
        roots += [state[1] for kind, _, state in patches if kind == "object" and state[0] == "parts"]  # type: ignore[index]
        roots += [state for kind, _, state in patches if kind == "assign"]
        data = self._pickled((tuple(operands), names, patches, roots), own, is_exposed=plan.is_exposed)
        self.events.append((number, settings, data))
        self.size += len(data)
        self._models = []
        if number == END:
            self._last_roots = roots
        else:
            self._sent.note(changed)
            _, *new = self._sent.add([(len(self.events) - 1, roots)], is_tracked=plan.is_exposed)
            self._tracked.update({id(node.value): node for node in new if plan.is_exposed})

    def end(self, names: dict[str, Any], settings: dict[str, object] | None) -> dict[str, Unsendable]:
        """Add the last event, which binds `names`. Give those that cannot be sent, and are left out."""
        try:
            self.add(END, _LAST, [], names, [], settings)
            return {}
        except Unsendable:
            lost = {}
            for name, value in names.items():
                try:
                    self._dump(name, value, lambda _: "l0", referents=[])
                except Unsendable as error:
                    lost[name] = error
            self.add(END, _LAST, [], {name: names[name] for name in names if name not in lost}, [], settings)
            return lost

    def add_late_patches(self) -> None:
        """Add an event for the assignments that only the audit after the pass has found."""
        if patches := self._audit.overwrites.patches(is_last=True):
            self._sent.add([(len(self.events) - 1, self._last_roots)], is_tracked=False)
            data = self._pickled(((), {}, patches, []), set(), is_exposed=False)
            self.events.append((END, None, data))
            self.size += len(data)

    def _changed(self, held: dict[int, Any], reach: Reach, *, is_last: bool) -> list[Node]:
        """The objects that the notebook has, that the step can see, and that have changed since."""
        for key in held.keys() & self._unsent_inputs.keys():
            self._tracked[key] = self._unsent_inputs.pop(key)
        nodes = {key: self._tracked[key] for key in held if key in self._tracked}
        if reach is Reach.ALL:
            nodes |= self._unsent_inputs
        if is_last or (reach >= Reach.SENT and len(self._tracked) <= _MOST_CHECKED):
            nodes |= self._tracked
        elif reach >= Reach.SENT:
            self._unchecked = len(self._tracked)
        changed = self._sent.changes(nodes.values())
        if changed and self._unchecked:
            stale = set(list(self._tracked.values())[: self._unchecked])
            self.unpatchable += [self._name(node) for node, _ in changed if node in stale]
        return [node for node, _ in changed]

    def _patch(self, node: Node) -> object:
        """The patch for a changed object. Where there can be none, the object is listed as `unpatchable`."""
        has_hidden_part = node.is_opaque and kind_of(type(node.value)) is Kind.VISIBLE
        patch = (state_patch if has_hidden_part else patch_of)(node.value)
        if patch is None or node.path is None or node.has_been_parametrized:
            is_used_up = hasattr(type(node.value), "__next__") and id(node.value) in self._unsent_inputs
            self.unpatchable += [] if is_used_up else [self._name(node)]
            return None
        return patch

    def _name(self, node: Node) -> str:
        """A changed object's name for a message: its path from a target, or else a variable that holds it."""
        root = list(node.lineage())[-1]
        if isinstance(root.selector, str):
            return label(node.path or [root.selector])
        variables = vars(sys.modules["__main__"])
        holders = {id(each.value) for each in node.lineage()}
        return next(
            (name for name, value in variables.items() if id(value) in holders), type(node.value).__name__
        )

    def _pickled(self, content: tuple[Any, ...], own: set[int], *, is_exposed: bool) -> bytes:
        """Pickle an event's content, and add its leaves.

        Leaves are pickled only when the pass ends. So one that may be written before then is copied, unless
        its id is in `own`.
        """
        leaves: list[Any] = []
        # A patch's own arrays view what it is to change, and must bring their content.
        of_patches = (
            reachable(state for kind, _, state in content[2] if kind != "assign") if content[2] else {}
        )

        def leaf_of(value: object) -> str:
            is_array = kind_of(type(value)) in (Kind.TENSOR, Kind.ARRAY) and id(value) not in own
            found = self._audit.base_of(value) if is_array and id(value) not in of_patches else None
            if found is not None and (base := self._place_of(found[0])) is not None:
                self.views.append((base, found[1]))
                return f"v{len(self.views) - 1}"
            leaves.append(value)
            return f"l{len(self.leaves) + len(leaves) - 1}"

        # The roots come last, so referents join them in time. The notebook holds them until the pass ends.
        data = self._dump("value", content, leaf_of, referents=content[-1])
        for leaf in leaves:
            if has_history(leaf):
                self.with_history.append(len(self.leaves))
            self.size += getattr(leaf, "nbytes", 0) if kind_of(type(leaf)) in (Kind.TENSOR, Kind.ARRAY) else 0
            # Even after the last work, the undoing of an assignment may write to it.
            is_safe = id(leaf) in own or not (is_exposed or self._audit.assigned)
            self.leaves.append((leaf.detach() if has_history(leaf) else leaf) if is_safe else snapshot(leaf))
        return data

    def _dump(self, name: str, value: Any, leaf_of: Any, referents: list[object]) -> bytes:
        """Pickle a value, or raise `Unsendable` with the part that is to blame."""
        pickler = EventPickler(self._place_of, leaf_of, referents)
        try:
            return pickler.dumps(value)
        except Exception as cause:
            if name == "value":
                operands, names, *_ = value
                parts = [*names.items(), *((name, each) for each in operands)]
                name, value = next(
                    ((n, v) for n, v in parts if id(pickler.latest) in reachable([v])), (name, value)
                )
            raise Unsendable(blame(name, value, pickler.latest, cause), pickler.latest) from None

    def _place_of(self, value: object) -> int | None:
        """The number in `places` of an object that the notebook has. None for any other."""
        if id(value) not in self._numbers:
            node = self._sent.nodes.get(id(value)) or self._audit.node_of(value)
            if node is None or (path := node.path) is None:
                return None
            self._numbers[id(value)] = len(self.places)
            self.places.append((path, type(value).__name__))
        return self._numbers[id(value)]


def _is_only_holder(operands: list[Any], position: int) -> bool:
    """Whether an operand is a new array or tensor, which nothing else can reach and so change."""
    if sys.getrefcount(operands[position]) > 2:  # The list has one, and this call the other.
        return False
    value = operands[position]
    if is_tensor(value) and str(value.layout) == "torch.strided" and not value.requires_grad:
        # Memory that it shares with an array cannot be resized.
        return (
            value.untyped_storage().resizable()
            and storage_holders(storage_address(value.untyped_storage())) <= 2
        )
    return kind_of(type(value)) is Kind.ARRAY and value.base is None and not value.dtype.hasobject
