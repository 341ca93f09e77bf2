"""Refuses a copy for which there is no room, before any of it is made.

Nothing else would: Linux grants any amount of shared memory, and kills a process once too much of it has been
written. The checks cost a fraction of a millisecond, so small copies go without.
"""

import os
import re
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from nbgpu import _devices as devices
from nbgpu._devices import host_memory
from nbgpu._transfer.memory import segments
from nbgpu._transfer.memory.payload import Block, Segment
from nbgpu._transfer.memory.regions import Region, View
from nbgpu._util import byte_size
from nbgpu._util.errors import TransferError

WORTH_CHECKING = 16 << 20
_LARGEST_MARGIN = 1 << 30  # A smaller copy must leave as much free as it takes.
_PATIENCE = 2  # seconds; a dropped segment is free only when the workers have unmapped it too
_UNEXPORTABLE = re.compile(r"expandable_segments\s*:\s*True|backend\s*:\s*cudaMallocAsync")

Labels = Callable[[], Iterable[tuple[str, View]]]
"""Gives each view with the name of the variable or item that has it. It is called only for an error."""

# The `share` data that a worker may have copied on its own GPU, by that GPU and the data's bounds there.
_gpu_copies: dict[tuple[int | None, int, int], "weakref.ref[Segment] | None"] = {}


def require_on_host(
    size: int, regions: Sequence[Region], reused: Collection[Segment], labels: Labels | None
) -> None:
    """Raise unless the host has `size` bytes to spare for copies of `regions`.

    Kept segments give way if that makes the room, except for the `reused` ones, which this transfer needs.
    """
    needed = size + min(size, _LARGEST_MARGIN)
    deadline, has_dropped = time.monotonic() + _PATIENCE, False
    while (free := host_memory.available()) < needed:
        if time.monotonic() > deadline:
            raise _no_room_on_host(regions, needed, free, labels)
        has_dropped = has_dropped or segments.release(needed - free, but=reused)
        time.sleep(0.02)


def require_on_gpu(device: int, regions: Sequence[Region], labels: Labels | None) -> None:
    """Raise if a worker on this GPU cannot hold a copy of `regions`, which it was meant to read in place.

    What the worker has copied for earlier calls counts as free: it either serves again, or has been dropped
    into the worker's cache. The GPU must be the current one.
    """
    size = sum(region.size for region in regions)
    if size < WORTH_CHECKING:
        return
    free = devices.memory.free()
    if size <= free + sum(end - start for gpu, start, end in list(_gpu_copies) if gpu == device):
        return
    name, largest = _largest(regions, labels)
    setting = _allocator_setting()
    cause = f"With {setting}, CUDA" if setting else "CUDA"
    advice = "Restart the kernel without that setting." if setting else "Use torch's default allocator."
    raise _refusal(
        f"`{name}` ({byte_size(largest)}) cannot be shared: the worker has no room for a copy, as "
        f"{byte_size(size)} is needed on cuda:{device} and {byte_size(free)} is free",
        f"{cause} cannot let a worker read the notebook's memory in place. {advice}",
        name,
    )


def note_gpu_copies(pairs: Iterable[tuple[Region, Block]]) -> None:
    """Remember that a worker may copy these blocks on their own GPU, and keep them with their segments.

    Copies whose segments have gone are forgotten only now, since a worker empties its cache after a call.
    """
    for place, segment in list(_gpu_copies.items()):
        if segment is None or segment() is None:
            _gpu_copies.pop(place, None)
    for region, block in pairs:
        place = region.device, region.start, region.end
        _gpu_copies[place] = weakref.ref(block.segment) if block.segment else None


def _no_room_on_host(regions: Sequence[Region], needed: int, free: int, labels: Labels | None) -> Exception:
    name, largest = _largest(regions, labels)
    if labels is None:
        subject = f"The result ({byte_size(largest)}) cannot be sent"
        advice = "Keep only the parts of it that you need, or write it to a file."
    else:
        subject = f"`{name}` ({byte_size(largest)}) cannot be sent to the workers"
        advice = (
            "Free some memory, or let the workers read it from a file: an array from "
            "`np.load(file, mmap_mode='r')` needs no copy."
        )
        if any(region.device is not None for region in regions):
            advice += " Load a model in %%gpu_setup."
    shortage = f"that takes {byte_size(needed)} of host memory with a margin, and {byte_size(free)} is free"
    return _refusal(f"{subject}: {shortage}", advice, name)


def _refusal(reason: str, advice: str, variable: str) -> TransferError:
    error = TransferError(f"{reason}.\n{advice}")
    error.variable, error._advice = variable, advice
    return error


def _largest(regions: Sequence[Region], labels: Labels | None) -> tuple[str, int]:
    """The name that has most of these regions' bytes, and how many."""
    names: dict[int, str] = {}
    for name, view in labels() if labels else ():
        names.setdefault(id(view.owner), name)
    sizes: Counter[str] = Counter()
    for region in regions:
        sizes[names.get(id(region.views[0].owner), "")] += region.size
    return sizes.most_common(1)[0]


def _allocator_setting() -> str | None:
    """The environment's setting under which torch allocates memory that CUDA IPC cannot export, if any."""
    for name in devices.REPORTED_VARIABLES:
        found = _UNEXPORTABLE.search(os.environ.get(name, ""))
        if found:
            return f"{name}={found[0]}"
    return None
