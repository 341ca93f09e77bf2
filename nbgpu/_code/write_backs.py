"""Finds write-backs: attempts to hand over a result by changing a variable, of which an item has only a copy.

They only feed a warning, so the search looks for the plain cases and stays silent on the rest.
"""

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Set
from types import CodeType
from typing import NamedTuple

_COLLECTING_METHODS = {"append", "extend", "add", "update", "insert", "setdefault"}
_LOOKUPS = {"BINARY_SUBSCR", "BINARY_SLICE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Argument(NamedTuple):
    """A variable that is passed to a function by its name, and then left alone."""

    variable: str
    function: str
    place: int | str  # its position, or its keyword


class Writes(NamedTuple):
    """What a block does to the variables from outside it, without using them afterwards."""

    changed: frozenset[str] = frozenset()
    rebound: frozenset[str] = frozenset()  # assigned, after they were read
    passed: frozenset[Argument] = frozenset()

    def with_calls(self, functions: Mapping[str, CodeType]) -> set[str]:
        """The changed and rebound variables, with the arguments that one of `functions` changes."""
        calls = ((each, functions[each.function]) for each in self.passed if each.function in functions)
        filled = {
            each.variable
            for each, code in calls
            if _parameter(code, each.place) in writes_of_function(code).changed
        }
        return {*self.changed, *self.rebound, *filled}


def writes_of_cell(tree: ast.Module, early_reads: Set[ast.Name]) -> Writes:
    """Find a cell's write-backs.

    `early_reads` are the places where a name may still have the notebook's value.
    """
    return _writes(tree, early_reads.__contains__)


@functools.lru_cache(maxsize=1024)
def writes_of_function(code: CodeType) -> Writes:
    """Find a function's write-backs.

    Its parameters count as variables from outside. Without its source, nothing is found.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError, ValueError):
        return Writes()
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    found = [node for node in ast.walk(tree) if isinstance(node, kind)]
    if not found or (kind is ast.Lambda and len(found) > 1):
        return Writes()
    names = [node for node in ast.walk(found[0]) if isinstance(node, ast.Name)]
    declared = {name for node in ast.walk(found[0]) if isinstance(node, ast.Global) for name in node.names}
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)} - declared
    return _writes(found[0], lambda node: node.id not in own)


def _parameter(code: CodeType, place: int | str) -> str | None:
    """The name of the parameter that takes an argument."""
    if isinstance(place, int):
        return code.co_varnames[place] if place < code.co_argcount else None
    return place if place in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else None


def _writes(tree: ast.AST, is_outer: Callable[[ast.Name], bool]) -> Writes:
    nodes = list(ast.walk(tree))
    changes = {root: node for node in nodes if isinstance(node, ast.stmt) for root in _changed_roots(node)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    uses = [node for node in names if isinstance(node.ctx, ast.Load) and node not in changes]
    loops = [set(ast.walk(node)) for node in nodes if isinstance(node, ast.For | ast.While)]

    def is_left_alone(name: str, change: ast.stmt | ast.expr) -> bool:
        end, own = (change.end_lineno or 0, change.end_col_offset or 0), set(ast.walk(change))
        again = set().union(*(loop for loop in loops if change in loop)) - own
        return not any(
            use.id == name and ((use.lineno, use.col_offset) >= end or use in again) for use in uses
        )

    read = {use.id for use in uses if is_outer(use)}
    assigned = [(each, node) for node in nodes if isinstance(node, ast.Assign) for each in _targets(node)]
    return Writes(
        frozenset(
            root.id for root, node in changes.items() if is_outer(root) and is_left_alone(root.id, node)
        ),
        frozenset(
            each.id
            for each, node in assigned
            if isinstance(each, ast.Name) and each.id in read and is_left_alone(each.id, node)
        ),
        frozenset(
            Argument(each.id, call.func.id, place)
            for call in nodes
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
            for place, each in _arguments(call)
            if isinstance(each, ast.Name) and is_outer(each) and is_left_alone(each.id, call)
        ),
    )


def _targets(statement: ast.Assign) -> list[ast.expr]:
    return [
        part for each in statement.targets for part in (each.elts if isinstance(each, ast.Tuple) else [each])
    ]


def _arguments(call: ast.Call) -> Iterator[tuple[int | str, ast.expr]]:
    if not any(isinstance(each, ast.Starred) for each in call.args):
        yield from enumerate(call.args)
    yield from ((each.arg, each.value) for each in call.keywords if each.arg)


def _changed_roots(statement: ast.stmt) -> Iterator[ast.Name]:
    """The `out` of a statement like `out[i] = v`, `out.losses.append(v)` or `out += v`."""
    match statement:
        case ast.Assign():
            changed: list[ast.expr] = [
                part for part in _targets(statement) if isinstance(part, ast.Subscript)
            ]
        case ast.AugAssign(target):
            changed = [target]
        case ast.Expr(ast.Call(ast.Attribute(owner, method))) if method in _COLLECTING_METHODS:
            changed = [owner]
        case _:
            changed = []
    for part in changed:
        while isinstance(part, ast.Subscript | ast.Attribute):
            part = part.value
        if isinstance(part, ast.Name):
            yield part


def changed_by_code(code: CodeType) -> set[str]:
    """The globals that a function changes, not counting the code nested in it."""
    instructions = list(dis.get_instructions(code))
    # A lambda has no statements: `lambda v: out.append(v)` returns what a statement would drop.
    drop = "RETURN_VALUE" if code.co_name == "<lambda>" else "POP_TOP"
    return {
        load.argval
        for position, load in enumerate(instructions)
        if load.opname == "LOAD_GLOBAL" and _is_changed(load.argval, _path(instructions, position + 1), drop)
    }


def _path(instructions: list[dis.Instruction], start: int) -> Iterator[tuple[dis.Instruction, int]]:
    """One way through the code from `start`, taking every forward jump, with each step's stack effect."""
    resume_at = 0
    for position in range(start, len(instructions)):
        step = instructions[position]
        if step.offset < resume_at or step.opname == "EXTENDED_ARG":
            continue
        jumps = step.opcode in _JUMPS and step.argval > step.offset
        if jumps:
            resume_at = step.argval
        yield step, dis.stack_effect(step.opcode, step.arg, jump=jumps)


def _is_changed(name: str, path: Iterator[tuple[dis.Instruction, int]], drop: str) -> bool:
    """Follow a value that was just loaded, and its items and attributes, to the step that uses it up."""
    above = 0  # how many values lie on top of it
    method = previous = None
    for step, effect in path:
        if _stores_item(step, previous, above):
            return True
        previous = step
        above += effect
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and above == effect:
            method = step.argval
        elif above < 0 or (above == 0 and not _is_lookup(step) and step.opcode not in _JUMPS):
            after, _ = next(path, (step, 0))
            if step.opname.startswith("CALL"):
                return method in _COLLECTING_METHODS and after.opname == drop
            is_arithmetic = step.opname.startswith(("BINARY_", "INPLACE_"))
            return is_arithmetic and (after.opname, after.argval) == ("STORE_GLOBAL", name)
    return False


def _is_lookup(step: dis.Instruction) -> bool:
    return step.opname in _LOOKUPS or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _stores_item(step: dis.Instruction, previous: dis.Instruction | None, above: int) -> bool:
    """Whether this step belongs to `value[key] = v` or `value[key] += v`, with the key on top."""
    if above == 1:
        return step.opname in ("STORE_SUBSCR", "DUP_TOP_TWO")
    # `+=` copies the value, then the key. A single copy would be a chained comparison.
    return above == 2 and (step.opname == "STORE_SLICE" or _is_copy(step) and _is_copy(previous))


def _is_copy(step: dis.Instruction | None) -> bool:
    return step is not None and (step.opname, step.arg) == ("COPY", 2)
