"""The notebook's side: starts the guard, asks the template for workers, and reads what they send."""

import contextlib
import io
import mmap
import os
import select
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

from nbgpu._backends.interface import Exit, Listener, Worker
from nbgpu._backends.local import boot, shared_status
from nbgpu._backends.local.channel import Channel, Sender
from nbgpu._backends.local.folder import remove_folder
from nbgpu._backends.local.import_log import Imports
from nbgpu._backends.local.posix.child import StartRequest
from nbgpu._backends.local.posix.processes import signal_group
from nbgpu._backends.local.relay import (
    MESSAGES_BEFORE_OUTPUT,
    STREAMS,
    TAIL,
    Relay,
    RelayedWorker,
    could_not_start,
    describe_exit,
)
from nbgpu._util.memory_files import has_memory_files, memory_file
from nbgpu._util.process import Descriptor

_TIMEOUT = 5.0
_PIPE_CAPACITY = 16 * mmap.PAGESIZE
# A fork of the notebook must not hold these sockets and pipes: its copies would keep workers alive.
_ends: "weakref.WeakSet[socket.socket | io.FileIO]" = weakref.WeakSet()


class Spawner:
    """Starts a guard and its template, and asks that for workers.

    It holds the *lifeline*, a socket whose other end is the guard's standard input. When the lifeline closes,
    by `close` or by the notebook's death, the guard kills everything.
    """

    def __init__(self, env: Mapping[str, str], entry: str, preload: Sequence[str], folder: str) -> None:
        self._folder = folder
        self._output = b""
        self._cause: str | None = None
        self._ended = threading.Event()
        self._in_flight: dict[object, tuple[Descriptor, ...]] = {}
        with contextlib.ExitStack() as cleanup:
            control, their_control = socket_pair(cleanup)
            self._lifeline, their_lifeline = socket_pair(cleanup)
            self._log, their_log = pipe(cleanup)
            arguments = os.getpid(), their_control.number, folder, entry, list(preload)
            self._guard = subprocess.Popen(
                boot.command("nbgpu._backends.local.posix.guard:main", *arguments),
                env=env,
                stdin=their_lifeline.number,
                stdout=their_log.number,
                stderr=their_log.number,
                pass_fds=[their_control.number],
                start_new_session=True,  # out of reach of the signals that Jupyter sends the notebook
            )
            self._sender = Sender(control, lambda error: self._stop(could_not_start(error)))
            threading.Thread(target=self._watch, name="nbgpu-launcher", daemon=True).start()
            cleanup.pop_all()

    @property
    def alive(self) -> bool:
        return self._cause is None

    def start(self, listener: Listener, env: Mapping[str, str], *, with_imports: bool) -> Worker:
        return LocalWorker(listener, env, with_imports, self._folder, self._submit, self._explain_loss)

    def send_imports(self, imports: Imports | None) -> None:
        """Tell the template of the notebook's imports, as a `Follower` is told."""
        self._sender.send(imports)

    def close(self) -> None:
        self._stop("was stopped")
        self._ended.wait(_TIMEOUT)

    def _submit(self, request: StartRequest) -> Callable[[], object]:
        """Send a request, and return what to call once it has arrived.

        Until then its sockets stay open here, as macOS may discard one that exists only in a message.
        """
        key = object()
        self._in_flight[key] = request.status, request.channel
        if not self.alive:
            self._in_flight.clear()
        self._sender.send(request)
        return lambda: self._in_flight.pop(key, None)

    def _stop(self, cause: str) -> None:
        self._cause = self._cause or cause
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def _explain_loss(self) -> Exit:
        """Say why the template will never report on a worker."""
        self._ended.wait(_TIMEOUT)
        self._stop("was lost: its launcher stopped answering")
        assert self._cause is not None
        return Exit(self._cause, output=self._output.decode(errors="replace"))

    def _watch(self) -> None:
        """Keep the end of what the guard and the template print, and clean up when they have ended."""
        with self._log:
            while data := self._log.read(TAIL):
                self._output = (self._output + data)[-TAIL:]
        code = self._guard.wait()
        self._stop(f"was lost: its launcher {describe_exit(128 - code if code > 128 else code)}")
        self._sender.close()
        self._in_flight.clear()
        self._lifeline.close()
        remove_folder(self._folder)  # in case the guard could not
        self._ended.set()


