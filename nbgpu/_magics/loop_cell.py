"""Runs or explains a %%gpu_map cell that has its own `for` loops."""

import functools
from collections.abc import Sequence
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


def loop_cell(
    source: str,
    shell: InteractiveShell,
    *,
    out: str | None = None,
    pool: object = None,
    copy: Sequence[str] = (),
    explain: bool = False,
    strict: bool = False,
    **given: Any,
) -> object:
    """Run the cell with its loops mapped, and give the value of its last expression."""
    from nbgpu._loops.divide.cell import LoopCell
    from nbgpu._loops.replay import explanation, running  # Most calls need not pay for these imports.

    namespace, options = shell.user_ns, anchored(with_defaults(given))
    try:
        cell = LoopCell(source, shell.transform_cell)
    except SyntaxError:
        if not explain:
            running.note_failed_start(namespace.get(out or ""), options)
        raise
    if not cell.loops:
        raise UsageError(f"%%gpu_map has no loop to map. {_BOTH_FORMS}")
    if explain:
        print(explanation.explain(cell, namespace, frozenset(copy)))
        return None
    workers = functools.partial(workers_of, pool)
    setting = running.CellOptions(options, out, frozenset(copy), strict)
    return running.CellRun(cell, namespace, workers, setting, Results).run()
