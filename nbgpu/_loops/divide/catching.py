"""Finds out whether a cell can go on after an error in its loop, and which names it may read then."""

import ast
from collections.abc import Iterator, Set

from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.program import handles_errors
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.plan import LoopPlan


def can_catch(cell: ast.Module, loop: ast.For) -> bool:
    """Whether a handler or a `finally` is around the loop."""
    around = [each for each in syntax.statements(cell.body) if loop in syntax.statements([each])]
    return any(handles_errors(each) or getattr(each, "finalbody", None) for each in around)


def read_after_error(cell: ast.Module, loop: ast.For, survey: LoopSurvey) -> set[str] | None:
    """The names that the cell reads outside the loop, if it `can_catch`."""
    return survey.reads(*_outside(cell.body, loop)) if can_catch(cell, loop) else None


def _outside(block: list[ast.stmt], loop: ast.For) -> Iterator[ast.AST]:
    for statement in block:
        if statement is not loop:
            yield from syntax.heading(statement)
            for inner in syntax.blocks(statement):
                yield from _outside(inner, loop)


def for_handlers(plan: LoopPlan, read: Set[str] | None) -> LoopPlan:
    """The plan of a loop that keeps its counters and these names up to date, as any step may be its last."""
    names = plan.results & {*plan.counters, *(read or ())}
    steps = [
        step._replace(names=tuple(sorted({*step.names, *names}))) if step.is_exposed else step
        for step in plan.steps
    ]
    return plan._replace(
        steps=tuple(steps), always_bound=plan.always_bound - names, is_caught=read is not None
    )
