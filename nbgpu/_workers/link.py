"""A worker's side of its connection to the notebook."""

import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from nbgpu._workers import stdio
from nbgpu._workers.board import Board
from nbgpu._workers.channel import Channel, OutOfDescriptors
from nbgpu._workers.notices import Failure, OutputWaiting, could_not_start

_DRAIN_PATIENCE = 5.0


class Link:
    """What a worker's entry function is given.

    All workers of a launcher share `folder`. Its subfolder that is named after a worker's pid goes when
    that worker ends.
    """

    def __init__(self, channel: Channel, board: Board, folder: str, output_unread: Callable[[], bool]):
        self.folder = folder
        self.board = board
        self._channel = channel
        self._output_unread = output_unread

    def receive(self) -> object:
        """Wait for a message. Raise EOFError when the notebook is gone."""
        try:
            return self._channel.receive()
        except OutOfDescriptors as error:
            self.send(Failure(f"ran out of file descriptors: {error.strerror}"))
            raise

    def send(self, message: object) -> None:
        """Block until the message is written, behind what was printed so far. Any thread may call this."""
        self._let_output_pass()
        self._channel.send(message)

    def drain_output(self) -> None:
        """Have what was printed so far delivered under the current ticket, and before any later message."""
        stdio.flush()
        self._let_output_pass()

    def _let_output_pass(self) -> None:
        if self._output_unread() and not self._wait_for_reader():
            self._channel.send(OutputWaiting())

    def _wait_for_reader(self) -> bool:
        # A child that prints without pause never leaves the pipes empty. Then it is enough that the
        # notebook has made one whole round, which the one under way now may not be.
        enough = self.board.output_rounds + 2
        deadline = time.monotonic() + _DRAIN_PATIENCE
        pause = 1e-5
        while self._output_unread() and self.board.output_rounds < enough:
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
    module, _, name = entry.partition(":")
    try:
        function: Callable[[Link], object] = getattr(importlib.import_module(module), name)
    except Exception as error:
        link.send(Failure(could_not_start(error)))
        raise
    return function
