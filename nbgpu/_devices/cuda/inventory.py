"""Which GPUs the notebook may use, and who uses them. With NVIDIA's driver, nothing here starts CUDA.

Starting CUDA would fix the notebook's list of GPUs for good, and spoil its later forks. So NVML lists the
cards, and `_apply_mask` does to that list what CUDA would do with the *mask*, CUDA_VISIBLE_DEVICES. Where
only CUDA knows the answer, as with the order of unlike cards, a new process asks the driver.
"""

import contextlib
import itertools
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psutil
import pynvml

from nbgpu._devices.cuda import driver, through_torch
from nbgpu._devices.cuda.driver import Device
from nbgpu._util import byte_size, errors

T = TypeVar("T")

MASK = "CUDA_VISIBLE_DEVICES"  # the variable that limits a process to some GPUs
START_UP = ("CUDA_", "CUBLAS_", "HIP_", "ROCR_")  # the prefixes of variables that act only as CUDA starts
SET_BY_TORCH = ("CUDA_MODULE_LOADING", "LAZY")  # a variable that torch sets by itself, and its value
READ_ANEW = "PYTORCH_NVML_BASED_CUDA_CHECK"  # torch reads it at each use; importing Lightning sets it

_ORDER = "CUDA_DEVICE_ORDER"
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # Linux gives the first namespace this fixed inode.
_HOLDERS_SHOWN = 6
_LATELY, _COMPUTING = 0.5, 5  # seconds, and the percent of them


@dataclass(frozen=True)
class Gpu:
    """A GPU or MIG instance. `index` is the notebook's "cuda:index", and `uuid` names it in a mask.

    `number` is its place in PCI order, where a worker's mask may name it by that.
    """

    index: int
    uuid: str
    name: str
    memory: int
    number: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Usage:
    """How much of a GPU is in use: bytes, and the load from 0 to 1. What NVML cannot tell is None."""

    memory: int | None = None
    free: int | None = None
    total: int | None = None
    load: float | None = None


@dataclass
class _Inventory:
    """The machine's GPUs in PCI order, and their MIG instances under each id that CUDA accepts."""

    cards: list[Device] = field(default_factory=list)
    instances: dict[str, Device] = field(default_factory=dict)


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES names now, by rising index.

    CUDA reads that variable once. If it was changed since, it still chooses the GPUs, but each keeps
    the index that it has in this process, and one that this process cannot see gets an unused index.
    """
    inventory, mask = _ask(_read_inventory), os.environ.get(MASK)
    if inventory is None and driver.library() is None:
        return [Gpu(index, *device) for index, device in enumerate(through_torch.devices())]
    chosen = _chosen_devices(inventory, mask)
    in_use = driver.devices_in_use() or []
    order = list(dict.fromkeys(device.uuid for device in [*in_use, *chosen]))
    if order != [device.uuid for device in chosen]:
        _warn(
            "CUDA_VISIBLE_DEVICES changed after this notebook began to use CUDA. The workers follow the "
            "new value, but the notebook keeps its GPUs and their numbers until the kernel restarts."
        )
    numbers = _numbers(inventory, mask)
    gpus = [Gpu(order.index(device.uuid), *device, numbers.get(device.uuid)) for device in chosen]
    return sorted(gpus, key=lambda gpu: gpu.index)


def mistaken_mask() -> str | None:
    """For a process that sees no GPU: a sentence on a mask that seems to hide the machine's by mistake."""
    inventory, mask = _ask(_read_inventory), os.environ.get(MASK, "")
    if inventory is None or not inventory.cards or mask.strip() in ("", "-1", "NoDevFiles"):
        return None
    return (
        f"{MASK} is {mask!r}, which hides all of this machine's GPUs. "
        f"Unset it, or list different numbers below {len(inventory.cards)}."
    )


