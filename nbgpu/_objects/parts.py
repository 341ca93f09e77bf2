"""What one object holds directly: how to read that, to name each part, and to put it into another object.

    shallow = read_shallow(box)         # Shallow(elements=[], attributes={"rows": [1, 2]})
    list(parts(box, shallow))           # [("rows", [1, 2]), ("__class__", Box)]
    part_at(box, "rows")                # [1, 2]
    apply_patch(twin, patch_of(box))    # `twin` has the state of `box`

Containers and attributes are read past the methods of the object's own class, which could change it.
"""

import collections
import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, caches_of, kind_of, read_dispatcher, slots_of
from nbgpu._transfer.pickling.definitions import is_dispatcher
from nbgpu._transfer.pickling.weak import referent
from nbgpu._util import own_attributes, torch_internals

Selector = str | int | tuple[object] | None
"""Leads from an object to one of its parts. A loop's records store these.

A string is an attribute, a number a position in `Shallow.elements`, and `(key,)` a dict's value for that key.
None stands for an element of a set, to which nothing leads.
"""

WRAPPERS = {  # the standard wrappers of functions, with the attributes that hold those
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    MethodType: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func",),
}
_READ_ONLY = {  # the parts that lie in no `__dict__`, and that no patch replaces
    FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}
CONTAINERS = frozenset([dict, list, set, collections.OrderedDict])  # Most objects of a model are these.
_BARE = frozenset([dict, list, set, tuple])  # without attributes
_PLAIN = CONTAINERS | _BARE
_SEQUENCES = (list, tuple, collections.deque)


class Shallow(NamedTuple):
    """What an object held directly at one moment. The parts themselves are not copied."""

    elements: list[Any]  # of a dict: each key, followed by its value
    attributes: dict[str, Any]


def is_tensor(value: object) -> bool:
    return kind_of(type(value)) is Kind.TENSOR


def is_dense(tensor: Any) -> bool:
    """Whether a tensor's content is simply the memory that its storage and its strides describe."""
    torch = sys.modules["torch"]
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def is_network_class(cls: type) -> bool:
    """Whether its instances are torch modules."""
    return issubclass(cls, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_frame(value: object) -> bool:
    """Whether it is a table of data, such as a `DataFrame`."""
    return traits.FRAMES.get(type(value)) is not None


def is_opaque(value: object) -> bool:
    """Whether only its pickle tells its state. A figure's attributes hold much that its pickle leaves out."""
    return type(value) not in _PLAIN and (kind_of(type(value)) is Kind.OPAQUE or is_drawing(value))


def is_drawing(value: object) -> bool:
    """Whether it is a figure or a part of one."""
    return type(value) in traits.DRAWINGS


def read_shallow(value: Any) -> Shallow:
    """What an object holds directly. An opaque one holds nothing that can be read in this way."""
    cls: Any = type(value)
    if cls in _BARE:
        return Shallow(list(itertools.chain.from_iterable(value.items()) if cls is dict else value), {})
    kind = kind_of(cls)
    if kind is Kind.CLASS:
        own, caches = vars(value).items(), caches_of(value)
        return Shallow([], {name: part for name, part in own if not (name.endswith("__") or name in caches)})
    if kind is Kind.FUNCTION and is_dispatcher(value):
        return Shallow(read_dispatcher(value)[1], {})
    if kind is Kind.ARRAY:
        return Shallow(list(value.flat) if value.dtype == object else [], {})
    if kind is Kind.WEAK:
        return Shallow([], {"referent": referent(value)})
    if not isinstance(kind, Kind) or is_opaque(value):
        return Shallow([], {})
    attributes = dict(own_attributes(value))
    if kind is Kind.TENSOR:
        hooks = torch_internals.backward_hooks(value)
        grad = value.grad if value.is_leaf else None
        return Shallow([], {**attributes, "grad": grad, "requires_grad": value.requires_grad, "hooks": hooks})
    for name in _READ_ONLY.get(cls) or _slot_names(cls):
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            attributes[name] = object.__getattribute__(value, name)
    return Shallow(_elements(value), attributes)


@functools.lru_cache(maxsize=1024)
def _slot_names(cls: Any) -> list[str]:
    if cls is CellType:
        return ["cell_contents"]
    return [slot.__name__ for base in cls.__mro__ for slot in slots_of(base)]


def _elements(value: Any) -> list[Any]:
    if issubclass(type(value), dict):
        base = collections.OrderedDict if issubclass(type(value), collections.OrderedDict) else dict
        return list(itertools.chain.from_iterable(base.items(value)))
    base_type: Any = next(
        (each for each in (*_SEQUENCES, set, frozenset) if issubclass(type(value), each)), None
    )
    return [] if base_type is None else list(base_type.__iter__(value))


def parts(value: object, shallow: Shallow) -> Iterator[tuple[Selector, Any]]:
    """Each part in the `shallow` state of an object, after the selector that leads to it."""
    yield from shallow.attributes.items()
    elements = shallow.elements
    if issubclass(type(value), set | frozenset):
        yield from zip(itertools.repeat(None), elements)
    elif issubclass(type(value), dict):
        for position in range(0, len(elements), 2):
            key = elements[position]
            yield position, key
            yield (key,) if type(key) in (str, int) else position + 1, elements[position + 1]
    else:
        yield from enumerate(elements)
    if type(value) not in _PLAIN and not issubclass(type(value), type):
        yield "__class__", type(value)


def part_at(value: Any, selector: Any, shallow: Shallow | None = None) -> Any:
    """The part to which a selector leads. With `shallow`, it looks in that earlier state of the object."""
    if selector == "__class__":
        return type(value)
    if (
        shallow is None
        and type(value) in (list, tuple, dict)
        and (type(value) is dict) == (type(selector) is tuple)
    ):
        return value[selector[0] if type(selector) is tuple else selector]
    elements, attributes = shallow or read_shallow(value)
    if type(selector) is tuple:
        return dict(zip(elements[::2], elements[1::2], strict=True))[selector[0]]
    return attributes[selector] if type(selector) is str else elements[selector]


# Patches: the state of one object, taken in one process and put into its twin in another.

Patch = tuple[str, Any]
"""The kind of a patch, and the state. A loop's records store both, so neither may change its form."""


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
    if kind is Kind.VISIBLE and cls not in _READ_ONLY:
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


def put_data(tensor: Any, data: Any) -> None:
    """Give a tensor other content, in its own memory where that fits."""
    if (tensor.shape, tensor.dtype, tensor.device.type) != (data.shape, data.dtype, data.device.type):
        tensor.data = data.clone()
    else:
        with sys.modules["torch"].inference_mode(tensor.is_inference()):
            tensor.detach().copy_(data)


def _put_elements(value: Any, elements: list[Any]) -> None:
    for base in (collections.OrderedDict, dict, list, collections.deque, set):
        if issubclass(type(value), base):
            methods: Any = base
            methods.clear(value)
            if issubclass(base, dict):
                for key, part in zip(elements[::2], elements[1::2], strict=True):
                    methods.__setitem__(value, key, part)
            else:
                (methods.update if base is set else methods.extend)(value, elements)
            return


def _put_attributes(value: object, attributes: dict[str, Any]) -> None:
    cls: Any = type(value)
    slots, own = _slot_names(cls), own_attributes(value)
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
        if type(value).__module__.partition(".")[0] != "torch" and value.is_leaf:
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
