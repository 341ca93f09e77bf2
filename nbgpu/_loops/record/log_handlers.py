"""Finds the log handlers that a pass adds and leaves, as a `get_logger()` inside a fold does.

In the plain loop such a handler gets the records of all later passes, and of later cells. So it is taken off
the worker's logger, and the notebook makes its like. Meanwhile a pass finds *placeholders* for the notebook's
handlers, so that it can tell whether there are any, and can remove them.
"""

import logging
import sys
from typing import Any

from nbgpu._environment.settings import worker_logging
from nbgpu._files import library_files
from nbgpu._files.accesses import StandIn
from nbgpu._loops.records import HandlerChange, NewHandler
from nbgpu._util.log_handlers import console_stream, logger_name

_add_handler = logging.Logger.addHandler


class LogHandlers:
    """Follows one pass at a time.

    `files` has, for each of the notebook's loggers with handlers, their files.
    """

    def __init__(self, files: dict[str, frozenset[str]]) -> None:
        self._placeholders: dict[str, list[logging.Handler]] = {
            name: [logging.FileHandler(path, delay=True) for path in sorted(paths)] or [logging.NullHandler()]
            for name, paths in files.items()
        }
        self._added: list[tuple[logging.Logger, logging.Handler]] = []

        def add_handler(logger: logging.Logger, handler: logging.Handler) -> None:
            if library_files.is_users(sys._getframe(1)):
                self._added.append((logger, handler))
            _add_handler(logger, handler)

        self.stand_in: StandIn = logging.Logger, "addHandler", add_handler

    def begin(self) -> None:
        for name, placeholders in self._placeholders.items():
            logging.getLogger(name).handlers += placeholders
        worker_logging.placeholders = self._placeholders

    def own_loggers(self) -> list[str]:
        """The loggers on which the pass has a handler of its own now, for more than the screen."""
        return [
            logger_name(logger)
            for logger, handler in self._added
            if handler in logger.handlers and not console_stream(handler)
        ]

    def end(self) -> list[HandlerChange]:
        """Leave the loggers as the pass found them. Gives what it has done to those that write to more than
        the screen."""
        worker_logging.placeholders, added, self._added = {}, self._added, []
        if not (added or self._placeholders):
            return []
        left: dict[logging.Logger, list[logging.Handler]] = {}
        for logger, handler in added:
            if handler in logger.handlers:
                left.setdefault(logger, []).append(handler)
        cleared = set()
        for name, placeholders in self._placeholders.items():
            logger = logging.getLogger(name)
            cleared |= {logger} if set(logger.handlers).isdisjoint(placeholders) else set()
            logger.handlers = [each for each in logger.handlers if each not in placeholders]
        changes = []
        for logger in {*left, *cleared}:
            handlers, name = left.get(logger, []), logger_name(logger)
            if logger in cleared or not all(map(console_stream, handlers)):
                new = list(map(_described, handlers))
                changes.append((name, logger in cleared, logger.level, logger.propagate, new))
                for handler in handlers:
                    logger.removeHandler(handler)
                    handler.close()
        return changes


def _described(handler: Any) -> NewHandler | None:
    """What the notebook needs to make its like. None unless it is a plain one."""
    place = handler.baseFilename if type(handler) is logging.FileHandler else console_stream(handler)
    formatter = handler.formatter
    if place is None or handler.filters or type(formatter) not in (logging.Formatter, type(None)):
        return None
    return place, getattr(handler, "encoding", None), handler.level, formatter
