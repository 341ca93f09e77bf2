"""Compiles a cell whose outermost `for` loops ask, as they begin, whether to run in the workers."""

import ast
import copy
from collections.abc import Callable, Iterator
from types import CodeType

from nbgpu._code.body import parse_cell, pointing_at, register_cell
from nbgpu._code.paths import callee_word
from nbgpu._loops.divide import syntax

LOOPS = "<loops>"
CALLEE = "<callee>"
_HEADING = "# %%gpu_map"


class LoopCell:
    """A cell, compiled so that each of its outermost loops can be mapped.

    While `code` runs, the global `LOOPS` must have `items(number, iterable)`, `has_broken`, and
    `begin(number)`. That is called first, and what it gives takes the place of the heading's value if true.
    `items` gives what is left for the plain loop to go through: all, or nothing once it is mapped.
    `argument(function, value)` gives what an `enumerate` or a `zip` in a heading is to get for a value.
    """

    def __init__(self, source: str, transform: Callable[[str], str]) -> None:
        self.filename, self.lines = register_cell(source, _HEADING, _HEADING)
        with pointing_at(self.filename):
            self.tree = parse_cell(self.lines, self.filename, transform)
            self.loops = list(outermost_loops(self.tree.body))
            tree = copy.deepcopy(self.tree)
            for number, loop in enumerate(outermost_loops(tree.body)):
                for items in (loop.iter, *_made_for(loop, tree)):
                    _hand_over_arguments(items)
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


def _made_for(loop: ast.For, cell: ast.Module) -> Iterator[ast.expr]:
    """The values that the line before a loop, or a `with` around it, gives to names in its heading."""
    names, statements = syntax.names_read(loop.iter), list(syntax.statements(cell.body))
    for statement in reversed(statements[: statements.index(loop)]):
        match statement:
            case ast.With(items):
                yield from (each.context_expr for each in items if names & syntax.names_bound(each))
                continue
            case ast.Assign([ast.Name(name)], value) if name in names:
                yield value
        return


def _hand_over_arguments(items: ast.expr) -> None:
    """`enumerate` and `zip` begin to iterate at once, so a loader must be found before they get it."""
    if not isinstance(items, ast.Call):
        return
    if isinstance(items.func, ast.Name) and items.func.id in ("enumerate", "zip"):
        for position, value in enumerate(items.args):
            _hand_over_arguments(value)
            if not isinstance(value, ast.Starred):
                parts = {"function": copy.copy(items.func), "value": value}
                items.args[position] = syntax.expression_at(value, "LOOPS.argument(function, value)", **parts)
    elif items.args and "tqdm" in callee_word(items):
        _hand_over_arguments(items.args[0])


def _hand_over(loop: ast.For, number: int) -> None:
    loop.iter = syntax.expression_at(
        loop.iter, f"LOOPS.items({number}, LOOPS.begin({number}) or items)", items=loop.iter
    )
    if loop.orelse:
        loop.orelse = syntax.at(loop.orelse[0], "if not LOOPS.has_broken: block", block=loop.orelse)
