"""Keeps a process in each of a pool's slots, and each process up to date with the setup steps."""

import re
import weakref
from collections.abc import Iterable

from nbgpu._backends.interface import Backend, Exit
from nbgpu._display.views import WorkerStatus
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.worker_handle import Supervisor, WorkerHandle
from nbgpu._protocol import messages as m
from nbgpu._transfer.memory.payload import Segment
from nbgpu._util.errors import WorkerDied

_MOST_FAILED_STARTS = 3
_LONGEST_OUTPUT = 4000
_CRASH_NOISE = re.compile(r'^(Extension modules: .*|  File ".*[/\\]nbgpu[/\\]_.*", line \d+ in .*)\n?', re.M)


class WorkerSet:
    """A pool's workers by slot.

    Slots below `size` are kept filled, and take items. A worker in a further slot rests if that is below
    `kept`, and is leaving otherwise.

    `residents` are the slots' own workers. `isolated` are the processes that each run one item of `isolate`,
    while the resident of their slot waits.
    """

    def __init__(self, supervisor: Supervisor, backend: Backend, lasting: Lasting) -> None:
        self.size = self.kept = self.most = len(backend.assignments)
        self.wanted = 0  # workers that the pool may soon have, if there are items for them
        self.are_bare = False  # they must begin without the notebook's imports, as code may precede those
        self.residents: dict[int, WorkerHandle] = {}
        self.isolated: dict[int, WorkerHandle] = {}
        self.warm_up: m.WarmUp | None = None  # for workers that join the running calls
        self._is_making_room = False
        self._failed_starts: dict[int, int] = {}
        self._idle_deaths: dict[int, int] = {}
        self._given_up: set[int] = set()
        self._watched_segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._older_calls: dict[int, set[int]] = {}  # by setup step, the growing calls that began before it
        self._supervisor = supervisor
        self._backend = backend
        self._lasting = lasting

    @property
    def processes(self) -> list[WorkerHandle]:
        return [*self.residents.values(), *self.isolated.values()]

    @property
    def is_ready(self) -> bool:
        residents = dict(self.residents)
        return all(slot in residents and residents[slot].is_ready for slot in range(self.size))

    @property
    def are_cold(self) -> bool:
        """Whether none has run an item yet. Any thread may ask."""
        return not any(process.has_run_items for process in self.processes)

    @property
    def busy(self) -> int:
        """How many have a batch. Any thread may ask."""
        return sum(process.call is not None for process in self.processes)

    @property
    def has_leavers(self) -> bool:
        """Whether a worker beyond `kept` is still alive."""
        return max(self.residents, default=-1) >= self.kept

    @property
    def is_making_room(self) -> bool:
        """Whether items must wait for the memory of the workers that leave."""
        self._is_making_room &= self.has_leavers
        return self._is_making_room

    def taking_items(self) -> list[WorkerHandle]:
        return [each for slot, each in self.residents.items() if slot < self.size and each.is_ready]

    def make_room(self) -> None:
        self._is_making_room = True

    def is_unwanted(self, process: WorkerHandle) -> bool:
        """Whether a worker is to end as soon as it is idle."""
        return process.slot >= self.kept or (process.has_imports and self.are_bare)

    def try_again(self) -> None:
        """Let `fill` start workers in the slots where they have kept dying."""
        self._given_up.clear()
        self._idle_deaths.clear()

    def count_idle_death(self, slot: int) -> None:
        """Count a death while idle. Workers that keep dying so are replaced only by the next call."""
        self._idle_deaths[slot] = self._idle_deaths.get(slot, 0) + 1
        if self._idle_deaths[slot] >= _MOST_FAILED_STARTS:
            self._given_up.add(slot)

    def fill(self) -> list[WorkerHandle]:
        """Start a worker in each empty slot, except where they have kept dying."""
        passed_over = self.residents.keys() | self._given_up
        empty = [slot for slot in range(self.size) if slot not in passed_over]
        for slot in empty:
            self.residents[slot] = self._start(slot, is_isolated=False)
        return [self.residents[slot] for slot in empty]

    def start_isolated(self, slot: int) -> WorkerHandle:
        self.isolated[slot] = self._start(slot, is_isolated=True)
        return self.isolated[slot]

    def catch_up(self, process: WorkerHandle) -> None:
        """Have a worker replay the setup steps that it has neither run nor been sent."""
        for step in self._lasting.steps:
            if step.plan.call not in process.steps:
                process.steps.add(step.plan.call)
                process.send(m.RunSetup(step.plan, step.outdated, step.has_failed))

    def keep_names(self, step: int, calls: Iterable[int]) -> None:
        """Have the workers keep, for these open calls, the lasting names from before a setup step."""
        self._older_calls[step] = set(calls)
        self._send_to_all(m.KeepNames(frozenset(self._older_calls)))

    def release_names(self, call: int) -> None:
        """Let the workers drop the old lasting names that they kept only for this call, which has ended."""
        if any(call in calls for calls in self._older_calls.values()):
            self._older_calls = {
                step: rest for step, calls in self._older_calls.items() if (rest := calls - {call})
            }
            self._send_to_all(m.KeepNames(frozenset(self._older_calls)))

    def watch_segments(self, plan: m.Plan) -> None:
        """Have the workers drop their mappings of a plan's segments when the notebook drops the segments."""
        for block in plan.graph.blocks:
            if (segment := block.segment) and segment.key and segment not in self._watched_segments:
                self._watched_segments.add(segment)
                drop = m.DropSegment(segment.key)
                weakref.finalize(segment, self._supervisor.post, self._send_to_all, drop).atexit = False

    def end_groups(self, slots: frozenset[int]) -> None:
        """Have the workers leave any process group that one of these slots is in."""
        self._send_to_all(m.LeaveGroup(slots))

    def _send_to_all(self, message: object) -> None:
        for process in self.processes:
            process.send(message)

    def mark_ready(self, process: WorkerHandle) -> None:
        process.is_ready = not process.is_terminated
        self._failed_starts.pop(process.slot, None)

    def remove(self, process: WorkerHandle, exit: Exit) -> WorkerDied | None:
        """Empty a dead worker's slot.

        If workers there keep dying as they start, give the slot up, and return the error for the calls that
        wait.
        """
        del (self.isolated if process.is_isolated else self.residents)[process.slot]
        if process.is_isolated or process.is_ready or process.is_terminated:
            return None
        failures = self._failed_starts[process.slot] = self._failed_starts.get(process.slot, 0) + 1
        if failures < _MOST_FAILED_STARTS and not exit.is_final:
            return None
        del self._failed_starts[process.slot]
        self._given_up.add(process.slot)
        return start_failure(process, exit)

    def status(self) -> list[WorkerStatus]:
        """Describe each worker. Any thread may call this."""
        rows = []
        for slot, process in sorted({**self.residents, **self.isolated}.items()):
            item_id = process.worker.item_id if process.call else None
            state = "busy" if process.call else "idle" if process.is_ready else "starting"
            hardware = self._backend.describe(slot, process.worker)
            item = item_id[1] if item_id else None
            rows.append(WorkerStatus(slot, state, pid=process.worker.pid, item=item, **hardware))
        return rows

    def _start(self, slot: int, *, is_isolated: bool) -> WorkerHandle:
        """Start a worker, and queue what it needs before its first batch."""
        with_imports = not (self.are_bare or self._lasting.steps)
        process = WorkerHandle(
            self._supervisor, self._backend, slot, is_isolated=is_isolated, with_imports=with_imports
        )
        process.send(self._backend.hello(slot, self.size))
        if self._older_calls:
            process.send(m.KeepNames(frozenset(self._older_calls)))
        self.catch_up(process)
        if not is_isolated:
            if self.warm_up and slot >= len(self._backend.assignments):
                process.send(self.warm_up)
            process.send(m.Ping())
        return process


def start_failure(process: WorkerHandle, exit: Exit) -> WorkerDied:
    """The error for a worker that died before it was ready."""
    cause = process.start_error or exit.cause
    what = cause if cause.startswith("could not") else f"could not start: it {cause}"
    return WorkerDied(f"Worker {process.slot} {what}.{last_output(exit)}")


def last_output(exit: Exit) -> str:
    """The end of a dead worker's output, with a crash's report cut down to the user's own frames."""
    text = _CRASH_NOISE.sub("", exit.output).rstrip()[-_LONGEST_OUTPUT:]
    return f"\nIts last output:\n{text}" if text.strip() else ""
