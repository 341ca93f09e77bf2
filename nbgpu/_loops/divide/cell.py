"""Compiles a cell whose outermost `for` loops ask, as they begin, whether to run in the workers."""

import ast
import copy
from collections.abc import Callable, Iterator
from types import CodeType

from nbgpu._code.body import parse_cell, pointing_at, register_cell
from nbgpu._loops.divide import syntax

LOOPS = "<loops>"
CALLEE = "<callee>"
_HEADING = "# %%gpu_map"


class LoopCell:
    """A cell, compiled so that each of its outermost loops can be mapped.

    While `code` runs, the global `LOOPS` must have `items(number, iterable)`, `has_broken`, and
    `begin(number)`. That is called first, and what it gives takes the place of the heading's value if true.
    `items` gives what is left for the plain loop to go through: all, or nothing once it is mapped.
    """

    def __init__(self, source: str, transform: Callable[[str], str]) -> None:
        self.filename, self.lines = register_cell(source, _HEADING, _HEADING)
        with pointing_at(self.filename):
            self.tree = parse_cell(self.lines, self.filename, transform)
            self.loops = list(outermost_loops(self.tree.body))
            tree = copy.deepcopy(self.tree)
            for number, loop in enumerate(outermost_loops(tree.body)):
                _hand_over(loop, number)
            last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
            self.code = compile(ast.fix_missing_locations(tree), self.filename, "exec", dont_inherit=True)
            self.value = self.expression(last.value) if isinstance(last, ast.Expr) else None

    def expression(self, node: ast.expr) -> CodeType:
        return compile(ast.Expression(node), self.filename, "eval", dont_inherit=True)

    def with_callees(self, node: ast.expr) -> CodeType:
        """An expression in which each call is of what the global `CALLEE` makes of its function."""
        node = copy.deepcopy(node)
        for call in [each for each in ast.walk(node) if isinstance(each, ast.Call)]:
            call.func = syntax.expression_at(call.func, "CALLEE(function)", function=call.func)
        return self.expression(node)

    def unpacker(self, target: ast.expr) -> CodeType:
        """Code that binds a loop's target to the global `<item>`."""
        module = ast.Module(syntax.at(target, "target = ITEM", target=target), [])
        return compile(module, self.filename, "exec", dont_inherit=True)


def outermost_loops(block: list[ast.stmt]) -> Iterator[ast.For]:
    for statement in block:
        if isinstance(statement, ast.For):
            yield statement
        for inner in [statement.orelse] if isinstance(statement, ast.For) else syntax.blocks(statement):
            yield from outermost_loops(inner)


def nested_loop(loop: ast.For) -> ast.For | None:
    """The loop that is all of this one's body, if each of its passes runs whatever the others do."""
    match loop.body:
        case [ast.For(orelse=[]) as inner]:
            return None if syntax.may_break(inner.body) else inner
    return None


def _hand_over(loop: ast.For, number: int) -> None:
    loop.iter = syntax.expression_at(
        loop.iter, f"LOOPS.items({number}, LOOPS.begin({number}) or items)", items=loop.iter
    )
    if loop.orelse:
        loop.orelse = syntax.at(loop.orelse[0], "if not LOOPS.has_broken: block", block=loop.orelse)
