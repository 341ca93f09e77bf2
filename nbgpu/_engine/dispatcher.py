"""Turns what workers do into the scheduler's events, and its instructions into messages. One thread only."""

import functools
import itertools
from collections.abc import Callable, Iterable
from time import monotonic

from nbgpu._engine.alarms import Alarms
from nbgpu._engine.call import Call
from nbgpu._engine.crew import Crew
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.process import Outcomes, Process
from nbgpu._engine.site import Site
from nbgpu._engine.sizing import Sizing
from nbgpu._engine.verdicts import Verdicts
from nbgpu._runtime import messages as m
from nbgpu._scheduler.scheduler import End, Fail, Instruction, Run, Scheduler, Stop
from nbgpu._workers.interface import Exit

_GRACE = 1.5  # seconds between an interrupt and a kill
_RANKS_GRACE = 1.0  # for the other ranks to fail, or finish, by themselves
_BOOT_PATIENCE = 300


class Dispatcher:
    def __init__(self, site: Site, lasting: Lasting, post: Callable[..., None], *, auto: bool) -> None:
        self.post = post
        self.calls: dict[int, Call] = {}
        self.crew = Crew(self, site, lasting)
        self.alarms = Alarms()
        self._news: dict[str, None] = {}  # for the next call to show
        self._lasting = lasting
        self._scheduler = Scheduler()
        self._sizing = Sizing(site, self.crew, lasting, self._scheduler.backlog) if auto else None
        self._verdicts = Verdicts(self._scheduler, site, self.crew, self._sizing)
        self._arranged_for = self.crew.size
        self._serials: dict[Process, int] = {}
        self._next_serial = itertools.count()

    # What the pool asks for.

    def submit(self, call: Call, indices: Iterable[int], growing: bool) -> None:
        if call.has_ended:
            return
        self.calls[call.number] = call
        if call.plan is not None:
            self.crew.follow_segments(call.plan)
        self._scheduler.open(call.number, indices, call.policy, growing=growing)
        if self._sizing:
            self._sizing.admit(call)
        self.crew.try_again()
        self.start_workers()
        self._tell_news()

    def extend(self, call: Call, indices: Iterable[int], growing: bool) -> None:
        self._scheduler.extend(call.number, indices, growing=growing)

    def stop(self, call: Call, outcome: str | None, error: BaseException | None = None) -> None:
        if call.has_ended:
            return
        call.stopped_as, call.error = call.stopped_as or outcome, call.error or error
        if call.number in self.calls:
            self._scheduler.stop(call.number, interrupt=True)
        else:  # An interrupt came before it was submitted.
            call.end()

    def restart(self, error: BaseException) -> None:
        for call in list(self.calls.values()):
            self.stop(call, "cancelled", error)
        for process in self.crew.processes:
            self._scheduler.withdraw(process.slot)
            process.dismiss()
        self._lasting.has_unreplayed_work = False  # the user knows
        self.crew.try_again()
        self.start_workers()

    def start_workers(self) -> None:
        for process in self.crew.fill():
            self.alarms.set(process, _BOOT_PATIENCE, functools.partial(self._give_up_on, process))

    # What workers do.

    def on_notice(self, process: Process, message: object) -> None:
        match message:
            case m.Booted() if process.call is None:
                self.alarms.clear(process)
            case m.Ready():
                self.crew.arrived(process)
                self._offer(process.slot)
            case m.SetupFailed(text):
                process.trouble = f"could not replay the setup:\n{text.rstrip()}"
            case m.Started() if process.call and process.call.timeout and not process.is_interrupted:
                self.alarms.set(process, process.call.timeout, functools.partial(self._time_out, process))
            case m.Bound() if message.call in self.calls:
                self.calls[message.call].bound[process.slot] = message
                process.steps.add(message.call)
            case m.Remark(number, text, is_warning=True) if number in self.calls:
                self.calls[number].warnings.setdefault(text)
            case m.Remark(number, text) if number in self.calls:
                self.calls[number].say(text)
            case m.Prompt(number, text) if number in self.calls:
                self.calls[number].prompts.append((text, lambda line: process.send(m.Answer(line))))

    def on_report(self, process: Process, report: m.Report, outcomes: Outcomes) -> None:
        done = self._verdicts.absorb(process, outcomes, report.seconds)
        if report.returned:
            self._scheduler.returned(process.slot, report.returned)
        if self._sizing and done:
            self._sizing.observe(process, done, report.seconds, report.peak)
        if report.over and (report.broken or process.is_guest):
            process.dismiss()  # Its batch ends when it has gone, and its GPU memory with it.
        elif report.over:
            self._end_batch(process)
            self._offer(process.slot)

    def on_exit(self, process: Process, exit: Exit, outcomes: Outcomes) -> None:
        if call := process.call:
            self._verdicts.absorb(process, outcomes, sum(seconds for _, seconds, _ in outcomes.successes))
            self._verdicts.blame(process, call, exit)
            call.replaced.add(process.slot)
            self._end_batch(process)
        self.alarms.clear(process)
        error = self.crew.remove(process, exit)
        if not process.is_guest:
            self._scheduler.withdraw(process.slot)
            self._note_loss(process)
        if process.is_ready and not self.calls:
            self.crew.note_idle_loss(process.slot)
        if error and not (self._sizing and self._sizing.does_without(process.slot)):
            others_go_on = exit.node_lost and self.crew.residents
            for waiting in list(self.calls.values()):
                if not others_go_on or process.slot in (waiting.policy.pins or {}).values():
                    self.stop(waiting, None, error)  # The next call tries again.
        self._arrange()

    def _end_batch(self, process: Process) -> None:
        process.call = None
        self._serials.pop(process, None)
        self.alarms.clear(process)
        self._scheduler.finished(process.slot)

    def _offer(self, slot: int) -> None:
        resident = self.crew.residents.get(slot)
        if resident is None or resident.call or slot in self.crew.guests:
            return
        if resident.is_ready and not self.crew.is_shrinking:  # wait for the memory of those that leave
            self._scheduler.ready(slot)
            return
        self._scheduler.withdraw(slot)
        if slot >= self.crew.size:
            resident.dismiss()

    def _arrange(self) -> None:
        """After a change of the crew, or of its size."""
        self._arranged_for = self.crew.size
        self.start_workers()
        for slot in list(self.crew.residents):
            self._offer(slot)

    def _note_loss(self, process: Process) -> None:
        self._lasting.group = None
        had_worked = process.is_ready or process.is_dismissed
        if self._lasting.has_unreplayed_work and had_worked and process.slot < self.crew.size:
            text = f"worker {process.slot} was replaced, without what %%gpu_all cells had done in it."
            self._news[text] = None
            self._tell_news()

    def _tell_news(self) -> None:
        if self.calls and self._news:
            news, self._news = self._news, {}
            for text in news:
                next(reversed(self.calls.values())).say(text)

    # What the scheduler and the alarms say.

    def advance(self) -> None:
        self.alarms.ring()
        while instructions := self._instructions():
            for instruction in instructions:
                match instruction:
                    case Run(slot, number, indices):
                        self._run(slot, self.calls[number], indices)
                    case Stop(slot, interrupt):
                        self._halt(slot, interrupt)
                    case Fail(number, index):
                        self._fail(self.calls[number], index)
                    case End(number):
                        self._end(self.calls[number])

    def _instructions(self) -> list[Instruction]:
        if self._sizing:
            self._sizing.restore_pins()
            if self.crew.size != self._arranged_for:
                self._arrange()
        return self._scheduler.instructions()

    def _run(self, slot: int, call: Call, indices: list[int]) -> None:
        process = self.crew.invite(slot) if call.isolate else self.crew.residents[slot]
        process.call, call.has_started = call, True
        process.busy_since = monotonic()
        process.is_interrupted = process.has_timed_out = False
        process.is_crowded = bool(self._sizing and self._sizing.is_shared)
        serial = self._serials[process] = next(self._next_serial)
        batch = m.Batch(serial, call.number, indices, [call.payloads[i] for i in indices], self.crew.size)
        process.send(*([] if call.number in process.opened else [call.plan]), batch)
        process.opened.add(call.number)

    def _halt(self, slot: int, interrupt: bool) -> None:
        process = self.crew.guests.get(slot) or self.crew.residents.get(slot)
        if process is None or process.call is None or process.is_interrupted:
            return
        process.send(m.Halt(self._serials[process], interrupt))
        if interrupt:
            process.is_interrupted = True
            process.call.interrupted.add(slot)
            process.worker.interrupt()
            self.alarms.set(process, _GRACE, process.dismiss)

    def _time_out(self, process: Process) -> None:
        process.has_timed_out = True
        self._halt(process.slot, interrupt=True)

    def _give_up_on(self, process: Process) -> None:
        process.trouble = f"could not start within {_BOOT_PATIENCE} s"
        process.worker.kill()

    def _fail(self, call: Call, index: int) -> None:
        failure = call.attempts[index]
        call.failures.append(failure)
        call.fail(failure)
        if call.fail_fast and len(call.failures) == 1:
            self.alarms.set(call, _RANKS_GRACE, functools.partial(self.stop, call, None))

    def _end(self, call: Call) -> None:
        self.alarms.clear(call)
        is_setup = call.plan is not None and call.plan.stores is not None and not call.plan.returns_value
        for process in self.crew.processes:
            if call.number in process.opened:
                process.opened.remove(call.number)
                process.send(m.Close(call.number, undo=is_setup and call.outcome != "done"))
        self.calls.pop(call.number).end()  # only now: if the above raises, the engine ends what is listed
        if is_setup:
            for process in self.crew.residents.values():
                self.crew.catch_up(process)
        if self._sizing and not self.calls:
            self._sizing.rest()
