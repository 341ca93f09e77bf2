"""Turns the arguments of `nbgpu.log` into plain numbers."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

from nbgpu._tracking.history import Number
from nbgpu._util.errors import OptionError


def as_number(name: str, value: Any) -> Number:
    """A metric's value. An array or a tensor must have one element."""
    if type(value) is float:
        return value
    shape = getattr(value, "shape", None)
    number = value
    if isinstance(shape, tuple) and hasattr(value, "item"):
        if math.prod(shape) != 1:
            raise OptionError(
                f"nbgpu.log takes numbers, but `{name}` has the shape {tuple(shape)}. "
                "Reduce it first, as with .mean()."
            )
        number = value.item()
    if isinstance(number, numbers.Integral):
        return int(number)
    if isinstance(number, numbers.Real) or (hasattr(number, "__float__") and not isinstance(number, complex)):
        return float(number)
    advice = "Write nbgpu.log(**metrics)." if isinstance(value, Mapping) else "Print or return other things."
    raise OptionError(f"nbgpu.log takes numbers, but `{name}` is {reprlib.repr(value)}. {advice}")


def as_step(value: object) -> Number:
    step = value if type(value) is int else as_number("step", value)
    if not math.isfinite(step):
        raise OptionError(f"nbgpu.log needs a finite step, not {step}. Without one, it counts its calls.")
    return step
