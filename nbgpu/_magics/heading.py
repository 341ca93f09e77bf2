"""Compiles the `TARGET in EXPR` of a %%gpu_map line, and finds options that have strayed into it."""

import ast
import builtins
import linecache
import re
from contextlib import suppress
from types import CodeType
from typing import Any

from nbgpu._magics.advice import hint_for, unknown_option
from nbgpu._magics.options import GPU_MAP
from nbgpu._magics.words import LIKE_AN_OPTION, outline
from nbgpu._util.errors import OptionError

_ITEMS_FILE = "<items of %%gpu_map>"


def compile_items(target: str, expression: str, namespace: dict[str, Any]) -> CodeType:
    """Check the heading, and compile its `expression` for `evaluate_items`."""
    suspects = _suspects(expression)
    for suspect in suspects:
        if suspect[1] not in namespace and not hasattr(builtins, suspect[1]):
            raise unknown_option(GPU_MAP, suspect[0])
    try:
        _check_loop(target, "()")
    except OptionError as error:
        hint = hint_for(GPU_MAP, target)
        raise OptionError(f"`{target}` cannot be the target of a `for` loop: {error}.{hint}") from None
    try:
        items = _check_loop(target, expression)
    except OptionError as error:
        if stray := _stray_option(expression):
            raise stray from None
        if suspects:
            raise unknown_option(GPU_MAP, suspects[0][0]) from None
        hint = " It is plain Python, so write a name without `$`." if "$" in outline(expression) else ""
        raise OptionError(f"`{expression}` is not a Python expression: {error}.{hint}") from None
    heading = f"for {target} in {expression}:\n"  # for a traceback to show
    linecache.cache[_ITEMS_FILE] = (len(heading), None, [heading], _ITEMS_FILE)
    return compile(ast.Expression(items), _ITEMS_FILE, "eval", dont_inherit=True)


def evaluate_items(
    expression: str, items: CodeType, global_names: dict[str, Any], namespace: dict[str, Any]
) -> Any:
    """Evaluate the items. Where `items -seed` cannot be subtracted, an option was meant."""
    try:
        return eval(items, global_names, namespace)
    except TypeError as error:
        below = error.__traceback__.tb_next if error.__traceback__ else None
        is_own = below is not None and below.tb_next is None  # The expression raised it, and no callee.
        if is_own and "operand type" in str(error) and (suspects := _suspects(expression)):
            raise unknown_option(GPU_MAP, suspects[0][0]) from None
        raise


def _suspects(expression: str) -> list[re.Match[str]]:
    """The words that look like options: `items --keep` is sound Python, but seldom meant as such."""
    return [match for match in LIKE_AN_OPTION.finditer(outline(expression)) if match.start()]


def _stray_option(expression: str) -> OptionError | None:
    """The error for an option that follows sound items, but lacks its hyphens or has other dashes."""
    for gap in re.finditer(r"[\s,]+", outline(expression)):
        items, rest = expression[: gap.start()], expression[gap.end() :]
        if not rest.startswith(("- ", "-- ")) and rest.startswith("-"):
            return None
        if hint := hint_for(GPU_MAP, rest):
            with suppress(OptionError):
                _check_loop("_", items)
                return OptionError(f"`{rest}` is neither an option nor part of the items.{hint}")
    return None


def _check_loop(target: str, expression: str) -> ast.expr:
    """Have Python itself judge the loop's heading, and give the tree of its items."""
    try:
        tree = ast.parse(f"for {target} in {expression}: pass")
        compile(tree, "<loop>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise OptionError(getattr(error, "msg", None) or str(error) or "it is too deeply nested") from None
    assert isinstance(tree.body[0], ast.For)
    return tree.body[0].iter
