"""The notebook's record of what lasts in a pool's workers from one call to the next.

Two kinds of call bind *lasting names* there:

- A *setup step* (%%gpu_setup or `nbgpu.setup`) is recorded with its plan. A new worker replays the steps, and
  so becomes like the others.
- A %%gpu_all cell is *unreplayed*. Only the names that it bound are recorded, so that a worker can tell when
  it lacks one.

The steps are kept in two orders. `steps` is the history, which a replacement replays, since it must equal the
workers that have run it all. `_cells` has only the last version of each step, at the position of its first,
and a restart begins from that. After running A, B and an edited A2, the history is A, B, A2, and a restart
runs A2, B. Where those two bind one name, A2's value stands even then, because it ran last.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

from nbgpu._protocol.messages import Bound, Plan
from nbgpu._transfer.pickling.definitions import import_path


@dataclass(eq=False)
class SetupStep:
    """One run of a setup cell or function, as new workers replay it."""

    plan: Plan
    identity: object  # equal for the same cell or function run again
    cell_id: str | None
    definitions: list[object]  # the originals that its objects must come back as
    reads: frozenset[str]  # the lasting names that it reads
    copied: dict[str, tuple[object, object]]  # by variable, its mark when copied and when last warned of
    details: Any  # for checkpoints
    names: frozenset[str] = frozenset()  # the lasting names that it binds
    needs: frozenset[str] = frozenset()  # globals that its functions may read
    has_failed: bool = False  # It binds nothing, but may have changed objects before it failed.
    attributes: frozenset[str] = frozenset()  # the labels of the modules' attributes that it has changed
    outdated: frozenset[str] = frozenset()  # its names that keep the values which earlier steps gave them


class Lasting:
    """A pool's setup steps and lasting names. Collections are replaced, not changed: any thread may read."""

    def __init__(self) -> None:
        self.steps: list[SetupStep] = []  # as they ran
        self._cells: list[SetupStep] = []  # the last version of each, in its place
        self.unreplayed: dict[str, dict[int, int]] = {}  # by name and then by worker, the call that bound it
        self._before_restart: dict[str, dict[int, int]] = {}  # `unreplayed` as it was then
        self.needs: frozenset[str] = frozenset()  # globals that lasting functions may read
        self.code: dict[int, object] = {}  # of the user's modules, which lasting objects may run
        self._unreplayed_attributes: frozenset[str] = frozenset()
        self.built_up: frozenset[str] = frozenset()  # names whose objects items have plainly added to
        self.has_unreplayed_work = False  # a %%gpu_all cell has run in the present workers
        self.has_unreplayed_state = False  # that work has bound more than imports, or used a lasting object
        self.group: str | None = None  # the name of the workers' process group, while it is sound
        self.read_once: dict[str, dict[str, str]] = {}  # by a group's library, the variables of its first use
        self._definitions: set[object] = set()  # kept alive, since lasting objects may come back as these
        # By lasting name, the path of what it imports. None if it was ever bound to anything else.
        self._imports: dict[str, str | None] = {}

    def same_step(
        self, identity: object, cell_id: str | None, stores: Set[str], reads: Set[str]
    ) -> SetupStep | None:
        """The recorded step of which a new one is another run or an edited version, if there is one.

        That is the step from the same cell, or else the one with the same `identity`. But a cell that was
        rewritten to read a name which it had bound, and does not bind again, builds on its old version, and
        is a new step.
        """
        for step in reversed(self._cells) if cell_id is not None else ():
            if step.cell_id == cell_id and (step.identity == identity or not (step.names - stores) & reads):
                return step
            if step.cell_id == cell_id:
                break
        return next((step for step in self._cells if step.identity == identity), None)

    def names(self, before: SetupStep | None = None) -> set[str]:
        """The lasting names, which hide the notebook's. A step that is run again sees only earlier steps'."""
        cells = self._cells
        steps = cells[: cells.index(before)] if before in cells else self.steps
        return {name for step in steps for name in step.names} | self.unreplayed.keys()

    def lost_names(self) -> set[str]:
        """The names that a restart has cost, as %%gpu_all cells are not run again. Reading one raises."""
        return {name for name, calls in self.unreplayed.items() if calls == self._before_restart.get(name)}

    def objects(self, names: Set[str]) -> set[str]:
        """Those of these lasting names that are bound to anything but an import."""
        return {name for name in names if self._imports.get(name) is None}

    def attributes(self) -> frozenset[str]:
        """The labels of the modules' attributes for which the workers keep values of their own."""
        return self._unreplayed_attributes.union(*(step.attributes for step in self.steps))

    def steps_behind(self, names: Set[str]) -> list[SetupStep]:
        """The steps on which these names' values depend, in order.

        Those are the steps that bind one of them, or that read one and bind nothing, and so may change it in
        place; and then the same for the names that those steps read.
        """
        late = set(names)  # Functions read their globals when they are called.
        while True:
            found, wanted = list[SetupStep](), set(late)
            for step in reversed(self.steps):
                binds = step.names - step.outdated
                affects = binds if step.names else step.reads
                if not step.has_failed and wanted & affects:
                    found.insert(0, step)
                    wanted = (wanted - binds) | step.reads
            needs = {name for step in found for name in step.needs}
            if needs <= late:
                return found
            late |= needs

    def start_over(self) -> None:
        """For a restart: replace the history by the last version of each step."""
        steps: list[SetupStep] = []
        for cell in self._cells:
            newer = {name for step in steps if step.plan.call > cell.plan.call for name in step.names}
            steps.append(replace(cell, outdated=cell.names & newer))
        self.steps = steps
        self.note_new_workers()

    def note_new_workers(self) -> None:
        """Forget the state that only the old workers had, as all of them are being replaced."""
        self.group, self.built_up, self._unreplayed_attributes = None, frozenset(), frozenset()
        self.has_unreplayed_work = self.has_unreplayed_state = False
        self.read_once, self._before_restart = {}, self.unreplayed

    def forget(self) -> None:
        """Let go of the steps' data, once the pool has ended."""
        self.steps, self._cells, self.code = [], [], {}

    def shared_imports(self, namespace: Mapping[str, object]) -> set[str]:
        """Imports of %%gpu_all that the notebook has too. A new worker can take them from there."""
        paths = {name: self._imports.get(name) for name in self.unreplayed}
        return {name for name, path in paths.items() if path and path == import_path(namespace.get(name))}

    def add_step(self, step: SetupStep, replaces: SetupStep | None, bound: Mapping[int, Bound]) -> None:
        """Record a step that has run in every worker. `bound` has each worker's account of it."""
        step.names = frozenset().union(*(each.names for each in bound.values()))
        step.needs = frozenset().union(*(each.needs for each in bound.values()))
        step.attributes = frozenset().union(*(each.attributes for each in bound.values()))
        step.copied = {name: marks for name, marks in step.copied.items() if name not in step.needs}
        self._note_imports(bound)
        cells = [step if each is replaces else each for each in self._cells]
        self._cells = cells if step in cells else [*cells, step]
        self.steps = [*self._without_repeat_of(step), step]
        self.built_up -= step.names
        self.unreplayed = {name: calls for name, calls in self.unreplayed.items() if name not in step.names}
        self.needs |= step.needs
        self._definitions.update(replaces.definitions if replaces else ())

    def add_failed_step(self, step: SetupStep) -> None:
        """Record a step that failed in every worker, so that a new one makes the same changes in place."""
        self.steps = [*self.steps, replace(step, has_failed=True)]

    def _without_repeat_of(self, step: SetupStep) -> list[SetupStep]:
        """The history, less an earlier run of `step` that has left no trace.

        So a replacement loads a model once, however often the cell that loads it has been run.
        """
        steps = self.steps
        for position, earlier in enumerate(steps):
            is_repeated = earlier.identity == step.identity and earlier.names and earlier.names <= step.names
            if is_repeated and not any(each.reads or each.outdated for each in [*steps[position:], step]):
                return steps[:position] + steps[position + 1 :]
        return steps

    def add_unreplayed(self, bound: Mapping[int, Bound], definitions: list[object], reads: Set[str]) -> None:
        """Record the names that a %%gpu_all cell has bound in each worker."""
        self._note_imports(bound)
        touched = {*reads, *(name for each in bound.values() for name in each.names)}
        self.has_unreplayed_state |= bool(self.objects(touched))
        unreplayed = {name: dict(calls) for name, calls in self.unreplayed.items()}
        for worker, (call, names, needs, attributes) in bound.items():
            self.needs |= needs
            self._unreplayed_attributes |= attributes
            for name in names:
                unreplayed.setdefault(name, {})[worker] = call
        self.unreplayed, self.has_unreplayed_work = unreplayed, True
        self._definitions.update(definitions)

    def _note_imports(self, bound: Mapping[int, Bound]) -> None:
        imports = dict(self._imports)
        for each in bound.values():
            for name, path in each.names.items():
                imports[name] = path if imports.get(name, path) == path else None
        self._imports = imports
