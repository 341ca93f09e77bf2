"""The best that joblib reaches on each loop's work, when all is done by hand and beforehand.

One set of loky workers serves all rows and core counts. Each worker builds the row's model and data itself,
so only the bounds of a chunk are sent, and its values back. To use fewer workers is to make fewer chunks.
"""

import contextlib
import gc
import itertools
import math
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import psutil
from joblib.externals import loky

from benchmarks.speedups import values
from benchmarks.speedups.cases import CASES, WARM_UP_LENGTH

_COUNTS = (1, 2, 4, 8, 16)
_TRIAL = 10  # A count of workers is tried on a tenth of the items, or on one item for each.
_GPU_BYTES_FOR_A_WORKER = 4 << 30
_LIMIT = 120  # seconds for a task

_names: dict[str, Any] = {}  # in a worker, the globals of the row's cells


def measure(
    rows: list[str], core_counts: list[int], options: Namespace, gpu_bytes: int | None
) -> Iterator[dict[str, Any]]:
    """A record for each row and core count. Its values are checked when it meets the plain loop's record."""
    size = max(2, min(_COUNTS[-1], max(core_counts), (gpu_bytes or sys.maxsize) // _GPU_BYTES_FOR_A_WORKER))
    parallel = joblib.Parallel(size, batch_size=1, pre_dispatch="all", timeout=_LIMIT)
    with tempfile.TemporaryDirectory() as scratch, _ending_workers():
        for row in rows:
            length, folder = CASES[row].length_for(options.scale, small=options.small), Path(scratch, row)
            folder.mkdir()
            waiting = list(core_counts)
            try:
                tasks = [joblib.delayed(_prepare)(row, length, options.small, folder, size)] * size
                counts = dict(parallel(tasks))
                for cores in core_counts:
                    with _on_cores([os.getpid(), *counts], cores):
                        record = _tuned(parallel, max(counts.values()), min(size, 2 * cores), cores)
                    yield {"row": row, "cores": cores, "key": "joblib", "length": length, **record}
                    waiting.remove(cores)
            except Exception as error:
                text = f"{type(error).__name__}: {error}"
                yield from ({"row": row, "cores": each, "key": "joblib", "error": text} for each in waiting)


def _tuned(parallel: joblib.Parallel, items: int, most: int, cores: int) -> dict[str, Any]:
    """Try up to `most` workers on a part of the items, and time the best count on all of them."""

    def run(workers: int, count: int) -> tuple[float, list[np.ndarray]]:
        bounds = itertools.pairwise(count * each // workers for each in range(workers + 1))
        tasks = [joblib.delayed(_run_chunk)(*each, max(1, cores // workers)) for each in bounds]
        start = time.perf_counter()
        chunks = parallel(tasks)
        return time.perf_counter() - start, chunks

    def foreseen(workers: int) -> float:
        each = max(1, items // _TRIAL // workers)
        return run(workers, each * workers)[0] / each * math.ceil(items / workers)

    trials = {workers: foreseen(workers) for workers in sorted({min(each, most, items) for each in _COUNTS})}
    best = min(trials, key=trials.__getitem__)
    seconds, chunks = run(best, items)
    return {
        "seconds": seconds,
        "workers": best,
        "trials": trials,
        "values": values.sample(values.flat(chunks)),
    }


@contextlib.contextmanager
def _on_cores(pids: list[int], count: int) -> Iterator[None]:
    """Hold all threads of these processes to so many cores."""

    def pin(cores: list[int]) -> None:
        for thread in (thread for pid in pids for thread in psutil.Process(pid).threads()):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    usable = sorted(os.sched_getaffinity(0))
    pin(usable[:count])
    try:
        yield
    finally:
        pin(usable)


@contextlib.contextmanager
def _ending_workers() -> Iterator[None]:
    """joblib would leave its workers, and their GPU memory, for minutes."""
    try:
        yield
    finally:
        loky.get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _prepare(row: str, length: int, small: bool, folder: Path, workers: int) -> tuple[int, int]:
    """In a worker: run the row's cells, and warm up. Gives its process id and the number of items."""
    import torch

    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf  # Or loky replaces a worker that has grown.
    own = folder / str(os.getpid())
    own.mkdir()
    os.chdir(own)
    while len(os.listdir(folder)) < workers:  # so that each worker takes one of these tasks
        time.sleep(0.01)
    _names.clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.set_num_threads(1)
    case = CASES[row]
    _names["__name__"] = "__main__"
    exec("\n".join([case.first_cell(small=small), case.model, case.function]), _names)
    for each in WARM_UP_LENGTH, length:
        exec(f"{case.inputs_cell(each)}\nitems = {case.items}", _names)
        if not isinstance(_names["items"], torch.utils.data.DataLoader):
            _names["items"] = list(_names["items"])
        if each == WARM_UP_LENGTH:
            _run_chunk(0, 1, 1)
    return os.getpid(), len(_names["items"])


def _run_chunk(start: int, stop: int, threads: int) -> np.ndarray:
    """In a worker: the values of these items. Of a `DataLoader`, it reads its own part of the data set."""
    import torch
    from torch.utils.data import DataLoader, Subset

    torch.set_num_threads(threads)
    items = _names["items"]
    if isinstance(items, DataLoader):
        size = items.batch_size
        chunk = DataLoader(Subset(items.dataset, range(start * size, stop * size)), size)
    else:
        chunk = items[start:stop]
    return values.flat([_names["work"](item) for item in chunk])
