"""The single-threaded process that starts workers and reports their exits."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import traceback
from typing import NoReturn

from nbgpu._workers.channel import Channel
from nbgpu._workers.folder import remove_folder
from nbgpu._workers.notices import could_not_start
from nbgpu._workers.posix import child
from nbgpu._workers.posix.processes import Signals, adopt_orphans, die_with, kill_children, signal_group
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
        self._forks = sys.platform == "linux" and bool(preload) and _preload(preload)
        self._signals = Signals(signal.SIGCHLD)

    def serve(self) -> None:
        adopt_orphans()
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        poller.register(self._control.socket, select.POLLIN)
        with contextlib.suppress(EOFError):
            while True:
                for descriptor, _ in poller.poll():
                    if descriptor == self._signals.fileno():
                        self._reap()
                    else:
                        self._start(self._control.receive())
        kill_children()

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
            for inherited in (self._signals, self._control, ends, *self._workers.values()):
                inherited.close()
            (child.run_forked if self._forks else child.run_fresh)(request, self._folder, self._entry)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        self._signals.read()
        for worker in list(self._workers):
            pid, status = os.waitpid(worker, os.WNOHANG)
            if pid:
                ends = self._workers.pop(pid)
                signal_group(pid, signal.SIGKILL)
                kill_children(spare=self._workers)
                remove_folder(os.path.join(self._folder, str(pid)))
                ends.report_exit(describe_exit(os.waitstatus_to_exitcode(status)))


def _preload(modules: list[str]) -> bool:
    """Import the modules, and say whether this process is still safe to fork.

    OpenBLAS's threads do no harm: it ends them before a fork, and starts new ones when it needs them.
    """
    gc.disable()  # imports make little garbage, and looking for it takes a tenth of their time
    for name in modules:
        with contextlib.suppress(Exception):  # a worker that needs the module will meet the error itself
            importlib.import_module(name)
    gc.freeze()  # or each worker's collector would touch, and so copy, every page
    gc.enable()
    return threading.active_count() == 1
