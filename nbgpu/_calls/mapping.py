"""Maps and single calls: requests whose values fill a `ResultList`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu._calls import worker_pool
from nbgpu._calls.call import CallHandle, Request
from nbgpu._calls.inputs import Input
from nbgpu._calls.item_states import ListedItems, read_first
from nbgpu._calls.live_map import LiveMap
from nbgpu._calls.options import Options, anchored, with_defaults
from nbgpu._calls.pool_options import say
from nbgpu._calls.prepare import prepare
from nbgpu._calls.results import ResultList, remember
from nbgpu._calls.resume import note_sources, take_over
from nbgpu._calls.sinks import ListSink
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._capture.work import Work
from nbgpu._environment.seeds import choose_seed, peek
from nbgpu._util.errors import Error, OptionError, warn


class Origin(NamedTuple):
    """How some results were made, so that `.retry()` and %gpu_debug can run their items again."""

    work: Work
    options: Options
    pool: "weakref.ref[WorkerPool]"
    retry: Callable[[ResultList, object, Sequence[int] | None], None] | None = None  # in place of a map's

    def open_pool(self) -> WorkerPool:
        """The pool that made the results, or the default one once that has gone."""
        pool = self.pool()
        return pool if pool is not None and pool.is_open else worker_pool.default()


def new_map(
    pool: WorkerPool,
    work: Work,
    items: Input,
    results: ResultList,
    options: Options,
    *,
    is_named: bool = False,
    earlier: object = None,
) -> CallHandle:
    """Prepare the map that fills the empty `results`. If they get a name, `earlier` is what that held."""
    length, options = items.length(), anchored(options)
    needs_all_first = options["resume"] or options["background"] or options["checkpoint"] is not None
    if items.is_live and not needs_all_first:
        return _fill_while_reading(pool, work, items, length, results, options)
    results._await(read_first(items))
    notices = take_over(results, earlier) if options["resume"] and earlier is not None else []
    if options["seed"] is not None or results._seed is None:
        results._seed = choose_seed(options["seed"])
    call = _fill(pool, work, results, options)
    if is_named or options["checkpoint"] is not None:
        results._states = ListedItems(results._items or [], work.namespace)
        call.meanwhile = functools.partial(results._states.note, range(len(results)))
    for text in notices:
        call.reporter.notice(text)
    return call


def single(
    pool: WorkerPool, function: Callable[..., Any], args: Any, kwargs: Any, options: Options
) -> tuple[CallHandle, ResultList]:
    """Prepare one call of a function. Its value will be the list's only one."""
    work, args = Work.of(function, "call"), tuple(args)
    results: ResultList = ResultList._awaiting([args])
    request = Request(work, options, [(args, dict(kwargs))], choose_seed(options["seed"]), noun="call")
    return prepare(pool.engine(), request, ListSink(results)), results


def retry(results: ResultList, function: Callable[..., Any] | None, only: Sequence[int] | None) -> ResultList:
    """Run the items in `only`, or those that have no value, with `function` or else as they were first run.

    Where the name of `results` is waiting for a later run of their cell, that run goes on, and gets the name.
    """
    rerun = results._rerun
    if results._origin is not None and results._origin.retry is not None:
        results._origin.retry(results, function, only)
        return results
    if rerun is None or rerun.namespace.get(rerun.name) is not results or only is not None:
        _retry(results, function, only)
        return results
    later, namespace, name = rerun
    if later._origin is None:
        raise Error(
            f"`{name}` holds an earlier run's results, as the latest run of its cell failed before it began. "
            "Run that cell again."
        )
    say(f"`{name}` holds an earlier run's results, so .retry() goes on with the latest run of its cell.")
    try:
        _retry(later, function, None)
    finally:
        if later._values():
            namespace[name], results._rerun = later, None
    return later


def _retry(results: ResultList, function: Callable[..., Any] | None, only: Sequence[int] | None) -> None:
    origin: Origin | None = results._origin
    if results._is_being_filled() and (only or results._lacking() or results._yielded is not None):
        raise Error("These Results are still being filled. Wait for their job, or cancel it.")
    if results._yielded is not None and only is None:
        results._yielded.read_the_rest(results._grow)
        results._yielded.settle()
        note_sources(results)
        if results._yielded.is_cut_short:
            warn(
                f"The input was cut short after {len(results):,} items, so .retry() has only these. "
                "For the rest, run the map again with --resume."
            )
    chosen = results._lacking() if only is None else only
    if not chosen:
        return
    if results._yielded is not None and results._yielded.changed:
        changed = ", ".join(f"`{name}`" for name in sorted(results._yielded.changed))
        warn(
            f"The input changed {changed} from item to item, but .retry() gives all items the present value. "
            "Yield what changes as part of the item."
        )
    if results._items is None:
        raise Error("These Results were stored without their items, which pickle refused. Run the map again.")
    if function is not None:
        work = Work.of(function, results._style)
    elif origin is not None:
        work = origin.work.with_present_function()
    else:
        raise OptionError("These Results do not hold their code. Give the function to run: .retry(fn).")
    options = with_defaults(origin.options if origin else {}, resume=True, background=False)
    if origin is None and results._seed is None:
        results._seed = choose_seed(None)
    tracker, finished = results._tracker, results._values()
    tracker.keep_values(finished)
    call = _fill(origin.open_pool() if origin else worker_pool.default(), work, results, options, only)
    if only is not None:
        call.total, call.reused = len(only), 0
        for index in finished.keys() & only:
            tracker.count_attempt(index)
    if results._states is not None:
        call.meanwhile = functools.partial(results._states.note, chosen)
    call.run()


def _fill(
    pool: WorkerPool, work: Work, results: ResultList, options: Options, only: Sequence[int] | None = None
) -> CallHandle:
    """Prepare the call that fills the slots of `results`, whose items are all known."""
    request = Request(work, options, results._items or [], results._seed)
    call = prepare(pool.engine(), request, ListSink(results, only=only))
    _note_origin(pool, work, results, options)
    return call


def _fill_while_reading(
    pool: WorkerPool, work: Work, items: Input, length: int | None, results: ResultList, options: Options
) -> CallHandle:
    """Prepare a map over a live input. It only peeks at the seed: the input may draw from the same stream."""
    results._seed = peek() if options["seed"] is None else choose_seed(options["seed"])
    request = Request(work, options, None, results._seed, length=length, is_live=True)
    live = LiveMap(pool.engine(), request, items, results)
    call = live.call
    call.driver = live.run
    _note_origin(pool, work, results, options)
    return call


def _note_origin(pool: WorkerPool, work: Work, results: ResultList, options: Options) -> None:
    results._origin, results._style = Origin(work, options, weakref.ref(pool)), work.runner.style
    results._target = work.body.target if work.body else results._target
    remember(results)
