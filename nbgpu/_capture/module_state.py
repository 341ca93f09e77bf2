"""Follows a call's code into the user's own modules, and finds the variables there that it may use."""

import abc
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbgpu._capture.history import History, is_notebooks
from nbgpu._code.module_facts import ModuleFacts, module_facts
from nbgpu._code.names import code_facts
from nbgpu._environment import modules
from nbgpu._environment.places import ABSENT, Binding, Home
from nbgpu._transfer.definitions import is_importable
from nbgpu._transfer.object_kinds import is_inert
from nbgpu._transfer.pickler import ATOMS, is_plain
from nbgpu._util import own_attributes
from nbgpu._util.installed import is_installed

_WRAPPERS = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func",),
    MethodType: ("__func__",),
}
_COMPILERS = ("triton", "numba", "jax", "jaxlib")  # A copy of what they make would be compiled again.


class Found(NamedTuple):
    """A binding to send."""

    binding: Binding
    label: str
    is_edited: bool = False  # The notebook has surely changed it, so the workers' own is no substitute.


class ModuleState:
    """Gives each variable once. Those with labels in `lasting` are the workers' own."""

    def __init__(self, history: History, lasting: Set[str] = frozenset(), *, is_remote: bool = False) -> None:
        self.words: set[str] = set()  # the attributes that the code so far names
        self.reached: dict[str, object] = {}  # the variables so far, by label, sent or not
        self.stores: set[str] = set()  # the attributes that the code so far assigns
        self.aliases: list[Found] = []  # default arguments and the like, to bind if their objects are sent
        self._history, self._lasting, self._is_remote = history, lasting, is_remote
        self._modules: dict[str, tuple[ModuleType, ModuleFacts] | None] = {}
        self._named: dict[str, ModuleType] = {}  # those that code has as objects
        self._homes: set[Home] = set()
        self._seen: dict[int, object] = {}
        self._todo: list[tuple[Any, Home | None]] = []
        self._found: list[Found] = []

    def branch(self) -> "ModuleState":
        """One that goes on from here, for a single item."""
        other = ModuleState(self._history, self._lasting, is_remote=self._is_remote)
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
        """Those of the modules that it has reached."""
        return frozenset(home.module for home in self._homes)

    def has(self, name: str) -> bool:
        """Whether it is one of the user's modules, which a worker has in the notebook's version."""
        return self._module(name) is not None

    def follow(self, values: Iterable[object], words: Set[str], imports: Iterable[str] = ()) -> list[Found]:
        """The further bindings for code that has these values, names these attributes and imports these."""
        self.words |= words
        self._todo += [(value, None) for value in [*values, *map(sys.modules.get, imports)]]
        while True:
            for name, module in list(self._named.items()):
                self._take(Home(name), vars(module), self.words)
            if not self._todo:
                found, self._found = self._found, []
                return found
            while self._todo:
                self._visit(*self._todo.pop())

    def place_of(self, value: object) -> tuple[Home, str] | None:
        """A global of one of the user's modules that holds this very object."""
        for name, module in modules.own().items():
            for key, each in list(vars(module).items()):
                if each is value and (own := self._module(name)) and not _is_borrowed(key, value, *own):
                    return Home(name), key
        return None

    def _module(self, name: Any) -> tuple[ModuleType, ModuleFacts] | None:
        if name not in self._modules:
            source = modules.current_source(name)
            self._modules[name] = None if source is None else (sys.modules[name], module_facts(source))
        return self._modules[name]

    def _visit(self, value: Any, home: Home | None) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, ModuleType):
            if self._module(name := own_attributes(value).get("__name__")):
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
            home = Home(function.__module__, tuple(function.__qualname__.split(".")))
        if (own := self._module(name)) and vars(own[0]) is names:
            facts = code_facts(function.__code__)
            self.words |= facts.words
            self.stores |= facts.attribute_stores
            self._take(Home(str(name)), names, names.keys() if facts.dynamic else facts.reads)
            paths = (
                prefix + each for each in facts.imports for prefix in ("", f"{names.get('__package__')}.")
            )
            self._todo += [(sys.modules.get(path), None) for path in paths]
        self._todo.append((vars(function).get("__wrapped__"), home and home.at("__wrapped__")))
        for steps, key, value in _held_by(function):
            self._todo.append((value, None))
            if home is not None and not is_inert(value):
                self.aliases.append(Found(Binding(home.at(*steps), {key: value}), home.label(key)))

    def _visit_class(self, cls: type) -> None:
        if not self._module(cls.__module__):
            return
        self._todo += [(base, None) for base in cls.__bases__]
        if not is_importable(cls):
            self._todo += [(member, None) for member in vars(cls).values()]
            return
        self._take(Home(cls.__module__, tuple(cls.__qualname__.split("."))), vars(cls), vars(cls).keys(), cls)

    def _take(self, home: Home, values: Mapping[str, Any], names: Set[str], cls: type | None = None) -> None:
        """Reach these of a module's or a class's names, and all of its plain values."""
        own = self._module(home.module)
        assert own is not None
        has_data = cls is None or type(cls) in (type, abc.ABCMeta)  # An enum's or a model's is machinery.
        if home not in self._homes:
            self._homes.add(home)
            plain = {
                name: value for name, value in list(values.items()) if type(name) is str and is_plain(value)
            }
            plain = {name: value for name, value in plain.items() if self._goes(home, name, value, has_data)}
            caches = frozenset(own[1].caches) if has_data else None
            self._found.append(Found(Binding(home, plain, (), caches), home.label("")))
        for name in sorted(values.keys() & names):
            if not is_plain(value := values[name]) and (label := home.label(name)) not in self.reached:
                self.reached[label] = value
                goes = self._goes(home, name, value, has_data)
                self._todo.append((value, None if goes else home.at(name)))
                found = Found(Binding(home, {name: value}), label, label in self._history.changed)
                if goes:
                    self._found.append(found)
                elif label not in self._lasting and not is_inert(value) and not name.endswith("__"):
                    self.aliases += [] if _is_borrowed(name, value, *own) or _is_code(value) else [found]

    def _goes(self, home: Home, name: str, value: object, has_data: bool) -> bool:
        """Whether a variable is sent, and not left to the worker's own import."""
        own, label = self._module(home.module), home.label(name)
        assert own is not None
        module, facts = own
        if label in self._lasting:
            return False
        if label in self._history.changed or is_notebooks(value):
            return not issubclass(type(value), ModuleType) or (home, name) in self._history.assigned
        if not has_data or name.endswith("__") or name == "_abc_impl" or type(value) is object:
            return False
        if name in facts.caches:
            holder = vars(module) if not home.steps else vars(home.find())
            return any(_is_filled(holder.get(each, vars(module).get(each))) for each in facts.caches[name])
        if name in facts.assigned:
            return True
        if name in facts.of_process or (self._is_remote and name in facts.of_machine):
            return not is_inert(value) and (name in self._history.words or name in self.words)
        return not (_is_code(value) or _is_borrowed(name, value, module, facts))


