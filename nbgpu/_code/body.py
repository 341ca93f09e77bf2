"""Compile the body of a cell magic, and run it for one item.

The body stays top-level code: it becomes the block of `for TARGET in (item,):`, and `return v` becomes
`value = v; break`. As a function it would lose `import *`, and `eval`, `locals()` and `!echo {x}` would
not see its names.
"""

import ast
import asyncio
import contextlib
import copy
import difflib
import functools
import hashlib
import inspect
import io
import linecache
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

from nbgpu._code.flow import Flow
from nbgpu._code.names import Facts, code_facts
from nbgpu._code.write_backs import WriteBacks, write_backs_of_cell

# No identifiers, so that they cannot clash with the user's names.
ITEM = "<item>"
VALUE = "<value>"
RETURNING = "<returning>"

_WITHOUT_VALUE = re.compile(r"print|gc\.collect|[\w.]+\.empty_cache")
_Node = TypeVar("_Node", bound=ast.AST)


@dataclass(frozen=True)
class Body:
    """A compiled cell body, and what it does with the notebook's names."""

    source: str
    target: str | None
    filename: str
    lines: list[str]
    """What `linecache` holds under `filename`. The first line stands for the magic's."""
    code: CodeType
    """For `run_body`."""
    reads: Mapping[str, frozenset[str]]
    """Each global that may be read before it is assigned, with the names surely assigned by then."""
    stores: frozenset[str]
    write_backs: WriteBacks
    facts: Facts
    has_value: bool
    """Whether it may end with an expression, or return one."""
    hiding_call: str | None = None
    """The function that it ends by calling, if that only prints or cleans up."""
    has_unused_value: bool = False
    """Whether an expression before its last statement looks like the value."""
    after_loop: int | None = None
    """The first line that is not indented, where the cell begins with an indented body."""


def compile_body(source: str, target: str | None, transform: Callable[[str], str] = str) -> Body:
    """Compile a cell body. `target` is a `for` target, and `transform` turns IPython's syntax into Python."""
    heading = f"# for {' '.join(target.split())} in ..." if target else "# in every worker"
    filename, lines = register_cell(source, target, heading)
    with pointing_at(filename):
        tree = parse_cell(lines, filename, transform)
        bound = _parse_target(target, heading) if target else None
        module, has_value = rewrite(bound, copy.deepcopy(tree))
        code = compile(module, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    flow, facts = Flow(), code_facts(code)
    flow.run(flow.assigned, bound, *tree.body)
    write_backs = write_backs_of_cell(tree, flow.early_reads)
    has_unused = any(isinstance(each, ast.Expr) and _is_only_a_value(each.value) for each in tree.body[:-1])
    after_loop = next((each.lineno for each in tree.body if each.col_offset < tree.body[0].col_offset), None)
    endings = has_value, _hiding_call(tree.body), has_unused, after_loop
    return Body(source, target, filename, lines, code, flow.reads, facts.stores, write_backs, facts, *endings)


def _hiding_call(block: list[ast.stmt]) -> str | None:
    """The name in a last call such as `print(y)`, which leaves a body that does more without a value."""
    names = [
        ast.unparse(each.value.func)
        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)
        else ""
        for each in block
    ]
    idle = [bool(_WITHOUT_VALUE.fullmatch(name)) for name in names]
    return names[-1] if idle[-1:] == [True] and not all(idle) else None


def _is_only_a_value(expression: ast.expr) -> bool:
    """Whether an expression has no effect, so that it can only have been meant as the body's value."""
    return not isinstance(expression, ast.Constant) and not any(
        isinstance(node, ast.Call | ast.Await | ast.NamedExpr) for node in ast.walk(expression)
    )


def register_cell(source: str, target: str | None, heading: str) -> tuple[str, list[str]]:
    """Give a cell a file name under which tracebacks find its lines. `heading` is its first line."""
    digest = hashlib.sha256(ascii((target, source)).encode()).hexdigest()
    filename = f"<gpu cell {digest[:8]}>"
    lines = _split_lines(f"{heading}\n{source}")
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    return filename, lines


