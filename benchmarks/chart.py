"""One chart of the rows in which nbgpu meets its peers."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.report import amount, caveats, hardware
from benchmarks.rows import TABLE, Figures
from benchmarks.steps import PEERS, TUNED

SERIES = [
    ("nbgpu", ("nbgpu",), {"marker": "o", "color": "#0072b2", "s": 80, "zorder": 4}),
    ("fastest peer", PEERS, {"marker": "s", "color": "#d55e00", "s": 55, "zorder": 3}),
    ("fastest peer, tuned", TUNED, {"marker": "s", "color": "white", "edgecolor": "#d55e00", "zorder": 2}),
    ("hand-written script", ("script",), {"marker": "|", "color": "#333333", "s": 170, "zorder": 5}),
]


def draw(runs, path):
    """Says whether there was anything to draw."""
    figures = Figures(runs)
    rows = [row for row in TABLE if figures.of(row, "nbgpu") and figures.best(row, PEERS + TUNED)]
    if not rows:
        return False
    figure = Figure(figsize=(10, 1.9 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, who, style in SERIES:
        if points := [(time, y) for y, row in enumerate(rows) if (time := figures.best(row, who))]:
            axes.scatter(*zip(*points, strict=True), label=label, **style)
    for y, row in enumerate(rows):
        own, peer = figures.best(row, ["nbgpu"]), figures.best(row, PEERS)
        other = peer or figures.best(row, TUNED)
        axes.plot([own, other], [y, y], color="#bbbbbb", linewidth=2, zorder=1)
        factor = max(own, other) / min(own, other)
        text = f"{factor:.{0 if factor >= 10 else 1}f}× {'faster' if own <= other else 'slower'}"
        place = axes.get_yaxis_transform()
        axes.text(1.01, y, text + ("" if peer else " than tuned"), transform=place, va="center")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: amount([seconds])))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("\n".join([f"Median time, on a log scale. {hardware(runs[-1])}.", *caveats(runs)]))
    figure.suptitle("nbgpu beside joblib, ipyparallel and dask: 2 workers, 512 MiB", fontweight="bold")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(SERIES), frameon=False)
    figure.savefig(path, dpi=130)
    return True
