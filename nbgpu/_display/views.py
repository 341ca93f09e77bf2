"""What the display is told: plain snapshots, with no way back to the pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgpu._devices.identity import ListsGpus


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
    items: int  # 0 for one that was stopped before its end
    failed: bool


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


class Row(NamedTuple):
    """One slot of a `Results`."""

    position: int
    item: Any
    value: Any  # the exception where the status is "failed"
    status: str  # "done", "failed", "interrupted" or "not run"
    worker: int | None
    seconds: float | None
