"""Runs a map's items again: `Results.retry`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from nbgpu._api.default import default_pool
from nbgpu._api.mapping import Origin, Workers, call_to_fill
from nbgpu._api.options import Options
from nbgpu._api.preparing import choose_seed
from nbgpu._api.results import Results
from nbgpu._capture.work import Work
from nbgpu._errors import Error, OptionError


def retry(results: Results, function: Callable[..., Any] | None) -> Results:
    origin: Origin | None = results._origin
    if not results._lacking():
        return results
    if results._is_running:
        raise Error("These Results are still being filled. Wait for their job, or cancel it.")
    if results._items is None:
        raise Error("These Results were stored without their items, which pickle refused. Run the map again.")
    if function is not None:
        work = Work.of(function, results._style)
    elif origin is not None:
        work = origin.work.today()
    else:
        raise OptionError("These Results do not hold their code. Give the function to run: .retry(fn).")
    options = dataclasses.replace(origin.options if origin else Options(), resume=True, background=False)
    if origin is None and results._seed is None:
        results._seed = choose_seed(None)
    return call_to_fill(pool_of(origin) if origin else default_pool(), work, results, options).run()


def pool_of(origin: Origin) -> Workers:
    """The pool that made the results, or the default one once that has gone."""
    pool = origin.pool()
    return pool if pool is not None and pool._is_open else default_pool()
