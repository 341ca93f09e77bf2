"""Follows a call's code into the user's own modules, and finds the variables there that it may use.

A function reaches the globals that it reads, a class all of its attributes, and a module that code holds as
an object those globals whose names occur as attributes anywhere in the code so far. Each value found may be
code that reaches further. Once anything in a module or a class is reached, its plain values and small objects
are sent as well, since that costs little.

An exact call goes further. It sends what functions hold in their closures, defaults and attributes, and if
its code looks attributes up by computed names, it reaches all globals of the modules that it has as objects.
"""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbgpu._code.module_facts import ModuleFacts
from nbgpu._code.names import code_facts
from nbgpu._environment.modules import user_modules
from nbgpu._environment.modules.history import is_notebooks
from nbgpu._environment.modules.in_place import Address
from nbgpu._environment.modules.module_objects import (
    ModuleObjects,
    classes_in,
    has_data,
    is_borrowed,
    is_code,
    is_filled,
    is_of_the_process,
    is_variable,
)
from nbgpu._environment.modules.places import Binding, Home
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.parts import WRAPPERS
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util import ATOMS, own_attributes

_WRAPPERS = {**WRAPPERS, functools.cached_property: ("func",)}
LOOKUPS = frozenset(["getattr", "vars", "attrgetter", "getmembers", "__dict__"])
"""The names by which code gets at attributes that it does not spell out."""


class Found(NamedTuple):
    """A binding to send, with its name for messages."""

    binding: Binding
    label: str
    is_edited: bool = False  # The notebook may have changed it, so the workers' own is no substitute.
    address: Address | None = None  # for a single variable of a module or a class


