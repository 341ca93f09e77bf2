"""What the notebook has put into libraries: patches, registry entries, and imports made for their effect.

The first two travel as values. An import such as `import ale_py`, which registers things with another library
and is never named again, is idle: a worker repeats it right after importing the library that it affects.
"""

import sys
import threading
from collections.abc import Iterator, Set
from types import FunctionType, ModuleType

from nbgpu._environment.modules import user_modules
from nbgpu._environment.modules.history import CellHistory
from nbgpu._environment.modules.module_state import Found
from nbgpu._environment.modules.places import ABSENT, Binding, Home, Place, contents
from nbgpu._environment.patches import library_search as search
from nbgpu._environment.patches import tables
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.libraries import load_imported
from nbgpu._util.process import collector_paused

Effects = dict[str, list[str]]
"""By package, the modules to import right after it."""


class Patches:
    """The places in libraries that the notebook has changed, and the imports that a worker must repeat.

    A search takes long, so it remembers the places, and searches again only after a suspect cell.
    """

    def __init__(self) -> None:
        self.idle: tuple[str, ...] = ()  # the idle imports and the user's modules: each may have an effect
        self._found: dict[Place, None] = {}
        self._searched: object = (0, ())
        self._looked: object = None  # when it last looked at the imports
        self._effects: dict[tuple[str, ...], Effects] = {}  # by the modules that were asked about
        self._lock = threading.Lock()

    def update(self, history: CellHistory) -> None:
        """Catch up with the cells and imports since the last update."""
        load_imported()
        with self._lock, collector_paused():
            own = tuple(user_modules.own())
            searched = history.suspicions, own
            if searched != self._searched:
                for name in own:
                    history.add_module(name)
                self._found = dict.fromkeys(_users_places(history, {"__main__", *own}))
                self._searched = searched  # Last, so that a search that fails does so in every call.
            now = history.cells, len(sys.modules), own
            if self._looked == now:
                return
            self._looked, idle = now, (*sorted(_idle_imports(history)), *own)
            if idle != self.idle:
                self.idle, self._effects = idle, {}

    def effects(self, history: CellHistory, modules: tuple[str, ...]) -> Effects:
        """The effects of some of the `idle` modules.

        The search takes up to a second, and most workers begin with all of them. So one that does not asks.
        """
        with self._lock, collector_paused():
            if modules not in self._effects:
                own = tuple(filter(user_modules.is_own, modules))
                self._effects[modules] = _effects(history, [name for name in modules if name not in own], own)
            return self._effects[modules]

    def idle_imports(self, history: CellHistory) -> list[str]:
        """The libraries that the notebook has imported and never names, and whose effect is not known."""
        carried = {name for names in self.effects(history, self.idle).values() for name in names}
        return [name for name in self.idle if name not in carried and not user_modules.is_own(name)]

    def is_empty(self, history: CellHistory) -> bool:
        return not (self._found or history.assigned or history.registrars)

    def bindings(self, history: CellHistory, words: Set[str], stores: Set[str]) -> Iterator[Found]:
        """A binding of each place to its present value, but an empty one where the call sets that itself.

        `words` are the names in the call's code, and `stores` the attributes that it assigns for good.
        """
        for (home, key), is_sure in (history.assigned | dict.fromkeys(self._found, True)).items():
            try:
                holder = home.find() if search.is_carried(home, key) or _is_of_own_function(home) else {}
                value = contents(holder).get(key, ABSENT)
            except Exception:  # It has gone with a reload, or is a property that fails.
                continue
            if value is ABSENT or (home.setting and not is_plain(value)):
                continue
            is_registered = (home, key) in self._found and words & history.registrars.get(home.package, set())
            is_named = (home.steps or home.module.split("."))[-1] in words
            if is_registered or (
                key in stores and (is_named or any(map(user_modules.is_own, search.authors(value))))
            ):
                yield Found(Binding(home, {}, (key,)), home.label(key))
            else:
                yield Found(Binding(home, {key: value}), home.label(key), is_sure)

    def values(self, history: CellHistory) -> dict[str, object]:
        """What the notebook has surely put into libraries, by label."""
        self.update(history)
        found = (each for each in self.bindings(history, frozenset(), frozenset()) if each.is_edited)
        return {each.label: value for each in found for value in each.binding.values.values()}

    def self_registering(self, history: CellHistory) -> Iterator[tuple[str, str, object]]:
        """The notebook's objects that a library knows by name, each after that package and its label."""
        for package, find in tables.SELF_REGISTERING.items():
            if package in history.registrars:
                yield from ((package, label, value) for label, value in find().items())


