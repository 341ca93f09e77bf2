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

Listener = Callable[[Any, str], object]
"""Gives an attribute of an object, in place of `object.__getattribute__`."""

_listeners: dict[int, tuple[Listener, type]] = {}  # by the object's id
_listened_to: collections.Counter[type] = collections.Counter()
_pauses: list[None] = []


def _get_attribute(value: object, name: str) -> object:
    entry = None if _pauses else _listeners.get(id(value))
    return object.__getattribute__(value, name) if entry is None else entry[0](value, name)


def listen(value: object, listener: Listener) -> bool:
    """Have `listener` answer for the object's attributes. False if its class already does that itself.

    Every instance of the class is slower meanwhile, so stop as soon as the answer is known.
    """
    cls = type(value)
    if cls.__getattribute__ not in (object.__getattribute__, _get_attribute):
        return False
    if id(value) not in _listeners:
        if not _listened_to[cls]:
            type.__setattr__(cls, "__getattribute__", _get_attribute)
        _listened_to[cls] += 1
        _listeners[id(value)] = listener, cls
    return True


def stop_listening(ids: Iterable[int]) -> None:
    """Remove the listeners of the objects with these ids. A class is restored with its last one."""
    for key in list(ids):
        if key in _listeners:
            _, cls = _listeners.pop(key)
            _listened_to[cls] -= 1
            if not _listened_to[cls]:
                del _listened_to[cls]
                type.__delattr__(cls, "__getattribute__")


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A block in which no listener is called, so that what it does to a model counts as no use."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def followed_by(method: Callable[..., Any], then: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a method so that it runs with the listeners paused, and then calls `then(result, keywords)`."""

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        with paused():
            result = method(*args, **keywords)
            then(result, keywords)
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
