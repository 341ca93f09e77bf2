"""The sink that puts a call's values into a `ResultList`, and into its checkpoint."""

from collections.abc import Callable, Sequence

from nbgpu._calls import rows
from nbgpu._calls.call import Request
from nbgpu._calls.prepare import ResultSink, Uses
from nbgpu._calls.results import CANCELLED, INTERRUPTED, Missing, ResultList, failed
from nbgpu._calls.resume import Saver
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._environment.seeds import Seed
from nbgpu._transfer.result_placement import ResultPlacement


class ListSink(ResultSink):
    """Fills the slots of `results` that have no value, or else those in `only`.

    `at_end` runs before the call counts as ended.
    """

    def __init__(
        self,
        results: ResultList,
        at_end: Callable[[Call], None] | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        super().__init__(results)
        self._only = only
        self._results = results
        self._at_end = at_end
        self._saver: Saver | None = None

    def select(
        self, request: Request, placement: ResultPlacement, uses: Callable[[], Uses]
    ) -> tuple[Sequence[int], Seed | None]:
        results, options = self._results, request.options
        if results._is_on_host:
            placement.stay_on_host()
        if options["checkpoint"] is not None:
            self._saver = Saver(request, uses(), results, placement)
        elif not options["resume"]:
            return super().select(request, placement, uses)
        placement.earlier = results._values()
        for index in self._only or ():
            placement.earlier.pop(index, None)
        if placement.has_diverted and not placement.overflowed and options["to"] != "cpu":
            self.notices.append("earlier CUDA results are on the host, so the others go there too.")
        saver = self._saver
        if saver is not None and self._only is None:
            self.notices.append(
                f"reusing {saver.reused:,} of {len(results):,} results from {saver.folder.path}"
            )
        return results._lacking() if self._only is None else self._only, results._seed

    def begin(self, call: Call) -> None:
        self._results._filling = call

    def opened(self, index: int, value: object) -> None:
        if self._saver is not None:
            self._saver.save(index, value)

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        put = self._results._put
        for index, seconds, value in successes:
            put(index, value, worker, seconds)
        errors, made_by = self._results._errors, self.tracker.made_by
        for index, _, _ in successes if errors or made_by else ():
            errors.pop(index, None)
            made_by.pop(index, None)

    def fail(self, call: Call, failure: Failure) -> None:
        results = self._results
        call.announce(failure, results._glimpse(failure.position))
        results._errors[failure.position] = failure.error
        if self._only is not None and type(results[failure.position]) is not Missing:
            return call.say(f"item {failure.position} keeps the value that it had.")
        results._put(failure.position, failed(failure.error), failure.worker, failure.seconds)

    def interrupted(self, index: int, worker: int, seconds: float) -> None:
        results = self._results
        if results._is_intact and type(results[index]) is Missing and index not in results._errors:
            results._put(index, INTERRUPTED, worker, seconds)

    def dropped(self, index: int) -> None:
        results = self._results
        if results._is_intact and rows.status(results, index) in ("not run", "interrupted"):
            results._put(index, CANCELLED, results._workers[index], results._seconds[index])

    def conclude(self, call: Call) -> None:
        results = self._results
        for index, value in call.placement.moved.items():
            results._put(index, value, results._workers[index], results._seconds[index])
        results._is_on_host, results._filling = call.placement.has_diverted, None
        at_end, self._at_end, self._saver = self._at_end, None, None
        if at_end is not None:
            at_end(call)
