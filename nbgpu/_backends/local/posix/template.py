"""The single-threaded process that starts workers and reports their exits."""

import contextlib
import os
import select
import signal
import socket
import sys
from time import monotonic
from typing import NamedTuple

from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.folder import remove_folder
from nbgpu._backends.local.import_log import Imports
from nbgpu._backends.local.posix import child, processes
from nbgpu._backends.local.posix.child import StartRequest
from nbgpu._backends.local.posix.importers import Importers
from nbgpu._backends.local.relay import could_not_start, describe_exit

_WAIT_FOR_IMPORTS = 10.0  # seconds


class _WorkerSockets:
    """The two sockets of a worker that the template holds on to."""

    def __init__(self, request: StartRequest) -> None:
        self.status = Channel(socket.socket(fileno=os.dup(request.status.number)))
        self._channel = socket.socket(fileno=os.dup(request.channel.number))

    def report_exit(self, cause: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # ends a half-sent message, whoever holds a copy
        with contextlib.suppress(OSError):
            self.status.send(cause)
        self.close()

    def close(self) -> None:
        self.status.close()
        self._channel.close()


class _Waiting(NamedTuple):
    """A request for a worker that is to have imports which are still being made."""

    request: StartRequest
    since: float


class Template:
    """Serves `StartRequest`s and `Imports` from the `control` channel, and reaps the workers that end."""

    def __init__(self, control: Channel, folder: str, entry: str, preload: list[str]) -> None:
        self._control = control
        self._home = child.Home(os.getpid(), folder, entry)
        self._workers: dict[int, _WorkerSockets] = {}
        self._waiting: list[_Waiting] = []
        self._forks = sys.platform == "linux" and bool(preload) and child.preload(preload)
        self._can_adopt = False
        self._importers = Importers(self._home, self._leave)
        self._signals = processes.Signals(signal.SIGCHLD, signal.SIGTERM)

    def serve(self, guard: int) -> None:
        self._can_adopt = processes.adopt_orphans()
        processes.die_with(guard, signal.SIGTERM)  # if the guard is killed, its work falls to this process
        with contextlib.suppress(EOFError):
            while self._serve_next():
                while self._waiting and not self._seconds_to_wait():
                    self._start(self._waiting.pop(0).request)
        processes.kill_children()
        remove_folder(self._home.folder)

    def _serve_next(self) -> bool:
        """Wait for one thing to happen, and see to it. Say whether to go on."""
        candidate, poller = self._importers.candidate, select.poll()
        poller.register(self._signals, select.POLLIN)
        poller.register(self._control.socket, select.POLLIN)
        if candidate is not None:
            poller.register(candidate.channel.socket, select.POLLIN)
        ready = dict(poller.poll(1000 * self._seconds_to_wait() if self._waiting else None))
        if self._signals.fileno() in ready:
            if signal.SIGTERM in self._signals.read():
                return False
            self._reap()
        elif self._control.socket.fileno() in ready:
            self._take(self._control.receive())
        elif ready:
            self._importers.hear_candidate()
            self._kill_strays()
        return True

    def _take(self, message: object) -> None:
        if isinstance(message, StartRequest):
            if message.with_imports:
                self._waiting.append(_Waiting(message, monotonic()))
            else:
                self._start(message)
        elif not isinstance(message, Imports):
            self._importers.start_over()
            self._kill_strays()
        elif self._forks and self._can_adopt:
            self._importers.add(message)

    def _seconds_to_wait(self) -> float:
        """How long the oldest request may still wait for imports. They may hang, or it may not need them."""
        if (candidate := self._importers.candidate) is None:
            return 0
        return max(min(self._waiting[0].since, candidate.since) + _WAIT_FOR_IMPORTS - monotonic(), 0)

    def _start(self, request: StartRequest) -> None:
        ends = _WorkerSockets(request)
        forked = self._forks and child.can_still_set(request.env)
        try:
            pid = (forked and request.with_imports and self._importers.fork(request)) or os.fork()
        except OSError as error:
            ends.report_exit(f"{could_not_start(error)}; the machine is short of memory or processes")
            return self._kill_strays()
        if pid == 0:
            ends.close()
            self._leave()
            child.run(request, self._home, forked=forked)
        self._workers[pid] = ends

    def _leave(self) -> None:
        """In a new fork: let go of all that is the template's or a worker's."""
        self._signals.close()
        self._control.close()
        self._importers.close()
        self._waiting.clear()
        for inherited in self._workers.values():
            inherited.close()

    def _reap(self) -> None:
        """For each worker that has ended, kill what it had started, remove its files, and report its exit."""
        for pid in list(self._workers):
            if (code := processes.reap(pid, os.WNOHANG)) is not None:
                ends = self._workers.pop(pid)
                processes.signal_group(pid, signal.SIGKILL)
                self._kill_strays()
                remove_folder(os.path.join(self._home.folder, str(pid)))
                ends.report_exit(describe_exit(code))
        if ended := [pid for pid in self._importers.pids if processes.reap(pid, os.WNOHANG) is not None]:
            for pid in ended:
                self._importers.note_exit(pid)
            self._kill_strays()

    def _kill_strays(self) -> None:
        processes.kill_children(spare=[*self._workers, *self._importers.pids])
