"""Sockets and pipes that a fork of the notebook must not hold: its copies would keep workers alive."""

import contextlib
import io
import os
import socket
import weakref

from nbgpu._descriptor import Descriptor

_ends: "weakref.WeakSet[socket.socket | io.FileIO]" = weakref.WeakSet()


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
