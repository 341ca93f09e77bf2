"""All that knows a kind of device. The rest of nbgpu uses only the names below and the modules here.

To add a kind of device, give it a folder beside `cuda` that offers these names, and choose it here.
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
    mistaken_mask,
    pinning,
    usage,
    visible_gpus,
)
from nbgpu._devices.cuda.ipc_trust import can_share
from nbgpu._devices.cuda.libraries import (
    GPU_TYPE,
    allocate,
    borrow,
    current_gpu,
    explain,
    free_memory,
    generators,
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
