"""What `--only` and `--who` choose from, and who takes part in what."""

from typing import NamedTuple

PEERS = ("joblib", "ipyparallel", "dask")
TUNED = tuple(f"{peer} tuned" for peer in PEERS)
CONTESTANTS = ("nbgpu", "script", *PEERS)
MODULES = {"joblib": "joblib", "ipyparallel": "ipyparallel", "dask": "distributed"}

_EVERYONE = (*CONTESTANTS, *TUNED)


class Step(NamedTuple):
    section: str
    who: tuple[str, ...] = ("nbgpu",)
    needs_gpu: bool = False
    limit: float = 60  # seconds


# In the order in which they run. Each is a function of table.py or claims.py, but for the cold start, with
# which every process begins. Last come what a peer may not survive, and what stops the first workers.
STEPS = {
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
    "idle": Step("claims"),
    "isolate": Step("claims"),
    "imap": Step("claims"),
    "memory": Step("claims"),
    "many": Step("claims", limit=120),
    "large": Step("claims", limit=90),
    "loader": Step("claims"),
    "forty": Step("claims", needs_gpu=True),
    "auto": Step("auto", needs_gpu=True, limit=200),
    "fill": Step("auto", needs_gpu=True, limit=90),
}
SECTIONS = tuple(dict.fromkeys(step.section for step in STEPS.values()))


def jobs_of(contestant, steps):
    """The (step, who) pairs for one contestant's process, after its cold start."""
    ways = contestant, f"{contestant} tuned"
    return [(name, who) for name in steps if name != "cold" for who in ways if who in STEPS[name].who]
