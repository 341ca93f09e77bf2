"""The single-threaded process that starts workers and reports their exits."""

import contextlib
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from nbgpu._workers.channel import Channel
from nbgpu._workers.folder import remove_folder
from nbgpu._workers.notices import could_not_start
from nbgpu._workers.posix import child, forking
from nbgpu._workers.posix.processes import Signals, adopt_orphans, die_with, kill_children, reap, signal_group
from nbgpu._workers.posix.request import Request
from nbgpu._workers.relay import describe_exit


class _Ends:
    """The two sockets of a worker that the template holds on to."""

    def __init__(self, request: Request) -> None:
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
    def __init__(self, control: Channel, folder: str, entry: str, preload: list[str]) -> None:
        self._control = control
        self._folder = folder
        self._entry = entry
        self._workers: dict[int, _Ends] = {}
        self._forks = sys.platform == "linux" and bool(preload) and forking.preload(preload)
        self._signals = Signals(signal.SIGCHLD, signal.SIGTERM)

    def serve(self, guard: int) -> None:
        adopt_orphans()
        die_with(guard, signal.SIGTERM)  # if the guard is killed, its work falls to this process
        with contextlib.suppress(EOFError):
            self._serve()
        kill_children()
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
        assert isinstance(request, Request)
        ends = _Ends(request)
        template = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            ends.report_exit(f"{could_not_start(error)}; the machine is short of memory or processes")
            return
        if pid == 0:
            self._be_worker(request, ends, template)
        self._workers[pid] = ends

    def _be_worker(self, request: Request, ends: _Ends, template: int) -> NoReturn:
        try:
            os.setsid()
            die_with(template)
            adopt_orphans()  # so the template inherits them only when this worker ends
            child.redirect_output(request)
            ends.status.send(os.getpid())  # fails if the notebook has given this worker up
            self._signals.close()
            self._control.close()
            for inherited in (ends, *self._workers.values()):
                inherited.close()
            forked = self._forks and forking.can_adopt(request.env)
            (child.run_forked if forked else child.run_fresh)(request, self._folder, self._entry)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._workers):
            if (code := reap(pid, os.WNOHANG)) is not None:
                ends = self._workers.pop(pid)
                signal_group(pid, signal.SIGKILL)
                kill_children(spare=self._workers)
                remove_folder(os.path.join(self._folder, str(pid)))
                ends.report_exit(describe_exit(code))
