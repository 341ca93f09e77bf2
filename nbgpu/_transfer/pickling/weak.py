"""Weak references and weak containers. A copy points at the copy of its referent, and a dead one stays dead.

Callbacks do not travel, since the end of a copy is not that of the original. The pickles name only the
standard library, so they can be stored.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from nbgpu._transfer.pickling.rebuilding import After, blank, lacks
from nbgpu._util import PickledCall, own_attributes

PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
REFERENCES = (weakref.ref, *PROXIES)
_WEAK_CONTAINERS = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
WEAK = (*REFERENCES, *_WEAK_CONTAINERS)
_ANCHOR = "_kept_alive"

IsHeld = Callable[[object], bool]
"""Says whether something else will hold the copy of a referent. If not, the weak reference itself does."""


def referent(reference: Any) -> Any:
    """What a weak reference or proxy points at, or None. That of a `WeakMethod` is the method's object."""
    if type(reference) not in PROXIES:
        return weakref.ref.__call__(reference)
    try:
        return _Unwrapper() + reference
    except ReferenceError:
        return None


class _Unwrapper:
    """Adding a proxy to it gives the referent, and runs none of that object's code."""

    def __add__(self, other: object) -> Any:
        return NotImplemented if type(other) in PROXIES else other


def reduce_weak(value: Any, is_held: IsHeld) -> Any:
    """Reduce an instance of one of the `WEAK` classes."""
    cls = type(value)
    if cls not in PROXIES and not _has_inherited_pickle(cls):
        return NotImplemented
    if issubclass(cls, _WEAK_CONTAINERS):
        return _container(value, is_held)
    if issubclass(cls, weakref.WeakMethod):
        if (method := value()) is None:
            return _dead(cls, functools.partial(MethodType, id))
        owner = [] if is_held(method.__self__) else [method.__self__]
        return cls, (method, _anchor([method.__func__, *owner]))
    make: Any = weakref.proxy if cls in PROXIES else functools.partial(weakref.ref.__new__, cls)
    if (target := referent(value)) is None:
        return _dead(make)
    arguments = (target,) if is_held(target) else (target, _anchor([target]))
    return make, arguments, None if cls in REFERENCES else _state(value)


def _has_inherited_pickle(cls: Any) -> bool:
    return cls.__reduce__ in (object.__reduce__, weakref.WeakSet.__reduce__) and lacks(cls, "__reduce_ex__")


def _anchor(referents: list[object]) -> Callable[[object], object]:
    """Keeps objects alive. It can serve as a weak reference's callback, which that holds strongly."""
    return referents.count


def _dead(make: Any, wrap: Any = None) -> Any:
    """The reduction of a dead reference.

    An unpickler keeps all that it opens alive. So the referent is made and dropped within one call.
    """
    referents: Iterable[object] = map(set, [()])
    return next, (map(make, referents if wrap is None else map(wrap, referents)),)


def _state(reference: Any) -> Any:
    """The attributes and slots of a subclass's instance."""
    names = (name for base in type(reference).__mro__ for name in vars(base).get("__slots__", ()))
    slots = {
        name: getattr(reference, name) for name in names if name[:2] != "__" and hasattr(reference, name)
    }
    return own_attributes(reference) or None, slots


def _container(container: Any, is_held: IsHeld) -> Any:
    """Reduce a weak container. It is filled after it has been made, since its elements may hold it."""
    base: Any = next(each for each in _WEAK_CONTAINERS if isinstance(container, each))
    if base is weakref.WeakSet:
        content = referents = list(base.__iter__(container))
    else:
        content = list(base.items(container))
        referents = [pair[base is weakref.WeakValueDictionary] for pair in content]
    machinery = {*vars(base()), _ANCHOR}
    own = {name: part for name, part in vars(container).items() if name not in machinery}
    if loose := [each for each in referents if not is_held(each)]:
        own[_ANCHOR] = _anchor(loose)
    steps = [PickledCall(base.__init__, container)]
    steps += [PickledCall(object.__setattr__, container, *pair) for pair in own.items()]
    return *blank(type(container)), content, None, None, After(steps, base.update)
