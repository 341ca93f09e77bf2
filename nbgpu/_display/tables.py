"""How `Results` and a pool's status look."""

from collections.abc import Callable, Iterable, Mapping

from nbgpu._display import formatting
from nbgpu._display.brief import brief
from nbgpu._display.formatting import block, code, muted
from nbgpu._display.views import Row, Trials, WorkerStatus

_HEAD, _TAIL = 10, 5
_NO_WORKERS = "No workers are running."
_RESULT_COLUMNS = ("#", "item", "value", "worker", "time")
_STATUS_COLUMNS = ("worker", "device", "state", "memory", "load", "pid")
_WITHOUT_OUTCOME = ("interrupted", "not run")
_NUMBERS = ("#", "worker", "time", "memory", "load", "pid")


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


def results_html(trials: Trials) -> str:
    rows = [_result_markup(shown) for shown in _ends(trials.row, trials.total)]
    table = formatting.html_table(_RESULT_COLUMNS, rows, _NUMBERS)
    return str(block(table, muted(_tally(trials))))


def results_text(trials: Trials) -> str:
    rows = [_result_cells(shown) for shown in _ends(trials.row, trials.total)]
    return "\n".join([*formatting.text_table(_RESULT_COLUMNS, rows, _NUMBERS), _tally(trials)])


def _ends(row: Callable[[int], Row], total: int) -> list[Row | None]:
    """The first and last rows, with None for those between them."""
    if total <= _HEAD + _TAIL + 1:
        return [row(position) for position in range(total)]
    return [*map(row, range(_HEAD)), None, *map(row, range(total - _TAIL, total))]


def _result_cells(row: Row | None) -> list[str]:
    if row is None:
        return ["…", "", "", "", ""]
    value = row.status if row.status in _WITHOUT_OUTCOME else brief(row.value, 70)
    if row.status == "failed":
        value = f"failed: {value}"
    worker = "" if row.worker is None else str(row.worker)
    time = "" if row.seconds is None else formatting.duration(row.seconds)
    return [
        str(row.position),
        ", ".join(brief(each, 40) for each in row.targets.values()),
        value,
        worker,
        time,
    ]


def _result_markup(row: Row | None) -> list[str]:
    position, item, value, worker, time = _result_cells(row)
    status = row.status if row else "not run"
    colour = formatting.RED if status == "failed" else "inherit"
    value = muted(value) if status in _WITHOUT_OUTCOME else code(value, colour)
    return [muted(position), code(item), value, muted(worker), muted(time)]


def _tally(trials: Trials) -> str:
    counts = trials.counts()
    if counts["done"] == trials.total:
        return formatting.counted(trials.total, "result")
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{formatting.counted(trials.total, 'item')}: {parts}"
