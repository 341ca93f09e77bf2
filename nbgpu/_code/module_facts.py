"""Which of a module's variables are state that the notebook shares with its items, read from its source."""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbgpu._code.edits import Dotted, dotted

_OF_THE_PROCESS = {"environ", "getenv", "getpid", "worker", "get_rank", "get_world_size"}
_OF_THE_MACHINE = {"__file__", "is_available", "device_count", "cpu_count", "gethostname", "nbgpu", "home"}
_FILLING = {"update", "setdefault", "append", "extend", "add"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class ModuleFacts(NamedTuple):
    """The names are those of the module's globals and of its classes' attributes."""

    assigned: frozenset[str]  # by its functions
    caches: dict[str, frozenset[str]]  # filled on first use; for each, the names whose emptiness is tested
    borrowed: dict[str, Dotted]  # bound by `from a import b` or `x = a.b`
    of_process: frozenset[str]  # made from what differs among workers, such as the rank
    of_machine: frozenset[str]  # or among the nodes of a cluster


@functools.lru_cache(maxsize=1024)
def module_facts(source: bytes) -> ModuleFacts:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)}
    statements = list(_outside_functions(tree.body))
    declared = (node.names for node in ast.walk(tree) if isinstance(node, ast.Global))
    return ModuleFacts(
        assigned=frozenset(name for names in declared for name in names),
        caches=_caches(tree, functions),
        borrowed=dict(_borrowed(node for node, _ in statements)),
        of_process=_made_from(_OF_THE_PROCESS, statements, functions),
        of_machine=_made_from(_OF_THE_MACHINE, statements, functions),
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
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                yield alias.asname or alias.name, (node.module, alias.name)
        elif isinstance(node, ast.Assign) and len(path := dotted(node.value)) > 1:
            yield from ((target.id, path) for target in node.targets if isinstance(target, ast.Name))


def _words(*nodes: ast.AST) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in parts}


def _made_from(
    sources: set[str],
    statements: list[tuple[ast.AST, tuple[ast.expr, ...]]],
    functions: dict[str, ast.FunctionDef | ast.AsyncFunctionDef],
) -> frozenset[str]:
    found = {name for name, function in functions.items() if sources & _words(function)}
    for node, tests in statements:
        value = getattr(node, "value", None)
        if value is not None and (sources | found) & _words(value, *tests):
            found |= {name for name, _ in _writes([node])}
    return frozenset(found)


def _name(node: ast.AST) -> str:
    """The last name in `a.b`, `a.b[key]` and the like."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _writes(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
    """The names that the nodes assign or fill, each with the node that does."""
    for part in (part for node in nodes for part in ast.walk(node)):
        if isinstance(getattr(part, "ctx", None), ast.Store):
            yield _name(part), part
        elif (
            isinstance(part, ast.Call) and isinstance(part.func, ast.Attribute) and part.func.attr in _FILLING
        ):
            yield _name(part.func.value), part


def _tested(test: ast.expr, function: ast.AST) -> str:
    """The name whose emptiness a condition tests: `x is None`, `not x`, `key in x`, `hasattr(a, "x")`."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _tested(operand, function)
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], left=left, comparators=[ast.Constant(value=None)]):
            return _tested(left, function)
        case ast.Compare(
            ops=[ast.In() | ast.NotIn()], left=ast.Constant(value=str(name)), comparators=[ast.Call()]
        ):
            return name  # "x" in globals()
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
            return _name(container)
        case ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=str(name))]):
            return name
        case ast.Call(func=ast.Attribute(attr="get", value=container)) | ast.NamedExpr(value=container):
            return _tested(container, function)
        case ast.Name(id=name):
            for node in ast.walk(function):
                match node:
                    case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute(attr="get") as get)):
                        if _name(target) == name:
                            return _name(get.value)
    return _name(test)


def _first_uses(function: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[tuple[str, list[ast.stmt]]]:
    """Each name that the function tests for emptiness, with the statements that may then fill it."""
    for position, statement in enumerate(function.body):
        for node in ast.walk(statement):
            if isinstance(node, ast.If):
                rest = function.body[position + 1 :] if isinstance(node.body[-1], ast.Return) else []
                yield _tested(node.test, function), [*node.body, *node.orelse, *rest]
            elif isinstance(node, ast.Try) and isinstance(
                found := getattr(node.body[0], "value", 0), ast.AST
            ):
                handling = [each for handler in node.handlers for each in handler.body]
                yield _name(found), [*handling, *function.body[position + 1 :]]


def _caches(
    tree: ast.Module, functions: dict[str, ast.FunctionDef | ast.AsyncFunctionDef]
) -> dict[str, frozenset[str]]:
    # What is counted up, or added to under a key, is a result and no cache.
    growing = {_name(node.target) for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    for name, node in _writes([tree]):
        if isinstance(node, ast.Call) and isinstance(getattr(node.func, "value", None), ast.Subscript):
            growing.add(name)
    caches: dict[str, frozenset[str]] = {}
    for function in (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)):
        for tested, filling in _first_uses(function):
            code: list[ast.AST] = [*filling]
            for node in code:
                code += [
                    functions[name] for name in _words(node) & functions.keys() if functions[name] not in code
                ]
            filled = _lasting_writes(code, function) - growing
            if tested in filled:
                caches.update({name: caches.get(name, frozenset()) | {tested} for name in filled})
    return caches


def _lasting_writes(code: list[ast.AST], function: ast.AST) -> set[str]:
    """The names that the code writes, but for local variables."""
    parts = (part for node in [function, *code] for part in ast.walk(node))
    declared = {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    return {name for name, node in _writes(code) if name in declared or not isinstance(node, ast.Name)}
