"""One worker process as the engine sees it.

A handle is the worker's `Listener`, so its `on_...` methods run in a thread that reads that worker. They do
the slow work there, such as unpickling results, so that one large result does not hold up the engine. Output
and metrics go straight to the call's reporter and tracker, which any thread may use. All else is posted to
the engine's thread.
"""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from nbgpu._backends.interface import Backend, Exit
from nbgpu._display import log_records
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._protocol import messages as m
from nbgpu._protocol.logged import Logged
from nbgpu._protocol.messages import ItemId
from nbgpu._transfer.pickling.exceptions import unpack_error
from nbgpu._util.errors import Error, TransferError, type_and_text
from nbgpu._util.frames import trimmed
from nbgpu._util.log_handlers import is_console


class Outcomes(NamedTuple):
    """The unpickled outcomes of one report or journal. `call` is None if there are none, or it has ended."""

    call: Call | None
    successes: list[Success]
    failures: list[Failure]
    interruptions: list[Failure]


class Supervisor(Protocol):
    """What others need of the `Dispatcher`. The `on_...` methods are only ever passed to `post`."""

    calls: dict[int, Call]

    def post(self, handler: Callable[..., None], *args: object) -> None:
        """Have the engine's thread call this."""

    def start_workers(self) -> None: ...

    def on_report(self, process: "WorkerHandle", report: m.Report, outcomes: Outcomes) -> None: ...

    def on_message(self, process: "WorkerHandle", message: object) -> None: ...

    def on_exit(self, process: "WorkerHandle", exit: Exit, outcomes: Outcomes) -> None: ...


