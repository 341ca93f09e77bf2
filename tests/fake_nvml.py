"""A made-up set of GPUs behind pynvml, for tests in this process or in a kernel."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from nbgpu._devices.cuda import driver as cuda_driver

GIB = 2**30


def gpu_uuid(card):
    return f"GPU-a{card:x}000000-0000-0000-0000-000000000000"


def mig_uuid(card, instance):
    return f"MIG-b{card:x}{instance:x}00000-0000-0000-0000-000000000000"


@dataclass
class Device:
    uuid: str
    name: str
    total: int
    instance_id: int | None = None
    instances: list = field(default_factory=list)
    processes: dict = field(default_factory=dict)  # bytes by process id
    load: int = 0
    computing: dict = field(default_factory=dict)  # the percent of the time, by process id
    compute_mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT


def install(count=4, mig=None, patch=setattr):
    """Fake `count` GPUs and hide the real driver. Returns the GPUs, which a test may change.

    `mig={1: 2}` divides GPU 1 into two instances. With `patch=monkeypatch.setattr` it is all undone.
    """
    cards = [Device(gpu_uuid(card), "Fake GPU", 16 * GIB) for card in range(count)]
    for card, parts in (mig or {}).items():
        cards[card].instances = [
            Device(mig_uuid(card, part), "Fake GPU MIG 1g.4gb", 4 * GIB, part + 1) for part in range(parts)
        ]
    devices = [device for card in cards for device in [card, *card.instances]]
    functions = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "555.42",
        "nvmlDeviceGetComputeMode": lambda device: device.compute_mode,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: (
            [d for d in devices if d.uuid == uuid.decode()] or refuse()
        )[0],
        "nvmlDeviceGetUUID": lambda device: device.uuid,
        "nvmlDeviceGetName": lambda device: device.name,
        "nvmlDeviceGetMemoryInfo": _memory,
        "nvmlDeviceGetUtilizationRates": lambda d: refuse() if d.instance_id else SimpleNamespace(gpu=d.load),
        "nvmlDeviceGetComputeRunningProcesses": _processes,
        "nvmlDeviceGetProcessUtilization": lambda device, since: [
            SimpleNamespace(pid=pid, smUtil=share) for pid, share in device.computing.items()
        ],
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: (card.instances[slot:] or refuse())[0],
        "nvmlDeviceGetGpuInstanceId": lambda device: device.instance_id,
        "nvmlDeviceGetComputeInstanceId": lambda device: 0,
    }
    for name, function in functions.items():
        patch(pynvml, name, function)
    patch(cuda_driver, "library", lambda: None)
    return cards


def refuse(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def _memory(device):
    if device.instances:
        refuse()
    used = sum(size or 0 for size in device.processes.values())
    return SimpleNamespace(total=device.total, used=used, free=device.total - used)


def _processes(device):
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in device.processes.items()]
