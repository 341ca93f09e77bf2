"""The Windows objects that workers need: jobs, events, pipes and a private connection."""

import _winapi
import ctypes
import os
import secrets
import socket
import sys
import weakref
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.CreateEventW.restype = wintypes.HANDLE

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # in place of a dialog that waits for a click
_PIPE_REJECT_REMOTE_CLIENTS = 8
_PIPE_CAPACITY = 1 << 16
_CONNECT_TIMEOUT = 30.0


def call(function: str, *args: object) -> Any:
    """Call a function of kernel32 that returns zero when it fails."""
    result = getattr(_kernel32, function)(*args)
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Handle:
    """Owns a handle, and closes it when dropped: never while another thread still uses it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._as_parameter_ = wintypes.HANDLE(number)
        weakref.finalize(self, _winapi.CloseHandle, number).atexit = False

    def copy_to(self, process: "Handle") -> int:
        """Give another process a duplicate, and return its number there."""
        here = _winapi.GetCurrentProcess()
        return _winapi.DuplicateHandle(
            here, self.number, process.number, 0, False, _winapi.DUPLICATE_SAME_ACCESS
        )


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags matter here."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


def new_job() -> Handle:
    """A group of processes that ends when this process does. What a member starts is a member too."""
    job = Handle(call("CreateJobObjectW", None, None))
    limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
    size = ctypes.sizeof(limits)
    call("SetInformationJobObject", job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), size)
    return job


def new_event() -> Handle:
    """An event that wakes one wait each time that it is set."""
    return Handle(call("CreateEventW", None, False, False, None))


def pipe() -> tuple[Handle, int]:
    """A new pipe: its read end, which unlike that of `os.pipe` can be waited on, and its write end."""
    name = rf"\\.\pipe\nbgpu-{secrets.token_hex(16)}"
    mode = _winapi.PIPE_ACCESS_INBOUND | _winapi.FILE_FLAG_OVERLAPPED | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
    # There is one instance, and the next line takes it, so nobody else can connect.
    reader = Handle(
        _winapi.CreateNamedPipe(name, mode, _PIPE_REJECT_REMOTE_CLIENTS, 1, 0, _PIPE_CAPACITY, 0, 0)
    )
    return reader, os.open(name, os.O_WRONLY | os.O_BINARY)


def unread(pipe: int) -> int:
    """How many bytes wait in a pipe. Raise BrokenPipeError when there are none, and no writer either."""
    count = _winapi.PeekNamedPipe(pipe)[0]
    assert isinstance(count, int)
    return count


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two ends of a loopback connection. Older `socket.socketpair`s accept whoever connects first."""
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        server.bind(("127.0.0.1", 0))
        server.listen()
        server.settimeout(_CONNECT_TIMEOUT)
        theirs = socket.create_connection(server.getsockname(), _CONNECT_TIMEOUT)
        try:
            ours = _accept_only(server, theirs)
        except BaseException:
            theirs.close()
            raise
    for end in (ours, theirs):
        end.setblocking(True)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ours, theirs


def _accept_only(server: socket.socket, client: socket.socket) -> socket.socket:
    """Accept `client` and no other. No two connections have one address, so that proves who it is."""
    while True:
        connection, address = server.accept()
        if address == client.getsockname():
            return connection
        connection.close()
