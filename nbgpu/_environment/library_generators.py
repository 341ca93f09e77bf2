"""The random generators that libraries make as they are imported, such as `sympy.core.random.rng`.

One that has taken its seed from the system must take another in each fork, or all workers would draw the same
numbers from it. And a data set that draws from any of them is read by the notebook.
"""

import contextlib
import gc
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._environment.generator_objects import is_generator_class

_SYSTEM_SEED_BITS = 96  # NumPy takes 128 from the system, and nobody types that many

_made: list[Any] = []  # by imports whose objects the garbage collector no longer lists
_unseeded: dict[int, Any] = {}  # by id: Python's generators, and NumPy's bit generators


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """A block of imports, after which the process is to be forked."""
    usual = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        _unseeded.pop(id(self), None)
        if a is None:
            _unseeded[id(self)] = self
        usual(self, a, version)

    random.Random.seed = seed  # type: ignore[method-assign]
    try:
        yield
    finally:
        random.Random.seed = usual  # type: ignore[method-assign]
    bits = getattr(sys.modules.get("numpy.random"), "BitGenerator", ())
    for each in _instances(lambda cls: issubclass(cls, bits)):
        entropy = getattr(each._seed_seq, "entropy", None)
        if isinstance(entropy, int) and entropy.bit_length() > _SYSTEM_SEED_BITS:
            _unseeded[id(each)] = each
    _made.extend(_instances(is_generator_class))


def reseed() -> None:
    """In a fork: give those that the system has seeded new seeds."""
    for each in list(_unseeded.values()):
        if isinstance(each, random.Random):
            each.seed()
        else:
            each.state = type(each)().state


def find() -> list[Any]:
    """All of this process's generators. That takes milliseconds, and holds them."""
    return [*_made, *_instances(is_generator_class)]


def _instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    objects = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, objects)}
    wanted = {key for key, kind in kinds.items() if is_wanted(kind)}
    return [each for each in objects if id(type(each)) in wanted]
