"""GPU memory through the CUDA driver: sharing it between processes, and copying it to and from the host.

torch's own sharing keeps counters in /dev/shm, which leak when a process is killed. Without the driver, torch
does the copying, and nothing is shared.

A GPU copies at full speed only to and from pinned host memory, which is slow to allocate. So large copies go
in turns through two pinned *staging* buffers: the GPU works on one while the CPU works on the other.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import NamedTuple, ParamSpec, TypeVar

from nbgpu._devices import host
from nbgpu._devices.cuda import driver as cuda_driver
from nbgpu._devices.cuda import through_torch
from nbgpu._devices.cuda.ipc_probe import IpcHandle
from nbgpu._util.errors import TransferError

P = ParamSpec("P")
T = TypeVar("T")

_NO_CONTEXT = (3, 201)  # CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_INVALID_CONTEXT
_STAGE = 32 << 20  # bytes in each of the two pinned buffers
_WORTH_STAGING = 8 << 20


class Export(NamedTuple):
    """GPU memory of the sender that a process on the same GPU can open."""

    gpu: str
    handle: bytes
    offset: int


class DriverError(TransferError):
    """The CUDA driver has refused to copy or share memory."""


def _without_driver(substitute: Callable[P, T]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Call `substitute` in the decorated function's place on a machine without NVIDIA's driver."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def either(*args: P.args, **options: P.kwargs) -> T:
            return (function if cuda_driver.library() else substitute)(*args, **options)

        return either

    return decorate


def call(name: str, *args: object) -> None:
    """Call a function of the driver, and raise `DriverError` if it fails."""
    driver = cuda_driver.library()
    if driver is None:
        raise DriverError(f"{name} needs NVIDIA's driver, which this machine lacks.")
    if code := getattr(driver, name)(*args):
        raise DriverError(f"CUDA error in {name}: {_describe(driver, code)}")


def _describe(driver: ctypes.CDLL, code: int) -> str:
    text = ctypes.c_char_p()
    driver.cuGetErrorString(code, byref(text))
    return text.value.decode() if text.value else f"code {code}"


@_without_driver(through_torch.fault)
def fault() -> str | None:
    """Wait for this thread's GPU, if it uses one, and return the text of a kernel's error, or None.

    Such an error has broken the context for good.
    """
    driver = cuda_driver.library()
    code = driver.cuCtxSynchronize() if driver else 0
    return _describe(driver, code) if driver and code and code not in _NO_CONTEXT else None


@_without_driver(through_torch.uuid)
@functools.cache
def uuid(device: int) -> str:
    return (cuda_driver.devices_in_use() or [])[device].uuid


@functools.cache
def _context(device: int) -> c_void_p:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@_without_driver(through_torch.on)
@contextlib.contextmanager
def on(device: int) -> Iterator[None]:
    """Make that GPU's primary context, which torch uses too, the current one during a block.

    `to_host` does that itself. The other functions below, and making an `Allocation` or an `Import`, need it.
    """
    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


@_without_driver(through_torch.synchronize)
def synchronize() -> None:
    call("cuCtxSynchronize")


def free() -> int:
    """The bytes that the GPU has left."""
    left = c_size_t()
    call("cuMemGetInfo_v2", byref(left), byref(c_size_t()))
    return left.value


@_without_driver(through_torch.copy)
def copy(target: int, source: int, size: int) -> None:
    """Queue a copy on the default stream. With the driver, either address may be the host's."""
    call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), None)


@_without_driver(through_torch.synchronize)
def finish_copies() -> None:
    """Wait for the copies that `copy` has queued."""
    call("cuStreamSynchronize", None)


def export(device: int, address: int, handles: dict[int, bytes]) -> Export:
    """Make memory readable for other processes. `handles` remembers the allocations exported so far."""
    base, handle = c_uint64(), IpcHandle()
    call("cuMemGetAddressRange_v2", byref(base), byref(c_size_t()), c_uint64(address))
    if base.value not in handles:
        call("cuIpcGetMemHandle", byref(handle), base)
        handles[base.value] = bytes(handle)
    return Export(uuid(device), handles[base.value], address - base.value)


def _release(device: int, function: str, address: c_uint64) -> None:
    with contextlib.suppress(DriverError), on(device):  # a broken context has let go of everything
        synchronize()
        call(function, address)


class Allocation:
    """GPU memory that can be exported whatever allocator torch was told to use."""

    def __init__(self, device: int, size: int) -> None:
        address = c_uint64()
        call("cuMemAlloc_v2", byref(address), c_size_t(size))
        self.address = address.value
        weakref.finalize(self, _release, device, "cuMemFree_v2", address).atexit = False


class Import:
    """Another process's allocation, open for as long as this object lives."""

    def __init__(self, device: int, handle: bytes) -> None:
        address = c_uint64()
        try:
            call("cuIpcOpenMemHandle_v2", byref(address), IpcHandle.from_buffer_copy(handle), 1)
        except DriverError as error:
            raise DriverError(f"{error}. To go without CUDA IPC, set NBGPU_TRANSFER=host.") from None
        self.address = address.value
        weakref.finalize(self, _release, device, "cuIpcCloseMemHandle", address).atexit = False


_staging = threading.RLock()


@functools.cache
def _stages() -> tuple[int, int]:
    """The addresses of the two staging buffers."""
    address = c_void_p()
    call("cuMemHostAlloc", byref(address), c_size_t(2 * _STAGE), 1)  # pinned for every context
    return address.value or 0, (address.value or 0) + _STAGE


@_without_driver(through_torch.to_host)
def to_host(device: int, target: int, source: int, size: int) -> None:
    with on(device):
        if size < _WORTH_STAGING:
            copy(target, source, size)
            return finish_copies()
        _download(target, source, size)


def _download(target: int, source: int, size: int) -> None:
    with _staging, host.threads():
        try:
            copy(_stages()[0], source, min(_STAGE, size))
            for turn, offset in enumerate(range(0, size, _STAGE)):
                finish_copies()
                if (ahead := offset + _STAGE) < size:  # It arrives while this stage is being read.
                    copy(_stages()[1 - turn % 2], source + ahead, min(_STAGE, size - ahead))
                host.copy(target + offset, _stages()[turn % 2], min(_STAGE, size - offset))
        finally:
            finish_copies()


@_without_driver(through_torch.from_host)
def from_host(target: int, source: int, size: int) -> None:
    if size < _WORTH_STAGING:
        copy(target, source, size)
        return finish_copies()
    _upload(target, size, lambda stage, offset, count: host.copy(stage, source + offset, count))


def from_file(target: int, descriptor: int, start: int, size: int) -> None:
    """Like `from_host`, for a part of a file in memory."""
    if size < _WORTH_STAGING or cuda_driver.library() is None:
        mapping = host.Mapping(descriptor, start, size)
        return from_host(target, mapping.address, size)
    _upload(target, size, lambda stage, offset, count: host.read(stage, descriptor, start + offset, count))


def _upload(target: int, size: int, fill: Callable[[int, int, int], None]) -> None:
    """Copy to the GPU through the staging buffers. `fill(buffer, offset, count)` puts a piece into one."""
    with _staging, host.threads():
        try:
            for turn, offset in enumerate(range(0, size, _STAGE)):
                stage, count = _stages()[turn % 2], min(_STAGE, size - offset)
                fill(stage, offset, count)  # while the other stage is on its way
                finish_copies()
                copy(target + offset, stage, count)
        finally:
            finish_copies()
