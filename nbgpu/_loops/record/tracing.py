"""Sees which attributes and keys of an object a pass reads before it has written them.

    trace = Trace(token)
    with Tracing() as tracing:
        tracing.add(acts, trace)
        acts["a"] = 1; acts["a"]; acts["b"]     # trace.read == {("b",)}

Attributes are seen through hooks on the object's class, as in `first_use`. A dict or a list takes no hook,
and any number of others may hold it. So for the time of the pass the object itself gets another class, a
subclass with the same layout, whose methods report. Python has no call for that, hence `ctypes`.

Code in C may read a list past its methods, as `torch.cat` does. So until the list is read or cleared, one
`Unread` stands in the place of its elements, and fails such code.
"""

import collections
import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

from nbgpu._loops.record import first_use
from nbgpu._loops.records import Reads
from nbgpu._util import own_attributes

_CLASS_AT = object.__basicsize__ - tuple.__itemsize__  # CPython's `PyObject.ob_type` comes last.
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, SimpleNamespace)
_UNWRAPPED = {"__class__", "__new__", "__init__", "__getattribute__", "__class_getitem__", "fromkeys"}
_UNWRAPPED |= {"__sizeof__", "__missing__", "__setattr__", "__delattr__"}
_ABSENT: Any = object()

Token = Callable[[Any], Hashable]
"""Gives what stands for a key in a record, or None if nothing can."""


class Trace:
    """What one pass has done with one object so far. An attribute goes by its name, and a key by `token`."""

    def __init__(self, token: Token) -> None:
        self.read: set[Hashable] = set()  # before they were written
        self.written: set[Hashable] = set()
        self.before_whole: frozenset[Hashable] | None = None  # what was written when all of it was first read
        self.is_cleared = False
        self.is_void = False  # code in C has changed it unseen, so the pass cannot count
        self.assigned: dict[Any, None] = {}  # attributes, and keys as `(key,)`, since the last patch
        self.was_emptied = False  # since the last patch
        self.token = token

    def note_read(self, token: Hashable) -> None:
        if token is None:
            self.note_whole_read()
        elif token not in self.written and not self.is_cleared:
            self.read.add(token)

    def note_whole_read(self) -> None:
        if self.before_whole is None and not self.is_cleared:
            self.before_whole = frozenset(self.written)

    def note_attribute_write(self, name: str) -> None:
        self.written.add(name)
        self.assigned[name] = None

    def summary(self) -> Reads:
        return list(self.read), None if self.before_whole is None else list(self.before_whole - {None})


class Unread:
    """Stands for the elements of a list that the pass has only appended to."""

    def _fail(self, *_: object) -> NoReturn:
        raise TypeError(f"{Unread.__name__} elements of a list were used")

    __lt__ = __gt__ = __eq__ = __bool__ = __repr__ = __reduce_ex__ = _fail


