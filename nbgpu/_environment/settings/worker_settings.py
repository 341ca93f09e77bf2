"""Keeps the libraries in a worker at the notebook's settings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbgpu._environment import to_notebook
from nbgpu._environment.settings.adapter import ADAPTERS, Adapter, Settings, same
from nbgpu._environment.settings.notebook_settings import Captured, unpack, unreadable
from nbgpu._util import libraries
from nbgpu._util.errors import type_and_text


class Origins(NamedTuple):
    """Says where a module or an environment variable comes from."""

    is_in_notebook: Callable[[str], bool]  # the notebook has imported the module of this name
    is_own_variable: Callable[[str], bool]  # this worker has a value of its own for it


class WorkerSettings:
    """The settings of all libraries. Each gets the notebook's as soon as something imports it."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._captured: Captured = {}
        self._libraries: list[_Library] = []
        self._faults: list[str] = []  # of the libraries whose settings cannot be put back after an item
        libraries.on_import(self._adopt)

    def enter(self, captured: Captured) -> None:
        self._captured = captured
        for library in list(self._libraries):
            library.enter(captured.get(library.name))

    def restore(self) -> None:
        while self._faults:
            to_notebook.warn(self._faults.pop())
        for library in self._libraries:
            if not library.is_unchanged():
                library.apply()

    def changes(self) -> object:
        """A value that is equal while the settings differ alike from those applied, in the same modes."""
        changes = [changes for library in self._libraries if (changes := library.changes())]
        return repr(changes), [modes for library in self._libraries if (modes := library.adapter.modes())]

    def keep_changes(self) -> None:
        for library in self._libraries:
            library.keep_changes()

    def change_defaults(self, change: Callable[[], None]) -> None:
        """Call a function between two items. What it sets counts as the libraries' defaults from now on."""
        change()
        for library in self._libraries:
            library.take_as_defaults()

    @contextlib.contextmanager
    def importing(self, module: str) -> Iterator[None]:
        """A block around an import, after which the settings that it made are not taken for the item's.

        A module is imported only once, so undoing them after the item would lose them for all later ones.
        """
        before = {library: library.now() for library in self._libraries}
        yield
        for library in list(self._libraries):
            is_repeat = library.name in self._captured and self._origins.is_in_notebook(module)
            with contextlib.suppress(Exception):  # The user's import must not fail for nbgpu's sake.
                library.after_import(module, before.get(library, library.applied), is_repeat)

    def _adopt(self, package: str, module: object) -> None:
        if (kind := ADAPTERS.get(package)) is None or not kind.suits(module):
            return
        try:
            library = _Library(kind(module), self._origins)
        except Exception as error:  # Had the notebook imported it, no call would have begun.
            self._faults.append(str(unreadable(kind, error)))
            return
        self._libraries.append(library)
        library.enter(self._captured.get(kind.name))


class _SetByImport(NamedTuple):
    """A setting that a module has made which only workers have imported."""

    module: str
    value: object
    replaced: object  # It holds for as long as the notebook has this value.


class _Library:
    """One library's settings in a worker.

    They lie in four layers, of which a later one wins: the library's defaults, the notebook's values, what
    imports have set that only workers have made, and what setup cells have set.
    """

    def __init__(self, adapter: Adapter, origins: Origins) -> None:
        self.name = adapter.name
        self.adapter = adapter
        self._origins = origins
        self._defaults = adapter.read()
        self._packed: bytes | None = None
        self._notebooks: Settings = {}
        self._imported: dict[str, _SetByImport] = {}
        self._own: Settings = {}
        self._lost: dict[str, str] = {}  # the notebook's settings that are not in force, with the reasons
        self.applied = dict(self._defaults)
        self._watch = adapter.watch()

    def enter(self, packed: bytes | None) -> None:
        is_in_notebook = self._origins.is_in_notebook
        outdated = [name for name, each in self._imported.items() if packed and is_in_notebook(each.module)]
        for name in outdated:
            del self._imported[name]
        if outdated or packed != self._packed:
            self._packed = packed
            values, self._lost = unpack(packed) if packed else ({}, {})
            self._notebooks = {name: each for name, each in values.items() if not self._has_variable(name)}
            self.apply()
        elif not self.is_unchanged():
            self.apply()
        for name in self._lost.keys() - self._own.keys():
            self._warn(name)

    def apply(self) -> None:
        wanted = {**self._defaults, **self._notebooks}
        wanted |= {name: by.value for name, by in self._imported.items() if same(wanted[name], by.replaced)}
        self.applied = self._write(wanted | self._own)
        self._watch = self.adapter.watch()

    def is_unchanged(self) -> bool:
        try:
            return self._watch()
        except Exception:  # A new value holds arrays, which give no plain answer.
            return False

    def now(self) -> Settings:
        return self.applied if self.is_unchanged() else self.adapter.read()

    def changes(self) -> Settings:
        return _differences(self.now(), self.applied)

    def keep_changes(self) -> None:
        self._own |= self.changes()

    def take_as_defaults(self) -> None:
        if changes := self.changes():
            self._defaults |= changes
            self.apply()

    def after_import(self, module: str, before: Settings, is_repeat: bool) -> None:
        """Sort out what an import has set.

        If the notebook has made that import too (`is_repeat`), its values stand. Otherwise the import's last.
        """
        undone = {}
        for name, value in _differences(self.now(), before).items():
            if name not in self._defaults:  # The module has defined it.
                self._defaults[name] = value
                undone[name] = self.applied[name] = self._notebooks.get(name, value)
            elif is_repeat and name in before:
                undone[name] = before[name]
            else:
                replaced = self._notebooks.get(name, self._defaults[name])
                self._imported[name] = _SetByImport(module, value, replaced)
        if undone:
            self._write(undone)

    def _has_variable(self, name: str) -> bool:
        variable = self.adapter.variable(name)
        return variable is not None and self._origins.is_own_variable(variable)

    def _write(self, wanted: Settings) -> Settings:
        """Set those that differ, and give all as they are then."""
        now = self.adapter.read()
        for name, value in wanted.items():
            if name in now and same(now[name], value):
                continue
            try:
                self.adapter.write(name, value)
            except Exception as error:
                if not same(value, self._defaults.get(name)):  # What only an item has set may be for good.
                    self._lost[name] = type_and_text(error)
                    self._warn(name)
            now = self.adapter.read()  # One setting may change another.
        return now

    def _warn(self, name: str) -> None:
        to_notebook.warn(
            f"{self.name}'s setting `{name}` cannot be carried to the workers, so items run without it "
            f"({self._lost[name]}). Set it there with %%gpu_setup."
        )


def _differences(now: Settings, before: Settings) -> Settings:
    if now is before:
        return {}
    return {name: value for name, value in now.items() if name not in before or not same(value, before[name])}
