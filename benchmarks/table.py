"""The steps that time nbgpu beside the others."""

import functools
import heapq
import importlib
import os
import random
import signal
import time

import torch

from benchmarks.bench import WORKERS, check

TINY_ITEMS = 5_000
HEAVY = ("torch", "pandas", "sklearn", "transformers")


def warm(bench):
    sample = functools.partial(bench.time_map, bench.cell.square, [2, 3], [4, 9])
    sample()
    bench.record("warm", bench.repeat(sample, most=101, seconds=1))


def warm_libraries(bench):
    """Both sides have libraries whose settings nbgpu carries."""
    for name in HEAVY:
        importlib.import_module(name)
    bench.crew.map(_import_all, range(WORKERS))
    sample = functools.partial(bench.time_map, bench.cell.square, [2, 3], [4, 9])
    sample()
    bench.record("warm-libraries", bench.repeat(sample, most=101, seconds=1))


def _import_all(_):
    return [importlib.import_module(name).__name__ for name in HEAVY]


def tiny(bench):
    items = range(bench.scaled(TINY_ITEMS, 50))
    sample = functools.partial(bench.time_map, bench.cell.square_by_numpy, items, [i * i for i in items])
    if bench.name != "nbgpu":
        return bench.record("tiny", bench.repeat(sample, most=15, seconds=1))
    off, on = zip(*bench.repeat(lambda: (sample(seed="off"), sample()), most=15), strict=True)
    bench.record("tiny", off)
    bench.record("tiny-seeded", on)
    # The workers seed at the same time, so an item costs its worker more than it adds to the call.
    bench.record("seeding", [(b - a) * WORKERS / len(items) for a, b in zip(off, on, strict=True)])


def time_global(bench, kind, *, size=None, indexing=False, calls=1):
    """The seconds of each of `calls` calls that use one new global. The first includes sending it."""
    cell, size = bench.cell, size or bench.size
    start, total = bench.fresh_global(kind, size)
    if indexing:
        count = bench.scaled(1_000, 20)
        items = [i * (size // 8 // count) for i in range(count)]
        closure, fn, expected = cell.element_of_global, cell.element, [start + i for i in items]
    else:
        items = range(4)
        closure, fn, expected = cell.total_of_global, cell.total, [total + i for i in items]
    try:
        sharing = bench.timed(lambda: bench.crew.share(cell.X))[0] if bench.is_tuned else 0
        times = [bench.time_map(fn if bench.is_tuned else closure, items, expected) for _ in range(calls)]
    finally:
        if bench.is_tuned:
            bench.crew.unshare()
        cell.X = None
    return [sharing + times[0], *times[1:]]


def first_and_again(bench, key, kind, **how):
    first, again = zip(
        *bench.repeat(lambda: time_global(bench, kind, calls=2, **how), seconds=3), strict=True
    )
    bench.record(key, first)
    bench.record(f"{key}-again", again)


def numpy(bench):
    first_and_again(bench, "numpy", "numpy")


def tensor(bench):
    first_and_again(bench, "tensor", "cpu")


def cuda(bench):
    bench.record("cuda", bench.repeat(lambda: time_global(bench, "cuda")[0]))
    if bench.name == "nbgpu":
        os.environ["NBGPU_TRANSFER"] = "host"
        try:
            bench.record("cuda-host", bench.repeat(lambda: time_global(bench, "cuda")[0]))
        finally:
            del os.environ["NBGPU_TRANSFER"]


def index(bench):
    first_and_again(bench, "index", "cuda", indexing=True)


def time_return(bench, fn, device, **options):
    items = [(bench.fresh_start(), bench.size // 2 // 8) for _ in range(2)]
    torch.zeros(1, device=bench.device)  # The notebook's own context is not the contestant's cost.
    seconds, results = bench.timed(lambda: bench.crew.map(fn, items, **options))
    for (start, count), result in zip(items, results, strict=True):
        check(result.device.type, device)
        check(torch.equal(result, torch.arange(start, start + count, device=device)), True)
    return seconds


def to_cpu(bench):
    fn, options = (bench.cell.make, {"to": "cpu"}) if bench.name == "nbgpu" else (bench.cell.make_on_host, {})
    bench.record("to-cpu", bench.repeat(lambda: time_return(bench, fn, "cpu", **options)))


def to_gpu(bench):
    bench.record("to-gpu", bench.repeat(lambda: time_return(bench, bench.cell.make, bench.device)))


def restart(bench):
    pool = bench.crew.pool

    def kill_all(pids):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        while pids & {worker.pid for worker in pool.status()}:
            time.sleep(0.001)

    def sample(lose_workers):
        bench.warm(bench.crew)
        pids = {worker.pid for worker in pool.status()}
        seconds, (_, [(pid, value)]) = bench.timed(
            lambda: (lose_workers(pids), pool.map(bench.cell.first_result, [1]))
        )
        check((pid in pids, value), (False, 7))
        return seconds

    bench.record("restart", bench.repeat(lambda: sample(lambda _: pool.restart())))
    bench.record("replace", bench.repeat(lambda: sample(kill_all)))


def train(bench):
    crews = bench.crews(1, 2, 4, 8)
    bench.warm_for_training(crews)
    for crew in crews:
        samples = bench.repeat(lambda crew=crew: bench.time_trainings(crew, 16)[0], least=2, seconds=3)
        bench.record(f"train-{crew.workers}", samples)


def uneven(bench):
    [crew] = bench.crews(4)
    draw = random.Random(0)
    weights = [draw.lognormvariate(0, 1.5) for _ in range(64)]
    lengths = [weight * bench.scaled(5.0, 0.4) / sum(weights) for weight in weights]
    free_at = [0.0] * crew.workers
    for length in lengths:
        heapq.heapreplace(free_at, free_at[0] + length)
    bench.record("uneven", [max(free_at)], who="ideal")
    bench.record("uneven", bench.repeat(lambda: bench.time_map(bench.cell.pause, lengths, lengths, crew)))
