"""An Optuna search. The study is used only here, in the caller's thread, so any storage serves.

Items are bare indices. A trial is created when a worker begins its item, so its sampler knows all that
have finished, and none waits in the study as running.
"""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, NamedTuple

import optuna
from optuna.trial import TrialState

from nbgpu._calls import background
from nbgpu._calls.call import Request
from nbgpu._calls.options import Options
from nbgpu._calls.prepare import ResultSink, prepare
from nbgpu._calls.results import INTERRUPTED, PRUNED, ResultList, failed, remember
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._capture.work import Work
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._environment.seeds import choose_seed
from nbgpu._protocol.messages import BeginTrial, Question, UseStudy
from nbgpu._transfer.deserializer import unpack
from nbgpu._transfer.exceptions import PackedError, pack_error
from nbgpu._transfer.serializer import pack
from nbgpu._util.errors import Error
from nbgpu._util.signals import interrupt_deferred, interrupts_ignored
from nbgpu._worker.remote_trial import RemoteStudy

_AHEAD = 256  # indices in the queue, from which `--per-gpu auto` sees that there is work

Reply = Callable[[object], None]


class Limits(NamedTuple):
    trials: int | None
    seconds: float | None
    catch: tuple[type[BaseException], ...]


class _Asked(NamedTuple):
    question: Question
    reply: Reply


class _Finished(NamedTuple):
    worker: int
    success: Success


class _EventSink(ResultSink):
    """Passes questions and outcomes on to the caller's thread, in the order in which they came."""

    def __init__(self, results: ResultList) -> None:
        super().__init__(results)
        self.events: SimpleQueue[_Asked | _Finished | Failure | None] = SimpleQueue()
        self._is_heard = True
        self._lock = threading.Lock()

    def stop_listening(self) -> None:
        with self._lock:
            self._is_heard = False

    def take_question(self, question: Question, reply: Reply) -> bool:
        with self._lock:
            if self._is_heard:
                self.events.put(_Asked(question, reply))
            return self._is_heard

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        for success in successes:
            self.events.put(_Finished(worker, success))

    def fail(self, call: Call, failure: Failure) -> None:
        self.events.put(failure)

    def conclude(self, call: Call) -> None:
        self.events.put(None)


