"""Lists what a piece of code writes to, as far as its text tells.

    self.scores[name] = value     ASSIGN    self.scores[?]
    total += loss                 AUGMENT   total
    history["loss"].append(loss)  METHOD    history['loss'], by `append`

Whoever asks about writes filters this list. `writes_in_tree` reads source. A function that `exec` has made
has none, so `writes_in_bytecode` finds the plain cases in compiled code.

A call counts by its name alone, which is a guess: `np.add(a, b)` is listed, and `fill(out)` is not.
"""

import ast
import dis
import enum
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from nbgpu._code.paths import AccessPath, Via, callee_word, path_of

# The methods that change their object.
ADDING = frozenset(["append", "extend", "insert", "add", "update", "setdefault"])
REMOVING = frozenset(["pop", "remove", "clear"])
OF_CONTAINERS = (ADDING | REMOVING).union(
    ["appendleft", "extendleft", "subtract", "popleft", "popitem", "discard", "sort", "reverse", "rotate"],
    ["move_to_end", "fill", "paste", "difference_update", "intersection_update"],
)
IN_PLACE = re.compile(r"[a-z]\w*_")  # as in `tensor.add_(1)`
OF_MODELS = re.compile(r"(partial_)?fit\w*|load_\w+|add_\w+|step")
# The functions that change their first argument.
_WRITE_TO_FIRST = frozenset(["heappush", "heappushpop", "heappop", "heapreplace", "insort", "at"])


class WriteKind(enum.Enum):
    """How code writes. Whether it is to a name, an attribute or an item shows in the path."""

    ASSIGN = "x = v"
    AUGMENT = "x += v"
    DELETE = "del x"
    BIND = "for x in v, with v as x, x := v"
    LOCAL = "[... for x in v]"
    DEFINE = "import x, def x, class x, except E as x, case x"
    METHOD = "x.append(v)"
    ARGUMENT = "heappush(x, v)"


class Write(NamedTuple):
    """One write. `path` leads to the place that is set or deleted, or to the object that a call changes."""

    kind: WriteKind
    path: AccessPath
    line: int
    callee: str = ""  # the name of the method or function, for a call
    is_value_used: bool = False  # by the code around the call, which may then be no more than a question
    # Only a tree has these.
    node: ast.AST | None = None  # the assignment, the comprehension's `for`, or the call
    target: ast.AST | None = None  # the expression that `path` stands for
    unpacking: tuple[type[ast.AST], ...] = ()  # the tuples, lists and stars around that, outermost first

    @property
    def name(self) -> str:
        return self.path.root

    @property
    def is_call(self) -> bool:
        return self.kind in (WriteKind.METHOD, WriteKind.ARGUMENT)

    @property
    def is_store(self) -> bool:
        """Whether it gives a value to a target, which can be a name, an attribute or an item."""
        return self.kind in (WriteKind.ASSIGN, WriteKind.AUGMENT, WriteKind.BIND, WriteKind.LOCAL)

    @property
    def rebinds(self) -> bool:
        """Whether it sets or deletes the name itself, and no part of what that holds."""
        return not (self.path.accesses or self.is_call)


def _may_mutate(method: str) -> bool:
    return method in OF_CONTAINERS or bool(IN_PLACE.fullmatch(method) or OF_MODELS.fullmatch(method))


# From a syntax tree

_TARGETS = {ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.List, ast.Starred}
_ASSIGNING = {
    ast.Assign: WriteKind.ASSIGN,
    ast.AnnAssign: WriteKind.ASSIGN,
    ast.AugAssign: WriteKind.AUGMENT,
    ast.comprehension: WriteKind.LOCAL,
}
_NAMING = {
    *(
        ast.FunctionDef,
        ast.AsyncFunctionDef,
        ast.ClassDef,
        getattr(ast, "TypeAlias", ast.ClassDef),
        ast.alias,
    ),
    *(ast.ExceptHandler, ast.MatchAs, ast.MatchStar, ast.MatchMapping),
}


def writes_in_tree(nodes: Iterable[Any]) -> Iterator[Write]:
    """The writes of these very nodes, of which each must come before those within it.

    So the caller says how far to look: `ast.walk(tree)` gives all writes, and `[statement]` only its targets.
    """
    listed: set[ast.AST] = set()
    unused: set[ast.AST] = set()
    for node in nodes:
        cls = type(node)
        if cls in _TARGETS:
            if type(node.ctx) is not ast.Load and node not in listed:
                kind = WriteKind.DELETE if type(node.ctx) is ast.Del else WriteKind.BIND
                yield from _unpacked(kind, None, [node], listed)
        elif cls in _ASSIGNING:
            targets = node.targets if cls is ast.Assign else [node.target]
            yield from _unpacked(_ASSIGNING[cls], node, targets, listed)
        elif cls is ast.Call:
            yield from _by_call(node, is_value_used=node not in unused)
        elif cls is ast.Expr:
            unused.add(node.value)
        elif cls in _NAMING and (name := _defined_name(node)):
            yield Write(WriteKind.DEFINE, AccessPath(name), _line(node))


def stored_names(node: ast.AST) -> set[str]:
    """The names that are targets anywhere within a node."""
    return {write.name for write in writes_in_tree(ast.walk(node)) if write.is_store and write.rebinds}