class WorkerHandle:
    """Starts one worker, receives its events, and holds what the engine knows of it.

    With `is_isolated` it is a process for a single item of `isolate`, which runs in place of the slot's own
    worker.
    """

    def __init__(
        self, supervisor: Supervisor, backend: Backend, slot: int, *, is_isolated: bool, with_imports: bool
    ) -> None:
        self.slot = slot
        self.is_isolated = is_isolated
        self.is_ready = self.has_run_items = False
        self.busy_since = 0.0  # when it was given its batch, or last reported an item of it
        self.is_terminated = False  # nbgpu is ending it, so its death is no item's fault
        self.start_error = ""  # why it will not become ready
        self.steps: set[int] = set()  # the setup calls that it has run, or has been sent
        self.opened: set[int] = set()  # the calls whose plans it has been sent
        self.call: Call | None = None  # of the batch that it is running
        self.serial = -1  # of that batch
        self.reports_read = self.reports_handled = 0  # by the thread that reads it, and by the engine's
        self.is_interrupted = self.has_timed_out = False
        self.shares_gpu = False  # the pool has had added workers during its batch
        self.has_imports = False  # it has begun with the notebook's libraries
        self.threads: dict[str, str] | None = None  # the latest `Threads` that it was sent
        self._printed: tuple[ItemId | None, int] = None, 0  # the last item that printed, and its characters
        self._entries_read = 0  # of `nbgpu.log`
        self._supervisor = supervisor
        self.worker = backend.start(slot, self, with_imports=with_imports)

    def send(self, *messages: object) -> None:
        self.worker.send(messages)

    def answer(self, serial: int, content: object) -> None:
        self.send(m.Answer(serial, content))

    def terminate(self) -> None:
        """Kill it. Its exit is still reported, but no item is blamed for that."""
        self.is_terminated, self.is_ready = True, False
        self.worker.kill()

    def dismiss(self) -> None:
        """Ask it to run its exit handlers, and end."""
        self.is_terminated, self.is_ready = True, False
        self.send(m.Finish())

    def on_message(self, message: object) -> None:
        supervisor = self._supervisor
        if isinstance(message, m.Report):
            self.reports_read += 1
            outcomes = self._unpack(message.outcomes)
            message.outcomes = []
            supervisor.post(supervisor.on_report, self, message, outcomes)
        elif isinstance(message, m.Rich | m.Mark):
            call = self._call_of(message.item_id)
            if call and call.holder and message.item_id:
                call.holder.take_message(message.item_id[1], message)
            elif call and isinstance(message, m.Rich):
                call.reporter.rich(self.slot, _item(message.item_id), message.kind, message.content)
        elif isinstance(message, m.Metrics):
            self._add_metrics([message])
        elif isinstance(message, Logged):
            self._log(message)
        else:
            supervisor.post(supervisor.on_message, self, message)

    def on_output(self, stream: str, text: str, item_id: ItemId | None) -> None:
        self._printed = item_id, self._printed_under(item_id) + len(text)
        if call := self._call_of(item_id):
            call.note_text(self.slot, _item(item_id), stream, text)

    def on_exit(self, exit: Exit) -> None:
        """Recover the outcomes and metrics in the dead worker's journal, and post its end."""
        if exit.item_id:  # What earlier items printed would only mislead.
            earlier = max(len(exit.output) - self._printed_under(exit.item_id), 0)
            exit = dataclasses.replace(exit, output=exit.output[earlier:])
        outcomes = Outcomes(None, [], [], [])
        try:
            records = list(map(pickle.loads, exit.journal))
            self._add_metrics(each for each in records if isinstance(each, m.Metrics))
            if exit.item_id and (call := self._call_of(exit.item_id)):
                call.sink.tracker.save_text(exit.item_id[1])
            outcomes = self._unpack(each for each in records if not isinstance(each, m.Metrics))
        finally:  # A stray write in C code may have spoilt the journal. The call must still hear of the end.
            self._supervisor.post(self._supervisor.on_exit, self, exit, outcomes)

    def _add_metrics(self, messages: Iterable[m.Metrics]) -> None:
        """Give the trackers the entries that are new. A journal may repeat some that were sent."""
        fresh = []
        for first, entries in messages:
            fresh += entries[max(self._entries_read - first, 0) :]
            self._entries_read = max(self._entries_read, first + len(entries))
        for (number, index, attempt), group in itertools.groupby(fresh, key=lambda fields: fields[:3]):
            if call := self._supervisor.calls.get(number):
                call.sink.tracker.add_entries(index, attempt, [entry for *_, entry in group if entry])

    def _log(self, message: Logged) -> None:
        """Pass a log record to the notebook's handlers."""
        record = message.record()
        handlers = log_records.handlers_for(record, message.loggers)
        others = [each for each in handlers if not is_console(each)]
        if (call := self._call_of(message.item_id)) is None:
            return log_records.hand_over(record, others)
        for handler in filter(is_console, handlers):  # What it would print is the item's output.
            if line := log_records.as_printed(record, handler):
                call.note_text(self.slot, _item(message.item_id), *line)
        if others and call.holder and message.item_id:
            call.holder.take_message(message.item_id[1], message)
        else:
            call.reporter.log(record, others)

    def _printed_under(self, item_id: ItemId | None) -> int:
        """How many characters the worker has printed during that item, if it was the last to print."""
        return self._printed[1] if self._printed[0] == item_id else 0

    def _call_of(self, item_id: ItemId | None) -> Call | None:
        return self._supervisor.calls.get(item_id[0]) if item_id else self.call

    def _unpack(self, reported: Iterable[tuple[Any, ...]]) -> Outcomes:
        """Unpickle reported outcomes. A value that cannot be unpickled becomes its item's failure."""
        call, successes, failures, interruptions = Outcomes(None, [], [], [])
        for number, index, seconds, kind, content in reported:
            call = call or self._supervisor.calls.get(number)
            if call is not None and call.sink.tracker.store:
                call.sink.tracker.save_text(index)
            if kind >= m.ERROR:
                failure = Failure(index, unpack_error(content), self.slot, seconds)
                (failures if kind == m.ERROR else interruptions).append(failure)
                continue
            try:
                value = content if kind == m.VALUE or call is None else call.placement.open(index, content)
            except BaseException as error:
                failures.append(Failure(index, _unreadable(error), self.slot, seconds))
                continue
            finally:
                if kind == m.PAYLOAD and content.is_lent:
                    self.send(m.Received())
            if call is not None:
                call.opened(index, value)
                successes.append((index, seconds, value))
        return Outcomes(call, successes, failures, interruptions)


def _item(item_id: ItemId | None) -> int | None:
    return item_id[1] if item_id else None


def _unreadable(cause: BaseException) -> Error:
    advice = "Return plain data, or only the parts that you need."
    text = type_and_text(cause)
    if "out of memory" in text:
        advice = "Use --to cpu to receive it on the host."
    error = TransferError(f"The item's result cannot be rebuilt in the notebook: {text}\n{advice}")
    error.__cause__ = BaseException.with_traceback(cause, trimmed(cause.__traceback__))
    return error
