"""Changes the number of a pool's workers while it has work, and ends the added ones when it has none.

Ten times a second it has `room.py` read the hardware, gives the `Tuner` that and what the `Spell` has seen of
the workers, and sets `WorkerSet.size` and `kept` from its answer. The dispatcher then starts or ends workers.
One that the tuner no longer wants only *rests*, so that the next trial or call finds it warm, unless its
memory is needed.

It does not tune while it matters which workers there are: while they hold what a new one would lack, and
while a call is pinned to certain slots.
"""

import enum
import functools
import math
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from time import monotonic

from nbgpu._backends.interface import Backend, gpus_of
from nbgpu._devices import placement
from nbgpu._engine import crowding, room
from nbgpu._engine.call import Call, Failure
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.outlook import Outlook
from nbgpu._engine.scheduler import Scheduler
from nbgpu._engine.spell import Knowledge, Spell
from nbgpu._engine.timers import Timers
from nbgpu._engine.worker_handle import Supervisor, WorkerHandle
from nbgpu._engine.worker_set import WorkerSet
from nbgpu._protocol import messages as m

_MOST_PER_GPU = 16
_FIRST_LOOK, _LOOK, _IDLE_LOOK = 0.03, 0.1, 0.25  # seconds until the next reading
_IDLE = 60.0  # seconds without work, after which the added workers end
_AHEAD = 4  # times the workers, for which a growing call's items are read while the pool may grow
_MOST_REMEMBERED = 32
_WORTH_WAITING_FOR = 1 / 4  # of a GPU's free memory; less may be given back after the call has ended


class Growth(enum.Enum):
    """When a pool adds workers by itself."""

    NEVER = enum.auto()
    WITHOUT_STATE = enum.auto()  # the default pool: until it has lasting names, or has run %%gpu_all
    ALWAYS = enum.auto()  # `per_gpu="auto"`: also with setup steps, which each new worker replays


def _most_idle(reading: room.Reading) -> list[int]:
    """For each assignment, how many workers may stay while there is no work."""
    return [1 + room.idle_workers(gpu.memory) for gpu in reading.gpus]


