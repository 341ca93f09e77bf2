"""Keeps a process in each of a pool's slots, and each process up to date with the setup steps."""

import re
import weakref

from nbgpu._display.views import WorkerStatus
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.process import Owner, Process
from nbgpu._engine.site import Site
from nbgpu._errors import WorkerDied
from nbgpu._runtime import messages as m
from nbgpu._transfer.parcel import Segment
from nbgpu._workers.interface import Exit

_MOST_FAILED_STARTS = 3
_LONGEST_OUTPUT = 4000
_CRASH_NOISE = re.compile(r'^(Extension modules: .*|  File ".*[/\\]nbgpu[/\\]_.*", line \d+ in .*)\n?', re.M)


class Crew:
    """Slots below `size` are kept filled. A process in any other is on its way out."""

    def __init__(self, owner: Owner, site: Site, lasting: Lasting) -> None:
        self.size = len(site.seats)
        self.residents: dict[int, Process] = {}
        self.guests: dict[int, Process] = {}
        self._failed_starts: dict[int, int] = {}
        self._idle_losses: dict[int, int] = {}
        self._given_up: set[int] = set()
        self._followed: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._owner = owner
        self._site = site
        self._lasting = lasting

    @property
    def processes(self) -> list[Process]:
        return [*self.residents.values(), *self.guests.values()]

    @property
    def is_ready(self) -> bool:
        residents = dict(self.residents)
        return all(slot in residents and residents[slot].is_ready for slot in range(self.size))

    @property
    def is_shrinking(self) -> bool:
        return max(self.residents, default=-1) >= self.size

    def try_again(self) -> None:
        self._given_up.clear()
        self._idle_losses.clear()

    def note_idle_loss(self, slot: int) -> None:
        """Workers that keep dying while there is nothing to do are replaced only by the next call."""
        self._idle_losses[slot] = self._idle_losses.get(slot, 0) + 1
        if self._idle_losses[slot] >= _MOST_FAILED_STARTS:
            self._given_up.add(slot)

    def fill(self) -> list[Process]:
        """Start a worker in each empty slot, except where they have kept dying."""
        passed_over = self.residents.keys() | self._given_up
        empty = [slot for slot in range(self.size) if slot not in passed_over]
        for slot in empty:
            self.residents[slot] = self._start(slot, is_guest=False)
        return [self.residents[slot] for slot in empty]

    def invite(self, slot: int) -> Process:
        self.guests[slot] = self._start(slot, is_guest=True)
        return self.guests[slot]

    def catch_up(self, process: Process) -> None:
        for step in self._lasting.steps:
            if step.plan.call not in process.steps:
                process.steps.add(step.plan.call)
                process.send(m.Replay(step.plan, step.outdated))

    def follow_segments(self, plan: m.Plan) -> None:
        """Workers keep mappings of a plan's segments for as long as the notebook keeps the segments."""
        for block in plan.graph.blocks:
            if (segment := block.segment) and segment.key and segment not in self._followed:
                self._followed.add(segment)
                weakref.finalize(
                    segment, self._owner.post, self._tell_all, m.Forget(segment.key)
                ).atexit = False

    def _tell_all(self, message: object) -> None:
        for process in self.processes:
            process.send(message)

    def arrived(self, process: Process) -> None:
        process.is_ready = not process.is_dismissed
        self._failed_starts.pop(process.slot, None)

    def remove(self, process: Process, exit: Exit) -> WorkerDied | None:
        """Empty its slot. Where workers keep dying at the start, give the error for the calls that wait."""
        del (self.guests if process.is_guest else self.residents)[process.slot]
        if process.is_guest or process.is_ready or process.is_dismissed:
            return None
        failures = self._failed_starts[process.slot] = self._failed_starts.get(process.slot, 0) + 1
        if failures < _MOST_FAILED_STARTS and not exit.is_final:
            return None
        del self._failed_starts[process.slot]
        self._given_up.add(process.slot)
        return start_failure(process, exit)

    def status(self) -> list[WorkerStatus]:
        """From any thread."""
        rows = []
        for slot, process in sorted({**self.residents, **self.guests}.items()):
            ticket = process.worker.ticket if process.call else None
            state = "busy" if process.call else "idle" if process.is_ready else "starting"
            hardware = self._site.describe(slot, process.worker)
            item = ticket[1] if ticket else None
            rows.append(WorkerStatus(slot, state, pid=process.worker.pid, item=item, **hardware))
        return rows

    def _start(self, slot: int, *, is_guest: bool) -> Process:
        process = Process(self._owner, self._site, slot, is_guest=is_guest)
        process.send(self._site.hello(slot, self.size))
        self.catch_up(process)
        if not is_guest:
            process.send(m.Ping())
        return process


def start_failure(process: Process, exit: Exit) -> WorkerDied:
    cause = process.trouble or exit.cause
    what = cause if cause.startswith("could not") else f"could not start: it {cause}"
    return WorkerDied(f"Worker {process.slot} {what}.{last_output(exit)}")


def last_output(exit: Exit) -> str:
    """A crash's report is cut down to the user's own frames."""
    text = _CRASH_NOISE.sub("", exit.output).rstrip()[-_LONGEST_OUTPUT:]
    return f"\nIts last output:\n{text}" if text.strip() else ""
