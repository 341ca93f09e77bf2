"""Type hints: the annotations of functions and classes, and the aliases and variables that hints are made of.

Python evaluates many of these only when they are read, with code that holds the scope of their definition.
They travel evaluated. They may name something that is not defined, or refer to themselves.
"""

import contextlib
import functools
import sys
import typing
from collections.abc import Callable
from types import FunctionType
from typing import Any

import typing_extensions

from nbgpu._transfer.pickling.pickler import (
    SEND,
    SPAWN,
    reduces,
)

if sys.version_info >= (3, 14):
    import annotationlib


DEFERRED = ("__annotate__", "__annotate_func__", "__annotations_cache__")
"""Where a class keeps its annotations, from Python 3.14 on."""

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"),
    *(["__type_params__"] if sys.version_info >= (3, 12) else []),
)
_NAMED_HINTS = "NewType ParamSpec TypeAliasType TypeVar TypeVarTuple"
_NO_DEFAULT = getattr(typing_extensions, "NoDefault", None)


def annotations_of(definition: Any) -> dict[str, Any]:
    """The annotations of a function or class. One that cannot be evaluated is a forward reference."""
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
    annotations: dict[str, Any] = definition.__annotations__
    return annotations


def with_readable_annotations(function: FunctionType) -> FunctionType:
    """The function or, for cloudpickle's sake, a twin on which reading `__annotations__` does not raise."""
    with contextlib.suppress(Exception):
        if function.__annotations__ is not None:
            return function
    twin = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
    for name, value in function_attributes(function).items():
        setattr(twin, name, value)
    return twin


def function_attributes(function: FunctionType) -> dict[str, Any]:
    """What a new function with the same code needs to be its copy. Set them with `set_attribute`."""
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    return {**attributes, "__annotations__": annotations_of(function)}


def set_attribute(target: Any, name: str, value: Any) -> None:
    """Set an attribute, and keep `__annotate__` in step: `functools.wraps` and `TypedDict` read only that."""
    if sys.version_info >= (3, 14) and name == "__annotations__" and value:
        target.__annotate__ = functools.partial(_annotate, value)
        annotations_of(target)  # Filled now, its cache does not look like a change that an item made.
    else:
        setattr(target, name, value)


def _annotate(annotations: dict[str, Any], format: int) -> dict[str, Any]:
    if sys.version_info >= (3, 14) and format == annotationlib.Format.STRING:
        texts = {name: getattr(hint, "__forward_arg__", hint) for name, hint in annotations.items()}
        return annotationlib.annotations_to_string(texts)
    return dict(annotations)


@reduces("typing", _NAMED_HINTS, SEND, SPAWN)
@reduces("typing_extensions", _NAMED_HINTS, SEND, SPAWN)
def reduce_hint(serializer: object, hint: Any) -> Any:
    """Reduce an alias, a `NewType` or a type variable. Pickle would look for it by its name."""
    module, name, kind = hint.__module__, hint.__name__, hint.__class__
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is hint:
        return NotImplemented
    if kind is typing.NewType:
        return kind, (name, hint.__supertype__), vars(hint)
    if kind.__name__ == "TypeAliasType":
        if kind.__module__ == "typing" and name.isidentifier():
            return _reduce_alias(hint)
        return functools.partial(kind, type_params=hint.__type_params__), (name, hint.__value__)
    if sys.version_info >= (3, 12) and kind is typing.TypeVar and hint.__infer_variance__:
        parts = _Parts()
        return parts.reduction(_variable, f"type _[{parts.declare(hint)}] = None", "_", module)
    if _has_default(hint):
        options = {"bound": hint.__bound__} if kind is typing.TypeVar else {}
        make = functools.partial(
            getattr(typing_extensions, kind.__name__), default=hint.__default__, **options
        )
        return make, (name, *getattr(hint, "__constraints__", ()))
    return NotImplemented if kind is typing.TypeVar else (kind, (name,))


