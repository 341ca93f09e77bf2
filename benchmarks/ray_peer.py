"""Items of 100 ms that read a large array: nbgpu on Ray against Ray's own actors, on two nodes.

    scripts/offline.sh python -m benchmarks.ray_peer

Both have warm workers and the array in place. The exit status is 1 if nbgpu takes over 1.05 times as long.
"""

import argparse
import os
import platform
import statistics
import sys
import time

import numpy
import ray
from ray.util import ActorPool
from tests.ray import cluster

import nbgpu

TARGET = 1.05
SECONDS = 0.1
MIB = 64


def work(data, index):
    time.sleep(SECONDS)  # as a GPU's work does, this leaves the cores free
    return int(data[index])


@ray.remote(num_cpus=1)
class Peer:
    def run(self, data, index):
        return work(data, index)


def compare(workers, items, repeats):
    data = numpy.arange(MIB << 17)
    stored, actors = ray.put(data), ActorPool([Peer.remote() for _ in range(workers)])
    with nbgpu.Pool(workers, ray="auto") as pool:
        ways = {
            "Ray": lambda: list(actors.map(lambda actor, i: actor.run.remote(stored, i), range(items))),
            "nbgpu": lambda: list(pool.map(lambda i: work(data, i), range(items), quiet=True)),
        }
        pool.restart()  # returns when every worker is ready
        runs = {name: [] for name in ways}
        for _ in range(1 + repeats):  # in turns, so that a busy moment hits both
            for name, way in ways.items():
                start, cpu = time.perf_counter(), time.process_time()
                assert way() == list(range(items))
                runs[name].append((time.perf_counter() - start, time.process_time() - cpu))
    return {name: each[1:] for name, each in runs.items()}  # the first warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4, choices=range(1, 9))
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    nodes = cluster.start(name="head")
    try:
        cluster.add_node(nodes, name="second")
        nodes.connect()
        runs = compare(options.workers, options.items, options.repeats)
    finally:
        cluster.stop(nodes)

    machine = f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    print(f"{machine}, Ray {ray.__version__}, Python {platform.python_version()}")
    print(f"{options.items} items of {SECONDS * 1000:.0f} ms, {options.workers} workers, {MIB} MiB of data.")
    print(f"Median of {options.repeats} (fastest to slowest), and the notebook's CPU time for an item.")
    medians = {}
    for name, each in runs.items():
        seconds, cpu = zip(*each, strict=True)
        medians[name], per_item = statistics.median(seconds), statistics.median(cpu) / options.items * 1000
        print(
            f"  {name:6} {medians[name]:.3f} s  ({min(seconds):.3f} to {max(seconds):.3f})  {per_item:.2f} ms"
        )
    ratio = medians["nbgpu"] / medians["Ray"]
    print(f"  nbgpu takes {ratio:.3f} times as long")
    if ratio > TARGET:
        sys.exit(f"The target is {TARGET} times as long.")


if __name__ == "__main__":
    main()
