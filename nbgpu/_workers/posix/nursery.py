"""The notebook's hold on the guard and the template."""

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence

from nbgpu._descriptor import Descriptor
from nbgpu._workers import boot
from nbgpu._workers.folder import remove_folder
from nbgpu._workers.interface import Exit, Listener, Worker
from nbgpu._workers.notices import could_not_start
from nbgpu._workers.outbox import Outbox
from nbgpu._workers.posix.private import pipe, socket_pair
from nbgpu._workers.posix.request import Request
from nbgpu._workers.posix.worker import LocalWorker
from nbgpu._workers.relay import TAIL, describe_exit

_PATIENCE = 5.0


class Nursery:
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
                boot.command("nbgpu._workers.posix.guard:main", *arguments),
                env=env,
                stdin=their_lifeline.number,
                stdout=their_log.number,
                stderr=their_log.number,
                pass_fds=[their_control.number],
                start_new_session=True,  # out of reach of the signals that Jupyter sends the notebook
            )
            self._outbox = Outbox(control, self._on_send_error)
            threading.Thread(target=self._watch, name="nbgpu-launcher", daemon=True).start()
            cleanup.pop_all()

    @property
    def alive(self) -> bool:
        return self._cause is None

    def start(self, listener: Listener, env: Mapping[str, str]) -> Worker:
        return LocalWorker(listener, env, self._folder, self._submit, self._explain_loss)

    def close(self) -> None:
        self._stop("was stopped")
        self._ended.wait(_PATIENCE)

    def _submit(self, request: Request) -> Callable[[], object]:
        """Send a request, and return what to call once it has arrived.

        Until then its sockets stay open here, as macOS may discard one that exists only in a message.
        """
        key = object()
        self._in_flight[key] = request.status, request.channel
        if not self.alive:
            self._in_flight.clear()
        self._outbox.send(request)
        return lambda: self._in_flight.pop(key, None)

    def _stop(self, cause: str) -> None:
        self._cause = self._cause or cause
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def _on_send_error(self, error: OSError) -> None:
        self._stop(could_not_start(error))

    def _explain_loss(self) -> Exit:
        """Say why the template will never report on a worker."""
        self._ended.wait(_PATIENCE)
        self._stop("was lost: its launcher stopped answering")
        assert self._cause is not None
        return Exit(self._cause, output=self._output.decode(errors="replace"))

    def _watch(self) -> None:
        with self._log:
            while data := self._log.read(TAIL):
                self._output = (self._output + data)[-TAIL:]
        code = self._guard.wait()
        self._stop(f"was lost: its launcher {describe_exit(128 - code if code > 128 else code)}")
        self._outbox.close()
        self._in_flight.clear()
        self._lifeline.close()
        remove_folder(self._folder)  # in case the guard could not
        self._ended.set()