class ModuleState:
    """The search for one call's variables in the user's modules. `follow` goes on with it.

    It gives each variable once. `objects` says how that travels.
    """

    def __init__(self, objects: ModuleObjects) -> None:
        self.objects = objects
        self.words: set[str] = set()  # the attributes that the code so far names, and its `LOOKUPS`
        self.reached: dict[str, object] = {}  # the variables so far, by label, sent or not
        self.stores: set[str] = set()  # the attributes that the code so far assigns
        self.aliases: list[Found] = []  # default arguments and the like, to bind if their objects are sent
        self._modules: dict[str, tuple[ModuleType, ModuleFacts] | None] = {}
        self._named: dict[str, ModuleType] = {}  # those that code has as objects
        self._homes: set[Home] = set()
        self._seen: dict[int, object] = {}
        self._todo: list[tuple[Any, Home | None]] = []  # values, with where the worker has its own
        self._found: list[Found] = []

    def branch(self) -> "ModuleState":
        """A copy that goes on from here, for a single item."""
        other = ModuleState(self.objects)
        other.words, other.reached, other._seen = set(self.words), dict(self.reached), dict(self._seen)
        other._modules, other._named, other._homes = self._modules, dict(self._named), set(self._homes)
        return other

    def code(self) -> list[object]:
        """The user's modules, and their functions and classes, that the code so far has reached."""
        definitions = (each for each in self._seen.values() if issubclass(type(each), type | FunctionType))
        return [*self._named.values(), *(each for each in definitions if self._module(each.__module__))]

    def holders(self) -> list[object]:
        """The variables that it has reached, and the modules and classes that hold them."""
        homes = (home.find() if home.steps else sys.modules[home.module] for home in self._homes)
        return [*homes, *(value for value in self.reached.values() if not is_inert(value))]

    def names(self) -> frozenset[str]:
        """The names of the modules that the code has reached, and the labels of the variables."""
        return frozenset([*(home.module for home in self._homes), *self.reached])

    def has(self, name: str) -> bool:
        """Whether it is one of the user's modules, which a worker has in the notebook's version."""
        return self._module(name) is not None

    def follow(self, values: Iterable[object], words: Set[str], imports: Iterable[str] = ()) -> list[Found]:
        """Go on from these values, attribute names and imported modules, and give the new bindings."""
        self.words |= words
        self._todo += [
            (value, None) for value in [*values, *self.objects.parts_left, *map(sys.modules.get, imports)]
        ]
        while True:
            reaches_all = self.objects.is_exact and not LOOKUPS.isdisjoint(self.words)
            for name, module in list(self._named.items()):
                self._reach(Home(name), vars(module), vars(module).keys() if reaches_all else self.words)
            if not self._todo:
                found, self._found = self._found, []
                return found
            while self._todo:
                self._visit(*self._todo.pop())

    def place_of(self, value: object) -> tuple[Home, str] | None:
        """A global of one of the user's modules that holds this very object."""
        for name, module in user_modules.own().items():
            for key, each in list(vars(module).items()):
                if each is value and (own := self._module(name)) and not is_borrowed(key, value, *own):
                    return Home(name), key
        return None

    def _module(self, name: Any) -> tuple[ModuleType, ModuleFacts] | None:
        """One of the user's modules with its facts, or None if the workers do not run the same source."""
        if name not in self._modules:
            source = user_modules.current_source(name)
            self._modules[name] = None if source is None else (sys.modules[name], self.objects.facts(source))
        return self._modules[name]

    def _visit(self, value: Any, home: Home | None) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, ModuleType):
            name = own_attributes(value).get("__name__")
            if self._module(name):
                self._named[name] = value
        elif kind is FunctionType:
            self._visit_function(value, home)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind in _WRAPPERS:
            own_home = home if kind in (classmethod, staticmethod) else None
            self._todo += [(getattr(value, name), own_home) for name in _WRAPPERS[kind]]
        else:
            self._todo += [(kind, None), (own_attributes(value).get("__wrapped__"), None)]

    def _visit_function(self, function: FunctionType, home: Home | None) -> None:
        name, names = function.__globals__.get("__name__"), function.__globals__
        if not (self._module(name) or self._module(function.__module__)):
            return
        if home is None and is_importable(function):
            home = Home.of(function)
        own = self._module(name)
        if own and vars(own[0]) is names:
            facts = code_facts(function.__code__)
            self.words |= facts.words | (facts.reads & LOOKUPS)
            self.stores |= facts.attribute_stores
            self._reach(Home(str(name)), names, names.keys() if facts.dynamic else facts.reads)
            if "modules" in facts.words:  # `sys.modules[__name__]`
                self._todo.append((own[0], None))
            if home is not None and self.objects.is_exact:
                self._send_held(function, home)
            paths = (
                prefix + each for each in facts.imports for prefix in ("", f"{names.get('__package__')}.")
            )
            self._todo += [(sys.modules.get(path), None) for path in paths]
        self._todo.append((vars(function).get("__wrapped__"), home and home.at("__wrapped__")))
        for steps, key, value in _held_by(function):
            self._todo.append((value, None))
            if home is not None and not is_inert(value) and id(value) not in self.objects.stand_ins:
                self.aliases.append(Found(Binding(home.at(*steps), {key: value}), home.label(key)))

    def _send_held(self, function: FunctionType, home: Home) -> None:
        """Bind the data that a function holds: in its defaults, its closure and its attributes."""
        facts = code_facts(function.__code__)
        attributes = [
            (("__dict__",), key, value) for key, value in vars(function).items() if is_variable(key)
        ]
        held = [
            (steps, key, value)
            for steps, key, value in (*_held_by(function), *attributes)
            if not (is_code(value, is_exact=True) or is_of_the_process(value))
            if not is_inert(value) or steps not in ((), ("__kwdefaults__",))
        ]
        may_set_attribute = function.__name__ in facts.reads and facts.attribute_stores
        if held or may_set_attribute:
            self._found.append(Found(Binding(home, {}, is_users=True), home.label("")))
        for steps, key, value in held:
            self._found.append(Found(Binding(home.at(*steps), {key: value}), home.label(key), is_edited=True))

    def _visit_class(self, cls: type) -> None:
        if not self._module(cls.__module__):
            return
        self._todo += [(base, None) for base in (*cls.__bases__, type(cls))]
        if not is_importable(cls):
            self._todo += [(member, None) for member in vars(cls).values()]
            return
        self._reach(Home.of(cls), vars(cls), vars(cls).keys(), has_data(cls))

    def _reach(self, home: Home, values: Mapping[str, Any], names: Set[str], is_data: bool = True) -> None:
        """Reach these names of a module or a class, and on the first visit all of its small values."""
        own = self._module(home.module)
        assert own is not None
        if home not in self._homes:
            names = {*names, *self._enter(home, values, *own, is_data)}
        for name in sorted(values.keys() & names):
            value = values[name]
            if not is_plain(value) and (label := home.label(name)) not in self.reached:
                self.reached[label] = value
                is_sent = self._is_sent(home, values, name, is_data)
                self._todo.append((value, None if is_sent else home.at(name)))
                binding = Binding(home, {name: value}, is_users=True)
                found = Found(binding, label, self._is_needed(home, name, value), Address(home, name))
                if is_sent:
                    self._found.append(found)
                elif id(value) in self.objects.left and label not in self.objects.lasting:
                    self.aliases.append(found)

    def _enter(
        self, home: Home, values: Mapping[str, Any], module: ModuleType, facts: ModuleFacts, is_data: bool
    ) -> list[str]:
        """Bind the plain values of a home, and give the names of its other small ones."""
        self._homes.add(home)
        self.objects.sort(home.module)
        now = {name: value for name, value in list(values.items()) if type(name) is str}
        plain = {
            name: now[name] for name in now if is_plain(now[name]) and self._is_sent(home, now, name, is_data)
        }
        caches = {
            name.lstrip("."): frozenset(each.lstrip(".") for each in tested)
            for name, tested in facts.caches.items()
            if name.startswith(".") == bool(home.steps)
        }
        binding = Binding(home, plain, (), caches if is_data else None, is_users=True)
        self._found.append(Found(binding, home.label("")))
        for cls in () if home.steps else classes_in(module):
            if any(is_variable(name) and is_plain(value) for name, value in vars(cls).items()):
                self._reach(Home.of(cls), vars(cls), frozenset())
        small = self.objects.stand_ins.keys() - self.objects.with_copies
        return [name for name, value in now.items() if id(value) in small and is_variable(name)]

    def _is_needed(self, home: Home, name: str, value: object) -> bool:
        """Whether the notebook shows signs of having changed a variable, which is then missed if not sent."""
        own, objects = self._module(home.module), self.objects
        assert own is not None
        may_be_rebound = objects.is_exact and not home.steps and name in own[1].assigned
        return may_be_rebound or home.label(name) in objects.history.changed or id(value) in objects.stand_ins

    def _is_sent(self, home: Home, values: Mapping[str, Any], name: str, is_data: bool) -> bool:
        """Whether a variable is sent, and not left to the worker's own import."""
        own, label, value, objects = self._module(home.module), home.label(name), values[name], self.objects
        assert own is not None
        (module, facts), known_as = own, f".{name}" if home.steps else name
        if label in objects.lasting:
            return False
        if (home, name) in objects.history.assigned or is_notebooks(value):
            return True
        # In an enum or a pydantic model the private names are machinery.
        is_data = is_data or (objects.is_exact and name[:1] != "_")
        if not (is_data and is_variable(name)) or id(value) in objects.left:
            return False
        if id(value) in objects.stand_ins or _is_superseded(value):
            return True
        if known_as in facts.caches:
            return is_filled(known_as, facts, values)
        if known_as in facts.assigned:
            return True
        is_own = objects.differs_by_worker(name, facts) and is_inert(value)
        if is_own or type(value) is object or is_of_the_process(value):
            return False
        if is_code(value, objects.is_exact):
            return _may_be_chosen(value, home, name) and not is_borrowed(name, value, module, facts)
        return not is_borrowed(name, value, module, facts)


