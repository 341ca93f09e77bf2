"""What the check's workers run, and the known values that travel to them and back."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from nbgpu._devices import host, identity

# Elements of 4 bytes. Tensors travel alone from 16 MiB on, and bundled with others below that.
_SIZES = (250, 1 << 19, 17 << 18)


def pattern(number: int, device: torch.device) -> list[torch.Tensor]:
    """Tensors without a zero, in which each value tells its position and `number`."""
    return [torch.arange(number + 1, number + 1 + size, dtype=torch.int32).to(device) for size in _SIZES]


def is_pattern(tensors: list[torch.Tensor], number: int, device: torch.device) -> bool:
    pairs = zip(tensors, pattern(number, torch.device("cpu")), strict=True)
    return all(tensor.device == device and torch.equal(tensor.cpu(), known) for tensor, known in pairs)


def answer(tensors: list[torch.Tensor], number: int, reply: int, on_gpu: bool) -> tuple[bool, bool, Any]:
    """Check a pattern that was sent to this worker, and reply with another.

    Returns whether it has arrived whole, whether it came in shared memory, and this worker's own pattern.
    """
    device = identity.device() if on_gpu else torch.device("cpu")
    return is_pattern(tensors, number, device), bool(host.Mapping.alive), pattern(reply + _index(), device)


def compute() -> tuple[bool, bool, int]:
    """Whether this worker has a GPU, whether it multiplies matrices as the CPU does, and its process id."""
    device = identity.device()
    matrix = torch.arange(64 * 64).reshape(64, 64).remainder(7).float()  # exact in any precision
    product = matrix.to(device) @ matrix.to(device).add(1)
    return device.type != "cpu", torch.equal(product.cpu(), matrix @ matrix.add(1)), os.getpid()


def sum_ranks() -> tuple[str, list[float]]:
    """The group's library, and the different values in a sum to which rank r has given r + 1."""
    total = torch.full([1 << 18], torch.distributed.get_rank() + 1.0, device=identity.device())
    torch.distributed.all_reduce(total)
    return str(torch.distributed.get_backend()), sorted(set(total.tolist()))


def wait_for_interrupt(mark: Path) -> None:
    """Run until interrupted, and write to the file `mark` how far that has got."""
    try:
        mark.write_text("waiting")
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        mark.write_text("interrupted")
        raise


def _index() -> int:
    return identity.own.index if identity.own else 0
