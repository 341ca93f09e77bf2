"""What the magics do once they have read their line."""

from collections.abc import Iterable, Sequence
from typing import Any

from nbgpu._api import default, everywhere, latest, mapping
from nbgpu._api.background import Job
from nbgpu._api.calls import MapCall
from nbgpu._api.options import Options
from nbgpu._api.preparing import Snapshot
from nbgpu._api.results import Results
from nbgpu._api.retrying import pool_of
from nbgpu._capture.work import Work
from nbgpu._code.body import Body
from nbgpu._errors import OptionError, warn


def map_cell(
    body: Body,
    items: Iterable[Any],
    namespace: dict[str, Any],
    *,
    out: str | None,
    pool: object = None,
    **given: Any,
) -> Results | Job:
    options = Options.parse(given)
    if options.resume and out is None and options.checkpoint is None:
        raise OptionError("--resume needs -o NAME or --checkpoint DIR, to know what there is already.")
    if out is not None and not body.has_value:
        warn(f"The cell gives no value, so `{out}` will hold only None. End it with the value that you want.")
    earlier = namespace.get(out) if out else None
    earlier = earlier.results if isinstance(earlier, Job) else earlier
    call = mapping.new_map(default.chosen(pool), Work(namespace, body), list(items), options, earlier)
    del earlier  # Its values may be large, and the name may soon be all that holds them.
    if options.resume and options.checkpoint is None and call.reused:
        call.reporter.notice(f"reusing {call.reused:,} of {call.total:,} results from `{out}`")
    if not options.background:
        return _run(call, namespace, out)
    job = Job(call)
    if out is not None:
        namespace[out] = job
    return job


def setup_cell(
    body: Body, namespace: dict[str, Any], *, pool: object = None, cell_id: str | None = None
) -> None:
    everywhere.setup(default.chosen(pool)._engine(), Work(namespace, body), body.source.strip(), cell_id)


def all_cell(
    body: Body,
    namespace: dict[str, Any],
    *,
    out: str | None = None,
    on: Sequence[int] | None = None,
    distributed: bool = False,
    to: str | None = None,
    timeout: float | None = None,
    pool: object = None,
) -> Results:
    options = Options(to=to, timeout=timeout)
    call = everywhere.all_call(
        default.chosen(pool)._engine(), Work(namespace, body), options, on, distributed
    )
    latest.remember(call.results)
    return _run(call, namespace, out)


def debug_item(index: int | None) -> None:
    results = latest.last_map()
    if results is None or results._items is None:
        raise OptionError("There is no map to debug yet. Run the %%gpu_map cell first.")
    if index is None and not results.errors:
        raise OptionError(
            "No item of the last map failed. To stop at a breakpoint(), give an index: %gpu_debug 0"
        )
    index = min(results.errors) if index is None else index
    if not 0 <= index < len(results._items):
        raise OptionError(f"The last map has no item {index}: its items are 0 to {len(results._items) - 1}.")
    origin: mapping.Origin = results._origin
    options = Options(isolate=origin.options.isolate)
    snapshot = Snapshot(pool_of(origin)._engine(), origin.work.today(), options, waits=True)
    payloads = snapshot.seal(results._items, [index])
    plan = snapshot.plan(results._seed, debug=True, returns_value=False)
    call = MapCall(snapshot, plan, payloads, Results._awaiting(results._items), [index], panel=False)
    call.attend(call.wait, first=call.submit)
    if call.outcome == "done":
        call.reporter.notice(f"item {index} ran to its end without an error.")
    call.show_out()
    if call.error is not None:
        raise call.error


def _run(call: MapCall, namespace: dict[str, Any], out: str | None) -> Results:
    try:
        return call.run()
    finally:
        has_news = call.done or call.reused or (call.has_ended and call.exception() is None)
        if out is not None and (has_news or out not in namespace):
            namespace[out] = call.results
