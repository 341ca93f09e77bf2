"""The panel of a call: its progress while it runs, and its summary afterwards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu._display import formatting
from nbgpu._display.formatting import Html, block, counted, duration, markup, muted
from nbgpu._display.views import Progress, Span

_MOST_WORKERS = 32
_BAR_PIXELS = 480
_NUMBERS = ("worker", "memory", "load", "items", "busy")
_TIMELINE_PIXELS = 360
_NARROWEST = 3  # pixels
_TIMELINE_COLUMNS = 40


class Panel(NamedTuple):
    """One drawing, in the forms that the different screens need."""

    html: str = ""
    text: str = ""
    lines: Sequence[str] = ()  # the least that is worth redrawing on a terminal, the headline first


def running(progress: Progress | None, open_lines: Sequence[str], noun: str) -> Panel:
    """The call as it is now, above the lines that workers are still drawing, such as tqdm's bars."""
    bars = formatting.code("\n".join(open_lines)) if open_lines else ""
    if progress is None:
        return Panel(str(block(bars)), "\n".join(open_lines), open_lines) if open_lines else Panel()
    title, details = _count(progress, noun), [*_exceptions(progress), *_pace(progress, noun)]
    header = ("worker", "device", "now", "memory", "load")
    rows = [formatting.worker_cells(worker, noun) for worker in progress.workers[:_MOST_WORKERS]]
    rest = _rest(len(progress.workers))
    table = formatting.html_table(header, rows, _NUMBERS)
    html = block(_heading(title, details), _bar(progress), table, *map(muted, rest), bars)
    headline = ", ".join([title, *details])
    text = [headline, *formatting.text_table(header, rows, _NUMBERS), *rest, *open_lines]
    return Panel(str(html), "\n".join(text), [f"nbgpu: {headline}", *open_lines])


def summary(progress: Progress, outcome: str, noun: str) -> Panel:
    """How the call ended, and what each worker did when."""
    title = f"{_ending(progress, outcome)} {duration(progress.seconds)}"
    details = [_count(progress, noun) + ("" if outcome == "done" else " done"), *_exceptions(progress)]
    wait = min((span.start for span in progress.spans), default=0.0)
    if wait > progress.seconds / 10:  # Or the empty start of the timeline would be a riddle.
        details.append(f"{duration(wait)} before the first began")
    lanes: defaultdict[int, list[Span]] = defaultdict(list, {w.index: [] for w in progress.workers})
    for span in progress.spans:
        lanes[span.worker].append(span)
    devices = {worker.index: formatting.device(worker) for worker in progress.workers}
    seconds = max(progress.seconds, 1e-9)
    if sum(span.end - span.start for span in progress.spans) < min(seconds / 20, 1):
        lanes.clear()  # The time went into waiting for the workers, and a timeline would be blank.
    header = ("worker", "device", "items", "busy", "timeline")
    html_rows, text_rows = [], []
    for index, spans in sorted(lanes.items())[:_MOST_WORKERS]:
        items = sum(span.items for span in spans)
        busy = min(sum(span.end - span.start for span in spans) / seconds, 1)
        cells = [str(index), devices.get(index, ""), f"{items:,}", f"{busy:.0%}"]
        html_rows.append([*cells, _timeline_html(spans, seconds, noun)])
        text_rows.append([*cells, _timeline_text(spans, seconds)])
    rest = _rest(len(lanes)) + ([progress.advice] if progress.advice else [])
    table = formatting.html_table(header, html_rows, _NUMBERS)
    html = block(_heading(title, details), table, *map(muted, rest))
    text = [", ".join([title, *details]), *formatting.text_table(header, text_rows, _NUMBERS), *rest]
    return Panel(str(html), "\n".join(text))


def _ending(progress: Progress, outcome: str) -> str:
    if outcome == "failed" and progress.done + progress.reused + progress.failed == progress.total:
        return "Ended after"  # Every item ran, and the details say how many failed.
    return "Done in" if outcome == "done" else f"{outcome.capitalize()} after"


