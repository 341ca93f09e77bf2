"""One worker's items along the time of a call, so that idle workers and stragglers show."""

import math
from collections.abc import Sequence

from nbgpu._display import layout
from nbgpu._display.views import Span

_PIXELS = 360
_NARROWEST = 3  # pixels
_COLUMNS = 40


def as_html(spans: Sequence[Span], seconds: float, noun: str) -> layout.Html:
    scale = _PIXELS / seconds
    marks, edge = [], 0
    for position, span in enumerate(_visible(spans, _NARROWEST / scale)):
        left = max(edge, min(round(span.start * scale), _PIXELS - 1))
        right = min(max(round(span.end * scale), left + 1), _PIXELS)
        if right > left:
            colour = (layout.BLUE, layout.PALE_BLUE)[position % 2] if span.items else layout.AMBER
            colour = layout.RED if span.failed else colour
            marks.append(_mark(left - edge, right - left, colour, _tooltip(span, noun)))
            edge = right
    style = f"width:{_PIXELS}px;height:12px;background-color:{layout.GREY}"
    return layout.Html(f'<div style="{style}">{"".join(marks)}</div>')


def as_text(spans: Sequence[Span], seconds: float) -> str:
    columns = ["."] * _COLUMNS
    for span in sorted(spans, key=lambda span: span.failed):  # Failures are drawn last, on top.
        left = min(int(span.start / seconds * _COLUMNS), _COLUMNS - 1)
        right = min(max(math.ceil(span.end / seconds * _COLUMNS), left + 1), _COLUMNS)
        columns[left:right] = ("x" if span.failed else "#" if span.items else "~") * (right - left)
    return "".join(columns)


def _visible(spans: Sequence[Span], shortest: float) -> list[Span]:
    """Join neighbours that are too short to be told apart."""
    joined: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        last = joined[-1] if joined else None
        if last and span.start - last.start < shortest and span.end - span.start < shortest:
            joined[-1] = last._replace(
                end=span.end, items=last.items + span.items, failed=last.failed or span.failed
            )
        else:
            joined.append(span)
    return joined


def _tooltip(span: Span, noun: str) -> str:
    name = f"{noun} {span.first}" + (f" and {span.items - 1:,} more" if span.items > 1 else "")
    ending = ", failed" if span.failed else "" if span.items else ", stopped"
    return f"{name}: {layout.duration(span.end - span.start)}{ending}"


def _mark(gap: int, width: int, colour: str, tooltip: str) -> str:
    style = f"float:left;height:12px;margin-left:{gap}px;width:{width}px;background-color:{colour}"
    return f'<div title="{layout.markup(tooltip)}" style="{style}"></div>'
