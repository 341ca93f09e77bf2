"""The table of results: a row for each item, with its targets, its value and its latest metrics."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple

from nbgpu._display import columns, formatting
from nbgpu._display.brief import brief
from nbgpu._display.columns import Column, as_number, cell_text
from nbgpu._display.formatting import Html, counted, markup, muted
from nbgpu._display.thumbnails import Thumbnails
from nbgpu._display.views import ResultRows, Row

_MOST_ROWS, _HEAD, _TAIL = 50, 10, 5  # a longer table shows its head and its tail
_LIVE_ROWS = 16
_MOST_RUNNING = 32
_MOST_FAILED, _MOST_FAILED_LIVE = 50, 5  # the others are listed under the table
_MOST_KINDS, _MOST_RANGES = 10, 30
_MOST_TARGETS, _MOST_RESULTS = 12, 20
_CELL_LENGTH, _LONE_CELL_LENGTH, _ERROR_LENGTH = 40, 70, 100


class _Table(NamedTuple):
    header: list[str]
    lines: list[list[str]]
    numbers: list[str]  # the names of the columns that are aligned right
    notes: list[str]


def table_html(result_rows: ResultRows, live: bool = False) -> str:
    """The table as HTML. A `live` one is short, reads few rows, and is "" while it has nothing to say."""
    if live and not has_content(result_rows, live):
        return ""
    header, lines, numbers, notes = _table(result_rows, live, as_html=True)
    table = formatting.html_table(header, lines, numbers)
    scrolling = Html(f'<div style="overflow-x:auto">{table}</div>') if table else ""
    return str(formatting.block(scrolling, *map(muted, notes)))


def table_text(result_rows: ResultRows, live: bool = False) -> str:
    """The same table as plain text."""
    if live and not has_content(result_rows, live):
        return ""
    header, lines, numbers, notes = _table(result_rows, live, as_html=False)
    return "\n".join([*formatting.text_table(header, lines, numbers), *notes])


def has_content(result_rows: ResultRows, live: bool = False) -> bool:
    """Whether the table would show a failure, a metric, or a value other than None."""
    rows = map(result_rows.row, _positions(result_rows, live))
    return bool(result_rows.failed or result_rows.histories) or any(
        row.metrics or (row.status == "done" and row.value is not None) for row in rows
    )


def _positions(result_rows: ResultRows, live: bool) -> list[int]:
    """The rows to show."""
    total = result_rows.total
    if total <= (_LIVE_ROWS if live else _MOST_ROWS):
        return list(range(total))
    chosen = {
        *result_rows.running[:_MOST_RUNNING],
        *result_rows.failed[: _MOST_FAILED_LIVE if live else _MOST_FAILED],
    }
    if not live:
        return sorted({*chosen, *range(_HEAD), *range(total - _TAIL, total)})
    # Items start in order, so the latest to have ended are just before the first that has not begun.
    begun = result_rows.running[-1] if result_rows.running else 0
    edge = bisect_left(range(total), True, begun, key=lambda each: result_rows.row(each).status == "not run")
    nearest = (each for each in chain(reversed(range(edge)), range(edge, total)) if each not in chosen)
    return sorted([*chosen, *islice(nearest, max(_LIVE_ROWS - len(chosen), _TAIL))])


def _table(result_rows: ResultRows, live: bool, as_html: bool) -> _Table:
    rows = [result_rows.row(position) for position in _positions(result_rows, live)]
    targets = columns.target_columns(rows)
    results = columns.result_columns(rows, targets)
    shown = _at_most(targets, _MOST_TARGETS) | _at_most(results, _MOST_RESULTS)
    has_status = live or any(row.status != "done" for row in rows)
    header = ["#", *shown, "worker", "time", *["status"] * has_status]
    cells = _Cells(live, as_html, _LONE_CELL_LENGTH if len(shown) <= 2 else _CELL_LENGTH)
    lines = []
    for row, before in zip(rows, [None, *rows], strict=False):
        if before and row.position > before.position + 1 and not live:
            lines.append(["…", *[""] * (len(header) - 1)])
        lines.append(cells.line(row, shown)[: len(header)])
        if as_html and row.status == "failed":  # At the end of a wide row, the error would be out of sight.
            lines.append(["", _red(brief(row.value, _ERROR_LENGTH))])
    numbers = [name for name, column in shown.items() if _holds_numbers(column, live)]
    notes = list(_other_failures(result_rows, rows, live))
    if hidden := len(targets | results) - len(shown):
        notes.append(f"and {counted(hidden, 'more column')}: see .to_frame(targets=True) and .history()")
    if any(row.is_outdated for row in rows):
        notes.append("* made by older code")
    if not live:
        notes.append(_tally(result_rows))
    elif len(rows) < result_rows.total:
        notes.append(f"{len(rows)} of {counted(result_rows.total, 'row')}")
    return _Table(header, lines, ["#", *numbers, "worker", "time"], notes)


class _Cells:
    """Writes the cells of one table, as HTML or as text."""

    def __init__(self, live: bool, as_html: bool, length: int) -> None:
        self._live, self._as_html, self._length = live, as_html, length
        self._thumbnails = Thumbnails() if as_html and not live else None

    def line(self, row: Row, shown: Mapping[str, Column]) -> list[str]:
        position = f"{'*' * row.is_outdated}{row.position}"
        cells = [self._cell(each[row.position]) if row.position in each else "" for each in shown.values()]
        worker = "" if row.worker is None else str(row.worker)
        time = "" if row.seconds is None else formatting.duration(row.seconds)
        is_failed = row.status == "failed"
        if not self._as_html:
            status = f"failed: {brief(row.value, _ERROR_LENGTH)}" if is_failed else row.status
            return [position, *cells, worker, time, status]
        mark = _red if is_failed else muted
        return [mark(position), *cells, muted(worker), muted(time), mark(row.status)]

    def _cell(self, value: object) -> str:
        text = cell_text(value, self._length, self._live)
        if not self._as_html:
            return text
        if self._thumbnails and (picture := self._thumbnails.html(value, text)):
            return Html(f'<span title="{markup(text)}">{picture}</span>')
        if "…" in text:
            return Html(f'<span title="{markup(cell_text(value, 300, self._live))}">{markup(text)}</span>')
        return text


def _red(text: str) -> Html:
    return Html(f'<span style="color:{formatting.RED};white-space:normal">{markup(text)}</span>')


def _at_most(named: dict[str, Column], most: int) -> dict[str, Column]:
    """At most so many columns, in their order. The first to be dropped are those alike in every row."""
    if len(named) <= most:
        return named
    kept = sorted(named, key=lambda name: not columns.varies(named[name]))[:most]
    return {name: column for name, column in named.items() if name in kept}


def _holds_numbers(column: Column, live: bool) -> bool:
    return all(cell is None or as_number(cell, live) is not None for cell in column.values())


def _other_failures(result_rows: ResultRows, rows: Sequence[Row], live: bool) -> Iterator[str]:
    """Lines that name the failed items without a row. Unless live, there is one for each type of error."""
    shown = {row.position for row in rows}
    others = [position for position in result_rows.failed if position not in shown]
    if others and not live:
        by_type: defaultdict[type, list[int]] = defaultdict(list)
        for position in others:
            by_type[type(result_rows.row(position).value)].append(position)
        kinds = list(by_type.values())
        for kind in kinds[:_MOST_KINDS]:
            error = brief(result_rows.row(kind[0]).value, _ERROR_LENGTH)
            yield f"{len(kind):,} more failed ({_ranges(kind)}), the first with {error}"
        others = sorted(chain.from_iterable(kinds[_MOST_KINDS:]))
    if others:
        yield f"{len(others):,} more failed ({_ranges(others)})"


def _ranges(positions: Sequence[int]) -> str:
    """Positions in order, as `3, 7-12`."""
    groups = groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0])
    runs = [[position for _, position in run] for _, run in islice(groups, _MOST_RANGES)]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    rest = len(positions) - sum(map(len, runs))
    return f"{text} and {rest:,} others: see .errors" if rest else text


def _tally(result_rows: ResultRows) -> str:
    """The line under the table that counts the items by status."""
    counts = result_rows.counts()
    older = f" ({result_rows.outdated:,} made by older code)" if result_rows.outdated else ""
    if counts.get("done", 0) == result_rows.total:
        return counted(result_rows.total, "result") + older
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{counted(result_rows.total, 'item')}: {parts}{older}"
