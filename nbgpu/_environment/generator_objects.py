"""The random generators that a program makes itself: Python's, NumPy's two, and torch's."""

import random
import sys
from typing import Any

from nbgpu._util.libraries import package_of


def _library(cls: type) -> str | None:
    for base in cls.__mro__:
        if base is random.Random:
            return None if issubclass(cls, random.SystemRandom) else "random"
        if base.__name__ in ("Generator", "RandomState") and package_of(base) in ("numpy", "torch"):
            return package_of(base)
    return None


def is_generator_class(cls: type) -> bool:
    return _library(cls) is not None


def state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    if _library(type(generator)) == "numpy":
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def put_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def draw(generator: Any) -> int:
    """Advance it, and give a number of 31 bits or more."""
    match _library(type(generator)):
        case "random":
            return int(generator.getrandbits(62))
        case "numpy":
            return int.from_bytes(generator.bytes(7), "big")
    return int(sys.modules["torch"].randint(1 << 62, (), generator=generator, device=generator.device))


def branch(generator: Any, index: int) -> None:
    """Put it on a stream that depends only on its state and on `index`."""
    number = draw(generator) + index
    match _library(type(generator)):
        case "random":
            generator.seed(number)
        case "numpy":
            bits = getattr(generator, "bit_generator", None) or generator._bit_generator
            put_state(generator, {**state_of(generator), **type(bits)(number).state, "has_gauss": 0})
        case _:
            generator.manual_seed(number)
