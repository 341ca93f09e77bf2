"""The panel of a call: its progress while it runs, and its summary afterwards."""

from collections.abc import Sequence
from typing import NamedTuple

from nbgpu._display import formatting, timeline
from nbgpu._display.formatting import Html, block, counted, duration, markup, muted
from nbgpu._display.views import Progress

_MOST_WORKERS = 32
_BAR_PIXELS = 480
_NUMBERS = ("worker", "memory", "load")
_ROW_PIXELS = 18


class Panel(NamedTuple):
    """One drawing, in the forms that the different screens need."""

    html: str = ""
    text: str = ""
    lines: Sequence[str] = ()  # the least that is worth redrawing on a terminal, the headline first


class Extras(NamedTuple):
    """What a panel shows besides the call's progress."""

    first_failure: str = ""
    waiting_for: str = ""
    drawn_at: str = ""  # the time of day
    bar_rows: int = 0  # the height that is kept for open lines
    curves: Panel = Panel()
    table: Panel = Panel()


_NO_EXTRAS = Extras()


def running(
    progress: Progress | None, open_lines: Sequence[str], noun: str, extras: Extras = _NO_EXTRAS
) -> Panel:
    """The call as it is now, above the lines that workers are still drawing, such as tqdm's bars."""
    bars = _open_lines(open_lines, extras.bar_rows)
    if progress is None:
        return _stacked(bars)._replace(lines=open_lines) if bars.html else Panel()
    title, details = _count(progress, noun), [*_other_counts(progress), *_pace(progress, noun)]
    blocker = extras.waiting_for
    panel = _stacked(
        _heading(title, [*details, f"as of {extras.drawn_at}"] if extras.drawn_at else details),
        Panel(_bar(progress)),
        _line(f"Waiting for {blocker}." if blocker else ""),
        _failure(extras.first_failure),
        extras.curves,
        extras.table,
        _workers(progress, noun),
        _note(_rest(len(progress.workers))),
        bars,
    )
    headline = ", ".join([title, *details]) + (f", waiting for {blocker}" if blocker else "")
    return panel._replace(lines=[f"nbgpu: {headline}", *open_lines, *extras.curves.lines])


def summary(progress: Progress, outcome: str, noun: str, extras: Extras = _NO_EXTRAS) -> Panel:
    """How the call ended, and what each worker did when."""
    title = f"{_ending(progress, outcome)} {duration(progress.seconds)}"
    details = [_count(progress, noun) + ("" if outcome == "done" else " done"), *_other_counts(progress)]
    wait = min((span.start for span in progress.spans), default=0.0)
    if wait > progress.seconds / 10:  # This explains the empty start of the timeline.
        details.append(f"{duration(wait)} before the first began")
    lanes = timeline.lanes(progress)
    shown = dict(sorted(lanes.items())[:_MOST_WORKERS])
    return _stacked(
        _heading(title, details),
        _failure(extras.first_failure),
        extras.curves,
        extras.table,
        Panel(timeline.html(shown, progress, noun), timeline.text(shown, progress)),
        _note(_rest(len(lanes))),
        _note(progress.advice or ""),
    )


def _stacked(*parts: Panel) -> Panel:
    html = block(*(Html(part.html) for part in parts))
    return Panel(str(html), "\n".join(part.text for part in parts if part.text))


def _line(text: str) -> Panel:
    return Panel(markup(text), text)


def _note(text: str) -> Panel:
    return Panel(muted(text), text) if text else Panel()


def _failure(text: str) -> Panel:
    if not text:
        return Panel()
    return Panel(f"First failure: {formatting.code(text, formatting.RED)}", f"First failure: {text}")


def _workers(progress: Progress, noun: str) -> Panel:
    header = ("worker", "device", "now", "memory", "load")
    rows = [formatting.worker_cells(worker, noun) for worker in progress.workers[:_MOST_WORKERS]]
    text = "\n".join(formatting.text_table(header, rows, _NUMBERS))
    return Panel(formatting.html_table(header, rows, _NUMBERS), text)


def _open_lines(lines: Sequence[str], rows: int) -> Panel:
    """The lines in a box of a fixed height, so that the page holds still as bars come and go."""
    if not (rows := max(rows, len(lines))):
        return Panel()
    text = "\n".join(lines)
    style = f"height:{rows * _ROW_PIXELS}px;line-height:{_ROW_PIXELS}px;overflow:hidden;white-space:pre"
    return Panel(f'<div style="{style};font-family:monospace;font-size:12px">{markup(text)}</div>', text)


def _ending(progress: Progress, outcome: str) -> str:
    ended = progress.done + progress.reused + progress.failed + progress.cancelled
    if outcome == "failed" and progress.failed and ended == progress.total:
        return "Ended after"  # Every item ran, and the details say how many failed.
    return "Done in" if outcome == "done" else f"{outcome.capitalize()} after"


def _count(progress: Progress, noun: str) -> str:
    have = progress.done + progress.reused
    if progress.total is None:
        return counted(have, noun)
    return f"{have:,} of {counted(progress.total, noun)}"


def _other_counts(progress: Progress) -> list[str]:
    counts = {"failed": progress.failed, "cancelled": progress.cancelled, "reused": progress.reused}
    return [f"{count:,} {name}" for name, count in counts.items() if count]


def _pace(progress: Progress, noun: str) -> list[str]:
    """The rate, the time so far and the time left, as far as each is known."""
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
        remaining = progress.total - progress.reused - progress.cancelled - ended
        left = remaining * each - (progress.seconds - last)
        if left > 0:
            pace.append(f"about {duration(max(left, 1))} left")
    return pace


def _rest(workers: int) -> str:
    """The note on the workers that have no row, if there are any."""
    return f"and {counted(workers - _MOST_WORKERS, 'more worker')}" if workers > _MOST_WORKERS else ""


def _heading(title: str, details: Sequence[str]) -> Panel:
    html = f"<b>{markup(title)}</b>{muted(''.join(f' · {d}' for d in details))}"
    return Panel(html, ", ".join([title, *details]))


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
