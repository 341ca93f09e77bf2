"""`Results` as pandas tables."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy
import pandas

from nbgpu._calls import rows
from nbgpu._calls.results import ResultList
from nbgpu._tracking.history import History
from nbgpu._transfer.pickling.pickler import is_plain

_OF_SLOTS = ("status", "worker", "seconds")


def values_frame(results: ResultList, *, by_targets: bool) -> pandas.DataFrame:
    positions, items = range(len(results)), results._items or [None] * len(results)
    statuses = [rows.status(results, each) for each in positions]
    inputs: dict[Any, list[Any]] = {"item": [items[each] for each in positions]}
    if by_targets:
        inputs = _target_columns(results, items, positions, ("value", *_OF_SLOTS))
    parts = _columns([_parts(results[each]) if statuses[each] == "done" else {} for each in positions])
    values = {}
    for name, cells in (parts or {"value": [None] * len(results)}).items():
        if by_targets and name in inputs and _repeats(cells, inputs[name]):
            continue
        values[f"value.{name}" if name in inputs or name in _OF_SLOTS else name] = cells
    columns = {name: _column(cells) for name, cells in (inputs | values | {"status": statuses}).items()}
    workers = pandas.array(results._workers[: len(positions)], dtype="Int64")
    return pandas.DataFrame(
        {**columns, "worker": workers, "seconds": _column(results._seconds[: len(positions)])}
    )


def history_frame(results: ResultList) -> pandas.DataFrame:
    histories = dict(sorted(results._tracker.histories.copy().items()))
    lengths = {index: len(history) for index, history in histories.items()}  # A running item may add more.
    items = results._items or [None] * len(results)
    inputs = _target_columns(results, items, list(histories) or range(len(results))[:1], ("step", "attempt"))
    owners = numpy.repeat(numpy.arange(len(lengths)), list(lengths.values()))
    columns = {name: _column(cells).take(owners).reset_index(drop=True) for name, cells in inputs.items()}
    attempts = [history.attempts[: lengths[index]] for index, history in histories.items()]
    if any(len(set(each)) > 1 for each in attempts):
        columns["attempt"] = _joined(attempts).astype("int64")
    steps = _joined(history.steps[: lengths[index]] for index, history in histories.items())
    columns["step"] = steps.astype("int64") if (steps % 1 == 0).all() else steps
    for name in dict.fromkeys(name for history in histories.values() for name in history.series):
        values = _joined(_metric(history, name, lengths[index]) for index, history in histories.items())
        is_whole = all(each.series[name].is_whole for each in histories.values() if name in each.series)
        is_whole = is_whole and bool((abs(values) < 2**63).all())  # A gap is NaN, and fails this too.
        columns[f"logged.{name}" if name in columns else name] = (
            values.astype("int64") if is_whole else values
        )
    return pandas.DataFrame(columns)


def _target_columns(
    results: ResultList, items: Sequence[Any], positions: Iterable[int], taken: Container[str]
) -> dict[Any, list[Any]]:
    found = _columns([rows.targets(results, each, items[each]) for each in positions]) or {"item": []}
    return {f"item.{name}" if name in taken else name: cells for name, cells in found.items()}


def _parts(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {"value": value}


def _columns(records: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _repeats(cells: Sequence[Any], targets: Sequence[Any]) -> bool:
    """Whether the items have only returned their own target."""
    return all(
        cell is None or (_is_scalar(cell) and _is_scalar(target) and cell == target)
        for cell, target in zip(cells, targets, strict=True)
    )


def _is_scalar(value: object) -> bool:
    return is_plain(value) or isinstance(value, numpy.generic)


def _column(cells: Sequence[Any]) -> Any:
    """Make a column with one cell for each value: pandas would take tensors and arrays for rows."""
    if all(cell is None or pandas.api.types.is_scalar(cell) for cell in cells):
        return pandas.Series(cells)
    boxes = numpy.empty(len(cells), dtype=object)
    for position, cell in enumerate(cells):
        boxes[position] = cell
    return pandas.Series(boxes, dtype=object)


def _metric(history: History, name: str, length: int) -> Any:
    """One value for each of the first entries, and NaN where an entry has none."""
    column = numpy.full(length, numpy.nan)
    if series := history.series.get(name):
        values = numpy.asarray(series.values[:])
        places = numpy.asarray(series.entries[: len(values)])
        column[places[places < length]] = values[places < length]
    return column


def _joined(parts: Iterable[Any]) -> Any:
    return numpy.concatenate([numpy.empty(0), *parts])
