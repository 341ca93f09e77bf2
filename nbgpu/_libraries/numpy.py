"""NumPy: its handling of errors, its print options, and its arrays, which travel as views of memory."""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy

from nbgpu._environment.patches import tables
from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._objects import traits
from nbgpu._objects.kinds import KINDS, Kind, read_dtype
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import (
    RECORD,
    SEND,
    as_usual,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._transfer.pickling.standard import GLOBAL_GENERATORS, reduce_generator

_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_GENERATORS = "BitGenerator Generator RandomState"


@register
class Numpy(Adapter):
    name = "numpy"
    has_blocks = True

    def read(self) -> Settings:
        return {**numpy.geterr(), "errcall": numpy.geterrcall(), **numpy.get_printoptions()}

    def write(self, name: str, value: Any) -> None:
        if name == "errcall":
            numpy.seterrcall(value)
        elif name in numpy.geterr():
            numpy.seterr(**{name: value})
        else:  # A call that leaves out the formatter resets it.
            options = {**numpy.get_printoptions(), name: value}
            numpy.set_printoptions(**{key: each for key, each in options.items() if each is not None})

    def watch(self) -> Callable[[], bool]:
        try:  # From NumPy 2.1 on, each change puts a new object into one of two context variables.
            errors = sys.modules["numpy._core.umath"]._extobj_contextvar.get
            printing = sys.modules["numpy._core.printoptions"].format_options.get
        except (KeyError, AttributeError):
            return super().watch()
        values = errors(), dict(printing())
        return lambda: (errors(), printing()) == values


@reduces("numpy", "ndarray", SEND)
def reduce_array(serializer: Serializer, array: Any) -> Any:
    if type(array) is not numpy.ndarray:
        return _reduce_subclass(array)
    if array.dtype.hasobject:
        return NotImplemented
    if not array.nbytes:
        return numpy.empty, (array.shape, array.dtype)
    root = _root(array)
    if isinstance(root, numpy.memmap) and isinstance(root.base, mmap.mmap):
        if root.mode != "r":
            serializer.met_shared_state("a writable np.memmap, so what items write to it is lost")
        elif serializer.route.same_files and not serializer.homeward and _is_still_its_file(serializer, root):
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _map_again, (root.filename, offset, array.shape, array.dtype, array.strides)
    # Writing to a broadcast array, or to sliding windows, would change many elements at once.
    view = _view(array)
    start, end = view.bounds()
    is_broadcast = any(count > 1 and not step for count, step in zip(array.shape, array.strides, strict=True))
    writable = array.flags.writeable or (
        serializer.homeward and not is_broadcast and array.nbytes <= end - start
    )
    return array_at, (serializer.refer_to(view), array.shape, array.dtype, writable)


def _reduce_subclass(array: Any) -> Any:
    """Reduce a subclass: NumPy's pickle drops its attributes, and parts it from arrays that it overlaps."""
    kind = type(array)
    model = numpy.ma.MaskedArray if kind.__name__ == "MaskedArray" else numpy.ndarray
    if any(getattr(kind, name, None) is not getattr(model, name, None) for name in _PICKLING):
        return NotImplemented
    own = {name: value for name, value in getattr(array, "__dict__", {}).items() if name != "_mmap"}
    plain = numpy.ndarray.view(array, numpy.ndarray)
    return _subclass, (plain, kind), own or None, None, None, _fill_subclass


def _subclass(array: Any, kind: Any) -> Any:
    return array.view(kind)


def _fill_subclass(array: Any, own: dict[str, Any]) -> None:
    vars(array).update(own)


def _is_still_its_file(serializer: Serializer, root: Any) -> bool:
    """Whether a memmap still shows its file: it keeps the old content when that is deleted or replaced."""
    if id(root) not in serializer.checked_files:
        is_same = os.path.exists(root.filename or "")
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
            for line in mappings:
                if line.endswith(b" (deleted)\n"):
                    start, end = (int(part, 16) for part in line.partition(b" ")[0].split(b"-"))
                    is_same &= not start <= root.ctypes.data < end
        serializer.checked_files[id(root)] = is_same, root
    return serializer.checked_files[id(root)][0]


def _root(array: Any) -> Any:
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    return array


def _view(array: Any) -> View:
    def compact() -> View:
        return _view(array.copy(order="K"))

    return View(array.ctypes.data, array.shape, array.strides, array.itemsize, None, _root(array), compact)


def array_at(view: int, shape: tuple[int, ...], dtype: Any, writable: bool) -> Any:
    """Rebuild an array over the memory that has travelled for the view of this number."""
    memory, offset, strides = deserializer.current().locate(view)
    array = numpy.ndarray(shape, dtype, memory.array(), offset, strides)
    if not writable:
        array.flags.writeable = False
    return array


def _map_again(file: str, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    return numpy.ndarray(shape, dtype, numpy.memmap(file, mode="r"), offset, strides)


reduces("numpy", _GENERATORS, SEND)(reduce_generator)
reduces("numpy", _GENERATORS, RECORD)(as_usual)
GLOBAL_GENERATORS["numpy.random.mtrand"] = "_rand"
KINDS.add("numpy", "ndarray", Kind.ARRAY)
KINDS.add("numpy", "dtype", read_dtype)
KINDS.add("numpy", "ufunc number bool bool_ character datetime64 _ArrayFunctionDispatcher", Kind.INERT)
traits.ARRAYS.include("numpy", "ndarray")
tables.UBIQUITOUS.add("numpy")
