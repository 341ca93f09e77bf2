"""Sends a worker's log records to the notebook."""

import logging
import sys
from types import FrameType

from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.link import Link
from nbgpu._protocol.logged import Logged


def send_record(link: Link, record: logging.LogRecord, loggers: list[str]) -> bool:
    """Send a record to the handlers of the notebook's loggers of these names. Say whether that worked."""
    if _is_sending():
        return False
    try:
        message = Logged.of(record, link.shared_status.item_id, loggers)
    except Exception:  # A handler here will report the faulty call, as `logging` does.
        return False
    link.drain_output()
    link.send(message)
    return True


def _is_sending() -> bool:
    """Whether a finalizer or a signal handler logs while this thread holds the channel's lock."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Channel.send.__code__:
        frame = frame.f_back
    return frame is not None
