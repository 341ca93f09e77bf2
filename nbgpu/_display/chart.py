"""A line chart as an SVG image. It holds none of the user's text, and its greys suit light and dark pages."""

from collections.abc import Mapping

import numpy as np

from nbgpu._display import formatting
from nbgpu._display.axes import Axis, step_axis
from nbgpu._display.formatting import Html
from nbgpu._display.thinning import Floats, Points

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


def chart(lines: Mapping[int, Points], values: Axis, description: str) -> Html:
    """The lines, by the number of their style, on a grid with the given axis of values."""
    all_steps = [line.steps for line in lines.values()]
    steps, ticks = step_axis(all_steps), values.ticks()
    left = round(max([4, *map(len, ticks.values())]) * _DIGIT_WIDTH) + 8
    width, height = _RIGHT - left, _BOTTOM - _TOP
    grid, labels = f"M{left} {_BOTTOM}h{width}", ""
    for share, label in zip(values.shares(np.array([*ticks])), ticks.values(), strict=True):
        y = round(_BOTTOM - share * height)
        grid += f"M{left} {y}h{width}"
        labels += f'<text x="{left - 5}" y="{y + 4}" text-anchor="end">{label}</text>'
    ticks = steps.ticks(are_whole=not any((each % 1).any() for each in all_steps))
    for share, label in zip(steps.shares(np.array([*ticks])), ticks.values(), strict=True):
        x = round(left + share * width)
        grid += f"M{x} {_TOP}v{height + 3}"
        labels += f'<text x="{x}" y="{_BOTTOM + 15}" text-anchor="middle">{label}</text>'
    paths = ""
    for style, line in lines.items():
        xs = left + steps.shares(line.steps).clip(0, 1) * width
        ys = _BOTTOM - values.shares(line.values).clip(-20, 20) * height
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
