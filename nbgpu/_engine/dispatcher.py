"""Turns what workers do into the scheduler's events, and its instructions into messages. One thread only."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable

from nbgpu._engine import hints
from nbgpu._engine.alarms import Alarms
from nbgpu._engine.call import Call, Failure
from nbgpu._engine.crew import Crew
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.process import Outcomes, Process
from nbgpu._engine.site import Site
from nbgpu._engine.sizing import Sizing
from nbgpu._errors import add_note
from nbgpu._runtime import messages as m
from nbgpu._scheduler.scheduler import End, Fail, Run, Scheduler, Stop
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
        self.news: dict[str, None] = {}  # for the next call to show
        self._site = site
        self._lasting = lasting
        self._scheduler = Scheduler()
        self._sizing = Sizing(site, self.crew) if auto else None
        self._serials: dict[Process, int] = {}
        self._next_serial = itertools.count()

    # What the pool asks for.

    def submit(self, call: Call, indices: Iterable[int], growing: bool) -> None:
        self.calls[call.number] = call
        if self._sizing and call.policy.pins:
            self._sizing.hold(max(call.policy.pins.values()) + 1)
        self._scheduler.open(call.number, indices, call.policy, growing=growing)
        self.start_workers()
        self._tell_news()

    def extend(self, call: Call, indices: Iterable[int], growing: bool) -> None:
        self._scheduler.extend(call.number, indices, growing=growing)

    def stop(self, call: Call, outcome: str | None, error: BaseException | None = None) -> None:
        if call.number in self.calls:
            call.stopped_as, call.error = call.stopped_as or outcome, call.error or error
            self._scheduler.stop(call.number, interrupt=True)

    def restart(self, error: BaseException) -> None:
        for call in list(self.calls.values()):
            self.stop(call, "cancelled", error)
        for process in self.crew.processes:
            self._scheduler.withdraw(process.slot)
            process.dismiss()
        self._lasting.has_unreplayed_work = False  # the user knows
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
            case m.Remark(number, text, is_warning) if number in self.calls:
                self.calls[number].warnings.setdefault(text) if is_warning else _say(self.calls[number], text)
            case m.Prompt(number, text) if number in self.calls:
                self.calls[number].prompts.append((text, lambda line: process.send(m.Answer(line))))

    def on_report(self, process: Process, report: m.Report, outcomes: Outcomes) -> None:
        done = self._absorb(process, outcomes, report.seconds)
        if report.returned:
            self._scheduler.returned(process.slot, report.returned)
        if self._sizing and done and not self._needs_every_slot():
            self._sizing.observe(process, done, report.seconds, report.peak, self._scheduler.backlog())
            self._follow_sizing()
        if report.over and (report.broken or process.is_guest):
            process.dismiss()  # Its batch ends when it has gone, and its GPU memory with it.
        elif report.over:
            self._end_batch(process)
            self._offer(process.slot)

    def on_exit(self, process: Process, exit: Exit, outcomes: Outcomes) -> None:
        if call := process.call:
            self._absorb(process, outcomes, sum(seconds for _, seconds, _ in outcomes.successes))
            self._blame(process, call, exit)
            call.replaced.add(process.slot)
            self._end_batch(process)
        self.alarms.clear(process)
        was_shrinking = self.crew.is_shrinking
        error = self.crew.remove(process, exit)
        if not process.is_guest:
            self._scheduler.withdraw(process.slot)
            self._note_loss(process)
        if error is None:
            self.start_workers()
        for waiting in list(self.calls.values()) if error else ():
            self.stop(waiting, None, error)  # The next call tries again.
        for slot in list(self.crew.residents) if was_shrinking else [process.slot]:
            self._offer(slot)

    def _absorb(self, process: Process, outcomes: Outcomes, seconds: float) -> int:
        """A dead worker's journal may repeat what it had just reported."""
        call, slot, held = process.call, process.slot, self._scheduler.held(process.slot)
        if call is None or call is not outcomes.call:
            return 0
        if successes := [success for success in outcomes.successes if success[0] in held]:
            self._scheduler.succeeded(slot, [success[0] for success in successes], seconds)
            call.deliver(slot, successes)
            call.done += len(successes)
            call.note_span(slot, successes[0][0], len(successes), seconds, failed=False)
        for failure in outcomes.failures:
            self._failed(process, call, failure)
        for failure in outcomes.interruptions:
            if process.has_timed_out:
                self._failed(
                    process, call, failure._replace(error=hints.timeout(call.timeout, failure.error))
                )
            elif not process.is_interrupted:  # the user has quit the debugger
                self.stop(call, "cancelled")
        if call.error is not None:
            self._scheduler.stop(call.number, interrupt=False)
        return len(successes)

    def _failed(self, process: Process, call: Call, failure: Failure) -> None:
        call.note_span(process.slot, failure.position, 1, failure.seconds, failed=True)
        may_shrink = self._sizing and process.is_crowded and not self._needs_every_slot()
        if self._sizing and may_shrink and hints.is_out_of_gpu_memory(failure.error):
            self._sizing.ran_out_of_memory()
            self._scheduler.returned(process.slot, [failure.position])
            return self._follow_sizing()
        if hint := hints.hint(failure.error, self._site, process.slot, self.crew.processes):
            add_note(failure.error, hint)
            if not _shows_notes() and not call.attempts:
                _say(call, hint)
        call.attempts[failure.position] = failure
        self._scheduler.failed(process.slot, failure.position)

    def _blame(self, process: Process, call: Call, exit: Exit) -> None:
        running = exit.ticket[1] if exit.ticket and exit.ticket[0] == call.number else None
        error: BaseException = hints.death(process, exit)
        if process.has_timed_out:
            index = next(iter(self._scheduler.held(process.slot)), None)
            error = hints.timeout(call.timeout, None)
        elif process.is_dismissed or process.is_interrupted or (exit.node_lost and not call.policy.pins):
            index = None
        else:
            index = self._scheduler.culprit(process.slot, running)
        if index is not None:
            self._failed(process, call, Failure(index, error, process.slot, 0.0))

    def _end_batch(self, process: Process) -> None:
        process.call = None
        self._serials.pop(process, None)
        self.alarms.clear(process)
        self._scheduler.finished(process.slot)

    def _offer(self, slot: int) -> None:
        resident = self.crew.residents.get(slot)
        if resident is None or resident.call or slot in self.crew.guests:
            return
        if slot >= self.crew.size:
            self._scheduler.withdraw(slot)
            resident.dismiss()
        elif resident.is_ready and not self.crew.is_shrinking:  # wait for the memory of those that leave
            self._scheduler.ready(slot)

    def _follow_sizing(self) -> None:
        self.start_workers()
        for slot in list(self.crew.residents) if self.crew.is_shrinking else ():
            self._scheduler.withdraw(slot)
            self._offer(slot)

    def _needs_every_slot(self) -> bool:
        return bool(self._lasting.unreplayed) or any(call.policy.pins for call in self.calls.values())

    def _note_loss(self, process: Process) -> None:
        self._lasting.group = None
        if self._lasting.has_unreplayed_work and process.is_ready | process.is_dismissed:
            self.news[f"worker {process.slot} was replaced, without what %%gpu_all cells had done in it."] = (
                None
            )
            self._tell_news()

    def _tell_news(self) -> None:
        if self.calls and self.news:
            news, self.news = self.news, {}
            for text in news:
                _say(next(reversed(self.calls.values())), text)

    # What the scheduler and the alarms say.

    def advance(self) -> None:
        self.alarms.ring()
        while instructions := self._scheduler.instructions():
            for instruction in instructions:
                match instruction:
                    case Run(slot, number, indices):
                        self._run(slot, self.calls[number], indices)
                    case Stop(slot, interrupt):
                        self._halt(slot, interrupt)
                    case Fail(number, index):
                        self._fail(self.calls[number], index)
                    case End(number):
                        self._end(self.calls.pop(number))

    def _run(self, slot: int, call: Call, indices: list[int]) -> None:
        process = self.crew.invite(slot) if call.isolate else self.crew.residents[slot]
        process.call, call.has_started = call, True
        process.batches += 1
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
        call.end()
        for process in self.crew.residents.values() if is_setup else ():
            self.crew.catch_up(process)
        if self._sizing and not self.calls:
            self._sizing.rest()


def _say(call: Call, text: str) -> None:
    if text not in call.remarks:
        call.remarks.add(text)
        call.reporter.notice(text)


def _shows_notes() -> bool:
    ipython = sys.modules.get("IPython")
    return sys.version_info >= (3, 11) and (ipython is None or ipython.version_info >= (8, 14))
