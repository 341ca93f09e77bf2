"""The process that cleans up when the notebook is gone, however it went."""

import os
import select
import signal
import socket
import traceback
from typing import NoReturn

from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.folder import remove_folder
from nbgpu._backends.local.posix.processes import (
    Signals,
    adopt_orphans,
    die_with,
    kill_children,
    open_pidfd,
    reap,
)
from nbgpu._backends.local.posix.template import Template
from nbgpu._files import recovery

_LIFELINE = 0  # standard input: it becomes readable when the notebook closes it or dies
_PARENT_CHECK_MS = 1000


def main(notebook: int, control: int, folder: str, entry: str, preload: list[str]) -> NoReturn:
    """Fork the template, wait for it or the notebook to end, and then kill all descendants.

    If the notebook is killed during a loop, the files that later passes have changed are put back.
    It exits as a shell would report the template's end: with its code, or with 128 plus its signal.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # workers inherit this, until they set their own handler
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    adopt_orphans()
    signals = Signals(signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP)
    guard = os.getpid()
    template = os.fork()
    if template == 0:
        signals.close()
        _run_template(guard, control, folder, entry, preload)
    os.close(control)
    try:
        code = _wait(notebook, template, signals)
    finally:
        kill_children()
        remove_folder(folder)
        recovery.recover(notebook, os.path.dirname(folder))
    os._exit(code if code >= 0 else 128 - code)


def _run_template(guard: int, control: int, folder: str, entry: str, preload: list[str]) -> NoReturn:
    try:
        die_with(guard)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _LIFELINE)
        os.set_inheritable(control, False)
        Template(Channel(socket.socket(fileno=control)), folder, entry, preload).serve(guard)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait(notebook: int, template: int, signals: Signals) -> int:
    """Wait for a reason to end. Return the template's exit code, minus a signal's number, or else 0."""
    poller = select.poll()
    poller.register(_LIFELINE, select.POLLIN)
    poller.register(signals, select.POLLIN)
    # A fork of the notebook that C code made can hold the lifeline open, so watch the process as well.
    timeout = _PARENT_CHECK_MS if (watched := open_pidfd(notebook)) is None else None
    if watched is not None:
        poller.register(watched, select.POLLIN)
    while os.getppid() == notebook:
        for descriptor, _ in poller.poll(timeout):
            if descriptor != signals.fileno():
                return 0
            if fatal := signals.read() - {signal.SIGCHLD}:
                return -fatal.pop()
            if (code := reap(template, os.WNOHANG)) is not None:
                return code
    return 0
