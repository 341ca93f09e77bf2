"""Numbers in words, and tables as HTML or text.

The HTML has inline styles only, takes its text colour from the page and uses greys that are translucent, so
it suits any theme. Whatever a colour or a width shows is also said in words, for viewers that strip styles.
"""

from base64 import b64encode
from collections.abc import Collection, Sequence
from html import escape

from nbgpu._display.views import WorkerStatus
from nbgpu._util import byte_size

BLUE = "#4a8fdb"
PALE_BLUE = "#82b3e8"
AMBER = "#d9a441"
RED = "#e0605a"
GREY = "rgba(128,128,128,0.2)"

_NO_MATH = "tex2jax_ignore mathjax_ignore"  # or MathJax would typeset what lies between two dollar signs
_CELL = "padding:2px 16px 2px 0;border:none;background:transparent;vertical-align:middle;white-space:nowrap"


class Html(str):
    """Markup that nbgpu made. Any other string is escaped on its way into a page."""


def markup(text: str) -> str:
    """The text as HTML: escaped, unless it is `Html` already."""
    return text if isinstance(text, Html) else escape(text)


def muted(text: str) -> Html:
    return Html(f'<span style="opacity:0.65">{markup(text)}</span>')


def code(text: str, colour: str = "inherit") -> Html:
    style = f"font-family:monospace;white-space:pre-wrap;color:{colour}"
    return Html(f'<span style="{style}">{markup(text)}</span>')


def image(data: bytes, kind: str, width: int, height: int, description: str = "") -> Html:
    """A picture inside the page. Unlike an `<svg>` element, it is still shown in an untrusted notebook."""
    source = f"data:image/{kind};base64,{b64encode(data).decode()}"
    size = f'width="{width}" height="{height}" style="margin:0;vertical-align:middle"'
    return Html(f'<img src="{source}" {size} alt="{escape(description)}">')


def block(*parts: str) -> Html:
    """The parts that are not empty, one under the other."""
    body = "".join(f'<div style="margin:4px 0">{markup(part)}</div>' for part in parts if part)
    return Html(f'<div class="{_NO_MATH}" style="font-size:13px;line-height:1.5">{body}</div>')


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()) -> Html:
    """A table; `right` names the columns that hold numbers. A short row's last cell spans the rest."""

    def line(tag: str, cells: Sequence[str], style: str = "") -> str:
        starts = [f'style="{_CELL};text-align:{"right" if n in right else "left"}{style}"' for n in header]
        if missing := len(header) - len(cells):
            starts[len(cells) - 1] = f'colspan="{missing + 1}" style="{_CELL};text-align:left"'
        pairs = zip(starts, cells, strict=False)
        body = "".join(f"<{tag} {start}>{markup(cell)}</{tag}>" for start, cell in pairs)
        return f'<tr style="background:transparent">{body}</tr>'

    if not rows:
        return Html()
    head = line("th", [muted(name) for name in header], f";font-weight:normal;border-bottom:1px solid {GREY}")
    body = "".join(line("td", row) for row in rows)
    style = "border-collapse:collapse;border:none;margin:0;font-size:12px;color:inherit;table-layout:auto"
    return Html(
        f'<table style="{style}"><thead style="border:none">{head}</thead><tbody>{body}</tbody></table>'
    )


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()
) -> list[str]:
    """The lines of the same table as plain text."""
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    formats = [f"{'>' if name in right else '<'}{width}" for name, width in zip(header, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in (header, *rows)]


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 item", "2,000 items"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """A time in the unit that suits it: "3.2 ms", "4.0 s", "2 min 05 s"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def device(worker: WorkerStatus) -> str:
    """A worker's hardware in words: "CPU", or "GPU 1 (Tesla T4)", with its node if it is on a cluster."""
    name = f"GPU{'s' * (len(worker.gpus) > 1)} {','.join(map(str, worker.gpus))}" if worker.gpus else "CPU"
    name += f" ({worker.gpu_name})" if worker.gpu_name else ""
    return f"{name} on {worker.node}" if worker.node else name


def worker_cells(worker: WorkerStatus, noun: str = "item") -> list[str]:
    """A worker's index, device, activity, memory and load, as the cells of a table's row."""
    activity = f"item {worker.item}" if worker.item is not None and noun == "item" else worker.state
    memory = "" if worker.memory is None else byte_size(worker.memory)
    if worker.memory is not None and worker.memory_total:
        memory = f"{worker.memory / 2**30:.1f} / {worker.memory_total / 2**30:.1f} GiB"
    load = "" if worker.load is None else f"{worker.load:.0%}"
    return [str(worker.index), device(worker), activity, memory, load]
