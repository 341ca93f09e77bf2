"""10,000 items under 200 random kills and interrupts, then 1,000 calls in a row.

    python benchmarks/soak.py

The exit status is 1 after a hang, a wrong or lost value, or growth in memory, descriptors, threads or
processes. It needs Linux or macOS, and uses the GPUs if there are any.
"""

import argparse
import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter

import numpy as np
import psutil
import torch

import nbgpu

WORKERS = 4
PER_MAP = 1_000
PATIENCE = 180  # seconds for one call; after that it is a hang
LARGE = 200_000  # elements: enough to travel by shared memory
ALLOWED_GROWTH = {"MiB here": 16, "MiB in workers": 32, "descriptors": 0, "threads": 0, "processes": 0}

TABLE = np.arange(LARGE)
RUNS = None  # a file that grows by one byte whenever an item begins


def work(number, pause):
    with open(RUNS, "ab", buffering=0) as runs:
        runs.write(b".")
    time.sleep(pause)
    value = {"number": int(TABLE[number % LARGE]), "random": random.random()}
    TABLE[:100] = -1  # No other item may see this.
    if number % 50 == 0:
        value["array"] = np.full(LARGE, number)
    if number % 50 == 25:
        value["tensor"] = torch.full((LARGE,), number, device=nbgpu.device())
    return value


def draw(_):
    return random.random()


def require(condition, complaint):
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def check(value, number, drawn):
    large = {0: "array", 25: "tensor"}.get(number % 50)
    plain = {key: part for key, part in value.items() if key != large}
    require(plain == {"number": number % LARGE, "random": drawn}, f"item {number} gave {value}")
    if large:
        require(int((value[large] == number).sum()) == LARGE, f"item {number} gave {value}")


