"""What surrounds the notebook's code, besides its globals: folder, variables, settings and modules."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbgpu import _devices as devices
from nbgpu._environment import modules, torch_settings, versions
from nbgpu._util.installed import is_installed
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
    torch: torch_settings.Settings
    modules: dict[str, modules.LocalModule]
    reloads: dict[str, int]
    versions: dict[str, str]  # of the packages that the workers should have too
    log_levels: dict[str, int]
    log_format: tuple[str, str | None] | None
    filters: list[Filter]
    recursion_limit: int


def snapshot() -> Context:
    local, reloads = modules.snapshot()
    torch = sys.modules.get("torch")
    return Context(
        folder=current_folder(),
        path=[entry for entry in sys.path if isinstance(entry, str)],
        environ=dict(os.environ),
        torch=torch_settings.for_workers(torch) if hasattr(torch, "compile") else {},
        modules=local,
        reloads=reloads,
        versions=versions.imported(),
        log_levels=_log_levels(),
        log_format=_log_format(),
        recursion_limit=sys.getrecursionlimit(),
        filters=[
            (action, text, kind.__module__, kind.__name__, place, line)
            for action, text, kind, place, line in warnings.filters
            if isinstance(kind, type)
        ],
    )


def for_replay(context: Context) -> Context:
    """The context of a setup step, which new workers run with the modules and packages that they find."""
    local = {name: module._replace(source=None) for name, module in context.modules.items()}
    return replace(context, modules=local, versions={})


def start_up_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that act only when a process starts."""
    names = [name for name in environ if name.startswith(_START_UP_PREFIXES) and name != devices.READ_ANEW]
    return {name: environ[name] for name in names if (name, environ[name]) != devices.SET_BY_TORCH}


def _log_levels() -> dict[str, int]:
    """The levels of the user's loggers. Libraries set up their own, which they may not expect to exist."""
    levels = {"": logging.root.level}
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if level := getattr(logger, "level", 0):
            package = sys.modules.get(name.partition(".")[0])
            if package is None or not is_installed(package):
                levels[name] = level
    return levels


def _log_format() -> tuple[str, str | None] | None:
    for handler in logging.root.handlers:
        formatter = handler.formatter
        if type(formatter) is logging.Formatter and type(formatter._style) is logging.PercentStyle:
            return formatter._style._fmt, formatter.datefmt
    return None
