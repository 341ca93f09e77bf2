"""Runs a cell whose magic has the loop's heading, and gives its results the name of `-o`."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from nbgpu._api.futures import Job
from nbgpu._api.pool import workers_of
from nbgpu._api.results import Results
from nbgpu._calls import mapping, resume
from nbgpu._calls.call import CallHandle
from nbgpu._calls.options import with_defaults
from nbgpu._calls.pool_options import say
from nbgpu._calls.sources import Sources
from nbgpu._capture.work import Work
from nbgpu._code.body import Body
from nbgpu._util.errors import warn


def map_cell(
    body: Body,
    make_items: Callable[[], Iterable[Any]],
    sources: Sources,
    values: Results,
    namespace: dict[str, Any],
    unnamed: Results | None,
    *,
    out: str | None,
    pool: object = None,
    **given: Any,
) -> Results | Job:
    """Map `body` over the items that `make_items` takes from `sources`, into the empty `values`.

    `unnamed` are the results of this cell's last run, if that had no `-o`. `--resume` goes on from them.
    """
    options = with_defaults(given)
    _check_ending(body, out)
    named = results_in(namespace, out) if options["resume"] else None
    earlier = resume.latest_run(named, namespace, out)
    is_outdated = earlier is not named
    if options["resume"] and out is not None and unnamed is not None:
        earlier, is_outdated = unnamed, False
    has_read = (earlier if out is not None else unnamed) if options["resume"] else None
    items = resume.input_for(make_items, sources, values, has_read)
    workers, work = workers_of(pool), Work.of_body(body, namespace)
    try:
        call = mapping.new_map(workers, work, items, values, options, is_named=bool(out), earlier=earlier)
    except BaseException:
        resume.note_sources(values)
        if out is not None and out not in namespace and values._sources is not None and len(values):
            _bind(namespace, out, values)  # They have the items, which their source has no more.
        raise
    job = namespace.get(out or "")
    if isinstance(job, Job) and not job.done():
        call.reporter.notice(
            f"the job that `{out}` held is still running, and this call waits for its workers. To end both, "
            "run %gpu_pool restart."
        )
    if is_outdated:
        call.reporter.notice(f"`{out}` holds an earlier run's results, and only the latest run is resumed.")
    # Their values may be large, and the name may soon be all that holds them.
    del named, earlier, unnamed, job, has_read, items
    if options["resume"] and options["checkpoint"] is None and call.reused:
        call.reporter.notice(f"reusing {call.reused:,} of {call.total:,} results from `{out}`")
    elif options["resume"] and options["checkpoint"] is None and not is_outdated:
        call.reporter.notice(f"--resume finds no results for these items in `{out}`, so all of them run.")
    try:
        if not options["background"]:
            return run_and_bind(call, values, namespace, out)
    finally:
        resume.note_sources(values)
    job = Job(call, values)
    if out is not None:
        _bind(namespace, out, job)
    return job


def _check_ending(body: Body, out: str | None) -> None:
    """Warn where the cell's last lines will not do what the user seems to expect."""
    if re.search(r"\bnbgpu\.(log|item)\(", body.source) and not body.has_unused_value:
        out = None  # Its results are named for their metrics or their files.
    if out is not None and not body.has_value:
        warn(f"The cell gives no value, so `{out}` will hold only None. End it with the value that you want.")
    elif body.hiding_call and (out is not None or body.has_unused_value):
        warn(
            f"The cell's value is that of its last line, {body.hiding_call}(). End it with the one you want."
        )
    if body.after_loop is not None:
        warn(
            f"Line {body.after_loop} follows the loop's body, but runs for each item too. Move it to the "
            "next cell, or put a bare %%gpu_map above the whole `for` loop."
        )


def results_in(namespace: dict[str, Any], name: str | None) -> object:
    """What a name holds; for a job, its results."""
    named = namespace.get(name or "")
    return named.results if isinstance(named, Job) else named


def run_and_bind(call: CallHandle, values: Results, namespace: dict[str, Any], out: str | None) -> Results:
    """Run the call, and bind `out`. A run that fails before any value leaves an earlier binding alone."""
    try:
        call.run()
        return values
    finally:
        has_values = (
            call.done or call.reused or call.awaits_value or (call.has_ended and call.exception() is None)
        )
        if out is not None and (has_values or out not in namespace):
            _bind(namespace, out, values)
        elif out is None and call.done and call.outcome != "done" and not call.options["keep_going"]:
            rest = " To run the rest, add `-o NAME --resume`." if values._origin else ""
            say(f"what has finished ({call.done:,} of {len(values):,}) is in nbgpu.last().{rest}")


def _bind(namespace: dict[str, Any], name: str, value: Results | Job) -> None:
    replaced = results_in(namespace, name)
    if isinstance(replaced, Results):
        replaced._rerun = None
    namespace[name] = value
