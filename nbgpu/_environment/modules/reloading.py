"""Keeps a worker's copies of the user's modules up to date, and notices where the notebook's differ.

A worker outlives edits to the user's files. Each call brings the source of the modules as it was when the
call was made, and the worker imports from that, so an edit during a call changes no item. A module whose
source has changed, or that the notebook has reloaded, is reloaded as the next call begins.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from nbgpu._code.names import code_facts
from nbgpu._environment.modules import in_place
from nbgpu._environment.modules.user_modules import (
    LocalModule,
    LocalModules,
    SnapshotLoader,
    Stamp,
    constants,
    source_at,
    stamp,
)
from nbgpu._environment.versions import differences
from nbgpu._util import own_attributes
from nbgpu._util.import_hooks import when_imported

_CACHED = type(functools.cache(id))


class _Difference(NamedTuple):
    """A module's constant that has two values, each as its `repr`."""

    path: str
    in_notebook: str
    in_worker: str


class Modules:
    """A worker's versions of the user's modules. It is a finder on `sys.meta_path`, to serve their source."""

    def __init__(self) -> None:
        self._local = LocalModules()
        self._notebooks: dict[str, LocalModule] = {}  # the notebook's modules, as the present call found them
        self._reloads: dict[str, int] = {}
        self._stamps: dict[str, Stamp] = {}
        self._set_by_setup: set[tuple[str, _Difference]] = set()
        self._unchecked: set[str] = set()  # the modules still to compare in this call
        self._used: Set[str] = frozenset()
        self._versions: dict[str, str] = {}
        self._imported = 0  # the size of `sys.modules` at the last comparison
        self._superseded: dict[object, object] = {}  # %autoreload's record of older functions and classes
        self._effects: set[tuple[str, str]] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Use the notebook's file as the call found it, even if its folder is no longer on the path."""
        module = self._notebooks.get(name)
        if module is None or (module.source is None and not os.path.exists(module.file)):
            return None
        loader = None if module.source is None else SnapshotLoader(name, module.file, module.source)
        return importlib.util.spec_from_file_location(name, module.file, loader=loader)

    def import_after(self, effects: Mapping[str, list[str]]) -> None:
        """Import these modules for their effect on a package, once that is imported."""
        for package, name in ((package, name) for package, names in effects.items() for name in names):
            if (package, name) not in self._effects:
                self._effects.add((package, name))
                when_imported(package, functools.partial(_import_quietly, name))

    def enter(
        self,
        modules: dict[str, LocalModule],
        reloads: Mapping[str, int],
        versions: dict[str, str],
        used: Set[str],
    ) -> None:
        """Take on the notebook's versions of the modules, as a call begins.

        The first three are as in the call's `Context`. `used` names the modules that the call is known to
        use, and their variables.
        """
        self._used = used
        earlier, self._notebooks = self._notebooks, modules
        known = earlier.keys() & modules.keys()
        changed = [name for name in known if earlier[name].constants != modules[name].constants]
        if changed:
            _drop_loaded(changed)
        # One that only earlier calls have used lacks the notebook's values, and that does no harm.
        self._unchecked = {
            name
            for name, module in modules.items()
            if name in used or module.is_stale or name not in sys.modules
        }
        self._imported = 0
        self._versions = versions
        outdated = {name for name, turn in reloads.items() if turn > self._reloads.get(name, 0)}
        outdated |= {name for name, module, file in self._local if self._is_outdated(name, module, file)}
        # In the notebook's order; and of the rest, those that others import first, as `sys.modules` has them.
        imported = [name for name in list(sys.modules) if name in outdated] if outdated else []
        imported.sort(key=lambda name: reloads.get(name, 0))
        for name in self._with_importers(imported) if imported else ():
            self._reload(name, sys.modules[name])
        self._reloads.update({name: reloads[name] for name in outdated & reloads.keys()})

    def _is_outdated(self, name: str, module: ModuleType, file: str) -> bool:
        notebooks, now = self._notebooks.get(name), stamp(file)
        if notebooks is not None and notebooks.file != file:
            return True
        wanted = notebooks.source if notebooks else None
        loader = module.__spec__ and module.__spec__.loader
        if isinstance(loader, SnapshotLoader):
            return loader.source != (source_at(file, now) if wanted is None else wanted)
        return self._stamps.setdefault(name, now) != now or (
            wanted is not None and wanted != source_at(file, now)
        )

    def _with_importers(self, outdated: list[str]) -> list[str]:
        """Add the modules that import these, last: `from a import f` would keep the old `f`."""
        imports = {name: _last_names_imported(module) for name, module, _ in self._local}

        def needs(name: str, other: str) -> bool:
            return other.rpartition(".")[2] in imports.get(name, ())

        affected = list(outdated)
        for other in affected:
            affected += [name for name in imports if name not in affected and needs(name, other)]
        ordered: list[str] = []

        def add_after_its_imports(name: str) -> None:
            affected.remove(name)
            while needed := next((other for other in affected if needs(name, other)), None):
                add_after_its_imports(needed)
            ordered.append(name)

        while affected:
            add_after_its_imports(affected[0])
        return ordered

    def _reload(self, name: str, module: ModuleType) -> None:
        self._stamps.pop(name, None)
        is_autoreloaded = name in self._notebooks and self._notebooks[name].is_autoreloaded
        if is_autoreloaded:
            from IPython.extensions.autoreload import superreload
        try:
            if is_autoreloaded:
                superreload(module, importlib.reload, self._superseded)  # type: ignore[no-untyped-call]
            else:
                importlib.reload(module)
        except Exception:  # Whoever needs it will import it, and meet the error then.
            sys.modules.pop(name, None)

    @property
    def have_changed(self) -> bool:
        """Whether anything was imported since `mismatches` last looked."""
        return len(sys.modules) != self._imported

    def mismatches(self) -> Iterator[str]:
        """Warnings of how the imported modules differ from the notebook's, once in a call for each."""
        self._imported = len(sys.modules)
        yield from differences(self._versions)
        for name, module, file in self._local:
            if name not in self._stamps:
                self._stamps[name] = stamp(file)
            if name in self._unchecked:
                self._unchecked.remove(name)
                yield from self._compare(name, module, self._notebooks[name])

    def keep_changes(self) -> None:
        """Accept the values that a setup cell has given to modules' constants as the worker's own."""
        for name, module, _ in self._local:
            if name in self._notebooks:
                self._set_by_setup |= {(name, each) for each in _differences(module, self._notebooks[name])}

    def _compare(self, name: str, module: ModuleType, notebooks: LocalModule) -> Iterator[str]:
        if notebooks.is_stale:
            yield (
                f"{os.path.basename(notebooks.file)} has changed since the notebook imported `{name}`, and "
                f"the workers run the new file. Call importlib.reload({name}) to have one version."
            )
            return
        for difference in _differences(module, notebooks):
            variable = re.split(r"[.\[]", difference.path)[0]
            is_unread = (
                name in self._used and variable != difference.path and f"{name}.{variable}" not in self._used
            )
            if (name, difference) not in self._set_by_setup and not is_unread:
                if difference.in_notebook == repr(...):  # how `constants` marks a notebook's function
                    how = "was replaced in the notebook but not"
                else:
                    how = f"is {difference.in_notebook} in the notebook but {difference.in_worker}"
                yield (
                    f"`{name}.{difference.path}` {how} in the workers, "
                    "which keep a value of their own there. Set it with %%gpu_setup, or change the file."
                )


