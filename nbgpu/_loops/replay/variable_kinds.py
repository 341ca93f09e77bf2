"""Tells what kind of value each of the notebook's variables holds, for the division of a loop."""

import collections
import functools
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbgpu._code.names import code_facts
from nbgpu._environment.modules import history, user_modules
from nbgpu._environment.modules.module_objects import ModuleObjects
from nbgpu._environment.modules.module_state import ModuleState
from nbgpu._loops.divide.variables import Variable, VariableKind
from nbgpu._loops.notebook_code import NotebookCode, is_outlet_class
from nbgpu._objects import traits
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.parts import is_frame, is_network_class
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.weak import PROXIES, referent
from nbgpu._util import libraries, own_attributes
from nbgpu._util.installed import is_installed
from nbgpu._util.process import current_shell
from nbgpu._util.walk import Walk

_SAMPLE = 32  # elements of a container that are looked at


class Variables:
    """Describes the names in `namespace`. Those in `lasting` are the workers' own."""

    def __init__(self, namespace: dict[str, Any], lasting: Set[str], targets: Mapping[str, object]) -> None:
        self._namespace, self._lasting, self._targets = namespace, lasting, targets
        self._known: dict[str, Variable | None] = {}

    def __call__(self, name: str) -> Variable | None:
        if name not in self._known:
            self._known[name] = self._describe(name)
        return self._known[name]

    def _describe(self, name: str) -> Variable | None:
        if name in self._targets:
            value: Any = self._targets[name]
        elif name in self._lasting and not isinstance(self._namespace.get(name), ModuleType):
            return Variable(VariableKind.LASTING)
        elif name in self._namespace and not (name == "open" and _is_shells(self._namespace[name])):
            value = self._namespace[name]
        else:
            return None
        facts = list(map(code_facts, NotebookCode([value], self._namespace)))
        parts = (
            [each.reads for each in facts],
            [each.words for each in facts],
            [each.stores for each in facts],
        )
        reads, words, stores = (frozenset().union(*part) for part in parts)
        kind, reads = kind_of_value(value), reads | self._read_in_modules(value) - {name}
        is_data = kind is VariableKind.OBJECT and hasattr(type(value), "shape")
        has_weights = kind is VariableKind.NETWORK and any(True for _ in value.parameters())
        has_figure = kind is VariableKind.PYPLOT and current_figure() is not None
        is_own = kind is VariableKind.LOGGER and not _is_usual_logger(value)
        return Variable(kind, reads, words, stores, is_data, is_frame(value), has_weights, has_figure, is_own)

    @functools.cached_property
    def _objects(self) -> ModuleObjects:
        return ModuleObjects(history.notebooks, self._namespace)

    def _read_in_modules(self, value: object) -> set[str]:
        """The notebook's names for what a value's code may read in the user's modules."""
        if not user_modules.own():
            return set()
        state = ModuleState(self._objects)
        state.follow([value], own_attributes(value).keys() if type(value) is ModuleType else set())
        held = set(map(id, state.holders()))
        return {name for name, each in list(self._namespace.items()) if id(each) in held and name[:1] != "_"}


def kind_of_value(value: Any) -> VariableKind:
    cls = type(value)
    if cls in PROXIES:  # Its class has the methods of an iterator, whatever it points at.
        return kind_of_value(referent(value))
    if issubclass(cls, ModuleType):
        name = own_attributes(value).get("__name__", "")
        is_made_here = own_attributes(value).get("__spec__") is None and sys.modules.get(name) is value
        return VariableKind.OUTLET if is_made_here else _kind_of_module(name)
    if issubclass(cls, logging.Logger):
        return VariableKind.LOGGER
    if outlet_in(value) is not None:
        return VariableKind.OUTLET
    if issubclass(cls, type | FunctionType):
        module = sys.modules.get(value.__module__)
        return (
            VariableKind.IMPORT
            if is_importable(value) and module and is_installed(module)
            else VariableKind.FUNCTION
        )
    if is_inert(value):
        return VariableKind.IMPORT if callable(value) else VariableKind.PLAIN
    if issubclass(cls, list | dict | set | collections.deque):
        return VariableKind.CONTAINER
    if issubclass(cls, Iterator):
        return VariableKind.ITERATOR
    if is_network_class(cls):
        return VariableKind.NETWORK
    if issubclass(cls, getattr(sys.modules.get("torch.optim"), "Optimizer", ())):
        return VariableKind.OPTIMIZER
    return (
        VariableKind.MODEL
        if any(hasattr(cls, name) for name in ("predict", "generate"))
        else VariableKind.OBJECT
    )


def _is_usual_logger(value: Any) -> bool:
    known = type(value) is logging.Logger and logging.root.manager.loggerDict.get(value.name) is value
    is_usual = value is logging or value is logging.root or known
    return is_usual and logging.getLogRecordFactory() is logging.LogRecord


def _kind_of_module(name: str) -> VariableKind:
    libraries.load(name.partition(".")[0])
    if name in traits.DRAWING_MODULES:
        return VariableKind.PYPLOT
    if name in traits.TRACKER_MODULES:
        return VariableKind.TRACKER
    return VariableKind.LOGGER if name == "logging" else VariableKind.IMPORT


def current_figure() -> object:
    """That of pyplot, or None if none is open."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot.gcf() if pyplot and pyplot.get_fignums() else None


def outlet_in(value: object) -> object:
    """The file, bar, axes or the like that a value is, or is a container or a method of. Else None."""
    walk = Walk([value], _holders_of_outlets, skip={id(sys.stdout), id(sys.stderr)}, deepest=2)
    return next((each for each in walk if is_outlet_class(type(each))), None)


def _holders_of_outlets(value: Any) -> Iterable[object]:
    cls = type(value)
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return list(value.flat[:1]) if value.dtype == object else ()
    return [value.__self__] if cls is MethodType or cls is type(len) else _elements(value)


def _elements(value: Any) -> Iterable[object]:
    if issubclass(type(value), dict):
        return itertools.islice(dict.values(value), _SAMPLE)
    return value[:_SAMPLE] if type(value) in (list, tuple) else ()


def _is_shells(value: object) -> bool:
    shell = current_shell()
    return shell is not None and shell.user_ns_hidden.get("open") is value
