"""Divides a loop's body into work and bookkeeping, or refuses it."""

import ast
import copy
from collections.abc import Iterator, Sequence, Set

from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.chains import Chain, costly_calls, find_chain
from nbgpu._loops.divide.operands import Operands
from nbgpu._loops.divide.refusals import quoted, refusal
from nbgpu._loops.divide.roles import MODULES, Roles
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.tidying import Tidier
from nbgpu._loops.divide.variables import Describe

_SEE_ALL_NAMES = {"globals", "locals", "vars", "dir"}


class Division:
    """Raises if the text shows that passes depend on each other. `lines` are the cell's, for messages."""

    def __init__(
        self,
        targets: Set[str],
        body: list[ast.stmt],
        describe: Describe,
        copied: Set[str],
        lines: Sequence[str],
    ) -> None:
        self.lines = lines
        tidier = Tidier(copy.deepcopy(body), describe)
        self.survey = LoopSurvey(targets, tidier.body, describe)
        plain, peeking = (
            Roles(self.survey, copied, tidier.appended_to, may_peek=may) for may in (False, True)
        )
        # A peek can fail in the middle of the loop, so it must gain something.
        costs = [self._divide(roles) for roles in (plain, peeking)]
        if costs[0] <= costs[1]:
            self._divide(plain)
        if self._chain is not None:
            reason = f"each pass changes `{self._chain.name}`, and the next one's work needs it"
            raise refusal(reason, quoted(self._chain.lines, lines), copy=self._chain.name)
        if self.has_work:
            self._check_settings()
            self._check_names_are_plain()

    @property
    def breaks_at_home(self) -> bool:
        return syntax.may_break(self.roles.steps)

    @property
    def may_break(self) -> bool:
        return syntax.may_break(self.survey.body)

    def why_at_home(self) -> str:
        """Why a loop without work stays in the notebook."""
        if not self.survey.has_work(*self.survey.body):
            return "it calls only builtins"
        names = [
            f"`{name}`" for name in sorted(self.roles.sources | self.roles.outlets) if name.isidentifier()
        ]
        return f"all its calls need {', '.join(names) or 'the current figure'}, which only the notebook has"

    def where(self, *names: str) -> str:
        """The lines that use the names, for a message."""
        return quoted(self.survey.lines_with(set(names)), self.lines)

    def work_in(self, block: Sequence[ast.stmt]) -> Iterator[ast.AST]:
        """What the workers evaluate of a block."""
        for statement in block:
            if statement in self.operands:
                yield from self.operands[statement].parts
            else:
                yield from syntax.heading(statement)
                for inner in syntax.blocks(statement):
                    yield from self.work_in(inner)

    def _divide(self, roles: Roles) -> tuple[bool, bool, int]:
        """Take these roles. Gives a measure of what they leave to the notebook."""
        self.roles = roles
        self.operands = {step: Operands(step, roles) for step in roles.steps}
        self.has_work = self.survey.has_work(*self.work_in(self.survey.body))
        templates = {step: each.template for step, each in self.operands.items()}
        self._chain: Chain | None = find_chain(roles, templates, has_work=self.has_work)
        left = sum(len(costly_calls(roles, template)) for template in templates.values())
        return self._chain is not None, not self.has_work, left

    def _check_settings(self) -> None:
        """Refuse a loop whose passes hand on state in a module.

        Any library may read a module's variable, though no line of the loop names it.
        """
        for name in sorted(self.roles.sources & self.roles.written.keys()):
            if self.survey.kind(name) in MODULES:
                reason = f"passes leave something in the module `{name}` for those after them"
                advice = (
                    "Have every pass assign the same places at its start, or use a variable of the notebook."
                )
                raise refusal(
                    reason, quoted((s.lineno for s in self.roles.written[name]), self.lines), advice=advice
                )

    def _check_names_are_plain(self) -> None:
        for node in syntax.walk(*self.survey.body):
            match node:
                case ast.Call(ast.Name(name), arguments) if self.survey.kind(name) is None:
                    if name == "exec" or (name in _SEE_ALL_NAMES and not arguments):
                        reason = f"`{name}` hides which variables they share"
                        advice = "Name the variables, or keep the values in a dict."
                        raise refusal(reason, quoted([node.lineno], self.lines), advice=advice)
