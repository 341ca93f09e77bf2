"""Tests CUDA IPC by sending a known pattern both ways, between this process and a new one.

On WSL2, IPC is reported to raise no error and yet to give zeros, or even to zero the sender's memory. So each
side checks both what it reads of the other's, and that its own is intact afterwards.

The new process runs this file as a script, so it imports nothing of nbgpu.
"""

import contextlib
import ctypes
import os
import random
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from ctypes import byref, c_size_t, c_uint64, c_void_p

_SIZE = 2 << 20  # a page of the GPU, so that nothing else lies in the shared allocation
_SECONDS_ALLOWED = 20
_OUT_OF_MEMORY, _DEVICE_UNAVAILABLE = 2, 46
_NO_ROOM, _INTACT = "no room", "intact"


class ProbeFailed(Exception):
    """CUDA IPC does not work here."""


class NoRoom(Exception):
    """The GPU has no room for the probe now, which says nothing about IPC."""


class IpcHandle(ctypes.Structure):
    """The driver's `CUipcMemHandle`."""

    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def exchange(driver: ctypes.CDLL, variables: Mapping[str, str]) -> None:
    """Run the probe on this thread's GPU, with a new process that `variables` pin to the same GPU.

    Raises `ProbeFailed` or `NoRoom`.
    """
    with _exported_pattern(driver, "notebook") as handle, _other_process(handle, variables) as other:
        assert other.stdin and other.stdout
        _check_pattern(driver, _answer(other.stdout.readline()), "worker")
        other.stdin.close()
        _answer(other.stdout.readline())


def _serve(notebooks_handle: str) -> None:
    """The new process's side. It prints its own handle, and when its input ends, that all is well."""
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDevicePrimaryCtxRetain", byref(context), 0)
    _call(driver, "cuCtxSetCurrent", context)
    _check_pattern(driver, notebooks_handle, "notebook")
    with _exported_pattern(driver, "worker") as handle:
        print("=", handle, flush=True)
        sys.stdin.read()
    print("=", _INTACT, flush=True)


@contextlib.contextmanager
def _other_process(handle: str, variables: Mapping[str, str]) -> Iterator["subprocess.Popen[str]"]:
    command, pipe = [sys.executable, "-I", "-S", __file__, handle], subprocess.PIPE
    environ = {**os.environ, **variables}
    with subprocess.Popen(
        command, env=environ, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    ) as other:
        timer = threading.Timer(_SECONDS_ALLOWED, other.kill)
        timer.start()
        try:
            yield other
        finally:
            timer.cancel()
            other.kill()


def _answer(line: str) -> str:
    """What the other process has said in a line that begins with "= ". Any other line raises."""
    if line.startswith("= "):
        return line[2:].strip()
    if line.strip() == _NO_ROOM:
        raise NoRoom
    raise ProbeFailed(line.strip() or "the other process gave no answer")


@contextlib.contextmanager
def _exported_pattern(driver: ctypes.CDLL, owner: str) -> Iterator[str]:
    """Yield the IPC handle of new memory with the owner's pattern. Raise if that changes meanwhile."""
    address, handle = c_uint64(), IpcHandle()
    _call(driver, "cuMemAlloc_v2", byref(address), c_size_t(_SIZE))
    try:
        _call(driver, "cuMemcpyHtoD_v2", address, _pattern(owner), c_size_t(_SIZE))
        _call(driver, "cuStreamSynchronize", None)
        _call(driver, "cuIpcGetMemHandle", byref(handle), address)
        yield bytes(handle).hex()
        if _read(driver, address) != _pattern(owner):
            raise ProbeFailed(f"sharing changed the {owner}'s own data")
    finally:
        driver.cuMemFree_v2(address)


def _check_pattern(driver: ctypes.CDLL, handle: str, owner: str) -> None:
    """Open the other side's handle, and raise unless the memory has that owner's pattern."""
    address = c_uint64()
    _call(
        driver, "cuIpcOpenMemHandle_v2", byref(address), IpcHandle.from_buffer_copy(bytes.fromhex(handle)), 1
    )
    try:
        if _read(driver, address) != _pattern(owner):
            raise ProbeFailed(f"the {owner}'s data arrived changed")
    finally:
        driver.cuIpcCloseMemHandle(address)


def _pattern(owner: str) -> bytes:
    return random.Random(owner).randbytes(_SIZE)


def _read(driver: ctypes.CDLL, address: c_uint64) -> bytes:
    content = ctypes.create_string_buffer(_SIZE)
    _call(driver, "cuMemcpyDtoH_v2", content, address, c_size_t(_SIZE))
    return content.raw


def _call(driver: ctypes.CDLL, name: str, *args: object) -> None:
    code = getattr(driver, name)(*args)
    if code in (_OUT_OF_MEMORY, _DEVICE_UNAVAILABLE):
        raise NoRoom
    if code:
        raise ProbeFailed(f"{name} gave error {code}")


if __name__ == "__main__":
    try:
        _serve(sys.argv[1])
    except NoRoom:
        print(_NO_ROOM)
    except ProbeFailed as failure:
        print(failure)
