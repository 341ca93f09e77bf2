"""How `Results` and a pool's status look."""

from collections.abc import Callable, Mapping, Sequence

from nbgpu._display import layout
from nbgpu._display.brief import brief
from nbgpu._display.views import Row, WorkerStatus

_HEAD, _TAIL = 10, 5
_RESULT_COLUMNS = ("#", "item", "value", "worker", "time")
_STATUS_COLUMNS = ("worker", "device", "state", "memory", "load", "pid")
_NUMBERS = ("#", "worker", "time", "memory", "load", "pid")


def results_html(row: Callable[[int], Row], total: int, failed: int, not_run: int) -> str:
    rows = [_result_markup(shown) for shown in _ends(row, total)]
    table = layout.html_table(_RESULT_COLUMNS, rows, _NUMBERS)
    return str(layout.block(table, layout.muted(_tally(total, failed, not_run))))


def results_text(row: Callable[[int], Row], total: int, failed: int, not_run: int) -> str:
    rows = [_result_cells(shown) for shown in _ends(row, total)]
    return "\n".join([*layout.text_table(_RESULT_COLUMNS, rows, _NUMBERS), _tally(total, failed, not_run)])


def status_html(workers: Sequence[WorkerStatus], facts: Mapping[str, str]) -> str:
    table = layout.html_table(_STATUS_COLUMNS, [_status_cells(worker) for worker in workers], _NUMBERS)
    return str(layout.block(table or "No workers are running.", *map(layout.muted, _fact_lines(facts))))


def status_text(workers: Sequence[WorkerStatus], facts: Mapping[str, str]) -> str:
    table = layout.text_table(_STATUS_COLUMNS, [_status_cells(worker) for worker in workers], _NUMBERS)
    return "\n".join([*(table or ["No workers are running."]), *_fact_lines(facts)])


def _ends(row: Callable[[int], Row], total: int) -> list[Row | None]:
    """The first and last rows, with None for those between them."""
    if total <= _HEAD + _TAIL + 1:
        return [row(position) for position in range(total)]
    return [*map(row, range(_HEAD)), None, *map(row, range(total - _TAIL, total))]


def _result_cells(row: Row | None) -> list[str]:
    if row is None:
        return ["…", "", "", "", ""]
    value = "not run" if row.status == "not run" else brief(row.value, 70)
    if row.status == "failed":
        value = f"failed: {value}"
    worker = "" if row.worker is None else str(row.worker)
    time = "" if row.seconds is None else layout.duration(row.seconds)
    return [str(row.position), brief(row.item, 40), value, worker, time]


def _result_markup(row: Row | None) -> list[str]:
    position, item, value, worker, time = _result_cells(row)
    status = row.status if row else "not run"
    colour = layout.RED if status == "failed" else "inherit"
    value = layout.muted(value) if status == "not run" else layout.code(value, colour)
    return [layout.muted(position), layout.code(item), value, layout.muted(worker), layout.muted(time)]


def _tally(total: int, failed: int, not_run: int) -> str:
    if not failed and not not_run:
        return layout.counted(total, "result")
    counts = {"done": total - failed - not_run, "failed": failed, "not run": not_run}
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{layout.counted(total, 'item')}: {parts}"


def _status_cells(worker: WorkerStatus) -> list[str]:
    pid = "" if worker.pid is None else str(worker.pid)
    state = layout.activity(worker)
    return [str(worker.index), layout.device(worker), state, layout.memory(worker), layout.load(worker), pid]


def _fact_lines(facts: Mapping[str, str]) -> list[str]:
    return [f"{name}: {value}" for name, value in facts.items()]
