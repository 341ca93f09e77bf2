"""Adopts, signals, kills and reaps a tree of processes."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Collection

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434


def _prctl(option: int, value: int) -> bool:
    """Set an option of this process. Say whether the system has it."""
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    return sys.platform == "linux" and bool(ctypes.CDLL(None).prctl(option, *arguments) == 0)


def adopt_orphans() -> bool:
    """Become the parent of any descendant whose own parent ends, so that none slips out of the tree.

    Say whether the system allows that.
    """
    return _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """Have Linux send this signal when the parent ends. Exit at once if it has ended already."""
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


def open_pidfd(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends. None before Linux 5.3, and elsewhere.

    It is a bare system call, because conda-forge's Python and most C libraries have no `pidfd_open`.
    """
    if sys.platform != "linux":
        return None
    number: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return number if number >= 0 else None


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill and reap this process's children and their descendants, also those adopted meanwhile."""
    spared = set(spare)
    while children := _children() - spared:
        spared.update(child for child in children if not _kill_tree(child))
        for child in children - spared:
            reap(child, 0)


def reap(child: int, options: int) -> int | None:
    """The exit code of a child that has ended, or None if it runs and `options` has `WNOHANG`."""
    pid, status = os.waitpid(child, options)
    if not pid:
        return None
    with contextlib.suppress(OSError):  # Intel's and LLVM's OpenMP remove this only at an orderly exit.
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
    return os.waitstatus_to_exitcode(status)


def _children() -> set[int]:
    """This process's children, from Linux's list if it can: psutil reads every process, which is slow."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb") as listing:
            return set(map(int, listing.read().split()))
    except OSError:
        return {child.pid for child in psutil.Process().children()}


def _kill_tree(root: int) -> bool:
    """Kill a process and its descendants. False if it may not be killed, as with a child of `sudo`."""
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(root).children(recursive=True)
    try:
        os.kill(root, signal.SIGKILL)
    except PermissionError:
        return False
    finally:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
    return True


class Signals:
    """Makes signals readable, so that one `poll` can wait for them and for sockets."""

    def __init__(self, *numbers: int) -> None:
        self._numbers = numbers
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def fileno(self) -> int:
        return self._reader.fileno()

    def read(self) -> set[int]:
        return set(self._reader.recv(4096))

    def close(self) -> None:
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        self._reader.close()
        self._writer.close()
