"""What a step works with: the contestant's workers, the notebook's names, a stopwatch and checks."""

import itertools
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks import contestants

WORKERS = 2
MIB = 1 << 20


class WrongResult(Exception):
    pass


def check(got, expected):
    if got != expected:
        raise WrongResult(f"expected {str(expected)[:200]}, got {str(got)[:200]}")


class Bench:
    def __init__(self, settings, send):
        self.name, self.device = settings["contestant"], settings["device"]
        self.small, self.cores, self.effort = settings["small"], settings["cores"], settings["effort"]
        self.who = self.name  # or its tuned idiom
        self.size = self.scaled(512 * MIB, 4 * MIB)
        self.crew = None
        self._settings, self._send = settings, send
        self._crews = {}
        self._starts = itertools.count(1)
        self._losses = None
        self.cell = sys.modules["__main__"]
        path = Path(__file__).with_name("work.py")
        exec(compile(path.read_text(), str(path), "exec"), vars(self.cell))

    @property
    def is_tuned(self):
        return self.who == "script" or self.who.endswith(" tuned")

    def scaled(self, full, small):
        return small if self.small else full

    def record(self, key, samples, who=None):
        self._send(key=key, who=who or self.who, samples=samples)

    def note(self, text):
        """Say why this step has no figure."""
        self._send(note=text)

    def timed(self, call):
        """The seconds that it takes, with what it has queued on the GPU, and its value."""
        self._synchronize()
        start = time.perf_counter()
        value = call()
        self._synchronize()
        return time.perf_counter() - start, value

    def repeat(self, sample, *, most=7, least=None, seconds=2.0):
        """Samples for as long as another one fits into `seconds`. A slow peer gets only one."""
        effort = self.effort
        least = least or (3 if self.name in ("nbgpu", "script") else 1)
        least, most = self.scaled((least, max(least, round(most * effort))), (1, 2))
        samples, start = [], time.perf_counter()
        while len(samples) < most:
            samples.append(sample())
            with_another = (time.perf_counter() - start) * (1 + 1 / len(samples))
            if len(samples) >= least and with_another > seconds * effort:
                break
        return samples

    def time_map(self, fn, items, expected, crew=None, **options):
        crew = crew or self.crew
        run = crew.map_chunks if self.is_tuned else crew.map
        seconds, values = self.timed(lambda: run(fn, items, **options))
        check(list(values), expected)
        return seconds

    def fresh_start(self):
        """A number from which no array has counted up yet."""
        return next(self._starts)

    def fresh_global(self, kind, size):
        """Bind `X` to content that no call has seen. Give its first element, and the sum of all."""
        self.cell.X = None
        start, count = self.fresh_start(), size // 8
        if kind == "numpy":
            self.cell.X = np.arange(start, start + count, dtype=np.int64)
        else:
            self.cell.X = torch.arange(start, start + count, device=self.device if kind == "cuda" else "cpu")
        return start, count * start + count * (count - 1) // 2

    def cold_start(self):
        def first_result():
            self.crew = self._start(WORKERS)
            return self.crew.map(self.cell.first_result, [1])

        seconds, [(_, value)] = self.timed(first_result)
        check(value, 7)
        self.record("cold", [seconds])

    def warm(self, crew):
        """Until every worker has imported torch and used the device."""
        threads = {}
        while len(threads) < crew.workers:
            threads.update(crew.map(self.cell.warm_up, range(crew.workers)))
        return max(threads.values())

    def crews(self, *counts):
        """Warm crews of these sizes, started side by side. They last until the process ends."""
        crews = [self._crews.get(count) or self._start(count) for count in counts]
        side_by_side(self.warm, crews)
        return crews

    def stop_crews(self):
        crews, self._crews = list(self._crews.values()), {}
        side_by_side(lambda crew: crew.stop(), crews)

    def time_trainings(self, crew, count):
        """The seconds for that many, each checked against the plain loop, and the workers that took part."""
        kinds = [(seed, self.scaled(300, 5)) for seed in range(4)]
        self._losses = self._losses or [self.cell.train(item)[1] for item in kinds]
        items = [kinds[i % len(kinds)] for i in range(count)]
        seconds, results = self.timed(lambda: crew.map(self.cell.train, items))
        check(len(results), count)
        for (seed, _), (_, loss) in zip(items, results, strict=True):
            if not math.isclose(loss, self._losses[seed], rel_tol=1e-2):
                check(loss, self._losses[seed])
        return seconds, {pid for pid, _ in results}

    def warm_for_training(self, crews):
        """A process's first training imports much of torch, and loads its GPU kernels."""

        def warm(crew):
            seen = set()
            while len(seen) < crew.workers:
                seen.update(pid for pid, _ in crew.map(self.cell.train, [(0, 20)] * crew.workers))

        self.cell.train((0, 1))  # not while other threads are pickling torch's modules
        side_by_side(warm, crews)

    def _start(self, count):
        self._crews[count] = contestants.start(self.name, count, self.cores, self._settings["scratch"])
        return self._crews[count]

    def _synchronize(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def side_by_side(function, crews):
    if len(crews) < 2:  # Some peers work only in the thread that started them.
        return [function(crew) for crew in crews]
    with ThreadPoolExecutor(len(crews)) as threads:
        return list(threads.map(function, crews))
