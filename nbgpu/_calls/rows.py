"""A `ResultList` as the rows of a table."""

import functools
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from nbgpu._calls.results import CANCELLED, INTERRUPTED, PRUNED, Missing, ResultList
from nbgpu._display.views import ResultRows, Row
from nbgpu._tracking.targets import spread, unpacked

Running = Mapping[int, tuple[int, float]]
"""The worker of each running item, and its seconds so far."""

_ROWS_OF_A_TABLE = 64
_NAMED_REASONS = {each.reason for each in (CANCELLED, INTERRUPTED, PRUNED)}


def status(results: ResultList, position: int) -> str:
    value = results[position]
    if not isinstance(value, Missing):
        return "done"
    if value.reason in _NAMED_REASONS:
        return value.reason
    return "failed" if position in results._errors else "not run"


def targets(results: ResultList, position: int, item: object) -> dict[str, Any]:
    """The item by the names of the loop's targets, or of its own keys."""
    labels = results._labels
    return spread(unpacked(results._target, item) if labels is None else labels[position])


def result_rows(results: ResultList, running: Running = MappingProxyType({})) -> ResultRows:
    """The view from which the display draws its table and curves. The call may go on filling the list."""
    tracker, total = results._tracker, len(results)

    @functools.lru_cache(_ROWS_OF_A_TABLE)  # Each may copy a large item, and is drawn as HTML and as text.
    def row(position: int) -> Row:
        state, history = status(results, position), tracker.histories.get(position)
        if state == "done" and position in results._errors and position not in running:
            history = None  # Its latest metrics are of an attempt that failed, and not of this value.
        worker, seconds = running.get(position) or (results._workers[position], results._seconds[position])
        return Row(
            position,
            targets(results, position, results._glimpse(position)),
            results._errors.get(position) if state == "failed" else results[position],
            "running" if position in running else state,
            worker,
            seconds,
            history.latest() if history else {},
            state == "done" and tracker.is_outdated(position),
        )

    def counts() -> Counter[str]:
        lacking = results._lacking()
        found = Counter({"done": total - len(lacking), "failed": 0, "interrupted": 0})
        found.update("running" if each in running else status(results, each) for each in lacking)
        return found

    def having(wanted: str, positions: list[int]) -> list[int]:
        return sorted(each for each in positions if each < total and status(results, each) == wanted)

    return ResultRows(
        total,
        row,
        counts,
        [each for each in having("failed", list(results._errors)) if each not in running],
        sorted(each for each in running if each < total),
        len(having("done", tracker.outdated())),
        {index: history for index, history in tracker.histories.copy().items() if index < total},
    )
