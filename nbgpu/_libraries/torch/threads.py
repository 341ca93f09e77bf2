"""torch's threads. It has its own copy of MKL, and goes by that library's variable."""

from types import ModuleType

from nbgpu._util.libraries import THREAD_POOLS


def _set_threads(torch: ModuleType, count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


THREAD_POOLS["torch"] = "MKL_NUM_THREADS", _set_threads