class _Container:
    """An object whose class has been exchanged."""

    def __init__(self, value: Any, trace: Trace, *, holds_attributes: bool) -> None:
        self.value, self.trace = value, trace
        self.cls: Any = type(value)
        self._holds_attributes = holds_attributes
        self._hidden: tuple[Unread, list[object]] | None = None

    def begin(self) -> None:
        """Exchange the class, unless nothing that the pass does from now on can matter."""
        if self.cls is list:
            if self.trace.is_cleared or self.trace.before_whole is not None:
                return
            self._hidden = Unread(), self.value[:]
            self.value[:] = self._hidden[:1]
        _set_class(self.value, _traced(self.cls))

    def end(self) -> None:
        """Give the object its own class and elements back."""
        _set_class(self.value, self.cls)
        hidden, self._hidden = self._hidden, None
        if hidden is not None:
            is_intact = bool(self.value) and self.value[0] is hidden[0]
            self.trace.is_void |= not is_intact
            self.value[: 1 if is_intact else None] = hidden[1]

    def note_call(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Note what a method is about to do. One that is not known to need less reads everything."""
        trace = self.trace
        if method == "clear" and not self._holds_attributes:
            trace.is_cleared = trace.was_emptied = True
        elif method in ("append", "extend", "__iadd__"):
            return
        elif self.cls is list:
            trace.note_whole_read()
        elif method == "__getattribute__":
            trace.note_read(arguments[0])
        elif method == "__setattr__":
            trace.note_attribute_write(arguments[0])
        elif method == "__setitem__":
            self._note_write(arguments[0])
        elif method == "update" and len(arguments) == 1 and type(arguments[0]) is dict:
            for key in arguments[0]:
                self._note_write(key)
        elif method in ("__getitem__", "__contains__", "get", "setdefault") and arguments:
            trace.note_read(self._token(arguments[0]))
        else:
            trace.note_whole_read()
        if self.cls is list:
            self.end()

    def _token(self, key: object) -> Hashable:
        return key if self._holds_attributes else self.trace.token(key)

    def _note_write(self, key: Any) -> None:
        self.trace.written.add(self._token(key))
        self.trace.assigned[key if self._holds_attributes else (key,)] = None


_containers: dict[int, _Container] = {}
_hidden: dict[str, tuple[object, Trace]] = {}  # the globals that have been taken out, with their values


def _reporting(base: type, name: str) -> Callable[..., Any]:
    original = getattr(base, name)

    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        container = _containers.get(id(self))
        if container is None:  # A bound method has outlived the pass.
            return original(self, *arguments, **keywords)
        container.note_call("" if keywords else name, arguments)
        if name not in ("__reduce__", "__reduce_ex__", "__repr__", "copy", "__copy__"):
            return original(self, *arguments, **keywords)
        with suspended():  # These would tell of the subclass.
            return original(self, *arguments, **keywords)

    return method


@functools.cache
def _traced(base: Any) -> type:
    names = {name for cls in base.__mro__[:-1] for name, part in vars(cls).items() if callable(part)}
    names = names - _UNWRAPPED | {"__reduce_ex__"}
    names |= {"__getattribute__", "__setattr__"} if base is SimpleNamespace else set()
    methods = {name: _reporting(base, name) for name in names}
    if base is list:  # `[0] + value` would read it in C.
        methods["__radd__"] = lambda self, other: other + list(self)
    looks = {"__slots__": (), "__hash__": None, "__class__": base, "__module__": base.__module__}
    return type(base.__name__, (base,), {**methods, **looks, "__new__": lambda _, *a, **k: base(*a, **k)})


class _Globals(dict[str, Any]):
    """The class of the globals while some are hidden. Python assigns to them past any `__setitem__`.

    So those that are traced are taken out. One that is missed is put back as read, and one that turns up
    otherwise has been written.
    """

    __slots__ = ()

    def __missing__(self, name: str) -> object:
        value, trace = _hidden.pop(name, (_ABSENT, None))
        if trace is not None:
            trace.note_read(name)
        if _hidden.keys() <= self.keys():  # Every builtin comes by here, which is slow.
            _set_class(self, dict)
        if value is _ABSENT:
            raise KeyError(name)
        return dict.setdefault(self, name, value)


def _set_class(value: object, cls: type) -> None:
    """Exchange an object's class. The garbage collector expects it to hold a Python class."""
    former = type(value)
    if cls not in _CONTAINERS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(cls))
    ctypes.c_void_p.from_address(id(value) + _CLASS_AT).value = id(cls)
    if former not in _CONTAINERS:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(former))


@functools.cache
def _can_exchange(base: type) -> bool:
    """Whether `_set_class` works on this Python. Nothing is written before the layout has proved right."""
    if sys.implementation.name != "cpython" or _traced(base).__basicsize__ != base.__basicsize__:
        return False
    probe = base()
    return ctypes.c_void_p.from_address(id(probe) + _CLASS_AT).value == id(base)


class Tracing(contextlib.ExitStack):
    """The objects that are traced during one pass. Closing it makes them all as they were."""

    def add(self, value: object, trace: Trace) -> bool:
        """Have `trace` follow an object. False if its class does not allow that."""
        if type(value) is SimpleNamespace:
            return all(self._exchange(each, trace, holds_attributes=True) for each in (vars(value), value))
        if type(value) in _CONTAINERS:
            return self._exchange(value, trace, holds_attributes=False)
        if isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            return False
        own = own_attributes(value)
        if not first_use.observe(value, trace.note_read, trace.note_attribute_write):
            return False
        self.callback(first_use.stop_observing, value)
        return not type(value).__dictoffset__ or self._exchange(own, trace, holds_attributes=True)

    def add_globals(self, names: dict[str, Any], traced: Iterable[str], trace: Trace) -> bool:
        """Have `trace` follow some of the globals."""
        if not _can_exchange(dict):
            return False
        _hidden.update({name: (names.pop(name, _ABSENT), trace) for name in traced})
        _set_class(names, _Globals)
        self.callback(_end_hiding, names)
        return True

    def _exchange(self, value: Any, trace: Trace, *, holds_attributes: bool) -> bool:
        cls: Any = type(value)
        if cls not in _CONTAINERS or not _can_exchange(cls):
            return False
        container = _containers[id(value)] = _Container(value, trace, holds_attributes=holds_attributes)
        container.begin()
        self.callback(lambda: _containers.pop(id(value)).end())
        return True


def note_global_writes(names: dict[str, Any]) -> None:
    """Tell the trace of the hidden globals that the pass has bound so far."""
    for name in [name for name in _hidden if name in names]:
        _hidden.pop(name)[1].note_attribute_write(name)


def _end_hiding(names: dict[str, Any]) -> None:
    note_global_writes(names)
    _set_class(names, dict)
    names.update({name: value for name, (value, _) in _hidden.items() if value is not _ABSENT})
    _hidden.clear()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """A block in which the containers have their own classes, so that nbgpu can read them unnoticed."""
    containers = [each for each in _containers.values() if type(each.value) is not each.cls]
    for each in containers:
        each.end()
    try:
        yield
    finally:
        for each in containers:
            each.begin()
