"""Tells whether a loop's figures are the passes' own, or must be drawn in the notebook.

A figure cannot be drawn on both sides. So if the bookkeeping draws on it, or it outlasts its pass, then all
lines that draw are bookkeeping. Only a function that opens a figure and ends it may run on either side.
"""

import ast

from nbgpu._code.paths import callee_word
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.roles import Roles
from nbgpu._loops.divide.survey import CLOSING, OPENING, LoopSurvey, draws_by_itself, may_draw
from nbgpu._loops.divide.variables import VariableKind

_TAKING = (VariableKind.OUTLET, VariableKind.TRACKER, VariableKind.CONTAINER)  # as `pdf` or `wandb` does


def outlast_passes(survey: LoopSurvey) -> bool:
    """Whether a pass may draw on a figure that was open before it began."""
    drawing = [each for each in syntax.statements(survey.body) if _draws(survey, *syntax.heading(each))]
    words = {each: _pyplot_words(survey, *syntax.heading(each)) for each in drawing}
    ifs = [each for each in syntax.statements(survey.body) if isinstance(each, ast.If)]
    branches = [set(syntax.statements(block)) for each in ifs for block in syntax.blocks(each)]

    def is_within(statement: ast.stmt, ends: frozenset[str]) -> bool:
        """Whether a pass that comes to this statement comes to one with such a word too."""
        return any(
            words[each] & ends and all(statement in branch for branch in branches if each in branch)
            for each in drawing
        )

    variables = filter(None, map(survey.variable, survey.reads(*survey.body)))
    ends = OPENING if any(each.has_figure for each in variables) else OPENING | CLOSING | {"clf"}
    return not all(is_within(each, ends) for each in drawing if not words[each] & CLOSING)


def are_drawn_by_steps(roles: Roles) -> bool:
    """Whether the bookkeeping uses the current figure, or draws on one that its pass has made."""
    survey, made = roles.survey, set[str]()
    for statement in syntax.statements(survey.body):
        parts = syntax.heading(statement)
        if (
            _draws(survey, *parts)
            or any(map(may_draw, syntax.walk(*parts)))
            or made & syntax.names_read(*parts)
        ):
            made |= syntax.names_bound(*parts)
    for step, is_split in roles.steps.items():
        for call in survey.calls(step):
            is_at_home = not is_split or roles.needs(call) or getattr(step, "value", None) is call
            callee = syntax.root(call.func, through_calls=True)
            only_takes = callee_word(call) == "savefig" or survey.kind(callee) in _TAKING
            if is_at_home and (_draws(survey, call) or (made & syntax.names_read(call) and not only_takes)):
                return True
    return False


def _pyplot_words(survey: LoopSurvey, *nodes: ast.AST) -> set[str]:
    """The functions of pyplot that the nodes may call. `figure("loss")` opens none, but goes back to one."""
    words = set()
    for node in syntax.walk(*nodes):
        match node:
            case ast.Call(ast.Attribute(attr="figure"), [ast.Constant(), *_]):
                pass
            case ast.Call(_, _, [ast.keyword("num", ast.Constant()), *_]):
                pass
            case ast.Call(ast.Attribute(owner, word)) if _uses_pyplot(survey, owner):
                words.add(word)
            case ast.Name() if _uses_pyplot(survey, node):
                words |= survey.words_of(node)
    return words


def _uses_pyplot(survey: LoopSurvey, *nodes: ast.AST) -> bool:
    return any(survey.kind(name) is VariableKind.PYPLOT for name in survey.reads(*nodes))


def _draws(survey: LoopSurvey, *nodes: ast.AST) -> bool:
    statements = (ast.Expr(each) if isinstance(each, ast.Call) else each for each in nodes)
    return _uses_pyplot(survey, *nodes) or any(map(draws_by_itself, syntax.walk(*statements)))
