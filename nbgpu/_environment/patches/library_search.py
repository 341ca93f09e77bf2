"""Searches the imported libraries for what others have put into their modules, classes and registries.

There is no clean copy of a library to compare with. So it goes by a value's author, which is the module that
has defined it: a function from `__main__` in a class of torch's must be a patch.
"""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbgpu._environment.modules.places import Home, Place
from nbgpu._environment.patches import tables
from nbgpu._objects.parts import WRAPPERS
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._util import ATOMS, own_attributes
from nbgpu._util.installed import is_installed
from nbgpu._util.walk import Walk

# These serve the process itself: its display, its channels, its threads and its imports.
_OF_THE_PROCESS = re.compile(
    r"(__main__|IPython|ipykernel|nbgpu|google\.colab|debugpy|cloudpickle|psutil|pynvml|ray)\b"
    r"|(io|threading|asyncio|signal|importlib|multiprocessing|os\.environ|logging\.(root|lastResort))\b"
    r"|sys\.(?!argv)|builtins\.(open|input|breakpoint|display|get_ipython|_)"
)
_ENTRY_POINT = re.compile(r"([\w.]+):[\w.]+")
_MOST_ENTRIES = 20_000
_MOST_PARTS = 32


def is_carried(home: Home, key: object) -> bool:
    """Whether it is a place in a library where a worker should have the notebook's value."""
    label = home.label(key)
    if not is_library(home.module) or _OF_THE_PROCESS.match(label):
        return False
    return not re.match("|".join(tables.SETTINGS), label)


def is_library(name: str) -> bool:
    """Whether it is an imported module, and not one of the user's."""
    package = name.partition(".")[0]
    if not issubclass(type(sys.modules.get(name)), ModuleType):
        return False
    modules = filter(None, map(sys.modules.get, (name, package)))
    return package in sys.stdlib_module_names or any(map(is_installed, modules))


def authors(value: Any, depth: int = 0) -> Iterator[str]:
    """The modules that have defined a value, and to some depth its parts. The value's own comes first."""
    for inner in _unwrapped(value):
        has_parts = depth and not issubclass(type(inner), _DEFINITIONS)
        yield from map(_author, Walk([inner], _parts, deepest=depth) if has_parts else [inner])


class _EntryPoint(NamedTuple):
    """Stands for a string such as `my_envs:Maze`, by which a registry names what it is to import."""

    module: str


_DEFINITIONS = (FunctionType, type, _EntryPoint)


def _unwrapped(value: Any) -> list[object]:
    """What has an author in a value: itself, or the functions in a wrapper, or nothing."""
    kind = type(value)
    if kind in WRAPPERS:
        return [inner for name in WRAPPERS[kind] for inner in _unwrapped(getattr(value, name))]
    if kind is str and len(value) < 200 and ":" in value and (match := _ENTRY_POINT.fullmatch(value)):
        return [_EntryPoint(match[1])]
    return [] if kind in ATOMS or issubclass(kind, ModuleType) else [value]


def _author(value: Any) -> str:
    kind = type(value)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind is _EntryPoint:
        return str(value.module)
    return str(vars(value).get("__module__") if issubclass(kind, type) else kind.__module__)


def _parts(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, _DEFINITIONS):
        return []
    parts = value if kind in (list, tuple) else (value if kind is dict else own_attributes(value)).values()
    return [inner for part in list(itertools.islice(parts, _MOST_PARTS)) for inner in _unwrapped(part)]


def attributes(is_wanted: Callable[[str], bool]) -> Iterator[tuple[Place, str]]:
    """The places in libraries' modules and classes that hold code by a wanted author, each with that."""
    is_wanted = functools.cache(is_wanted)
    holders: list[Any] = [*_modules(), *classes()]
    values = list(itertools.chain.from_iterable(map(dict.values, map(_members, holders))))
    # There are some hundred thousand, and many are in several modules. So each is judged once.
    kinds = {id(kind): kind for kind in map(type, values)}
    code = {
        key
        for key, kind in kinds.items()
        if kind in WRAPPERS or issubclass(kind, type) or _is_descriptor(kind)
    }
    wanted = {}
    for key, value in {id(each): each for each in values if id(type(each)) in code}.items():
        if type(value) is FunctionType:
            author = str(value.__globals__.get("__name__"))
            if is_wanted(author):
                wanted[key] = author
        elif author := next(filter(is_wanted, authors(value, depth=1)), ""):
            wanted[key] = author
    for holder in holders if wanted else ():
        members = _members(holder)
        if not wanted.keys().isdisjoint(map(id, members.values())):
            is_class = issubclass(type(holder), type)
            name = str(holder.__module__ if is_class else members.get("__name__"))
            if is_library(name) and (is_importable(holder) if is_class else sys.modules[name] is holder):
                home = Home.of(holder) if is_class else Home(name)
                yield from (
                    ((home, key), wanted[id(each)]) for key, each in members.items() if id(each) in wanted
                )


def _members(holder: object) -> dict[Any, Any]:
    members: dict[Any, Any] = own_attributes(holder).copy()
    return members


def registry_entries(packages: Container[str]) -> Iterator[tuple[Place, object]]:
    """The entries of the dicts that these packages keep in globals, or in those globals' attributes."""
    seen: set[int] = set()
    listed: set[int] = set()
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package not in packages or not is_library(name):
            continue
        for key, value in _public(own_attributes(module).items()):
            if id(value) in seen or issubclass(type(value), ModuleType | FunctionType):
                continue
            seen.add(id(value))
            held: list[tuple[tuple[str, ...], Any]] = [((key,), value)]
            if next(authors(value), "").partition(".")[0] == package:
                held += [((key, inner), part) for inner, part in _public(own_attributes(value).items())]
            for steps, table in held:
                is_new = issubclass(type(table), dict) and id(table) not in listed
                if is_new and dict.__len__(table) < _MOST_ENTRIES:
                    listed.add(id(table))
                    yield from (((Home(name, steps), at), entry) for at, entry in list(dict.items(table)))


def _public(items: Iterable[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    """The named items, less Python's own and less caches, which fill by themselves."""
    return [
        (key, value)
        for key, value in list(items)
        if type(key) is str and not key.endswith("__") and "cache" not in key.lower()
    ]


def _is_descriptor(kind: type) -> bool:
    return bool(kind.__dictoffset__) and hasattr(kind, "__get__")


def _modules() -> list[ModuleType]:
    return [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]


def classes() -> list[type]:
    """Every class in this process."""
    return list(Walk([object], type.__subclasses__))
