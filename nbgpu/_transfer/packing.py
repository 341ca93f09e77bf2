"""The pickler. It knows arrays, tensors and notebook definitions by name, and so imports no library."""

import importlib
import io
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbgpu._transfer.layout import View
from nbgpu._transfer.parcel import Parcel, Route
from nbgpu._transfer.shipping import Draft, ship

ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
"""Types whose values nobody can change, and that plain pickle carries."""

Reducer = Callable[["Packer", Any], Any]

# By the top-level package and the name of a class or of one of its bases.
_REDUCERS = {
    ("builtins", "cell"): "definitions.reduce_cell",
    ("builtins", "function"): "definitions.reduce_function",
    ("builtins", "module"): "definitions.reduce_module",
    ("builtins", "type"): "definitions.reduce_class",
    ("builtins", "BaseException"): "exceptions.reduce_exception",
    ("_io", "_IOBase"): "standard.reduce_file",
    ("dataclasses", "_MISSING_TYPE"): "standard.reduce_missing",
    ("functools", "_lru_cache_wrapper"): "standard.reduce_cache",
    ("functools", "cached_property"): "standard.reduce_cached_property",
    ("random", "Random"): "standard.reduce_generator",
    ("numpy", "Generator"): "standard.reduce_generator",
    ("numpy", "RandomState"): "standard.reduce_generator",
    ("torch", "Generator"): "standard.reduce_generator",
    ("numpy", "ndarray"): "arrays.reduce_array",
    ("cupy", "ndarray"): "arrays.reduce_cupy_array",
    ("pandas", "NDFrame"): "dataframes.reduce_frame",
    ("torch", "Tensor"): "tensors.reduce_tensor",
    ("torch", "TypedStorage"): "tensors.reduce_storage",
    ("torch", "UntypedStorage"): "tensors.reduce_storage",
    ("torch", "device"): "tensors.reduce_device",
    ("torch", "ScriptFunction"): "compiled.reduce_script",
    ("torch", "RecursiveScriptModule"): "compiled.reduce_script",
    ("torch", "TopLevelTracedModule"): "compiled.reduce_script",
    ("torch", "OptimizedModule"): "compiled.reduce_compiled_module",
    ("torch", "Module"): "compiled.reduce_module",
    ("triton", "JITFunction"): "compiled.reduce_triton_kernel",
}
_found: "weakref.WeakKeyDictionary[type, Reducer | None]" = weakref.WeakKeyDictionary()


def _reducer_for(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if path := _REDUCERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            module, _, name = path.partition(".")
            reducer: Reducer = getattr(importlib.import_module(f"nbgpu._transfer.{module}"), name)
            return reducer
    return None


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs what goes back to the notebook. Capture extends it for the way out."""

    homeward = True

    def __init__(self, route: Route) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.route = route
        self.cuda = False
        self.latest: object = None  # after a failure, the likely culprit
        self.checked_files: dict[int, tuple[bool, object]] = {}  # by the id of a np.memmap, and with it
        self._views: list[View] = []

    def reducer_override(self, obj: object) -> Any:
        self.latest = obj
        kind = type(obj)
        try:
            reducer = _found[kind]
        except KeyError:
            reducer = _found[kind] = _reducer_for(kind)
        return NotImplemented if reducer is None else reducer(self, obj)

    def refer_to(self, view: View) -> int:
        self._views.append(view)
        return len(self._views) - 1

    def draft(self) -> Draft:
        return Draft(self._file.getvalue(), self._views, self.cuda)

    def notebook_globals(self, function: FunctionType) -> dict[str, Any] | None:
        """For a function that is to use the receiver's `__main__`: the globals that must be there at once."""
        return None

    def met(self, definition: FunctionType | type | ModuleType) -> None:
        """A module goes by name, or a function or class by value."""

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        """Something is copied whose user expects that all who hold it see each other's changes.

        With `unless_own`, that is no surprise where it belongs to a single item.
        """


def pack(value: object) -> Parcel:
    """A parcel of plain bytes."""
    packer = Packer(Route())
    packer.dump(value)
    return ship([packer.draft()], packer.route, again=False).parcels[0]
