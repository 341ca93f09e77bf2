"""Finds where the bookkeeping of a divided loop holds the very work that was to run side by side."""

import ast
from collections.abc import Mapping
from typing import NamedTuple

from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.roles import Roles
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import VariableKind


class Chain(NamedTuple):
    """A variable that each pass changes, and that a call in the next one needs."""

    name: str
    lines: list[int]


def costly_calls(roles: Roles, template: ast.stmt) -> list[ast.Call]:
    """The calls of the user's functions and of models, and those of methods of what the pass has made."""
    survey, found = roles.survey, []
    for call in survey.calls(template):
        callee = syntax.root(call.func, through_calls=True)
        kind, is_kept = survey.kind(callee), callee in roles.sources | roles.outlets
        if (
            survey.is_model(callee)
            or kind is VariableKind.FUNCTION
            or (
                not is_kept
                and (callee in survey.bound or kind in (VariableKind.OBJECT, VariableKind.OPTIMIZER))
            )
        ):
            found.append(call)
    return found


def hands_over_function(survey: LoopSurvey, statement: ast.stmt, template: ast.stmt) -> bool:
    """Whether a step makes a call that may run a model or a function of the user's, which it is given."""
    parts = list(syntax.walk(statement))
    callees = {part for call in parts if isinstance(call, ast.Call) for part in ast.walk(call.func)}
    given = {part for call in parts if isinstance(call, ast.Call) for part in call.args} | (
        set(parts) - callees
    )
    names = (part.id for part in given if isinstance(part, ast.Name))
    has_lambda = any(isinstance(part, ast.Lambda) and survey.has_work(part.body) for part in given)
    return bool(survey.calls(template)) and (has_lambda or any(map(survey.is_function, names)))


def find_chain(roles: Roles, templates: Mapping[ast.stmt, ast.stmt], *, has_work: bool) -> Chain | None:
    """Find costly bookkeeping that each pass needs from the one before.

    `templates` has what is left of each step for the notebook. `has_work` is about the workers.
    Beside other work, a function may well fold results, so then only a model that is fed its own counts.
    """
    survey, origins = roles.survey, origins_of(roles)
    for statement, template in templates.items():
        for call in costly_calls(roles, template):
            needed = roles.needs(call) or (set() if has_work else roles.needs(statement) or roles.kept)
            suspects = {source for name in needed for source in origins[name]} & roles.sources
            if has_work:
                fed = {name for name in suspects if not origins[name].isdisjoint(roles.changes(statement))}
                uses_model = any(map(survey.is_model, survey.reads(call.func)))
                suspects = fed | suspects & {syntax.root(call.func)} if uses_model else set()
            if suspects:
                name = min(suspects, key=lambda each: (each not in needed, survey.lines_with({each}), each))
                writers = [each.lineno for each in templates if name in roles.changes(each)]
                return Chain(name, [call.lineno, *writers[:1]])
    return None


def origins_of(roles: Roles) -> dict[str, set[str]]:
    """For each kept name, the kept names whose values can reach it, itself among them."""
    origins = {name: {name} for name in roles.kept}
    flows = [(roles.needs(s) & roles.survey.reads(s), roles.changes(s) & roles.kept) for s in roles.steps]
    for _ in flows:
        for needs, changed in flows:
            for name in changed:
                origins[name].update(*(origins[each] for each in needs))
    return origins
