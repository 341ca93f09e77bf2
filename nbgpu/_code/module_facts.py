"""Which of a module's variables are state that the notebook shares with its items, read from its source."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nbgpu._code.edits import Dotted, dotted

_OF_THE_PROCESS = {
    *("environ", "getenv", "getpid", "worker", "get_rank", "get_world_size"),
    *("mkdtemp", "mkstemp", "mktemp", "TemporaryDirectory", "NamedTemporaryFile"),
}
_OF_THE_MACHINE = {"__file__", "is_available", "device_count", "cpu_count", "gethostname", "nbgpu", "home"}
_FILLING = re.compile("update|setdefault|append|extend|add")
_CHANGING = re.compile(
    rf"{_FILLING.pattern}|insert|pop|remove|clear|(partial_)?fit\w*|load_\w+|add_\w+|step|[a-z]+_"
)
_CONSTRUCTORS = ("__init__", "__post_init__")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class ModuleFacts(NamedTuple):
    """What a module's source tells of its variables.

    In the first three, the name of an attribute begins with a dot.
    """

    assigned: frozenset[str]  # the globals that its functions bind
    written: frozenset[str]  # what its functions, other than constructors, plainly change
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
    definitions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)} | functions
    statements = list(_outside_functions(tree.body))
    declared = (node.names for node in ast.walk(tree) if isinstance(node, ast.Global))
    return ModuleFacts(
        assigned=frozenset(name for names in declared for name in names),
        written=frozenset(
            name for each in _changers(tree) for name in _lasting_writes([each], each, _CHANGING)
        ),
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
    definitions: Mapping[str, ast.AST],
) -> frozenset[str]:
    found = {name for name, node in definitions.items() if sources & _words(*_run_by_a_call(node))}
    for node, tests in statements:
        value = getattr(node, "value", None)
        if value is not None and (sources | found) & _words(value, *tests):
            found |= {name.lstrip(".") for name, _ in _writes([node])}
    return frozenset(found)


def _run_by_a_call(node: ast.AST) -> list[ast.AST]:
    if not isinstance(node, ast.ClassDef):
        return [node]
    return [each for each in node.body if getattr(each, "name", "") in _CONSTRUCTORS]


def _changers(tree: ast.Module) -> Iterator[ast.AST]:
    return (
        node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS) and node.name not in _CONSTRUCTORS
    )


def _name(node: ast.AST) -> str:
    """The last name in `a`, `a.b`, `a.b[key]` and the like."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _writes(nodes: Iterable[ast.AST], methods: re.Pattern[str] = _FILLING) -> Iterator[tuple[str, ast.AST]]:
    """The names that the nodes assign, or call one of `methods` on, each with the node that does."""
    for part in (part for node in nodes for part in ast.walk(node)):
        if isinstance(getattr(part, "ctx", None), ast.Store):
            yield _name(part), part
        elif isinstance(part, ast.Call) and methods.fullmatch(getattr(part.func, "attr", "")):
            yield _name(part.func.value), part  # type: ignore[attr-defined]


def _lasting_writes(code: list[ast.AST], function: ast.AST, methods: re.Pattern[str] = _FILLING) -> set[str]:
    """The names that the code writes, but for local variables."""
    parts = [part for node in [function, *code] for part in ast.walk(node)]
    declared = {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    own = {part.arg for part in parts if isinstance(part, ast.arg)}
    own |= {name for name, node in _writes([function, *code]) if isinstance(node, ast.Name)}
    return {name for name, _ in _writes(code, methods)} - (own - declared)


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
                called = (functions[name] for name in _words(node) & functions.keys())
                code += [each for each in called if each not in code]
            filled = _lasting_writes(code, function) - growing
            if tested & filled:
                caches.update({name: caches.get(name, frozenset()) | (tested & filled) for name in filled})
    return caches
