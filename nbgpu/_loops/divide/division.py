"""Divides a loop's body into work and bookkeeping, or finds that its passes depend on each other."""

import ast
import copy
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from nbgpu._code.paths import callee_word
from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide import collectors, figures, syntax
from nbgpu._loops.divide.chains import Chain, costly_calls, find_chain, hands_over_function
from nbgpu._loops.divide.operands import Operands
from nbgpu._loops.divide.roles import MODULES, Roles
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.tidying import Tidier, opens
from nbgpu._loops.divide.variables import Describe, VariableKind

_SEE_ALL_NAMES = {"globals", "locals", "vars", "dir"}
NAME_THE_VARIABLES = "Name the variables in the code, or keep the values in a dict."


class Cost(NamedTuple):
    """What a way to divide a loop leaves to the notebook. Less is better."""

    has_chain: bool
    lacks_work: bool
    costly_calls: int
    handed_functions: int = 0  # steps that give a call one of the user's functions, as `apply(f)` does


class Division:
    """Raises a `Conflict` if the text shows that passes depend on each other.

    The text allows several ways to divide a loop. It takes the one that leaves least to the notebook. None
    needs to be right about what a call does, since the run observes that.

    Args:
        targets: The names that the loop's heading binds.
        body: Its statements.
        describe: Tells about the notebook's variables.
        copied: The names of `--copy`.
        lines: The cell's, for messages.
        collecting: The variables that a run has shown calls to change. Such calls become bookkeeping.
        shared: Those that it has shown the work to read under other names. Writes to them are work.
        is_basic: Try only the ways that the records of a released checkpoint can have been made in.
    """

    def __init__(
        self,
        targets: Set[str],
        body: list[ast.stmt],
        describe: Describe,
        copied: Set[str],
        lines: Sequence[str],
        collecting: Set[str] = frozenset(),
        shared: Set[str] = frozenset(),
        *,
        is_basic: bool = False,
    ) -> None:
        self.lines, self.shared = lines, shared
        self._copied, self._tries_only_basic = copied, is_basic

        def choose(written: Set[str], *, draws_at_home: bool) -> Roles:
            tidier = Tidier(copy.deepcopy(body), describe, written)
            self.survey = LoopSurvey(targets, tidier.body, describe, collecting, draws_at_home=draws_at_home)
            self._check_optimizers(copied)
            return self._choose(tidier.at_home)

        basic = choose(set(), draws_at_home=False)
        self.shares_figure = figures.outlast_passes(self.survey)
        if self.shares_figure or figures.are_drawn_by_steps(self.roles):
            basic = choose(set(), draws_at_home=True)
        if written := self._files_of_steps():
            basic = choose(written, draws_at_home=self.survey.draws_at_home)
        shown = {*basic.headings(), *basic.survey.log_calls}
        is_as_released = shown <= basic.steps.keys() and not basic.last_file_calls()
        self.is_basic = self.roles is basic and (is_basic or is_as_released)
        if self._chain is not None:
            name, numbers = self._chain
            raise Conflict(
                f"each pass changes `{name}`, and the next one's work needs it", [name], lines=numbers
            )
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

    def work_in(self, block: Sequence[ast.stmt]) -> Iterator[ast.AST]:
        """What the workers evaluate of a block."""
        for statement in block:
            if statement in self.operands:
                yield from self.operands[statement].parts
            else:
                yield from syntax.heading(statement)
                for inner in syntax.blocks(statement):
                    yield from self.work_in(inner)

    def models_at_home(self) -> list[tuple[int, str]]:
        """The models that the bookkeeping runs in every pass, or has a function run, each after its line."""
        found = []
        for step, each in self.operands.items():
            calls = costly_calls(self.roles, each.template) if self.roles.steps[step] else []
            dropped = getattr(each.template, "value", None) if isinstance(step, ast.Expr) else None
            callees = [call.func for call in calls if call is not dropped and isinstance(call.func, ast.Name)]
            for name in filter(self.survey.is_model, sorted(self.survey.reads(*callees))):
                variable = self.survey.variable(name)
                if variable and (variable.has_weights or variable.kind is VariableKind.MODEL):
                    found.append((step.lineno, name))
        return found

    def work_at_home(self) -> int:
        """How many calls the bookkeeping makes of models, and of the user's code for its value."""
        templates = [each.template for each in self.operands.values()]
        dropped = [each.value for each in syntax.statements(templates) if isinstance(each, ast.Expr)]
        calls = (call for template in templates for call in costly_calls(self.roles, template))
        is_model = self.survey.is_model
        return sum(
            each not in dropped or is_model(syntax.root(each.func, through_calls=True)) for each in calls
        )

    def _choose(self, at_home: Set[str]) -> Roles:
        """Take the best way. Gives the basic one."""
        survey, is_basic = self.survey, self._tries_only_basic

        def roles(peeks: bool, scratch: Set[str] = frozenset(), eager: bool = False) -> Roles:
            ways = {"may_peek": peeks, "is_eager": eager, "is_basic": is_basic}
            return Roles(survey, self._copied, at_home, scratch | self.shared, **ways)

        # Each later way speculates more, so it must gain something.
        basic = min(roles(False), roles(True), key=lambda way: self._divide(way)[:3])
        ways = [basic]
        if not is_basic:
            cleared = collectors.cleared_first(survey, basic.written)
            ways = [roles(False, cleared), roles(True, cleared)] if cleared else ways
            if min(map(self._divide, ways)) != Cost(False, False, 0):
                assigned = collectors.assigned_first(survey, basic.written)
                assigned |= {name for name in basic.written if collectors.is_put_back(survey, name)}
                for scratch in (cleared, cleared | assigned):
                    ways += [
                        roles(peeks, scratch, eager) for eager in (False, True) for peeks in (False, True)
                    ]
        self._divide(min(ways, key=self._divide))
        return basic

    def _files_of_steps(self) -> set[str]:
        """The files that the work would open for writing, and that the bookkeeping uses. None can travel."""
        used = syntax.names_read(*(each.template for each in self.operands.values()))
        found = set()
        for node in reversed(list(syntax.walk(*self.work_in(self.survey.body)))):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.withitem(value, ast.Name(name)) if (
                    name in used
                ):
                    found |= {name} if opens(value) else set()
                    if isinstance(value, ast.Call) and callee_word(value).lower().endswith("writer"):
                        used |= syntax.names_read(value)
        return found

    def _divide(self, roles: Roles) -> Cost:
        """Take these roles."""
        self.roles = roles
        self.operands = {step: Operands(step, roles) for step in roles.steps}
        self.has_work = self.survey.has_work(*self.work_in(self.survey.body))
        templates = {step: each.template for step, each in self.operands.items()}
        self._chain: Chain | None = find_chain(roles, templates, has_work=self.has_work)
        left = sum(len(costly_calls(roles, template)) for template in templates.values())
        handed = sum(hands_over_function(self.survey, step, each) for step, each in templates.items())
        return Cost(self._chain is not None, not self.has_work, left, handed)

    def _check_optimizers(self, copied: Set[str]) -> None:
        """Spare an epoch loop the pass that would show what its text does."""
        survey = self.survey
        for node in () if "load_state_dict" in survey.words else syntax.walk(*survey.body):
            match node:
                case ast.Call(ast.Attribute(ast.Name(name), "step")) if name not in {*copied, *survey.bound}:
                    if survey.kind(name) is VariableKind.OPTIMIZER:
                        reason = f"`{name}` trains a model, and each pass goes on from the last"
                        raise Conflict(reason, [name], lines=[node.lineno])

    def _check_settings(self) -> None:
        """Raise for a loop whose passes hand on state in a module.

        Any library may read a module's variable, though no line of the loop names it.
        """
        for name in sorted(self.roles.sources & self.roles.written.keys()):
            if self.survey.kind(name) in MODULES:
                raise Conflict(
                    f"passes leave something in the module `{name}` for those after them",
                    [name],
                    lines=[each.lineno for each in self.roles.written[name]],
                    advice="Have every pass assign the same places at its start, or use a variable instead.",
                )

    def _check_names_are_plain(self) -> None:
        for node in syntax.walk(*self.survey.body):
            match node:
                case ast.Call(ast.Name(name), arguments) if self.survey.kind(name) is None:
                    if name == "exec" or (name in _SEE_ALL_NAMES and not arguments):
                        reason = f"`{name}` hides which variables the passes share"
                        raise Conflict(reason, lines=[node.lineno], advice=NAME_THE_VARIABLES)
