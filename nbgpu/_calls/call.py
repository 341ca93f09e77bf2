"""A call as its caller has it: its description, what it shows, how it is waited for, and what it raises."""

from collections.abc import Callable, Sequence, Set
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

from nbgpu._calls import rows
from nbgpu._calls.options import Options
from nbgpu._calls.results import ResultList
from nbgpu._capture.work import Work
from nbgpu._display.formatting import counted
from nbgpu._display.reporter import Reporter
from nbgpu._display.views import Progress
from nbgpu._engine.call import PATIENCE, Call, Sink
from nbgpu._engine.engine import Engine
from nbgpu._engine.scheduler import Policy
from nbgpu._environment.seeds import Seed
from nbgpu._protocol.messages import Plan
from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util.errors import warn
from nbgpu._util.process import current_shell
from nbgpu._util.signals import interrupts_ignored

REFRESH = 0.1  # seconds
AFTER_INTERRUPT = 2.5  # seconds; by then a worker has obeyed, is obeying, or has been killed

_STILL_STOPPING = (
    f"an item is still handling the interrupt, or packing its value. It has {PATIENCE:g} s for that, and "
    "then its worker is killed. %gpu_pool restart ends it now."
)
OVERFLOW = (
    "The CUDA results would take more than a quarter of the GPU's free memory, so all of them are on the "
    "host. Choose with --to cpu or --to cuda."
)


@dataclass(frozen=True)
class Request:
    """What a call is to run, on which items, and how. `prepare` makes a call of it."""

    work: Work
    options: Options
    items: Sequence[Any] | None  # None where they are added while it runs
    seed: Seed | None
    noun: str = "item"  # what the display calls one: "item", "call" or "worker"
    workers: Sequence[int] | None = None  # the one worker for each item
    length: int | None = None  # of the items that are added, where that is known
    reads_data: bool = False  # as in `Outlook`
    yields: bool = False  # its values are handed over one by one, while the caller goes on
    is_live: bool = False  # the user's code makes the items that are added
    goes_on: bool = False  # a failure stops no other item: the caller decides what follows from it
    is_batched: bool = True  # quick items may go to a worker together
    fail_fast: bool = False  # its workers may be waiting for each other
    outlives_wait: bool = False  # its data is read after the caller has gone on, as a setup step's is
    lasting: Set[str] | None = None  # the workers' names that hide the notebook's; None for all
    stores: frozenset[str] | None = None  # this and the rest are as in `Plan`
    returns_names: bool = False
    returns_value: bool = True
    debug: bool = False

    @property
    def is_setup(self) -> bool:
        return self.stores is not None and not self.returns_value


class Snapshot(NamedTuple):
    """What was taken from the notebook for a request."""

    plan: Plan
    payloads: list[object]  # what a worker is sent for each item
    positions: Sequence[int]  # of the items that are to run
    lent: list[object]  # GPU memory that workers read in place
    definitions: list[object]  # the functions and classes that went by value


