"""Runs one item of the last map again under the debugger, for %gpu_debug."""

from nbgpu._api.results import Results
from nbgpu._calls import mapping, results
from nbgpu._calls.call import Request
from nbgpu._calls.options import with_defaults
from nbgpu._calls.prepare import prepare
from nbgpu._calls.sinks import ListSink
from nbgpu._loops.runner import PassRunner
from nbgpu._search.runner import TrialRunner
from nbgpu._util.errors import OptionError


def debug_item(index: int | None) -> None:
    """Debug the item at `index`, or for None the first that failed."""
    latest = results.latest_map
    if results.latest is not None and results.latest._style == TrialRunner.style:
        raise OptionError(
            "The last call was a search. To debug a trial, run objective(optuna.trial.FixedTrial(params))."
        )
    if not isinstance(latest, Results) or latest._items is None:
        raise OptionError("There is no map to debug yet. Run the %%gpu_map cell first.")
    origin: mapping.Origin = latest._origin
    if index is None and not latest.errors and isinstance(origin.work.runner, PassRunner):
        raise OptionError(
            "No pass of the last loop failed in a worker. If the cell has raised, that was in a line which "
            "runs in the notebook, as its bookkeeping does. Use IPython's own %debug for that."
        )
    if index is None and not latest.errors:
        raise OptionError(
            "No item of the last map failed. To stop at a breakpoint(), give an index: %gpu_debug 0"
        )
    index = min(latest.errors) if index is None else index
    if not 0 <= index < len(latest._items):
        raise OptionError(f"The last map has no item {index}: its items are 0 to {len(latest._items) - 1}.")
    if isinstance(origin.work.runner, PassRunner) and latest._items[index] is ...:
        raise OptionError(
            f"A whole loop keeps only the items of failed passes, and pass {index} has not failed."
        )
    scratch: Results = Results([None] * len(latest._items))  # With `resume`, only its empty slot runs.
    scratch._items, scratch._seed, scratch[index] = latest._items, latest._seed, results.NOT_RUN
    scratch._tracker.folders[index] = latest._tracker.folder(index)
    scratch._tracker.attempts[index] = max(
        latest._tracker.attempts.get(index, 0) - (index in latest.errors), 0
    )
    options = with_defaults(isolate=origin.options["isolate"], share=origin.options["share"], resume=True)
    request = Request(
        origin.work.with_present_function(),
        options,
        latest._items,
        latest._seed,
        returns_value=False,
        debug=True,
    )
    call = prepare(origin.open_pool().engine(), request, ListSink(scratch))
    call.attend(call.wait, first=call.submit)
    if call.outcome == "done":
        call.reporter.notice(f"item {index} ran to its end without an error.")
    call.close_output()
    if call.error is not None:
        raise call.error
