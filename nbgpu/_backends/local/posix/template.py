"""The single-threaded process that starts workers and reports their exits."""

import contextlib
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.folder import remove_folder
from nbgpu._backends.local.posix import child, processes
from nbgpu._backends.local.posix.child import StartRequest
from nbgpu._backends.local.relay import could_not_start, describe_exit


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


class Template:
    """Serves `StartRequest`s from the `control` channel, and reaps the workers that end."""

    def __init__(self, control: Channel, folder: str, entry: str, preload: list[str]) -> None:
        self._control = control
        self._folder = folder
        self._entry = entry
        self._workers: dict[int, _WorkerSockets] = {}
        self._forks = sys.platform == "linux" and bool(preload) and child.preload(preload)
        self._signals = processes.Signals(signal.SIGCHLD, signal.SIGTERM)

    def serve(self, guard: int) -> None:
        processes.adopt_orphans()
        processes.die_with(guard, signal.SIGTERM)  # if the guard is killed, its work falls to this process
        with contextlib.suppress(EOFError):
            self._serve()
        processes.kill_children()
        remove_folder(self._folder)

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        poller.register(self._control.socket, select.POLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor != self._signals.fileno():
                    self._start(self._control.receive())
                elif signal.SIGTERM in self._signals.read():
                    return
                else:
                    self._reap()

    def _start(self, request: object) -> None:
        assert isinstance(request, StartRequest)
        ends = _WorkerSockets(request)
        template = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            ends.report_exit(f"{could_not_start(error)}; the machine is short of memory or processes")
            return
        if pid == 0:
            self._run_worker(request, ends, template)
        self._workers[pid] = ends

    def _run_worker(self, request: StartRequest, ends: _WorkerSockets, template: int) -> NoReturn:
        """In a new fork: let go of all that is the template's or another worker's, and become the worker."""
        try:
            os.setsid()
            processes.die_with(template)
            processes.adopt_orphans()  # so the template inherits them only when this worker ends
            for target, pipe in enumerate(request.outputs, start=1):
                os.dup2(pipe.number, target)
            ends.status.send(os.getpid())  # fails if the notebook has given this worker up
            self._signals.close()
            self._control.close()
            for inherited in (ends, *self._workers.values()):
                inherited.close()
            forked = self._forks and child.can_still_set(request.env)
            child.run(request, self._folder, self._entry, forked=forked)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """For each worker that has ended, kill what it had started, remove its files, and report its exit."""
        for pid in list(self._workers):
            if (code := processes.reap(pid, os.WNOHANG)) is not None:
                ends = self._workers.pop(pid)
                processes.signal_group(pid, signal.SIGKILL)
                processes.kill_children(spare=self._workers)
                remove_folder(os.path.join(self._folder, str(pid)))
                ends.report_exit(describe_exit(code))
