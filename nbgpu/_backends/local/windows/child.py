"""The first steps of a worker process."""

import _winapi
import ctypes
import json
import mmap
import os
import signal
import socket
import sys
import threading
from typing import NamedTuple, NoReturn

from nbgpu._backends.local import shared_status
from nbgpu._backends.local.channel import Channel
from nbgpu._backends.local.link import Link, run_entry
from nbgpu._backends.local.windows import system

assert sys.platform == "win32"

_NO_ERROR_DIALOGS = 0x8003


class StartInfo(NamedTuple):
    """What the notebook writes to a worker's standard input, where no other process can see it."""

    connection: str  # from `socket.share`, in hexadecimal
    shared_status: str  # the name of the shared memory
    interrupt: int  # an event
    read_ends: list[int]  # the read ends of the output pipes, only to ask how much is unread


def main(folder: str, entry: str) -> NoReturn:
    """Make the worker's `Link` from the `StartInfo`, and run the entry function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.WinDLL("kernel32").SetErrorMode(_NO_ERROR_DIALOGS)
    # This also waits until the process is in its job, and fails if the notebook died before that.
    info = StartInfo(*json.loads(sys.stdin.buffer.readline()))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    connection = socket.fromshare(bytes.fromhex(info.connection))
    connection.set_inheritable(False)
    shared = shared_status.SharedStatus(mmap.mmap(-1, shared_status.SIZE, info.shared_status))
    threading.Thread(target=_pass_on_interrupts, args=(info.interrupt,), daemon=True).start()
    run_entry(entry, Link(Channel(connection), shared, folder, lambda: any(map(_has_data, info.read_ends))))


def _has_data(pipe: int) -> bool:
    try:
        return system.unread(pipe) > 0
    except BrokenPipeError:  # an item closed the stream
        return False


def _pass_on_interrupts(event: int) -> None:
    """Press Ctrl-C on the hidden console, which only this worker and its children share."""
    system.call("SetConsoleCtrlHandler", None, False)  # Jupyter's processes ignore Ctrl-C, and pass that on
    while True:
        _winapi.WaitForSingleObject(event, _winapi.INFINITE)
        try:
            system.call("GenerateConsoleCtrlEvent", signal.CTRL_C_EVENT, 0)
        except OSError:  # there is no console
            signal.raise_signal(signal.SIGINT)
