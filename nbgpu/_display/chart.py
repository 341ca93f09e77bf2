"""A line chart as an SVG image, and the range, scale and ticks of its axes.

The image holds none of the user's text, and its greys suit light and dark pages.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from nbgpu._display import formatting
from nbgpu._display.downsampling import Floats, Points
from nbgpu._display.formatting import Html

WIDTH, _HEIGHT = 360, 190
_COLOURS = (
    *(formatting.BLUE, "#e8862e", "#3fa65b", "#d9536f", "#9b72d6"),
    *("#22aab5", "#b5a01e", "#dd74c4", "#a9764f", "#7f8c9b"),
)
STYLES = 2 * len(_COLOURS)  # each colour solid, then dashed

_TOP, _BOTTOM, _RIGHT = 6, _HEIGHT - 20, WIDTH - 16
_GREY = "#858585"
_DIGIT_WIDTH = 6.2
_FINE = 2  # the coordinates of lines are whole numbers, in this many to a pixel

_LARGEST = 1e300  # beyond it, the width of a range would overflow
_MOST_TICKS = 6
_MARGIN = 0.04
_DIVERGED_FACTOR, _DIVERGED_FLOOR = 30, 100  # the floor spares an accuracy, even in percent
_FLATTENED = 0.3  # the share of a chart's height below which lines are hard to tell apart


class Axis(NamedTuple):
    """A range of values. On a log scale, `low` and `high` are exponents of ten."""

    low: float
    high: float
    is_log: bool = False

    def fractions(self, values: Floats) -> Floats:
        """Where the values lie: 0 at the low end, 1 at the high end, and NaN where they are not finite."""
        with np.errstate(all="ignore"):
            scaled = np.log10(np.maximum(values, 1 / _LARGEST)) if self.is_log else values
            return np.where(np.isfinite(values), (scaled - self.low) / (self.high - self.low), np.nan)

    def ticks(self, are_whole: bool = False) -> dict[float, str]:
        """Round values inside the range, with their labels."""
        if self.is_log and self.high - self.low < 2.2:
            powers = range(math.floor(self.low), math.ceil(self.high))
            near = (digit * 10.0**power for power in powers for digit in (1, 2, 5))
            return {value: _label(value) for value in near if self.low <= math.log10(value) <= self.high}
        least = max((self.high - self.low) / _MOST_TICKS, 1 if are_whole or self.is_log else 0)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
        marks = [each * step for each in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return {value: _label(value) for value in ([10.0**mark for mark in marks] if self.is_log else marks)}


def chart(lines: Mapping[int, Points], values: Axis, description: str) -> Html:
    """The lines, by the number of their style, on a grid with the given axis of values."""
    all_steps = [line.steps for line in lines.values()]
    steps, ticks = step_axis(all_steps), values.ticks()
    left = round(max([4, *map(len, ticks.values())]) * _DIGIT_WIDTH) + 8
    width, height = _RIGHT - left, _BOTTOM - _TOP
    grid, labels = f"M{left} {_BOTTOM}h{width}", ""
    for fraction, label in zip(values.fractions(np.array([*ticks])), ticks.values(), strict=True):
        y = round(_BOTTOM - fraction * height)
        grid += f"M{left} {y}h{width}"
        labels += f'<text x="{left - 5}" y="{y + 4}" text-anchor="end">{label}</text>'
    ticks = steps.ticks(are_whole=not any((each % 1).any() for each in all_steps))
    for fraction, label in zip(steps.fractions(np.array([*ticks])), ticks.values(), strict=True):
        x = round(left + fraction * width)
        grid += f"M{x} {_TOP}v{height + 3}"
        labels += f'<text x="{x}" y="{_BOTTOM + 15}" text-anchor="middle">{label}</text>'
    paths = ""
    for style, line in lines.items():
        xs = left + steps.fractions(line.steps).clip(0, 1) * width
        ys = _BOTTOM - values.fractions(line.values).clip(-20, 20) * height
        paths += _line(np.stack([xs, ys], axis=1) * _FINE, style)
    body = (
        f'<path d="{grid}" stroke="{_GREY}" opacity=".25" shape-rendering="crispEdges"/>'
        f'<g fill="{_GREY}" font-family="sans-serif" font-size="11">{labels}</g>'
        f'<svg height="{_BOTTOM}"><g transform="scale({1 / _FINE})" fill="none" stroke-width="3" '
        f'stroke-linejoin="round" stroke-linecap="round">{paths}</g></svg>'
    )
    return _image(body, WIDTH, _HEIGHT, description)


def swatch(style: int) -> Html:
    """A short line in a style, for a legend."""
    dashes = ' stroke-dasharray="4 3"' * (style >= len(_COLOURS))
    return _image(f'<path d="M0 4h18" stroke="{_colour(style)}" stroke-width="3"{dashes}/>', 18, 8)


def _line(points: Floats, style: int) -> str:
    """A path, broken at each gap and each step back, with dots on its last point and on lone ones."""
    drawn = np.flatnonzero(~np.isnan(points[:, 1]))
    if not len(drawn):
        return ""
    path = dots = ""
    for run in np.split(drawn, np.flatnonzero((np.diff(drawn) > 1) | (np.diff(points[drawn, 0]) < 0)) + 1):
        corners = points[run].round().astype(int)
        if len(run) > 1:
            moves = " ".join(map(str, np.diff(corners, axis=0).ravel().tolist())).replace(" -", "-")
            path += f"M{corners[0, 0]} {corners[0, 1]}l{moves}"
        if len(run) == 1 or run[-1] == drawn[-1]:
            dots += f"M{corners[-1, 0]} {corners[-1, 1]}h0"
    dashes = ' stroke-dasharray="7 8"' * (style >= len(_COLOURS))
    return f'<g stroke="{_colour(style)}"><path d="{path}"{dashes}/><path d="{dots}" stroke-width="9"/></g>'


def _colour(style: int) -> str:
    return _COLOURS[style % len(_COLOURS)]


def _image(body: str, width: int, height: int, description: str = "") -> Html:
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">{body}</svg>'
    return formatting.image(svg.encode(), "svg+xml", width, height, description)


def step_axis(lines: Sequence[Floats]) -> Axis:
    """The axis that spans the steps of all lines."""
    steps = _finite(np.concatenate(lines))
    low, high = (float(steps.min()), float(steps.max())) if len(steps) else (0.0, 0.0)
    span = high - low if _is_range(low, high) else max(abs(low) * 1e-6, 1)
    return Axis(low, low + 1.02 * span)  # so that steps up to 999 get a tick at 1000


def value_axis(lines: Sequence[Floats]) -> Axis:
    """The axis for the lines' values. It leaves out any line that has diverged and would flatten the rest."""
    lines = [finite for line in lines if len(finite := _finite(line))]
    if not lines:
        return Axis(0, 1)
    whole = _fitted(lines)
    peaks = [float(np.abs(line).max()) for line in lines]
    limit = max(_DIVERGED_FACTOR * median_low(peaks), _DIVERGED_FLOOR)
    bounded = [line for line, peak in zip(lines, peaks, strict=True) if peak <= limit]
    is_flattened = 0 < np.ptp(whole.fractions(np.concatenate(bounded))) < _FLATTENED
    has_shape = any(np.ptp(line) for line in bounded)
    return _fitted(bounded) if has_shape and (is_flattened or max(peaks) > 1e6 * limit) else whole


def _fitted(lines: Sequence[Floats]) -> Axis:
    """The axis around the lines: logarithmic if most points would lie at the bottom of a linear one."""
    low, high = min(float(line.min()) for line in lines), max(float(line.max()) for line in lines)
    if not _is_range(low, high):
        room = abs(low) / 10 if abs(low) > 1 / _LARGEST else 1
        return Axis(low - room, high + room)
    typical = median_low(float(np.median(line)) for line in lines)
    is_log = 0 < 10 * low < high and typical - low < (high - low) / 10
    if is_log:
        low, high = math.log10(low), math.log10(high)
    margin = min((high - low) * _MARGIN, 1 if is_log else math.inf)
    return Axis(low - margin, high + margin, is_log)


def _finite(values: Floats) -> Floats:
    return np.clip(values[np.isfinite(values)], -_LARGEST, _LARGEST)


def _is_range(low: float, high: float) -> bool:
    """Whether the two differ by enough for the labels of ticks to differ."""
    return high - low > max(abs(low) * 1e-6, 1 / _LARGEST)


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1000 * size:
            return f"{value / size:.8g}{suffix}"
    return f"{value:.8g}"
