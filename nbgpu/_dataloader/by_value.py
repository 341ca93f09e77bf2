"""Bring a notebook's definitions into the loader processes that torch spawns."""

import operator
from typing import Any

from nbgpu._transfer.pickling import child_pickles
from nbgpu._util import PickledCall


def by_value(**values: object) -> dict[str, object]:
    """Stand-ins that unpickle as the values. They travel as one pickle, so they share their objects."""
    bundle = _Bundle(values)
    return {name: PickledCall(operator.getitem, bundle, name) for name in values}


class _Bundle:
    def __init__(self, values: dict[str, object]) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs while a process is being started, the only time when locks and shared values pickle.
        return child_pickles.loads, (child_pickles.dumps(self._values),)
