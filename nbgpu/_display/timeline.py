"""The timeline of a call: what each worker did when, so that idle workers and stragglers show."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbgpu._display import formatting
from nbgpu._display.formatting import Html, duration, markup, muted
from nbgpu._display.views import Progress, Span

Lanes = Mapping[int, Sequence[Span]]
"""The spans of each worker."""

_HEADER = ("worker", "device", "items", "busy", "timeline")
_NUMBERS = ("worker", "items", "busy")
_PIXELS = 360
_NARROWEST = 3  # pixels
_LABEL_PIXELS = 44
_COLUMNS = 40
_MOST_TICKS = 5
_UNITS = {"h": 3600, "min": 60, "s": 1, "ms": 0.001}


class _Kind(NamedTuple):
    """What became of the items of a span."""

    name: str
    colour: str
    sign: str


_IDLE = _Kind("idle", formatting.GREY, ".")
_DONE = _Kind("done", formatting.BLUE, "#")
_STOPPED = _Kind("stopped", formatting.AMBER, "~")
_RETRIED = _Kind("retried", "#b48ad6", "r")
_FAILED = _Kind("failed", formatting.RED, "x")
_KINDS = (_DONE, _STOPPED, _RETRIED, _FAILED)  # A later one is drawn on top.


def lanes(progress: Progress) -> Lanes:
    """The spans of each worker. Empty if the workers were hardly busy, so that a timeline would be blank."""
    if sum(span.end - span.start for span in progress.spans) < min(_seconds(progress) / 20, 1):
        return {}
    found: defaultdict[int, list[Span]] = defaultdict(list, {w.index: [] for w in progress.workers})
    for span in progress.spans:
        found[span.worker].append(span)
    return found


def html(lanes: Lanes, progress: Progress, noun: str) -> Html:
    if not lanes:
        return Html()
    seconds = _seconds(progress)
    rows = [[*_cells(w, spans, progress), _lane_html(spans, seconds, noun)] for w, spans in lanes.items()]
    legend = Html(" &nbsp; ".join(f"{_swatch(kind.colour)}{muted(kind.name)}" for kind in _legend(lanes)))
    rows += [["", "", "", "", cell] for cell in (_axis_html(seconds), legend)]
    return formatting.html_table(_HEADER, rows, _NUMBERS)


def text(lanes: Lanes, progress: Progress) -> str:
    if not lanes:
        return ""
    seconds = _seconds(progress)
    rows = [[*_cells(w, spans, progress), _lane_text(spans, seconds)] for w, spans in lanes.items()]
    legend = "  ".join(f"{kind.sign} {kind.name}" for kind in _legend(lanes))
    rows += [["", "", "", "", cell] for cell in ("0" + duration(seconds).rjust(_COLUMNS - 1), legend)]
    return "\n".join(formatting.text_table(_HEADER, rows, _NUMBERS))


def _seconds(progress: Progress) -> float:
    return max(progress.seconds, 1e-9)


def _kind(span: Span) -> _Kind:
    if span.failed:
        return _FAILED if span.items else _RETRIED
    return _DONE if span.items else _STOPPED


def _legend(lanes: Lanes) -> list[_Kind]:
    seen = {_kind(span) for spans in lanes.values() for span in spans}
    return [*(kind for kind in _KINDS if kind in seen), _IDLE]


def _cells(worker: int, spans: Sequence[Span], progress: Progress) -> list[str]:
    device = next((formatting.device(each) for each in progress.workers if each.index == worker), "")
    busy = min(sum(span.end - span.start for span in spans) / _seconds(progress), 1)
    return [str(worker), device, f"{sum(span.items for span in spans):,}", f"{busy:.0%}"]


def _lane_html(spans: Sequence[Span], seconds: float, noun: str) -> Html:
    scale = _PIXELS / seconds
    marks, edge = [], 0
    for position, (span, kind) in enumerate(_visible(spans, _NARROWEST / scale)):
        left = max(edge, min(round(span.start * scale), _PIXELS - 1))
        right = min(max(round(span.end * scale), left + 1), _PIXELS)
        if right > left:
            colour = formatting.PALE_BLUE if kind is _DONE and position % 2 else kind.colour
            style = f"float:left;height:12px;margin-left:{left - edge}px;width:{right - left}px"
            tooltip = markup(_tooltip(span, kind, noun))
            marks.append(f'<div title="{tooltip}" style="{style};background-color:{colour}"></div>')
            edge = right
    style = f"width:{_PIXELS}px;height:12px;background-color:{_IDLE.colour}"
    return Html(f'<div style="{style}">{"".join(marks)}</div>')


def _lane_text(spans: Sequence[Span], seconds: float) -> str:
    columns = [_IDLE.sign] * _COLUMNS
    for span in sorted(spans, key=lambda span: _KINDS.index(_kind(span))):
        left = min(int(span.start / seconds * _COLUMNS), _COLUMNS - 1)
        right = min(max(math.ceil(span.end / seconds * _COLUMNS), left + 1), _COLUMNS)
        columns[left:right] = _kind(span).sign * (right - left)
    return "".join(columns)


def _visible(spans: Sequence[Span], shortest: float) -> list[tuple[Span, _Kind]]:
    """Join neighbours that are too short to be told apart. The worse of their kinds stands for both."""
    joined: list[tuple[Span, _Kind]] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start - joined[-1][0].start < shortest and span.end - span.start < shortest:
            last, kind = joined[-1]
            both = last._replace(end=span.end, items=last.items + span.items)
            joined[-1] = both, max(kind, _kind(span), key=_KINDS.index)
        else:
            joined.append((span, _kind(span)))
    return joined


def _tooltip(span: Span, kind: _Kind, noun: str) -> str:
    name = f"{noun} {span.first}" + (f" and {span.items - 1:,} more" if span.items > 1 else "")
    return f"{name}: {duration(span.end - span.start)}" + ("" if kind is _DONE else f", {kind.name}")


def _axis_html(seconds: float) -> Html:
    """Ticks at round times, each with its label to its right."""
    unit = next((name for name, size in _UNITS.items() if seconds >= 2 * size), "ms")
    length = seconds / _UNITS[unit]
    power = 10.0 ** math.floor(math.log10(length / _MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _MOST_TICKS >= length)
    lefts = [round(n * step / length * _PIXELS) for n in range(math.floor(length / step) + 1)]
    style = "float:left;height:14px;line-height:14px;font-size:11px;border-left:1px solid gray"
    ticks = [
        f'<div style="{style};width:{right - left - 1}px">&nbsp;{muted(f"{n * step:g} {unit}")}</div>'
        for n, (left, right) in enumerate(zip(lefts, [*lefts[1:], lefts[-1] + _LABEL_PIXELS], strict=True))
    ]
    return Html(f'<div style="width:{_PIXELS + _LABEL_PIXELS}px;height:14px">{"".join(ticks)}</div>')


def _swatch(colour: str) -> str:
    style = f"display:inline-block;width:9px;height:9px;margin-right:4px;background-color:{colour}"
    return f'<span style="{style}"></span>'
