"""Runs a %%gpu_all cell in the chosen workers."""

from collections.abc import Sequence
from typing import Any

from nbgpu._api.pool import workers_of
from nbgpu._api.results import Results
from nbgpu._calls import broadcast, results
from nbgpu._calls.options import with_defaults
from nbgpu._capture.work import Work
from nbgpu._code.body import Body
from nbgpu._magics.map_cell import run_and_bind


def all_cell(
    body: Body,
    namespace: dict[str, Any],
    *,
    out: str | None = None,
    on: Sequence[int] | None = None,
    distributed: bool = False,
    pool: object = None,
    **given: Any,
) -> Results:
    """Run `body` once in each worker, and give their values, which `out` is bound to as well."""
    engine = workers_of(pool).engine()
    values: Results = Results._awaiting(broadcast.chosen_workers(engine, on))
    call = broadcast.all_call(
        engine, Work.of_body(body, namespace), with_defaults(given), values, distributed
    )
    results.remember(values)
    return run_and_bind(call, values, namespace, out)
