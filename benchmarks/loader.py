"""One shuffled epoch over a TensorDataset: nbgpu.DataLoader against torch's with num_workers=0.

    python benchmarks/loader.py

The data is on the GPU if there is one. There, the exit status is 1 unless nbgpu is 40 times as fast.
"""

import argparse
import os
import platform
import statistics
import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

import nbgpu

ROWS, COLUMNS, BATCH = 60_000, 784, 256
TARGET = 40


def epoch_ms(loader, device):
    start = time.perf_counter()
    for _ in loader:
        pass
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def check_batches(loaders):
    epochs = []
    for loader in loaders:
        torch.manual_seed(0)
        epochs.append(list(loader))
    torch.testing.assert_close(*epochs, rtol=0, atol=0)


def compare(title, dataset, device, repeats):
    loaders = {
        "torch": DataLoader(dataset, BATCH, shuffle=True),
        "nbgpu": nbgpu.DataLoader(dataset, BATCH, shuffle=True),
    }
    check_batches(loaders.values())  # warms both up, too
    times = {name: [] for name in loaders}
    for _ in range(repeats):  # in turns, so that a busy moment hits both
        for name, loader in loaders.items():
            times[name].append(epoch_ms(loader, device))
    print(f"\n{title}")
    for name, each in times.items():
        print(f"  {name}  {statistics.median(each):8.1f} ms  ({min(each):.1f} to {max(each):.1f})")
    ratio = statistics.median(times["torch"]) / statistics.median(times["nbgpu"])
    print(f"  nbgpu is {ratio:.1f} times as fast")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"no GPU, {os.cpu_count()} cores"
    print(f"{hardware}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"Batch {BATCH}, shuffled. Median of {repeats} epochs (fastest to slowest).")
    table = TensorDataset(torch.rand(ROWS, COLUMNS, device=device), torch.randint(10, (ROWS,), device=device))
    ratio = compare(f"TensorDataset, {ROWS:,} x {COLUMNS}", table, device, repeats)
    compare("80% of it, by random_split", random_split(table, [0.8, 0.2])[0], device, repeats)
    if device == "cuda" and ratio < TARGET:
        sys.exit(f"The target is {TARGET} times as fast.")


if __name__ == "__main__":
    main()