class Autoscaler:
    """Sizes one pool. Only the engine's thread calls it."""

    def __init__(
        self,
        growth: Growth,
        supervisor: Supervisor,
        backend: Backend,
        workers: WorkerSet,
        lasting: Lasting,
        scheduler: Scheduler,
        timers: Timers,
    ) -> None:
        self._growth, self._supervisor, self._backend, self._workers = growth, supervisor, backend, workers
        self._lasting, self._scheduler, self._timers = lasting, scheduler, timers
        self._base = base = len(backend.assignments)
        self._per_gpu = max(1, min(placement.usable_cores() // base, _MOST_PER_GPU))
        workers.most = base * self._per_gpu
        self._threads_among: Callable[[int], dict[str, str]] = functools.cache(backend.thread_variables)
        self._known: OrderedDict[Hashable, Knowledge] = OrderedDict()
        self._spell: Spell | None = None
        self._latest: room.Reading | None = None
        self._idle_since = 0.0
        self._is_reading = False
        self._wave = 0  # the workers with which the coming call is to begin
        self._wave_warm_up: m.WarmUp | None = None  # until they have been started ahead of it
        self._with_pins: list[Call] = []

    # What the dispatcher tells it.

    def expect(self, outlook: Outlook) -> None:
        """Have the workers for a first call start while it is being prepared."""
        if self._spell is None and self._may_tune:
            self._wave = outlook.workers(self._base, self._workers.most)
            self._wave_warm_up = m.WarmUp(outlook.context, imports=(), uses_gpu=True)
            self._look()

    def admit(self, call: Call) -> None:
        """Take note of a new call. Work that it knows begins with the workers that it ended with."""
        assert call.plan is not None
        wave, self._wave, self._wave_warm_up = self._wave, 0, None
        if call.policy.pins:
            self._with_pins.append(call)
            if call.plan.stores is not None:
                self.settle()
            return self._cover_pinned_slots()
        is_first = self._spell is None
        self._spell = self._spell or Spell(self._knowledge_of(call.likeness), self._workers, self._scheduler)
        known, latest = self._spell.known, self._latest
        known.note_plan(call.plan)
        if call.uses_unseen_files and self._growth is Growth.WITHOUT_STATE:
            self._workers.size = self._base
        if is_first:
            self._timers.set(self, _FIRST_LOOK, self._look)
            most = self._most_on_each(known, latest, latest, 0) if latest else []
            known.tuner.begin(min(self._workers.kept, sum(most)), wave)
            if self._may_tune:
                self._resize(known.tuner.count, most)
                self._workers.wanted = wave

    def _knowledge_of(self, likeness: Hashable) -> Knowledge:
        known = self._known.setdefault(likeness, Knowledge(self._base))
        self._known.move_to_end(likeness)
        if len(self._known) > _MOST_REMEMBERED:
            self._known.popitem(last=False)
        return known

    def before_batch(self, process: WorkerHandle) -> None:
        """Give a worker its share of the cores."""
        process.shares_gpu = len(self._workers.residents) > self._base
        threads = self._threads_among(max(len(self._workers.taking_items()), self._base))
        if threads != (process.threads or self._threads_among(self._base)):
            process.threads = threads
            process.send(m.Threads(threads))

    def observe(self, process: WorkerHandle, items: int, report: m.Report) -> None:
        """Take a report of so many finished items."""
        if self._spell is not None:
            self._spell.observe(process, items, report)

    def excuses(self, process: WorkerHandle, call: Call, failure: Failure) -> bool:
        """Say whether a failed item is to run again, with fewer neighbours. If so, see to that."""
        spell, error, item = self._spell, failure.error, (call.number, failure.position)
        if spell is None or call.policy.pins or call.stopped_as:
            return False
        if not process.shares_gpu:
            if spell.suspects.clears(item, error):
                spell.known.tuner.limit(math.inf)
            return False
        if self._holds_state or any(each.has_started for each in self._pinned_calls()):
            return False
        if crowding.lacks_room(error):
            if not self._workers.is_making_room:  # otherwise this is old news
                self._make_room(self._workers.size // 2)
            return True
        if not spell.suspects.takes(item, error):
            return False
        self._make_room(self._base)
        return True

    def give_up_slot(self, slot: int) -> bool:
        """Shrink the pool to leave out a slot in which no worker can start. False if the slot is needed.

        A worker that was only added for speed must not cost the user the call.
        """
        if slot < self._base or self._needs_its_workers:
            return False
        self._shrink(slot)
        return True

    def restore_pins(self) -> None:
        """Give a pinned call back the slots that were taken while it waited, once its turn has come."""
        if self._with_pins and (pinned := self._pinned_calls()):
            is_quiet = not self._workers.busy and not self._scheduler.backlog()
            if is_quiet or any(call.has_started for call in pinned):
                self._cover_pinned_slots()

    def settle(self) -> None:
        """End the workers that are not to take part in a call whose names last."""
        self._shrink(self._base if self._growth is Growth.WITHOUT_STATE else self._workers.size)

    def kill_from(self, slot: int) -> None:
        """End the added workers from this slot on at once, as their memory cannot wait for their items."""
        if not self._needs_its_workers:
            self._shrink(slot)
            for process in self._workers.residents.values():
                if process.slot >= max(slot, self._base) and not process.is_terminated:
                    process.terminate()

    def start_over(self) -> None:
        """For a restart: the default pool begins with its first workers again."""
        if self._growth is Growth.WITHOUT_STATE:
            self._shrink(self._base)

    def holding_much(self, call: Call) -> list[WorkerHandle]:
        """The idle workers that must give back their GPU memory before a call ends, for the next cell."""
        spell = self._spell
        idle = [each for each in self._workers.processes if call.number in each.opened and not each.call]
        if spell is None or spell.first is None or len(idle) <= self._base or call.policy.pins:
            return []
        held = spell.known.on_gpu.size * (len(idle) / self._base - 1)
        return idle if held > _WORTH_WAITING_FOR * min(gpu.memory.free for gpu in spell.first.gpus) else []

    def rest(self) -> None:
        """Note that the last call has ended."""
        workers, spell = self._workers, self._spell
        if spell is not None:
            self._latest = spell.first or self._latest
        self._spell, self._idle_since = None, monotonic()
        workers.warm_up, workers.wanted = None, 0
        if self._growth is Growth.WITHOUT_STATE:
            workers.size = self._base
        if workers.kept > self._base and self._latest is not None:
            self._trim_idle(self._latest)
            self._timers.set(self, _IDLE_LOOK, self._look)

    # Its own looks.

    def _look(self) -> None:
        """Have the hardware read, if that may lead to anything."""
        spell, workers = self._spell, self._workers
        is_idle = spell is None and workers.kept == self._base and self._wave_warm_up is None
        if self._is_reading or workers.most == self._base or is_idle:
            return
        own = {os.getpid(), *filter(None, (each.worker.pid for each in workers.processes))}

        def read() -> None:
            reading = None
            try:
                reading = room.read(self._backend.assignments, own, spell.first if spell else None)
            finally:
                self._supervisor.post(self._on_reading, spell, reading)

        self._is_reading = True
        threading.Thread(target=read, name="nbgpu-gauge", daemon=True).start()

    def _on_reading(self, spell: Spell | None, reading: room.Reading | None) -> None:
        self._is_reading = False
        self._timers.set(self, _LOOK if self._spell else _IDLE_LOOK, self._look)
        if reading is None or spell is not self._spell:
            return
        if spell is None:
            self._latest = reading
            self._start_wave(reading)
            return self._trim_idle(reading)
        spell.first = spell.first or reading
        if not (self._needs_its_workers or self._relieve(reading)) and self._may_tune:
            self._tune(spell, spell.first, reading)

    def _start_wave(self, reading: room.Reading) -> None:
        """Start CUDA in the workers of the expected call, in as many as may rest if it never comes."""
        workers, warm_up, self._wave_warm_up = self._workers, self._wave_warm_up, None
        if warm_up is None or not self._may_tune:
            return
        for process in workers.processes:
            process.send(warm_up._replace(is_added=False))
        fitting = self._most_on_each(Knowledge(self._base), reading, reading, 0)
        workers.warm_up = warm_up
        self._resize(self._wave, list(map(min, fitting, _most_idle(reading))))
        self._supervisor.start_workers()
        self.rest()

    def _trim_idle(self, reading: room.Reading) -> None:
        """End the idle workers that have waited long enough, or whose memory the notebook may soon need."""
        has_replayed = self._growth is Growth.ALWAYS and self._lasting.steps  # which may have taken long
        if self._needs_its_workers or has_replayed:
            return
        if monotonic() > self._idle_since + _IDLE or room.is_short(reading.host):
            return self._shrink(self._base)
        places = self._places(self._workers.kept)
        most, seen = _most_idle(reading), Counter[int]()
        for slot, place in enumerate(places):
            seen[place] += 1
            if seen[place] > most[place]:
                return self._shrink(slot)

    def _relieve(self, reading: room.Reading) -> bool:
        """End an added worker if memory is running out. Say whether items are waiting for room."""
        workers, last = self._workers, self._workers.kept - 1
        if room.is_short(reading.host):  # The system would kill a process next, and not wait for its item.
            staying = [slot for slot, each in workers.residents.items() if not each.is_terminated]
            if (newest := max(staying, default=0)) >= self._base:
                self.kill_from(newest)
        elif last >= self._base and not workers.has_leavers:
            places = self._places(workers.kept)
            slots = range(self._base, workers.kept)
            if short := [slot for slot in slots if room.is_short(reading.gpus[places[slot]].memory)]:
                self._shrink(short[-1])
        return workers.is_making_room

    def _tune(self, spell: Spell, first: room.Reading, reading: room.Reading) -> None:
        workers, known, calls = self._workers, spell.known, list(self._supervisor.calls.values())
        spell.holding = min(max(spell.holding, workers.size), workers.kept)
        most = self._most_on_each(known, first, reading, spell.holding)
        known.tuner.decide(spell.situation(calls, reading, sum(most)))
        if plan := next((call.plan for call in calls if call.plan), None):
            workers.warm_up = m.WarmUp(plan.context, spell.imports, known.uses_gpu and not plan.isolate)
        self._resize(known.tuner.count, most)
        workers.wanted = min(sum(most), _AHEAD * workers.size)

    def _most_on_each(
        self, known: Knowledge, first: room.Reading, now: room.Reading, holding: int
    ) -> list[int]:
        held, kept = Counter(self._places(holding)), Counter(self._places(self._workers.kept))
        return known.most_on_each(first, now, held, kept, self._per_gpu)

    # Changes of the size.

    def _resize(self, count: int, most: list[int]) -> None:
        """Have so many workers take items, and no assignment more than its `most`."""
        workers, backend = self._workers, self._backend
        wanted = room.places(count, most) if count > self._base else list(range(self._base))
        for slot, place in list(enumerate(wanted))[self._base :]:
            if slot not in workers.residents:
                backend.added[slot] = backend.assignments[place]
            elif gpus_of(backend, slot) != backend.assignments[place]:  # It must make way for another's.
                workers.size = workers.kept = slot
                return
        if len(wanted) > workers.size:
            for process in workers.processes:
                process.shares_gpu = True
        workers.size, workers.kept = len(wanted), max(workers.kept, len(wanted))

    def _shrink(self, count: int) -> None:
        """End the workers beyond so many, each after its batch, and have no more for the present calls."""
        workers = self._workers
        workers.kept = min(workers.kept, max(count, self._base))
        workers.size = min(workers.size, workers.kept)
        if self._spell is not None:
            self._spell.known.tuner.limit(workers.kept)

    def _make_room(self, count: int) -> None:
        """Shrink, and start no item until the memory of those that leave is free."""
        self._shrink(count)
        self._workers.make_room()

    def _cover_pinned_slots(self) -> None:
        last = max(slot for call in self._pinned_calls() for slot in (call.policy.pins or {}).values())
        self._workers.size = max(self._workers.size, last + 1)
        self._workers.kept = max(self._workers.kept, last + 1)

    # What there is.

    @property
    def _holds_state(self) -> bool:
        """Whether the workers have what a new one would lack: names from %%gpu_all, or a process group."""
        return bool(self._lasting.unreplayed or self._lasting.group)

    @property
    def _needs_its_workers(self) -> bool:
        """Whether it matters which workers there are, so that none may be added or ended."""
        return self._holds_state or bool(self._pinned_calls())

    @property
    def _may_tune(self) -> bool:
        lasting = self._lasting
        is_fixed = self._growth is Growth.WITHOUT_STATE and (
            lasting.has_unreplayed_work
            or lasting.names()
            or any(call.uses_unseen_files for call in self._supervisor.calls.values())
        )
        return not (is_fixed or self._needs_its_workers)

    def _pinned_calls(self) -> list[Call]:
        self._with_pins = [call for call in self._with_pins if not call.has_ended]
        return self._with_pins

    def _places(self, count: int) -> list[int]:
        """For each of the first slots, the position of its assignment."""
        return [self._backend.assignments.index(gpus_of(self._backend, slot)) for slot in range(count)]
