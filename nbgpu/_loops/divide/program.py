"""Compiles a divided loop: one body for the workers, and a step for each bookkeeping statement."""

import ast
import copy
import dataclasses
import hashlib
from collections.abc import Sequence
from types import CodeType
from typing import Any

from nbgpu._code.body import Body
from nbgpu._code.names import code_facts
from nbgpu._code.write_backs import WriteBacks
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.chains import origins_of
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.variables import VariableKind
from nbgpu._loops.plan import LoopPlan, Reach, StepPlan

JUMP = "<jump>"
STEP_NAMES = (JUMP, "<once>")  # which the code of a step binds
_STEP = 'JUMP = "break"\nfor ONCE in (0,):\n    block\n    JUMP = None\n    break\nelse: JUMP = "continue"'
_PASS = "for ONCE in (0,): block\nelse: PASS.go_on()"
_KEEPERS = {"append", "appendleft", "add", "insert"}
_PRINTING = {"print", "display"}
_FOR_FUNCTIONS = (VariableKind.LOGGER, VariableKind.PYPLOT)  # A function of the work may use the worker's.


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """What the notebook does for one event of a pass. Its `code` leaves in `JUMP` how it ended."""

    code: CodeType
    line: int
    name: str  # the variable that it is about, for messages
    names: frozenset[str] = frozenset()  # all kept names that it reads or changes
    is_peek: bool = False  # `code` is an expression whose value the work has already used
    is_tried: bool = False  # it stands in a `try` whose handlers are in the worker
    source: str = ""  # the variable that keeps it in the notebook, for messages
    only_binds: bool = False  # it has no effect but on names
    reads: frozenset[str] = frozenset()  # all of the notebook's names that it may read
    may_change: bool = False  # objects that it is given, or finds in its variables
    may_fill: bool = False  # it gives the pass's own objects to a function of the user's
    calls_code: bool = False  # which may change all that it reads
    may_print: bool = False
    may_use_files: bool = False
    has_effects: bool = True  # on variables or on anything else but the screen
    is_repeatable: bool = False  # where it has lacked memory, it has had no effect
    place: CodeType | None = None  # of an assignment on both sides: gives the object that it writes to
    lookup: CodeType | None = None  # as of `scores[name]`, which may add a key before an operand raises


