"""Decides how each object in the user's modules gets to a worker, whose own import has made it too.

There are three ways:

- A small object, such as a dict of settings, is filled in place, as `in_place` describes.
- Any other is copied, like a variable of the notebook. Nothing tells whether it has changed since the import.
- What cannot travel is left to the worker, such as a lock, a file, or an object that has no pickle.

A call that is not exact also leaves to the worker what is meant to differ there: its caches, its random
generators, and what the import makes from the rank or the like. `ModuleObjects.facts` draws that line.
"""

import abc
import argparse
import collections
import functools
import sys
import typing
from collections.abc import Iterator, Mapping, Set
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from nbgpu._code.module_facts import ModuleFacts, module_facts
from nbgpu._environment.generator_objects import is_generator_class
from nbgpu._environment.modules import in_place, user_modules
from nbgpu._environment.modules.history import CellHistory, is_notebooks
from nbgpu._environment.modules.in_place import Address, State
from nbgpu._environment.modules.places import ABSENT, Home, contents
from nbgpu._objects.kinds import is_inert
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util import ATOMS, PickledCall, libraries, own_attributes
from nbgpu._util.installed import is_installed
from nbgpu._util.walk import Walk

JIT_PACKAGES: set[str] = set()
"""Packages whose callable objects count as code, since a copy would be compiled again.

Their files in `_libraries` add them."""

_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict)
_SIMPLE = {*_CONTAINERS, object, SimpleNamespace, abc.ABC, typing.Generic, *argparse.Namespace.__mro__}
_OF_THE_PROCESS = ("_thread", "threading", "_io", "socket", "sqlite3", "logging", "tempfile")
_PICKLING_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_MOST_PARTS = 256  # of one object
_MOST_OBJECTS = 256  # in one variable


class InPlace:
    """Stands in a pickle for a small object. Opening it fills the worker's own object at that address."""

    def __init__(
        self, container: Any, address: Address, facts: ModuleFacts, objects: "ModuleObjects"
    ) -> None:
        self.container, self.address, self._facts, self._objects = container, address, facts, objects

    def __reduce__(self) -> tuple[Any, ...]:
        value, address = self.container, self.address
        attributes, elements, *_ = in_place.state_of(value)
        can_be_lazy = type(value) not in _CONTAINERS and not self._objects.is_exact
        lazy = frozenset(self._lazy(attributes) if can_be_lazy else ())
        attributes = {name: self._part((True, name), part) for name, part in attributes.items()}
        if type(elements) is dict:
            elements = {key: self._part((False, key), part) for key, part in elements.items()}
        elif type(elements) is list:
            elements = [self._part((False, at), part) for at, part in enumerate(elements)]
        is_cache = elements is not None and _names(address)[-1] in self._facts.caches
        state = State(attributes, elements, lazy, is_cache)
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        arguments = address, type(value), own_attributes(value) is value, factory
        return in_place.claim, arguments, state, None, None, in_place.fill

    def _lazy(self, attributes: dict[str, Any]) -> Iterator[str]:
        """The attributes that are filled on first use, and that the notebook has not used."""
        for name in self._facts.caches:
            if name.startswith(".") and not is_filled(name, self._facts, attributes):
                yield name[1:]
        for base in type(self.container).__mro__:
            for name, member in vars(base).items():
                if type(member) is functools.cached_property and name not in attributes:
                    yield name

    def _part(self, link: in_place.Link, part: object) -> object:
        """What to pickle for a part: itself or, if the worker is to use its own, a reference to that."""
        if not is_plain(link[1]) or not self._objects.is_left(part):
            return part
        self._objects.parts_left.append(part)
        return PickledCall(in_place.own_part, self.address.at(link), type(part).__name__)


