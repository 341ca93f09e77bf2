"""Sending that never makes the notebook wait."""

import contextlib
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable

from nbgpu._workers.channel import Frame

# Windows has no such flag, and macOS heeds it only when receiving.
_DONT_WAIT: int = getattr(socket, "MSG_DONTWAIT", 0) if sys.platform == "linux" else 0


class Outbox:
    """Writes in the calling thread what fits at once. A short-lived thread writes the rest."""

    def __init__(self, sock: socket.socket, on_error: Callable[[OSError], None]) -> None:
        self._socket = sock
        self._on_error = on_error
        self._lock = threading.Lock()
        self._frames: deque[Frame] = deque()
        self._writer: threading.Thread | None = None
        self._closed = False

    def send(self, message: object) -> None:
        frame = Frame(message)
        with self._lock:
            if self._closed:
                return
            try:
                self._frames.append(frame)
                if _DONT_WAIT and len(self._frames) == 1 and self._writer is None:
                    frame.write(self._socket, _DONT_WAIT)
                    self._frames.clear()
            except OSError:
                pass  # the writer waits for room, or meets the same error and deals with it
            finally:
                if self._frames and self._writer is None:
                    writer = threading.Thread(target=self._write_all, name="nbgpu-writer", daemon=True)
                    writer.start()
                    self._writer = writer

    def close(self) -> None:
        """Drop what is queued, and close the socket."""
        with self._lock:
            self._closed = True
            writer = self._writer
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the writer
        if writer is not None:
            writer.join()
        self._socket.close()

    def _write_all(self) -> None:
        with self._lock:
            if self._writer not in (None, threading.current_thread()):
                return  # `send` was interrupted while it started this thread, and has started another
            self._writer = threading.current_thread()
        try:
            while self._write_next():
                pass
        except OSError as error:
            with self._lock:
                self._closed = True
                self._frames.clear()
                self._writer = None
            if not isinstance(error, ConnectionError):
                self._on_error(error)

    def _write_next(self) -> bool:
        with self._lock:
            if not self._frames:
                self._writer = None
                return False
            frame = self._frames.popleft()
        frame.write(self._socket)
        return True
