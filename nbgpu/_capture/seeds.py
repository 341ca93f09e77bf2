"""One draw per call from each of the notebook's generators, and the items' streams that derive from it."""

import functools
import hashlib
import os
import random
import sys
from types import ModuleType
from typing import Any

from nbgpu._imports import when_imported

Seed = dict[str, int]
"""A number of 62 bits for each of "random", "numpy" and "torch"."""

_LIBRARIES = ("random", "numpy", "torch")
_BITS = 62


def draw() -> Seed:
    """A library that the notebook has not imported has not been seeded either."""
    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    return {
        "random": random.getrandbits(_BITS),
        "numpy": int(numpy_random.randint(1 << _BITS, dtype="int64")) if numpy_random else _from_system(),
        "torch": int(torch.randint(1 << _BITS, (), device="cpu")) if torch else _from_system(),
    }


def from_number(number: int) -> Seed:
    digests = {name: hashlib.sha256(f"{name} {number}".encode()).digest() for name in _LIBRARIES}
    return {name: int.from_bytes(digest[:8], "big") >> (64 - _BITS) for name, digest in digests.items()}


def from_system() -> Seed:
    return {name: _from_system() for name in _LIBRARIES}


def hash_seed() -> str:
    """A PYTHONHASHSEED for all of a pool's workers, so that each goes through a set in the same order."""
    given = os.environ.get("PYTHONHASHSEED", "")
    return given if given.isdecimal() and int(given) < 1 << 32 else str(_from_system() & 0xFFFFFFFF)


def _from_system() -> int:
    return int.from_bytes(os.urandom(8), "big") >> (64 - _BITS)


class Seeder:
    """In a worker: seeds each library now, or as soon as it is imported.

    NumPy and torch's CPU generator are the same algorithm, and keep only 32 bits of a seed. So indices are
    counted rather than hashed, which cannot collide, and NumPy takes the even numbers and torch the odd.
    """

    def __init__(self) -> None:
        self._seed, self._index = from_system(), 0
        self._numpy_random: Any = None
        self._torch: Any = None
        when_imported("numpy.random", self._adopt_numpy)
        when_imported("torch", self._adopt_torch)

    def seed(self, seed: Seed, index: int) -> None:
        self._seed, self._index = seed, index
        random.seed(seed["random"] << 64 | index)
        if self._numpy_random:
            self._seed_numpy()
        if self._torch:
            self._seed_torch()

    def _adopt_numpy(self, module: ModuleType) -> None:
        self._numpy_random = module
        self._seed_numpy()

    def _adopt_torch(self, module: ModuleType) -> None:
        self._torch = module
        self._seed_torch()

    def _seed_numpy(self) -> None:
        self._numpy_random.seed(2 * (self._seed["numpy"] + self._index) & 0xFFFFFFFF)

    def _seed_torch(self) -> None:
        # `torch.manual_seed` takes a third of a millisecond, most of it to note a traceback for CUDA.
        number = self._seed["torch"] + self._index
        cuda = self._torch.cuda
        self._torch.default_generator.manual_seed(2 * number + 1 & 0xFFFFFFFF)
        if cuda.is_initialized():
            _seed_cuda(cuda, number)
        elif tracker := getattr(cuda, "_lazy_seed_tracker", None):
            tracker.queue_seed_all(functools.partial(_seed_cuda, cuda, number), [])
        else:
            cuda.manual_seed_all(number)


def _seed_cuda(cuda: Any, number: int) -> None:
    for generator in cuda.default_generators:
        generator.manual_seed(number)
