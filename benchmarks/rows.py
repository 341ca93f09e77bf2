"""The rows of the report, and their targets."""

import statistics
from typing import NamedTuple

from benchmarks.steps import PEERS, TUNED


class Against(NamedTuple):
    """The best of `who`, on `key` or else on the row's own."""

    label: str
    who: tuple[str, ...]
    key: str | None = None


class Row(NamedTuple):
    title: str
    step: str
    key: str
    target: float | None = None  # for the ratio, or without `against` for the figure itself
    against: Against | None = None
    unit: str = "s"
    at_least: bool = False
    others: str | None = None  # the key of the other contestants' figures, if it is not `key`


PEER = Against("the fastest peer", PEERS)
TUNED_PEER = Against("the fastest tuned peer", TUNED)
SCRIPT = Against("the script", ("script",))
COLD = Against("its cold start", ("nbgpu",), "cold")

TABLE = [
    Row("Cold start to the first result", "cold", "cold", 1.2, PEER),
    Row("Restart to the next result", "restart", "restart", 0.25, COLD),
    Row("Killed workers to the next result", "restart", "replace", 0.25, COLD),
    Row("Warm map of 2 items", "warm", "warm", 0.5, PEER),
    Row("5,000 tiny items, seed off", "tiny", "tiny", 1, PEER),
    Row("5,000 tiny items, seeded", "tiny", "tiny-seeded", None, PEER, others="tiny"),
    Row("5,000 tiny items that call NumPy, seed off", "tiny", "tiny-numpy", None, PEER),
    Row("4 items read a NumPy global", "numpy", "numpy", 1, PEER),
    Row("4 items read a NumPy global again", "numpy", "numpy-again", 0.3, PEER),
    Row("4 items read a CPU tensor", "tensor", "tensor", 0.1, PEER),
    Row("4 items read a CPU tensor again", "tensor", "tensor-again", 0.05, PEER),
    Row("4 items read a CUDA tensor, by IPC", "cuda", "cuda", 0.01, PEER),
    Row("4 items read a CUDA tensor, by the host", "cuda", "cuda-host", 0.15, PEER, others="cuda"),
    Row("2 items return CUDA tensors, to the GPU", "to-gpu", "to-gpu", 0.03, PEER),
    Row("2 items return CUDA tensors, to the CPU", "to-cpu", "to-cpu", 0.3, PEER),
    Row("1,000 items index a CUDA tensor", "index", "index", 1, TUNED_PEER),
    Row("1,000 items index a CUDA tensor again", "index", "index-again", None, TUNED_PEER),
    Row("16 small trainings on 1 worker", "train", "train-1", 1.05, SCRIPT),
    *(Row(f"16 small trainings on {n} workers", "train", f"train-{n}", 1.05, SCRIPT) for n in (2, 4, 8)),
    Row("64 uneven items on 4 workers", "uneven", "uneven", 1.05, Against("the ideal schedule", ("ideal",))),
]

CLAIMS = [
    Row("4 items read a CUDA tensor", "cuda", "cuda", 0.05, Against("joblib", ("joblib",))),
    Row(
        "16 trainings on 1 worker",
        "train",
        "train-1",
        3.5,
        Against("4 workers", ("nbgpu",), "train-4"),
        "s",
        True,
    ),
    Row("Seeding, in a worker's time per item", "tiny", "seeding", 30e-6),
    Row("An isolated item", "isolate", "isolate", 0.25, COLD),
    Row("Memory added when 4 workers read an array", "memory", "copies", 1.1, unit="copies"),
    Row("Memory kept after the notebook drops it", "memory", "kept", 0.1, unit="copies"),
    Row("Memory growth while `imap` yields 600 x 8 MiB", "imap", "imap", 48, unit="MiB"),
    Row("3 items overwrite a tensor of 40% of the GPU", "forty", "forty", float("inf")),
    Row("1,000,000 tiny items", "many", "many", 12, Against("a tenth", ("nbgpu",), "many-tenth")),
    Row("4 items read a 5 GiB global", "large", "large", 12, Against("a tenth", ("nbgpu",), "large-tenth")),
    Row("CPU use of an idle pool", "idle", "idle", 0.5, unit="% of a core"),
    Row("`DataLoader` epoch, 60,000 x 784", "loader", "loader", 1 / 40, Against("torch's", ("torch",))),
    Row(
        '`per_gpu="auto"`, a minute of trainings',
        "auto",
        "auto",
        0.8,
        Against("the best fixed setting", ("best fixed",)),
        "items/s",
        at_least=True,
    ),
    Row('`per_gpu="auto"` then has', "auto", "auto-workers", unit="workers"),
    Row('`per_gpu="auto"`, items that fill the GPU\'s memory', "fill", "fill-memory", 1, unit="workers"),
    Row('`per_gpu="auto"`, items that fill its cores: settles on', "fill", "fill-cores", 1, unit="workers"),
    Row('`per_gpu="auto"`, items that fill its cores: tries', "fill", "fill-cores-tried", unit="workers"),
]

UNITS = {row.key: row.unit for row in TABLE + CLAIMS} | {"threads": "threads", "auto-fixed": "items/s"}


class Figures:
    """The records of some runs. A later run of a step replaces an earlier one."""

    def __init__(self, runs):
        self._records = {}
        for run in runs:
            latest = {}
            for record in run["records"]:
                latest.setdefault((record["step"], record["who"]), {})[record.get("key")] = record
            for place, records in latest.items():
                # Every process begins with a cold start; one that came by the way replaces no other.
                if place[0] in run["steps"] or place not in self._records:
                    self._records[place] = records
        self._samples = {
            (key, who): record["samples"]
            for (_, who), records in self._records.items()
            for key, record in records.items()
            if key is not None
        }
        self.errors = {place: found[None]["error"] for place, found in self._records.items() if None in found}

    def samples(self, key, who):
        return self._samples.get((key, who))

    def of(self, row, who):
        return self.samples(row.key if who == "nbgpu" else row.others or row.key, who)

    def best(self, row, who):
        medians = [statistics.median(samples) for each in who if (samples := self.of(row, each))]
        return min(medians, default=None)

    def reference(self, row):
        key = row.against.key
        return self.best(row._replace(key=key) if key else row, row.against.who)

    def judged(self, row):
        """The number that the target is for, if it was measured."""
        own = self.best(row, ["nbgpu"])
        if own is None or row.against is None:
            return own
        reference = self.reference(row)
        return own / reference if reference else None

    def verdict(self, row):
        number = self.judged(row)
        if not self.of(row, "nbgpu") and (row.step, "nbgpu") in self.errors:
            return "missed"
        if number is None or row.target is None:
            return ""
        return "met" if (number >= row.target if row.at_least else number <= row.target) else "missed"
