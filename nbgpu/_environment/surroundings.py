"""Puts a worker into the notebook's context, and back into it after an item has changed something."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from nbgpu import _devices as devices
from nbgpu._devices import identity
from nbgpu._environment.context import Context, Filter, start_up_variables
from nbgpu._environment.import_watch import watch_imports
from nbgpu._environment.settings.worker_logging import WorkerLogging
from nbgpu._environment.settings.worker_settings import Origins, WorkerSettings
from nbgpu._util.process import current_folder


class Surroundings:
    """Applies a `Context`. What the worker started with, and what setup cells change, wins over it."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._own_variables: dict[str, str | None] = dict(variables)
        # Even a worker that has no neighbour shares its GPU with the notebook.
        self._defaults = devices.NO_PREALLOCATION if identity.own and identity.own.gpu is not None else {}
        self._context: Context | None = None  # most calls come with the same one as the last
        self._latest: Context | None = None
        self._filters: list[Any] = []
        self._without: Collection[str] = ()
        self._own_path: list[str] = []
        self._own_folder: str | None = None
        self._folder, self._path, self._environ = current_folder(), list(sys.path), dict(os.environ)
        self._at_start = self._folder, self._path, self._environ
        self._as_entered: tuple[object, ...] = ()
        self._raw_environ: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]  # 50 times as quick
        self._settings = WorkerSettings(Origins(self._is_in_notebook, self._is_own_variable))
        self._logging = WorkerLogging(self._is_in_notebook)
        watch_imports(self._importing)

    def enter(self, context: Context, without: Collection[str] = ()) -> None:
        """Apply the notebook's context. `without` names variables of the worker's own to leave out."""
        if context == self._context and warnings.filters == self._filters and without == self._without:
            self._restore_process()
            return self._settings.enter(context.settings)
        self._context, self._latest, self._without = None, context, without
        folder, path, environ = self._at_start
        self._folder = self._own_folder or context.folder or folder
        path = path if context.path is None else context.path
        self._path = [*(entry for entry in self._own_path if entry not in path), *path]
        notebooks = environ if context.environ is None else context.environ
        # A setup step that is replayed may be older than the start-up variables that this worker was given.
        start_up = {**dict.fromkeys(start_up_variables(notebooks)), **start_up_variables(environ)}
        own = {name: value for name, value in self._own_variables.items() if name not in without}
        variables = {**self._defaults, **notebooks, **start_up, **own}
        self._environ = {name: value for name, value in variables.items() if value is not None}
        self._apply()
        self._settings.enter(context.settings)
        sys.setrecursionlimit(max(context.recursion_limit, sys.getrecursionlimit()))
        self._logging.enter(context.loggers)
        _set_filters(context.filters)
        self._context, self._filters = context, list(warnings.filters)

    def present(self) -> object:
        """A value that changes with all that `restore` undoes, and inside the libraries' `with` blocks."""
        return current_folder(), list(sys.path), dict(self._raw_environ), self._settings.changes()

    def restore(self) -> None:
        self._restore_process()
        self._settings.restore()

    def keep_changes(self) -> None:
        """Make what has changed since `enter` the worker's own."""
        self._context = None
        for name in self._environ.keys() | os.environ.keys():
            if os.environ.get(name) != self._environ.get(name):
                self._own_variables[name] = os.environ.get(name)
        self._own_path = [entry for entry in sys.path if entry not in self._path] + self._own_path
        if current_folder() != self._as_entered[0]:
            self._own_folder = current_folder()
        self._settings.keep_changes()
        self._logging.keep_changes()

    def replace_own(self, variables: dict[str, str], follow: Callable[[], None]) -> None:
        """Give some of the worker's own variables other values. `follow` has the libraries take them."""
        self._own_variables |= variables
        self._environ = self._environ | variables
        self._apply()
        self._settings.change_defaults(follow)

    def _restore_process(self) -> None:
        if (current_folder(), sys.path, self._raw_environ) != self._as_entered:
            self._apply()

    def _apply(self) -> None:
        if self._folder and current_folder() != self._folder:
            with contextlib.suppress(OSError):  # a setup step may be older than its folder's removal
                os.chdir(self._folder)
        if sys.path != self._path:
            sys.path[:] = self._path
            importlib.invalidate_caches()
        if (now := dict(os.environ)) != self._environ:
            for name in now.keys() - self._environ.keys():
                del os.environ[name]
            os.environ |= {name: value for name, value in self._environ.items() if now.get(name) != value}
        self._as_entered = current_folder(), list(sys.path), dict(self._raw_environ)

    def _is_own_variable(self, name: str) -> bool:
        if self._latest is None or self._latest.environ is None:  # The notebook's do not come along.
            return name in os.environ
        return name in self._own_variables or os.environ.get(name) != self._environ.get(name)

    def _is_in_notebook(self, module: str) -> bool:
        return self._latest is not None and self._latest.has_imported(module)

    @contextlib.contextmanager
    def _importing(self, module: str) -> Iterator[None]:
        with self._settings.importing(module), self._logging.importing(module):
            yield


def _set_filters(filters: list[Filter]) -> None:
    """Replace the warning filters, leaving out those for a library that is not imported here."""
    warnings.resetwarnings()
    for action, text, module, name, place, line in filters:
        if category := getattr(sys.modules.get(module), "__dict__", {}).get(name):
            warnings.filters.append((action, text, category, place, line))  # type: ignore[attr-defined]
