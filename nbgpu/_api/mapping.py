"""Builds the call for a map, or for one call of a function."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from nbgpu._api.calls import MapCall, SingleCall
from nbgpu._api.latest import remember
from nbgpu._api.options import Options
from nbgpu._api.preparing import Snapshot, choose_seed
from nbgpu._api.results import Results
from nbgpu._api.reusing import Saver, take_over
from nbgpu._capture.work import Work
from nbgpu._engine.engine import Engine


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


def new_map(pool: Workers, work: Work, items: list[Any], options: Options, earlier: object = None) -> MapCall:
    """`earlier` is what the name of the results is bound to, for `resume`."""
    results = Results._awaiting(items)
    if options.resume and earlier is not None:
        take_over(results, earlier)
    if options.seed is not None or results._seed is None:
        results._seed = choose_seed(options.seed)
    return call_to_fill(pool, work, results, options)


def single(pool: Workers, function: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> MapCall:
    """A call of one item, with no panel."""
    results = Results._awaiting([(tuple(args), dict(kwargs))])
    snapshot = Snapshot(pool._engine(), Work.of(function, "call"), options, waits=not options.background)
    payloads = snapshot.seal(results._items or [], [0])
    results._items = [tuple(args)]
    plan = snapshot.plan(choose_seed(options.seed))
    return SingleCall(snapshot, plan, payloads, results, [0], panel=False)


def call_to_fill(pool: Workers, work: Work, results: Results, options: Options) -> MapCall:
    """The call that runs all the items of `results`, or where it resumes, those without a value."""
    items = results._items or []
    snapshot = Snapshot(pool._engine(), work, options, waits=not options.background)
    landing = snapshot.landing()
    if results._is_on_host:
        landing.stay_on_host()
    saver = None if options.checkpoint is None else Saver(snapshot, results, landing)
    positions = results._lacking() if options.resume or saver else range(len(items))
    payloads = snapshot.seal(items, positions)
    call = MapCall(snapshot, snapshot.plan(results._seed), payloads, results, positions)
    landing.earlier = results.completed if call.reused else {}
    call.landing = landing
    if landing.has_diverted and not landing.overflowed and options.to != "cpu":
        call.reporter.notice("earlier CUDA results are on the host, so the others go there too.")
    if saver is not None:
        call.save = saver.save
        call.reporter.notice(f"reusing {saver.reused:,} of {len(items):,} results from {saver.folder.path}")
    results._origin, results._style = Origin(work, options, weakref.ref(pool)), work.style
    remember(results)
    return call
