"""What it takes for a fork of the template to be as good as a new interpreter."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
import threading
from collections.abc import Mapping

# The loader, Python or a preloaded library has read these by the time of a fork. CUDA's are read later.
_READ_EARLY = (
    *("LD_", "MALLOC_", "PYTHON", "LANG", "LC_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "TORCH", "PYTORCH_"),
)
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OPENBLAS_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")
]


def preload(modules: list[str]) -> bool:
    """Import the modules, and say whether this process is still safe to fork.

    OpenBLAS's threads do no harm: it ends them before a fork, and starts new ones when it needs them.
    """
    gc.disable()  # imports make little garbage, and looking for it takes a tenth of their time
    for name in modules:
        with contextlib.suppress(Exception):  # a worker that needs the module will meet the error itself
            importlib.import_module(name)
    gc.freeze()  # or each worker's collector would touch, and so copy, every page
    gc.enable()
    cuda = sys.modules.get("torch.cuda")
    return threading.active_count() == 1 and not (cuda and cuda.is_initialized())


def can_adopt(env: Mapping[str, str]) -> bool:
    """Whether these variables can still take effect in this process."""
    return all(
        value.isdecimal() and int(value) > 0 if name in _THREAD_COUNTS else not name.startswith(_READ_EARLY)
        for name, value in _changes(env).items()
    )


def adopt(env: Mapping[str, str]) -> None:
    changes = _changes(env)
    os.environ.update(changes)
    if changes.keys().isdisjoint(_THREAD_COUNTS):
        return
    if "torch" in sys.modules and (count := _thread_count("MKL_NUM_THREADS")):
        sys.modules["torch"].set_num_threads(count)
    if count := _thread_count("OPENBLAS_NUM_THREADS"):
        _set_openblas_threads(count)


def seed_anew() -> None:
    """`random` does this by itself after a fork."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _changes(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if os.environ.get(name) != value}


def _thread_count(name: str) -> int:
    """A library's own variable wins over OpenMP's. 0 means that neither gives a count."""
    value = os.environ.get(name) or os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() else 0


def _set_openblas_threads(count: int) -> None:
    with open("/proc/self/maps", "rb") as maps:
        paths = {os.fsdecode(line.split(maxsplit=5)[-1].strip()) for line in maps if b"openblas" in line}
    for path in paths:
        with contextlib.suppress(OSError):  # not a library
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for name in _OPENBLAS_SETTERS:
                if hasattr(library, name):
                    getattr(library, name)(count)
