"""The pickler. It knows arrays, tensors and notebook definitions by name, and so imports no library."""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

from nbgpu._transfer.memory.payload import Payload, Route
from nbgpu._transfer.memory.routing import ship
from nbgpu._transfer.pickling import type_hints
from nbgpu._transfer.pickling.pickler import BasePickler
from nbgpu._transfer.pickling.portable import reduce_portably
from nbgpu._transfer.pickling.weak import Holdings

Reducer = Callable[[BasePickler, Any], Any]

# By the top-level package and the name of a class or of one of its bases.
_REDUCERS = {
    ("builtins", "cell"): "definitions.reduce_cell",
    ("builtins", "function"): "definitions.reduce_function",
    ("builtins", "module"): "definitions.reduce_module",
    ("builtins", "type"): "definitions.reduce_class",
    ("builtins", "BaseException"): "standard.reduce_exception",
    ("_io", "_IOBase"): "standard.reduce_file",
    ("dataclasses", "_MISSING_TYPE"): "standard.reduce_missing",
    ("functools", "_lru_cache_wrapper"): "standard.reduce_cache",
    ("functools", "cached_property"): "standard.reduce_cached_property",
    **dict.fromkeys(type_hints.KINDS, "type_hints.reduce_hint"),
    ("random", "Random"): "standard.reduce_generator",
    ("numpy", "BitGenerator"): "standard.reduce_generator",
    ("numpy", "Generator"): "standard.reduce_generator",
    ("numpy", "RandomState"): "standard.reduce_generator",
    ("torch", "Generator"): "standard.reduce_generator",
    ("numpy", "ndarray"): "arrays.reduce_array",
    ("cupy", "ndarray"): "arrays.reduce_cupy_array",
    ("pandas", "NDFrame"): "arrays.reduce_frame",
    ("torch", "Tensor"): "tensors.reduce_tensor",
    ("torch", "TypedStorage"): "tensors.reduce_storage",
    ("torch", "UntypedStorage"): "tensors.reduce_storage",
    ("torch", "device"): "tensors.reduce_device",
    ("torch", "CustomOpDef"): "custom_ops.reduce_custom_op",
    ("torch", "ScriptFunction"): "compiled.reduce_script",
    ("torch", "RecursiveScriptModule"): "compiled.reduce_script",
    ("torch", "TopLevelTracedModule"): "compiled.reduce_script",
    ("torch", "OptimizedModule"): "compiled.reduce_compiled_module",
    ("torch", "Module"): "compiled.reduce_module",
    ("accelerate", "AlignDevicesHook"): "gpu_numbers.reduce_hook",
    ("accelerate", "CpuOffload"): "gpu_numbers.reduce_hook",
    ("accelerate", "OffloadedWeightsLoader"): "gpu_numbers.reduce_hook",
    ("nbgpu", "Renumbered"): "gpu_numbers.reduce_renumbered",
    ("beartype", "BeartypeForwardRefMetaclass"): "standard.reduce_forward_reference",
    ("multiprocessing", "BaseProxy"): "managers.reduce_proxy",
    ("tqdm", "tqdm"): "bars.reduce_bar",
    ("triton", "JITFunction"): "compiled.reduce_triton_kernel",
}
_found: "weakref.WeakKeyDictionary[type, Reducer | None]" = weakref.WeakKeyDictionary()


def _search(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if path := _REDUCERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            module, _, name = path.partition(".")
            reducer: Reducer = getattr(importlib.import_module(f"nbgpu._transfer.pickling.{module}"), name)
            return reducer
    return None


def reducer_for(kind: type) -> Reducer | None:
    """How nbgpu pickles the instances of a class, if not as cloudpickle does."""
    try:
        return _found[kind]
    except KeyError:
        return _found.setdefault(kind, _search(kind))


class Serializer(BasePickler):
    """Pickles what goes back to the notebook. Capture extends it for the way out."""

    def dump(self, obj: object) -> None:
        self._holdings = Holdings(obj)
        super().dump(obj)

    def reducer_override(self, obj: object) -> Any:
        self.latest = obj
        reducer = reducer_for(type(obj))
        return reduce_portably(obj, self._holdings.has) if reducer is None else reducer(self, obj)


def pack(value: object) -> Payload:
    """A payload of plain bytes."""
    serializer = Serializer(Route())
    serializer.dump(value)
    return ship([serializer.draft()], serializer.route, again=False).payloads[0]
