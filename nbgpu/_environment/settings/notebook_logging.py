"""Describes the notebook's loggers: their levels, and where their records go."""

import logging
import pickle
import sys
from typing import NamedTuple

from nbgpu._environment.settings.adapter import ADAPTERS
from nbgpu._util.installed import is_installed
from nbgpu._util.log_handlers import is_console


class LoggerState(NamedTuple):
    level: int
    propagates: bool
    is_librarys: bool
    has_handlers: bool
    has_users_handlers: bool  # others than a library gives its own loggers
    prints: bool
    files: frozenset[str]


class Loggers(NamedTuple):
    """The notebook's loggers that are not as a new one is. The root's name is ""."""

    states: dict[str, LoggerState] = {}
    format: tuple[str, str | None] | None = None  # of the root's handler
    disabled_up_to: int = logging.NOTSET


_last: tuple[object, bytes] = None, b""


def capture() -> bytes:
    """The pickle of the notebook's `Loggers`, which few calls find changed."""
    global _last
    manager = logging.root.manager
    found = [
        (name, logger, logger.level, logger.propagate, list(logger.handlers))
        for name, logger in [("", logging.root), *list(manager.loggerDict.items())]
        if isinstance(logger, logging.Logger)
        and (logger.level or logger.handlers or not logger.propagate or not name)
    ]
    key, last = (found, form := _format(), manager.disable, id(sys.stderr)), _last
    if key != last[0]:
        states = {name: _state(name, logger) for name, logger, _, _, _ in found}
        last = _last = key, pickle.dumps(Loggers(states, form, manager.disable))
    return last[1]


def _state(name: str, logger: logging.Logger) -> LoggerState:
    package = name.partition(".")[0]
    is_librarys = package in sys.modules and is_installed(sys.modules[package])
    handlers = [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
    usual = [each for each in handlers if is_console(each) or type(each).__module__.startswith(f"{package}.")]
    return LoggerState(
        level=logging.NOTSET if package in ADAPTERS and name in ADAPTERS[package].loggers else logger.level,
        propagates=logger.propagate,
        is_librarys=is_librarys,
        has_handlers=bool(handlers),
        has_users_handlers=len(handlers) > (len(usual) if is_librarys else 0),
        prints=any(map(is_console, handlers)),
        files=frozenset(each.baseFilename for each in handlers if isinstance(each, logging.FileHandler)),
    )


def _format() -> tuple[str, str | None] | None:
    for handler in logging.root.handlers:
        formatter = handler.formatter
        if type(formatter) is logging.Formatter and type(formatter._style) is logging.PercentStyle:
            return formatter._style._fmt, formatter.datefmt
    return None
