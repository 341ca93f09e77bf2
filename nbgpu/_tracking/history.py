"""The metrics that one item has logged, in columns, since a training may log millions."""

from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Number = int | float
LogEntry = tuple[Number, Mapping[str, Number]]
"""One call of `nbgpu.log`: its step, and its numbers by name."""


class Series:
    """One metric of one item. The arrays only grow, `values` last, so another thread may read slices."""

    def __init__(self) -> None:
        self.entries = array("q")  # for each point, the position of its entry in the `History`
        self.steps = array("d")
        self.values = array("d")
        self.is_whole = True  # every value was an int
        self.attempt_starts: dict[int, int] = {}  # the first point of each attempt

    def __len__(self) -> int:
        return len(self.values)

    @property
    def columns(self) -> "tuple[array[Any], ...]":
        return self.entries, self.steps, self.values

    def at(self, point: int) -> Number:
        """The value of a point: an int if every value was one."""
        return int(self.values[point]) if self.is_whole else self.values[point]


class History:
    """All entries of one item, over all its attempts. One thread at a time adds to it."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = {}  # replaced when a name is added, so it is safe to iterate
        self.steps = array("d")
        self.attempts = array("i")

    def __len__(self) -> int:
        return len(self.attempts)

    def add(self, attempt: int, entries: Iterable[LogEntry]) -> None:
        for step, numbers in entries:
            for name, value in numbers.items():
                if (series := self.series.get(name)) is None:
                    series = Series()
                    self.series = {**self.series, name: series}
                if attempt not in series.attempt_starts:
                    series.attempt_starts = {**series.attempt_starts, attempt: len(series)}
                series.is_whole &= isinstance(value, int)
                series.entries.append(len(self))
                series.steps.append(step)
                series.values.append(value)
            self.steps.append(step)
            self.attempts.append(attempt)

    def latest(self) -> dict[str, Number]:
        """The last value of each metric."""
        return {name: series.at(len(series) - 1) for name, series in self.series.items() if series}

    def by_attempt(self) -> Iterator[tuple[int, list[LogEntry]]]:
        """Each attempt with its entries, as `add` takes them."""
        count = len(self)
        numbers: list[dict[str, Number]] = [{} for _ in range(count)]
        for name, series in self.series.items():
            for point, position in enumerate(series.entries[: len(series)]):
                if position < count:
                    numbers[position][name] = series.at(point)
        grouped: dict[int, list[LogEntry]] = {}
        for attempt, step, each in zip(self.attempts[:count], self.steps, numbers, strict=False):
            grouped.setdefault(attempt, []).append((int(step) if step.is_integer() else step, each))
        return iter(grouped.items())

    def as_data(self) -> dict[str, Any]:
        """Plain data for a pickle. Each array is its bytes in Base64, as `torch.load` may refuse bytes."""
        return {
            "steps": _text(self.steps),
            "attempts": _text(self.attempts),
            "series": {
                name: (*map(_text, each.columns), each.is_whole, each.attempt_starts)
                for name, each in self.series.items()
            },
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "History":
        history = cls()
        history.steps.frombytes(b64decode(data["steps"]))
        history.attempts.frombytes(b64decode(data["attempts"]))
        for name, (*texts, is_whole, attempt_starts) in data["series"].items():
            series = history.series[name] = Series()
            series.is_whole, series.attempt_starts = is_whole, attempt_starts
            for column, text in zip(series.columns, texts, strict=True):
                column.frombytes(b64decode(text))
        return history


def _text(column: "array[Any]") -> str:
    return b64encode(column.tobytes()).decode()
