"""Takes a class apart, and makes it anew: first empty, since its attributes may refer to it, then filled."""

import contextlib
import enum
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from typing_extensions import is_typeddict

from nbgpu._transfer.pickling import type_hints
from nbgpu._util.libraries import ClassTable

State = tuple[dict[str, Any], dict[str, dict[str, Any]]]
"""A class's attributes, and those of each of its members if it is an enum."""

CLASS_ATTRIBUTES = ClassTable[Callable[[Mapping[str, Any]], dict[str, Any]]]()
"""For a library's base class: given a subclass's attributes, those that its copy is to have instead."""

_MADE_BY_PYTHON = (types.MemberDescriptorType, types.GetSetDescriptorType)


def take_apart(kind: type, reduced: Any) -> tuple[Callable[..., type], tuple[Any, ...], State]:
    """A function that makes the empty class, its arguments, and the `State` to fill it with.

    It starts from cloudpickle's `reduced`, which loses slots, order, and what an enum's members hold.
    """
    make, arguments, (attributes, _), *_ = reduced
    own = vars(kind)
    if isinstance(kind, enum.EnumMeta):
        members: dict[str, Any] = dict(kind.__members__)
        attributes = {name: value for name, value in attributes.items() if name not in members}
        attributes = _with_evaluated_annotations(kind, attributes)
        state = attributes, {name: vars(member) for name, member in members.items()}
        base = own.get("_member_type_", object)
        if hasattr(base, "__getnewargs__") or base.__new__ is object.__new__:
            new_arguments = getattr(base, "__getnewargs__", lambda member: ())
            seeds = {name: (new_arguments(member), member._value_) for name, member in members.items()}
            return _enum, (type(kind), kind.__name__, kind.__bases__, base, seeds), state
        return make, arguments, state
    attributes = {
        name: attributes.get(name, value)
        for name, value in own.items()
        if not (isinstance(value, _MADE_BY_PYTHON) and value.__objclass__ is kind)
    }
    attributes = _with_evaluated_annotations(kind, attributes)
    for replacements in CLASS_ATTRIBUTES.all(kind):
        attributes |= replacements(own)
    body = {name: own[name] for name in ("__module__", "__slots__", "__orig_bases__") if name in own}
    if is_typeddict(kind):  # Its metaclass refuses the very base that it has given it.
        make, arguments = type.__new__, (type(kind), kind.__name__, kind.__bases__, body)
    elif "__slots__" in own:
        make, arguments = _with_slots, (type(kind), kind.__name__, kind.__bases__, body)
    return make, arguments, (attributes, {})


def _with_evaluated_annotations(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """The function that computes annotations holds the class's own dict, which cannot be copied."""
    if vars(kind).keys().isdisjoint(type_hints.DEFERRED):
        return attributes
    others = {name: value for name, value in attributes.items() if name not in type_hints.DEFERRED}
    return {**others, "__annotations__": type_hints.annotations_of(kind)}


def _with_slots(meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    return types.new_class(name, bases, {"metaclass": meta}, lambda names: names.update(body))


def _enum(meta: type, name: str, bases: tuple[type, ...], base: Any, seeds: dict[str, Any]) -> type:
    """Make an enum with stand-ins for its own `__new__` and `__init__`, whose arguments are gone."""
    coming = iter(seeds.values())

    def new(kind: type, *_: object) -> object:
        arguments, value = next(coming)
        member = base.__new__(kind, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    def fill(names: dict[str, Any]) -> None:
        for key, value in {"__new__": new, "__init__": lambda *_: None, **dict.fromkeys(seeds, 0)}.items():
            names[key] = value

    kind = types.new_class(name, bases, {"metaclass": meta}, fill)
    delattr(kind, "__init__")
    return kind


def make_empty(
    qualname: str,
    meta: type,
    bases: tuple[type, ...],
    make: Callable[..., type],
    arguments: tuple[Any, ...],
    is_copy: Callable[[type], bool],
) -> type:
    """Make a class without its attributes, and without running the hooks of ancestors that are copies."""
    ancestors = dict.fromkeys(each for base in bases for each in base.__mro__)
    with _without_hooks([*filter(is_copy, meta.__mro__)], [*filter(is_copy, ancestors)]):
        kind = make(*arguments)
    kind.__qualname__ = qualname
    return kind


@contextlib.contextmanager
def _without_hooks(metaclasses: list[type], bases: list[type]) -> Iterator[None]:
    """Hide the hooks of class creation. They ran where it was defined, and the copy has their effects."""
    hooks = [(meta, name) for meta in metaclasses for name in ("__prepare__", "__new__", "__init__")]
    hooks += [(base, "__init_subclass__") for base in bases]
    hidden = [(owner, name, vars(owner)[name]) for owner, name in hooks if name in vars(owner)]
    try:
        for owner, name, _ in hidden:
            delattr(owner, name)
        yield
    finally:
        for owner, name, hook in hidden:
            setattr(owner, name, hook)


def fill(kind: Any, state: State, born_with: frozenset[str]) -> None:
    """Give a class its attributes, and undo what an earlier item did to it."""
    attributes, members = state
    for added in vars(kind).keys() - born_with - attributes.keys():
        delattr(kind, added)
    for name, value in attributes.items():
        if name != "_abc_impl":
            type_hints.set_attribute(kind, name, value)
    for registered in attributes.get("_abc_impl", ()):  # as cloudpickle lists them
        kind.register(registered)
    for name, own in members.items():
        held = vars(kind.__members__[name])
        held.update(own)
        for added in held.keys() - own.keys():
            del held[added]
