"""How many workers to start, which GPUs and how many threads each one gets, and where results land."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from nbgpu._devices.cuda import driver, libraries
from nbgpu._devices.cuda.inventory import Gpu
from nbgpu._util import cgroups, is_whole
from nbgpu._util.errors import OptionError

GpuAssignment = tuple[Gpu, ...]
"""The GPUs of one worker, in the order in which it numbers them. A worker on the CPU has none."""

MOST_CPU_WORKERS = 8

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def place(
    available: Sequence[Gpu],
    processes: int | None,
    gpus: Sequence[int] | None,
    per_gpu: int | None,
    gpus_per_worker: int | None = None,
) -> list[GpuAssignment]:
    """The GPUs of each worker, from the pool's options. Raises `OptionError` if those cannot work.

    The chosen GPUs form groups of `gpus_per_worker`, which the workers take in turn. With four GPUs, groups
    of two and `per_gpu=2`, the workers get (0, 1), (2, 3), (0, 1) and (2, 3).
    """
    check_count("processes (-n)", processes)
    check_count("per_gpu (--per-gpu)", per_gpu)
    check_count("gpus_per_worker (--gpus-per-worker)", gpus_per_worker)
    chosen = list(available) if gpus is None else _choose(available, gpus)
    if not chosen:
        if gpus is not None:
            check_cpu_options(per_gpu, gpus_per_worker)
        # A notebook written for GPUs still runs on a machine that has none.
        return [()] * (processes or per_gpu or min(usable_cores(), MOST_CPU_WORKERS))
    size = int(gpus_per_worker or 1)
    if gpus is None and per_gpu is None and processes:  # A few workers need not use up the machine's GPUs.
        chosen = chosen[: processes * size]
    groups = _groups(chosen, size)
    count = len(groups) * (per_gpu or 1)
    if per_gpu is not None and processes not in (None, count):
        grouped = f" with gpus_per_worker={size}" if size > 1 else ""
        raise OptionError(
            f"per_gpu={per_gpu} on {len(chosen)} GPU(s){grouped} makes {count} workers, "
            f"but processes={processes}. Give only one of the two."
        )
    return [groups[worker % len(groups)] for worker in range(processes or count)]


def _groups(chosen: Sequence[Gpu], size: int) -> list[GpuAssignment]:
    asked, listing = f"gpus_per_worker (--gpus-per-worker) is {size}", _listing(chosen)
    if size > len(chosen):
        raise OptionError(
            f"{asked}, but the pool has only {'GPU' if len(chosen) == 1 else 'GPUs'} {listing}. "
            f"Lower it to {len(chosen)}, or give the pool more GPUs."
        )
    if spare := len(chosen) % size:
        raise OptionError(
            f"{asked}, which does not divide the pool's {len(chosen)} GPUs ({listing}). "
            f"Choose a multiple of {size}, as with --gpus {_listing(chosen[:-spare])}."
        )
    if size > 1 and any(gpu.uuid.startswith("MIG-") for gpu in chosen):
        raise OptionError(f"{asked}, but a process can use only one MIG instance. Leave the option out.")
    return [tuple(chosen[first : first + size]) for first in range(0, len(chosen), size)]


def _listing(gpus: Sequence[Gpu]) -> str:
    return ",".join(str(gpu.index) for gpu in gpus)


def check_cpu_options(per_gpu: int | None, gpus_per_worker: int | None) -> None:
    """Refuse the options that contradict a request for CPU workers."""
    for name, value in (("per_gpu", per_gpu), ("gpus_per_worker", gpus_per_worker)):
        if value is not None:
            raise OptionError(f"{name} has no meaning for CPU workers. Give their number as processes (-n).")


def gpu_for_results(notebook_gpus: Sequence[Gpu], assignments: Sequence[GpuAssignment]) -> Gpu | None:
    """The notebook's GPU on which CUDA results land, or None if it has no current GPU.

    That is its current GPU, unless no worker has that one and the notebook has neither chosen nor used it.
    Results would then start CUDA on a GPU that may be someone else's, so they go to the pool's first.
    """
    current = next((gpu for gpu in notebook_gpus if gpu.index == libraries.current_gpu()), None)
    used = [gpu for assignment in assignments for gpu in assignment]
    if current is None or not used or current in used or libraries.is_settled_on(current.index):
        return current
    seen = driver.devices_in_use()  # A mask that was changed too late may have added the pool's.
    return used[0] if seen is None or used[0].index < len(seen) else current


def gpu_of_variables(notebook_gpus: Sequence[Gpu], named: Set[int], holding: Set[int]) -> Gpu | None:
    """The notebook's GPU on which code with these variables would compute, or None if they point at none.

    A GPU that they name, as `device = torch.device("cuda:3")` does, counts for more than one that is only
    `holding` their data, since code moves its data there. Of several, it is the current one or the first.
    """
    for indices in (named, holding):
        if gpus := {gpu.index: gpu for gpu in notebook_gpus if gpu.index in indices}:
            return gpus.get(libraries.current_gpu(), gpus[min(gpus)])
    return None


def check_count(name: str, value: int | None) -> None:
    if value is not None and not (is_whole(value) and value >= 1):
        raise OptionError(f"{name} must be a whole number of at least 1, not {value!r}.")


def _choose(available: Sequence[Gpu], wanted: object) -> list[Gpu]:
    indices = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else None
    if indices is None or not all(map(is_whole, indices)):
        raise OptionError(
            f"gpus must list GPU indices, such as [0, 2], or be [] for the CPU; not {wanted!r}."
        )
    by_index = {gpu.index: gpu for gpu in available}
    for index in indices:
        if index not in by_index:
            raise OptionError(f"There is no GPU {index}. {_what_there_is(available)}")
        if indices.count(index) > 1:
            raise OptionError(
                f"GPU {index} is listed twice. For several workers on a GPU, use per_gpu (--per-gpu)."
            )
    return [by_index[index] for index in indices]


def _what_there_is(available: Sequence[Gpu]) -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    within = "" if mask is None else f" within CUDA_VISIBLE_DEVICES={mask!r}"
    if not available:
        return f"This notebook sees no GPU{within}. Leave out gpus (--gpus) to run on the CPU."
    listing = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in available)
    return f"Choose from the GPUs{within}: {listing}."


def thread_variables(workers: int, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that divide the cores among the workers, less those that `environ` already has."""
    # MKL and OpenBLAS fall back on OMP_NUM_THREADS, so a share of our own would overrule the user's.
    chosen = environ.get("OMP_NUM_THREADS", "")
    threads = chosen if chosen.isdecimal() else str(max(1, usable_cores() // workers))
    return {name: threads for name in THREAD_VARIABLES if name not in environ}


def usable_cores() -> int:
    """The cores that this process may run on, and that its container's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = filter(None, map(_quota, cgroups.folders("cpu")))
    return min([cores, *quotas])


def _quota(folder: Path) -> int | None:
    """The cores that a control group's CPU quota amounts to, rounded up, or None if it sets none."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
        except (OSError, ValueError):  # No such group, or "max".
            continue
        if quota > 0 and period > 0:
            return math.ceil(quota / period)
    return None