def _count(progress: Progress, noun: str) -> str:
    have = progress.done + progress.reused
    if progress.total is None:
        return counted(have, noun)
    return f"{have:,} of {counted(progress.total, noun)}"


def _exceptions(progress: Progress) -> list[str]:
    counts = {"failed": progress.failed, "reused": progress.reused}
    return [f"{count:,} {name}" for name, count in counts.items() if count]


def _pace(progress: Progress, noun: str) -> list[str]:
    elapsed = f"{duration(progress.seconds)} elapsed"
    ended = progress.done + progress.failed
    if not ended:
        starting = any(worker.state == "starting" for worker in progress.workers)
        return [elapsed, "starting workers"] if starting else [elapsed]
    # The start of the workers is not paid again, and the running items have not been counted yet.
    first = min((span.start for span in progress.spans), default=0.0)
    last = max((span.end for span in progress.spans), default=progress.seconds)
    each = max(last - first, 1e-6) / ended
    rate = f"{1 / each:,.{0 if each < 0.1 else 1}f} {noun}s/s"
    pace = [rate if each <= 1 else f"{duration(each)} per {noun}", elapsed]
    if progress.total is not None:
        left = (progress.total - progress.reused - ended) * each - (progress.seconds - last)
        if left > 0:
            pace.append(f"about {duration(max(left, 1))} left")
    return pace


def _rest(workers: int) -> list[str]:
    return [f"and {counted(workers - _MOST_WORKERS, 'more worker')}"] if workers > _MOST_WORKERS else []


def _heading(title: str, details: Sequence[str]) -> Html:
    return Html(f"<b>{markup(title)}</b>{muted(''.join(f' · {d}' for d in details))}")


def _bar(progress: Progress) -> Html:
    if not progress.total:
        return Html()
    shares = {formatting.BLUE: progress.done + progress.reused, formatting.RED: progress.failed}
    parts = "".join(
        f'<div style="float:left;height:6px;width:{count * 1000 // progress.total / 10}%;'
        f'background-color:{colour}"></div>'
        for colour, count in shares.items()
    )
    style = f"max-width:{_BAR_PIXELS}px;height:6px;border-radius:3px;overflow:hidden"
    return Html(f'<div style="{style};background-color:{formatting.GREY}">{parts}</div>')


def _timeline_html(spans: Sequence[Span], seconds: float, noun: str) -> Html:
    """Draw one worker's items along the time of the call, so that idle workers and stragglers show."""
    scale = _TIMELINE_PIXELS / seconds
    marks, edge = [], 0
    for position, span in enumerate(_visible(spans, _NARROWEST / scale)):
        left = max(edge, min(round(span.start * scale), _TIMELINE_PIXELS - 1))
        right = min(max(round(span.end * scale), left + 1), _TIMELINE_PIXELS)
        if right > left:
            colour = (formatting.BLUE, formatting.PALE_BLUE)[position % 2] if span.items else formatting.AMBER
            colour = formatting.RED if span.failed else colour
            marks.append(_mark(left - edge, right - left, colour, _tooltip(span, noun)))
            edge = right
    style = f"width:{_TIMELINE_PIXELS}px;height:12px;background-color:{formatting.GREY}"
    return Html(f'<div style="{style}">{"".join(marks)}</div>')


def _timeline_text(spans: Sequence[Span], seconds: float) -> str:
    columns = ["."] * _TIMELINE_COLUMNS
    for span in sorted(spans, key=lambda span: span.failed):  # Failures are drawn last, on top.
        left = min(int(span.start / seconds * _TIMELINE_COLUMNS), _TIMELINE_COLUMNS - 1)
        right = min(max(math.ceil(span.end / seconds * _TIMELINE_COLUMNS), left + 1), _TIMELINE_COLUMNS)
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
    return f"{name}: {duration(span.end - span.start)}{ending}"


def _mark(gap: int, width: int, colour: str, tooltip: str) -> str:
    style = f"float:left;height:12px;margin-left:{gap}px;width:{width}px;background-color:{colour}"
    return f'<div title="{markup(tooltip)}" style="{style}"></div>'
