"""What a loop's results keep of each pass's targets: small plain data, so that memory stays flat."""

import os
from collections.abc import Mapping
from typing import Any

import numpy

from nbgpu._display.brief import brief
from nbgpu._transfer.pickling.pickler import is_plain

_MOST_PARTS = 64
_DEPTH = 3


def label(value: Any, depth: int = _DEPTH) -> Any:
    """A copy of a number, a text or a small container of such. Anything else is described in words."""
    if is_plain(value):
        return value
    if isinstance(value, numpy.generic) and is_plain(value.item()):
        return value.item()
    if depth and isinstance(value, Mapping) and len(value) <= _MOST_PARTS:
        return {label(key, 0): label(part, depth - 1) for key, part in value.items()}
    if depth and type(value) in (list, tuple) and len(value) <= _MOST_PARTS:
        return type(value)(label(part, depth - 1) for part in value)
    return os.fspath(value) if isinstance(value, os.PathLike) else brief(value, 60)
