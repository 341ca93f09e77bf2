"""Feeds the tuner with what a pool's workers report, and sizes the workers as it says."""

import weakref
from collections.abc import Callable

from nbgpu import _devices as devices
from nbgpu._backends.interface import Backend
from nbgpu._devices import Gpu, host_memory, placement
from nbgpu._engine.call import Call
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.tuner import Tuner
from nbgpu._engine.worker_handle import WorkerHandle
from nbgpu._engine.worker_set import WorkerSet
from nbgpu._protocol import messages as m

_MOST_PER_GPU = 16
_DWARFS_WARMING_UP = 20  # seconds; beside an item this long, a worker's start does not matter


def most_per_gpu(count: int) -> int:
    return max(1, min(placement.usable_cores() // count, _MOST_PER_GPU))


def free_memory(gpu: Gpu) -> int:
    """The bytes that further workers may take. NVML has no figures where the GPU's memory is the host's."""
    now = devices.usage(gpu, None)
    if now.total and now.free is not None:
        return now.free
    on_host = host_memory.available()
    return min(on_host, gpu.memory or on_host)


class Autoscaler:
    def __init__(
        self, backend: Backend, workers: WorkerSet, lasting: Lasting, backlog: Callable[[], int]
    ) -> None:
        self._gpus = [seat for seat in backend.seats if seat]  # those of one worker count as one
        self._workers = workers
        self._lasting = lasting
        self._backlog = backlog
        self._with_pins: list[Call] = []
        self._warm: weakref.WeakSet[WorkerHandle] = weakref.WeakSet()
        self._tuner = Tuner(len(self._gpus), most_per_gpu(len(self._gpus)))

    @property
    def is_shared(self) -> bool:
        return len(self._workers.residents) > len(self._gpus)

    def observe(self, process: WorkerHandle, items: int, report: m.Report) -> None:
        if self._workers.is_shrinking or self._holds_state or self._pinned():
            return
        seconds, peak = report.seconds, report.peak
        # A worker's first item pays for its imports and its context, and so tells little unless it is long.
        were_warm = all(each in self._warm for each in self._workers.residents.values())
        self._warm.add(process)
        if not were_warm and (seconds < _DWARFS_WARMING_UP or self._tuner.level > 1):
            return self._tuner.observe(0, 0, peak)
        self._tuner.observe(items, seconds, peak)
        if self._tuner.has_sample:
            self._decide()
            if process.call and (plan := process.call.plan):
                self._workers.warm_up = m.WarmUp(plan.context, report.imports, self._tuner.uses_gpu)

    def make_room(self) -> bool:
        """An item has found no room on a GPU that it shares. Say whether it will have fewer neighbours."""
        if self._holds_state or any(call.has_started for call in self._pinned()):
            return False
        if not self._workers.is_shrinking:  # otherwise this is old news
            self._tuner.ran_out_of_memory()
            self._resize()
        return True

    def does_without(self, slot: int) -> bool:
        """No worker can start in that slot. One that was only added for speed must not cost the call."""
        if slot < len(self._gpus) or self._holds_state or self._pinned():
            return False
        self._tuner.cannot_start(slot)
        self._resize()
        return True

    def admit(self, call: Call) -> None:
        if call.policy.pins:
            self._with_pins.append(call)
            self._hold_pins()

    def restore_pins(self) -> None:
        """`make_room` may have taken a waiting call's slots. It gets them back when its turn has come."""
        if pinned := self._pinned():
            is_quiet = not any(process.call for process in self._workers.processes) and not self._backlog()
            if is_quiet or any(call.has_started for call in pinned):
                self._hold_pins()

    def rest(self) -> None:
        self._tuner.rest()
        self._warm.clear()
        self._workers.warm_up = None

    @property
    def _holds_state(self) -> bool:
        """Whether these very workers have something that another number of them would not."""
        return bool(self._lasting.unreplayed or self._lasting.group)

    def _decide(self) -> None:
        gpus = [gpu for seat in self._gpus for gpu in seat]
        loads = [devices.usage(gpu, None).load for gpu in gpus]
        self._tuner.decide(
            self._backlog(),
            min(map(free_memory, gpus)),
            None if None in loads else max(each or 0 for each in loads),
        )
        self._resize()

    def _pinned(self) -> list[Call]:
        self._with_pins = [call for call in self._with_pins if not call.has_ended]
        return self._with_pins

    def _hold_pins(self) -> None:
        last = max(slot for call in self._pinned() for slot in (call.policy.pins or {}).values())
        self._tuner.level = max(self._tuner.level, last // len(self._gpus) + 1)
        self._resize()

    def _resize(self) -> None:
        self._workers.size = self._tuner.level * len(self._gpus)
