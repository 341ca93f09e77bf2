"""Patches: the state of one object, taken in one process and put into its twin in another.

A whole loop uses them where a pass changes an object that the notebook has too. A patch changes that object
in place, so that all who hold it see the change. Records store patches, so their forms must never change.
"""

import collections
import contextlib
import copy
import sys
from typing import Any

from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.parts import READ_ONLY, is_frame, is_tensor, read_shallow, slot_names
from nbgpu._util import own_attributes
from nbgpu._util.libraries import package_of

Patch = tuple[str, Any]
"""The kind of a patch, and the state. A loop's records store both, so neither may change its form."""


Delta = tuple[dict[str, Any], list[str], list[Any], bool]
"""Some of an object's state: attributes to set and to remove, elements, and whether these are all it has.

Otherwise they are appended, or in a dict set by their keys.
"""


def patch_of(value: Any) -> Patch | None:
    """The object's own present state, as `apply_patch` takes it. None if no other object can be given it."""
    cls, kind = type(value), kind_of(type(value))
    if kind is Kind.TENSOR:
        return "tensor", (value.detach(), read_shallow(value).attributes)
    if kind is Kind.ARRAY:
        return "array", value.view()
    if cls is bytearray:
        return "bytes", bytes(value)
    if issubclass(cls, getattr(sys.modules.get("numpy.random"), "Generator", ())):
        return "bits", value.bit_generator.state
    if is_frame(value):
        return "frame", value.copy()
    if kind is Kind.VISIBLE and cls not in READ_ONLY:
        return "parts", tuple(read_shallow(value))
    return state_patch(value)


def state_patch(value: Any) -> Patch | None:
    """A patch that has the state from the object's pickle. None if it has no `__setstate__`."""
    with contextlib.suppress(Exception):
        if hasattr(value, "__setstate__"):
            state, convert = value.__reduce_ex__(5)[2], traits.STATE_AT_HOME.get(type(value))
            return "state", convert(state) if convert else state
    return None


def apply_patch(value: Any, patch: Patch) -> None:
    """Give an object the state of a patch, in place, so that all who hold it see the change."""
    match patch:
        case "tensor", (data, attributes):
            put_data(value, data)
            if value.is_leaf:
                value.requires_grad, value.grad = attributes["requires_grad"], attributes["grad"]
            vars(value).update(
                {k: v for k, v in attributes.items() if k not in ("requires_grad", "grad", "hooks")}
            )
        case "array", data:
            if value.shape != data.shape:
                value.resize(data.shape, refcheck=value.size != data.size)
            value[...] = data
        case "bytes", data:
            value[:] = data
        case "bits", state:
            value.bit_generator.state = state
        case "frame", data:
            traits.FRAMES.all(type(value))[0](value, data)
        case "state", state:
            value.__setstate__(state)
        case "parts", (elements, attributes):
            _put_elements(value, elements)
            _put_attributes(value, attributes)


def apply_delta(value: Any, delta: Delta) -> None:
    """Make some assignments in an object, past the methods of its own class."""
    attributes, removed, elements, are_all = delta
    _put_elements(value, elements, replace=are_all)
    if attributes or removed:
        now = read_shallow(value).attributes | attributes
        _put_attributes(value, {name: part for name, part in now.items() if name not in removed})


def put_data(tensor: Any, data: Any) -> None:
    """Give a tensor other content, in its own memory where that fits."""
    if (tensor.shape, tensor.dtype, tensor.device.type) != (data.shape, data.dtype, data.device.type):
        tensor.data = data.clone()
    else:
        with sys.modules["torch"].inference_mode(tensor.is_inference()):
            tensor.detach().copy_(data)


def _put_elements(value: Any, elements: list[Any], *, replace: bool = True) -> None:
    for base in (collections.OrderedDict, dict, list, collections.deque, set):
        if issubclass(type(value), base):
            methods: Any = base
            if replace:
                methods.clear(value)
            if issubclass(base, dict):
                for key, part in zip(elements[::2], elements[1::2], strict=True):
                    methods.__setitem__(value, key, part)
            else:
                (methods.update if base is set else methods.extend)(value, elements)
            return


def _put_attributes(value: object, attributes: dict[str, Any]) -> None:
    cls: Any = type(value)
    slots, own = slot_names(cls), own_attributes(value)
    own.clear()
    own.update({name: part for name, part in attributes.items() if name not in slots})
    for name in slots:
        if name in attributes:
            object.__setattr__(value, name, attributes[name])
        else:
            with contextlib.suppress(AttributeError):
                object.__delattr__(value, name)


def snapshot(value: Any) -> Any:
    """A copy of an array, a tensor or a frame, which later writes do not reach. Any other value is itself."""
    if is_tensor(value):
        if package_of(type(value)) != "torch" and value.is_leaf:
            return copy.deepcopy(value)
        same = value.detach().clone()
        if isinstance(value, sys.modules["torch"].nn.Parameter):
            same = type(value)(same, value.requires_grad)
        vars(same).update(vars(value))
        same.requires_grad_(value.requires_grad and value.is_leaf)
        same.grad = snapshot(value.grad) if value.is_leaf else None
        return same
    if type(value).__name__ == "ndarray" or kind_of(type(value)) is Kind.ARRAY:
        return value.copy(order="K")
    return value.copy() if is_frame(value) else value
