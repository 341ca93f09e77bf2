"""Makes sure that bookkeeping changes no object which the work of the same pass went on to use.

In the plain loop, work that follows `keep(batch)` would see what `keep` did to the batch. The worker has
skipped that line, so its result is right only if the replay leaves the batch alone.
"""

import contextlib
from collections.abc import Iterator, Mapping

from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.refusals import quoted, refusal
from nbgpu._loops.plan import Reach
from nbgpu._loops.records import END, Record
from nbgpu._loops.replay.grid import Targets
from nbgpu._objects.ledger import Ledger
from nbgpu._objects.parts import is_drawing


class ExposureCheck:
    """Refuses the loop if a step changes an object that the pass's work used after that step.

    It watches the objects that one record brings to the notebook, and the notebook's own that the record
    names (`places`). It stops after the last step that had work behind it in the loop's body.
    """

    def __init__(
        self, program: Program, record: Record, targets: Targets, places: Mapping[int, object]
    ) -> None:
        plan, self._lines = program.plan, program.division.lines
        numbers = {at: number for at, (number, _, _) in enumerate(record["events"]) if number != END}
        has_peeked = any(program.steps[number].is_peek for number in numbers.values())
        risky = [
            at
            for at, number in numbers.items()
            if plan.steps[number].is_exposed and not program.steps[number].is_peek
            if has_peeked or plan.steps[number].reach > Reach.OPERANDS
        ]
        self._steps = [program.steps[numbers[at]] for at in risky]
        self._position, self._last = 0, max(risky, default=-1)
        if risky:
            guarded = {id(value) for n, value in places.items() if record["places"][n][0][0] not in targets}
            self._ledger = Ledger(skip=() if has_peeked else guarded)
            if any(not targets.keys().isdisjoint(plan.steps[number].names) for number in numbers.values()):
                self.add([targets[name] for name in plan.inputs])

    def add(self, values: list[object]) -> None:
        """Watch values that the worker has too."""
        if self._position <= self._last:
            self._ledger.add(enumerate(values))

    @contextlib.contextmanager
    def receiving(self, roots: list[object], *, has_patches: bool) -> Iterator[None]:
        """Let the block apply an event's patches, which are the worker's own changes. Then watch `roots`."""
        has_patches = has_patches and self._position <= self._last
        if has_patches:
            self._check()
        yield
        if has_patches:
            self._ledger.note(list(self._ledger.nodes.values()))
        self.add(roots)

    def end_event(self, *, is_last: bool) -> None:
        """Go on to the next event. After the last one that matters, raise if anything has changed."""
        if self._position == self._last or (is_last and self._position < self._last):
            self._check()
        self._position += 1

    def _check(self) -> None:
        # Saving or showing a figure changes it too.
        if not all(is_drawing(node.value) for node, _ in self._ledger.changes()):
            names = " or ".join(f"`{name}`" for name in dict.fromkeys(step.name for step in self._steps))
            reason = f"the bookkeeping of {names} changes an object that the pass's work goes on to use"
            where = quoted((step.line for step in self._steps), self._lines)
            raise refusal(reason, where, advice="Store a copy of it, or store it when the work is done.")
