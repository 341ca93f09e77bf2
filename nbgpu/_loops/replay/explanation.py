"""`--explain`: shows where each line of a cell would run. It runs none, so it must guess at some names."""

import ast
import contextlib
import functools
import sys
from collections.abc import Set
from typing import Any

from nbgpu._code.paths import callee_word
from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LoopCell, nested_loop
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.variables import Variable, VariableKind
from nbgpu._loops.notebook_code import is_outlet_class
from nbgpu._loops.replay.grid import changed_below
from nbgpu._loops.replay.variable_kinds import Variables, kind_of_value
from nbgpu._objects.loaders import loading_of

_MAKE_OUTLETS = {
    "open",
    "subplots",
    "subplot",
    "figure",
    "gca",
    "axes",
    "trange",
    "writer",
    "init",
    "start_run",
}
_CONTAINERS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_MEANINGS = {
    "workers": "runs in the workers, one pass an item",
    "notebook": "runs in the notebook; in a loop, in the order of the passes",
    "split": "the workers compute the parts after the arrow, and the notebook does the rest",
    "both": "happens in the workers and in the notebook",
    "ahead": "is counted in the notebook, ahead of the passes",
}


class _Guesses:
    """Describes names as they will be once some statements of the cell have run."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._present = namespace, Variables(namespace, frozenset(), {})
        self._bound: dict[str, Variable | None] = {}

    def __call__(self, name: str) -> Variable | None:
        return self._bound[name] if name in self._bound else self._present(name)

    def run(self, statement: ast.stmt) -> None:
        for part in syntax.heading(statement):
            value = getattr(part, "context_expr", None) or getattr(part, "value", None)
            self._bound |= {name: self._made_by(statement, value, name) for name in syntax.names_bound(part)}

    def bind_targets(self, loop: ast.For) -> None:
        pairs = [(loop.target, loop.iter)]
        if isinstance(loop.iter, ast.Call) and callee_word(loop.iter) == "zip":
            pairs = list(zip(getattr(loop.target, "elts", []), loop.iter.args, strict=False)) or pairs
        for target, items in pairs:
            source = self(syntax.root(items, through_calls=True) or "")
            is_axes = source and source.kind is VariableKind.OUTLET and "ax" in ast.unparse(items)
            kind = (
                VariableKind.OUTLET
                if is_axes
                else VariableKind.PLAIN
                if _is_immutable(items, self._namespace)
                else VariableKind.OBJECT
            )
            self._bound |= dict.fromkeys(syntax.names_bound(target), Variable(kind))

    def _made_by(self, statement: ast.stmt, value: ast.expr | None, name: str) -> Variable | None:
        if isinstance(statement, syntax.DEFINITIONS):
            words = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
            return Variable(VariableKind.FUNCTION, frozenset(syntax.names_read(statement)), frozenset(words))
        if isinstance(statement, ast.Import | ast.ImportFrom):
            modules = [each.name for each in statement.names if (each.asname or each.name) == name]
            module = sys.modules.get(modules[0]) if modules and isinstance(statement, ast.Import) else None
            return Variable(
                kind_of_value(module)
                if module
                else VariableKind.PYPLOT
                if name == "plt"
                else VariableKind.IMPORT
            )
        if isinstance(statement, ast.Assign) and isinstance(value, ast.Tuple):
            names = [getattr(each, "id", None) for each in getattr(statement.targets[0], "elts", [])]
            value = (
                value.elts[names.index(name)] if name in names and len(names) == len(value.elts) else value
            )
        if isinstance(value, ast.Constant | ast.UnaryOp):
            return Variable(VariableKind.PLAIN)
        if isinstance(value, _CONTAINERS):
            return Variable(VariableKind.CONTAINER)
        if isinstance(value, ast.Call) and self._makes_outlet(value):
            return Variable(VariableKind.OUTLET)
        return self._present(name) or Variable(VariableKind.OBJECT)

    def _makes_outlet(self, call: ast.Call) -> bool:
        first, *rest = ast.unparse(call.func).split(".")
        with contextlib.suppress(Exception):
            if is_outlet_class(functools.reduce(getattr, rest, self._namespace[first])):
                return True
        return callee_word(call) in (*_MAKE_OUTLETS, "tqdm", "SummaryWriter")


def explain(cell: LoopCell, namespace: dict[str, Any], copied: Set[str]) -> str:
    marks: dict[int, str] = {}
    notes: dict[int, str] = {}
    remarks, guesses = [], _Guesses(namespace)
    inside = {each for loop in cell.loops for each in syntax.statements(loop.body)}
    for statement in syntax.statements(cell.tree.body):
        if statement not in inside:
            _mark(marks, statement, "notebook")
            guesses.run(statement)
        if statement in cell.loops and isinstance(statement, ast.For):
            try:
                remarks.append(_explain_loop(cell, statement, guesses, copied, marks, notes, namespace))
            except Conflict as conflict:
                _mark(marks, statement, "notebook")
                remarks.append(f"Line {statement.lineno}: {conflict.notice(cell.lines)}")
    rows = [
        f"{number:>3} {marks.get(number, ''):<8} | {line.rstrip()}{notes.get(number, '')}"
        for number, line in enumerate(cell.lines[1:], 2)
        if line.strip()
    ]
    legend = [f"{mark}: {meaning}" for mark, meaning in _MEANINGS.items() if mark in marks.values()]
    return "\n".join([*rows, "", *legend, *remarks])


def _explain_loop(
    cell: LoopCell,
    loop: ast.For,
    guesses: _Guesses,
    copied: Set[str],
    marks: dict[int, str],
    notes: dict[int, str],
    namespace: dict[str, Any],
) -> str:
    line, targets = loop.lineno, syntax.names_bound(loop.target)
    guesses.bind_targets(loop)
    loaders = " and ".join(f"`{name}`" for name in _loaders_in(loop.iter, namespace))
    reading = f" The workers read the batches of {loaders}, if that gives the same." if loaders else ""
    while (
        (inner := nested_loop(loop))
        and _is_immutable(loop.iter, namespace)
        and changed_below(inner, targets, guesses) is not None
    ):
        loop, targets = inner, targets | syntax.names_bound(inner.target)
        guesses.bind_targets(loop)
        _mark(marks, loop, "notebook")
    for statement in syntax.statements(loop.body):
        _mark(marks, statement, "")
    division = Division(targets, loop.body, guesses, copied, cell.lines)
    roles = division.roles
    within_steps = {each for step in roles.steps for each in syntax.statements([step])}
    counting = set(syntax.statements(roles.runs_ahead()))
    for statement in syntax.statements(division.survey.body):
        parts = [
            part
            for part in getattr(division.operands.get(statement), "parts", ())
            if division.survey.has_work(part)
        ]
        if not division.has_work or statement in within_steps:
            mark = "split" if parts and division.has_work else "notebook"
        elif statement in counting and roles.changes(statement):
            mark = "ahead"
        else:
            mark = "both" if roles.is_mirror(statement) else "workers"
        if statement.lineno not in notes:
            _mark(marks, statement, mark)
        if mark == "split":
            texts = (ast.unparse(part).removeprefix("<pass>.listed") for part in parts)
            notes[statement.lineno] = f"   <- {', '.join(texts)}"
    if not division.has_work:
        return f"Line {line}: the loop stays in the notebook, as {division.why_at_home()}."
    kept = ", ".join(f"`{name}`" for name in sorted(roles.kept) if name.isidentifier())
    keeps = f" The notebook keeps {kept}." if kept else ""
    return f"Line {line}: the loop is mapped over {', '.join(sorted(targets))}.{keeps}{reading}"


def _loaders_in(items: ast.expr, namespace: dict[str, Any]) -> list[str]:
    """The variables whose batches a heading only passes on, and whose data sets the workers can read."""
    if isinstance(items, ast.Call) and callee_word(items) in ("tqdm", "enumerate", "zip"):
        return [name for each in items.args for name in _loaders_in(each, namespace)]
    return [items.id] if isinstance(items, ast.Name) and loading_of(namespace.get(items.id)) else []


def _mark(marks: dict[int, str], statement: ast.stmt, mark: str) -> None:
    """Mark a statement's lines. Those of its blocks get their own marks afterwards."""
    marks.update(dict.fromkeys(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1), mark))


def _is_immutable(items: ast.expr, namespace: dict[str, Any]) -> bool:
    """Whether a loop's items are plainly numbers, strings and the like."""
    if isinstance(items, ast.Call) and callee_word(items) in ("tqdm", "enumerate", "zip", "product"):
        return all(_is_immutable(each, namespace) for each in items.args)
    if isinstance(items, ast.Call):
        return callee_word(items) in ("range", "trange", "arange", "linspace", "logspace")
    with contextlib.suppress(Exception):
        values = namespace[items.id] if isinstance(items, ast.Name) else ast.literal_eval(items)
        return (
            type(values) in (list, tuple, range, str, dict)
            and kind_of_value(tuple(values)[:1]) is VariableKind.PLAIN
        )
    return False
