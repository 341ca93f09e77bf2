"""Figures as text and as Markdown."""

import math
import statistics

from benchmarks.rows import CLAIMS, TABLE, Figures
from benchmarks.steps import PEERS, TUNED

NOTES = """\
Each figure is a median, with the least and the greatest sample and their number in brackets. A figure
without brackets was measured once. Every result was checked. Unless a row says otherwise there are 2 workers
on one GPU, 512 MiB of data with new content for each sample, and default options. "Again" is the next call on
the same data. Each contestant runs in a Python process of its own, with its functions and data in `__main__`.

The peers are given a closure. Tuned, they get the data once as a NumPy array (joblib by a memory map,
ipyparallel by `push`, dask by `scatter`), keep it in each worker, and get one chunk of items per worker; a
first call includes sending the data. The script uses `torch.multiprocessing` with warm processes, shared
tensors and functions from a module. Only nbgpu gives each item its own copy of the data.
The page [Limits](limits.md#speed) explains the rows in which nbgpu is slower."""


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def amount(samples, unit="s"):
    middle, scale = statistics.median(samples), 1
    if unit == "s":
        scale, unit = (1, "s") if abs(middle) >= 1 else (1e3, "ms") if abs(middle) >= 1e-3 else (1e6, "µs")
    spread = f" ({number(min(samples) * scale)} to {number(max(samples) * scale)}; {len(samples)})"
    unit = unit.removesuffix("s") if unit in ("workers", "threads") and middle == 1 else unit
    return f"{number(middle * scale)} {unit}{spread if len(samples) > 1 else ''}"


def hardware(run):
    machine = run["machine"]
    return "{gpu}, {cores} cores, {memory} GiB, {system}".format_map(
        machine | {"gpu": machine["gpu"] or "No GPU"}
    )


def caveats(runs):
    if any(run["small"] for run in runs):
        yield "Run with `--small`: the sizes are not those in the titles, and the figures mean little."
    if len(runs) > 1:
        yield "Each row is from the last of these runs that has it. Hosts of one kind can differ in speed."
    if len({hardware(run) for run in runs}) > 1:
        yield "These runs are from different machines, so their figures cannot be compared."


def verdicts(figures, rows):
    lines = []
    for row in rows:
        if own := _cell(figures, row, "nbgpu"):
            reference = figures.reference(row) if row.against else None
            ratio = figures.judged(row) if row.against else None
            against = f"{row.against.label}: {amount([reference], row.unit)}" if reference else ""
            verdict = figures.verdict(row).replace("missed", "**missed**")
            lines.append([row.title, own, against, number(ratio) if ratio else "", _target(row), verdict])
    return _table(["Work", "nbgpu", "Against", "Ratio", "Target", ""], lines)


def markdown(runs, chart=None):
    figures = Figures(runs)
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    threads = [
        f"{who} {n[0]}" for who in ("nbgpu", "script", *PEERS) if (n := figures.samples("threads", who))
    ]
    commands = "\n".join(dict.fromkeys(run["command"] for run in runs))
    parts = [
        "# Benchmarks",
        *(f"**{caveat}**" for caveat in caveats(runs)),
        f"{'; '.join(dict.fromkeys(map(hardware, runs)))}. "
        f"{', '.join(f'{name} {version}' for name, version in versions.items())}."
        + (f" Threads in each of 2 workers: {', '.join(threads)}." if threads else ""),
        f"```\n{commands}\n```",
        f"![The time of nbgpu and of its peers on each kind of work]({chart})" if chart else "",
        NOTES,
    ]
    failures = [f"- {who}, `{step}`: `{_one_line(text)}`" for (step, who), text in figures.errors.items()]
    for title, text in [
        ("Speed", verdicts(figures, TABLE)),
        ("The peers, given a closure", _side_by_side(figures, PEERS)),
        ("The peers tuned, and the hand-written script", _side_by_side(figures, (*TUNED, "script"))),
        ("Memory, growth and other claims", verdicts(figures, CLAIMS)),
        ("Failures", "\n".join(failures)),
    ]:
        parts += [f"## {title}", text] if text else []
    return "\n\n".join(filter(None, parts)) + "\n"


def _one_line(text):
    return text.replace("`", "'").strip().partition("\n")[0][:160]


def _target(row):
    if row.target is None or math.isinf(row.target):
        return "" if row.target is None else "works"
    bound = f"{row.target:g}" if row.against else amount([row.target], row.unit)
    return f"{'≥' if row.at_least else '≤'} {bound}"


def _cell(figures, row, who):
    if samples := figures.of(row, who):
        return amount(samples, row.unit)
    return "fails" if (row.step, who) in figures.errors else ""


def _side_by_side(figures, others):
    lines = [[row.title, *(_cell(figures, row, who) for who in ("nbgpu", *others))] for row in TABLE]
    return _table(["Work", "nbgpu", *others], [line for line in lines if any(line[2:])])


def _table(head, lines):
    rows = [head, ["---"] * len(head), *lines] if lines else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
