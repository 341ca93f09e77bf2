"""What a piece of a loop's body reads, binds and writes to, as far as its text tells."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbgpu._code.flow import globals_of, stored_names

if sys.version_info >= (3, 12):
    DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.TypeAlias)
else:
    DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)
MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "subtract"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate", "move_to_end"),
    *("fill", "paste", "difference_update", "intersection_update"),
}
_WRITE_TO_FIRST = {"heappush", "heappushpop", "heappop", "heapreplace", "insort", "at"}


class Write(NamedTuple):
    """A change to what a name holds, as in `out[i] = v`, `out += v` or `out.append(v)`."""

    name: str
    node: ast.expr  # the target, or the call
    is_certain: bool  # False for a call whose value is used: only a container's method is known to write


def walk(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run where they stand, and so not the inside of a definition."""
    for node in nodes:
        yield node
        if not isinstance(node, DEFINITIONS):
            yield from walk(*ast.iter_child_nodes(node))


def blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The blocks of a compound statement. A definition has none, since its block runs later."""
    if isinstance(statement, DEFINITIONS):
        return []
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
    return [block for block in (own[0], *(clause.body for clause in clauses), *own[1:]) if block]


def heading(statement: ast.stmt) -> list[ast.AST]:
    """All of a statement but its blocks."""
    if not blocks(statement):
        return [statement]
    parts: list[ast.AST] = []
    for part in ast.iter_child_nodes(statement):
        if isinstance(part, ast.ExceptHandler | ast.match_case):
            parts += [each for each in ast.iter_child_nodes(part) if not isinstance(each, ast.stmt)]
            parts += [ast.Name(name, ast.Store())] if (name := getattr(part, "name", None)) else []
        elif not isinstance(part, ast.stmt):
            parts.append(part)
    return parts


def statements(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Each statement, and after it those in its blocks."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from statements(inner)


def jumps(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The `break` and `continue` statements that belong to the loop around a block."""
    for statement in block:
        if isinstance(statement, ast.Break | ast.Continue):
            yield statement
        for inner in [statement.orelse] if isinstance(statement, LOOPS) else blocks(statement):
            yield from jumps(inner)


def may_break(block: Iterable[ast.stmt]) -> bool:
    return any(isinstance(jump, ast.Break) for jump in jumps(block))


def names_read(*nodes: ast.AST) -> set[str]:
    """The globals that the nodes read, now or when a definition among them is called."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            names |= set() if isinstance(node.ctx, ast.Store) else {node.id}
        elif isinstance(node, DEFINITIONS):
            names |= globals_of(
                ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node
            )
        elif isinstance(node, COMPREHENSIONS):
            own = {name for loop in node.generators for name in stored_names(loop.target)}
            names |= names_read(*ast.iter_child_nodes(node)) - own | names_read(node.generators[0].iter)
        else:
            names |= names_read(*ast.iter_child_nodes(node))
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
    return names


def names_in_strings(*nodes: ast.AST) -> set[str]:
    """The names that `eval("x")`, `!echo {x}` or `frame.query("a > @x")` may read."""
    parts = list(walk(*nodes))
    calls = {callee_word(part) for part in parts if isinstance(part, ast.Call) and part.args}
    if not calls & {"eval", "query", "system", "getoutput", "run_line_magic"}:
        return set()
    texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return {name for text in texts for name in re.findall(r"[^\W\d]\w*", text)}


def names_bound(*nodes: ast.AST) -> set[str]:
    """The globals that the nodes assign or delete."""
    parts = list(walk(*nodes))
    own = {name for part in parts if isinstance(part, ast.comprehension) for name in ast.walk(part.target)}
    names = set()
    for part in parts:
        match part:
            case ast.Name(name, ast.Store() | ast.Del()) if part not in own:
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
            case _ if name := getattr(part, "name", ""):  # a definition, a handler or a pattern
                names.add(name.id if isinstance(name, ast.Name) else name)
    return names


def root(node: ast.expr, *, through_calls: bool = False) -> str | None:
    """The `out` of `out.rows[i]`, and with `through_calls` of `out.get(key).rows`."""
    while isinstance(node, ast.Attribute | ast.Subscript) or (through_calls and isinstance(node, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def callee_word(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def writes(*nodes: ast.AST) -> Iterator[Write]:
    parts = list(walk(*nodes))
    unused = {part.value for part in parts if isinstance(part, ast.Expr)}
    for part in parts:
        match part:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                if name := root(part, through_calls=True):
                    yield Write(name, part, True)
            case ast.AugAssign(ast.Name(name) as target):
                yield Write(name, target, True)
            case ast.Call(args=[first, *_]) if part in unused and callee_word(part) in _WRITE_TO_FIRST:
                if name := root(first):
                    yield Write(name, first, True)
            case ast.Call(ast.Attribute(owner, method)):
                is_in_place = part in unused and re.fullmatch(r"[a-z]\w*_", method) is not None
                if (method in MUTATORS or is_in_place) and (name := root(owner, through_calls=True)):
                    yield Write(name, part, part in unused)


def is_fixed_place(target: ast.expr) -> bool:
    """Whether a target such as `CFG.lr` or `params["lr"]` is the same place in every pass."""
    while isinstance(target, ast.Attribute) or (
        isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant)
    ):
        target = target.value
    return isinstance(target, ast.Name)


def at(place: ast.AST, source: str, **parts: ast.AST | list[ast.stmt]) -> list[ast.stmt]:
    """Statements from a template, placed where `place` is. A name among `parts` stands for that part."""

    class Filler(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> object:
            part = parts.get(getattr(node.value, "id", ""))
            return part if isinstance(part, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> object:
            if node.id.isupper() and node.id not in parts:  # no identifier, so that it is none of the user's
                node.id = f"<{node.id.lower()}>"
            return parts.get(node.id, node)

    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return list(Filler().visit(tree).body)


def expression_at(place: ast.AST, source: str, **parts: ast.AST) -> ast.expr:
    """An expression from a template, as in `at`."""
    (statement,) = at(place, source, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value
