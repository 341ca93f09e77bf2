"""Runs a search. The study is used only in the caller's thread, so any storage serves.

Items are bare indices. A trial is created when a worker begins its item, so its sampler knows all that
have finished, and none waits in the study as running.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from nbgpu._calls import background
from nbgpu._calls.call import Request
from nbgpu._calls.feed import Asked, Delivery, Feed
from nbgpu._calls.options import Options
from nbgpu._calls.results import INTERRUPTED, PRUNED, ResultList, failed, remember
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._capture.work import Work
from nbgpu._display.brief import brief, five_digits
from nbgpu._engine.call import Failure, Success
from nbgpu._environment import seeds
from nbgpu._libraries.optuna import is_stopped, optimizing
from nbgpu._search import study as studies
from nbgpu._search.questions import BeginTrial, UseStudy
from nbgpu._search.runner import TrialRunner
from nbgpu._transfer.pickling.exceptions import PackedError, pack_error
from nbgpu._transfer.pickling.serializer import pack
from nbgpu._util.errors import Error
from nbgpu._util.signals import interrupt_deferred, interrupts_ignored


class _TrialFeed(Feed):
    """Keeps many indices queued, from which a pool that grows sees that there is work. They cost nothing."""

    most_light, is_light = 256, True

    def was_light(self, payload: Any, seconds: float, value: Any) -> bool:
        return True

    def interrupted(self, index: int, worker: int, seconds: float) -> None:
        if self.results is not None and index < len(self.results):  # An item gets its slot with its trial.
            self.results._put(index, INTERRUPTED, worker, seconds)


class Limits(NamedTuple):
    """When a search ends: after so many trials or seconds, or at an error that is not among `catch`."""

    trials: float
    seconds: float
    catch: tuple[type[BaseException], ...]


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
        work = dataclasses.replace(work, runner=TrialRunner())
        self._study, self._limits, self._callbacks, self._results = study, limits, callbacks, results
        self._feed = _TrialFeed(results)
        self._feed.allow_questions(True)
        self._running: dict[int, optuna.Trial] = {}  # by the index of their item
        self._labels: list[dict[str, Any]] = []
        self._began: float | None = None  # the first trial, so that the workers' start does not count
        self._is_ending = False
        self._error: BaseException | None = None  # that has ended the search
        seed = seeds.choose_seed(options["seed"])
        results._seed = seed and seeds.after(seed, len(study.get_trials(deepcopy=False)))
        results._labels, results._style = self._labels, work.runner.style
        total = None if limits.trials == math.inf else int(limits.trials)
        request = Request(work, options, None, results._seed, length=total, goes_on=True, is_batched=False)
        with studies.sent_as_stand_in(study):
            self._feed.open(pool.engine(), request)  # An index needs no packing.
        self._call = self._feed.call
        remember(results)

    def run(self) -> None:
        call = self._call
        with optimizing(self._study), call.engine.answering():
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
        event = self._feed.take(seconds)
        if isinstance(event, Asked):
            self._answer(event)
        elif isinstance(event, Delivery | Failure):
            for trial in self._take_outcomes(event):
                for callback in self._callbacks:
                    callback(self._study, copy.deepcopy(trial))
        return self._feed.is_over

    def _may_go_on(self) -> bool:
        """Whether further trials may begin. Once not, the running ones are left to finish."""
        spent = 0 if self._began is None else monotonic() - self._began
        is_spent = spent >= self._limits.seconds or not self._limits.trials
        if not self._is_ending and (is_spent or self._error is not None or is_stopped(self._study)):
            self._is_ending = True
            self._call.engine.drain(self._call)
        return not self._is_ending

    def _queue_more(self) -> None:
        feed = self._feed
        for index in range(feed.added, int(min(feed.added + feed.room(), self._limits.trials))):
            feed.add(index, None)
        if feed.added < self._limits.trials:
            feed.send()
        elif feed.has_more:
            feed.close()

    def _answer(self, asked: Asked) -> None:
        question, answer = asked.question, None
        try:
            if isinstance(question, UseStudy):
                answer = self._use(question)
            elif isinstance(question, BeginTrial) and self._begin(question.position):
                answer = pack(None)
        finally:
            asked.reply(_refusal() if answer is None else answer)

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

    def _use(self, question: UseStudy) -> object:
        """Do what a worker asks of the study or its trial, and pack the value or the error."""
        index = question.position
        try:
            if index is None:
                return pack(studies.use(self._study, None, question))
            if (trial := self._running.get(index)) is None:
                raise Error("This trial has ended. Use the one that the objective was given.")
            value = studies.use(self._study, trial, question)
            if str(question.name).startswith("suggest_"):
                params = {
                    "params.trial" if name == "trial" else name: each for name, each in trial.params.items()
                }
                self._labels[index] = self._labels[index] | params
            return pack(value)
        except Exception as error:
            return pack_error(error)

    def _take_outcomes(self, event: Delivery | Failure) -> list[FrozenTrial]:
        """Tell the study and the results. Gives the trials for the callbacks: not a fatal failure."""
        with interrupt_deferred():
            if isinstance(event, Delivery):
                return [self._take_value(event.worker, success) for success in event.successes]
            trial = self._take_failure(event)
            return [] if trial is None else [trial]

    def _take_value(self, worker: int, success: Success) -> FrozenTrial:
        index, seconds, (is_pruned, value) = success
        self._results._put(index, PRUNED if is_pruned else value, worker, seconds)
        trial = self._tell(index, value, TrialState.PRUNED if is_pruned else None)
        if trial.state is TrialState.FAIL:
            count = len(self._study.directions)
            wanted = "a number that is not NaN" if count == 1 else f"{count} numbers that are not NaN"
            error = Error(f"The objective returned {brief(value)}, and the study needs {wanted}.")
            self._note_failure(Failure(index, error, worker, seconds))
        return trial

    def _take_failure(self, failure: Failure) -> FrozenTrial | None:
        has_trial = failure.position in self._running  # Its worker may have failed before it could ask.
        is_caught = has_trial and isinstance(failure.error, self._limits.catch)
        if not is_caught and self._error is None:
            self._error = failure.error
        if not has_trial:
            return None
        self._note_failure(failure)
        trial = self._tell(failure.position, None, TrialState.FAIL)
        return trial if is_caught else None

    def _note_failure(self, failure: Failure) -> None:
        index, error, worker, seconds = failure
        self._call.announce(failure, self._labels[index])
        self._results._errors[index] = error
        self._results._put(index, failed(error), worker, seconds)

    def _tell(self, index: int, value: Any, state: TrialState | None) -> FrozenTrial:
        return self._study.tell(self._running.pop(index), value, state)

    def _conclude(self) -> None:
        """Tell the study of all that has finished, and fail the trials that were cut short."""
        call, results = self._call, self._results
        self._feed.allow_questions(False)
        for event in self._feed.take_all():
            if isinstance(event, Asked):
                event.reply(_refusal())
            elif isinstance(event, Delivery | Failure):
                self._take_outcomes(event)
        for index in list(self._running):
            results._put(index, INTERRUPTED, results._workers[index], results._seconds[index])
            self._tell(index, None, TrialState.FAIL)
        results._listed = list(self._labels)
        if self._error is None and not call.stopped_as:
            call.total = len(results)
        if results and not call.options["quiet"] and len(self._study.directions) == 1:
            with contextlib.suppress(ValueError):  # No trial is complete.
                best = self._study.best_trial
                params = brief(best.params, 400, rounded=True)
                call.say(f"the best is trial {best.number}, with {five_digits(best.values[0])} at {params}.")
        call.close_output()
        call.reporter.refresh()  # An interrupt has closed the output before that line.


def _refusal() -> PackedError:
    return pack_error(Error("The search has ended."))
