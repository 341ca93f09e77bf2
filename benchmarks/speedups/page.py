"""Turns the records of some runs into the first section of the benchmarks' page."""

import statistics
from typing import Any

from benchmarks import report
from benchmarks.speedups import values
from benchmarks.speedups.cases import CASES, CHECKPOINTED

Record = dict[str, Any]

METHOD = """\
A speed-up is the plain cell's time divided by the other's, so more is better. Each was measured once, and
its values were checked against the plain cell's. On a virtual machine the plain cell's own time can vary by a
third or more, as the two tables show, and each of its row's figures with it. The models have random weights;
[cases.py](../benchmarks/speedups/cases.py) has the cells.

Each loop has a new Jupyter kernel, which begins with `%load_ext nbgpu` and sets no option. It imports its
libraries, builds the model and runs a short loop to warm up. Once all its processes are idle, so that
whatever nbgpu prepares in the background is done, it runs the plain cell. Then comes the same cell under
a bare `%%gpu_map`: the first call, which starts the workers, and at once again. The heading form and
`nbgpu.map` follow in that warm pool. Where a cell has two figures, they are those of a call and of the
next. "Workers" are those that the pool has after the first call and the next, resting ones too. Fewer
cores are set by the CPU affinity of all the processes.

joblib is tuned by hand. Its warm workers have each built the model and the data, read their own part of a
data set, and get one chunk of the items. The number of workers, in brackets, did best in a short trial of
1, 2, 4, 8 and 16, as far as the cores and the items allow. Its time leaves out their start, the imports,
the building and that trial, and nothing keeps one item's changes from the next. A sample of its values is
checked."""

MEMORY = """\
In GiB, read every 25 ms; nbgpu's is the most in any of its calls above. The GPU's is all that NVML shows
in use, with every CUDA context. The host's is the anonymous and shared memory of the kernel and all its
children, in which a shared page counts once."""

EXTRAPOLATED = """\
A plain time with * is extrapolated: it is ten times that of the shorter loop. The values of that call are
counted, and the first tenth of them are checked."""

_COLUMNS = {
    "First call": ("first",),
    "Again": ("again",),
    "Heading form": ("heading", "heading-again"),
    "`nbgpu.map`": ("map", "map-again"),
    "joblib, tuned": ("joblib",),
}
_CALLS = [key for keys in _COLUMNS.values() for key in keys if key != "joblib"]


class Figures:
    """The records of some runs, by row, cores and key. A later one replaces an earlier one."""

    def __init__(self, runs: list[Record]) -> None:
        self.records: dict[tuple[str, int, str], Record] = {}
        for record in (record for run in runs for record in run["records"]):
            self.records.pop((record["row"], record["cores"], "setup"), None)  # It has got further since.
            self.records[record["row"], record["cores"], record["key"]] = dict(record)
        for (row, cores, key), record in self.records.items():
            plain = self.get(row, cores, "plain")
            if key == "joblib" and "values" in record and plain.get("length") == record["length"]:
                record["plain"] = plain["seconds"]
                wrong = values.difference(record["values"], plain["values"], CASES[row].tolerance)
                record.update({"error": wrong} if wrong else {})
        self.core_counts = sorted({cores for _, cores, _ in self.records}, reverse=True)
        self.failures = [record for record in self.records.values() if "error" in record]

    def get(self, row: str, cores: int, key: str) -> Record:
        return self.records.get((row, cores, key), {})

    def rows(self, cores: int) -> list[str]:
        return [row for row in CASES if any(place[:2] == (row, cores) for place in self.records)]


def speed_up(record: Record) -> float | None:
    return record["plain"] / record["seconds"] if "plain" in record and "error" not in record else None


