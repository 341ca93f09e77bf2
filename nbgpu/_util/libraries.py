"""How the core learns about other libraries, without importing what it knows of them.

The core keeps tables, such as that of the reducers, and each file in `nbgpu._libraries` fills in its
library's rows as it is imported. That happens at the last moment: when a table is first asked about one of
the library's classes, or when a call begins after the user has imported the library.

    KINDS = ClassTable[Kind]()                  # in the core
    KINDS.add("pyarrow", "Table", Kind.INERT)   # in _libraries/pyarrow.py
    KINDS.get(pyarrow.Table)                    # loads that file, and gives Kind.INERT
"""

import functools
import importlib
import operator
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Generic, TypeVar

from nbgpu._util.errors import Error
from nbgpu._util.import_hooks import when_imported

T = TypeVar("T")
Hook = Callable[[ModuleType], None]

AT_END_OF_ITEM: list[Callable[[], None]] = []
"""What a worker calls after each item, to show what a library would show at the end of a cell."""

THREAD_POOLS: dict[str, tuple[str, Callable[[ModuleType, int], None]]] = {}
"""By package: the variable from which it takes its number of threads, and what sets that number later."""

_files: dict[str, str] = {}
_unloaded: set[str] = set()
_worker_hooks: list[tuple[str, Hook]] = []


def offer(files: Mapping[str, str]) -> None:
    """Name, for each top-level package, the module that knows it."""
    _files.update(files)
    _unloaded.update(files)


def load(package: str) -> None:
    """Have the tables filled for this package, if nbgpu knows it."""
    if package in _unloaded:
        importlib.import_module(_files[package])  # A second thread waits here until the rows are in.
        _unloaded.discard(package)


def imported(name: str) -> ModuleType | None:
    """The module of this name, if its import has ended. Another thread may be halfway through it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def load_imported() -> None:
    """Have the tables filled for the packages that this process has imported."""
    for package in list(filter(sys.modules.get, _unloaded.copy())):
        load(package)


def on_import(callback: Callable[[str, ModuleType], None]) -> None:
    """Call `callback` with each package that has a file, once that is imported and its rows are in."""

    def announce(package: str, module: ModuleType) -> None:
        load(package)
        callback(package, module)

    for package in _files:
        when_imported(package, functools.partial(announce, package))


def in_worker(module: str) -> Callable[[Hook], Hook]:
    """A decorator for a function that adapts a library to a worker. It gets that module after its import."""

    def register(hook: Hook) -> Hook:
        _worker_hooks.append((module, hook))
        return hook

    return register


@functools.cache
def adapt_to_worker() -> None:
    """Have this process run the functions that are marked `in_worker`."""

    def start(package: str, module: ModuleType) -> None:
        for name, hook in list(_worker_hooks):
            if name.partition(".")[0] == package:
                when_imported(name, hook)

    on_import(start)


def private(owner: object, *names: str) -> Any:
    """A library's private attribute: the first of these dotted names that its module, class or object has.

    Use it in place of `getattr` with a default, which would hide that a new version has renamed the thing.
    """
    for name in names:
        try:
            return operator.attrgetter(name)(owner)
        except AttributeError:
            continue
    home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
    raise unsupported(str(home or type(owner).__module__).partition(".")[0], f"it has no `{names[0]}`")


def require(owner: object, *names: str) -> None:
    """Raise unless it has all these names. To override or assign one that has gone would do nothing."""
    for name in names:
        private(owner, name)


def private_of(class_name: str, owner: object, name: str) -> Any:
    """`private` for an attribute that the class of this name must have. Any other owner may give None."""
    if any(cls.__name__ == class_name for cls in type(owner).__mro__):
        return private(owner, name)
    return getattr(owner, name, None)


def unsupported(package: str, reason: str) -> Error:
    """The error for a version of a library whose inner workings are not as nbgpu knows them."""
    version = getattr(sys.modules.get(package), "__version__", "")
    return Error(
        f"nbgpu cannot work with {f'{package} {version}'.strip()}: {reason}. "
        f"Upgrade nbgpu, or install another version of {package}."
    )


def package_of(cls: type) -> str:
    """The top-level package that defines a class."""
    return str(cls.__module__).partition(".")[0]


class ClassTable(Generic[T]):
    """Values for classes and their subclasses. It goes by names, so that no library need be imported."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], T] = {}  # by top-level package and class name
        self._found: weakref.WeakKeyDictionary[type, tuple[T, ...]] = weakref.WeakKeyDictionary()

    def add(self, package: str, names: str, value: T) -> None:
        """Give the value to each of the package's classes in `names`, which spaces separate."""
        self.rows.update({(package, name): value for name in names.split()})
        self._found.clear()

    def register(self, package: str, names: str) -> Callable[[T], T]:
        """`add` as a decorator."""

        def add(value: T) -> T:
            self.add(package, names, value)
            return value

        return add

    def own(self, cls: type) -> T | None:
        """The value of this very class, and not that of a base."""
        load(package := package_of(cls))
        return self.rows.get((package, cls.__name__))

    def all(self, cls: type) -> tuple[T, ...]:
        """The values of the class and of its bases, the nearest first."""
        try:
            return self._found[cls]
        except KeyError:
            values = self._found[cls] = self._search(cls)
            return values
        except TypeError:  # Its metaclass has made it unhashable.
            return self._search(cls)

    def get(self, cls: type) -> T | None:
        """The value of the class, or else of its nearest base that has one."""
        values = self.all(cls)
        return values[0] if values else None

    def _search(self, cls: type) -> tuple[T, ...]:
        return tuple(value for value in map(self.own, cls.__mro__) if value is not None)


class ClassSet(ClassTable[bool]):
    """Some classes and their subclasses."""

    def include(self, package: str, names: str) -> None:
        self.add(package, names, True)

    def __contains__(self, cls: type) -> bool:
        return bool(self.all(cls))
