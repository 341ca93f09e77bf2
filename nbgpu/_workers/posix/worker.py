"""One worker, as the notebook sees it."""

import contextlib
import mmap
import os
import select
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Mapping

from nbgpu._descriptor import Descriptor
from nbgpu._workers import board
from nbgpu._workers.channel import Channel
from nbgpu._workers.interface import Exit, Listener, Ticket
from nbgpu._workers.outbox import Outbox
from nbgpu._workers.posix.private import pipe, socket_pair
from nbgpu._workers.posix.processes import signal_group
from nbgpu._workers.posix.request import Request
from nbgpu._workers.relay import MESSAGES_BEFORE_OUTPUT, STREAMS, Relay

_PIPE_CAPACITY = 16 * mmap.PAGESIZE


class LocalWorker:
    """One thread reads all that comes from the worker, which keeps its events in order."""

    def __init__(
        self,
        listener: Listener,
        env: Mapping[str, str],
        folder: str,
        submit: Callable[[Request], Callable[[], object]],
        explain_loss: Callable[[], Exit],
    ) -> None:
        self.pid: int | None = None
        self._explain_loss = explain_loss
        self._killed = False
        self._gone = False
        self._poller = select.poll()
        with contextlib.ExitStack() as cleanup:
            status, their_status = socket_pair(cleanup)
            connection, their_connection = socket_pair(cleanup)
            pipes, outputs = zip(*(pipe(cleanup) for _ in STREAMS), strict=True)
            gauges = tuple(Descriptor(os.dup(end.fileno())) for end in pipes)
            memory = _anonymous_file(folder, board.SIZE)
            self._board = board.Board(mmap.mmap(memory.number, board.SIZE))
            self._pipes = {end.fileno(): (stream, end) for stream, end in zip(STREAMS, pipes, strict=True)}
            for number in self._pipes:
                os.set_blocking(number, False)
                self._poller.register(number, select.POLLIN)
            self._status = Channel(status)
            self._channel = Channel(connection)
            self._relay = Relay(listener, self._board, self.kill)
            self._outbox = Outbox(connection, self._on_send_error)
            request = Request(dict(env), their_status, their_connection, memory, outputs, gauges)
            self._release_request = submit(request)
            threading.Thread(target=self._watch, name="nbgpu-worker", daemon=True).start()
            cleanup.pop_all()

    @property
    def ticket(self) -> Ticket | None:
        with contextlib.suppress(AttributeError):  # the board goes with the worker
            return self._board.ticket
        return None

    def send(self, message: object) -> None:
        self._outbox.send(message)

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._killed = True
        if self.pid is None:
            # The template may be importing for a long while yet. This ends the wait for it.
            with contextlib.suppress(OSError):
                self._status.socket.shutdown(socket.SHUT_RDWR)
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid is not None and not self._gone:
            signal_group(self.pid, number)

    def _on_send_error(self, error: OSError) -> None:
        if self._gone:
            return  # the error follows from the exit, and must not pass for its cause
        with contextlib.suppress(AttributeError):
            self._relay.fail("send it a message", error)

    def _watch(self) -> None:
        try:
            exit = self._follow()
        except EOFError:
            self._signal(signal.SIGKILL)
            exit = Exit("was killed while it started") if self._killed else self._explain_loss()
        self._gone = True
        self._read_remains()
        self._outbox.close()
        self._status.close()
        for _, end in self._pipes.values():
            end.close()
        relay = self._relay
        del self._relay, self._board  # they hold a descriptor and the listener
        relay.exit(exit.cause, exit.output)

    def _follow(self) -> Exit:
        """Relay events until the template reports the exit. Raise EOFError if it never will."""
        try:
            report = self._status.receive()
        finally:
            self._release_request()
        if isinstance(report, int):
            self.pid = report
            if self._killed:
                self.kill()
            self._relay_events()
            report = self._status.receive()
        return Exit(str(report))

    def _relay_events(self) -> None:
        channel, status = self._channel.socket.fileno(), self._status.socket.fileno()
        self._poller.register(channel, select.POLLIN)
        self._poller.register(status, select.POLLIN)
        overtaken = 0
        while status not in (ready := dict(self._poller.poll())):
            if channel in ready and overtaken < MESSAGES_BEFORE_OUTPUT:
                overtaken += len(ready) > 1
                if not self._read_message():
                    self._poller.unregister(channel)
            else:
                overtaken = 0
                self._read_output()

    def _read_remains(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.socket.setblocking(False)
        while self._read_message():
            pass
        self._read_output()

    def _read_message(self) -> bool:
        return self._relay.read_message(self._channel, self._read_output)

    def _read_output(self) -> None:
        for number, _ in self._poller.poll(0):
            if number in self._pipes:
                stream, end = self._pipes[number]
                # The worker keeps its ticket until its output is read, so this is the moment to look.
                ticket = self._board.ticket
                data = end.read(_PIPE_CAPACITY)
                if data:
                    self._relay.output(stream, data, ticket)
                elif data is not None:
                    self._poller.unregister(number)
        self._board.count_output_round()


def _anonymous_file(folder: str, size: int) -> Descriptor:
    if hasattr(os, "memfd_create"):
        memory = Descriptor(os.memfd_create("nbgpu-board"))
    else:
        with tempfile.TemporaryFile(dir=folder) as file:
            memory = Descriptor(os.dup(file.fileno()))
    os.ftruncate(memory.number, size)
    return memory
