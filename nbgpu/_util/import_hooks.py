"""Runs a callback when the user imports a library, without importing that library first.

`when_imported` puts `_Finder` at the front of `sys.meta_path`. For a module that is waited for, it wraps the
real loader in a `_Loader`, which runs the module and then the callbacks. The module and its spec end up with
the real loader, as if there had been no hook.
"""

import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbgpu._util import errors

Callback = Callable[[ModuleType], None]

_waiting: dict[str, list[Callback]] = {}
_lock = threading.Lock()


def when_imported(name: str, callback: Callback) -> Callable[[], None]:
    """Call `callback(module)` once: now if the module is imported, else right after its import.

    Returns a function that cancels the callback.
    """

    def cancel() -> None:
        with _lock:
            if callback in _waiting.get(name, ()):
                _waiting[name].remove(callback)

    with _lock:
        if sys.modules.get(name) is None:
            _waiting.setdefault(name, []).append(callback)
            if _finder not in sys.meta_path:
                sys.meta_path.insert(0, _finder)
            return cancel
    # Unlike a look into sys.modules, this waits for an import that another thread has begun.
    callback(importlib.import_module(name))
    return cancel


def _run_callbacks(name: str, module: ModuleType) -> None:
    with _lock:
        callbacks = _waiting.pop(name, [])
    for callback in callbacks:
        try:
            callback(module)
        except Exception as error:  # The user's import must not fail for nbgpu's sake.
            warnings.warn(f"nbgpu could not adapt {name}: {error!r}", errors.Warning, stacklevel=1)


class _Finder:
    """Has the other finders find a module that is waited for, and wraps the loader in its spec."""

    def __init__(self) -> None:
        self._asking = threading.local()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another hook of this kind may ask all the finders in its turn, this one included.
        if fullname not in _waiting or getattr(self._asking, fullname, False):
            return None
        setattr(self._asking, fullname, True)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(fullname, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            delattr(self._asking, fullname)


class _Loader:
    """Wraps a spec's loader. It puts the real one back, has it run the module, and runs the callbacks."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        # `importlib.util.find_spec` hands this object to code that only wants to look at the module.
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec) if self._loader else None

    def exec_module(self, module: ModuleType) -> None:
        spec = self._spec
        spec.loader = module.__loader__ = self._loader
        if self._loader is None:  # A namespace package gets its loader as its module is made.
            vars(module).update(vars(importlib.util.module_from_spec(spec)))
        else:
            self._loader.exec_module(module)
        _run_callbacks(spec.name, sys.modules.get(spec.name, module))  # A module may replace itself.


_finder = _Finder()