def _is_of_own_function(home: Home) -> bool:
    """Whether it is an attribute of a function in the user's module, which goes by name like a library's."""
    return bool(home.setting) and user_modules.is_own(home.module) and type(home.find().owner) is FunctionType


def _users_places(history: CellHistory, users: Set[str]) -> Iterator[Place]:
    """Search the libraries for the places that hold something from `users`, which are names of modules."""

    def is_wanted(author: str) -> bool:
        return author in users or author.partition(".")[0] in tables.PATCHES_ON_REQUEST

    for (home, key), author in search.attributes(is_wanted):
        package = author.partition(".")[0]
        is_requested = (
            package in history.registrars and tables.PATCHES_ON_REQUEST.get(package) == home.package
        )
        if author in users or is_requested:
            yield home, key
    for (home, key), entry in search.registry_entries(history.registrars):
        is_named = type(key) is str and key in history.keys and "::" not in key  # `a::b` is an operator.
        # Under a class of the user's, anything but a definition is the library's own note about that class.
        of_key = search.authors(key) if issubclass(type(entry), type | FunctionType) else ()
        is_users = is_named or not users.isdisjoint([*of_key, *search.authors(entry, depth=2)])
        if is_users and tables.ONLY_REGISTRIES.get(home.package, home.module) == home.module:
            yield home, key
    for package, find in tables.FURTHER_PLACES.items():
        if package in history.registrars:
            yield from find(history.registrars[package])


def _idle_imports(history: CellHistory) -> Iterator[str]:
    """The libraries that a cell imports, and whose names no cell uses."""
    for name in history.plain_imports:
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        if (
            not is_standard
            and name.rpartition(".")[2] not in history.words
            and search.is_carried(Home(name), "")
        ):
            yield name


def _effects(history: CellHistory, idle: list[str], own: tuple[str, ...]) -> Effects:
    """For each library, the idle imports and the user's modules to import right after it.

    Such an import matters to its own package, and to each library that holds something of it.
    """
    effects: dict[str, dict[str, None]] = {}
    for name in idle:
        if "." in name:
            effects.setdefault(name.partition(".")[0], {})[name] = None
    by_package = {name.partition(".")[0]: name for name in idle}

    def note(library: str, author: str) -> None:
        package = author.partition(".")[0]
        name = author if author in own else by_package.get(package)
        if name is not None and package != library and library in libraries:
            effects.setdefault(library, {})[name] = None

    held = (each for module in user_modules.own().values() for each in list(vars(module).values()))
    paths = [*history.aliases.values(), *(each.__name__ for each in held if type(each) is ModuleType)]
    libraries = {path.partition(".")[0] for path in paths} - tables.UBIQUITOUS - sys.stdlib_module_names
    libraries = set(filter(search.is_library, libraries))
    foreign = by_package.keys() - tables.UBIQUITOUS
    if libraries and (own or foreign):
        for (home, _), author in (
            search.attributes(lambda name: name.partition(".")[0] in foreign) if foreign else ()
        ):
            if home.steps:  # A module's globals hold whatever it has imported.
                note(home.package, author)
        for (home, _), entry in search.registry_entries(libraries):
            for author in set(search.authors(entry, depth=1)):
                if author in own or author.partition(".")[0] in foreign:
                    note(home.package, author)
    return {package: list(names) for package, names in effects.items()}


notebooks = Patches()
"""The patches of the notebook that this process runs."""
