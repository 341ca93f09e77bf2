"""Bring a notebook's definitions into the loader processes that torch spawns."""

import collections
import io
import operator
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

from nbgpu._util import PickledCall


def by_value(**values: object) -> dict[str, object]:
    """Stand-ins that unpickle as the values. They travel as one pickle, so they share their globals."""
    bundle = _Bundle(values)
    return {name: PickledCall(operator.getitem, bundle, name) for name in values}


class _Bundle:
    def __init__(self, values: dict[str, object]) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs while a process is being started, the only time when locks and shared values pickle.
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(self._values)
        pickler.dump(list(pickler.definitions))
        return _unpack, (file.getvalue(),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    # With multiprocessing's reducers, tensors go through shared memory, as in torch's own loader.
    dispatch_table = collections.ChainMap(
        cloudpickle.Pickler.dispatch_table, vars(ForkingPickler)["_extra_reducers"]
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[object] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.definitions.append(value)
        return super().reducer_override(value)


def _unpack(content: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(content))
    values = unpickler.load()
    # Batches go back by plain pickle, which looks for their classes in `__main__`.
    for definition in unpickler.load():
        if definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    return values
