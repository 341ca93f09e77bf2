"""What the display is told: plain snapshots, with no way back to the pool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgpu._devices.identity import ListsGpus
from nbgpu._tracking.history import History


@dataclass(frozen=True)
class WorkerStatus(ListsGpus):
    """One worker at one moment."""

    index: int
    state: str  # "starting", "idle" or "busy"
    gpu: int | None = None  # the notebook's index of its first GPU
    gpu_name: str | None = None
    pid: int | None = None
    node: str | None = None  # set for a worker on a cluster
    item: int | None = None  # the index of the item that it runs
    memory: int | None = None  # bytes in use: on its GPUs, or of the process where it has none
    memory_total: int | None = None
    load: float | None = None  # 0 to 1: of its busiest GPU, or of one core where it has none
    gpus: tuple[int, ...] = ()  # the indices of all its GPUs


class Span(NamedTuple):
    """A stretch of time, in seconds since the call began, in which a worker ran some items."""

    worker: int
    start: float
    end: float
    first: int  # index of the first of these items
    items: int  # 0 for one that was stopped before its end, or failed and is tried again
    failed: bool


class Row(NamedTuple):
    """One item of a `Results`, as a table shows it."""

    position: int
    targets: Mapping[str, Any]  # the loop's variables, with a dict spread into its keys; or else "item"
    value: Any  # the exception where the status is "failed"
    status: str  # "done", "failed", "running", "interrupted", "cancelled", "pruned" or "not run"
    worker: int | None
    seconds: float | None
    metrics: Mapping[str, float] = {}  # the last value of each that it has logged
    is_outdated: bool = False  # older code has made its value


class ResultRows(NamedTuple):
    """A view of all items of a `Results`. There may be millions, so rows and counts are made on request."""

    total: int
    row: Callable[[int], Row]
    counts: Callable[[], Mapping[str, int]]  # by status, "done" first; this looks at every item
    failed: Sequence[int] = ()  # positions in order, here and in the next
    running: Sequence[int] = ()
    outdated: int = 0  # how many values older code has made
    histories: Mapping[int, History] = {}  # of the items that have logged metrics, by position


@dataclass(frozen=True)
class Progress:
    """One call at one moment."""

    total: int | None  # None while the input is still being read
    done: int  # items with a value, without those reused
    failed: int
    reused: int  # values taken from a checkpoint or an earlier call
    seconds: float
    workers: Sequence[WorkerStatus]
    spans: Sequence[Span]  # at most a few thousand: neighbours are merged as a call grows
    advice: str | None = None  # a line for the summary
    result_rows: ResultRows | None = None  # None for a call that keeps no `Results`
    cancelled: int = 0  # items that the user has given up
