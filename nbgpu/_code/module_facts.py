"""Reads from a module's source which of its variables a worker may keep as its own import leaves them.

A call sends every variable that its code can reach. Where items need not act like the passes of one loop, two
kinds are spared: a cache that a worker can as well fill for itself, and what is rightly different in each
process. Both are recognised by patterns, so a whole loop, whose result must be exact, has no use for them.

    RANK = int(os.environ["RANK"])    # of the process
    def model():
        global _model                 # assigned
        if _model is None:            # a cache, since it is filled after a test of whether it is empty
            _model = load()

It goes by last names alone: `.net` stands for the attribute `net` of any object.
"""

import ast
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nbgpu._code.paths import AccessPath, Dotted, Via, path_of
from nbgpu._code.writes import ADDING, Write, WriteKind, declared_global, writes_in_tree
from nbgpu._util.walk import Walk

_OF_THE_PROCESS = {
    *("environ", "getenv", "getpid", "worker", "get_rank", "get_world_size"),
    *("mkdtemp", "mkstemp", "mktemp", "TemporaryDirectory", "NamedTemporaryFile"),
}
_OF_THE_MACHINE = {"__file__", "is_available", "device_count", "cpu_count", "gethostname", "nbgpu", "home"}
_FILLING = ADDING - {"insert"}
_CONSTRUCTORS = ("__init__", "__post_init__")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class ModuleFacts(NamedTuple):
    """What a module's source tells of its variables.

    In `caches`, the name of an attribute begins with a dot.
    """

    assigned: frozenset[str]  # the names that its functions declare `global`
    caches: dict[str, frozenset[str]]  # filled on first use; for each, the names whose emptiness is tested
    borrowed: dict[str, Dotted]  # bound by `from a import b` or `x = a.b`
    of_process: frozenset[str]  # made from what differs among workers, such as the rank
    of_machine: frozenset[str]  # made from what differs among the nodes of a cluster


