"""Rewrites a loop's body into an equal one that is easier to divide."""

import ast
import contextlib
from collections.abc import Set

from nbgpu._code.paths import callee_word
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.variables import Describe, VariableKind

_RETURN_SELF = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "eval", "train"}
_APPENDING = frozenset({"a", "ab", "at", "a+"})
_WRITING = _APPENDING | {"w", "wb", "wt", "w+", "x", "xb"}


class Tidier(ast.NodeTransformer):
    """Rewrites a loop's statements into `body`.

    `at_home` gathers the names of the files that the notebook is to open: those that passes append to, and
    those of `written` that they open for writing.
    """

    def __init__(self, body: list[ast.stmt], describe: Describe, written: Set[str]) -> None:
        self.at_home: set[str] = set()
        self._describe, self._written = describe, written
        simple = [each for each in syntax.statements(body) if not _returns_self(each)]
        self._otherwise_bound = {
            name for each in simple for name in syntax.names_bound(*syntax.heading(each))
        }
        self.body: list[ast.stmt] = self.visit(ast.Module(body, [])).body

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        """Turn `%time y = f(x)` into `y = %time f(x)`, which shows what it binds."""
        match node.value:
            case ast.Call(
                ast.Attribute(attr="run_line_magic"), [ast.Constant("time"), ast.Constant(str(code))]
            ):
                with contextlib.suppress(SyntaxError):
                    match ast.parse(code).body:
                        case [ast.Assign() as assignment]:
                            node.value.args[1] = ast.Constant(ast.unparse(assignment.value))
                            assignment.value = node.value
                            for part in ast.walk(assignment):
                                ast.copy_location(part, node)
                            return assignment
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        if (name := _returns_self(node)) and name not in self._otherwise_bound:
            variable = self._describe(name)
            if variable and variable.kind is VariableKind.NETWORK:
                return ast.copy_location(ast.Expr(node.value), node)
        self.at_home |= {name for name in syntax.names_bound(node) if self._is_for_home(name, node.value)}
        return node

    def visit_With(self, node: ast.With) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        for position in reversed(range(len(node.items))):
            opening, file = node.items[position].context_expr, node.items[position].optional_vars
            if isinstance(file, ast.Name) and self._is_for_home(file.id, opening):
                self.at_home.add(file.id)
                if later := node.items[position + 1 :]:
                    node.body = [ast.copy_location(ast.With(later, node.body, None), node)]
                template = "opened = opening\ntry: block\nfinally: file.close()"
                read = ast.copy_location(ast.Name(file.id, ast.Load()), file)
                node.body = syntax.at(
                    opening, template, opened=file, opening=opening, block=node.body, file=read
                )
                del node.items[position:]
        return node if node.items else node.body

    def _is_for_home(self, name: str, value: ast.expr) -> bool:
        return opens(value, _WRITING if name in self._written else _APPENDING)


def _returns_self(statement: ast.stmt) -> str | None:
    """The `model` of `model = model.to(device)`."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Call() as call):
            value: ast.expr = call
            while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
                if value.func.attr not in _RETURN_SELF:
                    return None
                value = value.func.value
            return name if isinstance(value, ast.Name) and value.id == name else None
    return None


def opens(call: ast.expr, modes: Set[str] = _WRITING) -> bool:
    """Whether it opens a file in one of these modes."""
    if not isinstance(call, ast.Call) or callee_word(call) != "open":
        return False
    given = [*call.args, *(each.value for each in call.keywords if each.arg == "mode")]
    return any(isinstance(mode, ast.Constant) and mode.value in modes for mode in given)
