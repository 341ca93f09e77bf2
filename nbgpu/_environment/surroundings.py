"""Puts a worker into the notebook's context, and back into it after an item has changed something."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from nbgpu._environment import torch_settings
from nbgpu._environment.context import Context, Filter, start_up_variables
from nbgpu._util.import_hooks import when_imported
from nbgpu._util.process import current_folder


class Surroundings:
    """Applies a `Context`. What the worker started with, and what setup cells change, wins over it."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._own_variables: dict[str, str | None] = dict(variables)
        self._context: Context | None = None  # most calls come with the same one as the last
        self._filters: list[Any] = []
        self._without: Collection[str] = ()
        self._own_path: list[str] = []
        self._own_folder: str | None = None
        self._own_settings: torch_settings.Settings = {}
        self._folder, self._path, self._environ = current_folder(), list(sys.path), dict(os.environ)
        self._at_start = self._folder, self._path, self._environ
        self._settings: torch_settings.Settings = {}
        self._defaults: torch_settings.Settings = {}
        self._log_levels: dict[str, int] = {}
        self._torch: ModuleType | None = None
        self._read_torch: Callable[[], object] = lambda: None
        self._as_entered: tuple[object, ...] = ()
        self._raw_environ: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]  # 50 times as quick
        when_imported("torch", self._adopt_torch)

    def enter(self, context: Context, without: Collection[str] = ()) -> None:
        """`without` names variables of the worker's own that are not to apply."""
        if context == self._context and warnings.filters == self._filters and without == self._without:
            return self.restore()
        self._context, self._without = None, without
        folder, path, environ = self._at_start
        self._folder = self._own_folder or context.folder or folder
        path = path if context.path is None else context.path
        self._path = [*(entry for entry in self._own_path if entry not in path), *path]
        notebooks = environ if context.environ is None else context.environ
        # A setup step that is replayed may be older than the start-up variables that this worker was given.
        start_up = {**dict.fromkeys(start_up_variables(notebooks)), **start_up_variables(environ)}
        own = {name: value for name, value in self._own_variables.items() if name not in without}
        variables = {**notebooks, **start_up, **own}
        self._environ = {name: value for name, value in variables.items() if value is not None}
        self._settings = {**context.torch, **self._own_settings}
        self._apply()
        sys.setrecursionlimit(max(context.recursion_limit, sys.getrecursionlimit()))
        self._set_logging(context)
        _set_filters(context.filters)
        self._context, self._filters = context, list(warnings.filters)

    def present(self) -> object:
        """A value that changes with all that `restore` undoes, and inside torch's `with` blocks."""
        modes = self._torch and torch_settings.modes(self._torch)
        return current_folder(), list(sys.path), dict(self._raw_environ), self._read_torch(), modes

    def restore(self) -> None:
        if (current_folder(), sys.path, self._raw_environ, self._read_torch()) != self._as_entered:
            self._apply()

    def keep_changes(self) -> None:
        """Make what has changed since `enter` the worker's own."""
        self._context = None
        for name in self._environ.keys() | os.environ.keys():
            if os.environ.get(name) != self._environ.get(name):
                self._own_variables[name] = os.environ.get(name)
        self._own_path = [entry for entry in sys.path if entry not in self._path] + self._own_path
        if current_folder() != self._as_entered[0]:
            self._own_folder = current_folder()
        if self._torch:
            expected = {**self._defaults, **self._settings}
            now = torch_settings.read(self._torch)
            self._own_settings |= {name: value for name, value in now.items() if value != expected.get(name)}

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
        self._as_entered = current_folder(), list(sys.path), dict(self._raw_environ), self._apply_torch()

    def _adopt_torch(self, torch: ModuleType) -> None:
        self._torch, self._defaults = torch, torch_settings.read(torch)
        self._as_entered = *self._as_entered[:3], self._apply_torch()

    def _apply_torch(self) -> object:
        if self._torch:
            torch_settings.write(self._torch, {**self._defaults, **self._settings})
            self._read_torch = torch_settings.quick_reader(self._torch)
        return self._read_torch()

    def _set_logging(self, context: Context) -> None:
        if context.log_levels != self._log_levels:
            for name, level in {**dict.fromkeys(self._log_levels, 0), **context.log_levels}.items():
                logging.getLogger(name).setLevel(level)
            self._log_levels = context.log_levels
        if logging.lastResort:  # The notebook's handlers cannot come along, so this one prints for them.
            logging.lastResort.setLevel(logging.NOTSET)
            logging.lastResort.setFormatter(logging.Formatter(*context.log_format or ()))
            if context.log_format is None:
                logging.root.removeHandler(logging.lastResort)
            elif not logging.root.handlers:  # or `logging.info` would add one with the default format
                logging.root.addHandler(logging.lastResort)


def _set_filters(filters: list[Filter]) -> None:
    """Replace the warning filters, leaving out those for a library that is not imported here."""
    warnings.resetwarnings()
    for action, text, module, name, place, line in filters:
        if category := getattr(sys.modules.get(module), "__dict__", {}).get(name):
            warnings.filters.append((action, text, category, place, line))  # type: ignore[attr-defined]