class CallHandle(Call):
    """A prepared call, with its output and progress under the cell that made it."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        snapshot: Snapshot,
        placement: ResultPlacement,
        sink: Sink,
        results: ResultList | None,
    ) -> None:
        has_panel = request.noun != "call" and not request.debug
        quiet, items = request.options["quiet"], request.items
        progress = self._progress if has_panel else None
        reporter = Reporter(
            progress,
            quiet=quiet,
            noun=request.noun,
            waiting_for=self._waiting_for,
            held_lines=self._held_lines,
        )
        payloads = {} if items is None else snapshot.payloads
        super().__init__(snapshot.plan, payloads, _policy(request), placement, sink, reporter)
        self.engine = engine
        self.options = request.options
        self.total = request.length if items is None else len(items)
        self.reused = len(items or ()) - len(snapshot.positions)
        self.driver: Callable[[], None] | None = None  # submits the call, feeds it and waits for it
        self.meanwhile: Callable[[], None] | None = None  # for the caller to do while the workers begin
        self.remark = ""  # for the summary, which is then shown however quick the call was
        self.lent, self.definitions = snapshot.lent, snapshot.definitions
        self._results = results
        self._cell = _running_cell()
        self._closed_at: float | None = None
        self._is_growing = items is None
        self._positions = snapshot.positions

    def submit(self) -> None:
        self.sink.begin(self)
        self.engine.submit(self, self._positions, growing=self._is_growing)
        meanwhile, self.meanwhile = self.meanwhile, None
        if meanwhile is not None:
            meanwhile()

    def run(self) -> None:
        """Submit the call, wait for its end, and raise its error if it has one."""
        driver, self.driver = self.driver, None
        if driver is None:
            self.attend(self.wait, first=self.submit)
        else:
            driver()
        self.close_output()
        self.warn()
        if (error := self.exception()) is not None:
            raise error

    def attend(self, until: Callable[[float], bool], first: Callable[[], None] = lambda: None) -> None:
        """Do `first`, and then show output and answer prompts until `until` says that the wait is over.

        `until` may block for the seconds that it is given. An interrupt or any error stops the call.
        """
        if not self.has_ended:
            self.engine.check_process()
        try:
            first()
            while not until(REFRESH):
                self.reporter.refresh()
                self._answer_prompts()
        except BaseException as error:
            outcome = "failed" if isinstance(error, Exception) else "cancelled"
            self.abort("interrupted" if isinstance(error, KeyboardInterrupt) else outcome)
            raise

    def abort(self, outcome: str, *, by_user: bool = False) -> None:
        """Stop the call. After the user's own stop, items that are saving their work may outlast this."""
        with interrupts_ignored():  # It is already as quick as it can be.
            if not (self.has_ended or self.is_output_closed):
                self.is_patient |= by_user or outcome == "interrupted"
                self.engine.stop(self, outcome)
                if not self.wait(AFTER_INTERRUPT) and self.is_patient:
                    if self.policy.pins:
                        self.engine.unsettled = self
                    self.reporter.notice(_STILL_STOPPING)
            if outcome == "failed" and not self.is_output_closed:  # The caller was still using its values.
                self.stopped_as = self.stopped_as or outcome
            self.close_output()

    def close_output(self) -> None:
        """Show the last of the output."""
        if not self.is_output_closed:
            self.is_output_closed, self._closed_at = True, monotonic()
            if self.options["keep_going"]:
                errors = {failure.position: failure.error for failure in self.failures}
                self.reporter.summarize_failures(errors, self.total or self.done + len(errors))
            self.reporter.close(self.outcome, has_news=bool(self.sink.tracker.histories or self.remark))
            if self._results is not None:
                self._results._before_shown = self.reporter.drop_table

    def show_panel(self) -> bool:
        """Draw its panel under the running cell. False outside a notebook."""
        return self.reporter.show_panel(self._progress, lambda: self.outcome)

    def take_warnings(self) -> list[str]:
        """The warnings that have not been shown. From now on they count as shown."""
        if self.placement.overflowed:
            self.placement.overflowed = False
            self.warnings.setdefault(OVERFLOW)
        fresh = [text for text in list(self.warnings) if text not in self.remarks]
        self.remarks.update(fresh)
        return fresh

    def warn(self) -> None:
        for text in self.take_warnings():
            warn(text)

    def exception(self) -> BaseException | None:
        """What the call is to raise, once it has ended."""
        if self.error is not None:
            return self.error
        if self.failures and not self.options["keep_going"]:
            # Where workers wait for each other, later failures follow from the first.
            if self.policy.fail_fast:
                return self.failures[0].error
            return min(self.failures, key=lambda failure: failure.position).error
        return CancelledError("The call was cancelled.") if self.stopped_as else None

    def _answer_prompts(self) -> None:
        while self.prompts:
            prompt, answer = self.prompts.popleft()
            self.reporter.refresh()
            answer(input(prompt))

    def _waiting_for(self) -> str:
        """Name the call that holds this one up, if any does."""
        ahead = [each for each in self._calls_ahead() if isinstance(each, CallHandle)]
        if self.reporter.noun == "call":  # Futures that were made together are meant to queue.
            ahead = [each for each in ahead if (each.reporter.noun, each._cell) != ("call", self._cell)]
        return min(ahead, key=lambda each: each.number)._description() if ahead else ""

    def _calls_ahead(self) -> set[Call]:
        """The calls that hold a worker to which this one is pinned, or that hold all workers between them."""
        holders = {process.slot: process.call for process in self.engine.workers.processes}
        if self.has_ended:
            return set()
        if self.policy.pins is None:
            needed = set(holders) if all(holders.values()) and self not in holders.values() else set()
        else:
            needed = set(self.policy.pins.values()) - {span.worker for span in self.spans}
        return {other for other in map(holders.get, needed) if other is not None and other is not self}

    def _description(self) -> str:
        """This call as the user knows it, for another that waits for it."""
        name = "background job" if self.options["background"] else "call"
        text = f"an earlier {name}" if self._cell is None else f"the {name} of cell [{self._cell}]"
        if self.total is None or self.reporter.noun == "call":
            return text
        return (
            f"{text} ({self.done + len(self.failures):,} of {counted(self.total, self.reporter.noun)} ended)"
        )

    def _progress(self) -> Progress:
        seconds, workers = (self._closed_at or monotonic()) - self.began, self.engine.workers.status()
        progress = Progress(
            self.total, self.done, len(self.failures), self.reused, seconds, workers, list(self.spans)
        )
        results = self._results
        if results is not None and results._is_intact:
            states = (rows.status(results, each) for each in list(self.cancelled) if each < len(results))
            result_rows, cancelled = (
                rows.result_rows(results, self._running()),
                list(states).count("cancelled"),
            )
            progress = replace(progress, result_rows=result_rows, cancelled=cancelled)
        return replace(progress, advice=self.remark or None) if self.has_ended else progress

    def _held_lines(self) -> list[str]:
        return self.holder.latest_lines(self._running()) if self.holder else []

    def _running(self) -> rows.Running:
        busy = ((each, each.worker.item_id) for each in self.engine.workers.processes if each.call is self)
        return {
            item_id[1]: (process.slot, monotonic() - process.busy_since)
            for process, item_id in busy
            if item_id and item_id[0] == self.number
        }


def _running_cell() -> int | None:
    """The number in the prompt of the cell that is running."""
    result = getattr(getattr(current_shell(), "displayhook", None), "exec_result", None)
    return getattr(result, "execution_count", None)


def _policy(request: Request) -> Policy:
    options, workers = request.options, request.workers
    one_by_one = options["timeout"] is not None or options["isolate"] or options["checkpoint"] is not None
    # `imap` needs the items before a failed one, and every worker is to run a broadcast.
    goes_on = request.goes_on or request.yields or workers is not None
    return Policy(
        options["retries"],
        keep_going=options["keep_going"] or goes_on,
        batched=request.is_batched and not one_by_one and workers is None,
        pins=None if workers is None else dict(enumerate(workers)),
        timeout=options["timeout"],
        isolate=options["isolate"],
        fail_fast=request.fail_fast,
        is_barrier=request.is_setup,
    )
