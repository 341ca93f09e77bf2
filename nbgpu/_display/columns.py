"""Spreads the targets, values and metrics of some rows into named columns, and words their cells.

An item that was bound to `lr` and returned `{"loss": 0.3, "val": {"acc": 0.9}}` gets the columns `lr`, `loss`
and `val.acc`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any

from nbgpu._display.brief import brief, fields, five_digits, is_a, shorten
from nbgpu._display.views import Row

Column = dict[int, Any]
"""The cells of one column, by the position of their row. A row may have none."""

_OWN_NAMES = ("#", "worker", "time", "status")
_MOST_KEYS = 200  # a larger dict is data, and stays in one cell
_MOST_COMPARED = 20
_NAME_LENGTH = 40
_PATH = re.compile(r"\S*[/\\]")


def target_columns(rows: Sequence[Row]) -> dict[str, Column]:
    """A column for each target."""
    return _by_name({row.position: _flat(row.targets.items()) for row in rows})


def result_columns(rows: Sequence[Row], targets: Mapping[str, Column]) -> dict[str, Column]:
    """A column for each key of the values and for each metric, unless it only repeats a target.

    Where a key and a metric have one name, the metric stands in for the rows that lack the key.
    """
    values = _by_name({row.position: _spread(row.value) for row in rows if row.status == "done"})
    if all(cell is None for cell in values.get("value", {}).values()):
        values.pop("value", None)
    metrics = _by_name({row.position: _flat(row.metrics.items()) for row in rows})
    columns = {}
    for name in {**values, **metrics}:
        column = metrics.get(name, {}) | values.get(name, {})
        target = targets.get(name, {})
        if all(position in target and _is_same(cell, target[position]) for position, cell in column.items()):
            continue
        if name == "value" and name in targets:
            name = "result"
        elif name in targets or name in _OWN_NAMES:
            name = f"value.{name}" if name in values else f"{name} (logged)"
        columns[name] = column
    return columns


def varies(column: Column) -> bool:
    """Whether its cells differ, as far as that is cheap to tell."""
    first = next(iter(column.values()))
    return not all(_is_same(first, cell) for cell in column.values())


def as_number(value: Any, live: bool) -> float | None:
    """The number that `value` is, or is the only element of. A live drawing leaves those on a GPU alone."""
    with suppress(Exception):
        if is_a(value, "torch", "Tensor"):
            value = value.item() if value.numel() == 1 and (value.is_cpu or not live) else None
        elif is_a(value, "numpy", "number") or (is_a(value, "numpy", "ndarray") and value.ndim == 0):
            value = value.item()
        if isinstance(value, float):
            return float(value)
        if type(value) is int and value.bit_length() <= 128:
            return value
    return None


def cell_text(value: Any, limit: int, live: bool) -> str:
    """A value as a table shows it: strings without quotes, and classes and functions by name."""
    if (number := as_number(value, live)) is not None:
        return five_digits(number)
    with suppress(Exception):
        if isinstance(value, PurePath):
            return _cut_in_the_middle(str(value), limit)
        if isinstance(value, str) and str.strip(text := str.__str__(value)):
            return _cut_in_the_middle(text, limit) if _PATH.match(text[:limit]) else shorten(text, limit)
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            return shorten(value.__name__, limit)
    return brief(value, limit, rounded=True, live=live)


def name_text(name: object) -> str:
    """The name of a key or a metric. Long ones tend to differ at their ends."""
    return _cut_in_the_middle(name, _NAME_LENGTH) if type(name) is str else brief(name, _NAME_LENGTH)


def _cut_in_the_middle(text: str, limit: int) -> str:
    head = limit // 3
    return shorten(text if len(text) <= limit else f"{text[:head]}…{text[head + 1 - limit :]}", limit)


def _by_name(rows: Mapping[int, Mapping[str, object]]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for position, cells in rows.items():
        for name, cell in cells.items():
            columns.setdefault(name, {})[position] = cell
    return columns


def _spread(value: object) -> dict[str, object]:
    return _flat(_parts(value) or [("value", value)])


def _flat(parts: Iterable[tuple[object, object]]) -> dict[str, object]:
    """The parts by name, with those of a nested dict or record as `outer.inner`."""
    cells: dict[str, object] = {}
    for key, part in parts:
        inner = {f"{name_text(key)}.{name_text(name)}": each for name, each in _parts(part)}
        cells |= inner or {name_text(key): part}
    return cells


def _parts(value: object) -> list[tuple[object, object]]:
    """The keys and values of a dict, or the fields of a record. Anything else has none."""
    with suppress(Exception):
        if isinstance(value, dict):
            return list(value.items()) if len(value) <= _MOST_KEYS else []
        return list(fields(value) or ())
    return []


def _is_same(one: Any, other: Any, depth: int = 2) -> bool:
    """Whether two plain values are equal. The `==` of other objects may be slow, or give an array."""
    if one is other:
        return True
    with suppress(Exception):
        if type(one) in (list, tuple) and type(other) is type(one):
            is_short = depth > 0 and len(one) == len(other) <= _MOST_COMPARED
            return is_short and all(_is_same(a, b, depth - 1) for a, b in zip(one, other, strict=True))
        if isinstance(one, str | PurePath) and isinstance(other, str | PurePath):
            return str(one) == str(other)
    number = as_number(one, live=True)
    return number is not None and number == as_number(other, live=True)
