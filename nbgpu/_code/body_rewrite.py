"""Rewrite a cell so that it takes an item and gives a value, and still is top-level code.

The cell becomes the block of `for TARGET in (item,):`, and `return v` becomes `value = v; break`. As a
function it would lose `import *`, and `eval`, `locals()` and `!echo {x}` would not see its names.
"""

import ast
from typing import TypeVar

# No identifiers, so that they cannot clash with the user's names.
ITEM = "<item>"
VALUE = "<value>"
RETURNING = "<returning>"

_Node = TypeVar("_Node", bound=ast.AST)


def rewrite(target: ast.expr | None, tree: ast.Module) -> tuple[ast.Module, bool]:
    """Give the new module, and whether it may set a value. `tree` is used up."""
    futures = [each for each in tree.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    rewriter = _Rewriter(_last_expressions(tree.body))
    block = rewriter.block([each for each in tree.body if each not in futures])
    start: list[ast.stmt] = [ast.Delete([ast.Name(ITEM, ast.Del())])]
    if rewriter.returns_from_loops:
        start.append(_set(RETURNING, ast.Constant(False)))
    one_item = ast.Tuple([ast.Name(ITEM, ast.Load())], ast.Load())
    loop = ast.For(target or ast.Name(ITEM, ast.Store()), one_item, start + block, [], None)
    module = ast.Module([*futures, loop], type_ignores=[])
    return ast.fix_missing_locations(module), rewriter.values > 0


def _last_expressions(block: list[ast.stmt]) -> list[ast.Expr]:
    """The expression statements with which a block can end."""
    last = block[-1] if block else None
    if isinstance(last, ast.Expr):
        return [last]
    if isinstance(last, ast.If):
        endings = [last.body, last.orelse]
    elif isinstance(last, ast.With | ast.AsyncWith):
        endings = [last.body]
    elif isinstance(last, ast.Match):
        endings = [case.body for case in last.cases]
    elif isinstance(last, ast.Try | getattr(ast, "TryStar", ast.Try)):
        endings = [last.orelse or last.body, *(handler.body for handler in last.handlers)]
    else:
        endings = []
    return [expression for ending in endings for expression in _last_expressions(ending)]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, last_expressions: list[ast.Expr]) -> None:
        self._last_expressions = last_expressions
        self._loop_depth = 0
        self.values = 0
        self.returns_from_loops = 0

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(statements, type_ignores=[])
        self.generic_visit(holder)
        return holder.body

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        # It means nothing at the top level, but is an error once TARGET has bound the name.
        return ast.copy_location(ast.Pass(), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        self.generic_visit(node)
        if node not in self._last_expressions:
            return node
        self.values += 1
        return ast.copy_location(_set(VALUE, node.value), node)

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        self.generic_visit(node)
        self.values += node.value is not None
        steps = [_set(VALUE, node.value or ast.Constant(None))]
        if self._loop_depth:
            self.returns_from_loops += 1
            steps.append(_set(RETURNING, ast.Constant(True)))
        return _at(node, [*steps, ast.Break()])

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.While) -> list[ast.stmt]:
        before = self.returns_from_loops
        block, node.body = node.body, []
        self._loop_depth += 1
        block = self.block(block)
        self._loop_depth -= 1
        has_return = self.returns_from_loops > before
        self.generic_visit(node)  # the header and the `else` block, which are outside the loop
        node.body = block
        leave: ast.stmt = ast.If(ast.Name(RETURNING, ast.Load()), [ast.Break()], [])
        return [node, *_at(node, [leave])] if has_return else [node]

    visit_AsyncFor = visit_While = visit_For

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        before = (self.values, self.returns_from_loops)
        block, node.body = self.block(node.body), []
        gives_value = (self.values, self.returns_from_loops) != before
        self.generic_visit(node)
        node.body = block
        if gives_value:
            # A `with` can still raise after the value was set. That cancels it, as it would a `return`.
            for handler in node.handlers:
                cancel = [_set(VALUE, ast.Constant(None)), _set(RETURNING, ast.Constant(False))]
                handler.body[:0] = _at(handler, cancel)
        return node

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        if not self._loop_depth:
            raise _error(
                node, "'break' cannot stop items that run side by side; 'continue' or 'return' ends one"
            )
        return node

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> ast.expr:
        raise _error(node, "a cell cannot 'yield'; end it with an expression, or 'return' a list")

    visit_YieldFrom = visit_Yield


def _set(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _at(place: ast.AST, nodes: list[_Node]) -> list[_Node]:
    return [ast.copy_location(node, place) for node in nodes]


def _error(node: ast.stmt | ast.expr, message: str) -> SyntaxError:
    return SyntaxError(message, (None, node.lineno, node.col_offset + 1, None))
