"""Passes one worker's events to its listener."""

import codecs
import signal
import threading
from collections.abc import Callable

from nbgpu._workers.board import Board
from nbgpu._workers.channel import Channel
from nbgpu._workers.interface import Exit, Listener, Ticket
from nbgpu._workers.notices import Failure, OutputWaiting, describe_error

TAIL = 16384
"""How much of a process's last output is kept."""

STREAMS = ("stdout", "stderr")

MESSAGES_BEFORE_OUTPUT = 64
"""Messages go first, as a worker lets its output pass before it sends. But so many end the output's wait."""


class Relay:
    """Decodes output, keeps its end, and turns a failure on the notebook's side into the worker's exit.

    The caller sees to it that only one thread at a time delivers.
    """

    def __init__(self, listener: Listener, board: Board, kill: Callable[[], None]) -> None:
        self._listener = listener
        self._board = board
        self._kill = kill
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS}
        self._tail = ""
        self._deaf = False
        self._cause: str | None = None

    def read_message(self, channel: Channel, read_output: Callable[[], object]) -> bool:
        """Relay one message, or return False if no more can come."""
        if self._deaf:
            return False
        try:
            message = channel.receive()
        except (EOFError, BlockingIOError):
            self._deaf = True
        except BaseException as error:
            self._deaf = True
            self.fail("read its message", error)
        else:
            if isinstance(message, OutputWaiting):
                read_output()
            elif isinstance(message, Failure):
                self._cause = self._cause or message.cause
            else:
                self._deliver(message)
        return not self._deaf

    def _deliver(self, message: object) -> None:
        try:
            self._listener.on_message(message)
        except BaseException as error:
            self.fail("handle its message", error)

    def output(self, stream: str, data: bytes, ticket: Ticket | None, final: bool = False) -> None:
        if text := self._decoders[stream].decode(data, final):
            self._tail = (self._tail + text)[-TAIL:]
            try:
                self._listener.on_output(stream, text, ticket)
            except BaseException as error:
                self.fail("handle its output", error)

    def fail(self, action: str, error: BaseException) -> None:
        cause = f"was stopped, as the notebook could not {action}: {describe_error(error)}"
        self._cause = self._cause or cause
        self._kill()

    def exit(self, cause: str, more_output: str = "") -> None:
        ticket = self._board.ticket
        for stream in STREAMS:
            self.output(stream, b"", ticket, final=True)
        output = (more_output + self._tail)[-TAIL:]
        self._listener.on_exit(Exit(self._cause or cause, ticket, self._board.journal(), output))


class Stillborn:
    """A worker for which no process could be started."""

    pid = None
    ticket = None

    def __init__(self, listener: Listener, exit: Exit) -> None:
        threading.Thread(target=listener.on_exit, args=(exit,), name="nbgpu-worker", daemon=True).start()

    def send(self, message: object) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def kill(self) -> None:
        pass


def describe_exit(code: int) -> str:
    """Put a `returncode` into words."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
