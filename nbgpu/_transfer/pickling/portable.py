"""Objects that pickle refuses or spoils, in pickles that name nothing of nbgpu and can be stored."""

import copyreg
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from nbgpu._transfer.pickling import torch_objects, weak

_Reducer = Callable[[Any], Any]


def _beartype_settings(settings: Any) -> Any:
    """Reduce beartype's settings to a call. Plain pickle would write them into its shared default object."""
    return functools.partial(settings.__class__, **settings.kwargs), ()


def _validated_call(wrapper: Any) -> Any:
    """pydantic's `validate_call`, less the namespace from which its validators were made."""
    if not getattr(wrapper, "__pydantic_complete__", True):
        wrapper._create_validators()
    make, arguments, (attributes, slots), *_ = wrapper.__reduce_ex__(5)
    needed = {name: part for name, part in slots.items() if name not in ("ns_resolver", "config_wrapper")}
    return make, arguments, (attributes, needed)


def _forward_reference(reference: Any) -> Any:
    """Python 3.14's `ForwardRef`, less the globals and the class's dict in which it was made."""
    module, owner = reference.__forward_module__, reference.__owner__
    if module is None and owner is None:
        module = (reference.__globals__ or {}).get("__name__")
    options = {"module": module, "owner": owner, "is_class": reference.__forward_is_class__}
    state = None, {"__extra_names__": reference.__extra_names__}
    return functools.partial(reference.__class__, **options), (reference.__forward_arg__,), state


def _partial_method(method: Any) -> Any:
    """Pickle would call its `__new__` without the function that this requires."""
    return copyreg._reconstructor, (type(method), object, None), vars(method)  # type: ignore[attr-defined]


# By the top-level package and the name of a class or of one of its bases.
SINCE_3_14: dict[tuple[str, str], _Reducer] = {
    ("annotationlib", "ForwardRef"): _forward_reference,
    ("functools", "partialmethod"): _partial_method,
}
_REDUCERS: dict[tuple[str, str], _Reducer] = {
    **(SINCE_3_14 if sys.version_info >= (3, 14) else {}),
    ("beartype", "BeartypeConf"): _beartype_settings,
    ("pydantic", "ValidateCallWrapper"): _validated_call,
    ("torch", "DataLoader"): torch_objects.reduce_loader,
    ("torch", "Module"): torch_objects.reduce_parametrized,
}
_found: "weakref.WeakKeyDictionary[type, _Reducer | None]" = weakref.WeakKeyDictionary()


def reduce_portably(value: object, is_held: weak.IsHeld = lambda _: True) -> Any:
    """The reduction of such an object, or NotImplemented for any other."""
    cls = type(value)
    if issubclass(cls, weak.WEAK):
        return weak.reduce_weak(value, is_held)
    if cls not in _found:
        keys = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
        _found[cls] = next(filter(None, map(_REDUCERS.get, keys)), None)
    reducer = _found[cls]
    return NotImplemented if reducer is None else reducer(value)
