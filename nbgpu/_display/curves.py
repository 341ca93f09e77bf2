"""The curves of the logged metrics: a chart for each metric, with a line for each item."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu._display import chart, columns, formatting
from nbgpu._display.brief import five_digits
from nbgpu._display.chart import Axis, value_axis
from nbgpu._display.downsampling import DownsampledSeries, Points
from nbgpu._display.formatting import Html, counted, markup, muted
from nbgpu._display.views import ResultRows

_MOST_CHARTS, _MOST_CHARTS_AS_TEXT = 8, 4
_MOST_BUCKETS, _BUCKETS_IN_ALL = 250, 2000  # for one line, and for all; a bucket has about two points
_MOST_TARGETS, _TARGET_LENGTH = 4, 24  # in a label
_MOST_NAMED = 5
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 16


class _Drawing(NamedTuple):
    labels: dict[int, str]  # by position, here and in each chart
    charts: dict[str, dict[int, Points]]  # by metric
    notes: list[str]


class Curves:
    """Draws the metrics of one call. It is kept between drawings, so that each reads only what is new."""

    def __init__(self) -> None:
        self._downsampled: dict[tuple[int, str], DownsampledSeries] = {}
        self._styles: dict[int, int] = {}  # by position: an item keeps its colour as others come and go

    def html(self, result_rows: ResultRows) -> str:
        """The charts and their legend, or "" if nothing is logged."""
        labels, charts, notes = self._drawing(result_rows, _MOST_CHARTS)
        if not charts:
            return ""
        buckets = min(_BUCKETS_IN_ALL // sum(map(len, charts.values())), _MOST_BUCKETS)
        figures = []
        for name, lines in charts.items():
            axis = value_axis([line.values for line in lines.values()])
            styled = {self._styles[position]: line.downsampled(buckets) for position, line in lines.items()}
            figures.append(_figure(columns.name_text(name), styled, axis))
            notes += _off_chart_note(name, lines, axis)
        legend = (
            f'<span style="display:inline-block;margin-right:16px">{chart.swatch(self._styles[position])} '
            f"{muted(f'#{position}')} {markup(label)}</span>"
            for position, label in labels.items()
        )
        return str(formatting.block(Html("".join(figures)), Html(" ".join(legend)), *map(muted, notes)))

    def text(self, result_rows: ResultRows) -> list[str]:
        """The lines of a table with a row for each item, and a sparkline for each metric."""
        labels, charts, notes = self._drawing(result_rows, _MOST_CHARTS_AS_TEXT)
        if not charts:
            return []
        rows = {position: [str(position), label] for position, label in labels.items()}
        for lines in charts.values():
            axis = value_axis([line.values for line in lines.values()])
            for position, row in rows.items():
                row.append(_sparkline(lines[position], axis) if position in lines else "")
        header = ["#", "", *map(columns.name_text, charts)]
        return [*formatting.text_table(header, list(rows.values()), ["#"]), *notes]

    def _drawing(self, result_rows: ResultRows, most_charts: int) -> _Drawing:
        """Choose the items and metrics to draw, and read their new points."""
        histories = dict(result_rows.histories)  # Another thread adds to it.
        logged = [position for position in histories if position < result_rows.total]
        running = set(result_rows.running)
        # Running items are drawn first, then those with most entries. So pruned ones are the first left out.
        ranks = {each: (each in running, len(histories[each]), each) for each in logged}
        positions = sorted(heapq.nlargest(chart.STYLES, logged, key=ranks.__getitem__))
        self._assign_styles(positions)
        charts: dict[str, dict[int, Points]] = {}
        names = list(dict.fromkeys(name for position in positions for name in histories[position].series))
        for name in names[:most_charts]:
            for position in positions:
                if series := histories[position].series.get(name):
                    downsampled = self._downsampled.get((position, name))
                    if downsampled is None or downsampled.series is not series:
                        downsampled = self._downsampled[position, name] = DownsampledSeries(series)
                    if len((points := downsampled.points()).values):
                        charts.setdefault(name, {})[position] = points
        notes = []
        if earlier := len(logged) - len(positions):
            notes.append(f"and {counted(earlier, 'other item')}: see .history()")
        if others := [columns.name_text(name) for name in names[most_charts:]]:
            notes.append(f"and {counted(len(others), 'more metric')} ({_some(others)}): see .history()")
        return _Drawing(_labels(result_rows, positions), charts, notes)

    def _assign_styles(self, positions: Sequence[int]) -> None:
        """Give each new item a style that is free, and forget the items that are no longer drawn."""
        kept = {position: style for position, style in self._styles.items() if position in positions}
        free = (style for style in range(chart.STYLES) if style not in kept.values())
        self._styles = {each: kept[each] if each in kept else next(free) for each in positions}
        self._downsampled = {
            key: downsampled for key, downsampled in self._downsampled.items() if key[0] in positions
        }


def _labels(result_rows: ResultRows, positions: Sequence[int]) -> dict[int, str]:
    """Each item as `lr=0.01`, by the targets in which the items differ."""
    targets = columns.target_columns([result_rows.row(position) for position in positions])
    names = [name for name, column in targets.items() if columns.varies(column)] or list(targets)
    return {
        position: ", ".join(
            f"{name}={columns.cell_text(targets[name][position], _TARGET_LENGTH, live=True)}"
            for name in [name for name in names if position in targets[name]][:_MOST_TARGETS]
        )
        for position in positions
    }


def _figure(name: str, lines: Mapping[int, Points], axis: Axis) -> str:
    title = f"<b>{markup(name)}</b> {muted('by step, log scale' if axis.is_log else 'by step')}"
    style = (
        f"display:inline-block;vertical-align:top;width:{chart.WIDTH}px;max-width:100%;margin:0 12px 6px 0"
    )
    return f'<div style="{style}"><div>{title}</div>{chart.chart(lines, axis, f"{name} by step")}</div>'


def _off_chart_note(name: str, lines: Mapping[int, Points], axis: Axis) -> list[str]:
    """A note on the items with points that the chart does not show, if there are any."""
    fractions = {f"#{position}": axis.fractions(line.values) for position, line in lines.items()}
    reasons = {
        "leaves the chart": [item for item, each in fractions.items() if ((each < 0) | (each > 1)).any()],
        "has NaN or inf": [item for item, each in fractions.items() if np.isnan(each).any()],
    }
    parts = [f"{reason} in {_some(items)}" for reason, items in reasons.items() if items]
    return [f"{columns.name_text(name)} {', and '.join(parts)}"] if parts else []


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_NAMED], *["…"] * (len(names) > _MOST_NAMED)])


def _sparkline(line: Points, axis: Axis) -> str:
    """Bars for evenly spaced points of the line, and its last value."""
    ordinals = np.linspace(line.ordinals[0], line.ordinals[-1], min(len(line.ordinals), _MOST_BARS))
    fractions = axis.fractions(line.values[np.searchsorted(line.ordinals, ordinals)]).clip(0, 0.999)
    bars = "".join(" " if np.isnan(fraction) else _BARS[int(fraction * len(_BARS))] for fraction in fractions)
    return f"{bars} {five_digits(float(line.values[-1]))}"
