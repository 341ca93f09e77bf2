"""Gives a worker's loggers the notebook's levels, and sends their records to the notebook's handlers."""

import contextlib
import io
import logging
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._environment import to_notebook
from nbgpu._environment.settings.notebook_logging import Loggers, LoggerState
from nbgpu._util.log_handlers import is_console, logger_name

placeholders: dict[str, list[logging.Handler]] = {}
"""By logger, what stands for the notebook's handlers. If the item removes them, those get no more records."""


class WorkerLogging:
    """Routes each record. A handler here is passed over where one in the notebook does its job."""

    def __init__(self, is_in_notebook: Callable[[str], bool]) -> None:
        self._is_in_notebook = is_in_notebook  # whether the notebook has imported the module of a name
        self._packed = b""
        self._notebooks = Loggers()
        self._levels: dict[str, int] = {}  # those of the notebook's that have been set
        self._own_levels: set[str] = set()  # the loggers whose level a setup cell has changed
        self._own_handlers: list[logging.Handler] = []  # those that setup cells have left on the root
        self._made_by: weakref.WeakKeyDictionary[logging.Handler, str] = weakref.WeakKeyDictionary()
        self._made_by.update(dict.fromkeys(_handlers(), "nbgpu"))  # by the imports before its start
        self._pid = os.getpid()
        self._call_handlers = logging.Logger.callHandlers
        # A handler would miss the records of the loggers that do not propagate.
        logging.Logger.callHandlers = lambda logger, record: self._route(logger, record)  # type: ignore[method-assign, assignment]

    def enter(self, packed: bytes) -> None:
        if packed != self._packed:
            before, self._packed, self._notebooks = self._notebooks, packed, pickle.loads(packed)
            if self._notebooks.disabled_up_to != before.disabled_up_to:
                logging.disable(self._notebooks.disabled_up_to)
            self._set_levels()
            if self._notebooks.states.get("") != before.states.get(""):
                self._drop_default_handler()
            self._set_last_resort()

    def keep_changes(self) -> None:
        self._own_handlers = list(logging.root.handlers)
        self._own_levels |= {
            name for name, level in self._levels.items() if logging.getLogger(name).level != level
        }

    @contextlib.contextmanager
    def importing(self, module: str) -> Iterator[None]:
        """Note the handlers that a module makes as it is imported, and set the levels of its loggers."""
        before, count = _handlers(), len(logging.root.manager.loggerDict)
        yield
        for handler in _handlers() - before:
            self._made_by[handler] = module
        if self._is_in_notebook(module):  # The notebook's levels are later than any that the module sets.
            for name, level in self._levels.items():
                if name.partition(".")[0] == module.partition(".")[0] and name not in self._own_levels:
                    _set_level(name, level)
        if len(logging.root.manager.loggerDict) != count:
            self._set_levels()

    def _set_levels(self) -> None:
        """Set the levels that are new. A library may not expect its logger to exist before it makes it."""
        existing = logging.root.manager.loggerDict
        wanted = {
            name: state.level
            for name, state in self._notebooks.states.items()
            if (state.level or not name)
            and (not state.is_librarys or isinstance(existing.get(name), logging.Logger))
        }
        for name in self._levels.keys() - wanted.keys() - self._own_levels:
            del self._levels[name]
            _set_level(name, logging.NOTSET)
        for name in wanted.keys() - self._own_levels:
            if self._levels.get(name) != wanted[name]:
                self._levels[name] = wanted[name]
                _set_level(name, wanted[name])

    def _drop_default_handler(self) -> None:
        """Remove what an item's `logging.info` has added to the root, once the notebook sets that up."""
        for handler in set(logging.root.handlers) - {*self._own_handlers, *self._made_by}:
            if type(handler) is logging.StreamHandler and is_console(handler):
                logging.root.removeHandler(handler)

    def _set_last_resort(self) -> None:
        """Have `logging.lastResort` print the records that reach no handler, here or in the notebook."""
        if logging.lastResort:
            logging.lastResort.setLevel(logging.NOTSET)
            logging.lastResort.setFormatter(logging.Formatter(*self._notebooks.format or ()))
            root = self._notebooks.states.get("")
            if not (root and root.has_handlers):
                logging.root.removeHandler(logging.lastResort)
            elif not logging.root.handlers:  # or `logging.info` would add one, unlike in the notebook
                logging.root.addHandler(logging.lastResort)

    def _route(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        there = self._way_in_notebook(logger)
        here = [handler for each in _way(logger) for handler in each.handlers]
        is_wanted = any(state.has_users_handlers for state in there.values()) or (
            there and all(isinstance(handler, logging.NullHandler) for handler in here)
        )
        # A forked child, such as a loader's, must not write to the worker's channel.
        if not (is_wanted and os.getpid() == self._pid and to_notebook.log(record, list(there))):
            return self._call_handlers(logger, record)
        for handler in here:
            if record.levelno >= handler.level and not self._has_counterpart(handler, list(there.values())):
                handler.handle(record)

    def _way_in_notebook(self, logger: logging.Logger) -> dict[str, LoggerState]:
        """The notebook's loggers with handlers that a record of this logger reaches."""
        existing, found = logging.root.manager.loggerDict, {}
        name = logger_name(logger)
        if name and existing.get(name) is not logger:  # It was made by hand, and has no parents.
            return {}
        while True:
            state = self._notebooks.states.get(name)
            is_removed = (
                name in placeholders and placeholders[name][0] not in logging.getLogger(name).handlers
            )
            if state and state.has_handlers and not is_removed:
                found[name] = state
            goes_on = getattr(existing.get(name), "propagate", True)
            if state:  # The user may have told a library's logger to propagate.
                goes_on = state.propagates and (goes_on or state.is_librarys)
            if not (name and goes_on):
                return found
            name = name.rpartition(".")[0]

    def _has_counterpart(self, handler: logging.Handler, there: list[LoggerState]) -> bool:
        if handler is logging.lastResort:
            return True
        if isinstance(getattr(handler, "stream", None), io.StringIO):  # The item may read it.
            return False
        if (module := self._made_by.get(handler)) and self._is_in_notebook(module):
            return True
        if isinstance(handler, logging.FileHandler):
            return any(handler.baseFilename in state.files for state in there)
        return is_console(handler) and any(state.prints for state in there)


def _way(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _handlers() -> set[logging.Handler]:
    references: list[Any] = logging._handlerList  # type: ignore[attr-defined]
    return {handler for reference in list(references) if (handler := reference()) is not None}


def _set_level(name: str, level: int) -> None:
    if (logger := logging.getLogger(name)).level != level:  # Setting it empties the cache of every logger.
        logger.setLevel(level)
