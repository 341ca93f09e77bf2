"""The notebook's end of a worker's channel."""

import contextlib
import select
import socket
import sys

from nbgpu._workers.channel import Channel
from nbgpu._workers.windows import system

assert sys.platform == "win32"

_LAST_BYTES_PATIENCE = 0.25


class Connection(Channel):
    """Keeps a copy of the worker's end. If a crash closed the last, TCP would drop unread messages."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        ours, self.theirs = map(cleanup.enter_context, system.socket_pair())
        self._ended, self._alive = map(cleanup.enter_context, system.socket_pair())
        super().__init__(ours)

    def wait(self) -> None:
        select.select([self.socket, self._ended], [], [])

    def ready(self) -> bool:
        """Whether a message has begun to arrive, or the worker is gone."""
        return bool(select.select([self.socket, self._ended], [], [], 0)[0])

    def end(self) -> None:
        """The worker is gone: let `receive` read what it left, and then raise EOFError."""
        # The shutdown is not enough. It can wait for ever behind a send that the worker died in.
        with contextlib.suppress(OSError):
            self.theirs.shutdown(socket.SHUT_WR)
        self._alive.close()

    def release(self) -> None:
        """Close all but our own end. This wakes a writer that waits for room."""
        self.theirs.close()
        self._ended.close()

    def _read_into(self, buffer: memoryview) -> int:
        self.wait()
        if not select.select([self.socket], [], [], _LAST_BYTES_PATIENCE)[0]:
            return 0
        return super()._read_into(buffer)
