"""Finds write-backs: attempts to hand over a result by changing a variable, of which an item has only a copy.

They only feed a warning, so the search looks for the plain cases and stays silent on the rest.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Set
from types import CodeType
from typing import Any, NamedTuple

from nbgpu._code.paths import start_of
from nbgpu._code.writes import ADDING, Write, WriteKind, declared_global, stored_names, writes_in_tree


class Argument(NamedTuple):
    """A variable that is the argument of a call, as `out` in `fill(out)`, and is not used afterwards."""

    variable: str
    function: str
    position: int | str  # a number, or a keyword


class WriteBacks(NamedTuple):
    """What a cell or a function does to variables from outside it that it does not use afterwards."""

    changed: frozenset[str] = frozenset()  # in place, or by `+=`
    rebound: frozenset[str] = frozenset()  # assigned, after they were read
    passed: frozenset[Argument] = frozenset()  # to a function, which may change them

    def with_calls(self, functions: Mapping[str, CodeType]) -> set[str]:
        """The changed and rebound variables, with the arguments that one of `functions` changes."""
        calls = ((each, functions[each.function]) for each in self.passed if each.function in functions)
        filled = {
            each.variable
            for each, code in calls
            if _parameter(code, each.position) in write_backs_of_function(code).changed
        }
        return {*self.changed, *self.rebound, *filled}


def is_write_back(write: Write) -> bool:
    """Whether it is like `out[i] = v`, `out.losses.append(v)` or `out += v`."""
    if write.kind is WriteKind.METHOD:
        is_change = write.callee in ADDING and not write.is_value_used
    else:
        is_change = write.kind is WriteKind.AUGMENT or (_is_plain_assignment(write) and write.path.is_item)
    return is_change and bool(write.path.variable)


def write_backs_of_cell(tree: ast.Module, early_reads: Set[ast.Name]) -> WriteBacks:
    """Find a cell's write-backs.

    `early_reads` are the nodes at which a name may still have the notebook's value.
    """
    return _write_backs(tree, early_reads.__contains__)


@functools.lru_cache(maxsize=1024)
def write_backs_of_function(code: CodeType) -> WriteBacks:
    """Find a function's write-backs.

    Its parameters count as variables from outside. Without its source, nothing is found.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError, ValueError):
        return WriteBacks()
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    found = [node for node in ast.walk(tree) if isinstance(node, kind)]
    if not found or (kind is ast.Lambda and len(found) > 1):
        return WriteBacks()
    own = stored_names(found[0]) - declared_global(ast.walk(found[0]))
    return _write_backs(found[0], lambda node: node.id not in own)


def _parameter(code: CodeType, position: int | str) -> str | None:
    """The name of the parameter that takes an argument."""
    if isinstance(position, int):
        return code.co_varnames[position] if position < code.co_argcount else None
    return position if position in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else None


def _write_backs(tree: ast.AST, is_outer: Callable[[ast.Name], bool]) -> WriteBacks:
    nodes = list(ast.walk(tree))
    writes = list(writes_in_tree(nodes))
    changes = {start_of(each.target): each.node for each in writes if each.target and is_write_back(each)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    uses = [node for node in names if isinstance(node.ctx, ast.Load) and node not in changes]
    loops = [set(ast.walk(node)) for node in nodes if isinstance(node, ast.For | ast.While)]

    def is_left_alone(name: str, change: Any) -> bool:
        """Whether no use of the name comes after this statement or call, not even in a loop's next round."""
        end = change.end_lineno or 0, change.end_col_offset or 0
        again = set().union(*(loop for loop in loops if change in loop)) - set(ast.walk(change))
        return not any(
            use.id == name and ((use.lineno, use.col_offset) >= end or use in again) for use in uses
        )

    changed = [
        name.id
        for name in names
        if name in changes and is_outer(name) and is_left_alone(name.id, changes[name])
    ]
    read = {use.id for use in uses if is_outer(use)}
    assignments = [each for each in writes if each.rebinds and _is_plain_assignment(each)]
    rebound = [each.name for each in assignments if each.name in read and is_left_alone(each.name, each.node)]
    passed = [
        Argument(each.id, call.func.id, position)
        for call in nodes
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        for position, each in _arguments(call)
        if isinstance(each, ast.Name) and is_outer(each) and is_left_alone(each.id, call)
    ]
    return WriteBacks(frozenset(changed), frozenset(rebound), frozenset(passed))


def _is_plain_assignment(write: Write) -> bool:
    """Whether it is written as `x = v` or `x, y = v`."""
    is_plain = write.unpacking in ((), (ast.Tuple,)) and not isinstance(write.node, ast.AnnAssign)
    return write.kind is WriteKind.ASSIGN and is_plain


def _arguments(call: ast.Call) -> Iterator[tuple[int | str, ast.expr]]:
    if not any(isinstance(each, ast.Starred) for each in call.args):
        yield from enumerate(call.args)
    yield from ((each.arg, each.value) for each in call.keywords if each.arg)
