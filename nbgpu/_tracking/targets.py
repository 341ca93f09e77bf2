"""Names an item's parts after the loop's targets, as `for lr, size in ...` does with `(0.1, 32)`."""

import ast
import functools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

_MOST_PARTS = 64


def unpacked(target: str | None, item: object) -> dict[str, Any]:
    """What `for TARGET in [item]` would bind, by name.

    It is `{"item": item}` where there is no target, or unpacking would fail or use the item up.
    """
    try:
        found = dict(_bindings(_parsed(target), item)) if target else {}
    except Exception:  # The item has failed for the same reason.
        found = {}
    return found or {"item": item}


def spread(targets: Mapping[str, Any]) -> dict[str, Any]:
    """The targets as columns: a dict has one for each of its keys, and `_` has none."""
    columns: dict[str, Any] = {}
    for name, value in targets.items():
        if isinstance(value, Mapping) and 0 < len(value) <= _MOST_PARTS:
            for key, part in value.items():
                is_taken = str(key) in columns or (key != name and key in targets)
                columns[f"{name}.{key}" if is_taken else str(key)] = part
        elif name != "_" or len(targets) == 1:
            columns[name] = value
    return columns


@functools.lru_cache
def _parsed(target: str) -> ast.expr:
    return ast.parse(f"({target}\n)", mode="eval").body


def _bindings(target: ast.expr, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(target, ast.Name):
        yield target.id, value
        return
    if not isinstance(target, ast.Tuple | ast.List):
        yield ast.unparse(target).lstrip("*"), value
        return
    if not isinstance(value, Sized) or isinstance(value, Iterator) or len(value) > _MOST_PARTS:
        raise ValueError
    parts: list[Any] = list(value)  # type: ignore[call-overload]
    for position, each in enumerate(target.elts):
        if isinstance(each, ast.Starred):
            end = max(len(parts) - len(target.elts) + position + 1, position)
            parts[position:end] = [parts[position:end]]
    for each, part in zip(target.elts, parts, strict=True):
        yield from _bindings(each, part)
