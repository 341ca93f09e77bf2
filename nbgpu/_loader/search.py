"""Find out whether a dataset holds tensors on a GPU."""

import collections
import itertools
import logging
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch

from nbgpu._code.names import code_facts

# Enough for any nesting of datasets, and still quick on a list of a million paths.
_MAX_OBJECTS = 20_000
_SAMPLE = 100


def holds_gpu_tensors(dataset: object) -> bool:
    """Looks in its attributes, and in the notebook's globals that its methods read."""
    waiting, seen = collections.deque([dataset]), {id(dataset): dataset}
    while waiting:
        value = waiting.popleft()
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                return True
        elif len(seen) < _MAX_OBJECTS:
            parts = {id(part): part for part in _parts(value) if id(part) not in seen}
            seen |= parts
            waiting += parts.values()
    return False


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, str | int | float | ModuleType | logging.Logger):
        return ()
    if isinstance(value, list | tuple):
        return [*value[:_SAMPLE], *value[-1:]]
    if isinstance(value, dict):
        return list(itertools.islice(value.values(), _SAMPLE))
    if isinstance(value, FunctionType):
        reads = code_facts(value.__code__).reads if value.__module__ == "__main__" else ()
        return [*map(value.__globals__.get, reads), *map(_content, value.__closure__ or ())]
    if isinstance(value, type):
        return [part for cls in value.__mro__ if cls.__module__ == "__main__" for part in vars(cls).values()]
    try:
        # `getattr` would run a wrapper's `__getattr__`.
        return [type(value), *object.__getattribute__(value, "__dict__").values()]
    except (AttributeError, TypeError):
        return [type(value)]


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
