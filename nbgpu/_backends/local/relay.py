"""The notebook's side of a local worker, as far as it is the same on every system.

A system's own `LocalWorker` waits for the socket and the pipes, and gives what is ready to a `Relay`, which
calls the worker's `Listener`.
"""

import codecs
import contextlib
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

from nbgpu._backends.interface import Exit, Listener
from nbgpu._backends.local.channel import Channel, Sender
from nbgpu._backends.local.shared_status import SharedStatus
from nbgpu._protocol.messages import ItemId
from nbgpu._util.errors import type_and_text

TAIL = 16384
"""How much of a process's last output is kept."""

STREAMS = ("stdout", "stderr")

MESSAGES_BEFORE_OUTPUT = 64
"""How many messages in a row may be read while output is waiting.

Messages go first, since a worker sends one only after its earlier output was read. The limit keeps a flood
of messages from starving the output.
"""


@dataclass(frozen=True)
class ExitCause:
    """A worker's message to its relay: why it is about to exit, where its exit code would say too little."""

    cause: str


@dataclass(frozen=True)
class OutputWaiting:
    """A worker's message to its relay: read the pipes now, as their text precedes the next message."""


def describe_error(error: BaseException) -> str:
    text = type_and_text(error)
    if "Too many open files" in text and "ulimit" not in text:
        text += "; raise `ulimit -n`, or use fewer workers"
    return text


def could_not_start(error: BaseException) -> str:
    return f"could not start: {describe_error(error)}"


class Relay:
    """Passes one worker's messages, output and exit to its listener.

    If the notebook cannot read or handle something, the relay kills the worker, and gives that as the cause
    of its exit. Its owner sees to it that only one thread at a time uses it.
    """

    def __init__(self, listener: Listener, shared_status: SharedStatus, kill: Callable[[], None]) -> None:
        self._listener = listener
        self._shared_status = shared_status
        self._kill = kill
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS}
        self._tail = ""
        self._is_closed = False
        self._cause: str | None = None

    def read_message(self, channel: Channel, read_output: Callable[[], object]) -> bool:
        """Relay one message, or return False if no more can come."""
        if self._is_closed:
            return False
        try:
            message = channel.receive()
        except (EOFError, BlockingIOError):
            self._is_closed = True
        except BaseException as error:
            self._is_closed = True
            self.fail("read its message", error)
        else:
            if isinstance(message, OutputWaiting):
                read_output()
            elif isinstance(message, ExitCause):
                self._cause = self._cause or message.cause
            else:
                self._deliver(message)
        return not self._is_closed

    def _deliver(self, message: object) -> None:
        try:
            self._listener.on_message(message)
        except BaseException as error:
            self.fail("handle its message", error)

    def output(self, stream: str, data: bytes, item_id: ItemId | None, final: bool = False) -> None:
        """Relay bytes from a pipe as text. A character that is cut off waits for its rest, unless `final`."""
        if text := self._decoders[stream].decode(data, final):
            self._tail = (self._tail + text)[-TAIL:]
            try:
                self._listener.on_output(stream, text, item_id)
            except BaseException as error:
                self.fail("handle its output", error)

    def fail(self, action: str, error: BaseException) -> None:
        """Kill the worker because the notebook could not do `action`, such as "read its message"."""
        cause = f"was stopped, as the notebook could not {action}: {describe_error(error)}"
        self._cause = self._cause or cause
        self._kill()

    def exit(self, cause: str, more_output: str = "") -> None:
        """Tell the listener of the worker's end, with its journal and its last output."""
        item_id = self._shared_status.item_id
        for stream in STREAMS:
            self.output(stream, b"", item_id, final=True)
        output = (more_output + self._tail)[-TAIL:]
        self._listener.on_exit(Exit(self._cause or cause, item_id, self._shared_status.journal(), output))


class RelayedWorker:
    """The part of the notebook's side of a local worker that is the same on every system."""

    _relay: Relay
    _sender: Sender
    _shared_status: SharedStatus
    _has_exited = False

    @property
    def item_id(self) -> ItemId | None:
        with contextlib.suppress(AttributeError):  # the shared status goes with the worker
            return self._shared_status.item_id
        return None

    def send(self, message: object) -> None:
        self._sender.send(message)

    def _on_send_error(self, error: OSError) -> None:
        if not self._has_exited:  # otherwise the error follows from the exit, and must not pass for its cause
            with contextlib.suppress(AttributeError):
                self._relay.fail("send it a message", error)

    def _report_exit(self, cause: str, more_output: str = "") -> None:
        relay = self._relay
        del self._relay, self._shared_status  # they hold a descriptor and the listener
        relay.exit(cause, more_output)


class FailedWorker:
    """A worker for which no process could be started."""

    pid = None
    item_id = None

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
