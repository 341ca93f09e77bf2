"""The range, scale and ticks of a chart's axes."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from nbgpu._display.thinning import Floats

_LARGEST = 1e300  # beyond it, the width of a range would overflow
_MOST_TICKS = 6
_MARGIN = 0.04
_DIVERGED_FACTOR, _DIVERGED_FLOOR = 30, 100  # the floor spares an accuracy, even in percent
_FLATTENED = 0.3  # the share of a chart's height below which lines are hard to tell apart


class Axis(NamedTuple):
    """A range of values. On a log scale, `low` and `high` are exponents of ten."""

    low: float
    high: float
    is_log: bool = False

    def shares(self, values: Floats) -> Floats:
        """Where the values lie: 0 at the low end, 1 at the high end, and NaN where they are not finite."""
        with np.errstate(all="ignore"):
            scaled = np.log10(np.maximum(values, 1 / _LARGEST)) if self.is_log else values
            return np.where(np.isfinite(values), (scaled - self.low) / (self.high - self.low), np.nan)

    def ticks(self, are_whole: bool = False) -> dict[float, str]:
        """Round values inside the range, with their labels."""
        if self.is_log and self.high - self.low < 2.2:
            powers = range(math.floor(self.low), math.ceil(self.high))
            near = (digit * 10.0**power for power in powers for digit in (1, 2, 5))
            return {value: _label(value) for value in near if self.low <= math.log10(value) <= self.high}
        least = max((self.high - self.low) / _MOST_TICKS, 1 if are_whole or self.is_log else 0)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
        marks = [each * step for each in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return {value: _label(value) for value in ([10.0**mark for mark in marks] if self.is_log else marks)}


def step_axis(lines: Sequence[Floats]) -> Axis:
    """The axis that spans the steps of all lines."""
    steps = _finite(np.concatenate(lines))
    low, high = (float(steps.min()), float(steps.max())) if len(steps) else (0.0, 0.0)
    span = high - low if _is_range(low, high) else max(abs(low) * 1e-6, 1)
    return Axis(low, low + 1.02 * span)  # so that steps up to 999 get a tick at 1000


def value_axis(lines: Sequence[Floats]) -> Axis:
    """The axis for the values of all lines, but for any that has diverged and would flatten the rest."""
    lines = [finite for line in lines if len(finite := _finite(line))]
    if not lines:
        return Axis(0, 1)
    whole = _fitted(lines)
    peaks = [float(np.abs(line).max()) for line in lines]
    limit = max(_DIVERGED_FACTOR * median_low(peaks), _DIVERGED_FLOOR)
    calm = [line for line, peak in zip(lines, peaks, strict=True) if peak <= limit]
    is_flattened = 0 < np.ptp(whole.shares(np.concatenate(calm))) < _FLATTENED
    has_shape = any(np.ptp(line) for line in calm)
    return _fitted(calm) if has_shape and (is_flattened or max(peaks) > 1e6 * limit) else whole


def _fitted(lines: Sequence[Floats]) -> Axis:
    """The axis around the lines: logarithmic if most points would lie at the bottom of a linear one."""
    low, high = min(float(line.min()) for line in lines), max(float(line.max()) for line in lines)
    if not _is_range(low, high):
        room = abs(low) / 10 if abs(low) > 1 / _LARGEST else 1
        return Axis(low - room, high + room)
    typical = median_low(float(np.median(line)) for line in lines)
    is_log = 0 < 10 * low < high and typical - low < (high - low) / 10
    if is_log:
        low, high = math.log10(low), math.log10(high)
    margin = min((high - low) * _MARGIN, 1 if is_log else math.inf)
    return Axis(low - margin, high + margin, is_log)


def _finite(values: Floats) -> Floats:
    return np.clip(values[np.isfinite(values)], -_LARGEST, _LARGEST)


def _is_range(low: float, high: float) -> bool:
    """Whether the two differ by enough for the labels of ticks to differ."""
    return high - low > max(abs(low) * 1e-6, 1 / _LARGEST)


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1000 * size:
            return f"{value / size:.8g}{suffix}"
    return f"{value:.8g}"
