"""Finds the chains that need no work, such as `n += 1` or `key, sub = split(key)`, and so can run ahead.

The notebook advances such a *counter* before the passes run, and gives each pass its value. The pass repeats
the statement, and the notebook confirms the value at the pass's turn. So a mistake here costs only speed.
"""

import ast
import copy
from collections.abc import Set

from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import VariableKind

_STATEMENTS = (ast.Assign, ast.AugAssign, ast.If, ast.Continue, ast.Break, ast.Pass)


class Counters:
    """The `names` of a loop's counters, and the statements that advance them, which run `ahead`.

    `changing` are the variables that must not be read ahead. Only with `is_eager` may a counter be an array,
    or be advanced by a library's function, from the pass's own numbers, or in an inner loop.
    """

    def __init__(self, survey: LoopSurvey, copied: Set[str], changing: Set[str], *, is_eager: bool) -> None:
        self._survey, self._changing, self._is_eager = survey, changing, is_eager
        self.names = {name for name in survey.carried - copied if self._is_value(name)}
        while True:
            self._light: list[ast.stmt] = []
            self._known: set[str] = set()  # the pass's own names that the light statements so far give values
            self.ahead = self._slice(survey.body)
            light = set(syntax.statements(self._light))
            others = [each for each in syntax.statements(survey.body) if each not in light]
            lost = self.names & syntax.names_bound(
                *(part for each in others for part in syntax.heading(each))
            )
            if not lost:
                break
            self.names -= lost
        readers = [
            part
            for statement in syntax.statements(survey.body)
            for part in syntax.heading(statement)
            if statement not in self._light or any(syntax.jumps([statement]))
        ]
        if survey.reads(*readers).isdisjoint(syntax.names_bound(*self._light) if is_eager else self.names):
            self.names = set()

    def _is_value(self, name: str) -> bool:
        variable = self._survey.variable(name)
        is_data = self._is_eager and variable is not None and variable.is_data
        return is_data or self._survey.kind(name) is VariableKind.PLAIN

    def _slice(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """The statements that need only counters, items and constants, up to a `continue` that needs more."""
        found: list[ast.stmt] = []
        for statement in block:
            if self._is_light(statement):
                self._light.append(statement)
                self._known |= self._temporaries(statement)
                found.append(statement)
            elif any(isinstance(jump, ast.Continue) for jump in syntax.jumps([statement])):
                break
            elif self._is_eager and isinstance(statement, ast.For) and self._can_repeat(statement):
                loop = copy.copy(statement)
                loop.iter, loop.body = syntax.without_bar(loop.iter), self._slice(loop.body)
                found += [loop] if loop.body else []
        return found

    def _temporaries(self, statement: ast.stmt) -> set[str]:
        """The pass's own names that this assignment binds, and no other statement."""
        survey = self._survey
        if not (self._is_eager and isinstance(statement, ast.Assign) and statement in survey.body):
            return set()
        others = [each for each in survey.body if each is not statement]
        changed = syntax.names_bound(*others) | {write.name for write in survey.writes(*others)}
        return syntax.names_bound(statement) - changed - survey.carried - survey.targets

    def _can_repeat(self, loop: ast.For) -> bool:
        """Whether an inner loop's items can be made ahead, and a second time."""
        items, survey = syntax.without_bar(loop.iter), self._survey
        names = syntax.names_read(items)
        kinds = (VariableKind.PLAIN, VariableKind.CONTAINER, None)
        is_fixed = names.isdisjoint({*survey.rebound, *self._changing}) and not survey.has_work(items)
        is_simple = all(survey.kind(name) in kinds for name in names)
        return is_fixed and is_simple and not (loop.orelse or syntax.may_break(loop.body))

    def _is_light(self, statement: ast.stmt) -> bool:
        survey, inner = self._survey, list(syntax.statements([statement]))
        if not all(isinstance(each, _STATEMENTS) for each in inner):
            return False
        bound, writes = syntax.names_bound(statement), {write.name for write in survey.writes(statement)}
        if self._is_eager and bound & self.names:
            callees = (syntax.root(call.func) for call in survey.calls(statement))
            if any(survey.kind(callee) is not VariableKind.IMPORT for callee in callees):
                return False
            is_in_place = any(survey.kind(name) is not VariableKind.PLAIN for name in writes)
            if is_in_place or not (bound & survey.carried | writes) <= self.names:
                return False
        elif survey.has_work(statement) or not bound | writes <= self.names | self._temporaries(statement):
            return False
        parts = list(syntax.walk(statement))
        measured = {p.args[0] for p in parts if isinstance(p, ast.Call) and ast.unparse(p.func) == "len"}
        simple = (VariableKind.PLAIN, None, *([VariableKind.IMPORT] if self._is_eager else []))
        for part in parts:
            if (
                isinstance(part, ast.Name)
                and isinstance(part.ctx, ast.Load)
                and part.id not in self.names | self._known
            ):
                is_fixed = part.id not in survey.rebound and part.id not in self._changing
                is_simple = part in measured or survey.kind(part.id) in simple
                if not (is_fixed and is_simple) or part.id in ("print", "input"):
                    return False
        return True
