"""Gives a worker's log record to the notebook's handlers. A handler that fails is reported, and no more."""

import logging
import traceback
from collections.abc import Iterable

from nbgpu._util.log_handlers import console_stream


def handlers_for(record: logging.LogRecord, loggers: Iterable[str]) -> list[logging.Handler]:
    """The handlers of these loggers that take the record's level, unless its own logger drops it."""
    own = logging.root if record.name == "root" else logging.root.manager.loggerDict.get(record.name)
    try:
        if isinstance(own, logging.Logger) and (own.disabled or not own.filter(record)):
            return []
    except Exception:
        traceback.print_exc()
    found = [handler for name in loggers for handler in logging.getLogger(name).handlers]
    return [handler for handler in found if record.levelno >= handler.level]


def as_printed(record: logging.LogRecord, handler: logging.Handler) -> tuple[str, str] | None:
    """The stream and the text that a console handler would print, if it would."""
    try:
        if not (passed := handler.filter(record)):
            return None
        text = handler.format(passed if isinstance(passed, logging.LogRecord) else record)
        return console_stream(handler) or "stderr", text + getattr(handler, "terminator", "\n")
    except Exception:
        return "stderr", f"--- Logging error ---\n{traceback.format_exc()}"


def hand_over(record: logging.LogRecord, handlers: Iterable[logging.Handler]) -> None:
    for handler in handlers:
        try:
            handler.handle(record)
        except Exception:
            handler.handleError(record)
