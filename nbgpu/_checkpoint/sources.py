"""The source text of a function, and whether two texts are the same code."""

import ast
import functools
import hashlib
import linecache
import os
import re
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen ")
_INSTALL_FOLDER = sysconfig.get_path("purelib") + os.sep


def is_users(function: FunctionType) -> bool:
    """Whether its code is in a cell, a script or a local module, and not in an installed library."""
    filename = function.__code__.co_filename
    if function.__globals__.get("__name__") == "__main__":
        return True
    if str(function.__globals__.get("__name__")).startswith("nbgpu._"):  # also in a checkout
        return False
    return not (filename.startswith((_STANDARD_LIBRARY, _INSTALL_FOLDER)) or _INSTALLED.search(filename))


def is_notebooks(cls: type) -> bool:
    """Whether a class cannot be imported from a module."""
    return cls.__module__ == "__main__" or "<locals>" in cls.__qualname__


def text_of(function: FunctionType) -> str:
    """Its source or, where Python kept none (`exec`, `%%time`), a digest of its bytecode."""
    if source := source_of(function):
        return source
    return f"<bytecode {hashlib.sha256(_fingerprint(function.__code__).encode()).hexdigest()[:32]}>"


def source_of(function: FunctionType) -> str | None:
    """Its source. Unlike `inspect.getsource`, it cuts a lambda out of its line and follows no wrapper."""
    code = function.__code__
    linecache.checkcache(code.co_filename)  # Workers run a module as its file is now.
    text = "".join(linecache.getlines(code.co_filename))
    nodes = _definitions(text).get((code.co_name, code.co_firstlineno), [])
    if not nodes and function.__globals__.get("__name__") != "__main__" and code.co_name != "<lambda>":
        moved = [
            node for (name, _), some in _definitions(text).items() if name == code.co_name for node in some
        ]
        nodes = moved if len(moved) == 1 else []
    if len(nodes) > 1:
        nodes = [node for node in nodes if _compiles_to(node, code)]
    if not nodes:
        return None
    node = nodes[0]
    decorators = [f"@{ast.get_source_segment(text, each)}" for each in getattr(node, "decorator_list", [])]
    first, *rest = (ast.get_source_segment(text, node) or "").split("\n")
    if isinstance(node, ast.Lambda):
        return "\n".join([first, *rest])
    margin = re.compile(rf"^[ \t]{{{node.col_offset}}}")
    return "\n".join([*decorators, first, *(margin.sub("", line) for line in rest)])


def same_code(one: str, other: str) -> bool:
    """Whether two texts are the same code, apart from comments and layout."""
    return one == other or code_lines(one) == code_lines(other)


def code_lines(source: str) -> list[str]:
    """The source in a standard layout, which may differ between versions of Python."""
    lines = [line.rstrip() for line in source.splitlines() if line.strip()[:1] not in ("", "#")]
    is_indented = bool(lines) and lines[0][0] in " \t"
    try:
        tree = ast.parse(f"if 1:\n{source}" if is_indented else source)
    except (SyntaxError, ValueError):  # IPython's own syntax
        return lines
    if is_indented and isinstance(tree.body[0], ast.If):
        tree.body[:1] = tree.body[0].body
    return ast.unparse(tree).splitlines()


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], list[_Definition]]:
    """The functions in a file or cell, by the name and the first line that their code objects give."""
    found: dict[tuple[str, int], list[_Definition]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            line = min(each.lineno for each in [node, *node.decorator_list])
            found.setdefault((node.name, line), []).append(node)
    return found


def _compiles_to(node: _Definition, code: CodeType) -> bool:
    """Whether `node` is the source of `code`. It tells apart the lambdas of one line."""
    text = f"def outer({', '.join(code.co_freevars)}): return {ast.unparse(node)}"
    try:
        [outer] = _nested(compile(text, "<lambda>", "exec", dont_inherit=True))
    except SyntaxError:
        return False
    # Lambdas among its defaults come before it.
    candidate = list(_nested(outer))[-1]
    return _fingerprint(candidate) == _fingerprint(code)


def _nested(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def _fingerprint(value: object) -> str:
    if isinstance(value, CodeType):
        return _fingerprint((value.co_code, value.co_consts, value.co_names, value.co_varnames))
    if isinstance(value, tuple):
        return f"({','.join(map(_fingerprint, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_fingerprint, value)))}}}"
    return ascii(value)
