"""Decides on which of the notebook's GPUs CUDA IPC may be used: only where it was seen to work."""

import threading
import warnings

from nbgpu._devices.cuda import driver, ipc_probe, memory
from nbgpu._devices.cuda.inventory import Gpu, pinning
from nbgpu._devices.cuda.libraries import has_context
from nbgpu._util import errors

_verdicts: dict[Gpu, bool] = {}
_probing = threading.Lock()


def can_share(gpu: Gpu) -> bool:
    """Whether this process and its workers may open each other's memory on that GPU.

    It is tried once, which takes about half a second, as soon as this process uses the GPU.
    """
    with _probing:
        if gpu in _verdicts or (library := driver.library()) is None or not has_context(gpu.index):
            return _verdicts.get(gpu, False)
        if memory.uuid(gpu.index) != gpu.uuid:  # NVML and CUDA disagree about this card.
            return False
        try:
            with memory.on(gpu.index):
                ipc_probe.exchange(library, pinning([gpu]))
        except (ipc_probe.NoRoom, memory.DriverError):
            return False
        except (ipc_probe.ProbeFailed, OSError) as failure:
            if memory.fault():  # The notebook's own code has broken the context, and will hear of it.
                return False
            _verdicts[gpu] = False
            warnings.warn(
                f"CUDA IPC does not work on GPU {gpu.index} ({failure}), as is usual on WSL2. CUDA data goes "
                "through the host, which is slower. To skip this trial, set NBGPU_TRANSFER=host.",
                errors.Warning,
                stacklevel=2,
            )
            return False
        _verdicts[gpu] = True
        return True
