"""Gives the libraries that are loaded already the numbers of threads that the variables name.

Each reads its variable once, as it is loaded. But a template imports them with one thread, and a worker's
share of the cores changes as its pool grows.
"""

import os
import sys

import threadpoolctl

from nbgpu._util import libraries

_VARIABLES = {  # by threadpoolctl's name for a library
    "openmp": "OMP_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "openblas": "OPENBLAS_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
}


def follow_variables() -> None:
    """Set the threads of each library that is loaded. Any other will read its variable by itself."""
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        count = _count(_VARIABLES.get(library.internal_api, ""))
        if count not in (None, library.num_threads):
            library.set_num_threads(count)
    for package, (variable, set_threads) in libraries.THREAD_POOLS.items():
        if (module := sys.modules.get(package)) and (count := _count(variable)):
            set_threads(module, count)


def _count(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) or None if value.isdecimal() else None