def _held_by(function: FunctionType) -> Iterator[tuple[tuple[str | int, ...], Any, object]]:
    """Its defaults and what it encloses, each after the steps to its home and its key there."""
    yield from (((), position, value) for position, value in enumerate(function.__defaults__ or ()))
    yield from ((("__kwdefaults__",), *each) for each in (function.__kwdefaults__ or {}).items())
    for position, cell in enumerate(function.__closure__ or ()):
        try:
            yield (position,), "cell_contents", cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _is_filled(value: Any) -> bool:
    return bool(value) if type(value) in ATOMS or issubclass(type(value), dict | list | set) else True


def _is_code(value: object) -> bool:
    """Whether it is a definition, which the worker's import makes as well."""
    kind = type(value)
    if issubclass(kind, ModuleType | type) or hasattr(kind, "__get__") and kind is not functools.partial:
        return True
    is_compiled = str(kind.__module__).partition(".")[0] in _COMPILERS
    return callable(value) and (is_compiled or "__wrapped__" in own_attributes(value) or is_inert(value))


def _is_borrowed(name: str, value: object, module: ModuleType, facts: ModuleFacts) -> bool:
    """Whether the name is only another for a library's object, such as `os.environ`."""
    paths = [facts.borrowed[name]] if name in facts.borrowed else []
    for first, *rest in [*paths, *([(facts.borrowed["*"][0], name)] if "*" in facts.borrowed else [])]:
        for library in (sys.modules.get(first), vars(module).get(first)):
            found = functools.reduce(lambda at, step: own_attributes(at).get(step, ABSENT), rest, library)
            if found is value and isinstance(library, ModuleType):
                return is_installed(library) or library.__name__ in sys.stdlib_module_names
    return False
