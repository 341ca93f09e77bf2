"""Figures as text and as Markdown."""

import statistics

from benchmarks.rows import CLAIMS, LEFT_OUT, LOOPS, SWEEPS, TABLE, Figures
from benchmarks.steps import BY_HOST, PEERS, PLAIN, TUNED

TITLE = "# Benchmarks\n\n"
AFTER_SPEED_UPS = "<!-- `python -m benchmarks.speedups` writes all above this line. -->"
BY_HAND = "<!-- `python -m benchmarks` writes the other measurements, and keeps all below this line. -->"

NOTES = """\
Each figure is a median, with the least and the greatest sample and their number in brackets. A figure
without brackets was measured once. Every result was checked. Each contestant runs in a Python process of its
own, with its functions and data in `__main__`."""

LOOPS_NOTES = """\
One worker runs each loop, beside the plain `for` loop in the calling process; "x" is the ratio of the two
times. The model and the data are globals, and every value is checked against the plain loop's. A time is that
of the whole call, sending included. The worker is warm: it has run a short loop of the same kind on another
model and other data, which loads its libraries and kernels, and compiles. The first call is on a model and
data that it has not seen, and "again" is the same call once more. The items of 20 ms sleep for that time.

joblib has one warm worker process, and is given a closure. After a few seconds it gets no more items."""

HOST_NOTES = """\
`NBGPU_TRANSFER=host` sends CUDA data through host memory, which is the route to a second GPU. Here the worker
is still on the notebook's GPU."""

MEMORY_NOTES = """\
The most that the whole GPU had in use during these calls, with every process's CUDA context. Another process
reads it from NVML every 10 ms."""

SWEEPS_NOTES = """\
A trial trains a small network for up to 10 epochs of 60 steps, logs its loss at each step, and may be pruned
after each epoch. Both searches have Optuna's default sampler and pruner, with the same three seeds, and warm
processes on one GPU. They come to different trials, so their epochs are counted too. `nbgpu.log` is timed
over 20,000 calls in a row, in each of 2 workers."""

TABLE_NOTES = """\
Unless a row says otherwise there are 2 workers on one GPU, 512 MiB of data with new content for each sample,
and default options. "Again" is the next call on the same data.

The peers are given a closure. Tuned, they get the data once as a NumPy array (joblib by a memory map,
ipyparallel by `push`, dask by `scatter`), keep it in each worker, and get one chunk of items per worker; a
first call includes sending the data. The script uses `torch.multiprocessing` with warm processes, shared
tensors and functions from a module. Only nbgpu keeps one item's changes to the data from the next item.
The page [Limits](limits.md#speed) explains the rows in which nbgpu is slower."""

CLAIMS_NOTES = "Unless a row says otherwise there are 2 workers on one GPU, and default options."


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


def loops_table(figures):
    lines = []
    for step, title in LOOPS.items():
        plain = figures.samples(step, PLAIN)
        calls, joblib = _calls(figures, step, "nbgpu"), _time_of_loop(figures, step, step, "joblib")
        if calls[0] or joblib:
            joblib = joblib or LEFT_OUT.get((step, "joblib"), "")
            lines.append([title, amount(plain) if plain else "", *calls, joblib])
    return table(["Loop", "Plain loop", "nbgpu, first call", "nbgpu, again", "joblib"], lines)


def host_table(figures):
    lines = []
    for step, title in LOOPS.items():
        first, again = _calls(figures, step, BY_HOST)
        if first := first or (figures.samples(step, PLAIN) and LEFT_OUT.get((step, BY_HOST))):
            lines.append([title, first, again])
    return table(["Loop", "nbgpu, first call", "nbgpu, again"], lines)


def memory_table(figures):
    lines = []
    for step, title in LOOPS.items():
        peaks = [figures.samples(f"{step}-memory", who) for who in (PLAIN, "nbgpu", BY_HOST)]
        if any(peaks):
            lines.append([title, *(amount(peak, "GiB") if peak else "" for peak in peaks)])
    return table(["Loop", "Plain loop", "nbgpu", "nbgpu, by the host"], lines)


