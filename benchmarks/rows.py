"""The rows of the report, and the figures that some runs have for them."""

import statistics
from typing import NamedTuple

from benchmarks.steps import BY_HOST, PLAIN


class Reference(NamedTuple):
    """A figure that stands beside a row's: that of `who`, on `key` or else on the row's own."""

    label: str
    who: str
    key: str | None = None


class Row(NamedTuple):
    title: str
    step: str
    key: str
    unit: str = "s"
    beside: Reference | None = None
    others: str | None = None  # the key of the row above, if the others' figures there hold for this one too


LOOPS = {
    "resnet": "ResNet-50 over 150 batches of 32, sliced from one 1.35 GiB host tensor",
    "llama": "A 12.7 GiB Llama-shaped model, 40 prompts of 256 tokens",
    "compiled": "The ResNet-50 loop with `torch.compile`",
    "large-model": "A model that takes 60% of the GPU, 36 batches of 1,024 tokens, with `share=`",
    "row-sums": "1,000 items that each sum a row of a 512 MiB CUDA tensor, with `share=`",
    "strings": "200 items of 20 ms that slice a list of a million strings",
    "frame": "200 items of 20 ms that slice a DataFrame of a million strings",
    "layers": "A module of 450 small layers on the CPU, 300 items",
}

# Why a loop is not run in some way.
LEFT_OUT = {
    ("llama", "joblib"): "not run: it would pickle the model for each item",
    ("compiled", "joblib"): "not run: it would pickle the images for each item",
    ("large-model", "joblib"): "not run: one GPU cannot hold the model twice",
    ("large-model", BY_HOST): "not run: one GPU cannot hold the model twice",
}

TABLE = [
    Row("Cold start to the first result", "cold", "cold"),
    Row("Warm map of 2 items", "warm", "warm"),
    Row("The same, with pandas, scikit-learn and transformers imported", "warm-libraries", "warm-libraries"),
    Row("5,000 tiny items that call NumPy, seed off", "tiny", "tiny"),
    Row("5,000 tiny items that call NumPy, seeded", "tiny", "tiny-seeded", others="tiny"),
    Row("4 items read a NumPy global", "numpy", "numpy"),
    Row("4 items read a NumPy global again", "numpy", "numpy-again"),
    Row("4 items read a CPU tensor", "tensor", "tensor"),
    Row("4 items read a CPU tensor again", "tensor", "tensor-again"),
    Row("4 items read a CUDA tensor, by IPC", "cuda", "cuda"),
    Row("4 items read a CUDA tensor, by the host", "cuda", "cuda-host", others="cuda"),
    Row("2 items return CUDA tensors, to the GPU", "to-gpu", "to-gpu"),
    Row("2 items return CUDA tensors, to the CPU", "to-cpu", "to-cpu"),
    Row("1,000 items index a CUDA tensor", "index", "index"),
    Row("1,000 items index a CUDA tensor again", "index", "index-again"),
    Row("16 small trainings on 1 worker", "train", "train-1"),
    *(Row(f"16 small trainings on {n} workers", "train", f"train-{n}") for n in (2, 4, 8)),
]

_PLAIN_CELL = Reference("the plain cell", PLAIN)
CLAIMS = [
    Row("Restart to the next result", "restart", "restart"),
    Row("Killed workers to the next result", "restart", "replace"),
    Row("An isolated item", "isolate", "isolate"),
    Row("64 uneven items on 4 workers", "uneven", "uneven", beside=Reference("the ideal schedule", "ideal")),
    Row("Seeding, in a worker's time per item", "tiny", "seeding"),
    Row("Memory added when 4 workers read an array", "memory", "copies", "copies"),
    Row("Memory kept after the notebook drops it", "memory", "kept", "copies"),
    Row("Memory growth while `imap` yields 600 x 8 MiB", "imap", "imap", "MiB"),
    *(
        Row(f"A whole loop of 100 {passes}", step, step, beside=_PLAIN_CELL)
        for step, passes in {
            "independent-loop": "independent passes of over 20 ms",
            "epoch-loop": "such passes that each step an optimizer",
            "stateful-loop": "such passes whose dependence a method hides",
            "saving-loop": "such passes that each overwrite a model's file, and append to one log",
            "reading-loop": "passes that decode 10,000 small images from one folder",
        }.items()
    ),
    Row("Memory growth while a whole loop sums 600 x 8 MiB", "running-sum", "running-sum", "MiB"),
    Row("3 items overwrite a tensor of 40% of the GPU", "forty", "forty"),
    Row("1,000,000 tiny items", "many", "many", beside=Reference("a tenth", "nbgpu", "many-tenth")),
    Row("4 items read a 5 GiB global", "large", "large", beside=Reference("a tenth", "nbgpu", "large-tenth")),
    Row("CPU use of an idle pool", "idle", "idle", "% of a core"),
    Row("`DataLoader` epoch, 60,000 x 784", "loader", "loader", beside=Reference("torch's", "torch")),
]

_OPTUNAS = Reference("`study.optimize`", "study.optimize")
SWEEPS = [
    Row("An Optuna search of 80 trials, with `per_gpu=4`", "search", "search", "trials/min", _OPTUNAS),
    Row("The epochs of those trials", "search", "search-epochs", "epochs/min", _OPTUNAS),
    Row("`nbgpu.log` of a float", "log", "log-float"),
    Row("`nbgpu.log` of a CUDA tensor", "log", "log-tensor"),
]

UNITS = {row.key: row.unit for row in TABLE + CLAIMS + SWEEPS} | {"threads": "threads"}
UNITS |= {f"{step}-memory": "GiB" for step in LOOPS}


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
        without_figure = {place: found[None] for place, found in self._records.items() if None in found}
        self.errors = {place: each["error"] for place, each in without_figure.items() if "error" in each}
        self.notes = {place: each["note"] for place, each in without_figure.items() if "note" in each}

    def samples(self, key, who):
        return self._samples.get((key, who))

    def of(self, row, who):
        return self.samples(row.key if who == "nbgpu" else row.others or row.key, who)

    def best(self, row, who):
        medians = [statistics.median(samples) for each in who if (samples := self.of(row, each))]
        return min(medians, default=None)
