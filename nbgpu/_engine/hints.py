"""Notes for the failures that come from running in a worker, and not from the item's own code."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterable

from nbgpu import _devices as devices
from nbgpu._backends.interface import Backend, gpus_of
from nbgpu._engine.worker_handle import WorkerHandle
from nbgpu._environment.patches import lacking
from nbgpu._util.errors import type_and_text

# What torch says when it cannot fill a file in /dev/shm, or a loader's process dies as it writes to one.
_TORCH_LACKS_SHARED_MEMORY = re.compile(
    r"unable to write to file </torch_|</torch_\w+>.*No space left on device"
    r"|DataLoader worker \(pid \d+\) is killed by signal: Bus error"
)
_SHARED_MEMORY = (
    "The worker's machine seems to be out of shared memory (/dev/shm), which the loaders of all its workers "
    "use for their batches. Give the DataLoader num_workers=0, or lower its num_workers, prefetch_factor or "
    "batch_size. Or enlarge /dev/shm, as with Docker's --shm-size."
)
_NO_RANK = (
    "Lightning's strategies for several processes work under %%gpu_all --distributed. An item of a map "
    "trains alone: leave out `strategy` there."
)
_NO_GROUP = (
    "This worker is in no process group. %%gpu_all --distributed makes one, which ends when one of its "
    "workers is replaced. The items of a map are never in it, and a rank of nbgpu.spawn makes its own."
)
# What Hugging Face's libraries say to a request without a token, and Colab to one that no browser answers.
_LACKS_SECRET = re.compile(
    r"GatedRepoError|gated (repo|dataset)|\b401 (Client Error|Unauthorized)|LocalTokenNotFoundError"
    r"|Secrets can only be fetched"
)
_COLAB_SECRETS = (
    "Colab's secrets come from the browser, which a worker cannot ask. Put the secret in a variable in the "
    "notebook, and run the cell again:\n"
    "    import os\n"
    "    from google.colab import userdata\n"
    '    os.environ["HF_TOKEN"] = userdata.get("HF_TOKEN")'
)


def hint(error: BaseException, backend: Backend, slot: int, processes: Iterable[WorkerHandle]) -> str | None:
    """The note for an error of the worker in this slot, if it deserves one."""
    assignment = gpus_of(backend, slot)
    if devices.is_out_of_memory(error) and assignment and backend.is_local:
        known = {each.worker.pid or 0: f"worker {each.slot}" for each in processes}
        return "\n".join(devices.holders(gpu, {**known, os.getpid(): "this notebook"}) for gpu in assignment)
    if explanation := devices.explain(error):
        return explanation
    # torch's "exited unexpectedly" has the bus error as its cause, and transformers' OSError the 401.
    chain = [each for each in (error, error.__cause__) if each is not None]
    if any(map(_lacks_shared_memory, chain)):
        return _SHARED_MEMORY
    if any(map(devices.is_gpu_taken, chain)):
        return devices.EXCLUSIVE_MODE
    if backend.is_local and any(map(_lacks_colab_secret, chain)):
        return _COLAB_SECRETS
    if "Default process group has not been initialized" in type_and_text(error):
        return _NO_GROUP
    if "is not compatible with an interactive environment" in type_and_text(error):
        return _NO_RANK
    return lacking.note_for(error)


def _lacks_colab_secret(error: BaseException) -> bool:
    if "google.colab" not in sys.modules or not (sign := _LACKS_SECRET.search(type_and_text(error))):
        return False
    return sign[0].startswith("Secrets") or not os.environ.get("HF_TOKEN")  # With it, the worker had a token.


def _lacks_shared_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:  # The locks of a queue are there too.
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        return bool(files) and files[-1].endswith("multiprocessing/synchronize.py")
    return _TORCH_LACKS_SHARED_MEMORY.search(type_and_text(error)) is not None
