"""NumPy and CuPy arrays, as views of memory that travels beside the pickle, and the tables made of them."""

import contextlib
import mmap
import os
from typing import Any

import numpy

from nbgpu import _devices as devices
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import BasePickler

_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def reduce_array(serializer: BasePickler, array: Any) -> Any:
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
    return _array, (serializer.refer_to(view), array.shape, array.dtype, writable)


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


def _is_still_its_file(serializer: BasePickler, root: Any) -> bool:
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


def _array(view: int, shape: tuple[int, ...], dtype: Any, writable: bool) -> Any:
    memory, offset, strides = deserializer.current().locate(view)
    array = numpy.ndarray(shape, dtype, memory.array(), offset, strides)
    if not writable:
        array.flags.writeable = False
    return array


def _map_again(file: str, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    return numpy.ndarray(shape, dtype, numpy.memmap(file, mode="r"), offset, strides)


def reduce_cupy_array(serializer: BasePickler, array: Any) -> Any:
    serializer.on_gpu = True
    view = serializer.refer_to(_cupy_view(array)) if array.size else None
    return _cupy_array, (view, array.shape, array.dtype, array.device.id)


def _cupy_view(array: Any) -> View:
    def compact() -> View:
        return _cupy_view(array.copy(order="K"))

    owner = array if array.base is None else array.base
    return View(array.data.ptr, array.shape, array.strides, array.itemsize, array.device.id, owner, compact)


def _cupy_array(view: int | None, shape: tuple[int, ...], dtype: Any, source: int) -> Any:
    """Rebuild a CuPy array, or on the host a NumPy one."""
    device = deserializer.current().buffers.gpus.target(source)
    if device is None:
        return numpy.empty(shape, dtype) if view is None else _array(view, shape, dtype, True)
    if view is None:
        return devices.cupy_array(device, shape, dtype, None)
    memory, offset, strides = deserializer.current().locate(view)
    return devices.cupy_array(device, shape, dtype, (memory.storage(), offset, strides))


def reduce_frame(serializer: BasePickler, frame: Any) -> Any:
    """Reduce a frame so that it still copies before writing to shared memory, which a pickle forgets."""
    blocks = getattr(frame._mgr, "blocks", ())
    if not any(block.refs.has_reference() for block in blocks if getattr(block, "refs", None)):
        return NotImplemented
    make, arguments, state, *_ = frame.__reduce_ex__(5)
    return make, arguments, state, None, None, _fill_shared


def _fill_shared(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
    vars(frame)["_nbgpu_sharer"] = frame.copy(deep=False)