def call(function, *args, **options):
    """Interrupts land only inside this, as a notebook's do only inside a cell."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
    return function(*args, **options)


class Chaos(threading.Thread):
    """Kills a worker or interrupts the call, each time that enough items have begun."""

    def __init__(self, pool, events, items, dice):
        super().__init__(daemon=True)
        self.counts = Counter()
        self.interrupted_at = 0.0
        self.is_over = threading.Event()
        self._pool, self._dice = pool, random.Random(dice.random())
        self._moments = sorted(dice.randrange(items * 9 // 10) for _ in range(events))
        self._landed = False
        signal.signal(signal.SIGUSR1, self._interrupt)  # SIGINT stays free to stop the script.

    def run(self):
        for moment in self._moments:
            strike = self._dice.choice([self._kill, self._signal])
            while os.path.getsize(RUNS) < moment or not strike():
                if self.is_over.wait(self._dice.uniform(0, 0.01)):
                    return

    def _kill(self):
        if not (pids := [worker.pid for worker in self._pool.status() if worker.pid]):
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            victim = psutil.Process(self._dice.choice(pids))
            if psutil.Process() in victim.parents() and victim.status() != psutil.STATUS_ZOMBIE:
                victim.kill()
                self.counts["kills"] += 1
                return True
        return False

    def _signal(self):
        self._landed = None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while self._landed is None and not self.is_over.wait(0.001):
            continue
        return self._landed

    def _interrupt(self, _, frame):
        is_in_call = any(each.f_code is call.__code__ for each, _ in traceback.walk_stack(frame))
        if is_in_call:
            self.counts["interrupts"] += 1
            self.interrupted_at = time.monotonic()
        self._landed = is_in_call
        if is_in_call:
            raise KeyboardInterrupt(self)


def finish_map(pool, items, seed, chaos, waits):
    """Retry, as a user would, until every item has its value."""
    results, kept, earlier = None, {}, nbgpu.last()
    while len(kept) < len(items):
        try:
            if results is None:
                call(pool.starmap, work, items, seed=seed, keep_going=True, quiet=True)
            else:
                call(results.retry)
        except KeyboardInterrupt as interrupt:
            if interrupt.args != (chaos,):
                raise
            waits.append(time.monotonic() - chaos.interrupted_at)
        except nbgpu.WorkerDied as error:  # One slot's workers were killed again and again while starting.
            require("could not start" in str(error), repr(error))
        if nbgpu.last() is not earlier:
            results = nbgpu.last()
            completed = results.completed
            require(all(completed.get(i) is value for i, value in kept.items()), "a finished value was lost")
            odd = [error for error in results.errors.values() if not isinstance(error, nbgpu.WorkerDied)]
            require(not odd, f"an item failed with {odd[:1]}")
            kept = completed
    return results


def run_under_chaos(pool, count, events, dice):
    starts = range(0, count, PER_MAP)
    draws = [call(pool.map, draw, range(PER_MAP), seed=start, quiet=True) for start in starts]
    os.truncate(RUNS, 0)
    chaos, waits, began = Chaos(pool, events, count, dice), [], time.monotonic()
    chaos.start()
    for start, drawn in zip(starts, draws, strict=True):
        # Most items are instant, so that kills hit the middle of batches.
        items = [(n, dice.choice([0, 0, 0, 0.03])) for n in range(start, min(start + PER_MAP, count))]
        for i, value in enumerate(finish_map(pool, items, start, chaos, waits)):
            check(value, start + i, drawn[i])
    chaos.is_over.set()
    chaos.join()
    kills, interrupts, again = (
        chaos.counts["kills"],
        chaos.counts["interrupts"],
        os.path.getsize(RUNS) - count,
    )
    print(
        f"{count:,} items under {kills} kills and {interrupts} interrupts "
        f"in {time.monotonic() - began:.0f} s: every value is right. "
        f"{again} runs were cut short and repeated. "
        f"An interrupt returned within {max(waits, default=0):.2f} s.",
        flush=True,
    )
    require(kills + interrupts == events, "the items ended before all the kills and interrupts had landed")
    require(again <= kills + interrupts * WORKERS, "items that had finished ran again")


def run_in_a_row(pool, count):
    """Every tenth call has new data, and every seventh an item that raises."""
    global TABLE
    drawn = call(pool.map, draw, range(8), seed=0, quiet=True)
    for turn in range(count):
        if turn % 10 == 0:
            TABLE = np.append(np.arange(LARGE), turn)
        items = [(turn + 25 * i, -1 if turn % 7 == i == 0 else 0) for i in range(8)]
        results = call(pool.starmap, work, items, seed=0, keep_going=True, quiet=True)
        failed = {i: type(error) for i, error in results.errors.items()}
        require(failed == ({} if turn % 7 else {0: ValueError}), f"call {turn} gave {results.errors}")
        for i, value in results.completed.items():
            check(value, items[i][0], drawn[i])


def footprint(pool):
    """With every worker there, warm and at rest."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
    while [worker.state for worker in pool.status()] != ["idle"] * WORKERS:
        time.sleep(0.05)
    run_in_a_row(pool, 50)
    gc.collect()
    time.sleep(1)
    own = psutil.Process()
    workers = own.children(recursive=True)
    return {
        "MiB here": own.memory_info().rss >> 20,
        "MiB in workers": sum(each.memory_info().rss for each in workers) >> 20,
        "descriptors": sum(each.num_fds() for each in [own, *workers]),
        "threads": sum(each.num_threads() for each in [own, *workers]),
        "processes": len(workers),
    }


def main():
    global RUNS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--calls", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (
        tempfile.NamedTemporaryFile() as runs,
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(nowhere),  # nbgpu's summaries of the failures, which are intended
        nbgpu.Pool(WORKERS) as pool,
    ):
        RUNS = runs.name
        stages = {"at the start": footprint(pool)}
        run_under_chaos(pool, options.items, options.events, random.Random(options.seed))
        stages["after the kills"] = footprint(pool)
        began = time.monotonic()
        run_in_a_row(pool, options.calls)
        print(f"{options.calls:,} calls in a row in {time.monotonic() - began:.0f} s: every value is right.")
        stages["after the calls"] = footprint(pool)
        workers = psutil.Process().children(recursive=True)
    print(f"\n| | {' | '.join(ALLOWED_GROWTH)} |\n|{' --- |' * (len(ALLOWED_GROWTH) + 1)}")
    for stage, figures in stages.items():
        print(f"| {stage} | {' | '.join(map(str, figures.values()))} |")
    for stage, figures in stages.items():
        for name, allowed in ALLOWED_GROWTH.items():
            require(figures[name] <= stages["at the start"][name] + allowed, f"more {name} {stage}")
    require(not psutil.wait_procs(workers, timeout=5)[1], "processes outlived the pool")
    print("\nPassed.")


if __name__ == "__main__":
    main()
