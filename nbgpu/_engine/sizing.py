"""Feeds the tuner with what a pool's workers report, and sizes the crew as it says."""

import weakref
from collections.abc import Callable

from nbgpu._engine.call import Call
from nbgpu._engine.crew import Crew
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.process import Process
from nbgpu._engine.site import Site
from nbgpu._scheduler.tuner import Tuner
from nbgpu._workers import gpus, placement

_MOST_PER_GPU = 16
_DWARFS_WARMING_UP = 20  # seconds; beside an item this long, a worker's start does not matter


def most_per_gpu(count: int) -> int:
    return max(1, min(placement.usable_cores() // count, _MOST_PER_GPU))


class Sizing:
    def __init__(self, site: Site, crew: Crew, lasting: Lasting, backlog: Callable[[], int]) -> None:
        self._gpus = [gpu for gpu in site.seats if gpu is not None]
        self._crew = crew
        self._lasting = lasting
        self._backlog = backlog
        self._with_pins: list[Call] = []
        self._warm: weakref.WeakSet[Process] = weakref.WeakSet()
        self._tuner = Tuner(len(self._gpus), most_per_gpu(len(self._gpus)))

    @property
    def is_shared(self) -> bool:
        return len(self._crew.residents) > len(self._gpus)

    def observe(self, process: Process, items: int, seconds: float, peak: int) -> None:
        if self._crew.is_shrinking or self._holds_state or self._pinned():
            return
        # A worker's first item pays for its imports and its context, and so tells little unless it is long.
        were_warm = all(each in self._warm for each in self._crew.residents.values())
        self._warm.add(process)
        if not were_warm and (seconds < _DWARFS_WARMING_UP or self._tuner.level > 1):
            return self._tuner.observe(0, 0, peak)
        self._tuner.observe(items, seconds, peak)
        if self._tuner.has_sample:
            free = [gpus.usage(gpu, None).free for gpu in self._gpus]
            self._tuner.decide(self._backlog(), None if None in free else min(each or 0 for each in free))
            self._resize()

    def make_room(self) -> bool:
        """An item has run out of memory among others. Say whether it will have fewer neighbours."""
        if self._holds_state or any(call.has_started for call in self._pinned()):
            return False
        if not self._crew.is_shrinking:  # otherwise this is old news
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
            is_quiet = not any(process.call for process in self._crew.processes) and not self._backlog()
            if is_quiet or any(call.has_started for call in pinned):
                self._hold_pins()

    def rest(self) -> None:
        self._tuner.rest()
        self._warm.clear()

    @property
    def _holds_state(self) -> bool:
        """Whether these very workers have something that another number of them would not."""
        return bool(self._lasting.unreplayed or self._lasting.group)

    def _pinned(self) -> list[Call]:
        self._with_pins = [call for call in self._with_pins if not call.has_ended]
        return self._with_pins

    def _hold_pins(self) -> None:
        last = max(slot for call in self._pinned() for slot in (call.policy.pins or {}).values())
        self._tuner.level = max(self._tuner.level, last // len(self._gpus) + 1)
        self._resize()

    def _resize(self) -> None:
        self._crew.size = self._tuner.level * len(self._gpus)
