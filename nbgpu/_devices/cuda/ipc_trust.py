"""Decides on which of the notebook's GPUs CUDA IPC may be used: only where it was seen to work."""

import contextlib
import ctypes
import threading
import warnings

from nbgpu._devices.cuda import driver, ipc_probe, memory
from nbgpu._devices.cuda.inventory import Gpu, pinning
from nbgpu._devices.cuda.libraries import has_context
from nbgpu._util import errors

_verdicts: dict[Gpu, bool] = {}
_probing = threading.Lock()


def begin_trial(gpu: Gpu) -> None:
    """Try it in the background, if `can_share` would have to. What fails there is left for that to meet."""

    def try_quietly(library: ctypes.CDLL) -> None:
        with _probing, contextlib.suppress(Exception):
            if gpu not in _verdicts and memory.uuid(gpu.index) == gpu.uuid:
                _exchange(library, gpu)

    if gpu not in _verdicts and (library := driver.library()) is not None and has_context(gpu.index):
        threading.Thread(target=try_quietly, args=[library], name="nbgpu-ipc-trial", daemon=True).start()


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
            _exchange(library, gpu)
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
        return True


def _exchange(library: ctypes.CDLL, gpu: Gpu) -> None:
    with memory.on(gpu.index):
        ipc_probe.exchange(library, pinning([gpu]))
    _verdicts[gpu] = True
