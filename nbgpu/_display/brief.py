"""A short `repr` that takes no time however large the value is."""

import argparse
import dataclasses
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

_FEW_ELEMENTS = 8  # an array up to this size shows its values
_MANY_ELEMENTS = 1000  # another library's `repr` is not asked to print more
_BRACKETS: dict[type[Collection[Any]], tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    frozenset: ("{", "}"),
    deque: ("[", "]"),
}


def brief(value: object, limit: int = 80) -> str:
    """Describe `value` in one line of at most `limit` characters. Never raises."""
    text = ""
    try:
        # Pieces are made on demand, so the limit also ends long, deep and circular containers.
        for piece in _pieces(value, limit):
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


def _pieces(value: Any, limit: int) -> Iterator[str]:
    kind = type(value)
    if kind in (str, bytes, bytearray):
        yield repr(value[: limit + 1])
    elif isinstance(value, int) and value.bit_length() > 4 * limit + 64:
        yield f"<int of {value.bit_length():,} bits>"
    elif (fields := _fields(value)) is not None:
        yield from _listed(f"{kind.__name__}(", (_named(f"{k}=", v, limit) for k, v in fields), ")")
    elif isinstance(value, dict):
        yield from _listed("{", (_named(f"{brief(k, limit)}: ", v, limit) for k, v in value.items()), "}")
    elif (brackets := _brackets(value)) and len(value):
        opening, closing = brackets
        comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
        yield from _listed(opening, (_pieces(element, limit) for element in value), comma + closing)
    else:
        try:
            text = _single(value, limit)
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


def _named(name: str, value: object, limit: int) -> Iterator[str]:
    yield name
    yield from _pieces(value, limit)


def _fields(value: Any) -> Iterable[tuple[str, object]] | None:
    """The fields of a record, whose own `repr` would print each of them in full."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=False)
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return vars(value).items()
    return None


def _single(value: Any, limit: int) -> str:
    name = type(value).__name__
    if isinstance(value, BaseException):
        return brief_error(value, limit)
    if _is_a(value, "torch", "Tensor"):
        return _tensor(value)
    if _is_a(value, "numpy", "ndarray"):
        small = value.size <= _FEW_ELEMENTS and value.dtype.kind in "biufc"
        return f"array({_numbers(value.tolist()) if small else _layout(value)})"
    if _is_a(value, "numpy", "number") or _is_a(value, "numpy", "bool_"):
        return str(value)
    if _is_a(value, "torch.nn", "Module"):
        return f"{name}({sum(p.numel() for p in value.parameters()):,} parameters)"
    if _is_a(value, "pandas", "DataFrame") or _is_a(value, "pandas", "Series"):
        return f"{name}(shape={value.shape})"
    if _is_heavy(value):
        return f"{name}({_layout(value)})" if hasattr(value, "dtype") else f"<{name} of {len(value):,}>"
    if not isinstance(value, type) and any(map(_is_heavy, getattr(value, "__dict__", {}).values())):
        return f"<{name}>"
    return " ".join(repr(value)[: 10 * limit].split())


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be imported, and then has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_heavy(value: Any) -> bool:
    """Whether printing `value` may take long, or wait for a GPU."""
    if _is_a(value, "torch", "Tensor"):
        return bool(value.numel() > _FEW_ELEMENTS)
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "cupy", "ndarray"):
        return bool(value.size > _MANY_ELEMENTS)
    return isinstance(value, Collection) and not isinstance(value, range) and len(value) > _MANY_ELEMENTS


def _tensor(tensor: Any) -> str:
    where = "" if tensor.device.type == "cpu" else f", {tensor.device}"
    small = tensor.numel() <= _FEW_ELEMENTS and not tensor.is_meta and str(tensor.layout) == "torch.strided"
    return f"tensor({_numbers(tensor.tolist()) if small else _layout(tensor)}{where})"


def _layout(array: Any) -> str:
    return f"shape={tuple(array.shape)}, {str(array.dtype).removeprefix('torch.')}"


def _numbers(values: object) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_numbers, values[:_FEW_ELEMENTS]))}]"
    return repr(float(f"{values:.6g}")) if isinstance(values, float) else repr(values)
