"""Joins the scheduler to the workers: turns what workers do into events, and instructions into messages.

Only the engine's thread runs this code. It calls one handler for each thing that was posted, either a request
of the pool (`submit`, `stop` ...) or an event of a worker (`on_report`, `on_exit` ...). A handler tells the
scheduler what has happened, and starts no batch itself. After each one the thread calls `advance`, which
carries out what the scheduler has decided.

Nothing here may wait for a worker, since all of the pool's calls would wait too.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from time import monotonic

from nbgpu._backends.interface import Backend, Exit
from nbgpu._engine.autoscaler import Autoscaler, Growth
from nbgpu._engine.call import Call
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.outcomes import OutcomeHandler
from nbgpu._engine.outlook import Outlook
from nbgpu._engine.scheduler import Drop, End, Fail, Instruction, Run, Scheduler, Stop
from nbgpu._engine.stopping import Stopper
from nbgpu._engine.timers import Timers
from nbgpu._engine.verification import Verification
from nbgpu._engine.worker_handle import Outcomes, WorkerHandle
from nbgpu._engine.worker_set import WorkerSet
from nbgpu._environment.modules import history
from nbgpu._environment.patches import patches
from nbgpu._protocol import messages as m
from nbgpu._transfer.pickling.exceptions import pack_error
from nbgpu._util.errors import Error, type_and_text

_RANKS_GRACE = 1.0  # seconds for the other ranks to fail, or finish, by themselves
_BOOT_TIMEOUT = 300


class Dispatcher:
    """The state of a pool: its open calls, its workers, and the scheduler that matches them.

    `post(handler, *args)` has the engine's thread call a handler. `growth` says when workers are added.
    """

    def __init__(
        self, backend: Backend, lasting: Lasting, post: Callable[..., None], *, growth: Growth
    ) -> None:
        self.post = post
        self.calls: dict[int, Call] = {}
        self.workers = WorkerSet(self, backend, lasting)
        self.timers = Timers()
        self._notices: dict[str, None] = {}  # an ordered set of lines, for the next call to show
        self._lasting = lasting
        self._scheduler = Scheduler()
        self._autoscaler = None
        if growth is not Growth.NEVER:
            self._autoscaler = Autoscaler(
                growth, self, backend, self.workers, lasting, self._scheduler, self.timers
            )
        self._outcomes = OutcomeHandler(self._scheduler, backend, self.workers, self._autoscaler)
        self._verification = Verification(self._end)
        self._arranged_for = self._arrangement
        self._stopper = Stopper(self.timers, self._tell, is_local=backend.is_local)
        self._next_serial = itertools.count()

    # What the pool asks for.

    def expect(self, outlook: Outlook) -> None:
        if self._autoscaler:
            self._autoscaler.expect(outlook)

    def submit(self, call: Call, indices: Iterable[int], growing: bool) -> None:
        """Open a call with these items. If it is `growing`, `extend` will bring more."""
        if call.has_ended:
            return
        self.calls[call.number] = call
        if call.plan is not None:
            self.workers.watch_segments(call.plan)
        if call.policy.is_barrier:
            self._protect_growing_calls(call)
        self._scheduler.open(call.number, indices, call.policy, growing=growing)
        if self._autoscaler:
            self._autoscaler.admit(call)
        self.workers.try_again()
        self.start_workers()
        self._show_notices()

    def _protect_growing_calls(self, setup: Call) -> None:
        """Keep a setup step from changing the lasting names that older, growing calls read.

        A setup step waits for the calls before it. It cannot wait for one that is growing, as an `imap` is,
        since the caller that would read on is waiting for the step. So the workers keep the old names for
        such a call. That does not help against a change inside a lasting object, of which the user is warned.
        """
        assert setup.plan is not None
        reads = {n: plan.lasting_read for n in self._scheduler.growing() if (plan := self.calls[n].plan)}
        if readers := [number for number, names in reads.items() if names]:
            self.workers.keep_names(setup.number, readers)
        if shared := self._lasting.objects(setup.plan.lasting_read) & set().union(*reads.values()):
            text = (
                f"An imap that uses `{min(shared)}` has not been read to its end, so its remaining items "
                "see what this setup step changes in that object. Finish or close it first."
            )
            setup.warnings.setdefault(text)

    def extend(self, call: Call, indices: Iterable[int], growing: bool) -> None:
        self._scheduler.extend(call.number, indices, growing=growing)

    def stop(self, call: Call, outcome: str | None, error: BaseException | None = None) -> None:
        """Interrupt a call's items, and start no more. The first `outcome` and `error` given stand."""
        if call.has_ended:
            return
        call.stopped_as, call.error = call.stopped_as or outcome, call.error or error
        if call.number in self.calls:
            self._scheduler.stop(call.number, interrupt=True)
            self._verification.give_up(call)
        else:  # An interrupt came before it was submitted.
            call.end()

    def drain(self, call: Call) -> None:
        """Let a call's running items finish, and start no more."""
        self._scheduler.stop(call.number, interrupt=False)

    def cancel(self, call: Call, index: int) -> None:
        """Give up one item, whether it is waiting or running."""
        call.cancelled.add(index)
        self._scheduler.cancel(call.number, index)
        for process in self.workers.processes:
            if process.call is call and index in self._scheduler.held(process.slot):
                self._stopper.watch_cancelled(process, (call.number, index))

    def run_again(self, call: Call, index: int) -> None:
        self._scheduler.unpark(call.number, index)

    def settle(self) -> None:
        """Replace the workers that began with the notebook's imports, as a setup cell must precede those."""
        self.workers.are_bare = True
        if self._autoscaler:
            self._autoscaler.settle()
        self._arrange()

    def end_added_workers(self) -> None:
        if self._autoscaler:
            self._autoscaler.kill_from(0)

    def restart(self, error: BaseException) -> None:
        """End every call with `error`, and replace every worker."""
        for call in list(self.calls.values()):
            self.stop(call, "cancelled", error)
        for process in self.workers.processes:
            self._scheduler.withdraw(process.slot)
            if process.is_ready and process.call is None:
                self._stopper.dismiss(process)
            else:
                process.terminate()
        self._lasting.start_over()
        self.workers.warm_up, self.workers.are_bare = None, False
        if self._autoscaler:
            self._autoscaler.start_over()
        self.workers.try_again()
        self.start_workers()

    def start_workers(self) -> None:
        """Fill the empty slots, and give each new worker a deadline for its start."""
        for process in self.workers.fill():
            self.timers.set(process, _BOOT_TIMEOUT, functools.partial(self._fail_start, process))

    # What workers do.

    def on_message(self, process: WorkerHandle, message: object) -> None:
        """Handle a worker's message that is neither a report nor output."""
        match message:
            case m.Booted() if process.call is None:
                self.timers.clear(process)
            case m.Ready(has_imports):
                process.has_imports = has_imports
                self.workers.mark_ready(process)
                self._offer(process.slot)
            case m.Verified(number):
                self._verification.answered(process, number)
            case m.SetupFailed(text):
                process.start_error = f"could not replay the setup:\n{text.rstrip()}"
            case m.Started() | m.Returned() | m.Obeying():
                self._stopper.on_message(process, message)
            case m.Bound() if message.call in self.calls:
                self.calls[message.call].bound[process.slot] = message
                process.steps.add(message.call)
            case m.Notice(number, text, is_warning=True) if number in self.calls:
                self.calls[number].warnings.setdefault(text)
            case m.Notice(number, text) if number in self.calls:
                self.calls[number].say(text)
            case m.Ask(serial, number, question):
                reply = functools.partial(self.post, process.answer, serial)
                _pass_on(self.calls.get(number), question, reply)

    def on_report(self, process: WorkerHandle, report: m.Report, outcomes: Outcomes) -> None:
        """Record what a worker has reported. If its batch is over, free it or end it."""
        process.reports_handled += 1
        done = self._outcomes.record(process, outcomes, report.seconds)
        if report.handed_back:
            self._scheduler.handed_back(process.slot, report.handed_back)
        if self._autoscaler and done:
            self._autoscaler.observe(process, done, report)
        if report.over and report.broken:
            process.terminate()  # Its batch ends when it has gone, and its GPU memory with it.
        elif report.over and process.is_isolated:
            process.has_timed_out = False
            self._stopper.dismiss(process)
        elif report.over:
            self._end_batch(process)
            self._offer(process.slot)

    def on_exit(self, process: WorkerHandle, exit: Exit, outcomes: Outcomes) -> None:
        """Handle a worker's end: record the `outcomes` from its journal, blame an item, and replace it."""
        if call := process.call:
            self._outcomes.record(process, outcomes, sum(seconds for _, seconds, _ in outcomes.successes))
            self._outcomes.blame(process, call, exit)
            call.replaced.add(process.slot)
            self._end_batch(process)
        self.timers.clear(process)
        error = self.workers.remove(process, exit)
        self._verification.lose(process)
        if not process.is_isolated:
            self._scheduler.withdraw(process.slot)
            self._note_loss(process)
        if process.is_ready and not self.calls:
            self.workers.count_idle_death(process.slot)
        if error and not (self._autoscaler and self._autoscaler.give_up_slot(process.slot)):
            others_go_on = exit.node_lost and self.workers.residents
            for waiting in list(self.calls.values()):
                if not others_go_on or process.slot in (waiting.policy.pins or {}).values():
                    self.stop(waiting, None, error)  # The next call tries again.
        self._arrange()

    def _end_batch(self, process: WorkerHandle) -> None:
        process.call = None
        self.timers.clear(process)
        self._scheduler.finished(process.slot)

    def _offer(self, slot: int) -> None:
        """Tell the scheduler whether a slot's idle worker can take a batch. End it if the pool has shrunk."""
        resident = self.workers.residents.get(slot)
        if resident is None or resident.call or slot in self.workers.isolated:
            return
        workers, is_unwanted = self.workers, self.workers.is_unwanted(resident)
        if resident.is_ready and slot < workers.size and not (is_unwanted or workers.is_making_room):
            self._scheduler.ready(slot)
            return
        self._scheduler.withdraw(slot)
        if is_unwanted and resident.is_ready:
            self._stopper.dismiss(resident)
        elif is_unwanted and not resident.is_terminated:
            resident.terminate()

    @property
    def _arrangement(self) -> object:
        return self.workers.size, self.workers.kept, self.workers.is_making_room

    def _arrange(self) -> None:
        """Start, offer or end workers, after a change of the workers or of their number."""
        self._arranged_for = self._arrangement
        self.start_workers()
        for slot in list(self.workers.residents):
            self._offer(slot)

    def _note_loss(self, process: WorkerHandle) -> None:
        """Break up a dead worker's process group, and tell the user of the state that has died with it."""
        self._lasting.group = None
        self.workers.end_groups(frozenset([process.slot]))
        had_worked = process.is_ready or process.is_terminated
        if self._lasting.has_unreplayed_work and had_worked and process.slot < self.workers.size:
            self._tell(f"worker {process.slot} was replaced, without what %%gpu_all cells had done in it.")
        if self._lasting.built_up and process.has_run_items:
            names = ", ".join(f"`{name}`" for name in sorted(self._lasting.built_up))
            self._tell(f"worker {process.slot} has ended, and with it what its items had added to {names}.")

    def _tell(self, text: str) -> None:
        """Show a line under the latest call that still shows output, or else under the next one."""
        self._notices[text] = None
        self._show_notices()

    def _show_notices(self) -> None:
        shown = (call for call in reversed(self.calls.values()) if not call.is_output_closed)
        if self._notices and (latest := next(shown, None)):
            notices, self._notices = self._notices, {}
            for text in notices:
                latest.say(text, is_routine=False)

    # What the scheduler and the timers say.

    def advance(self) -> None:
        """Run the timers that are due, and carry out the scheduler's instructions until it has no more."""
        self.timers.run_due()
        while instructions := self._instructions():
            for instruction in instructions:
                match instruction:
                    case Run(slot, number, indices):
                        self._run(slot, self.calls[number], indices)
                    case Stop(slot, interrupt):
                        if process := self.workers.isolated.get(slot) or self.workers.residents.get(slot):
                            self._stopper.halt(process, interrupt)
                    case Fail(number, index):
                        self._fail(self.calls[number], index)
                    case Drop(number, index):
                        self.calls[number].sink.dropped(index)
                    case End(number):
                        self._finish(self.calls[number])

    def _instructions(self) -> list[Instruction]:
        if self._autoscaler:
            self._autoscaler.restore_pins()
            if self._arrangement != self._arranged_for:
                self._arrange()
        return self._scheduler.instructions()

    def _run(self, slot: int, call: Call, indices: list[int]) -> None:
        """Send a batch to a slot's worker, behind the call's plan if the worker lacks that."""
        process = self.workers.start_isolated(slot) if call.policy.isolate else self.workers.residents[slot]
        process.call, call.has_started = call, True
        process.has_run_items |= call.policy.pins is None
        process.busy_since = monotonic()
        process.is_interrupted = process.has_timed_out = False
        if self._autoscaler:
            self._autoscaler.before_batch(process)
        self._verification.before_batch(process, call)
        serial = process.serial = next(self._next_serial)
        items = [call.payloads[index] for index in indices]
        known = call.sink.tracker.known_attempts(indices)
        batch = m.Batch(serial, call.number, indices, items, self.workers.size, call.last, known)
        process.send(*([] if call.number in process.opened else [call.plan]), batch)
        process.opened.add(call.number)
        if call.policy.timeout:
            self._stopper.on_batch(process, call.policy.timeout)

    def _fail_start(self, process: WorkerHandle) -> None:
        process.start_error = f"could not start within {_BOOT_TIMEOUT} s"
        process.worker.kill()

    def _fail(self, call: Call, index: int) -> None:
        """Deliver an item's final failure. Other ranks may wait for that one, so they are stopped soon."""
        failure = call.attempts[index]
        call.failures.append(failure)
        call.sink.fail(call, failure)
        if call.policy.fail_fast and len(call.failures) == 1:
            self.timers.set(call, _RANKS_GRACE, functools.partial(self.stop, call, None))

    def _finish(self, call: Call) -> None:
        """Have a call that has no more items end, once its workers have answered what they must."""
        holding = self._autoscaler.holding_much(call) if self._autoscaler and len(self.calls) == 1 else ()
        self._verification.finish(call, holding)

    def _end(self, call: Call) -> None:
        """Close a call in the workers, and wake its caller. Any that missed a setup step replay it."""
        self.timers.clear(call)
        is_setup = call.policy.is_barrier
        for process in self.workers.processes:
            if call.number in process.opened:
                process.opened.remove(call.number)
                process.send(m.Close(call.number, undo=is_setup and call.outcome != "done"))
        self.calls.pop(call.number).end()  # Last, so that the engine ends it if a send raises.
        self.workers.release_names(call.number)
        for process in self.workers.residents.values() if is_setup else ():
            self.workers.catch_up(process)
            if call.has_spoilt_workers and process.is_ready and process.call is None:
                self._scheduler.withdraw(process.slot)
                self._stopper.dismiss(process)
        if self._autoscaler and not self.calls:
            self._autoscaler.rest()


def _effects(question: m.NeedEffects) -> object:
    try:
        return patches.notebooks.effects(history.notebooks, question.modules)
    except Exception as error:
        return type_and_text(error)


def _pass_on(call: Call | None, question: m.Question, reply: Callable[[object], None]) -> None:
    """Hand a worker's question to a thread that can answer it, since that may run the user's code.

    `call` is None in the replay of a setup step, and once the call has ended.
    """
    if isinstance(question, m.Need):
        name, supply = question.name, call.supply if call else None
        if supply is None:
            return reply(f"The notebook's `{name}` is not known to this setup.")
        threading.Thread(
            target=lambda: reply(supply(name)), name=f"nbgpu-packing-{name}", daemon=True
        ).start()
    elif isinstance(question, m.NeedEffects):
        threading.Thread(target=lambda: reply(_effects(question)), name="nbgpu-search", daemon=True).start()
    elif isinstance(question, m.Prompt):
        if call is not None:
            call.prompts.append((question.text, reply))
    elif call is None or not call.sink.take_question(question, reply):
        reply(pack_error(Error("The search that this trial or study belongs to has ended.")))