class LocalWorker(RelayedWorker):
    """The notebook's side of one worker. One thread reads all that it sends, which keeps the order."""

    def __init__(
        self,
        listener: Listener,
        env: Mapping[str, str],
        with_imports: bool,
        folder: str,
        submit: Callable[[StartRequest], Callable[[], object]],
        explain_loss: Callable[[], Exit],
    ) -> None:
        self.pid: int | None = None
        self._explain_loss = explain_loss
        self._killed = False
        self._poller = select.poll()
        with contextlib.ExitStack() as cleanup:
            status, their_status = socket_pair(cleanup)
            connection, their_connection = socket_pair(cleanup)
            pipes, outputs = zip(*(pipe(cleanup) for _ in STREAMS), strict=True)
            read_ends = tuple(Descriptor(os.dup(end.fileno())) for end in pipes)
            memory = _anonymous_file(folder, shared_status.SIZE)
            self._shared_status = shared_status.SharedStatus(mmap.mmap(memory.number, shared_status.SIZE))
            self._pipes = {end.fileno(): (stream, end) for stream, end in zip(STREAMS, pipes, strict=True)}
            for number in self._pipes:
                os.set_blocking(number, False)
                self._poller.register(number, select.POLLIN)
            self._status = Channel(status)
            self._channel = Channel(connection)
            self._relay = Relay(listener, self._shared_status, self.kill)
            self._sender = Sender(connection, self._on_send_error)
            request = StartRequest(
                dict(env), their_status, their_connection, memory, outputs, read_ends, with_imports
            )
            self._release_request = submit(request)
            threading.Thread(target=self._watch, name="nbgpu-worker", daemon=True).start()
            cleanup.pop_all()

    def interrupt(self) -> None:
        with contextlib.suppress(AttributeError):  # It has ended, and its memory has been let go.
            self._shared_status.count_interrupt()
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._killed = True
        if self.pid is None:
            # The template may be importing for a long while yet. This ends the wait for it.
            with contextlib.suppress(OSError):
                self._status.socket.shutdown(socket.SHUT_RDWR)
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid is not None and not self._has_exited:
            signal_group(self.pid, number)

    def _watch(self) -> None:
        try:
            exit = self._follow()
        except EOFError:
            self._signal(signal.SIGKILL)
            exit = Exit("was killed while it started") if self._killed else self._explain_loss()
        self._has_exited = True
        self._read_remains()
        self._sender.close()
        self._status.close()
        for _, end in self._pipes.values():
            end.close()
        self._report_exit(exit.cause, exit.output)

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
        """Relay messages and output until the status socket has news, which is the worker's exit."""
        channel, status = self._channel.socket.fileno(), self._status.socket.fileno()
        self._poller.register(channel, select.POLLIN)
        self._poller.register(status, select.POLLIN)
        overtaken = 0
        while status not in (ready := dict(self._poller.poll())):
            if channel in ready and overtaken < MESSAGES_BEFORE_OUTPUT:
                overtaken += len(ready) > 1
                if not self._relay.read_message(self._channel, self._read_output):
                    self._poller.unregister(channel)
            else:
                overtaken = 0
                self._read_output()

    def _read_remains(self) -> None:
        """Relay what a dead worker has left in its socket and its pipes."""
        with contextlib.suppress(OSError):
            self._channel.socket.setblocking(False)
        while self._relay.read_message(self._channel, self._read_output):
            pass
        self._read_output()

    def _read_output(self) -> None:
        for number, _ in self._poller.poll(0):
            if number in self._pipes:
                stream, end = self._pipes[number]
                # The worker keeps its item id until its output is read, so this is the moment to look.
                item_id = self._shared_status.item_id
                data = end.read(_PIPE_CAPACITY)
                if data:
                    self._relay.output(stream, data, item_id)
                elif data is not None:
                    self._poller.unregister(number)
        self._shared_status.count_output_round()


def _anonymous_file(folder: str, size: int) -> Descriptor:
    if has_memory_files():
        return memory_file("nbgpu-status", size)
    with tempfile.TemporaryFile(dir=folder) as file:
        memory = Descriptor(os.dup(file.fileno()))
    os.ftruncate(memory.number, size)
    return memory


def socket_pair(cleanup: contextlib.ExitStack) -> tuple[socket.socket, Descriptor]:
    """Our end, which `cleanup` closes, and the end for another process."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    _ends.add(ours)
    return cleanup.enter_context(ours), Descriptor(theirs.detach())


def pipe(cleanup: contextlib.ExitStack) -> tuple[io.FileIO, Descriptor]:
    """The end that we read, which `cleanup` closes, and the end for another process."""
    number, theirs = os.pipe()
    ours = io.FileIO(number)
    _ends.add(ours)
    return cleanup.enter_context(ours), Descriptor(theirs)


def _close_all() -> None:
    for end in list(_ends):
        with contextlib.suppress(OSError):
            end.close()


os.register_at_fork(after_in_child=_close_all)
