"""Tells from the text which variables are likely to only collect results, and which to be scratch space.

The changes to a collector are best made in the notebook, as bookkeeping, and those to scratch space in the
workers, as work. Either way the run observes what happens, so these guesses decide only how quick it is.
"""

import ast
from collections.abc import Mapping

from nbgpu._code.paths import Via
from nbgpu._code.writes import Write, WriteKind
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import VariableKind

Written = Mapping[str, list[ast.stmt]]
"""The notebook's variables that a loop writes to, each with the statements that do."""

_OBJECTS = (VariableKind.CONTAINER, VariableKind.OBJECT, VariableKind.NETWORK)


def only_collects(survey: LoopSurvey, name: str) -> bool:
    """Whether the loop only hands its results to a variable, in calls whose values it drops."""
    uses = [
        part
        for statement in syntax.statements(survey.body)
        for part in syntax.heading(statement)
        if name in survey.reads(part)
    ]
    calls = [each.value for each in uses if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)]
    given = [part for call in calls for part in (*call.args, *call.keywords)]
    has_results = survey.has_work(*given) or not survey.reads(*given).isdisjoint(survey.rebound)
    are_its_own = all(syntax.root(call.func) == name for call in calls) and name not in survey.reads(*given)
    return len(calls) == len(uses) and are_its_own and has_results and not survey.runs_as_model(name)


def cleared_first(survey: LoopSurvey, written: Written) -> set[str]:
    """The variables that the loop empties before it does anything else with them."""
    found = set()
    for name, (first, *_) in written.items():
        numbers = survey.lines_with({name})
        is_clearing = any(write.name == name and write.callee == "clear" for write in survey.writes(first))
        if is_clearing and _is_traceable(survey, name) and first.lineno == numbers[0] and len(numbers) > 1:
            found.add(name)
    return found


def assigned_first(survey: LoopSurvey, written: Written) -> set[str]:
    """The variables that the loop only assigns parts of, and before it reads them.

    Either those are the same parts in every pass, or nothing looks at the variable as a whole.
    """
    found = set()
    parts = list(syntax.walk(*survey.body))
    subscripted = {part.value for part in parts if isinstance(part, ast.Subscript)}
    for name, (first, *_) in written.items():
        writes = _writes_to(survey, name)
        are_fixed = all(write.path.has_only(Via.ATTRIBUTE, Via.KEY) for write in writes)
        uses = {part for part in parts if isinstance(part, ast.Name) and part.id == name}
        is_read_by_key = uses <= subscripted and name not in survey.read_by_functions()
        is_first = isinstance(first, ast.Assign) and name not in survey.reads(first.value)
        if (
            _is_traceable(survey, name)
            and is_first
            and first.lineno == survey.lines_with({name})[0]
            and _only_assign(writes)
            and (are_fixed or is_read_by_key)
        ):
            found.add(name)
    return found


def is_put_back(survey: LoopSurvey, name: str) -> bool:
    """Whether the loop only assigns to parts of a variable, and to one of them twice, as an ablation does.

    A table does not count, since it has other columns afterwards even if they are equal.
    """
    variable, writes = survey.variable(name), _writes_to(survey, name)
    places = [ast.unparse(write.target) for write in writes if write.target is not None]
    is_possible = variable is not None and variable.kind in _OBJECTS and not variable.is_table
    return is_possible and _only_assign(writes) and len(set(places)) < len(places)


def is_set_for_each_pass(survey: LoopSurvey, name: str) -> bool:
    """Whether the loop only assigns to a variable's attributes or keys, or puts back what it assigns."""
    return is_put_back(survey, name) or (
        _is_traceable(survey, name) and _only_assign(_writes_to(survey, name))
    )


def _writes_to(survey: LoopSurvey, name: str) -> list[Write]:
    return [write for write in survey.writes(*survey.body) if write.name == name]


def _only_assign(writes: list[Write]) -> bool:
    return all(write.kind is WriteKind.ASSIGN for write in writes)


def _is_traceable(survey: LoopSurvey, name: str) -> bool:
    variable = survey.variable(name)
    return variable is not None and variable.kind in _OBJECTS and not variable.is_data
