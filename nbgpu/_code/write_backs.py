"""Spot code that tries to hand a result back by changing a notebook variable, of which it has only a copy.

This only feeds a warning, so it looks for the plain cases and stays silent on the rest.
"""

import ast
import dis
from collections.abc import Iterator, Set
from types import CodeType

_COLLECTING_METHODS = {"append", "extend", "add", "update", "insert", "setdefault"}
_LOOKUPS = {"BINARY_SUBSCR", "BINARY_SLICE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def changed_by_cell(tree: ast.Module, early_reads: Set[ast.Name]) -> frozenset[str]:
    """The notebook's names that a cell changes and then leaves alone.

    `early_reads` are the places where a name may still have the notebook's value.
    """
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    changes = {root: statement for statement in statements for root in _changed_roots(statement)}
    uses = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in changes
    ]

    def is_used_after(name: str, change: ast.stmt) -> bool:
        end = (change.end_lineno or 0, change.end_col_offset or 0)
        return any(use.id == name and (use.lineno, use.col_offset) >= end for use in uses)

    return frozenset(
        root.id
        for root, change in changes.items()
        if root in early_reads and not is_used_after(root.id, change)
    )


def _changed_roots(statement: ast.stmt) -> Iterator[ast.Name]:
    """The `out` of a statement like `out[i] = v`, `out.losses.append(v)` or `out += v`."""
    match statement:
        case ast.Assign(targets):
            parts = [
                part for each in targets for part in (each.elts if isinstance(each, ast.Tuple) else [each])
            ]
            changed: list[ast.expr] = [part for part in parts if isinstance(part, ast.Subscript)]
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
        elif above < 0 or (above == 0 and step.opname not in _LOOKUPS and step.opcode not in _JUMPS):
            after, _ = next(path, (step, 0))
            if step.opname.startswith("CALL"):
                return method in _COLLECTING_METHODS and after.opname == drop
            is_arithmetic = step.opname.startswith(("BINARY_", "INPLACE_"))
            return is_arithmetic and (after.opname, after.argval) == ("STORE_GLOBAL", name)
    return False


def _stores_item(step: dis.Instruction, previous: dis.Instruction | None, above: int) -> bool:
    """Whether this step belongs to `value[key] = v` or `value[key] += v`, with the key on top."""
    if above == 1:
        return step.opname in ("STORE_SUBSCR", "DUP_TOP_TWO")
    # `+=` copies the value, then the key. A single copy would be a chained comparison.
    return above == 2 and (step.opname == "STORE_SLICE" or _is_copy(step) and _is_copy(previous))


def _is_copy(step: dis.Instruction | None) -> bool:
    return step is not None and (step.opname, step.arg) == ("COPY", 2)