def declared_global(nodes: Iterable[ast.AST]) -> set[str]:
    """The names in the `global` statements among the nodes."""
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def _unpacked(
    kind: WriteKind,
    node: ast.AST | None,
    targets: Iterable[ast.AST],
    listed: set[ast.AST],
    around: tuple[type[ast.AST], ...] = (),
) -> Iterator[Write]:
    for target in targets:
        listed.add(target)
        if isinstance(target, ast.Tuple | ast.List | ast.Starred):
            inner = [target.value] if isinstance(target, ast.Starred) else target.elts
            yield from _unpacked(kind, node, inner, listed, (*around, type(target)))
        else:
            yield Write(kind, path_of(target), _line(target), node=node, target=target, unpacking=around)


def _by_call(call: ast.Call, *, is_value_used: bool) -> Iterator[Write]:
    callee = callee_word(call)
    if callee in _WRITE_TO_FIRST and call.args:
        kind, target = WriteKind.ARGUMENT, call.args[0]
    elif isinstance(call.func, ast.Attribute) and _may_mutate(callee):
        kind, target = WriteKind.METHOD, call.func.value
    else:
        return
    yield Write(kind, path_of(target), _line(call), callee, is_value_used, call, target)


def _defined_name(node: Any) -> str | None:
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    name: str | ast.Name | None = node.rest if isinstance(node, ast.MatchMapping) else node.name
    return name.id if isinstance(name, ast.Name) else name


def _line(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)  # A node that nbgpu has made itself may have none.


# From bytecode

_LOOKUPS = {"BINARY_SUBSCR", "BINARY_SLICE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def writes_in_bytecode(
    code: CodeType, instructions: Sequence[dis.Instruction], *, is_nested: bool
) -> Iterator[Write]:
    """The writes of one code object to globals and to attributes, without those of the code nested in it.

    It tells less than a tree. Every store to a name is a `BIND`, every key is an `INDEX`, and the path of an
    attribute that is set has no root. Only in a function does it find the changes to what a global holds.
    With `is_nested`, the code is no cell or module, so the names that a class body sets are its own.
    """
    # A lambda has no statements: `lambda v: out.append(v)` returns what a statement would drop.
    drop = "RETURN_VALUE" if code.co_name == "<lambda>" else "POP_TOP"
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for position, instruction in enumerate(instructions):
        op, name = instruction.opname, instruction.argval
        line = starts.get(instruction.offset) or line
        if op == "STORE_GLOBAL" or (op == "STORE_NAME" and not is_nested):
            yield Write(WriteKind.BIND, AccessPath(name), line)
        elif op == "STORE_ATTR":
            yield Write(WriteKind.ASSIGN, AccessPath("").then(Via.ATTRIBUTE, name), line)
        elif op == "LOAD_GLOBAL":
            yield from _by_use(AccessPath(name), line, _one_way(instructions, position + 1), drop)


def _one_way(instructions: Sequence[dis.Instruction], start: int) -> Iterator[tuple[dis.Instruction, int]]:
    """The instructions from `start` on if every forward jump is taken, each with its effect on the stack."""
    resume_at = 0
    for position in range(start, len(instructions)):
        step = instructions[position]
        if step.offset < resume_at or step.opname == "EXTENDED_ARG":
            continue
        jumps = step.opcode in _JUMPS and step.argval > step.offset
        if jumps:
            resume_at = step.argval
        yield step, dis.stack_effect(step.opcode, step.arg, jump=jumps)


def _by_use(
    path: AccessPath, line: int, steps: Iterator[tuple[dis.Instruction, int]], drop: str
) -> Iterator[Write]:
    """Follow a global that was just loaded, and its items and attributes, to the step that uses it up."""
    above = 0  # how many values lie on top of it
    previous = None
    for step, effect in steps:
        if kind := _item_write(step, previous, above):
            yield Write(kind, path.then(Via.INDEX), line)
            return
        previous = step
        above += effect
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and above == effect:
            path = path.then(Via.ATTRIBUTE, step.argval)
        elif above == 0 and _is_lookup(step):
            path = path.then(Via.INDEX)
        elif above < 0 or (above == 0 and step.opcode not in _JUMPS):
            after, _ = next(steps, (step, 0))
            called = path.container
            method = called.accesses[-1].key if called.accesses else ""
            is_arithmetic = step.opname.startswith(("BINARY_", "INPLACE_"))
            if step.opname.startswith("CALL") and _may_mutate(method):
                yield Write(WriteKind.METHOD, called.parent, line, method, after.opname != drop)
            elif is_arithmetic and (after.opname, after.argval) == ("STORE_GLOBAL", path.root):
                yield Write(WriteKind.AUGMENT, AccessPath(path.root), line)  # or `x = x + v`
            return


def _is_lookup(step: dis.Instruction) -> bool:
    return step.opname in _LOOKUPS or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _item_write(step: dis.Instruction, previous: dis.Instruction | None, above: int) -> WriteKind | None:
    """The kind, if this step belongs to `value[key] = v` or `value[key] += v`, with the key on top."""
    if (step.opname, above) in (("STORE_SUBSCR", 1), ("STORE_SLICE", 2)):
        return WriteKind.ASSIGN
    # `+=` copies the value, then the key. A single copy would be a chained comparison.
    if (step.opname, above) == ("DUP_TOP_TWO", 1) or (above == 2 and _is_copy(step) and _is_copy(previous)):
        return WriteKind.AUGMENT
    return None


def _is_copy(step: dis.Instruction | None) -> bool:
    return step is not None and (step.opname, step.arg) == ("COPY", 2)