def _has_default(variable: Any) -> bool:
    try:
        return getattr(variable, "__default__", _NO_DEFAULT) is not _NO_DEFAULT
    except NameError:
        return True


def _reduce_alias(alias: Any) -> Any:
    parts, variables = _Parts(), alias.__type_params__
    declared = f"[{', '.join(map(parts.declare, variables))}]" if variables else ""
    value = parts.add(alias, "__value__", variables)
    return parts.reduction(
        _alias, f"type {alias.__name__}{declared} = {value}", alias.__name__, alias.__module__
    )


class _Parts:
    """The values that a `type` statement reads. Only a statement can make a hint that refers to itself."""

    def __init__(self) -> None:
        self._values: list[tuple[object, tuple[Any, ...]]] = []

    def add(self, hint: object, attribute: str, variables: tuple[Any, ...] = ()) -> str:
        """The expression for an attribute of a hint, in which the statement has its own `variables`."""
        try:
            self._values.append((getattr(hint, attribute), variables))
        except NameError as error:
            self._values.append((NameError(*error.args), ()))
        return f"__part__({', '.join([str(len(self._values) - 1), *(each.__name__ for each in variables)])})"

    def declare(self, variable: Any) -> str:
        """A type variable, as it is written between the brackets."""
        text = {"TypeVarTuple": "*", "ParamSpec": "**"}.get(type(variable).__name__, "") + variable.__name__
        for attribute, form in (("__bound__", ": {}"), ("__constraints__", ": (*{},)")):
            with contextlib.suppress(NameError):
                if type(variable) is not typing.TypeVar or not getattr(variable, attribute):
                    continue
            text += form.format(self.add(variable, attribute))
        if sys.version_info >= (3, 13) and _has_default(variable):
            text += f" = {self.add(variable, '__default__')}"
        return str(text)

    def reduction(self, make: Callable[..., object], *arguments: str) -> Any:
        """The reduction that runs the statement first, and gives it its values afterwards.

        They must wait, as they may hold the hint that it makes.
        """
        later: list[object] = []
        return make, (*arguments, later), (later, self._values), None, None, _fill


def _alias(statement: str, name: str, module: str, values: list[Any]) -> Any:
    namespace = {"__name__": module, "__part__": functools.partial(_part, values)}
    exec(statement, namespace)
    return namespace[name]


def _variable(statement: str, name: str, module: str, values: list[Any]) -> Any:
    return _alias(statement, name, module, values).__type_params__[0]


def _fill(hint: object, state: tuple[list[object], list[object]]) -> None:
    later, values = state
    later.extend(values)


def _part(values: list[Any], number: int, *own: object) -> Any:
    """A value, with the statement's `own` type variables in the place of those that it came with."""
    value, variables = values[number]
    if isinstance(value, NameError):
        raise NameError(*value.args)
    renamed = dict(zip(variables, own, strict=True))
    if isinstance(value, typing.TypeVar):
        return renamed.get(value, value)
    if not (renamed and typing.get_origin(value) and (free := getattr(value, "__parameters__", ()))):
        return value
    new: list[Any] = [renamed.get(each, each) for each in free]
    return value[tuple(next(iter(each)) if type(each).__name__ == "TypeVarTuple" else each for each in new)]


@reduces("annotationlib", "ForwardRef")
def _reduce_forward_reference(pickler: object, reference: Any) -> Any:
    """Reduce Python 3.14's `ForwardRef`, less the globals and the class's dict in which it was made."""
    module, owner = reference.__forward_module__, reference.__owner__
    if module is None and owner is None:
        module = (reference.__globals__ or {}).get("__name__")
    options = {"module": module, "owner": owner, "is_class": reference.__forward_is_class__}
    state = None, {"__extra_names__": reference.__extra_names__}
    return functools.partial(reference.__class__, **options), (reference.__forward_arg__,), state