def peers_table(figures):
    """A line for each kind of work, and under it one for the peers' tuned idioms."""
    lines = []
    for row in TABLE:
        own, *others = (_cell(figures, row, who) for who in ("nbgpu", *PEERS, "script"))
        tuned = [_cell(figures, row, who) for who in TUNED]
        if row.others:
            others, tuned = ["as above" if cell else "" for cell in others], []
        if own or (any(others + tuned) and not row.others):
            lines.append([row.title, own, *others])
        if any(tuned):
            lines.append(["… the peers tuned", "", *tuned, ""])
    return table(["Work", "nbgpu", *PEERS, "script"], lines)


def sweeps_table(figures):
    return claims_table(figures, SWEEPS)


def claims_table(figures, rows=CLAIMS):
    lines = []
    for row in rows:
        if own := _cell(figures, row, "nbgpu"):
            samples = row.beside and figures.samples(row.beside.key or row.key, row.beside.who)
            beside = f"{row.beside.label}: {amount(samples, row.unit)}" if samples else ""
            lines.append([row.title, own, beside])
    return table(["Work", "nbgpu", "For comparison"], lines)


def tables(figures):
    makers = loops_table, host_table, memory_table, sweeps_table, peers_table, claims_table
    return [text for make in makers if (text := make(figures))]


def hand_written(page):
    """The part of an earlier report that is kept, from its marker on."""
    return "".join(page.partition(BY_HAND)[1:])


def speed_ups(page):
    """The first section of a page, which `benchmarks.speedups` has written, or an empty text."""
    return page.rpartition(AFTER_SPEED_UPS)[0].removeprefix(TITLE).strip()


def with_speed_ups(page, section):
    """The page with this first section in place of its own."""
    rest = page.rpartition(AFTER_SPEED_UPS)[2].removeprefix(TITLE).strip()
    return f"{TITLE}{section}\n\n{AFTER_SPEED_UPS}\n\n{rest}".rstrip() + "\n" if section else page


def markdown(runs, chart=None):
    figures = Figures(runs)
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    threads = [
        f"{who} {n[0]}" for who in ("nbgpu", "script", *PEERS) if (n := figures.samples("threads", who))
    ]
    commands = "\n".join(dict.fromkeys(run["command"] for run in runs))
    parts = [
        f"{TITLE}## Other measurements",
        *(f"**{caveat}**" for caveat in caveats(runs)),
        f"{'; '.join(dict.fromkeys(map(hardware, runs)))}. "
        f"{', '.join(f'{name} {version}' for name, version in versions.items())}."
        + (f" Threads in each of 2 workers: {', '.join(threads)}." if threads else ""),
        f"```\n{commands}\n```",
        NOTES,
    ]
    picture = f"![The time of nbgpu and of its peers on each kind of work]({chart})" if chart else ""
    failures = [f"- {who}, `{step}`: `{one_line(text)}`" for (step, who), text in figures.errors.items()]
    for title, introduction, text in [
        ("Loops beside the plain loop", [LOOPS_NOTES], loops_table(figures)),
        ("The loops by the host route", [HOST_NOTES], host_table(figures)),
        ("The loops' peak GPU memory", [MEMORY_NOTES], memory_table(figures)),
        ("Sweeps", [SWEEPS_NOTES], sweeps_table(figures)),
        ("Beside joblib, ipyparallel and dask", [picture, TABLE_NOTES], peers_table(figures)),
        ("Restarts, memory and growth", [CLAIMS_NOTES], claims_table(figures)),
        ("Failures", [], "\n".join(failures)),
    ]:
        parts += [f"## {title}", *introduction, text] if text else []
    return "\n\n".join(filter(None, parts)) + "\n"


def one_line(text):
    return text.replace("`", "'").strip().partition("\n")[0][:160]


def _cell(figures, row, who):
    if samples := figures.of(row, who):
        return amount(samples, row.unit)
    return "fails" if (row.step, who) in figures.errors else ""


def _calls(figures, step, who):
    first, again = (_time_of_loop(figures, step, key, who) for key in (step, f"{step}-again"))
    return first, again if figures.samples(step, who) else ""


def _time_of_loop(figures, step, key, who):
    samples, plain = figures.samples(key, who), figures.samples(step, PLAIN)
    if not samples:
        return "fails" if (step, who) in figures.errors else figures.notes.get((step, who), "")
    ratio = f"**{statistics.median(samples) / statistics.median(plain):.2f} x**, " if plain else ""
    return ratio + amount(samples)


def table(head, lines):
    rows = [head, ["---"] * len(head), *lines] if lines else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