def _may_be_chosen(code: Any, home: Home, name: str) -> bool:
    """Whether a variable holds a function or a class as a value, as `act = relu` does, and no `def` made it.

    What a library's decorator or compiler has made does not count, since a copy would be compiled again.
    """
    if not issubclass(type(code), type | FunctionType | BuiltinFunctionType):
        return False
    if is_importable(code):
        return Home.of(code) != home.at(name)
    return type(code) is FunctionType and user_modules.is_own(code.__globals__.get("__name__", ""))


def _is_superseded(value: Any) -> bool:
    """Whether it is a class whose module has been reloaded since. A worker would have the new one."""
    if not (issubclass(type(value), type) and user_modules.is_own(value.__module__)) or is_importable(value):
        return False
    is_replaced = issubclass(type(vars(sys.modules[value.__module__]).get(value.__qualname__)), type)
    return is_replaced and not user_modules.autoreloads(value.__module__)


def _held_by(function: FunctionType) -> Iterator[tuple[tuple[str | int, ...], Any, object]]:
    """A function's defaults and enclosed values, each after the steps to its home and its key there."""
    yield from (((), position, value) for position, value in enumerate(function.__defaults__ or ()))
    yield from ((("__kwdefaults__",), *each) for each in (function.__kwdefaults__ or {}).items())
    for position, cell in enumerate(function.__closure__ or ()):
        try:
            yield (position,), "cell_contents", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