class Search:
    """One run of `nbgpu.optimize`. `results` gets a slot for each trial."""

    def __init__(
        self,
        pool: WorkerPool,
        study: optuna.Study,
        work: Work,
        limits: Limits,
        callbacks: Sequence[Callable[[Any, Any], object]],
        options: Options,
        results: ResultList,
    ) -> None:
        self._study, self._callbacks, self._results = study, callbacks, results
        self._most = math.inf if limits.trials is None else limits.trials
        self._seconds = math.inf if limits.seconds is None else limits.seconds
        self._began: float | None = None  # the first trial, so that the workers' start does not count
        self._catch = (BaseException,) if options["keep_going"] else limits.catch
        self._sink = _EventSink(results)
        self._running: dict[int, optuna.Trial] = {}
        self._labels: list[dict[str, Any]] = []
        self._queued = 0
        self._is_ending = False
        self._error: BaseException | None = None
        results._labels, results._style, results._seed = (
            self._labels,
            work.style,
            choose_seed(options["seed"]),
        )
        with _sent_as_stand_in(study):
            self._call = prepare(pool.engine(), Request(work, options, None, results._seed), self._sink)
        self._call.total, self._call.late = limits.trials, None
        remember(results)

    def run(self) -> None:
        call = self._call
        with _optimizing(self._study):
            try:
                with background.showing(call):
                    call.attend(self._advance, first=call.submit)
            finally:
                with interrupts_ignored():
                    self._conclude()
        call.warn()
        for error in (call.error, self._error, call.exception() if call.stopped_as else None):
            if error is not None:
                raise error

    def _advance(self, seconds: float) -> bool:
        """Handle the next event. Say whether it was the last."""
        if self._may_go_on():
            self._queue_more()
        try:
            event = self._sink.events.get(timeout=seconds)
        except Empty:
            return False
        if event is None:
            self._call.wait_for_end()
        elif isinstance(event, _Asked):
            self._answer(*event)
        elif (trial := self._tell(event)) and not (isinstance(event, Failure) and event.error is self._error):
            for callback in self._callbacks:
                callback(self._study, copy.deepcopy(trial))
        return event is None

    def _may_go_on(self) -> bool:
        spent = 0 if self._began is None else monotonic() - self._began
        is_over = self._study._stop_flag or self._error is not None or spent >= self._seconds
        if not self._is_ending and (is_over or not self._most):
            self._is_ending = True
            self._call.engine.drain(self._call)
        return not self._is_ending

    def _queue_more(self) -> None:
        count = int(min(self._most, len(self._results) + _AHEAD))
        if count > self._queued and (payloads := self._call.payloads) is not None:
            fresh, self._queued = range(self._queued, count), count
            payloads.update(dict.fromkeys(fresh))
            self._call.engine.extend(self._call, fresh, growing=count < self._most)

    def _answer(self, question: Question, reply: Reply) -> None:
        answer: object = None
        try:
            if isinstance(question, UseStudy):
                try:
                    answer = pack(self._use(question))
                except Exception as error:  # It is the objective's to handle.
                    answer = pack_error(error)
            elif isinstance(question, BeginTrial) and self._begin(question.position):
                answer = pack(None)
        finally:
            reply(_refusal() if answer is None else answer)

    def _begin(self, index: int) -> bool:
        """Create the trial of an item, after those of earlier ones: other workers are about to begin them."""
        if index >= len(self._results) and not self._may_go_on():
            self._call.cancelled.add(index)
            return False
        self._began = self._began or monotonic()
        while len(self._results) <= index:
            with interrupt_deferred():
                trial = self._running[len(self._results)] = self._study.ask()
                self._labels.append({"trial": trial.number})
                self._results._grow()
        return True

    def _use(self, use: UseStudy) -> object:
        index, name, arguments = use
        if index is not None and index not in self._running:
            raise Error("This trial has ended. Use the one that the objective was given.")
        value = getattr(self._study if index is None else self._running[index], name)
        if arguments is None:
            return value
        args, keywords = unpack(arguments)
        value = value(*args, **keywords)
        if index is not None and name.startswith("suggest_"):
            self._labels[index] = self._labels[index] | self._running[index].params
        return args[1].index(value) if name == "suggest_categorical" else value

    def _tell(self, event: _Finished | Failure) -> optuna.trial.FrozenTrial | None:
        """Give the study, and the results, the outcome of a trial."""
        results, outcome = self._results, dict[str, Any]()
        if isinstance(event, Failure):
            index, error, worker, seconds = event
            if self._error is None and not isinstance(error, self._catch):
                self._error = error
            if index >= len(results):  # Its worker has failed before it could ask for a trial.
                self._error = error if self._error is None else self._error
                return None
            self._call.announce(event, self._labels[index])
            results._errors[index], value = error, failed(error)
            outcome["state"] = TrialState.FAIL
        else:
            worker, (index, seconds, (is_pruned, value)) = event
            value = PRUNED if is_pruned else value
            outcome = {"state": TrialState.PRUNED} if is_pruned else {"values": value}
        with interrupt_deferred():
            (self._call.payloads or {}).pop(index, None)
            results._put(index, value, worker, seconds)
            return self._study.tell(self._running.pop(index), **outcome)

    def _conclude(self) -> None:
        """Tell the study of all that has finished, and fail the trials that were cut short."""
        self._sink.stop_listening()
        while not self._sink.events.empty():
            if isinstance(event := self._sink.events.get(), _Asked):
                event.reply(_refusal())
            elif event is not None:
                self._tell(event)
        for index, trial in self._running.items():
            self._results._put(index, INTERRUPTED, None, None)
            self._study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
        self._results._listed = list(self._labels)
        if self._error is None and not self._call.stopped_as:
            self._call.total = len(self._results)
        self._call.close_output()


def _refusal() -> PackedError:
    return pack_error(Error("The search has ended."))


@contextlib.contextmanager
def _sent_as_stand_in(study: optuna.Study) -> Iterator[None]:
    """Have an objective that names the study reach the real one, and no stale copy."""
    vars(study)["__reduce_ex__"] = lambda protocol: (RemoteStudy, ())
    try:
        yield
    finally:
        del vars(study)["__reduce_ex__"]


@contextlib.contextmanager
def _optimizing(study: optuna.Study) -> Iterator[None]:
    """Let `study.stop()` work, which samplers call too. Optuna has no public way outside its own loop."""
    if study._thread_local.in_optimize_loop:
        raise Error("This study is being optimized already. Call nbgpu.optimize outside its callbacks.")
    study._stop_flag, study._thread_local.in_optimize_loop = False, True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False
