"""The list that `Pool.status()` returns, which shows itself as a table."""

from collections.abc import Iterable, Mapping

from nbgpu._display import formatting
from nbgpu._display.formatting import block, muted
from nbgpu._display.views import WorkerStatus

_NO_WORKERS = "No workers are running."
_STATUS_COLUMNS = ("worker", "device", "state", "memory", "load", "pid")
_NUMBERS = ("worker", "memory", "load", "pid")


class Status(list[WorkerStatus]):
    """A pool's workers, each with `index`, `state`, `gpu`, `gpus`, `pid`, `item`, `memory` and `load`."""

    def __init__(self, workers: Iterable[WorkerStatus] = (), facts: Mapping[str, str] | None = None) -> None:
        super().__init__(workers)
        self._facts = {name: value for name, value in (facts or {}).items() if value}

    def __repr__(self) -> str:
        table = formatting.text_table(_STATUS_COLUMNS, self._rows(), _NUMBERS)
        return "\n".join([*(table or [_NO_WORKERS]), *self._fact_lines()])

    def _repr_html_(self) -> str:
        table = formatting.html_table(_STATUS_COLUMNS, self._rows(), _NUMBERS)
        return str(block(table or _NO_WORKERS, *map(muted, self._fact_lines())))

    def _rows(self) -> list[list[str]]:
        return [[*formatting.worker_cells(each), "" if each.pid is None else str(each.pid)] for each in self]

    def _fact_lines(self) -> list[str]:
        return [f"{name}: {value}" for name, value in self._facts.items()]
