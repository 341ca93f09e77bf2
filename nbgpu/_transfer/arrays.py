"""NumPy and CuPy arrays, as views of memory that travels beside the pickle."""

import contextlib
import mmap
import os
from typing import Any

import numpy

from nbgpu._transfer import arrival
from nbgpu._transfer.layout import View
from nbgpu._transfer.packing import Packer

_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def reduce_array(packer: Packer, array: Any) -> Any:
    if type(array) is not numpy.ndarray:
        return _reduce_subclass(array)
    if array.dtype.hasobject:
        return NotImplemented
    if not array.nbytes:
        return numpy.empty, (array.shape, array.dtype)
    root = _root(array)
    if isinstance(root, numpy.memmap) and isinstance(root.base, mmap.mmap):
        if root.mode != "r":
            packer.met_shared_state("a writable np.memmap, so what items write to it is lost")
        elif packer.route.same_files and not packer.homeward and _is_still_its_file(packer, root):
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _map_again, (root.filename, offset, array.shape, array.dtype, array.strides)
    # Writing to a broadcast array, or to sliding windows, would change many elements at once.
    view = _view(array)
    start, end = view.bounds()
    is_broadcast = any(count > 1 and not step for count, step in zip(array.shape, array.strides, strict=True))
    writable = array.flags.writeable or (packer.homeward and not is_broadcast and array.nbytes <= end - start)
    return _array, (packer.refer_to(view), array.shape, array.dtype, writable)


def _reduce_subclass(array: Any) -> Any:
    """NumPy's own pickle drops a subclass's attributes, and parts it from the arrays that it overlaps."""
    kind = type(array)
    model = numpy.ma.MaskedArray if kind.__name__ == "MaskedArray" else numpy.ndarray
    if any(getattr(kind, name, None) is not getattr(model, name, None) for name in _PICKLING):
        return NotImplemented
    own = {name: value for name, value in getattr(array, "__dict__", {}).items() if name != "_mmap"}
    return (
        _subclass,
        (numpy.ndarray.view(array, numpy.ndarray), kind),
        own or None,
        None,
        None,
        _fill_subclass,
    )


def _subclass(array: Any, kind: Any) -> Any:
    return array.view(kind)


def _fill_subclass(array: Any, own: dict[str, Any]) -> None:
    vars(array).update(own)


def _is_still_its_file(packer: Packer, root: Any) -> bool:
    """A mapping keeps the old content when its file is deleted or replaced."""
    if id(root) not in packer.checked_files:
        is_same = os.path.exists(root.filename or "")
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
            for line in mappings:
                if line.endswith(b" (deleted)\n"):
                    start, end = (int(part, 16) for part in line.partition(b" ")[0].split(b"-"))
                    is_same &= not start <= root.ctypes.data < end
        packer.checked_files[id(root)] = is_same, root
    return packer.checked_files[id(root)][0]


def _root(array: Any) -> Any:
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    return array


def _view(array: Any) -> View:
    def compact() -> View:
        return _view(array.copy(order="K"))

    return View(array.ctypes.data, array.shape, array.strides, array.itemsize, None, _root(array), compact)


def _array(view: int, shape: tuple[int, ...], dtype: Any, writable: bool) -> Any:
    memory, offset, strides = arrival.current().locate(view)
    array = numpy.ndarray(shape, dtype, memory.array(), offset, strides)
    if not writable:
        array.flags.writeable = False
    return array


def _map_again(file: str, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    return numpy.ndarray(shape, dtype, numpy.memmap(file, mode="r"), offset, strides)


def reduce_cupy_array(packer: Packer, array: Any) -> Any:
    packer.cuda = True
    return _cupy_array, (packer.refer_to(_cupy_view(array)) if array.size else None, array.shape, array.dtype)


def _cupy_view(array: Any) -> View:
    def compact() -> View:
        return _cupy_view(array.copy(order="K"))

    owner = array if array.base is None else array.base
    return View(array.data.ptr, array.shape, array.strides, array.itemsize, array.device.id, owner, compact)


def _cupy_array(view: int | None, shape: tuple[int, ...], dtype: Any) -> Any:
    """On the host, it is a NumPy array."""
    device = arrival.current().dock.device
    if device is None:
        return numpy.empty(shape, dtype) if view is None else _array(view, shape, dtype, True)
    import cupy

    with cupy.cuda.Device(device):
        if view is None:
            return cupy.empty(shape, dtype)
        memory, offset, strides = arrival.current().locate(view)
        storage = memory.storage()
        borrowed = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(borrowed, offset), strides)
