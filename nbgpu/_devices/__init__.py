"""All that knows about hardware: GPUs, host memory and cores.

The rest of nbgpu uses the names below and the files of this folder, and never imports `cuda` itself.

A GPU goes through the folder like this. In the notebook:

    gpus = visible_gpus()                             # [Gpu(index=0, ...), Gpu(index=1, ...)]
    assignments = placement.place(gpus, None, None, 2)      # two workers on each GPU: 0, 1, 0, 1
    pinning(assignments[1])                                 # {"CUDA_VISIBLE_DEVICES": "1", ...}

The worker that starts with those variables sees that GPU as "cuda:0". `identity.py` holds what it then knows
of itself, for `nbgpu.worker()` and `nbgpu.device()`, and `process_group.py` makes it a rank of
`torch.distributed`.

Data moves as addresses and sizes: `host.py` copies, hashes and maps host memory, and `memory` does the
copying on a GPU. `host_memory.py` says how much host memory there is.

To add a kind of device, give it a folder beside `cuda` that offers the names below, and choose it here.
"""

# ruff: noqa: F401
from nbgpu._devices.cuda import memory
from nbgpu._devices.cuda.allocator import OTHER_CACHES, MemoryCache
from nbgpu._devices.cuda.checksum import Checksums
from nbgpu._devices.cuda.facts import REPORTED_VARIABLES, driver_version, torch_build
from nbgpu._devices.cuda.inventory import (
    MASK,
    READ_ANEW,
    SET_BY_TORCH,
    START_UP,
    Gpu,
    holders,
    is_exclusive,
    is_used_by_others,
    mistaken_mask,
    pinning,
    usage,
    visible_gpus,
)
from nbgpu._devices.cuda.ipc_trust import begin_trial, can_share
from nbgpu._devices.cuda.libraries import (
    GPU_TYPE,
    allocate,
    borrow,
    current_gpu,
    explain,
    free_memory,
    generators,
    has_context,
    has_started,
    is_available,
    is_out_of_memory,
    keeping_current_gpu,
    numbers_mean_gpus,
    pending_error,
    seed,
    select,
    started,
    torch_device,
)
from nbgpu._devices.cuda.memory import DriverError
from nbgpu._devices.cuda.readback import Readback
from nbgpu._devices.cuda.sharing import EXCLUSIVE_MODE, NO_PREALLOCATION, is_gpu_taken
