"""Gives the notebook's loggers the handlers that a pass has left on its worker's."""

import logging
import sys

from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._loops.records import NewHandler, Record
from nbgpu._util.log_handlers import is_console

_ADVICE = "Add the handler before the loop, or remove it at the end of each pass."


def files_by_logger() -> dict[str, frozenset[str]]:
    """For each of the notebook's loggers that has a handler for a file, those files.

    The root's name is "".
    """
    loggers = [("", logging.root), *list(logging.root.manager.loggerDict.items())]
    found = {name: getattr(logger, "handlers", ()) for name, logger in loggers}
    files = {
        name: frozenset(each.baseFilename for each in handlers if isinstance(each, logging.FileHandler))
        for name, handlers in found.items()
        if handlers
    }
    return {name: paths for name, paths in files.items() if paths}


class HandlersOfRound:
    """The loggers that the passes of one round have changed. Its workers do not know of that."""

    def __init__(self, *, needs_workers: bool) -> None:
        self._changed: set[str] = set()
        self._needs_workers = needs_workers

    def check(self, record: Record | None) -> None:
        """Raise if the plain loop's pass would have found other handlers, or if one cannot come home."""
        changes = record.get("log_handlers", []) if record else []
        if self._changed and record and not changes:
            raise Conflict("an earlier pass has added a log handler", (), Remedy.ADAPT)
        for name, is_cleared, _, _, handlers in changes:
            reason = f"a pass leaves a handler on the logger `{name or 'root'}`"
            if name in self._changed and not is_cleared:
                raise Conflict(
                    reason, (), Remedy.ADAPT if self._needs_workers else Remedy.RETRY, advice=_ADVICE
                )
            if None in handlers and not self._needs_workers:
                raise Conflict(reason, (), Remedy.PLAIN_PASS, advice=_ADVICE)

    def apply(self, record: Record) -> None:
        """Change the loggers as a pass has, once its own records have been handed over."""
        for name, is_cleared, level, propagates, handlers in record.get("log_handlers", ()):
            logger = logging.getLogger(name)
            for handler in list(logger.handlers) if is_cleared else ():
                logger.removeHandler(handler)
                if not is_console(handler):
                    handler.close()
            logger.setLevel(level)
            logger.propagate = propagates
            for each in filter(None, handlers):
                logger.addHandler(_made(each))
            self._changed.add(name)


def _made(description: NewHandler) -> logging.Handler:
    place, encoding, level, formatter = description
    handler: logging.Handler
    if place in ("stdout", "stderr"):
        handler = logging.StreamHandler(getattr(sys, place))
    else:
        handler = logging.FileHandler(place, encoding=encoding, delay=True)
    handler.setLevel(level)
    handler.setFormatter(formatter)
    return handler
