"""Does the slow parts of a first item ahead of it, in a worker that is to join a call."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Sequence

from nbgpu import _devices as devices
from nbgpu._protocol.messages import WarmUp
from nbgpu._util import torch_internals

# Each takes seconds, and no code of the user's names it. torch imports this one for its first optimizer.
_HIDDEN_IMPORTS = (torch_internals.COMPILER,)


def hidden_imports() -> tuple[str, ...]:
    """The slow modules that libraries have imported here by themselves."""
    return tuple(name for name in _HIDDEN_IMPORTS if name in sys.modules)


def warm_up(request: WarmUp, gpus: Sequence[int]) -> None:
    """Import the modules while the driver starts the GPUs. What fails here is left for an item to meet."""
    if request.is_added:  # If the host's memory runs out, Linux is to kill this worker and not the notebook.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    starting = threading.Thread(target=_start, args=(gpus if request.uses_gpu else (),), daemon=True)
    starting.start()
    for name in request.imports:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    starting.join()


def _start(gpus: Sequence[int]) -> None:
    for gpu in gpus:
        with contextlib.suppress(devices.DriverError), devices.memory.on(gpu):
            pass  # Entering has made the context.