class ModuleObjects:
    """Sorts the objects of the user's modules into those to fill, to copy and to leave, for one call.

    `words` are the attributes that the call's body names. `lasting` has the labels of the variables that a
    setup cell has given to the workers, which are left. `is_remote` is for workers on other machines, and
    `is_exact` for a call whose items must together do just what a plain loop does.
    """

    def __init__(
        self,
        history: CellHistory,
        namespace: Mapping[str, object],
        words: Set[str] = frozenset(),
        lasting: Set[str] = frozenset(),
        *,
        is_remote: bool = False,
        is_exact: bool = False,
    ) -> None:
        self.stand_ins: dict[int, InPlace] = {}  # by id, for the objects that are filled
        self.left: set[int] = set()  # the ids of what is neither filled nor copied
        self.with_copies: set[int] = set()  # of the variables that are filled, but hold something to copy
        self.parts_left: list[object] = []  # the objects in `left` that pickles have referred to so far
        self.lasting, self.history = lasting, history
        self.is_remote, self.is_exact = is_remote, is_exact
        self._words = words
        self._rebound: set[int] = set()  # of the values that may not be those of the import
        self._untried: set[int] = set()  # of the parts to copy, if they turn out to have a pickle
        self._held: set[int] = set()  # of the notebook's variables
        self._stays: set[int] = set()  # of the lasting variables
        self._sorted: set[str] = set()
        own = user_modules.own()
        if own:
            self._held = set(map(id, namespace.values()))
            self._stays = {id(_value_of(label, own)) for label in lasting if "." in label}
            # A global may hold an object of these, and is pickled before the code leads to any module.
            for name in _known_to(namespace, own, history.attributes.keys()):
                self.sort(name)

    def facts(self, source: bytes) -> ModuleFacts:
        """What this call may take from a module's source. An exact one knows no caches and no processes."""
        facts = module_facts(source)
        return facts._replace(caches={}, of_process=frozenset()) if self.is_exact else facts

    def is_left(self, part: object) -> bool:
        """Whether a worker is to use its own in the place of this part of a small object."""
        if id(part) in self._untried:
            self._untried.remove(id(part))
            try:
                Serializer(Route()).dump(part)
            except Exception:
                self.left.add(id(part))
        return id(part) in self.left

    def _is_named(self, address: Address) -> bool:
        """Whether the notebook or the call names the variable that an address begins with."""
        is_held = id(contents(address.home.find()).get(address.name)) in self._held
        return is_held or address.name in self._words or self.history.names(address.home, address.name)

    def differs_by_worker(self, name: str, facts: ModuleFacts) -> bool:
        """Whether the module's import computes this variable from the rank, the process id or the like.

        On a cluster the host's name counts too. An attribute's `name` begins with a dot.
        """
        name = name.lstrip(".")
        return name in facts.of_process or (self.is_remote and name in facts.of_machine)

    def sort(self, module: str) -> None:
        """Decide for the objects of a module, unless that has been done."""
        source = None if module in self._sorted else user_modules.current_source(module)
        if source is None:
            return
        self._sorted.add(module)
        facts = self.facts(source)
        for address, value in _variables(sys.modules[module], facts, self.is_exact):
            name = _names(address)[0]
            is_rebound = name in facts.assigned or (address.home, address.name) in self.history.assigned
            may_differ = not (self.is_exact or is_rebound or self._is_named(address))
            if id(value) in self._stays or (may_differ and self.differs_by_worker(name, facts)):
                self.left.add(id(value))
            elif is_rebound:
                self._rebound.add(id(value))
            else:
                is_edited = address.home.label(address.name) in self.history.changed
                for part in self._walk(address, value, facts):
                    is_own_stream = may_differ and is_generator_class(type(part))
                    self._sort_part(part, value, is_own_stream=is_own_stream, is_edited=is_edited)

    def _sort_part(self, part: object, variable: object, *, is_own_stream: bool, is_edited: bool) -> None:
        """Have a part that is not filled in place copied or left. `is_edited`: a cell assigns in `variable`.

        What the notebook has made is never left, so that a failure to send it is reported.
        """
        is_from_import = not (id(part) in self._rebound or is_notebooks(part) or is_notebooks(type(part)))
        if is_from_import and (is_of_the_process(part) or (is_own_stream and id(part) not in self._held)):
            self.left.add(id(part))
            return
        self.left.discard(id(part))
        self.with_copies.add(id(variable))
        if is_from_import and not is_edited:
            self._untried.add(id(part))

    def _walk(self, start: Address, variable: object, facts: ModuleFacts) -> Iterator[object]:
        """Make stand-ins for the small objects in a variable, and give its other changeable parts."""
        walk = Walk([(start, variable)], self._addressed_parts)
        for address, value in walk:
            if id(value) in self.stand_ins or is_inert(value):
                continue
            if len(walk.found) > _MOST_OBJECTS or id(value) in self._rebound or not _is_small(value):
                yield value
            else:
                self.stand_ins[id(value)] = InPlace(value, address, facts, self)

    def _addressed_parts(self, found: tuple[Address, object]) -> list[tuple[Address, object]]:
        """The parts of an object that is filled at this very address, each after its own."""
        address, value = found
        stand_in = self.stand_ins.get(id(value))
        if stand_in is None or stand_in.address is not address:
            return []
        return [(address.at(link), part) for link, part in _linked_parts(value) if type(part) not in ATOMS]


def _known_to(namespace: Mapping[str, Any], own: dict[str, ModuleType], attributes: Set[str]) -> list[str]:
    """The modules that the notebook has imported itself, or from which it has something."""
    names, held = set(), set()
    for value in list(namespace.values()):
        if issubclass(type(value), ModuleType):
            names.add(own_attributes(value).get("__name__"))
        elif issubclass(type(value), type | FunctionType):
            names.add(value.__module__)
        elif type(value) not in ATOMS:
            held.add(id(value))
    return [
        name
        for name, module in own.items()
        if name in names
        or ("." in name and name.rpartition(".")[2] in attributes)
        or not held.isdisjoint(map(id, list(vars(module).values())))
    ]


def _value_of(label: str, own: dict[str, ModuleType]) -> object:
    """The object in the place with this label, if that is in one of these modules."""
    module = max((name for name in own if label.startswith(f"{name}.")), key=len, default="")
    steps = label[len(module) + 1 :].split(".")
    return functools.reduce(lambda at, step: own_attributes(at).get(step, ABSENT), steps, own.get(module))


