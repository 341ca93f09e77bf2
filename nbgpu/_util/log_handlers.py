"""Tells the log handlers that only print from those that do something else with a record."""

import logging
import sys


def console_stream(handler: logging.Handler) -> str | None:
    """The name of the standard stream that a plain handler prints to, or None for any other handler."""
    if type(handler).emit is logging.StreamHandler.emit:
        stream = getattr(handler, "stream", None)
        for name in ("stdout", "stderr"):
            if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
                return name
    return None


def is_console(handler: logging.Handler) -> bool:
    return console_stream(handler) is not None


def logger_name(logger: logging.Logger) -> str:
    """The name for which `logging.getLogger` gives it. The root's is empty."""
    return "" if logger is logging.root else logger.name