def pinning(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables with which a new process sees only these GPUs, in this order.

    The mask has numbers where it can, as vLLM and others cannot read a UUID there.
    """
    if gpus and all(gpu.number is not None for gpu in gpus):
        return {MASK: ",".join(str(gpu.number) for gpu in gpus), _ORDER: "PCI_BUS_ID"}
    # Windows has no empty variables.
    mask = ",".join(gpu.uuid for gpu in gpus) or ("-1" if sys.platform == "win32" else "")
    return {MASK: mask, through_torch.HIP_MASK: mask or "-1"} if through_torch.is_rocm() else {MASK: mask}


def _numbers(inventory: _Inventory | None, mask: str | None) -> dict[str, int]:
    """Each card's place in PCI order, by UUID. None has one under MIG, or if the user's mask has UUIDs."""
    if inventory is None or inventory.instances or (mask or "").strip().startswith("GPU-"):
        return {}
    return {card.uuid: number for number, card in enumerate(inventory.cards)}


def _chosen_devices(inventory: _Inventory | None, mask: str | None) -> list[Device]:
    """The devices that a new process would see with this mask, in CUDA's order."""
    if inventory is not None and _nvml_is_enough(inventory, mask):
        return _apply_mask(inventory, mask)
    answer = driver.devices_of_a_new_process()
    if answer is not None:
        return answer
    if driver.library() is not None:
        _warn(
            "The CUDA driver did not list its GPUs, so nbgpu may miss some or number them unlike torch. "
            "Check the driver with nvidia-smi."
        )
    return _apply_mask(inventory or _Inventory(), mask)


def _nvml_is_enough(inventory: _Inventory, mask: str | None) -> bool:
    """Whether NVML suffices. Only the driver puts the fastest GPU first, and picks among MIG instances."""
    mask = (mask or "").strip()
    if inventory.instances:
        return mask.startswith("MIG-")
    alike = len({(card.name, card.memory) for card in inventory.cards}) <= 1
    return alike or mask.startswith("GPU-") or os.environ.get(_ORDER) == "PCI_BUS_ID"


def _apply_mask(inventory: _Inventory, mask: str | None) -> list[Device]:
    """The devices that a mask selects, by CUDA's rules.

    The first entry decides whether all are numbers or ids. An invalid entry ends the list, and a repeated one
    empties it.
    """
    if mask is None:
        return inventory.cards
    entries = [entry.strip() for entry in mask.split(",")]
    if entries[0].startswith("MIG-"):
        found = [_by_id(inventory.instances, entry) for entry in entries]
    elif entries[0].startswith("GPU-"):
        found = [_by_id({card.uuid: card for card in inventory.cards}, entry) for entry in entries]
    else:
        found = [_by_index(inventory.cards, entry) for entry in entries]
    devices = list(filter(None, itertools.takewhile(bool, found)))
    return devices if len(set(devices)) == len(devices) else []


def _by_id(devices: Mapping[str, Device], entry: str) -> Device | None:
    """The device with this id, or the only one whose id begins so."""
    if entry in devices:
        return devices[entry]
    matches = {device for key, device in devices.items() if key.startswith(entry)}
    return matches.pop() if len(matches) == 1 and len(entry) > len("GPU-") else None


def _by_index(cards: list[Device], entry: str) -> Device | None:
    number = re.match(r"\+?[0-9]+", entry)  # Like CUDA, ignore what follows the digits.
    return cards[int(number[0])] if number and int(number[0]) < len(cards) else None


def _read_inventory() -> _Inventory:
    pynvml.nvmlInit()
    inventory = _Inventory()
    for index in range(pynvml.nvmlDeviceGetCount()):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card = _describe(handle)
        inventory.cards.append(card)
        for part in _mig_handles(handle):
            instance = _describe(part)
            place = pynvml.nvmlDeviceGetGpuInstanceId(part), pynvml.nvmlDeviceGetComputeInstanceId(part)
            inventory.instances[instance.uuid] = instance
            inventory.instances[f"MIG-{card.uuid}/{place[0]}/{place[1]}"] = instance
    return inventory


def _mig_handles(card: Any) -> Iterator[Any]:
    for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0):
        with contextlib.suppress(pynvml.NVMLError):  # The slot is empty, or MIG is off.
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)


def _describe(handle: Any) -> Device:
    # Older releases of nvidia-ml-py return bytes.
    uuid, name = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle)), os.fsdecode(pynvml.nvmlDeviceGetName(handle))
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)  # Not allowed for a GPU that MIG divides.
    # CUDA needs the prefix, and a Jetson's NVML gives none.
    prefix = "" if uuid.startswith(("GPU-", "MIG-")) else "GPU-"
    return Device(prefix + uuid, name, memory.total if memory else 0)


