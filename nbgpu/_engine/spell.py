"""What a growing pool observes during a *spell*: a stretch of time in which it has calls."""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from nbgpu._engine import room
from nbgpu._engine.call import Call
from nbgpu._engine.crowding import Suspects
from nbgpu._engine.scheduler import Scheduler
from nbgpu._engine.tuner import Situation, Tuner
from nbgpu._engine.worker_handle import WorkerHandle
from nbgpu._engine.worker_set import WorkerSet
from nbgpu._protocol import messages as m

_LOAD_LAG = 0.4  # seconds; NVML gives the mean of a period that has ended
_LONGEST_WARMING = 3.0  # seconds; beyond that, a first item was just a longer one


class Knowledge:
    """What has been learnt of one kind of work. It outlasts the spell. `base` is as in `Tuner`."""

    def __init__(self, base: int) -> None:
        self.tuner, self.uses_gpu = Tuner(base), False
        self.on_gpu, self.on_host = room.Need(), room.Need()
        self._base = base
        self._first_seconds = 0.0  # of the latest item that was a worker's first of this work
        self._later_seconds = 0.0  # of the latest that was not
        self._experienced: weakref.WeakSet[WorkerHandle] = weakref.WeakSet()  # in any spell

    @property
    def warming(self) -> float:
        """As in `Situation`."""
        slower = self._first_seconds - self._later_seconds if self._later_seconds else 0
        return min(max(slower, 0), _LONGEST_WARMING)

    def note_item(self, process: WorkerHandle, seconds: float) -> None:
        if process in self._experienced:
            self._later_seconds = seconds
        else:
            self._first_seconds = seconds
            self._experienced.add(process)

    def note_plan(self, plan: m.Plan) -> None:
        """Learn the size of a worker's copy. What `share` names needs none on the notebook's own GPU."""
        blocks = [block for block in plan.graph.blocks if block.on_gpu]
        in_place = [block for block in blocks if block.is_read_only and block.export and self._base == 1]
        self.on_gpu.at_least(sum(block.size for block in blocks) - sum(block.size for block in in_place))
        self.uses_gpu |= bool(plan.gpu_use.holding or plan.gpu_use.named)

    def most_on_each(
        self, first: room.Reading, now: room.Reading, holding: Counter[int], kept: Counter[int], limit: int
    ) -> list[int]:
        """How many workers each assignment has room for, where so many hold memory and so many exist."""
        most = []
        for at, (before, gpu) in enumerate(zip(first.gpus, now.gpus, strict=True)):
            fitting = self.on_gpu.workers(before.memory, gpu.memory, holding[at], kept[at] - holding[at])
            most.append(1 if gpu.is_taken else max(1, min(fitting, limit)))
        on_host = self.on_host.workers(first.host, now.host, holding.total(), kept.total() - holding.total())
        counts = Counter(room.places(max(on_host, self._base), most))
        return [counts[at] for at in range(self._base)]


class Spell:
    """Passes on to `known` only what was measured in a *steady* state.

    That is while the same workers take items, each has finished one, none lacks work, and the others rest.
    """

    def __init__(self, known: Knowledge, workers: WorkerSet, scheduler: Scheduler) -> None:
        self.known, self.suspects = known, Suspects()
        self.first: room.Reading | None = None
        self.holding = 0  # the first so many workers have had their part in it, and keep what they took
        self.imports: tuple[str, ...] = ()  # as in the latest report
        self._workers, self._scheduler = workers, scheduler
        self._warm: weakref.WeakSet[WorkerHandle] = weakref.WeakSet()
        self._steady_workers, self._steady_since = 0, math.inf
        self._item_seconds = 0.0  # in the latest report

    def observe(self, process: WorkerHandle, items: int, report: m.Report) -> None:
        """Take a report of so many finished items."""
        self.known.on_gpu.at_least(report.peak)
        self.known.uses_gpu |= report.peak > 0
        self._item_seconds, self.imports = report.seconds / items, report.imports
        self.known.note_item(process, self._item_seconds)
        self._warm.add(process)
        if self._steady_seconds() >= report.seconds:
            self.known.tuner.observe(self._steady_workers, items, report.seconds)

    def situation(self, calls: Sequence[Call], reading: room.Reading, most: int) -> Situation:
        is_steady = self._steady_seconds() > _LOAD_LAG
        loads = [gpu.load for gpu in reading.gpus if gpu.load is not None and not gpu.is_taken]
        running = [monotonic() - each.busy_since for each in self._workers.processes if each.call]
        at_hand = len(running) + self._scheduler.backlog()
        return Situation(
            left=max(at_hand, sum(call.items_left(at_hand // len(calls)) for call in calls)),
            at_hand=at_hand,
            item_seconds=max([self._item_seconds, *running]),
            is_steady=is_steady,
            load=min(loads) if loads and is_steady else None,
            alive=self._workers.kept,
            most=most,
            warming=self.known.warming,
        )

    def _steady_seconds(self) -> float:
        """For how long the state has been steady. Negative if it is not."""
        workers, ready = self._workers, self._workers.taking_items()
        others = (each for slot, each in workers.residents.items() if slot >= workers.size)
        is_steady = (
            all(each in self._warm for each in ready)
            and not any(each.call or not each.is_ready for each in others)
            and workers.busy + self._scheduler.backlog() >= len(ready)
        )
        if not is_steady:
            self._steady_workers, self._steady_since = 0, math.inf
        elif self._steady_workers != len(ready):
            self._steady_workers, self._steady_since = len(ready), monotonic()
        return monotonic() - self._steady_since
