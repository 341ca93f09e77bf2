"""CuPy: its arrays, which travel as tensors do, its global generators, and its cache of GPU memory."""

import gc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy
import xxhash

from nbgpu import _devices as devices
from nbgpu._environment.seeds import opaque_generators
from nbgpu._files.library_files import OWNERS
from nbgpu._libraries.numpy import array_at
from nbgpu._objects import traits
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import (
    SEND,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.libraries import in_worker, private

traits.ARRAYS.include("cupy", "ndarray")
traits.GPU_ARRAYS.add("cupy", "ndarray", lambda array: array.data.ptr)


@reduces("cupy", "ndarray", SEND)
def reduce_cupy_array(serializer: Serializer, array: Any) -> Any:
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
        return numpy.empty(shape, dtype) if view is None else array_at(view, shape, dtype, True)
    if view is None:
        return _on_gpu(device, shape, dtype, None)
    memory, offset, strides = deserializer.current().locate(view)
    return _on_gpu(device, shape, dtype, (memory.storage(), offset, strides))


def _on_gpu(index: int, shape: Any, dtype: Any, place: tuple[Any, int, Any] | None) -> Any:
    """A CuPy array at a `place`, which is a torch storage, an offset and strides; without one, empty."""
    import cupy

    with cupy.cuda.Device(index):
        if place is None:
            return cupy.empty(shape, dtype)
        storage, offset, strides = place
        borrowed = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(borrowed, offset), strides)


@in_worker("cupy.random")
def _seed_with_each_item(random: ModuleType) -> None:
    """CuPy has one generator for each GPU, made at the first draw. Those to come get the last seed too."""
    module = private(random, "_generator")

    def seed() -> None:
        by_gpu = private(module, "_random_states")
        if not isinstance(by_gpu, _ByGpu):  # also after `cupy.random.reset_states`
            vars(module)["_random_states"] = _ByGpu(by_gpu, module.RandomState)
        for gpu, generator in by_gpu.items():
            generator.seed(_seed_for(gpu))

    opaque_generators.seeders.append(seed)
    seed()


def _seed_for(gpu: int) -> int:
    # CuPy's own kernels seed element i with seed + i, so seeds in a row would give shifted copies.
    return xxhash.xxh3_64_intdigest(f"{opaque_generators.stream} {gpu}".encode()) >> 1


class _ByGpu(dict[int, Any]):
    """Stands in for the dict in which each function of `cupy.random` looks up its generator."""

    def __init__(self, made: dict[int, Any], make: Callable[[int], Any]) -> None:
        super().__init__(made)
        self._make = make

    def get(self, gpu: int, default: Any = None, /) -> Any:
        opaque_generators.note_use()
        return self[gpu] if gpu in self else self.setdefault(gpu, self._make(_seed_for(gpu)))


def _empty_cache(gpu: int, above: int) -> None:
    cupy: Any = sys.modules.get("cupy")
    if get_pool := getattr(cupy, "get_default_memory_pool", None):  # An item may be importing it.
        with cupy.cuda.Device(gpu):  # The pool's methods act on the current GPU.
            if get_pool().total_bytes() > above:
                gc.collect()
                get_pool().free_all_blocks()


devices.OTHER_CACHES.append(_empty_cache)
OWNERS.add("cupy.cuda")