def usage(gpu: Gpu, pid: int | None) -> Usage:
    """How busy the GPU is. `memory` is that process's part where NVML can tell, else all that is used."""
    handle = _ask(_handle_of, gpu)
    if handle is None:
        return Usage()
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    own = None if pid is None else _memory_of(pid, handle)
    load = None if rates is None else rates.gpu / 100
    if memory is None:
        return Usage(own, load=load)
    return Usage(memory.used if own is None else own, memory.free, memory.total, load)


def is_exclusive(gpu: Gpu) -> bool:
    """Whether NVML says that only one process at a time can use it."""
    mode = _ask(lambda: pynvml.nvmlDeviceGetComputeMode(_handle_of(gpu)))
    return bool(mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)


def is_used_by_others(gpu: Gpu, own: Set[int], load_before: float | None) -> bool:
    """Whether a process is computing on the GPU that is not among `own`, the ids of those that may be.

    Where NVML does not tell who computes, it is taken to be so if another process holds memory there, and
    the GPU had a load before our work began.
    """
    handle = _ask(_handle_of, gpu)
    holding = _ask(_memory_by_pid, handle) or {} if handle else {}
    pids_are_ours = _in_host_namespace() or not own.isdisjoint(holding)
    if not (holding.keys() - own if pids_are_ours else len(holding) > len(own)):
        return False
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - _LATELY) * 1e6))
    except pynvml.NVMLError as error:
        has_no_samples = error.value == pynvml.NVML_ERROR_NOT_FOUND
        return not has_no_samples and (load_before or 0) > 0
    computing = {sample.pid for sample in samples if sample.smUtil >= _COMPUTING} & holding.keys()
    return bool(computing - own) if pids_are_ours else bool(computing) and (load_before or 0) > 0


def holders(gpu: Gpu, known: Mapping[int, str]) -> str:
    """A few lines on who holds the GPU's memory. `known` has labels, such as "worker 1", by process id."""
    title = f"GPU {gpu.index} ({gpu.name})"
    now = usage(gpu, None)
    if now.free is None or now.total is None:
        return f"NVML cannot tell who holds the memory of {title}; try nvidia-smi."
    lines = [f"{title} has {_size(now.free)} free of {_size(now.total)}."]
    by_pid = _ask(lambda: _memory_by_pid(_handle_of(gpu))) or {}
    pids_are_ours = _in_host_namespace() or not by_pid.keys().isdisjoint(known)
    largest = sorted(by_pid, key=lambda pid: by_pid[pid] or 0, reverse=True)
    for pid in largest[:_HOLDERS_SHOWN]:
        label = known.get(pid) or (_other_program(pid) if pids_are_ours else f"process {pid}")
        lines.append(f"  {label}: {_size(by_pid[pid])}")
    if len(largest) > _HOLDERS_SHOWN:
        lines.append(f"  and {len(largest) - _HOLDERS_SHOWN} more")
    if by_pid and not pids_are_ours:
        lines.append("These ids come from outside this container: some may be the notebook or its workers.")
    return "\n".join(lines)


def _handle_of(gpu: Gpu) -> Any:
    pynvml.nvmlInit()  # Only the first call costs anything.
    handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, gpu.uuid.encode())
    return handle or pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid.removeprefix("GPU-").encode())


def _memory_by_pid(handle: Any) -> dict[int, int | None]:
    return {entry.pid: entry.usedGpuMemory for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}


def _memory_of(pid: int, handle: Any) -> int | None:
    by_pid = _ask(_memory_by_pid, handle)
    if by_pid is None:
        return None
    # In a container, a process that is not listed may be there under another id.
    return by_pid.get(pid, 0 if _in_host_namespace() else None)


def _in_host_namespace() -> bool:
    """Whether NVML's process ids are those that this process sees. In most containers they are not."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    except OSError:
        return not psutil.LINUX


def _other_program(pid: int) -> str:
    try:
        return f"another program ({psutil.Process(pid).name()}, process {pid})"
    except psutil.Error:
        return f"another program (process {pid})"


def _size(count: int | None) -> str:
    return "an unknown amount" if count is None else byte_size(count)


def _ask(question: Callable[..., T], *args: object) -> T | None:
    """NVML's answer, or None: what it supports varies with the GPU, the driver and the container."""
    try:
        return question(*args)
    except (pynvml.NVMLError, OSError, UnicodeError):
        return None


def _warn(message: str) -> None:
    warnings.warn(message, errors.Warning, stacklevel=2)
