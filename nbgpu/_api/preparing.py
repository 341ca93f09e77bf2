"""Takes a call's snapshot of the notebook, and makes the plan that the workers get."""

import itertools
import marshal
from collections.abc import Sequence, Set
from types import ModuleType
from typing import Any

from nbgpu._api.options import Options
from nbgpu._capture import seeds
from nbgpu._capture.items import ItemPacker
from nbgpu._capture.work import Work
from nbgpu._engine.engine import Engine
from nbgpu._errors import warn
from nbgpu._runtime.identity import current_gpu
from nbgpu._runtime.messages import Plan
from nbgpu._scheduler.scheduler import Policy
from nbgpu._transfer.definitions import is_importable
from nbgpu._transfer.landing import Landing
from nbgpu._transfer.shipping import ship

_numbers = itertools.count(1)


class Snapshot:
    """Where the caller `waits`, its GPU memory stays as it is, and workers may read it in place."""

    def __init__(
        self, engine: Engine, work: Work, options: Options, *, waits: bool, lasting: Set[str] | None = None
    ) -> None:
        self.engine = engine
        self.work = work
        self.options = options
        route = engine.site.route_out()
        self.route = route if waits else route.by_host()
        self._shared_imports = engine.lasting.shared_imports(work.namespace)
        lasting = engine.lasting.names() if lasting is None else lasting
        self.graph = work.capture(self.route, lasting - self._shared_imports)
        self.items = ItemPacker(self.graph)
        self.lent: list[object] = []
        self.gpu = next((gpu for gpu in engine.site.notebook_gpus if gpu.index == current_gpu()), None)

    @property
    def landing_device(self) -> int | None:
        return None if self.gpu is None or self.options.to == "cpu" else self.gpu.index

    def seal(self, items: Sequence[object], positions: Sequence[int]) -> list[Any]:
        """Copy the data, and give what a worker is sent for each item."""
        graph = self.graph
        drafts = self.items.pack_all(items, positions)
        if graph.dynamic:
            graph.add_names_in([*graph.captured.values(), *items])
        if graph.lasting_read:
            graph.add_globals((), if_possible=sorted(self.engine.lasting.needs))
        (self._parcel, *parcels), self.lent = ship([graph.draft(), *drafts.values()], self.route, again=True)
        self.lent.append(graph.definitions)
        payloads = list(items)
        for position, parcel in zip(drafts, parcels, strict=True):
            payloads[position] = parcel
        for text in self.work.warnings(graph):
            warn(text)
        return payloads

    def plan(self, seed: seeds.Seed | None, **more: Any) -> Plan:
        site, body = self.engine.site, self.work.body
        unreplayed = self.engine.lasting.unreplayed.items()
        return Plan(
            call=next(_numbers),
            code=marshal.dumps(body.code) if body else None,
            style=self.work.style,
            graph=self._parcel,
            imports=self.graph.submodules(),
            sources=self.graph.sources,
            context=site.context(self.graph.imports),
            seed=seed,
            route_home=site.route_home(None if self.landing_device is None else self.gpu),
            unreplayed={name: calls for name, calls in unreplayed if name not in self._shared_imports},
            stop_at_failure=not self.options.keep_going,
            announce=self.options.timeout is not None,
            **more,
        )

    def policy(self) -> Policy:
        options = self.options
        one_by_one = options.timeout is not None or options.isolate or options.checkpoint is not None
        return Policy(options.retries, options.keep_going, batched=not one_by_one)

    def landing(self, *, streaming: bool = False) -> Landing:
        return Landing(self.gpu.index if self.gpu else None, self.options.to, streaming=streaming)

    def hidden(self) -> str | None:
        """A line about the lasting names that the notebook has too."""
        names = sorted(self.graph.lasting_read & self.work.namespace.keys())
        names = [name for name in names if not _is_import(self.work.namespace[name])]
        listed = ", ".join(f"`{name}`" for name in names)
        return f"the workers' lasting {listed} hides the notebook's, which is not sent." if names else None


def _is_import(value: object) -> bool:
    """Importing the same thing in both places is no clash."""
    return isinstance(value, ModuleType) or (callable(value) and is_importable(value))


def choose_seed(option: int | str | None) -> seeds.Seed | None:
    """For the `seed` option. None stands for "off"."""
    if option is None:
        return seeds.draw()
    return seeds.from_number(option) if isinstance(option, int) else None
