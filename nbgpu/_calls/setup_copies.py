"""Notices that a variable has changed since a setup step copied it."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from nbgpu._engine.lasting import SetupStep
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util import own_attributes

_SMALL = 32  # elements


def mark(value: Any, depth: int = 3) -> object:
    """A fingerprint that is cheap enough for every call.

    It changes when a small value is edited, but for a large one only when that is replaced.
    """
    kind = type(value)
    if is_plain(value):
        return repr(value) if kind is not int else value  # A NaN is not equal to itself.
    if kind is FunctionType:
        return value.__code__.co_code, value.__code__.co_consts, value.__code__.co_names
    if depth and kind in (list, tuple, dict) and len(value) <= _SMALL:
        return [mark(part, depth - 1) for part in ([*value, *value.values()] if kind is dict else value)]
    if depth and (dataclasses.is_dataclass(kind) or kind in (SimpleNamespace, argparse.Namespace)):
        return mark(own_attributes(value), depth)
    return kind.__qualname__, id(value)


def changed_since(steps: Iterable[SetupStep], namespace: Mapping[str, object]) -> list[str]:
    """A notice about the variables that differ from what `steps` copied. Each change is told once."""
    names = set()
    for step in steps:
        for name, (copied, told) in list(step.copied.items()):
            now = mark(namespace[name]) if name in namespace else copied
            if now not in (copied, told):
                step.copied[name] = copied, now
                names.add(name)
    listed = ", ".join(f"`{name}`" for name in sorted(names))
    advice = "Run that step again to give the workers the present value."
    return [f"{listed} has changed since a setup step copied it. {advice}"] if names else []
