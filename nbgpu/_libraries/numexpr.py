"""numexpr, which has a pool of threads of its own."""

from types import ModuleType

from nbgpu._util.libraries import THREAD_POOLS


def _set_threads(numexpr: ModuleType, count: int) -> None:
    numexpr.set_num_threads(min(count, numexpr.MAX_THREADS))


THREAD_POOLS["numexpr"] = "NUMEXPR_NUM_THREADS", _set_threads