def section(runs: list[Record]) -> str:
    figures = Figures(runs)
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    machines = list(dict.fromkeys(map(report.hardware, runs)))
    commands = "\n".join(dict.fromkeys(run["command"] for run in runs))
    parts = ["## Speed-ups on one GPU"]
    if any(run["small"] for run in runs):
        parts.append(
            "**Run with `--small`: the sizes are not those in the titles, and the figures mean little.**"
        )
    for cores in figures.core_counts:
        parts += [f"### On {cores} cores", _speed_ups(figures, cores)]
    failures = [
        f"- `{each['row']}` on {each['cores']} cores, {each['key']}: `{report.one_line(each['error'])}`"
        for each in figures.failures
    ]
    is_extrapolated = any(record.get("is_extrapolated") for record in figures.records.values())
    checkpoints = f"{CASES[CHECKPOINTED].title}, as a whole loop in the warm pool, into an empty folder."
    for title, introduction, text in [
        ("With `--checkpoint`", [checkpoints, EXTRAPOLATED * is_extrapolated], _checkpoints(figures)),
        ("Peak memory", [MEMORY], _memory(figures)),
        ("What failed", [], "\n".join(failures)),
    ]:
        parts += [f"### {title}", *introduction, text] if text else []
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    parts += ["### Method", METHOD, f"{'; '.join(machines)}. {listed}.", f"```\n{commands}\n```"]
    return "\n\n".join(filter(None, parts))


def _speed_ups(figures: Figures, cores: int) -> str:
    rows, lines = figures.rows(cores), []
    for row in rows:
        plain = figures.get(row, cores, "plain")
        cells = [_joined(_cell(figures.get(row, cores, key)) for key in keys) for keys in _COLUMNS.values()]
        workers = _joined(str(figures.get(row, cores, key).get("workers", "")) for key in ("first", "again"))
        lines.append([CASES[row].title, _time(plain.get("seconds")), *cells[:2], workers, *cells[2:]])

    def mean(key: str) -> str:
        """Only of a whole column, so that no failure and no missing loop can raise it."""
        every = {row for count in figures.core_counts for row in figures.rows(count)}
        found = [speed_up(figures.get(row, cores, key)) for row in every]
        return f"**{statistics.geometric_mean(found):.2f}**" if all(found) else ""

    means, heads = [_joined(map(mean, keys)) for keys in _COLUMNS.values()], list(_COLUMNS)
    if any(means):
        lines.append(["**Geometric mean**", "", *means[:2], "", *means[2:]])
    return report.table(["Loop", "Plain cell", *heads[:2], "Workers", *heads[2:]], lines)


def _checkpoints(figures: Figures) -> str:
    lines = []
    for cores in figures.core_counts:
        for key in "checkpoint", "long-checkpoint":
            record = figures.get(CHECKPOINTED, cores, key)
            if "plain" in record:
                plain = _time(record["plain"]) + " *" * record.get("is_extrapolated", False)
                lines.append(
                    [str(cores), str(record["length"]), plain, _time(record["seconds"]), _cell(record)]
                )
    return report.table(["Cores", "Passes", "Plain cell", "nbgpu", "Speed-up"], lines)


def _memory(figures: Figures) -> str:
    def peak(row: str, cores: int, keys: list[str], where: str) -> str:
        most = max(figures.get(row, cores, key).get(where, 0) for key in keys)
        return f"{most:.1f}" if most else ""

    lines = []
    for cores in figures.core_counts:
        for row in figures.rows(cores):
            peaks = [
                peak(row, cores, keys, where) for where in ("gpu", "host") for keys in (["plain"], _CALLS)
            ]
            lines += [[CASES[row].title, str(cores), *peaks]] if any(peaks) else []
    return report.table(["Loop", "Cores", "GPU, plain", "GPU, nbgpu", "Host, plain", "Host, nbgpu"], lines)


def _cell(record: Record) -> str:
    ratio = speed_up(record)
    if ratio is None:
        return "fails" if "error" in record else ""
    if record["key"] == "joblib":
        return f"{ratio:.2f} ({record['workers']})"
    ran_plainly = any("runs in the notebook" in line for line in record["said"])
    return f"{ratio:.2f}" + " (in the notebook)" * ran_plainly


def _time(seconds: float | None) -> str:
    return report.amount([seconds]) if seconds else ""


def _joined(cells: Any) -> str:
    return " / ".join(filter(None, cells))
