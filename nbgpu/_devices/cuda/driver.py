"""The GPUs as the CUDA driver itself lists them. Also runs as a script, so it imports nothing of nbgpu."""

import ctypes
import functools
import json
import os
import subprocess
import sys
import uuid
from typing import NamedTuple

_SUCCESS = 0
_SECONDS_ALLOWED = 60


class Device(NamedTuple):
    """A GPU or a MIG instance. Its `uuid` is a valid value of CUDA_VISIBLE_DEVICES."""

    uuid: str
    name: str
    memory: int


@functools.cache
def library() -> ctypes.CDLL | None:
    """The driver, if the machine has one. Loading it does not initialise CUDA."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def devices_in_use() -> list[Device] | None:
    """This process's devices in CUDA's order, or None unless something has initialised CUDA here.

    The driver knows better than torch: `torch.cuda.is_available()` or CuPy fix the list as well.
    """
    driver, count = library(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) != _SUCCESS:
        return None
    return [_describe(driver, index) for index in range(count.value)]


def devices_of_a_new_process() -> list[Device] | None:
    """What a process started now would see, or None if the driver is missing or gives no answer."""
    if library() is None:
        return None
    try:
        return _probe(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@functools.cache
def _probe(*inherited_variables: str | None) -> list[Device]:
    """Run this file in a new process, and read its list. The arguments are only the key of the cache."""
    answer = subprocess.run(
        [sys.executable, "-I", "-S", __file__],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_SECONDS_ALLOWED,
        check=True,
    )
    return [Device(*fields) for fields in json.loads(answer.stdout)]


def _describe(driver: ctypes.CDLL, index: int) -> Device:
    handle, memory = ctypes.c_int(), ctypes.c_size_t()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
    # Only the second version tells a MIG instance from the GPU that it is a part of.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    get_uuid(identity, handle)
    prefix = "MIG" if b" MIG " in name.value else "GPU"
    return Device(f"{prefix}-{uuid.UUID(bytes=identity.raw)}", name.value.decode(), memory.value)


def _print_devices() -> None:
    driver = library()
    usable = driver is not None and driver.cuInit(0) == _SUCCESS
    print(json.dumps(devices_in_use() if usable else []))


if __name__ == "__main__":
    _print_devices()
