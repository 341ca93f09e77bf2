"""A short `repr` that takes no time however large the value is."""

import argparse
import dataclasses
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

from nbgpu._objects import traits

_FEW_ELEMENTS = 8  # an array up to this size shows its values
_MANY_ELEMENTS = 1000  # another library's `repr` is not asked to print more
_BRACKETS: dict[type[Collection[Any]], tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    frozenset: ("{", "}"),
    deque: ("[", "]"),
}
_PLAIN: tuple[type, ...] = (NoneType, Number, range, type, Enum, PurePath, date, timedelta, *_BRACKETS)


class _Style(NamedTuple):
    limit: int
    rounded: bool
    live: bool


def brief(value: object, limit: int = 80, *, rounded: bool = False, live: bool = False) -> str:
    """Describe `value` in one line of at most `limit` characters. Never raises.

    `rounded` gives floats five digits. `live` is for what is drawn again and again from a background thread:
    it reads nothing from a GPU, and calls the `repr` of plain types only.
    """
    text = ""
    try:
        # Pieces are made on demand, so the limit also ends long, deep and circular containers.
        for piece in _pieces(value, _Style(limit, rounded, live)):
            text += piece
            if len(text) > limit:
                break
    except Exception:
        text = f"<{type(value).__name__}>"
    return shorten(text, limit)


def brief_error(error: BaseException, limit: int = 200) -> str:
    """An exception's type and the first line of its text. Never raises."""
    try:
        if any(_is_heavy(arg) and not isinstance(arg, str) for arg in error.args):
            text = ", ".join(brief(arg, limit) for arg in error.args[:3])
        else:
            text = str(error)
    except Exception:
        text = ""
    line = text[: 10 * limit].strip().partition("\n")[0].rstrip()
    name = type(error).__name__
    return shorten(f"{name}: {line}" if line else name, limit)


def shorten(text: str, limit: int) -> str:
    """Cut `text` to `limit` characters, none of which moves a terminal's cursor."""
    text = text if len(text) <= limit else text[: max(limit - 1, 0)] + "…"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def five_digits(number: float) -> str:
    """A float to five significant digits, or an int in full."""
    return str(number) if isinstance(number, int) else f"{number:.5g}"


def _pieces(value: Any, style: _Style) -> Iterator[str]:
    kind, limit = type(value), style.limit
    if kind in (str, bytes, bytearray):
        yield repr(value[: limit + 1])
    elif isinstance(value, int) and value.bit_length() > 4 * limit + 64:
        yield f"<int of {value.bit_length():,} bits>"
    elif style.rounded and (isinstance(value, float) or is_a(value, "numpy", "floating")):
        yield five_digits(float(value))
    elif (named := fields(value)) is not None:
        yield from _listed(f"{kind.__name__}(", (_named(f"{k}=", v, style) for k, v in named), ")")
    elif isinstance(value, dict):
        pairs = (_named(f"{brief(k, limit, live=style.live)}: ", v, style) for k, v in value.items())
        yield from _listed("{", pairs, "}")
    elif (brackets := _brackets(value)) and len(value):
        opening, closing = brackets
        comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
        yield from _listed(opening, (_pieces(element, style) for element in value), comma + closing)
    else:
        try:
            text = _single(value, style)
        except Exception:  # One broken `repr` does not hide the rest of its container.
            text = f"<{kind.__name__}>"
        yield text


def _brackets(value: object) -> tuple[str, str] | None:
    return next((pair for base, pair in _BRACKETS.items() if isinstance(value, base)), None)


def _listed(opening: str, elements: Iterable[Iterator[str]], closing: str) -> Iterator[str]:
    yield opening
    for position, element in enumerate(elements):
        yield ", " if position else ""
        yield from element
    yield closing


def _named(name: str, value: object, style: _Style) -> Iterator[str]:
    yield name
    yield from _pieces(value, style)


def fields(value: Any) -> Iterable[tuple[str, object]] | None:
    """The fields of a record, whose own `repr` would print each of them in full."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=False)
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return vars(value).items()
    return None


def _single(value: Any, style: _Style) -> str:
    name, limit = type(value).__name__, style.limit
    if isinstance(value, BaseException):
        return brief_error(value, limit)
    if is_a(value, "torch", "Tensor"):
        return _tensor(value, style)
    if is_a(value, "numpy", "ndarray"):
        small = value.size <= _FEW_ELEMENTS and value.dtype.kind in "biufc"
        return f"array({_numbers(value.tolist(), style) if small else _layout(value)})"
    if is_a(value, "numpy", "number") or is_a(value, "numpy", "bool_"):
        return str(value)
    if is_a(value, "torch.nn", "Module"):
        return f"{name}({sum(p.numel() for p in value.parameters()):,} parameters)"
    if describe := traits.DESCRIPTIONS.get(type(value)):
        return describe(value)
    if _is_heavy(value):
        return f"{name}({_layout(value)})" if hasattr(value, "dtype") else f"<{name} of {len(value):,}>"
    if style.live and not _is_plain(value):
        return f"<{name}>"
    if not isinstance(value, type) and any(map(_is_heavy, getattr(value, "__dict__", {}).values())):
        return f"<{name}>"
    return " ".join(repr(value)[: 10 * limit].split())


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be imported, and then has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or is_a(value, "torch", "dtype") or is_a(value, "torch", "device")


def _is_heavy(value: Any) -> bool:
    """Whether printing `value` may take long, or wait for a GPU."""
    if is_a(value, "torch", "Tensor"):
        return bool(value.numel() > _FEW_ELEMENTS)
    if type(value) in traits.ARRAYS:
        return bool(value.size > _MANY_ELEMENTS)
    return isinstance(value, Collection) and not isinstance(value, range) and len(value) > _MANY_ELEMENTS


def _tensor(tensor: Any, style: _Style) -> str:
    where = "" if tensor.device.type == "cpu" else f", {tensor.device}"
    small = tensor.numel() <= _FEW_ELEMENTS and not tensor.is_meta and str(tensor.layout) == "torch.strided"
    is_read = small and not (where and style.live)
    return f"tensor({_numbers(tensor.tolist(), style) if is_read else _layout(tensor)}{where})"


def _layout(array: Any) -> str:
    return f"shape={tuple(array.shape)}, {str(array.dtype).removeprefix('torch.')}"


def _numbers(values: object, style: _Style) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_numbers(each, style) for each in values[:_FEW_ELEMENTS])}]"
    if isinstance(values, float):
        return five_digits(values) if style.rounded else repr(float(f"{values:.6g}"))
    return repr(values)
