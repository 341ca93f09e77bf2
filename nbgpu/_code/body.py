"""Compile the body of a cell magic, and run it for one item."""

import ast
import copy
import difflib
import hashlib
import inspect
import io
import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from nbgpu._code.body_rewrite import ITEM, RETURNING, VALUE, rewrite
from nbgpu._code.flow import follow
from nbgpu._code.names import Facts, code_facts
from nbgpu._code.write_backs import changed_by_cell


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
    write_backs: frozenset[str]
    """The notebook's names that it changes without using the outcome."""
    facts: Facts
    has_value: bool


def compile_body(source: str, target: str | None, transform: Callable[[str], str] = str) -> Body:
    """Compile a cell body. `target` is a `for` target, and `transform` turns IPython's syntax into Python."""
    digest = hashlib.sha256(ascii((target, source)).encode()).hexdigest()
    filename = f"<gpu cell {digest[:8]}>"
    heading = f"# for {' '.join(target.split())} in ..." if target else "# in every worker"
    lines = _split_lines(f"{heading}\n{source}")
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    try:
        tree = _parse(lines, filename, transform)
        bound = _parse_target(target, heading) if target else None
        module, has_value = rewrite(bound, copy.deepcopy(tree))
        code = compile(module, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        error.filename = filename
        error.text = linecache.getline(filename, error.lineno or 0) or error.text
        raise error.with_traceback(None) from None
    flow, facts = follow(bound, tree), code_facts(code)
    write_backs = changed_by_cell(tree, flow.early_reads)
    return Body(
        source, target, filename, lines, code, flow.reads, facts.stores, write_backs, facts, has_value
    )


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
    """Split only where the compiler does, unlike `str.splitlines`."""
    return io.StringIO(text if text.endswith("\n") else text + "\n", newline=None).readlines()


def _parse(lines: list[str], filename: str, transform: Callable[[str], str]) -> ast.Module:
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
