"""How many workers each GPU and the host have room for, by what is free and what the workers have taken.

A container hides which process holds what, so all that is gone since a call began counts as its workers'.
"""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from nbgpu import _devices as devices
from nbgpu._devices import Gpu, host_memory
from nbgpu._devices.placement import GpuAssignment

CONTEXT_BYTES = 1 << 30  # of GPU memory, and as much of the host's, for a worker that holds nothing

_HEADROOM = 1.25  # later items may need more than those so far
_GPU_RESERVE = 1 / 8  # of a GPU's memory stays free, for the notebook's own work
_HOST_RESERVE, _MOST_HOST_RESERVE = 1 / 10, 2 << 30
_WHILE_IDLE = 1 / 5  # of the free GPU memory, for the contexts of idle workers


class Memory(NamedTuple):
    free: int
    reserve: float


class GpuReading(NamedTuple):
    """The state of one worker's GPUs. Of several, it is that of the fullest."""

    memory: Memory
    load: float | None
    is_taken: bool  # someone else computes there, or it takes only one process


class Reading(NamedTuple):
    gpus: list[GpuReading]  # for each of the pool's assignments
    host: Memory


def read(assignments: Sequence[GpuAssignment], own: Set[int], first: Reading | None) -> Reading:
    """Look at the hardware. NVML can be slow while processes start, so this is not for the engine's thread.

    `own` has the ids of the notebook and the workers, and `first` is the call's first reading.
    """
    host = Memory(host_memory.available(), min(host_memory.total() * _HOST_RESERVE, _MOST_HOST_RESERVE))
    gpus = []
    for position, assignment in enumerate(assignments):
        each = [_read_gpu(gpu, own, first and first.gpus[position], host) for gpu in assignment]
        loads = [one.load for one in each if one.load is not None]
        memory, is_taken = min(one.memory for one in each), any(one.is_taken for one in each)
        gpus.append(GpuReading(memory, max(loads, default=None), is_taken))
    return Reading(gpus, host)


def _read_gpu(gpu: Gpu, own: Set[int], first: GpuReading | None, host: Memory) -> GpuReading:
    now = devices.usage(gpu, None)
    if now.total and now.free is not None:
        memory = Memory(now.free, now.total * _GPU_RESERVE)
    else:  # NVML has no figures where the GPU's memory is the host's.
        memory = host._replace(free=min(host.free, gpu.memory or host.free))
    is_taken = devices.is_exclusive(gpu) or devices.is_used_by_others(gpu, own, (first or now).load)
    return GpuReading(memory, now.load, is_taken)


class Need:
    """The most memory, of GPUs or of the host, that one worker has been seen to take for some work."""

    def __init__(self) -> None:
        self.size = 0.0

    def at_least(self, size: float) -> None:
        self.size = max(self.size, size)

    def workers(self, first: Memory, now: Memory, holding: int, others: int) -> int:
        """How many workers fit where so many have taken memory since `first`, and `others` exist."""
        taken = max(first.free - now.free, 0)
        self.at_least(taken / max(holding, 1))
        # Each may be anywhere below its peak just now.
        spare = now.free - now.reserve - max(holding * self.size - taken, 0) + others * CONTEXT_BYTES
        return holding + max(0, math.floor(spare / (self.size * _HEADROOM + CONTEXT_BYTES)))


def is_short(memory: Memory) -> bool:
    return memory.free < memory.reserve / 2


def idle_workers(memory: Memory) -> int:
    """How many added workers may stay on a GPU while there is no work."""
    return 0 if is_short(memory) else int(memory.free * _WHILE_IDLE / CONTEXT_BYTES)


def places(count: int, most: Sequence[int]) -> list[int]:
    """The assignment of each of up to `count` workers: they take them in turn, each up to its `most`."""
    turns = range(max(most))
    return [place for turn in turns for place, limit in enumerate(most) if turn < limit][:count]
