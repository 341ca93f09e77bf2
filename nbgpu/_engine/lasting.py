"""The notebook's record of what lasts in a pool's workers."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbgpu._protocol.messages import Bound, Plan
from nbgpu._transfer.definitions import import_path


@dataclass(eq=False)
class Step:
    """A setup cell or function, as new workers replay it."""

    plan: Plan
    identity: object  # equal for the same cell or function run again
    cell_id: str | None
    definitions: list[object]  # the originals that its objects must come back as
    names: frozenset[str] = frozenset()
    outdated: frozenset[str] = frozenset()  # its names that an earlier step has bound again since


class Lasting:
    """A pool's setup steps and lasting names. Collections are replaced, not changed: any thread may read."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.unreplayed: dict[str, dict[int, int]] = {}
        self.needs: frozenset[str] = frozenset()  # globals that lasting functions may read
        self.has_unreplayed_work = False
        self.group: str | None = None  # the name of the workers' process group, while it is sound
        self._definitions: set[object] = set()
        self._imports: dict[str, str | None] = {}  # None for a name that was ever bound to anything else

    def same_step(self, identity: object, cell_id: str | None, stores: frozenset[str]) -> Step | None:
        """The step that this one runs again. A cell that was rewritten to bind other names is a new one."""
        for step in self.steps:
            if step.identity == identity:
                return step
        edited = (step for step in self.steps if cell_id is not None and step.cell_id == cell_id)
        return next((step for step in edited if step.names and step.names <= stores), None)

    def names(self, before: Step | None = None) -> set[str]:
        """The lasting names, which hide the notebook's. A step that is run again sees only earlier steps'."""
        steps = self.steps[: self.steps.index(before)] if before in self.steps else self.steps
        return {name for step in steps for name in step.names} | self.unreplayed.keys()

    def shared_imports(self, namespace: Mapping[str, object]) -> set[str]:
        """Imports of %%gpu_all that the notebook has too. A new worker can take them from there."""
        paths = {name: self._imports.get(name) for name in self.unreplayed}
        return {name for name, path in paths.items() if path and path == import_path(namespace.get(name))}

    def add_step(self, step: Step, replaces: Step | None, bound: Mapping[int, Bound]) -> None:
        step.names = frozenset().union(*(each.names for each in bound.values()))
        self._note_imports(bound)
        steps = [step if each is replaces else each for each in self.steps]
        steps = steps if step in steps else [*steps, step]
        for later in steps[steps.index(step) + 1 :]:
            later.outdated |= later.names & step.names
        self.steps = steps
        self.unreplayed = {name: calls for name, calls in self.unreplayed.items() if name not in step.names}
        self.needs = self.needs.union(*(each.needs for each in bound.values()))
        self._definitions.update(replaces.definitions if replaces else ())

    def add_unreplayed(self, bound: Mapping[int, Bound], definitions: list[object]) -> None:
        self._note_imports(bound)
        unreplayed = {name: dict(calls) for name, calls in self.unreplayed.items()}
        for worker, (call, names, needs) in bound.items():
            self.needs |= needs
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
