"""What surrounds the notebook's code, besides its globals: folder, variables, settings and modules."""

import functools
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbgpu import _devices as devices
from nbgpu._environment import versions
from nbgpu._environment.modules import user_modules
from nbgpu._environment.settings import notebook_logging, notebook_settings
from nbgpu._util.process import current_folder

_START_UP_PREFIXES = (*devices.START_UP, "PYTORCH_", "OMP_", "MKL_", "NBGPU_START")

Filter = tuple[str, Any, str, str, Any, int]
"""One of `warnings.filters`, with its category as a module and a name."""


@dataclass
class Context:
    """The notebook's settings. Where `folder`, `path` or `environ` is None, a worker keeps its own."""

    folder: str | None
    path: list[str] | None
    environ: dict[str, str] | None
    settings: notebook_settings.Captured
    modules: dict[str, user_modules.LocalModule]
    reloads: dict[str, int]
    versions: dict[str, str]  # of the packages that the workers should have too
    packages: str  # the top-level names of all that is imported, each between spaces
    loggers: bytes  # as `notebook_logging.capture` gives them
    filters: list[Filter]
    recursion_limit: int

    def has_imported(self, module: str) -> bool:
        """Whether the notebook has imported it. All parts of a library count as soon as one is."""
        package = module.partition(".")[0]
        return module in self.modules if package in self.modules else f" {package} " in self.packages


def snapshot() -> Context:
    local, reloads = user_modules.snapshot()
    return Context(
        folder=current_folder(),
        path=[entry for entry in sys.path if isinstance(entry, str)],
        environ=dict(os.environ),
        settings=notebook_settings.capture(),
        modules=local,
        reloads=reloads,
        versions=versions.imported(),
        packages=_packages(len(sys.modules)),
        loggers=notebook_logging.capture(),
        recursion_limit=sys.getrecursionlimit(),
        filters=[
            (action, text, kind.__module__, kind.__name__, place, line)
            for action, text, kind, place, line in _filters_in_force()
            if isinstance(kind, type)
        ],
    )


def _filters_in_force() -> Any:
    """A free-threaded Python keeps the filters of a `catch_warnings` block apart from `warnings.filters`."""
    if getattr(sys.flags, "context_aware_warnings", False):
        return warnings._get_filters()  # type: ignore[attr-defined]
    return warnings.filters


def for_replay(context: Context) -> Context:
    """The context of a setup step, which new workers run with the modules and packages that they find."""
    local = {name: module._replace(source=None) for name, module in context.modules.items()}
    return replace(context, modules=local, versions={})


def start_up_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that act only when a process starts."""
    names = [name for name in environ if name.startswith(_START_UP_PREFIXES) and name != devices.READ_ANEW]
    return {name: environ[name] for name in names if (name, environ[name]) != devices.SET_BY_TORCH}


@functools.lru_cache(maxsize=1)
def _packages(module_count: int) -> str:
    return f" {' '.join(name for name in list(sys.modules) if '.' not in name)} "
