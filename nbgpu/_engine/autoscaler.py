"""Changes the number of a pool's workers, for `per_gpu="auto"`.

It gives the `Tuner` the workers' reports and NVML's figures, and sets `WorkerSet.size` from the tuner's
level. The dispatcher then starts or ends workers.

It does not tune while it matters which workers there are: while they hold names from %%gpu_all or a process
group, and while a call is pinned to certain slots.
"""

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
_LONG_ITEM = 20  # seconds; beside an item this long, a worker's start does not matter


def most_per_gpu(count: int) -> int:
    """The most workers that each of `count` GPUs may get: one for each core, up to a limit."""
    return max(1, min(placement.usable_cores() // count, _MOST_PER_GPU))


def free_memory(gpu: Gpu) -> int:
    """The bytes that further workers may take. NVML has no figures where the GPU's memory is the host's."""
    now = devices.usage(gpu, None)
    if now.total and now.free is not None:
        return now.free
    on_host = host_memory.available()
    return min(on_host, gpu.memory or on_host)


class Autoscaler:
    """Sizes one pool. `backlog` gives the number of items that any free worker could take."""

    def __init__(
        self, backend: Backend, workers: WorkerSet, lasting: Lasting, backlog: Callable[[], int]
    ) -> None:
        self._gpus = [
            assignment for assignment in backend.assignments if assignment
        ]  # several GPUs of one worker count as one
        self._workers = workers
        self._lasting = lasting
        self._backlog = backlog
        self._with_pins: list[Call] = []
        self._warm: weakref.WeakSet[WorkerHandle] = weakref.WeakSet()
        self._tuner = Tuner(len(self._gpus), most_per_gpu(len(self._gpus)))

    @property
    def is_shared(self) -> bool:
        """Whether any GPU has more than one worker."""
        return len(self._workers.residents) > len(self._gpus)

    def observe(self, process: WorkerHandle, items: int, report: m.Report) -> None:
        """Take a report of so many finished items, and resize the pool once the tuner has seen enough."""
        if self._workers.is_shrinking or self._holds_state or self._pinned_calls():
            return
        seconds, peak = report.seconds, report.peak
        # A worker's first item pays for its imports and its context, and so tells little unless it is long.
        were_warm = all(each in self._warm for each in self._workers.residents.values())
        self._warm.add(process)
        if not were_warm and (seconds < _LONG_ITEM or self._tuner.level > 1):
            return self._tuner.observe(0, 0, peak)
        self._tuner.observe(items, seconds, peak)
        if self._tuner.has_sample:
            self._decide()
            if process.call and (plan := process.call.plan):
                self._workers.warm_up = m.WarmUp(plan.context, report.imports, self._tuner.uses_gpu)

    def make_room(self) -> bool:
        """Shrink the pool, as an item has run out of memory on a shared GPU. False if it may not shrink."""
        if self._holds_state or any(call.has_started for call in self._pinned_calls()):
            return False
        if not self._workers.is_shrinking:  # otherwise this is old news
            self._tuner.ran_out_of_memory()
            self._resize()
        return True

    def give_up_slot(self, slot: int) -> bool:
        """Shrink the pool to leave out a slot in which no worker can start. False if the slot is needed.

        A worker that was only added for speed must not cost the user the call.
        """
        if slot < len(self._gpus) or self._holds_state or self._pinned_calls():
            return False
        self._tuner.cannot_start(slot)
        self._resize()
        return True

    def admit(self, call: Call) -> None:
        """Take note of a new call. If it is pinned to slots, see that the pool has them."""
        if call.policy.pins:
            self._with_pins.append(call)
            self._cover_pinned_slots()

    def restore_pins(self) -> None:
        """Give a pinned call back the slots that `make_room` took while it waited, once its turn has come."""
        if pinned := self._pinned_calls():
            is_quiet = not any(process.call for process in self._workers.processes) and not self._backlog()
            if is_quiet or any(call.has_started for call in pinned):
                self._cover_pinned_slots()

    def reset(self) -> None:
        """Forget the measurements, as the last call has ended. The workers stay."""
        self._tuner.reset()
        self._warm.clear()
        self._workers.warm_up = None

    @property
    def _holds_state(self) -> bool:
        """Whether the workers have what a new one would lack: names from %%gpu_all, or a process group."""
        return bool(self._lasting.unreplayed or self._lasting.group)

    def _decide(self) -> None:
        gpus = [gpu for assignment in self._gpus for gpu in assignment]
        loads = [devices.usage(gpu, None).load for gpu in gpus]
        self._tuner.decide(
            self._backlog(),
            min(map(free_memory, gpus)),
            None if None in loads else max(each or 0 for each in loads),
        )
        self._resize()

    def _pinned_calls(self) -> list[Call]:
        self._with_pins = [call for call in self._with_pins if not call.has_ended]
        return self._with_pins

    def _cover_pinned_slots(self) -> None:
        last = max(slot for call in self._pinned_calls() for slot in (call.policy.pins or {}).values())
        self._tuner.level = max(self._tuner.level, last // len(self._gpus) + 1)
        self._resize()

    def _resize(self) -> None:
        self._workers.size = self._tuner.level * len(self._gpus)
