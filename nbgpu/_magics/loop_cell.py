"""Runs or explains a %%gpu_map cell that has its own `for` loops."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from nbgpu._api.pool import workers_of
from nbgpu._api.results import Results
from nbgpu._calls.options import anchored, with_defaults

_BOTH_FORMS = """Put it above a cell that has a `for` loop, or give it the loop's heading:

    %%gpu_map                     %%gpu_map x in items -o results
    for x in items:               work(x)
        results.append(work(x))
"""
# Blank lines and comments, and then the line of %%time.
_TIME_MAGIC = re.compile(r"(?P<before>(?:[ \t]*(?:#.*)?\r?\n)*)[ \t]*%%time(?!\S)(?P<options>.*)")


def loop_cell(
    source: str,
    shell: InteractiveShell,
    cell_id: str | None,
    *,
    out: str | None = None,
    pool: object = None,
    copy: Sequence[str] = (),
    explain: bool = False,
    strict: bool = False,
    **given: Any,
) -> object:
    """Run the cell with its loops mapped, and give the value of its last expression."""
    # Most calls need not pay for these imports.
    from nbgpu._loops.divide.cell import LoopCell
    from nbgpu._loops.replay import explanation, history, running

    namespace, options = shell.user_ns, anchored(with_defaults(given))
    source, time_options = _without_time_magic(_lines_above(source, shell) + source)
    try:
        cell = LoopCell(source, shell.transform_cell)
    except SyntaxError:
        if not explain:
            history.note_failed_start(source, cell_id, namespace.get(out or ""), options)
        raise
    if not cell.loops:
        raise UsageError(f"%%gpu_map has no loop to map. {_BOTH_FORMS}")
    if explain:
        print(explanation.explain(cell, namespace, frozenset(copy)))
        return None
    workers = functools.partial(workers_of, pool)
    setting = running.CellOptions(options, out, frozenset(copy), strict, cell_id)
    run = running.CellRun(cell, namespace, workers, setting, Results).run
    return run() if time_options is None else _timed(run, time_options, shell)


def _lines_above(source: str, shell: InteractiveShell) -> str:
    """A blank line for each that the running cell has above %%gpu_map, as where it begins with %%time.

    Messages count lines from the magic's. With these before `source`, their numbers are the cell's own.
    """
    running = getattr(getattr(shell, "displayhook", None), "exec_result", None)
    whole, own = (running.info.raw_cell if running else "").rstrip(), source.rstrip()
    heading = whole.removesuffix(own).splitlines()
    is_this_cell = whole.endswith(own) and heading and heading[-1].lstrip().startswith("%%gpu_map")
    return "\n" * (len(heading) - 1) if is_this_cell else ""


def _without_time_magic(source: str) -> tuple[str, str | None]:
    """The source with a blank line in place of a leading %%time, and that one's options, or else None."""
    found = _TIME_MAGIC.match(source)
    if found is None:
        return source, None
    return found["before"] + source[found.end() :], found["options"].strip()


def _timed(run: Callable[[], object], options: str, shell: InteractiveShell) -> object:
    """Call `run` under IPython's own %%time, so that the options and the report are the usual ones."""
    time: Any = shell.magics_manager.magics["cell"]["time"]
    return time(options, "gpu_map()", local_ns={"gpu_map": run})