@contextlib.contextmanager
def pointing_at(filename: str) -> Iterator[None]:
    """Make a `SyntaxError` show the cell's own line."""
    try:
        yield
    except SyntaxError as error:
        error.filename = filename
        error.text = linecache.getline(filename, error.lineno or 0) or error.text
        raise error.with_traceback(None) from None


def is_async(code: CodeType) -> bool:
    """Whether the body awaits, so that `run_body` gives a coroutine."""
    return bool(code.co_flags & inspect.CO_COROUTINE)


def run_body(code: CodeType, namespace: dict[str, Any], item: object) -> object:
    """Bind the target to `item`, run the body with `namespace` as its globals, and give its value."""
    if code.co_flags & inspect.CO_COROUTINE:
        return _run_async(code, namespace, item)
    namespace[ITEM] = item
    try:
        eval(code, namespace)
        return namespace.get(VALUE)
    finally:
        _forget_own_names(namespace)


async def _run_async(code: CodeType, namespace: dict[str, Any], item: object) -> object:
    namespace[ITEM] = item
    try:
        await eval(code, namespace)
        return namespace.get(VALUE)
    finally:
        _forget_own_names(namespace)


def _forget_own_names(namespace: dict[str, Any]) -> None:
    namespace.pop(ITEM, None)
    namespace.pop(VALUE, None)
    namespace.pop(RETURNING, None)


def _split_lines(text: str) -> list[str]:
    """Split into lines only where the compiler does, unlike `str.splitlines`."""
    return io.StringIO(text if text.endswith("\n") else text + "\n", newline=None).readlines()


def parse_cell(lines: list[str], filename: str, transform: Callable[[str], str]) -> ast.Module:
    """The tree of a registered cell, whose line numbers are the cell's."""
    code_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#"))
    number, first = next(code_lines, (1, ""))
    if first.lstrip().startswith("%%"):
        message = f"a cell magic cannot be in the body; move {first.split()[0]} to the cell's first line"
        raise SyntaxError(message, (filename, number, 1, first))
    # A statement in the magic line's place keeps IPython from dropping blank lines and indentation, and
    # from taking a lone `config["lr"]` for the %config magic.
    is_indented = first.startswith((" ", "\t"))
    cell = ["if True:\n" if is_indented else "pass\n", *lines[1:]]
    python = _keep_line_numbers(cell, _split_lines(transform("".join(cell))))
    tree = ast.parse("".join(python), filename)
    opening = tree.body[0]
    if isinstance(opening, ast.If) and opening.orelse:
        message = "the `else` of a loop cannot be in the body; move its code to the next cell"
        raise _error(opening.orelse[0], message)
    tree.body[:1] = opening.body if isinstance(opening, ast.If) else []
    return tree


def _keep_line_numbers(cell: list[str], python: list[str]) -> list[str]:
    """Put blank lines where IPython has joined the lines of a `!command` that ends in a backslash."""
    if len(python) >= len(cell):
        return python
    padded = []
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, cell, python).get_opcodes():
        padded += python[new_start:new_end] + ["\n"] * ((end - start) - (new_end - new_start))
    return padded


def _parse_target(target: str, heading: str) -> ast.expr:
    loop = ast.parse(f"for {target} in (): pass").body[0]
    assert isinstance(loop, ast.For)
    whole_heading = ast.Pass(lineno=1, end_lineno=1, col_offset=0, end_col_offset=len(heading.encode()))
    for node in ast.walk(loop.target):
        ast.copy_location(node, whole_heading)
    return loop.target


