"""How the core learns about other libraries, without importing what it knows of them.

The core keeps tables, such as that of the reducers, and each file in `nbgpu._libraries` fills in its
library's rows as it is imported. That happens at the last moment: when a table is first asked about one of
the library's classes, or when a call begins after the user has imported the library.

    REDUCERS = ClassTable[Reducer]()                # in the core
    REDUCERS.add("pandas", "NDFrame", reduce_frame)  # in _libraries/pandas.py
    REDUCERS.get(pandas.DataFrame)                   # loads that file, and gives reduce_frame
"""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Generic, TypeVar

from nbgpu._util.import_hooks import when_imported

T = TypeVar("T")

_files: dict[str, str] = {}
_unloaded: set[str] = set()


def offer(files: Mapping[str, str]) -> None:
    """Name, for each top-level package, the module that knows it."""
    _files.update(files)
    _unloaded.update(files)


def load(package: str) -> None:
    """Have the tables filled for this package, if nbgpu knows it."""
    if package in _unloaded:
        importlib.import_module(_files[package])  # A second thread waits here until the rows are in.
        _unloaded.discard(package)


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


def package_of(cls: type) -> str:
    """The top-level package that defines a class."""
    return str(cls.__module__).partition(".")[0]


class ClassTable(Generic[T]):
    """Values for classes and their subclasses. It goes by names, so that no library need be imported."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], T] = {}  # by top-level package and class name
        self._found: weakref.WeakKeyDictionary[type, T | None] = weakref.WeakKeyDictionary()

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

    def get(self, cls: type) -> T | None:
        """The value of the class, or else of its nearest base that has one."""
        try:
            return self._found[cls]
        except KeyError:
            value = self._found[cls] = self._search(cls)
            return value
        except TypeError:  # Its metaclass has made it unhashable.
            return self._search(cls)

    def _search(self, cls: type) -> T | None:
        return next((value for value in map(self.own, cls.__mro__) if value is not None), None)
