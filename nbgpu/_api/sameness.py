"""Tells a setup function that is run again, which keeps its place, from a new step."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from nbgpu._capture.items import is_plain


class _VeryObject:
    """Equal for the same object only. Its `id` would not do: a later object may get that of a freed one."""

    def __init__(self, value: object) -> None:
        self._get: Callable[[], object]
        try:
            self._get = weakref.ref(value)  # so that a tensor's memory is not held
        except TypeError:
            self._get = lambda: value

    def __eq__(self, other: object) -> bool:
        value = self._get()
        return isinstance(other, _VeryObject) and value is not None and value is other._get()


def step_identity(function: Any, args: tuple[object, ...]) -> object:
    """Equal for a function that was defined again, if what it is given is plainly the same."""
    if isinstance(function, functools.partial):
        keywords = {name: _identity(value) for name, value in function.keywords.items()}
        return step_identity(function.func, (*function.args, *args)), keywords
    if isinstance(function, MethodType):
        return step_identity(function.__func__, (function.__self__, *args))
    given = [_identity(arg) for arg in args]
    if "<" not in getattr(function, "__qualname__", "<nameless>"):
        return getattr(function, "__module__", None), function.__qualname__, given
    if isinstance(function, FunctionType):  # A loop or a factory makes many of these from one code.
        return function.__code__, [_identity(value) for value in _held_by(function)], given
    return _VeryObject(function), given


def _identity(value: object) -> object:
    return value if is_plain(value) else _VeryObject(value)


def _held_by(function: FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