@functools.lru_cache(maxsize=1024)
def module_facts(source: bytes) -> ModuleFacts:
    """Analyse a module's source. One that does not parse has no facts."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)}
    definitions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)} | functions
    statements = list(_outside_functions(tree.body))
    return ModuleFacts(
        assigned=frozenset(declared_global(ast.walk(tree))),
        caches=_caches(tree, functions),
        borrowed=dict(_borrowed(node for node, _ in statements)),
        of_process=_made_from(_OF_THE_PROCESS, statements, definitions),
        of_machine=_made_from(_OF_THE_MACHINE, statements, definitions),
    )


def _outside_functions(
    body: Iterable[ast.AST], tests: tuple[ast.expr, ...] = ()
) -> Iterator[tuple[ast.AST, tuple[ast.expr, ...]]]:
    """The imports and assignments that run with the import, each with the conditions around it."""
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.ImportFrom):
            yield node, tests
        elif isinstance(node, ast.stmt | ast.ExceptHandler) and not isinstance(node, _FUNCTIONS):
            inner = (*tests, node.test) if isinstance(node, ast.If) else tests
            yield from _outside_functions(ast.iter_child_nodes(node), inner)


def _borrowed(statements: Iterable[ast.AST]) -> Iterator[tuple[str, Dotted]]:
    """The names that only stand for something in another module, each with its dotted path."""
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                yield alias.asname or alias.name, (node.module, alias.name)
        elif isinstance(node, ast.Assign):
            path = path_of(node.value).dotted
            if len(path) > 1:
                yield from ((target.id, path) for target in node.targets if isinstance(target, ast.Name))


def _words(*nodes: ast.AST) -> set[str]:
    """The names and attributes in the nodes, and the empty name."""
    parts = (part for node in nodes for part in ast.walk(node))
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in parts}


def _made_from(
    sources: set[str],
    statements: list[tuple[ast.AST, tuple[ast.expr, ...]]],
    definitions: Mapping[str, ast.AST],
) -> frozenset[str]:
    """The definitions and variables that use one of `sources`, or an earlier one of these."""
    found = {name for name, node in definitions.items() if sources & _words(*_run_by_a_call(node))}
    for node, tests in statements:
        value = getattr(node, "value", None)
        if value is not None and (sources | found) & _words(value, *tests):
            found |= {name.lstrip(".") for name in _names(filter(_fills, writes_in_tree(ast.walk(node))))}
    return frozenset(found)


def _run_by_a_call(node: ast.AST) -> list[ast.AST]:
    """The code that calling a function or a class runs."""
    if not isinstance(node, ast.ClassDef):
        return [node]
    return [each for each in node.body if getattr(each, "name", "") in _CONSTRUCTORS]


def _last_name(path: AccessPath) -> str:
    """The `a` of `a` and `a[key]`, or the `.b` of `a.b` and `a.b[key]`. Any other path has the empty name."""
    container = path.container
    if container.ends_with(Via.ATTRIBUTE):
        return f".{container.accesses[-1].key}"
    return "" if container.accesses else container.root


def _name(node: ast.AST) -> str:
    return _last_name(path_of(node))


def _names(writes: Iterable[Write]) -> set[str]:
    """The last names of the places written."""
    return {_last_name(write.path) for write in writes}


def _fills(write: Write) -> bool:
    """Whether a write may put a value into a cache."""
    return write.is_store or write.callee in _FILLING


def _filled(code: list[ast.AST], function: ast.AST) -> set[str]:
    """The names that `code` puts a value into, but for the local variables of it and of `function`."""
    inner = [part for node in code for part in ast.walk(node)]
    parts = [*ast.walk(function), *inner]
    own = {part.arg for part in parts if isinstance(part, ast.arg)}
    own |= {write.name for write in writes_in_tree(parts) if write.is_store and write.rebinds}
    return _names(filter(_fills, writes_in_tree(inner))) - (own - declared_global(parts))


def _tested(test: ast.AST, function: ast.AST) -> set[str]:
    """The names whose emptiness a condition tests: `x is None`, `not x`, `key in x`, `hasattr(a, "x")`."""
    match test:
        case ast.BoolOp(values=parts):
            return {name for part in parts for name in _tested(part, function)}
        case (
            ast.UnaryOp(op=ast.Not(), operand=part)
            | ast.Compare(left=part, comparators=[ast.Constant(value=None | 0)])
            | ast.Call(func=ast.Name(id="len"), args=[part])
            | ast.Call(func=ast.Attribute(attr="get", value=part))
            | ast.NamedExpr(value=part)
        ):
            return _tested(part, function)
        case ast.Compare(left=ast.Constant(value=str(name)), comparators=[ast.Call()]):
            return {name}  # "x" in globals()
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
            return {_name(container)}
        case ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=str(name))]):
            return {f".{name}"}
        case ast.Name(id=name):
            for node in ast.walk(function):
                match node:
                    case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute(attr="get") as get)):
                        if _name(target) == name:
                            return {_name(get.value)}
    return {_name(test)}


def _first_uses(
    function: ast.FunctionDef | ast.AsyncFunctionDef,
) -> Iterator[tuple[set[str], list[ast.stmt]]]:
    """The names that the function tests for emptiness, with the statements that may then fill them."""
    for position, statement in enumerate(function.body):
        rest = function.body[position + 1 :]
        for node in ast.walk(statement):
            match node:
                case ast.If(test=test, body=[*_, last]):
                    after = rest if isinstance(last, ast.Return) else []
                    yield _tested(test, function), [*node.body, *node.orelse, *after]
                case ast.Try(
                    body=[ast.Return(value=found) | ast.Assign(value=found) | ast.Expr(value=found), *_]
                ) if found:
                    yield (
                        {_name(found)},
                        [*(each for handler in node.handlers for each in handler.body), *rest],
                    )
                case ast.Assign(value=ast.BoolOp(op=ast.Or(), values=[test, *_]) | ast.IfExp(test=test)):
                    yield _tested(test, function), [node]


def _numbered(tree: ast.Module) -> Iterator[str]:
    """The tables that are given a value made from their own length, as by `ids[word] = f"id{len(ids)}"`."""
    for assignment in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
        for node in ast.walk(assignment.value):
            match node:
                case ast.Call(func=ast.Name(id="len"), args=[table]):
                    yield from {_name(table)} & set(map(_name, assignment.targets))


def _caches(
    tree: ast.Module, functions: dict[str, ast.FunctionDef | ast.AsyncFunctionDef]
) -> dict[str, frozenset[str]]:
    """The names that are filled after a test of whether they are empty, each with the names tested."""
    # What is counted up, added to under a key, or numbered by its own length, is a result and no cache.
    growing = _names(
        write
        for write in writes_in_tree(ast.walk(tree))
        if write.kind is WriteKind.AUGMENT or (write.callee in _FILLING and write.path.is_item)
    ).union(_numbered(tree))

    def called_by(node: ast.AST) -> list[ast.AST]:
        return [functions[name] for name in _words(node) & functions.keys()]

    caches: dict[str, frozenset[str]] = {}
    for function in (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)):
        for tested, filling in _first_uses(function):
            code = list(Walk(filling, called_by))
            filled = _filled(code, function) - growing
            if tested & filled:
                caches.update({name: caches.get(name, frozenset()) | (tested & filled) for name in filled})
    return caches
