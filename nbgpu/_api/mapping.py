"""Builds the call for a map: new, resumed from earlier results or a checkpoint, or retried."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from nbgpu._api.calls import MapCall, SingleCall
from nbgpu._api.options import Options
from nbgpu._api.preparing import Snapshot, choose_seed
from nbgpu._api.results import Missing, Results
from nbgpu._capture.work import Work
from nbgpu._engine.engine import Engine
from nbgpu._errors import Error, OptionError
from nbgpu._transfer.landing import Landing

_latest: Results | None = None
_latest_map: Results | None = None


class Workers(Protocol):
    """A pool."""

    @property
    def _is_open(self) -> bool: ...

    def _engine(self) -> Engine: ...


class Origin(NamedTuple):
    """How some results were made."""

    work: Work
    options: Options
    pool: "weakref.ref[Workers]"

    def workers(self) -> Workers:
        from nbgpu._api.default import default_pool  # A pool is built on this module.

        pool = self.pool()
        return pool if pool is not None and pool._is_open else default_pool()


def last() -> Results | None:
    """The latest `Results`, also after an error or an interrupt. None before the first call."""
    return _latest


def last_map() -> Results | None:
    return _latest_map


def remember(results: Results) -> None:
    global _latest, _latest_map
    _latest, _latest_map = results, results if results._origin else _latest_map


def new_map(pool: Workers, work: Work, items: list[Any], options: Options, earlier: object = None) -> MapCall:
    """`earlier` is what the name of the results is bound to, for `resume`."""
    results = Results._awaiting(items)
    if options.resume and earlier is not None:
        _take_over(results, earlier)
    if options.seed is not None or results._seed is None:
        results._seed = choose_seed(options.seed)
    return _call(pool, work, results, options)


def retry(results: Results, function: Callable[..., Any] | None) -> Results:
    from nbgpu._api.default import default_pool  # A pool is built on this module.

    origin: Origin | None = results._origin
    if not results._lacking():
        return results
    if results._is_running:
        raise Error("These Results are still being filled. Wait for their job, or cancel it.")
    if results._items is None:
        raise Error("These Results were stored without their items, which pickle refused. Run the map again.")
    if origin is None and function is None:
        raise OptionError("These Results do not hold their code. Give the function to run: .retry(fn).")
    work = origin.work.today() if origin else None
    if function is not None or work is None:
        work = Work.of(function, work.style if work else "item")  # type: ignore[arg-type]
    options = dataclasses.replace(origin.options if origin else Options(), resume=True, background=False)
    if origin is None and results._seed is None:
        results._seed = choose_seed(None)
    return _call(origin.workers() if origin else default_pool(), work, results, options).run()


def single(pool: Workers, function: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> MapCall:
    """A call of one item, with no panel."""
    results = Results._awaiting([(tuple(args), dict(kwargs))])
    snapshot = Snapshot(pool._engine(), Work.of(function, "call"), options, waits=not options.background)
    payloads = snapshot.seal(results._items or [], [0])
    results._items = [tuple(args)]
    plan = snapshot.plan(choose_seed(options.seed))
    return SingleCall(snapshot, plan, payloads, results, [0], panel=False)


def _call(pool: Workers, work: Work, results: Results, options: Options) -> MapCall:
    items = results._items or []
    snapshot = Snapshot(pool._engine(), work, options, waits=not options.background)
    landing = snapshot.landing()
    if results._is_on_host:
        landing.stay_on_host()
    saver = None if options.checkpoint is None else _Saver(snapshot, results, landing)
    positions = results._lacking() if options.resume or saver else range(len(items))
    payloads = snapshot.seal(items, positions)
    call = MapCall(snapshot, snapshot.plan(results._seed), payloads, results, positions)
    call.landing, landing.earlier = landing, results.completed if call.reused else {}
    if landing.has_diverted and not landing.overflowed and options.to != "cpu":
        call.reporter.notice("earlier CUDA results are on the host, so the others go there too.")
    if saver is not None:
        call.save = saver.save
        call.reporter.notice(f"reusing {saver.reused:,} of {len(items):,} results from {saver.folder.path}")
    results._origin = Origin(work, options, weakref.ref(pool))
    remember(results)
    return call


class _Saver:
    """Fills the results from a checkpoint, and the checkpoint from the results."""

    def __init__(self, snapshot: Snapshot, results: Results, landing: Landing) -> None:
        from nbgpu._checkpoint import Checkpoint, recipe  # Most calls need not pay for this import.

        work, options, items = snapshot.work, snapshot.options, results._items or []
        snapshot.items.pack_all(items, range(len(items)))  # The items' own functions belong to the recipe.
        computed = recipe(work.body, work.function, snapshot.graph.captured)
        given = options.seed is not None
        self.folder = Checkpoint(
            options.checkpoint or "", computed, results._seed, seed_given=given, resume=options.resume
        )
        self._keys = self.folder.keys(items)
        results._seed = self.folder.seed
        self._landing, self._is_marked = landing, self.folder.is_on_host
        if self._is_marked:
            landing.stay_on_host()
        saved = self.folder.load(self._keys, device=snapshot.landing_device, has_room=landing.claim)
        self.reused = len(saved)
        for index, value in enumerate(results):
            if type(value) is not Missing and index not in saved:
                self.save(index, value)
            elif type(value) is Missing and index in saved:
                results._put(index, saved[index], None, None)

    def save(self, index: int, value: object) -> None:
        if self._landing.has_diverted and not self._is_marked:
            self.folder.mark_on_host()
            self._is_marked = True
        self.folder.save(self._keys[index], value)


def _take_over(results: Results, earlier: object) -> None:
    """Reuse a value only for an equal item."""
    from nbgpu._checkpoint.keys import keys_of

    if not isinstance(earlier, Results):
        raise OptionError(
            f"--resume needs the Results of an earlier run, but the name holds a {type(earlier).__name__}."
        )
    earlier._check("resume")
    if earlier._is_running or earlier._items is None:
        raise OptionError(
            "--resume cannot use Results that are still being filled, or have lost their items."
        )
    places = {key: place for place, key in enumerate(keys_of(earlier._items)[0])}
    for index, key in enumerate(keys_of(results._items or [])[0]):
        place = places.get(key)
        if place is not None and type(earlier[place]) is not Missing:
            results._put(index, earlier[place], earlier._workers[place], earlier._seconds[place])
    results._seed, results._is_on_host = earlier._seed, earlier._is_on_host and bool(results.completed)
