"""Says where in a value the part lies that cannot be pickled."""

import contextlib
import functools
import io
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from nbgpu._code.names import closure_of, code_facts
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._util.errors import type_and_text
from nbgpu._util.torch_internals import SUBMODULES
from nbgpu._util.walk import PathWalk

_MOST_VISITED = 1_000_000


def blame(name: str, value: object, culprit: object, error: BaseException) -> str:
    """Say which part of a value cannot be pickled, as in "trainer.logger.lock is a _thread.lock".

    `name` is the user's name for the value, and `culprit` the object at which the pickler raised `error`.
    """
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"{name} is nested too deeply to be pickled (RecursionError)"
    path = _path_to(culprit, name, value)
    if path is None:
        return f"pickling {name} raised {type_and_text(error)}"
    kind = type(culprit)
    is_bare = kind.__module__ in ("builtins", "__main__")
    what = kind.__qualname__ if is_bare else f"{kind.__module__}.{kind.__name__}"
    if isinstance(culprit, io.IOBase):
        return f"{path} is an open file"
    is_plain_refusal = isinstance(error, TypeError) and "pickle" in type_and_text(error)
    return f"{path} is a {what}" + ("" if is_plain_refusal else f" ({type_and_text(error)})")


def _path_to(culprit: object, name: str, value: object) -> str | None:
    """The shortest way from the value to the culprit, as text. None if the search does not find it."""
    walk = PathWalk([(name, value)], _readable_parts, most=_MOST_VISITED)
    if not any(each is culprit for each in walk):
        return None
    return "".join(map(walk.selector, walk.trail(culprit)))


def _readable_parts(value: object) -> Iterator[tuple[str, object]]:
    """The parts that can be had before reading the object raises."""
    with contextlib.suppress(Exception):
        yield from _pickled_parts(value)


def _pickled_parts(value: Any) -> Iterator[tuple[str, object]]:
    """What a pickler may reach from an object, each after the text that a message adds for it.

    That is more than `parts.parts` gives: it has a function's globals, and the inside of opaque objects.
    """
    if isinstance(value, ModuleType) or (isinstance(value, type | FunctionType) and is_importable(value)):
        return
    if isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, MethodType):
        yield from ((".__self__", value.__self__), ("", value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from ((f"[{key!r}]", part), ("'s key", key))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{field}", part) for field, part in zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple | deque | set | frozenset):
        yield from ((f"[{position}]", part) for position, part in enumerate(value))
    for attribute, part in getattr(value, "__dict__", {}).items():
        if attribute == SUBMODULES and isinstance(part, dict):  # torch shows these as attributes
            yield from ((f".{key}", module) for key, module in part.items())
        else:
            yield f".{attribute}", part
    for base in () if isinstance(value, type | FunctionType) else type(value).__mro__:
        for attribute, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType) and hasattr(value, attribute):
                yield f".{attribute}", getattr(value, attribute)
    yield "", type(value)


def _function_parts(function: FunctionType) -> Iterator[tuple[str, object]]:
    yield from ((f"'s variable {name}", value) for name, value in closure_of(function))
    yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
    for name in code_facts(function.__code__).reads & function.__globals__.keys():
        yield f"'s global {name}", function.__globals__[name]
