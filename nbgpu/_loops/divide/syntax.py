"""What a piece of a loop's body reads, binds and writes to, as far as its text tells."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator

from nbgpu._code.flow import globals_of
from nbgpu._code.paths import Via, callee_word, path_of
from nbgpu._code.writes import IN_PLACE, OF_CONTAINERS, Write, WriteKind, stored_names, writes_in_tree

if sys.version_info >= (3, 12):
    DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.TypeAlias)
else:
    DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


def walk(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run where they stand, and so not the inside of a definition."""
    waiting = list(reversed(nodes))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, DEFINITIONS):
            waiting += reversed(list(ast.iter_child_nodes(node)))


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
    found = writes_in_tree(walk(*nodes))
    return {write.name for write in found if write.rebinds and write.kind is not WriteKind.LOCAL}


def root(node: ast.expr, *, through_calls: bool = False) -> str | None:
    """The `out` of `out.rows[i]`, and with `through_calls` of `out.get(key).rows`."""
    path = path_of(node)
    return (path.root if through_calls else path.variable) or None


def writes(*nodes: ast.AST) -> Iterator[Write]:
    """The changes to what a name holds, as in `out[i] = v`, `out += v` or `out.append(v)`."""
    return (write for write in writes_in_tree(walk(*nodes)) if write.name and _changes_value(write))


def _changes_value(write: Write) -> bool:
    if write.kind is WriteKind.ARGUMENT:
        return bool(write.path.variable) and not write.is_value_used
    if write.kind is WriteKind.METHOD:
        is_in_place = bool(IN_PLACE.fullmatch(write.callee)) and not write.is_value_used
        return write.callee in OF_CONTAINERS or is_in_place
    return write.kind is WriteKind.AUGMENT or not write.rebinds


def is_fixed_place(target: ast.expr) -> bool:
    """Whether a target such as `CFG.lr` or `params["lr"]` is the same place in every pass."""
    return path_of(target).has_only(Via.ATTRIBUTE, Via.KEY)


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


def without_bar(items: ast.expr) -> ast.expr:
    """The expression of a loop's items without its `tqdm(...)`, for a second reading with no second bar."""
    if isinstance(items, ast.Call) and items.args:
        if callee_word(items) == "tqdm":
            return without_bar(items.args[0])
        if callee_word(items) in ("enumerate", "zip"):
            call = ast.Call(items.func, list(map(without_bar, items.args)), items.keywords)
            return ast.copy_location(call, items)
    return items