def rewrite(target: ast.expr | None, tree: ast.Module) -> tuple[ast.Module, bool]:
    """Turn a body into a loop over one item. Give that module, and whether it may set a value.

    It changes `tree` in place.
    """
    futures = [each for each in tree.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    rewriter = _Rewriter(last_expressions(tree.body))
    block = rewriter.block([each for each in tree.body if each not in futures])
    start: list[ast.stmt] = [ast.Delete([ast.Name(ITEM, ast.Del())])]
    if rewriter.returns_from_loops:
        start.append(_set(RETURNING, ast.Constant(False)))
    one_item = ast.Tuple([ast.Name(ITEM, ast.Load())], ast.Load())
    loop = ast.For(target or ast.Name(ITEM, ast.Store()), one_item, start + block, [], None)
    module = ast.Module([*futures, loop], type_ignores=[])
    return ast.fix_missing_locations(module), rewriter.values > 0


def last_expressions(block: list[ast.stmt]) -> list[ast.Expr]:
    """The expression statements with which a block can end."""
    last = block[-1] if block else None
    if isinstance(last, ast.Expr):
        return [last]
    if isinstance(last, ast.If):
        endings = [last.body, last.orelse]
    elif isinstance(last, ast.With | ast.AsyncWith):
        endings = [last.body]
    elif isinstance(last, ast.Match):
        endings = [case.body for case in last.cases]
    elif isinstance(last, ast.Try | getattr(ast, "TryStar", ast.Try)):
        endings = [last.orelse or last.body, *(handler.body for handler in last.handlers)]
    else:
        endings = []
    return [expression for ending in endings for expression in last_expressions(ending)]


class _Rewriter(ast.NodeTransformer):
    """Turns each `return`, and each expression in `endings`, into an assignment to `VALUE`.

    A `return` also breaks out of the loop around the body, and by way of `RETURNING` out of the body's own.
    """

    def __init__(self, endings: list[ast.Expr]) -> None:
        self._endings = endings
        self._loop_depth = 0
        self.values = 0
        self.returns_from_loops = 0

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(statements, type_ignores=[])
        self.generic_visit(holder)
        return holder.body

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        # It means nothing at the top level, but is an error once TARGET has bound the name.
        return ast.copy_location(ast.Pass(), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        self.generic_visit(node)
        if node not in self._endings:
            return node
        self.values += 1
        return ast.copy_location(_set(VALUE, node.value), node)

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        self.generic_visit(node)
        self.values += node.value is not None
        steps = [_set(VALUE, node.value or ast.Constant(None))]
        if self._loop_depth:
            self.returns_from_loops += 1
            steps.append(_set(RETURNING, ast.Constant(True)))
        return _at(node, [*steps, ast.Break()])

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.While) -> list[ast.stmt]:
        before = self.returns_from_loops
        block, node.body = node.body, []
        self._loop_depth += 1
        block = self.block(block)
        self._loop_depth -= 1
        has_return = self.returns_from_loops > before
        self.generic_visit(node)  # the header and the `else` block, which are outside the loop
        node.body = block
        leave: ast.stmt = ast.If(ast.Name(RETURNING, ast.Load()), [ast.Break()], [])
        return [node, *_at(node, [leave])] if has_return else [node]

    visit_AsyncFor = visit_While = visit_For

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        before = (self.values, self.returns_from_loops)
        block, node.body = self.block(node.body), []
        gives_value = (self.values, self.returns_from_loops) != before
        self.generic_visit(node)
        node.body = block
        if gives_value:
            # A `with` can still raise after the value was set. That cancels it, as it would a `return`.
            for handler in node.handlers:
                cancel = [_set(VALUE, ast.Constant(None)), _set(RETURNING, ast.Constant(False))]
                handler.body[:0] = _at(handler, cancel)
        return node

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        if not self._loop_depth:
            raise _error(
                node, "'break' cannot stop items that run side by side; 'continue' or 'return' ends one"
            )
        return node

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> ast.expr:
        raise _error(node, "a cell cannot 'yield'; end it with an expression, or 'return' a list")

    visit_YieldFrom = visit_Yield


def _set(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _at(place: ast.AST, nodes: list[_Node]) -> list[_Node]:
    return [ast.copy_location(node, place) for node in nodes]


def _error(node: ast.stmt | ast.expr, message: str) -> SyntaxError:
    return SyntaxError(message, (None, node.lineno, node.col_offset + 1, None))


def wait_for(coroutine: Any) -> object:
    """Run a body that has a top-level `await` to its end."""
    loop = _loop()
    earlier = asyncio.all_tasks(loop)
    try:
        return loop.run_until_complete(coroutine)
    except BaseException:
        # What an interrupted or failed item leaves waiting would go on during the next one.
        if left := asyncio.all_tasks(loop) - earlier:
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))
        raise


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """The one event loop of all items, since what a setup cell has made may be tied to it."""
    return asyncio.new_event_loop()
