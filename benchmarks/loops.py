"""The steps that time a loop on one warm worker, beside the plain `for` loop in the same process."""

import contextlib
import gc
import importlib.util
import itertools
import os
import time
from unittest import mock

import psutil
import torch

from benchmarks import gpu_memory, loop_cases
from benchmarks.bench import WrongResult, check
from benchmarks.contestants import Nbgpu, joblib_with_one_worker
from benchmarks.steps import BY_HOST, PLAIN, STEPS

_JOBLIB_SECONDS = 5  # after which it is given no more items


class Loops:
    """Runs the section's steps in one process, and keeps nbgpu's pool between them."""

    def __init__(self, bench):
        self._bench, self._step = bench, None
        self._pool = None

    def run(self, step):
        bench, self._step = self._bench, step
        if missing := [name for name in STEPS[step].libraries if not importlib.util.find_spec(name)]:
            return bench.note(f"skipped: {missing[0]} is not installed")
        if bench.who == "joblib":
            self._by_joblib()
        elif bench.who == BY_HOST:
            with mock.patch.dict(os.environ, NBGPU_TRANSFER="host"):
                self._by_nbgpu()
        else:
            self._by_nbgpu()

    def stop(self):
        if self._pool:
            self._pool.terminate()

    def _by_nbgpu(self):
        bench, step = self._bench, self._step
        if bench.who != BY_HOST:
            self._replace_workers()
        with self._loop() as loop:
            expected = self._time_plain(loop) if bench.who != BY_HOST else _plain(loop, loop.items)
            pool = self._pool = self._pool or Nbgpu(1).pool

            def run(loop):
                return pool.map(loop.body, loop.items, **({"share": list(loop.share)} if loop.share else {}))

            def sample():
                seconds, values = bench.timed(lambda: run(loop))
                check_values(values, expected, loop.tolerance)
                return seconds

            with self._loop(trial=True) as trial:
                run(trial)
            with self._peak_memory(bench.who):
                bench.record(step, [sample()])
                bench.record(f"{step}-again", bench.repeat(sample, least=1, most=5, seconds=2.5))

    def _time_plain(self, loop):
        bench, expected = self._bench, []

        def sample():
            seconds, expected[:] = bench.timed(lambda: _plain(loop, loop.items))
            return seconds

        _plain(loop, loop.items[:2])  # loads its kernels, and compiles
        _free_memory()
        with self._peak_memory(PLAIN):
            bench.record(self._step, bench.repeat(sample, least=1, most=5, seconds=2.5), who=PLAIN)
        return expected

    def _by_joblib(self):
        """It pickles the closure for each batch of items, so most of these loops would take it minutes."""
        bench = self._bench
        with self._loop(trial=True) as trial:
            joblib_with_one_worker(trial.body, trial.items[:1])
        with self._loop() as loop:
            deadline = time.monotonic() + _JOBLIB_SECONDS * bench.effort
            items = itertools.takewhile(lambda _: time.monotonic() < deadline, loop.items)
            seconds, values = bench.timed(lambda: joblib_with_one_worker(loop.body, items))
            check_values(values, _plain(loop, loop.items[: len(values)]), loop.tolerance)
            if len(values) == len(loop.items):
                bench.record(self._step, [seconds])
            else:
                bench.note(f"stopped after {seconds:.3g} s, at {len(values):,} of {len(loop.items):,} items")

    @contextlib.contextmanager
    def _loop(self, trial=False):
        """The step's loop, with its model and data as globals of `__main__`."""
        loop = getattr(loop_cases, self._step.replace("-", "_"))(self._bench, trial)
        notebook = vars(self._bench.cell)
        before = {name: notebook[name] for name in loop.names}
        notebook.update(loop.names)
        loop.names.clear()
        _free_memory()
        try:
            yield loop
        finally:
            notebook.update(before)
            _free_memory()

    def _replace_workers(self):
        """A new worker has no CUDA context yet, which would count in the plain loop's peak."""
        if self._pool:
            used = [psutil.Process(worker.pid) for worker in self._pool.status() if worker.pid]
            self._pool.restart()
            psutil.wait_procs(used, timeout=5)

    @contextlib.contextmanager
    def _peak_memory(self, who):
        if self._bench.device != "cuda" or not STEPS[self._step].needs_gpu:
            yield
            return
        uuid = str(torch.cuda.get_device_properties(0).uuid).removeprefix("GPU-")
        with gpu_memory.peak(f"GPU-{uuid}") as peak:
            yield
        if peak:
            self._bench.record(f"{self._step}-memory", peak, who=who)


def check_values(values, expected, tolerance):
    check(len(values), len(expected))
    for index, (value, wanted) in enumerate(zip(values, expected, strict=True)):
        if not tolerance:
            check(value, wanted)
            continue
        value, wanted = torch.as_tensor(value), torch.as_tensor(wanted)
        check((value.shape, value.dtype, value.device), (wanted.shape, wanted.dtype, wanted.device))
        error, allowed = (value - wanted).abs().max(), tolerance * wanted.abs().max()
        if not error <= allowed:  # so that a NaN fails
            raise WrongResult(f"item {index} is {error:.3g} from the plain loop's; {allowed:.3g} is allowed")


def _plain(loop, items):
    return [loop.body(item) for item in items]


def _free_memory():
    gc.collect()
    torch.cuda.empty_cache()
