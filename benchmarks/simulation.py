"""At what size the notebook becomes the bottleneck: the real scheduler, with simulated workers.

    python -m benchmarks.simulation

The notebook attends to one report at a time. That takes as long as the scheduler really computes, plus
--message-ms for Ray's calls and the rest of nbgpu, which benchmarks/ray_peer.py measures.
"""

import argparse
import heapq
import random
import time
from typing import NamedTuple

from nbgpu._engine.scheduler import End, Policy, Run, Scheduler

ITEM_SECONDS = (0.001, 0.01, 0.1, 1, 10)
ITEMS_PER_WORKER = 1000


class Outcome(NamedTuple):
    seconds: float
    batches: int
    scheduler_seconds: float
    workers_busy: float
    notebook_busy: float


def simulate(workers, items, item_seconds, message_seconds):
    """Each batch takes between half and one and a half times its items' mean."""
    scheduler, chance = Scheduler(), random.Random(0)
    for worker in range(workers):
        scheduler.ready(worker)
    scheduler.open(1, range(items), Policy())
    instructions, reports, runs = scheduler.instructions(), [], [0] * items
    now = worked = computed = 0.0
    batches = 0
    while instructions != [End(1)]:
        for instruction in instructions:
            assert isinstance(instruction, Run)
            now += message_seconds
            seconds = len(instruction.indices) * item_seconds * chance.uniform(0.5, 1.5)
            heapq.heappush(reports, (now + seconds, instruction.worker, instruction.indices, seconds))
        arrival, worker, indices, seconds = heapq.heappop(reports)
        start = time.thread_time()
        scheduler.succeeded(worker, indices, seconds)
        scheduler.finished(worker)
        scheduler.ready(worker)
        instructions = scheduler.instructions()
        spent = time.thread_time() - start
        now = max(now, arrival) + spent
        worked, computed, batches = worked + seconds, computed + spent, batches + 1
        for index in indices:
            runs[index] += 1
    assert set(runs) == {1}, "every item runs once"
    return Outcome(
        now, batches, computed, worked / workers / now, (computed + batches * message_seconds) / now
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--message-ms", type=float, default=2.5, help="the notebook's cost of one batch")
    options = parser.parse_args()
    print("workers      items  item (s)    batches  scheduler (s)  whole (s)  workers busy  notebook busy")
    for workers in options.workers:
        items = workers * ITEMS_PER_WORKER
        for seconds in ITEM_SECONDS:
            run = simulate(workers, items, seconds, options.message_ms / 1000)
            print(
                f"{workers:7,} {items:10,} {seconds:9g} {run.batches:10,} {run.scheduler_seconds:14.2f} "
                f"{run.seconds:10,.1f} {run.workers_busy:13.0%} {run.notebook_busy:14.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
