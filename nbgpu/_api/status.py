"""What `%gpu_pool` shows."""

from collections.abc import Iterable, Mapping

from nbgpu._display import tables
from nbgpu._display.views import WorkerStatus


class Status(list[WorkerStatus]):
    """A pool's workers, each with `index`, `state`, `gpu`, `pid`, `item`, `memory` and `load`."""

    def __init__(self, workers: Iterable[WorkerStatus] = (), facts: Mapping[str, str] | None = None) -> None:
        super().__init__(workers)
        self._facts = {name: value for name, value in (facts or {}).items() if value}

    def __repr__(self) -> str:
        return tables.status_text(self, self._facts)

    def _repr_html_(self) -> str:
        return tables.status_html(self, self._facts)
