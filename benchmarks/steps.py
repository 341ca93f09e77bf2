"""What `--only` and `--who` choose from, and who takes part in what."""

from typing import NamedTuple

PEERS = ("joblib", "ipyparallel", "dask")
TUNED = tuple(f"{peer} tuned" for peer in PEERS)
CONTESTANTS = ("nbgpu", "script", *PEERS)
MODULES = {"joblib": "joblib", "ipyparallel": "ipyparallel", "dask": "distributed"}
PLAIN, BY_HOST = "plain loop", "nbgpu by host"

_EVERYONE = (*CONTESTANTS, *TUNED)
_WITH_HOST, _WITH_JOBLIB = ("nbgpu", BY_HOST), ("nbgpu", "joblib")


class Step(NamedTuple):
    section: str
    who: tuple[str, ...] = ("nbgpu",)
    needs_gpu: bool = False
    limit: float = 60  # seconds
    libraries: tuple[str, ...] = ()  # without which it is skipped


# In the order in which they run. Each is a function of loop_cases.py, table.py, sweeps.py or claims.py, but
# for the cold start, with which every process begins that is not for the loops. Last come what a peer may not
# survive, and what stops the first workers.
STEPS = {
    "resnet": Step("loops", (*_WITH_HOST, "joblib"), needs_gpu=True, libraries=("torchvision",)),
    "llama": Step("loops", _WITH_HOST, needs_gpu=True, limit=90, libraries=("transformers",)),
    "compiled": Step("loops", _WITH_HOST, needs_gpu=True, limit=180, libraries=("torchvision",)),
    "row-sums": Step("loops", (*_WITH_HOST, "joblib"), needs_gpu=True, limit=45),
    "large-model": Step("loops", needs_gpu=True),
    "strings": Step("loops", _WITH_JOBLIB, limit=75),
    "frame": Step("loops", _WITH_JOBLIB, limit=75, libraries=("pandas",)),
    "layers": Step("loops", _WITH_JOBLIB),
    "cold": Step("table", CONTESTANTS, limit=90),
    "warm": Step("table", _EVERYONE),
    "tiny": Step("table", _EVERYONE),
    "numpy": Step("table", _EVERYONE),
    "tensor": Step("table", _EVERYONE, limit=75),
    "cuda": Step("table", _EVERYONE, needs_gpu=True),
    "index": Step("table", ("nbgpu", "script", *TUNED), needs_gpu=True),
    "to-cpu": Step("table", CONTESTANTS, needs_gpu=True, limit=30),
    "to-gpu": Step("table", CONTESTANTS, needs_gpu=True, limit=20),
    "restart": Step("table"),
    "train": Step("table", ("nbgpu", "script"), limit=120),
    "uneven": Step("table"),
    "warm-libraries": Step(
        "table", _WITH_JOBLIB, limit=90, libraries=("pandas", "scikit-learn", "transformers")
    ),
    "idle": Step("claims"),
    "isolate": Step("claims"),
    "imap": Step("claims"),
    "independent-loop": Step("claims", limit=120),
    "epoch-loop": Step("claims", limit=120),
    "stateful-loop": Step("claims", limit=120),
    "saving-loop": Step("claims", limit=120),
    "reading-loop": Step("claims", limit=120, libraries=("PIL",)),
    "running-sum": Step("claims"),
    "memory": Step("claims"),
    "many": Step("claims", limit=120),
    "large": Step("claims", limit=90),
    "loader": Step("claims"),
    "log": Step("sweeps", libraries=("pandas",)),
    "forty": Step("claims", needs_gpu=True),
    "search": Step("sweeps", limit=240, libraries=("optuna",)),
}
SECTIONS = tuple(dict.fromkeys(step.section for step in STEPS.values()))


def jobs_of(contestant, steps):
    """The (step, who) pairs for one contestant, without its cold start."""
    ways = contestant, f"{contestant} tuned", f"{contestant} by host"
    return [(name, who) for name in steps if name != "cold" for who in ways if who in STEPS[name].who]


def can_run(name, *, has_gpu, small):
    """The loops of a small run take the CPU in place of a GPU, which shows that they work."""
    step = STEPS[name]
    return has_gpu or not step.needs_gpu or (small and step.section == "loops")
