"""A worker's side of its connection to the notebook.

Messages and printed text travel apart, but must be shown in the order in which they were made, and text must
be credited to the item that printed it. So before a worker sends a message or begins another item, it waits
until the notebook has emptied its pipes.
"""

import contextlib
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from nbgpu._backends.local import stdio
from nbgpu._backends.local.channel import Channel, OutOfDescriptors
from nbgpu._backends.local.relay import ExitCause, OutputWaiting, could_not_start
from nbgpu._backends.local.shared_status import SharedStatus

_DRAIN_TIMEOUT = 5.0


class Link:
    """A worker's channel, shared status and folder, as its entry function is given them.

    All workers of a launcher share `folder`. Its subfolder that is named after a worker's pid goes when that
    worker ends. `output_unread` says whether anything is in the worker's pipes.
    """

    def __init__(
        self, channel: Channel, shared_status: SharedStatus, folder: str, output_unread: Callable[[], bool]
    ):
        self.folder = folder
        self.shared_status = shared_status
        self._channel = channel
        self._output_unread = output_unread

    def receive(self) -> object:
        """Wait for a message. Raise EOFError when the notebook is gone."""
        try:
            return self._channel.receive()
        except OutOfDescriptors as error:
            self.send(ExitCause(f"ran out of file descriptors: {error.strerror}"))
            raise

    def send(self, message: object) -> None:
        """Block until the message is written, behind what was printed so far. Any thread may call this."""
        self._wait_for_output()
        self._channel.send(message)

    def drain_output(self) -> None:
        """Have what was printed so far delivered under the current item, and before any later message."""
        stdio.flush()
        self._wait_for_output()

    def _wait_for_output(self) -> None:
        if self._output_unread() and not self._wait_for_reader():
            self._channel.send(OutputWaiting())

    def _wait_for_reader(self) -> bool:
        """Wait until the notebook has read what is in the pipes. False if that takes too long."""
        # A child that prints without pause never leaves the pipes empty. Then it is enough that the
        # notebook has made one whole round, which the one under way now may not be.
        enough = self.shared_status.output_rounds + 2
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        pause = 1e-5
        while self._output_unread() and self.shared_status.output_rounds < enough:
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.5, 0.01)
        return True


def run_entry(entry: str, link: Link) -> NoReturn:
    """Call "module:function" with the link, and end the process without waiting for its threads."""
    code = 1
    try:
        stdio.prepare()
        _load(entry, link)(link)
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        with contextlib.suppress(BaseException):
            stdio.flush()
        os._exit(code)


def _load(entry: str, link: Link) -> Callable[[Link], object]:
    try:
        function: Callable[[Link], object] = pkgutil.resolve_name(entry)
    except Exception as error:
        link.send(ExitCause(could_not_start(error)))
        raise
    return function
