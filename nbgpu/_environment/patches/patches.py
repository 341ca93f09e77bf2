"""What the notebook has put into libraries: patches, registry entries, and imports made for their effect."""

import sys
import threading
from collections.abc import Iterator, Set
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._environment.modules import user_modules
from nbgpu._environment.modules.history import CellHistory
from nbgpu._environment.modules.module_state import Found
from nbgpu._environment.modules.places import ABSENT, Binding, Home, contents
from nbgpu._environment.patches import library_search as search
from nbgpu._environment.patches.library_search import Place
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.process import collector_paused

_PATCHES_ON_REQUEST = "tqdm"  # `tqdm.pandas()` adds methods of its own to another library's classes
_EVERYONES = {"torch", "numpy"}  # So much registers with these that it shows no need of it.
_GLOBAL_HOOKS = "torch.nn.modules.module"  # torch's other tables fill by themselves, as it compiles
_SAFE_GLOBALS = Home("torch._weights_only_unpickler")  # what `torch.load` accepts


class Patches:
    """Remembers the places, since a search takes long. It searches again only after a suspect cell."""

    def __init__(self) -> None:
        self.effects: dict[str, list[str]] = {}  # by package, the modules to import right after it
        self.idle_imports: list[str] = []  # the others that the notebook has imported, and never names
        self._found: dict[Place, None] = {}
        self._searched: object = (0, ())
        self._looked: object = None  # when it last looked at the imports
        self._candidates: list[str] = []
        self._lock = threading.Lock()

    def update(self, history: CellHistory) -> None:
        with self._lock, collector_paused():
            own = tuple(user_modules.own())
            if (history.suspicions, own) != self._searched:
                self._searched = history.suspicions, own
                for name in own:
                    history.add_module(name)
                self._found = dict.fromkeys(_users_places(history, {"__main__", *own}))
            if self._looked == (now := (history.cells, len(sys.modules), own)):
                return
            self._looked, idle = now, sorted(_idle_imports(history))
            if (candidates := [*idle, *own]) != self._candidates:
                self._candidates, self.effects = candidates, _effects(history, idle, own)
                carried = {name for names in self.effects.values() for name in names}
                self.idle_imports = [name for name in idle if name not in carried]

    def is_empty(self, history: CellHistory) -> bool:
        return not (self._found or history.assigned or history.registrars)

    def bindings(self, history: CellHistory, words: Set[str], stores: Set[str]) -> Iterator[Found]:
        """The present value of each place. One that the call patches or registers itself is left to it.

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

    def operators(self, history: CellHistory) -> list[Any]:
        """The notebook's custom operators. Code may name them only through `torch.ops`."""
        module = sys.modules.get("torch._library.custom_ops") if "torch" in history.registrars else None
        defined = list(getattr(module, "OPDEFS", {}).values())
        return [operator for operator in defined if "__main__" in search.authors(operator._init_fn)]


def _is_of_own_function(home: Home) -> bool:
    """Whether it is an attribute of a function in the user's module, which goes by name like a library's."""
    return bool(home.setting) and user_modules.is_own(home.module) and type(home.find().owner) is FunctionType


def _users_places(history: CellHistory, users: Set[str]) -> Iterator[Place]:
    def is_wanted(author: str) -> bool:
        return author in users or author.partition(".")[0] == _PATCHES_ON_REQUEST

    for (home, key), author in search.attributes(is_wanted):
        if author in users or (home.package == "pandas" and _PATCHES_ON_REQUEST in history.registrars):
            yield home, key
    for (home, key), entry in search.registry_entries(history.registrars):
        is_named = type(key) is str and key in history.keys and "::" not in key  # Operators go apart.
        # Under a class of the user's, anything but a definition is the library's own note about that class.
        of_key = search.authors(key) if issubclass(type(entry), type | FunctionType) else ()
        is_users = is_named or not users.isdisjoint([*of_key, *search.authors(entry, depth=2)])
        if is_users and (home.package != "torch" or home.module == _GLOBAL_HOOKS):
            yield home, key
    if "add_safe_globals" in history.registrars.get("torch", ()):
        yield from (
            (_SAFE_GLOBALS, name) for name in ("_marked_safe_globals_set", "_marked_safe_globals_list")
        )


def _idle_imports(history: CellHistory) -> Iterator[str]:
    for name in history.plain_imports:
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        if (
            not is_standard
            and name.rpartition(".")[2] not in history.words
            and search.is_carried(Home(name), "")
        ):
            yield name


def _effects(history: CellHistory, idle: list[str], own: tuple[str, ...]) -> dict[str, list[str]]:
    """An idle import matters to its own package, and to each library that holds something of it."""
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

    held = (each for name in own for each in list(vars(sys.modules[name]).values()))
    paths = [*history.aliases.values(), *(each.__name__ for each in held if type(each) is ModuleType)]
    libraries = {path.partition(".")[0] for path in paths} - _EVERYONES - sys.stdlib_module_names
    libraries = set(filter(search.is_library, libraries))
    foreign = by_package.keys() - _EVERYONES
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
