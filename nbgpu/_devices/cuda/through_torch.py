"""GPUs that only torch can reach, as with ROCm: finding them, and copying their memory through the host.

The functions from `fault` on stand in for those of the same names in `memory.py`.
"""

import contextlib
import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nbgpu._devices import host
from nbgpu._devices.cuda.driver import Device

HIP_MASK = "HIP_VISIBLE_DEVICES"  # ROCm reads this one first


@functools.cache
def is_rocm() -> bool:
    """Whether torch is built for AMD's GPUs. This does not import it, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    version = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    return bool(version and version.is_file() and runpy.run_path(str(version)).get("hip"))


def devices() -> list[Device]:
    """The GPUs that torch sees. In place of a UUID, each has its entry in the user's mask."""
    if "torch" not in sys.modules and not is_rocm():
        return []
    import torch

    if not torch.cuda.is_available():
        return []
    mask = (is_rocm() and os.environ.get(HIP_MASK)) or os.environ.get("CUDA_VISIBLE_DEVICES")
    numbers = range(torch.cuda.device_count())
    entries = mask.split(",") if mask else map(str, numbers)
    cards = map(torch.cuda.get_device_properties, numbers)
    return [Device(entry.strip(), c.name, c.total_memory) for entry, c in zip(entries, cards, strict=False)]


def view(device: int | None, address: int, size: int, owner: object = None) -> Any:
    """A tensor of bytes over memory of that GPU, or for None of the current one. It keeps `owner` alive."""
    import torch

    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    holder = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
    return torch.as_tensor(holder, device="cuda" if device is None else f"cuda:{device}")


def started() -> Any:
    """`torch.cuda` if torch has started CUDA in this process, and otherwise None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def fault() -> str | None:
    try:
        if cuda := started():
            cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


def uuid(device: int) -> str:
    """A stand-in for the GPU's UUID. It matches that of no worker's GPU, so IPC is never chosen."""
    return f"cuda:{device}"


@contextlib.contextmanager
def on(device: int) -> Iterator[None]:
    import torch

    with torch.cuda.device(device if torch.cuda.is_available() else -1):
        yield


def synchronize() -> None:
    sys.modules["torch"].cuda.synchronize()


def copy(target: int, source: int, size: int) -> None:
    view(None, target, size).copy_(view(None, source, size))


def to_host(device: int, target: int, source: int, size: int) -> None:
    if size:
        _host_view(target, size).copy_(view(device, source, size))


def from_host(target: int, source: int, size: int) -> None:
    if size:
        view(None, target, size).copy_(_host_view(source, size))


def _host_view(address: int, size: int) -> Any:
    import torch

    return torch.frombuffer(host.at(address, size), dtype=torch.uint8)
