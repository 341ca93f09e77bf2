"""Pickles the events of a pass in the worker, and opens them in the notebook.

An event may hold an object that the notebook has too, as in `best = model`. The notebook must get its own
object there, and no copy. So the pickle has only a number for it, and the record's `places` give its path.

Arrays, classes and the like are left out too, and listed as the record's `leaves`. They travel, and are
stored, as those of any result are.
"""

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from nbgpu._loops.notebook_code import NotebookCode
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.ledger import reachable
from nbgpu._objects.parts import is_tensor
from nbgpu._transfer.pickling import type_hints
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.gpu_numbers import gather
from nbgpu._transfer.pickling.pickler import RECORD, REDUCERS, SEND, Pickler, reduces
from nbgpu._util import ATOMS
from nbgpu._util.errors import Error, type_and_text


def _new_function(code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(sys.modules["__main__"]), None, None, closure)


def _new_wrapper(code: CodeType, closure: tuple[CellType, ...] | None, module: str) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), None, None, closure)


def _fill(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        type_hints.set_attribute(target, name, value)


def _new_cell() -> CellType:
    return CellType()


# A stored pickle has these by their positions, and so names no module of nbgpu.
_HELPERS: list[Any] = [_new_function, _fill, _new_cell, _new_wrapper]


class EventPickler(Pickler):
    """Pickles one event of a pass.

    Args:
        place_of: Gives the number of an object that the notebook has, and None for any other.
        leaf_of: Adds an object to the leaves or to the views, and gives its name there, such as "l3".
        referents: Gets the objects that weak references point at, which the caller must keep alive.
    """

    purpose = RECORD

    def __init__(
        self, place_of: Callable[[object], int | None], leaf_of: Callable[[Any], str], referents: list[object]
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._place_of, self._leaf_of, self._referents = place_of, leaf_of, referents
        self._leaves: dict[int, tuple[str, object]] = {}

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
        return self._leaves[id(obj)][0] if id(obj) in self._leaves else None

    def holds(self, referent: object) -> bool:
        self._referents.append(referent)
        return True


@reduces("builtins", "cell", RECORD)
def _reduce_cell(pickler: Pickler, cell: CellType) -> Any:
    contents = {"cell_contents": cell.cell_contents} if cell != CellType() else {}
    return _new_cell, (), contents, None, None, _fill


@reduces("builtins", "function", RECORD)
def _reduce_function(pickler: Pickler, function: FunctionType) -> Any:
    """Reduce a function of the notebook's so that it reads the notebook's globals, as in the plain loop."""
    if is_importable(function) and not _is_notebooks(function):
        return NotImplemented
    attributes, parts = type_hints.function_attributes(function), (function.__code__, function.__closure__)
    if _is_notebooks(function):
        return _new_function, parts, attributes, None, None, _fill
    return _new_wrapper, (*parts, function.__globals__["__name__"]), attributes, None, None, _fill


@reduces("_io", "_IOBase", RECORD)
def _reduce_file(pickler: Pickler, file: object) -> Any:
    if not isinstance(file, io.StringIO | io.BytesIO):
        raise TypeError("cannot pickle an open file")
    return NotImplemented


def _is_leaf(value: Any) -> bool:
    """Whether it stays out of the pickle, since only the reducers for SEND can carry it."""
    cls = type(value)
    if cls is CodeType:
        return True
    if issubclass(cls, type | FunctionType):
        return not (is_importable(value) or _is_notebooks(value) or _wraps_notebooks(value))
    if kind_of(cls) is Kind.ARRAY:
        return not value.dtype.hasobject
    nearest = next((row for row in REDUCERS.all(cls) if SEND in row or RECORD in row), None)
    return nearest is not None and RECORD not in nearest


def _is_notebooks(value: object) -> bool:
    return type(value) is FunctionType and value.__globals__ is vars(sys.modules["__main__"])


def _wraps_notebooks(value: Any) -> bool:
    """Whether it is a library's closure around a function of the notebook's, as `jax.vmap` gives."""
    home = sys.modules.get(str(value.__globals__.get("__name__"))) if type(value) is FunctionType else None
    if home is None or vars(home) is not value.__globals__:
        return False
    return any(True for _ in NotebookCode([value], vars(sys.modules["__main__"])))


Tables = Mapping[str, Any]
"""What a pickle's names stand for, by their first letter: "p" for places, "l" for leaves, "v" for views."""


class _Unpickler(pickle.Unpickler):
    tables: Tables

    def persistent_load(self, name: str) -> object:
        return self.tables[name[0]][int(name[1:])]


def open_event(data: bytes, tables: Tables, gpu: int | None) -> Any:
    """Unpickle an event. CUDA data is to be on `gpu`."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.tables = {"h": _HELPERS, **tables}
    value = unpickler.load()
    gather(unpickler.memo.copy().values(), gpu)  # A saved record has the GPUs' numbers of an earlier run.
    return value


class _Broken:
    """Stands for an object that could not be made."""


class _SalvagingUnpickler(pickle._Unpickler):
    """Goes on where an object cannot be rebuilt. Only the slow unpickler, written in Python, can."""

    tables: Tables
    stack: list[Any]
    broken: dict[int, tuple[object, str]]  # by id, with the reason

    def persistent_load(self, name: str) -> object:
        return self.tables[name[0]][int(name[1:])]

    def _attempt(self, opcode: int, taken: int) -> None:
        """Do an instruction that takes so many values from the stack, and leaves one."""
        rest, first = self.stack[:-taken], self.stack[-taken]
        try:
            pickle._Unpickler.dispatch[opcode](self)  # type: ignore[arg-type]
        except Exception as error:
            self.stack[:] = [*rest, first if opcode == pickle.BUILD[0] else _Broken()]
            self.broken[id(self.stack[-1])] = self.stack[-1], type_and_text(error)

    dispatch = pickle._Unpickler.dispatch | {
        opcode[0]: lambda self, opcode=opcode, taken=taken: self._attempt(opcode[0], taken)
        for opcode, taken in {
            pickle.BUILD: 2,
            pickle.REDUCE: 2,
            pickle.NEWOBJ: 2,
            pickle.NEWOBJ_EX: 3,
        }.items()
    }


def salvage_event(data: bytes, tables: Tables) -> tuple[Any, dict[str, str]]:
    """Open the last event of a pass without the names that cannot be rebuilt. Gives those, with the reasons.

    Raises if anything else in it is concerned.
    """
    unpickler = _SalvagingUnpickler(io.BytesIO(data))
    unpickler.tables, unpickler.broken = {"h": _HELPERS, **tables}, {}
    operands, names, patches, roots = unpickler.load()

    def fault_in(value: object) -> str | None:
        return next((unpickler.broken[key][1] for key in reachable([value]) if key in unpickler.broken), None)

    faults = {name: fault for name, value in names.items() if (fault := fault_in(value))}
    if fault_in(patches) or not faults:
        raise pickle.UnpicklingError("More than a name's value is missing.")
    return (operands, {name: names[name] for name in names if name not in faults}, patches, roots), faults


def has_history(value: Any) -> bool:
    """Whether it is a dense tensor that is part of an autograd graph, which cannot travel."""
    return is_tensor(value) and value.grad_fn is not None and str(value.layout) == "torch.strided"


def with_lost_history(tensor: Any) -> Any:
    """An equal tensor through which `backward` raises, where a detached one would silently give nothing."""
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
