"""Gives the small objects of the user's modules the notebook's state in a worker, without replacing them.

Much may hold such an object that a call does not send: a model that was loaded earlier, a cache, a closure.
So a pickle names it by its `Address`. Opening that calls `claim`, which finds the worker's own object and
remembers its state, and then `fill`. After the call, `release` puts the remembered state back.

What the worker has loaded on first use survives both, so that it need not load it for each call. Before
a whole loop it is dropped, since a pass must find only what the notebook has loaded.
"""

import collections
import functools
from collections.abc import Callable, Collection, Container
from types import SimpleNamespace
from typing import Any, NamedTuple

from nbgpu._environment.modules.places import ABSENT, Home, contents
from nbgpu._util import own_attributes

_CONTAINERS = (collections.OrderedDict, dict, list, set)
_BASES = (*_CONTAINERS, collections.defaultdict, SimpleNamespace, object)

Link = tuple[bool, Any]
"""The way from an object to a part: `(True, name)` for an attribute, or `(False, key)` for an element."""


class Address(NamedTuple):
    """A variable of a module or a class, and the links from there to a part of it."""

    home: Home
    name: str
    links: tuple[Link, ...] = ()

    def at(self, link: Link) -> "Address":
        return Address(self.home, self.name, (*self.links, link))

    @property
    def path(self) -> str:
        """The way from the home as code, such as `cfg.files['log']`."""
        return self.name + "".join(f".{key}" if is_name else f"[{key!r}]" for is_name, key in self.links)


class State(NamedTuple):
    """What an object holds directly."""

    attributes: dict[str, Any]
    elements: Any  # a dict, list or set, or None
    lazy: frozenset[str] = frozenset()  # attributes that the worker fills on first use
    is_cache: bool = False  # the worker adds elements on first use

    def parts(self) -> list[object]:
        elements = self.elements.values() if type(self.elements) is dict else self.elements or ()
        return [*self.attributes.values(), *elements]

    def part(self, link: Link) -> object:
        is_attribute, key = link
        try:
            return (self.attributes if is_attribute else self.elements)[key]
        except (LookupError, TypeError):
            return ABSENT


def is_loaded(value: object) -> bool:
    """Whether a cache's value is worth keeping. A number there is likelier a count, or a best score."""
    return value is not ABSENT and value is not False and type(value) not in (type(None), int, float)


def _container_of(kind: type) -> Any:
    """The built-in container that a class extends, or None."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def state_of(value: Any) -> State:
    """A shallow copy of what an object holds, read without running any code of its class."""
    attributes, kind = own_attributes(value), _container_of(type(value))
    elements = dict(kind.items(value)) if kind and issubclass(kind, dict) else kind and kind(value)
    return State({} if attributes is value else dict(attributes), elements)


def _write(target: Any, state: State) -> None:
    """Give an object a state, and keep what the state says is loaded on first use."""
    now, kind, elements = state_of(target), _container_of(type(target)), state.elements
    attributes = own_attributes(target)
    if attributes is not target:
        wanted = state.attributes | {name: attributes[name] for name in state.lazy & attributes.keys()}
        attributes.update(wanted)
        for name in attributes.keys() - wanted.keys():
            del attributes[name]
    if kind is list:
        is_filled = state.is_cache and not elements and all(map(is_loaded, now.elements))
        list.__setitem__(target, slice(None), now.elements if is_filled else elements)
    elif kind is set:
        set.clear(target)
        set.update(target, elements)
    elif kind is not None:
        loaded = {key: part for key, part in now.elements.items() if state.is_cache and is_loaded(part)}
        kind.clear(target)
        for key, part in (elements | {key: loaded[key] for key in loaded if key not in elements}).items():
            kind.__setitem__(target, key, part)


class _Claim(NamedTuple):
    """A worker's object that has been filled for this call."""

    target: object
    address: Address
    own: State  # as the worker had it


_found: dict[Address, object] = {}
_claims: dict[int, _Claim] = {}
own_parts: dict[int, object] = {}
"""By id, the parts that are the worker's own. They are no copies, so nothing checks them."""
unsent: dict[Address, object] = {}
"""Those of them that stand in for a part of the notebook's which cannot travel."""
loads: dict[object, Callable[[], None]] = {}
"""For each value that was loaded on first use, how to drop it."""


def filled() -> Collection[int]:
    """The ids of the objects that have the notebook's state."""
    return _claims.keys()


def _find(address: Address) -> object:
    """The object that was at an address before the call filled anything, or `ABSENT`."""
    if address not in _found:
        if address.links:
            outer = _find(address._replace(links=address.links[:-1]))
            state = _claims[id(outer)].own if id(outer) in _claims else state_of(outer)
            _found[address] = state.part(address.links[-1])
        else:
            _found[address] = contents(address.home.find()).get(address.name, ABSENT)
    return _found[address]


def claim(address: Address, kind: Any, is_own_dict: bool, factory: Any) -> object:
    """The worker's object at an address, for `fill`.

    If that is not a `kind`, or is claimed under another address, it gives a new and empty one. `is_own_dict`
    is for a dict that is its own `__dict__`, and `factory` is a defaultdict's.
    """
    target = _find(address)
    if type(target) is kind and id(target) not in _claims:
        _claims[id(target)] = _Claim(target, address, state_of(target))
    if type(target) is kind and _claims[id(target)].address == address:
        return target
    target = next(base for base in kind.__mro__ if base in _BASES).__new__(kind)
    if is_own_dict:
        object.__setattr__(target, "__dict__", target)
    if isinstance(target, collections.defaultdict):
        target.default_factory = factory
    return target


def fill(target: object, state: State) -> None:
    """Give a claimed object the notebook's state."""
    if (state.lazy or state.is_cache) and (claimed := _claims.get(id(target))):
        loads.setdefault(id(target), functools.partial(_write, target, claimed.own))
        own = claimed.own._replace(lazy=state.lazy, is_cache=state.is_cache)
        _claims[id(target)] = claimed._replace(own=own)
    _write(target, state)
    if state.lazy or state.is_cache:
        sent = set(map(id, state.parts()))
        own_parts.update((id(part), part) for part in state_of(target).parts() if id(part) not in sent)


def own_part(address: Address, class_name: str) -> object:
    """The worker's own object at an address, in the place of a part that the notebook has not sent."""
    part = _find(address)
    if type(part).__name__ != class_name or part is ABSENT:
        key = address.links[-1][1] if address.links else address.name
        raise LookupError(f"the module's own import puts no {class_name} at {key!r}")
    own_parts[id(part)] = unsent[address] = part
    return part


def release(lasting: Container[int] = ()) -> None:
    """Give the objects their own state back, but for the variables whose values have these ids."""
    for claimed in _claims.values():
        if id(_found[claimed.address._replace(links=())]) in lasting:
            loads.pop(id(claimed.target), None)
        else:
            _write(claimed.target, claimed.own)
    for table in (_claims, _found, own_parts, unsent):
        table.clear()


def drop_loads() -> None:
    """Forget all that was loaded on first use, so that it is loaded again."""
    while loads:
        loads.popitem()[1]()
