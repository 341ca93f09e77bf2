"""NumPy and CuPy arrays, as views of memory that travels beside the pickle."""

import mmap
import os
from typing import Any

import numpy

from nbgpu._transfer import arrival
from nbgpu._transfer.layout import View
from nbgpu._transfer.packing import Packer


def reduce_array(packer: Packer, array: Any) -> Any:
    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject:
        return NotImplemented
    if not array.nbytes:
        return numpy.empty, (array.shape, array.dtype)
    root = _root(array)
    if isinstance(root, numpy.memmap) and isinstance(root.base, mmap.mmap):
        if root.mode != "r":
            packer.met_shared_state("a writable np.memmap, so what items write to it is lost")
        elif packer.route.same_files and not packer.homeward and os.path.exists(root.filename or ""):
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _map_again, (root.filename, offset, array.shape, array.dtype, array.strides)
    # Writing to a broadcast array would change many elements at once.
    is_broadcast = any(count > 1 and not step for count, step in zip(array.shape, array.strides, strict=True))
    writable = array.flags.writeable or (packer.homeward and not is_broadcast)
    return _array, (packer.refer_to(_view(array)), array.shape, array.dtype, writable)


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
