"""Decides whether a magic's value is worth showing, and hides one that is not."""

import ast
import contextlib
import re
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbgpu._api.results import Results
from nbgpu._code.body import Body, last_expressions, parse_cell
from nbgpu._magics.words import outline
from nbgpu._objects import traits

# These only draw, but give numbers.
_DRAWING_CALL = re.compile(r"(plt|[\w.]*pyplot|ax\w*)(\[.*\])?\.(axis|(set_)?[xyz]lim|hist(2d)?|set|pie)")


def hide_needless_table(values: Results[Any], body: Body, shell: InteractiveShell) -> None:
    """Hide the `values` of a cell that ends in `;`, or that only prints or plots."""
    if ends_in_semicolon(body.source) or _only_prints_or_plots(body, values, shell):
        values._before_shown()
        hide(values, shell)


def ends_in_semicolon(cell: str) -> bool:
    """Whether the cell's code ends in `;`. IPython does not look inside a cell magic."""
    code = (outline(line).strip() for line in reversed(cell.splitlines()))
    return next(filter(None, code), "").endswith(";")


def _only_prints_or_plots(body: Body, values: list[Any], shell: InteractiveShell) -> bool:
    """Whether the items' `values` are only None, or what matplotlib gives back as it draws."""
    if all(value is None or _holds_only_drawings(value) for value in values):
        return bool(values)
    endings = last_expressions(parse_cell(body.lines, body.filename, shell.transform_cell).body)
    return bool(endings) and all(
        isinstance(each.value, ast.Call) and _DRAWING_CALL.fullmatch(ast.unparse(each.value.func))
        for each in endings
    )


def _holds_only_drawings(value: Any, depth: int = 3) -> bool:
    kind = type(value)
    if kind in traits.PLOT_RESULTS:
        return True
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype == object:
        value = list(value.flat)
    elif kind is dict:  # as from `boxplot`, some of whose lists are empty
        value = [part for part in value.values() if type(part) is not list or part]
    elif kind not in (list, tuple):
        return False
    return bool(depth and value) and all(_holds_only_drawings(part, depth - 1) for part in value)


def hide(value: object, shell: InteractiveShell) -> None:
    """Keep `value` from being shown as this cell's output. It still becomes `_`, and a caller gets it."""
    formatter: Any = shell.display_formatter
    printers, key = formatter.ipython_display_formatter.singleton_printers, id(value)
    if value is None or key in printers:
        return

    def stop_hiding(hidden: object = value) -> None:  # The default keeps the id from being used again.
        printers.pop(key, None)
        with contextlib.suppress(ValueError):
            shell.events.unregister("post_execute", stop_hiding)

    printers[key] = stop_hiding
    shell.events.register("post_execute", stop_hiding)