def _drop_loaded(names: list[str]) -> None:
    """Drop what was loaded on first use, as it may depend on what has changed in these modules."""
    in_place.drop_loads()
    for value in [each for name in names for each in own_attributes(sys.modules.get(name)).values()]:
        if type(value) is _CACHED and value.__module__ in names:
            value.cache_clear()


def _import_quietly(name: str, package: ModuleType) -> None:
    with contextlib.suppress(Exception):  # An item that needs it fails, and its error gets a note.
        importlib.import_module(name)


def _differences(module: ModuleType, notebooks: LocalModule) -> Iterator[_Difference]:
    own = constants(module)
    for path, value in notebooks.constants.items():
        if path in own:
            if own[path] != value:
                yield _Difference(path, repr(value), repr(own[path]))
        # A None that has become an object, or a dict that has grown, is most likely a cache.
        elif value is ... or (value is not None and path.isidentifier()):
            yield _Difference(
                path, repr(value), reprlib.repr(vars(module)[path]) if path in vars(module) else "not set"
            )


def _last_names_imported(module: Any) -> set[str]:
    try:
        code = module.__spec__.loader.get_code(module.__spec__.name)
    except Exception:  # Its reload will meet the same error.
        return set()
    imports = code_facts(code).imports if code else ()  # A compiled extension has no code.
    return {name.rpartition(".")[2] for name in imports}
