"""Takes the parts that a worker can compute out of a bookkeeping statement."""

import ast
import copy
from typing import Any

from nbgpu._code.paths import callee_word
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.roles import Roles
from nbgpu._loops.divide.tidying import opens
from nbgpu._loops.divide.variables import VariableKind

OPERANDS = "<operands>"
_READ_ALL = {"extend", "extendleft", "update", "writelines", "writerows", "executemany"}
_FIELDS = (ast.FormattedValue, getattr(ast, "Interpolation", ast.FormattedValue))  # of f- and t-strings
_ALWAYS_APART = (ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Starred, ast.Slice, *_FIELDS)


class Operands:
    """A bookkeeping statement, split into parts for the worker and a template for the notebook.

    `template` is the statement for the notebook, which finds the values of `parts` in `OPERANDS`.
    Only what is sure to be evaluated is taken out, so that a worker makes no call that the loop would not.
    """

    def __init__(self, statement: ast.stmt, roles: Roles) -> None:
        self.parts: list[ast.expr] = []
        self._roles = roles
        self._own_call = statement.value if isinstance(statement, ast.Expr) else None
        self.template = (
            self._within(statement, _sure_fields(statement))
            if roles.steps[statement] and statement not in roles.echoes
            else statement
        )

    def lookup(self) -> tuple[ast.stmt | None, int]:
        """What the template looks up before later parts are computed, and how many parts that takes.

        `scores[name].append(work())` adds a key to a `defaultdict` even if the work raises.
        """
        match self.template:
            case ast.Expr(ast.Call(ast.Attribute(ast.Subscript() | ast.Call() as place))):
                pass
            case ast.AugAssign(ast.Subscript() as place):
                place = ast.Subscript(place.value, place.slice, ast.Load())
            case _:
                return None, 0
        nodes = list(ast.walk(place))
        count = sum(isinstance(each, ast.Name) and each.id == OPERANDS for each in nodes)
        calls = {callee_word(each) for each in nodes if isinstance(each, ast.Call)}
        survey = self._roles.survey
        if calls - {"setdefault"} or survey.calls(*self.parts[:count]) or count == len(self.parts):
            return None, 0
        return ast.copy_location(ast.Expr(ast.copy_location(place, self.template)), self.template), count

    def _within(self, node: Any, fields: list[str]) -> Any:
        node = copy.copy(node)
        for field in fields:
            value = getattr(node, field)
            setattr(
                node, field, list(map(self._part, value)) if isinstance(value, list) else self._part(value)
            )
        return node

    def _part(self, node: Any) -> Any:
        if isinstance(node, ast.keyword):
            return self._within(node, ["value"])
        if not isinstance(node, ast.expr) or isinstance(node, ast.Name | ast.Constant | ast.Lambda):
            return node
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        is_read &= not (syntax.names_bound(node) or opens(node) or node is self._own_call)
        if (
            is_read
            and not isinstance(node, (*_ALWAYS_APART, ast.GeneratorExp))
            and not self._roles.needs(node)
        ):
            return node if self._is_notebooks(node) else self._taken(node)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.BoolOp | ast.Compare):
            node = self._within(node, ["left"] if isinstance(node, ast.Compare) else [])
            later = "comparators" if isinstance(node, ast.Compare) else "values"
            first, *rest = getattr(node, later)
            setattr(node, later, [self._part(first), *rest])
            return node
        if isinstance(node, syntax.COMPREHENSIONS):
            node = copy.copy(node)
            node.generators = [self._within(node.generators[0], ["iter"]), *node.generators[1:]]
            return node
        if isinstance(node, _FIELDS):
            return self._within(node, ["value"])
        return self._within(node, ["test"] if isinstance(node, ast.IfExp) else list(node._fields))

    def _call(self, call: ast.Call) -> ast.Call:
        call = copy.copy(call)
        is_method = isinstance(call.func, ast.Attribute)
        if not (isinstance(call.func, ast.Attribute) and self._is_notebooks(call.func)):
            call.func = self._within(call.func, ["value"]) if is_method else self._part(call.func)
        match call.args:
            case [ast.Call() | ast.GeneratorExp() as only] if callee_word(call) in _READ_ALL:
                if not self._roles.needs(only) and not syntax.names_bound(only):  # A generator cannot travel.
                    call.args = [self._taken(syntax.expression_at(only, "PASS.listed(only)", only=only))]
                    return self._within(call, ["keywords"])  # type: ignore[no-any-return]
        return self._within(call, ["args", "keywords"])  # type: ignore[no-any-return]

    def _is_notebooks(self, node: ast.expr) -> bool:
        """Whether it is a name in a library, such as `np.mean`, or a constant such as `-1`."""
        is_import = (
            syntax.is_fixed_place(node) and self._roles.survey.kind(syntax.root(node)) is VariableKind.IMPORT
        )
        return is_import or not syntax.names_read(node)

    def _taken(self, node: ast.expr) -> ast.expr:
        self.parts.append(node)
        return syntax.expression_at(node, f"OPERANDS[{len(self.parts) - 1}]")


def _sure_fields(statement: ast.stmt) -> list[str]:
    """The fields of a simple statement that it always evaluates, in that order."""
    match statement:
        case ast.Assign():
            return ["value", "targets"]
        case ast.AugAssign():
            return ["target", "value"]
        case ast.AnnAssign():
            return ["value", "target"]
        case ast.Expr():
            return ["value"]
        case ast.Delete():
            return ["targets"]
        case ast.Assert():
            return ["test"]
    return []