def _variables(module: ModuleType, facts: ModuleFacts, is_exact: bool) -> Iterator[tuple[Address, object]]:
    """The changeable globals of a module, and attributes of its classes."""
    homes = [(Home(module.__name__), vars(module).copy())]
    homes += [(Home.of(cls), vars(cls).copy()) for cls in classes_in(module)]
    for home, values in homes:
        for key, value in values.items():
            is_data = type(value) not in ATOMS and is_variable(key) and not is_code(value, is_exact)
            if is_data and (home.steps or not is_borrowed(key, value, module, facts)):
                yield Address(home, key), value


def classes_in(module: ModuleType) -> list[type]:
    """The classes that a module defines, and whose attributes are data."""
    classes = [
        each for each in list(vars(module).values()) if issubclass(type(each), type) and has_data(each)
    ]
    return [cls for cls in classes if cls.__module__ == module.__name__ and is_importable(cls)]


def has_data(cls: type) -> bool:
    """Whether a class's attributes are data. An enum's or a pydantic model's are machinery."""
    return all(
        meta in (type, abc.ABCMeta, object) or user_modules.is_own(meta.__module__)
        for meta in type(cls).__mro__
    )


def _names(address: Address) -> list[str]:
    """The names along an address, as `ModuleFacts` has them."""
    first = f".{address.name}" if address.home.steps else address.name
    return [first, *(f".{key}" for is_attribute, key in address.links if is_attribute)]


def _linked_parts(value: object) -> Iterator[tuple[in_place.Link, object]]:
    """The parts of a small object that have an address."""
    attributes, elements, *_ = in_place.state_of(value)
    yield from (((True, name), part) for name, part in attributes.items())
    if type(elements) in (dict, list):
        keyed = elements.items() if type(elements) is dict else enumerate(elements)
        yield from (((False, key), part) for key, part in keyed if is_plain(key))


def _is_small(value: Any) -> bool:
    """Whether all its state is in a few attributes and elements, with no library's code in charge of it."""
    kind = type(value)
    is_own = (base in _SIMPLE or _is_plain_class(base) for base in kind.__mro__)
    if kind is object or not all(is_own) or hasattr(kind, "__del__"):
        return False
    size = next((base.__len__(value) for base in (dict, list, set) if issubclass(kind, base)), 0)
    return size + len(own_attributes(value)) <= _MOST_PARTS


def _is_plain_class(cls: type) -> bool:
    return user_modules.is_own(cls.__module__) and is_importable(cls) and "__slots__" not in vars(cls)


def is_of_the_process(value: object) -> bool:
    """Whether it stands for a file, a lock or the like, so that a copy would not do.

    A copy with a finalizer would free what the original holds, unless its class is made to be pickled.
    """
    kind = type(value)
    if kind.__module__ in _OF_THE_PROCESS or kind.__name__ == "memmap":
        return True
    if not hasattr(kind, "__del__"):
        return False
    return not any(hook in vars(base) for base in kind.__mro__[:-1] for hook in _PICKLING_HOOKS)


def is_variable(name: object) -> bool:
    """Whether a name in a module or a class is the user's, and not one that Python keeps there."""
    return type(name) is str and not name.endswith("__") and name != "_abc_impl"


def is_filled(name: str, facts: ModuleFacts, values: Mapping[str, Any]) -> bool:
    """Whether the notebook has filled a cache. A flag does not count: what it guards may not travel."""
    for tested in facts.caches[name]:
        value = values.get(tested.lstrip("."))
        can_be_empty = type(value) in ATOMS or issubclass(type(value), dict | list | set)
        if value is not True and (not can_be_empty or value):
            return True
    return False


def is_code(value: object, is_exact: bool = False) -> bool:
    """Whether it is a definition, which the worker's import makes as well.

    A bound method or a `partial` holds data. So does an instance of the user's own decorator or descriptor,
    but that is most often a cache, and counts as data only where the call `is_exact`.
    """
    kind = type(value)
    if issubclass(kind, ModuleType | type):
        return True
    if kind in (functools.partial, MethodType) or (is_exact and user_modules.is_own(kind.__module__)):
        return False
    if hasattr(kind, "__get__"):
        return True
    if not callable(value):
        return False
    package = libraries.package_of(kind)
    libraries.load(package)
    return package in JIT_PACKAGES or "__wrapped__" in own_attributes(value) or is_inert(value)


def is_borrowed(name: str, value: object, module: ModuleType, facts: ModuleFacts) -> bool:
    """Whether the name is only another for a library's object, such as `os.environ`."""
    paths = [facts.borrowed[name]] if name in facts.borrowed else []
    for first, *rest in [*paths, *([(facts.borrowed["*"][0], name)] if "*" in facts.borrowed else [])]:
        for library in (sys.modules.get(first), vars(module).get(first)):
            found = functools.reduce(lambda at, step: own_attributes(at).get(step, ABSENT), rest, library)
            if found is value and isinstance(library, ModuleType):
                return is_installed(library) or library.__name__ in sys.stdlib_module_names
    return False
