"""The pickles of a pass's events. They name the objects that the notebook has, so that these stay themselves.

Arrays, classes and the like are left out as leaves. Those travel, and are stored, as any result's are.
"""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle

from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.parts import is_tensor, without_pyplot
from nbgpu._transfer.pickling import type_hints
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.gpu_numbers import (
    gather,
    may_name_gpus,
    reduce_hook,
    renumbered_attributes,
    with_attributes,
)
from nbgpu._transfer.pickling.portable import reduce_portably
from nbgpu._transfer.pickling.serializer import reducer_for
from nbgpu._util import ATOMS
from nbgpu._util.errors import Error

_SEEN_INTO = (
    "reduce_module",
    "reduce_cell",
    "reduce_exception",
    "reduce_file",
    "reduce_generator",
    "reduce_bar",
    "reduce_hook",
)


def _new_function(code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(sys.modules["__main__"]), None, None, closure)


def _fill(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        type_hints.set_attribute(target, name, value)


def _new_cell() -> CellType:
    return CellType()


# A stored pickle has these by their positions, and so names no module of nbgpu.
_HELPERS: list[Any] = [_new_function, _fill, _new_cell]


class EventPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one event of a pass.

    `place_of` numbers an object that the notebook has, and `leaf_of` a leaf.
    What weak references point at is added to `referents`.
    """

    def __init__(
        self, place_of: Callable[[object], int | None], leaf_of: Callable[[Any], int], referents: list[object]
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.latest: object = None  # after a failure, the likely culprit
        self._place_of, self._leaf_of, self._referents = place_of, leaf_of, referents
        self._leaves: dict[int, tuple[int, object]] = {}

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) in ATOMS:
            return None
        if type(obj) is FunctionType and obj in _HELPERS:
            return f"h{_HELPERS.index(obj)}"
        if not issubclass(type(obj), type) and (place := self._place_of(obj)) is not None:
            return f"p{place}"
        if id(obj) not in self._leaves and _is_leaf(obj):
            self._leaves[id(obj)] = self._leaf_of(obj), obj
        return f"l{self._leaves[id(obj)][0]}" if id(obj) in self._leaves else None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if (reduced := reduce_portably(obj, self._hold)) is not NotImplemented:
            return reduced
        if type(obj) is CellType:
            contents = {"cell_contents": obj.cell_contents} if obj != CellType() else {}
            return _new_cell, (), contents, None, None, _fill
        if _is_notebooks(obj):  # At home it reads the notebook's globals, as it would in the plain loop.
            attributes = type_hints.function_attributes(obj)
            return _new_function, (obj.__code__, obj.__closure__), attributes, None, None, _fill
        if isinstance(obj, io.IOBase) and not isinstance(obj, io.StringIO | io.BytesIO):
            raise TypeError("cannot pickle an open file")
        if issubclass(type(obj), getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            make, arguments, state, *_ = obj.__reduce_ex__(5)
            return make, arguments, without_pyplot(state)
        if reducer_for(type(obj)) is reduce_hook:  # Its GPUs' numbers are leaves, as its tensors are.
            return reduce_hook(self, obj)
        if issubclass(type(obj), getattr(sys.modules.get("torch.nn"), "Module", ())):
            return with_attributes(obj, renumbered_attributes(obj))
        return super().reducer_override(obj)

    def _hold(self, referent: object) -> bool:
        self._referents.append(referent)
        return True


def _is_notebooks(value: object) -> bool:
    return type(value) is FunctionType and value.__globals__ is vars(sys.modules["__main__"])


def _is_leaf(value: Any) -> bool:
    if type(value) is CodeType:
        return True
    if issubclass(type(value), type | FunctionType):
        return not (is_importable(value) or _is_notebooks(value))
    if kind_of(type(value)) is Kind.ARRAY:
        return not value.dtype.hasobject
    reducer = reducer_for(type(value))
    return reducer is not None and (reducer.__name__ not in _SEEN_INTO or type(value) is type(sys))


class _Unpickler(pickle.Unpickler):
    tables: dict[str, Any]

    def persistent_load(self, name: str) -> object:
        return self.tables[name[0]][int(name[1:])]


def open_event(data: bytes, places: dict[int, object], leaves: Sequence[object], gpu: int | None) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.tables = {"h": _HELPERS, "p": places, "l": leaves}
    value = unpickler.load()
    if may_name_gpus(data):  # The leaves of a saved record have the numbers of an earlier run.
        gather(unpickler.memo.copy().values(), gpu)
    return value


def has_history(value: Any) -> bool:
    return is_tensor(value) and value.grad_fn is not None and str(value.layout) == "torch.strided"


def with_lost_history(tensor: Any) -> Any:
    """An equal tensor through which `backward` raises. It must not leave the gradients out in silence."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        zero = torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)
        zero.register_hook(_refuse_backward)
        return tensor.detach() - zero


def _refuse_backward(gradient: object) -> None:
    raise Error(
        "This tensor was computed in a worker, and its autograd history stayed there, so `backward` cannot "
        "reach the weights. Run the loop that computes it without %%gpu_map."
    )
