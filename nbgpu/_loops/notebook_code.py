"""Finds the notebook's functions that a value is or holds, in whatever wrapper."""

import functools
import io
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from nbgpu._code.names import closure_of
from nbgpu._objects import traits
from nbgpu._objects.parts import is_empty, read_shallow
from nbgpu._util import ATOMS, own_attributes
from nbgpu._util.process import current_shell
from nbgpu._util.walk import Walk

_MOST_SEARCHED = 2000
_MOST_PARTS = 200  # of one object


class NotebookCode:
    """The code of those functions in `values` whose globals are `namespace`.

    It looks only so far. Where that was not enough, `is_cut_short` is true once all has been iterated.
    """

    def __init__(self, values: Iterable[object], namespace: dict[str, Any]) -> None:
        self._walk = Walk(values, _holders_of_code, most=_MOST_SEARCHED, widest=_MOST_PARTS)
        self._namespace = namespace

    def __iter__(self) -> Iterator[CodeType]:
        for each in self._walk:
            if type(each) is FunctionType and each.__globals__ is self._namespace:
                yield each.__code__

    @property
    def is_cut_short(self) -> bool:
        return self._walk.is_cut_short


def is_outlet_class(cls: type) -> bool:
    """Whether its instances take output, and so stay in the notebook."""
    return issubclass(cls, io.IOBase) or cls in traits.WRITERS


def _holders_of_code(value: Any) -> Iterable[object]:
    cls = type(value)
    if is_empty(value):
        return ()
    if cls is FunctionType:
        return [*(part for _, part in closure_of(value)), value.__defaults__, *vars(value).values()]
    if issubclass(cls, type):
        return [*vars(value).values(), *value.__bases__] if value.__module__ == "__main__" else ()
    if cls is MethodType or cls is classmethod or cls is staticmethod:
        return [value.__func__, getattr(value, "__self__", None)]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if cls is property:
        return [value.fget, value.fset]
    if issubclass(cls, ModuleType) or value is current_shell() or is_outlet_class(cls):
        return ()
    if cls is list or cls is tuple or cls is dict:
        return value.values() if isinstance(value, dict) else iter(value)
    elements = read_shallow(value).elements if issubclass(cls, dict | list | tuple) else ()
    return [cls, *(each for each in (*own_attributes(value).values(), *elements) if type(each) not in ATOMS)]
