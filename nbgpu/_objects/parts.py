"""What one object holds directly: how to read that, to name each part, and to put it into another object.

    shallow = read_shallow(box)         # Shallow(elements=[], attributes={"rows": [1, 2]})
    list(parts(box, shallow))           # [("rows", [1, 2]), ("__class__", Box)]
    part_at(box, "rows")                # [1, 2]
    apply_patch(twin, patch_of(box))    # `twin` has the state of `box`

Containers and attributes are read past the methods of the object's own class, which could change it.
"""

import collections
import contextlib
import functools
import gc
import itertools
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType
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
READ_ONLY = {  # the parts that lie in no `__dict__`, and that no patch replaces
    FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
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


def is_empty(value: object) -> bool:
    """Whether it is a plain container that holds nothing, as most objects of a model are.

    This does not ask for the attributes of an `OrderedDict`, which would give it a `__dict__` to be watched.
    """
    return type(value) in CONTAINERS and not value and not gc.get_referents(value)


def read_shallow(value: Any) -> Shallow:
    """What an object holds directly. An opaque one holds nothing that can be read in this way."""
    cls: Any = type(value)
    if cls in _BARE:
        return Shallow(list(itertools.chain.from_iterable(value.items()) if cls is dict else value), {})
    if is_empty(value):
        return Shallow([], {})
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
    for name in READ_ONLY.get(cls) or slot_names(cls):
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            attributes[name] = object.__getattribute__(value, name)
    return Shallow(_elements(value), attributes)


@functools.lru_cache(maxsize=1024)
def slot_names(cls: Any) -> list[str]:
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
