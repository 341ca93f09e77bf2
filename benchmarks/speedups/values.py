"""Holds a run's values against the plain loop's."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_SAMPLE = 200


def flat(values: Iterable[Any]) -> np.ndarray:
    """All the numbers in some floats, lists, arrays or host tensors, in order."""
    return np.concatenate([np.asarray(value, dtype=np.float32).ravel() for value in values])


def sample(values: np.ndarray) -> list[float]:
    """Some evenly spaced values, few enough for a record."""
    return values[np.linspace(0, len(values) - 1, min(len(values), _SAMPLE)).astype(int)].tolist()


def difference(got: Any, expected: Any, tolerance: float) -> str | None:
    """What is wrong with `got`, if anything. `tolerance` is a part of the largest expected magnitude."""
    if len(got) != len(expected):
        return f"{len(got):,} values, where the plain loop has {len(expected):,}"
    errors = np.abs(np.subtract(got, expected))
    wrong = np.count_nonzero(~(errors <= tolerance * np.abs(expected).max()))  # A NaN is wrong too.
    return f"{wrong:,} of {len(got):,} values differ, by up to {errors.max():.3g}" if wrong else None
