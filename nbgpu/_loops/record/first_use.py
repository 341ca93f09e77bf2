"""Notices when code first looks into a model, to tell whether it was overwritten before it was used.

A pass that loads a model's weights and then trains it does not depend on the pass before. One that trains it
first does. Both leave the same kind of change, so only the order tells them apart. To see that order, the
model's class gets a `__getattribute__` for a while, which calls a listener.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbgpu._loops.records import Facet
from nbgpu._objects.ledger import Path
from nbgpu._objects.parts import slot_names
from nbgpu._util import own_attributes

Listener = Callable[[Any, str], object]
"""Gives an attribute of an object, in place of `object.__getattribute__`."""

Observer = Callable[[str], None]
"""Is told the name of an attribute."""

_HEAP_TYPE = 1 << 9
_listeners: dict[int, tuple[Listener, type]] = {}  # by the object's id
_observers: dict[int, tuple[Observer, Observer, type]] = {}  # of reads and of writes
_hooked: collections.Counter[type] = collections.Counter()
_observed: collections.Counter[type] = collections.Counter()
_own_setters: dict[type, Any] = {}  # the `__setattr__` that an observed class itself has defined, if any
_pauses: list[None] = []


def _get_attribute(value: object, name: str) -> object:
    if _observers and id(value) in _observers:
        _observers[id(value)][0](name)
    entry = None if _pauses else _listeners.get(id(value))
    return object.__getattribute__(value, name) if entry is None else entry[0](value, name)


def _hook(cls: Any, users: int = 1) -> bool:
    if (
        cls.__getattribute__ not in (object.__getattribute__, _get_attribute)
        or not cls.__flags__ & _HEAP_TYPE
    ):
        return False
    if not _hooked[cls]:
        type.__setattr__(cls, "__getattribute__", _get_attribute)
    _hooked[cls] += users
    return True


def _unhook(cls: type, users: int = 1) -> None:
    _hooked[cls] -= users
    if not _hooked[cls]:
        del _hooked[cls]
        type.__delattr__(cls, "__getattribute__")


def listen(values: Iterable[Any], listener: Listener) -> list[Any]:
    """Have `listener` answer for the objects' attributes. Gives those whose class does that itself.

    Every instance of their classes is slower meanwhile, so stop as soon as the answer is known.
    """
    by_class: dict[type, list[Any]] = collections.defaultdict(list)
    for value in values:
        if id(value) not in _listeners:
            by_class[type(value)].append(value)
    unheard = []
    for cls, instances in by_class.items():
        if _hook(cls, len(instances)):
            _listeners.update(dict.fromkeys(map(id, instances), (listener, cls)))
        else:
            unheard += instances
    return unheard


def stop_listening(ids: Iterable[int]) -> None:
    """Remove the listeners of the objects with these ids. A class is restored with its last one."""
    if _listeners:
        classes = [_listeners.pop(key)[1] for key in ids if key in _listeners]
        for cls, count in collections.Counter(classes).items():
            _unhook(cls, count)


def observe(value: object, note_read: Observer, note_write: Observer) -> bool:
    """Tell of each attribute that is read or assigned, even in a pause. False if its class forbids that."""
    cls = type(value)
    if not _hook(cls):
        return False
    if not _observed[cls]:
        _own_setters[cls] = vars(cls).get("__setattr__")
        type.__setattr__(cls, "__setattr__", _observing_setter(cls.__setattr__))
    _observed[cls] += 1
    _observers[id(value)] = note_read, note_write, cls
    return True


def stop_observing(value: object) -> None:
    cls = _observers.pop(id(value))[2]
    _unhook(cls)
    _observed[cls] -= 1
    if not _observed[cls]:
        del _observed[cls]
        if (setter := _own_setters.pop(cls)) is None:
            type.__delattr__(cls, "__setattr__")
        else:
            type.__setattr__(cls, "__setattr__", setter)


def _observing_setter(original: Any) -> Callable[[object, str, object], None]:
    def set_attribute(value: object, name: str, part: object) -> None:
        original(value, name, part)
        if id(value) in _observers:
            cls: Any = type(value)  # A setter may have stored it elsewhere, or not at all.
            if dict.get(own_attributes(value), name, _observers) is part or name in slot_names(cls):
                _observers[id(value)][1](name)

    return set_attribute


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A block in which no listener is called, so that what it does to a model counts as no use."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def followed_by(method: Callable[..., Any], then: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a method so that it runs with the listeners paused, then calls `then(result, args, keywords)`."""

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        with paused():
            result = method(*args, **keywords)
            then(result, args, keywords)
        return result

    return call


class Facets:
    """Which parts of the notebook's models one pass has overwritten, used and changed.

    Such a part is a *facet*: a model's weights, say, or its mode. A pass that overwrites a facet before it
    uses it does not depend on what earlier passes have done to that.
    """

    def __init__(self) -> None:
        self.overwritten: set[Facet] = set()
        self.used: set[Facet] = set()
        self.changed: set[Facet] = set()

    def use(self, models: Iterable[Path], *kinds: str) -> None:
        """Note that the pass has read these kinds of state in each of the models."""
        self.used.update((model, kind) for model in models for kind in kinds)

    def overwrite(self, facets: list[Facet], *, changes: bool = True) -> bool:
        """Note an overwrite if it comes before any use, and say whether it does.

        Without `changes`, the caller finds out later whether the facets end up changed.
        """
        is_first = not any((model, text.partition(" ")[0]) in self.used for model, text in facets)
        if is_first:
            self.overwritten.update(facets)
            self.changed.update(facets if changes else ())
        return is_first