class Program:
    """The compiled code of a divided loop.

    `body` and `plan` are for the workers; `steps` and `ahead`, which advances the counters, stay here.
    In the methods, `later` is what may run after a statement in the same pass, and `around` what it is in.
    """

    def __init__(self, division: Division, source: str, filename: str) -> None:
        self.division, self.steps = division, list[Step]()
        self._survey, self._roles = survey, roles = division.survey, division.roles
        self._filename, self._plans, self._texts = filename, list[StepPlan](), list[str]()
        self._read_by_work = survey.reads(*division.work_in(survey.body), *roles.echoes)
        self._origins, self._telling = origins_of(roles), roles.telling_of_errors()
        start = survey.body[0]
        code = self._compiled(syntax.at(start, _PASS, block=self._block(survey.body, [], [])))
        counting = roles.runs_ahead()
        self.ahead = compile_step(counting, filename) if counting else None
        self.plan = plan = self._plan()
        facts = code_facts(code)
        reads = dict.fromkeys(facts.reads - plan.withheld, plan.withheld)
        lines = list(division.lines)
        self.body = Body(source, None, filename, lines, code, reads, facts.stores, WriteBacks(), facts, True)

    def _plan(self) -> LoopPlan:
        survey, roles = self._survey, self._roles
        own = survey.bound - roles.kept - roles.copied
        used = self._read_by_work | {name for step in self._plans for name in step.names}
        for_functions = {name for name in roles.kept if survey.kind(name) in _FOR_FUNCTIONS}
        deletions = [each for each in syntax.statements(survey.body) if isinstance(each, ast.Delete)]
        lasting = {name for name in survey.reads(*survey.body) if survey.kind(name) is VariableKind.LASTING}
        return LoopPlan(
            shape=hashlib.sha256(ascii(self._texts).encode()).hexdigest()[:16],
            steps=tuple(self._plans),
            inputs=tuple(sorted((survey.targets - roles.outlets) & (used | survey.rebound - roles.kept))),
            counters=tuple(sorted(roles.counters)),
            results=frozenset(own & survey.rebound),
            always_bound=frozenset(
                () if self.division.breaks_at_home else survey.always_bound - roles.counters
            ),
            deleted=frozenset(syntax.names_bound(*deletions) & own),
            withheld=frozenset(own | roles.kept - roles.peeked - for_functions | survey.targets),
            echoed=frozenset(syntax.names_bound(*roles.echoes)),
            copied=frozenset(roles.copied),
            traced=frozenset((name,) for name in roles.scratch - roles.kept),
            read_by_functions=frozenset(
                (survey.read_by_functions() | survey.read_by_lambdas()) & (own | roles.copied)
            ),
            assigned_globals=frozenset(
                survey.stored_by_functions(*self.division.work_in(survey.body))
                - survey.bound
                - roles.kept
                - roles.copied
                - lasting
            ),
        )

    def _block(self, block: list[ast.stmt], later: list[ast.stmt], around: list[ast.stmt]) -> list[ast.stmt]:
        compiled = []
        for position, statement in enumerate(block):
            following = [*block[position + 1 :], *later]
            if statement in self._roles.steps:
                compiled += self._record(statement, following, around)
                compiled += [statement] if statement in self._roles.echoes else []
            elif self._roles.is_mirror(statement):
                compiled += self._mirror(statement, following)
            else:
                compiled.append(self._work(statement, following, around))
        return compiled

    def _work(self, whole: Any, later: list[ast.stmt], around: list[ast.stmt]) -> Any:
        """A statement or an expression for the worker, with the bookkeeping in its blocks taken out."""
        inner = syntax.blocks(whole) if isinstance(whole, ast.stmt) else []
        if inner and not isinstance(whole, ast.If):
            later = [*later, whole]

        def rebuilt(node: Any) -> Any:
            if isinstance(node, list):
                is_block = any(node is each for each in inner)
                return self._block(node, later, [*around, whole]) if is_block else list(map(rebuilt, node))
            if not isinstance(node, ast.AST):
                return node
            if node in self._roles.peeks:
                return self._peek(node)
            node = copy.copy(node)
            vars(node).update({field: rebuilt(value) for field, value in ast.iter_fields(node)})
            if isinstance(node, ast.ExceptHandler):
                node.body[:0] = syntax.at(node, "PASS.caught()")
            return node

        return rebuilt(whole)

    def _record(self, statement: ast.stmt, later: list[ast.stmt], around: list[ast.stmt]) -> list[ast.stmt]:
        roles, operands = self._roles, self.division.operands[statement]
        parts = ast.List([self._work(part, [], []) for part in operands.parts], ast.Load())
        changed, needed = roles.changes(statement) & roles.kept, roles.needs(statement)
        sources = {each for name in needed for each in self._origins[name]} & (roles.sources | roles.outlets)
        step = Step(
            compile_step([operands.template], self._filename),
            statement.lineno,
            min(changed or needed, default=""),
            frozenset(changed | needed),
            is_tried=any(map(handles_errors, around)),
            source=min(sources or changed or needed, default=""),
            only_binds=statement in roles.echoes,
            is_repeatable=self._has_its_effect_last(operands.template),
        )
        managers = [item.context_expr for each in around if isinstance(each, ast.With) for item in each.items]
        lookup, count = operands.lookup()
        if lookup is not None:
            step = dataclasses.replace(step, lookup=compile_step([lookup], self._filename))
        number = self._add(step, operands.template, later, managers)
        self._plans[number] = self._plans[number]._replace(tells_of_error=statement in self._telling)
        call = f"PASS.record({number}, parts)"
        if lookup is not None:
            call = f"try: {call}\nexcept: PASS.cut_short({number}, lambda: first); raise"
        first = ast.List(parts.elts[:count], ast.Load())
        return syntax.at(statement, call, parts=ast.copy_location(parts, statement), first=first)

    def _has_its_effect_last(self, template: ast.stmt) -> bool:
        """Whether it only stores a value that operators and libraries' functions compute."""
        match template:
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                parts = [target, value]
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method), parts)) if method in _KEEPERS:
                if self._survey.kind(name) is not VariableKind.CONTAINER:
                    return False
            case _:
                return False
        nodes = list(syntax.walk(*parts))
        callees = {syntax.root(each.func) for each in nodes if isinstance(each, ast.Call)}
        calls_only_libraries = all(self._survey.kind(name) is VariableKind.IMPORT for name in callees)
        return calls_only_libraries and not any(isinstance(each, ast.NamedExpr) for each in nodes)

    def _mirror(self, statement: Any, later: list[ast.stmt]) -> list[ast.stmt]:
        (target,) = statement.targets
        value = self._work(statement.value, [], [])
        (template,) = syntax.at(statement, "target = OPERANDS[0]", target=target)
        code = compile_step([template], self._filename)
        step = Step(code, statement.lineno, syntax.root(target) or "", place=self._compiled(target.value))
        is_attribute = isinstance(target, ast.Attribute)
        key = target.attr if is_attribute else target.slice.value
        call = f"PASS.mirror({self._add(step, template, later)}, value, owner, {key!r}, {is_attribute})"
        return syntax.at(statement, call, value=value, owner=target.value)

    def _peek(self, node: Any) -> ast.expr:
        name = self._roles.peeks[node]
        step = Step(self._compiled(node), node.lineno, name, frozenset([name]), is_peek=True)
        number = self._add(step, ast.Expr(node), self._survey.body)
        return syntax.expression_at(node, f"PASS.peek({number}, {name!r}, lambda: node)", node=node)

    def _add(
        self, step: Step, template: ast.stmt, later: list[ast.stmt], managers: Sequence[ast.expr] = ()
    ) -> int:
        survey, roles = self._survey, self._roles
        reads, own = survey.reads(template), (survey.bound | roles.copied) - roles.kept
        callees = self._callees(template)
        if any(name in own | survey.bound or survey.kind(name) is VariableKind.CONTAINER for name in callees):
            reads |= survey.read_by_functions()  # It may call any of them.
        breaks = syntax.may_break([template])
        names = (reads | (survey.rebound if breaks else set())) & own
        names |= {name for name in reads if survey.kind(name) is VariableKind.LASTING}
        watched = reads & self._read_by_work - own - roles.kept
        reach = Reach.ALL if breaks else self._reach(template)
        idle = (ast.Pass, ast.Break, ast.Continue)
        is_exposed = not all(isinstance(each, idle) for each in self.division.work_in(later))
        step = self._with_effects(step, template, reads - own, reach, is_given_objects=bool(names))
        step = step if step.is_peek else self._with_output(step, template)
        may_end = breaks or any(isinstance(each, ast.Raise | ast.Assert) for each in syntax.walk(template))
        is_marked = is_exposed and (may_end or step.may_print or step.may_use_files or step.is_tried)
        sent, may_draw = (tuple(sorted(names)), tuple(sorted(watched))), step.calls_code or breaks
        is_torchs = all(syntax.root(each, through_calls=True) == "torch" for each in managers)
        plan = StepPlan(*sent, reach, is_exposed, bool(managers), may_draw, is_marked, may_end)
        self._plans.append(
            plan._replace(may_print=step.may_print, has_surroundings=step.may_print and not is_torchs)
        )
        self._texts.append(ast.unparse(template))
        self.steps.append(step)
        return len(self.steps) - 1

    def _callees(self, template: ast.stmt) -> set[str]:
        return {syntax.root(call.func, through_calls=True) or "" for call in self._survey.calls(template)}

    def _with_effects(
        self, step: Step, template: ast.stmt, reads: set[str], reach: Reach, *, is_given_objects: bool
    ) -> Step:
        """The step, with what it may read and change in the notebook."""
        survey, outlets, callees = self._survey, self._roles.outlets, self._callees(template)
        if step.is_peek or step.only_binds:
            return dataclasses.replace(step, reads=frozenset((reads | step.names) - survey.targets))
        # A container of the user's own class has methods that may do anything.
        variables = filter(None, map(survey.variable, step.names))
        is_own = any(each.kind is VariableKind.CONTAINER and each.words for each in variables)
        calls_code = is_own or bool(callees - outlets)
        is_output = bool(callees) and not calls_code and self._roles.changes(template) <= outlets
        if calls_code:  # It may have been given one of the loop's own functions.
            reads = reads | survey.read_by_lambdas() - survey.bound
        return dataclasses.replace(
            step,
            reads=frozenset((reads | step.names) - survey.targets),
            may_change=(reach > Reach.OPERANDS or is_own) and not is_output,
            may_fill=is_given_objects and any(map(survey.is_function, callees)),
            calls_code=calls_code,
        )

    def _with_output(self, step: Step, template: ast.stmt) -> Step:
        """The step, with whether it may print or use files, as any call may but a builtin's."""
        survey = self._survey
        calls = [each for each in syntax.walk(template) if isinstance(each, ast.Call)]
        names = {each.func.id for each in calls if isinstance(each.func, ast.Name)}
        owners = (each.func.value for each in calls if isinstance(each.func, ast.Attribute))
        kinds = {survey.kind(syntax.root(each)) for each in owners if not isinstance(each, ast.Constant)}
        may_do_anything = bool(
            step.calls_code or self._callees(template) or "open" in names or kinds - {VariableKind.CONTAINER}
        )
        return dataclasses.replace(
            step,
            may_print=may_do_anything or bool(names & _PRINTING),
            may_use_files=may_do_anything,
            has_effects=may_do_anything
            or bool(self._roles.changes(template))
            or not step.names.isdisjoint(self._roles.outlets),
        )

    def _reach(self, template: ast.stmt) -> Reach:
        """How far a step can see beyond its own operands."""
        survey = self._survey
        match template:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method), arguments, keywords)):
                parts: list[ast.expr] = [*arguments, *(each.value for each in keywords)]
                is_keeping = method in _KEEPERS and survey.kind(name) is VariableKind.CONTAINER
                is_known = is_keeping or name in self._roles.outlets
            case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                parts, is_keeping, is_known = [key, value], True, True
            case ast.AugAssign(ast.Name(name), _, value):
                parts, is_keeping, is_known = [value], False, True
            case _:
                return Reach.ALL
        if not is_known or survey.reads(*parts) & self._roles.kept or survey.calls(*parts):
            return Reach.ALL
        return Reach.OPERANDS if is_keeping and name not in survey.bound else Reach.SENT

    def _compiled(self, code: list[ast.stmt] | ast.expr) -> CodeType:
        if isinstance(code, list):
            return compile(
                ast.fix_missing_locations(ast.Module(code, [])), self._filename, "exec", dont_inherit=True
            )
        return compile(ast.Expression(code), self._filename, "eval", dont_inherit=True)


def compile_step(block: list[ast.stmt], filename: str) -> CodeType:
    """Compile statements of a loop's body to run by themselves. The code leaves in `JUMP` how it ended."""
    module = ast.Module(syntax.at(block[0], _STEP, block=block), [])
    return compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)


def handles_errors(statement: ast.stmt) -> bool:
    suppresses = any("suppress(" in ast.unparse(item) for item in getattr(statement, "items", ()))
    return suppresses or bool(getattr(statement, "handlers", None))
