"""Reduces a series of any length to few enough points to draw, and keeps its look.

The points are divided into buckets, and each keeps its lowest and its highest. So a spike stays in sight,
which taking every n-th point would lose.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbgpu._tracking.history import Series

Floats = NDArray[np.float64]

_STORED_BUCKETS = 1000


class Points(NamedTuple):
    """Some points of a series, in the order in which they were logged."""

    ordinals: Floats  # each one's number in the whole series, so that downsampling twice stays even
    steps: Floats
    values: Floats

    def downsampled(self, buckets: int) -> "Points":
        """Both ends, and of each bucket the lowest point, the highest, and one that is not finite."""
        count = len(self.values)
        if count <= 2 * buckets:
            return self
        edges = np.linspace(self.ordinals[0], self.ordinals[-1], buckets, endpoint=False)
        starts = np.unique(np.searchsorted(self.ordinals, edges))
        is_gap = ~np.isfinite(self.values)
        finite = np.where(is_gap, np.nan, self.values)
        sizes = np.diff(starts, append=count)
        extremes = [finite == np.repeat(pick.reduceat(finite, starts), sizes) for pick in (np.fmin, np.fmax)]
        kept = [np.array([0, count - 1])]
        for is_wanted in (*extremes, is_gap):
            wanted = np.append(np.flatnonzero(is_wanted), count - 1)
            kept.append(wanted[np.searchsorted(wanted, starts)])
        chosen = np.unique(np.concatenate(kept))
        return Points(*(column[chosen] for column in self))


_NO_POINTS = Points(np.empty(0), np.empty(0), np.empty(0))


class DownsampledSeries:
    """Follows a series that another thread adds to. Each look reads only the points that are new."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self._points = _NO_POINTS
        self._read = 0
        self._attempts = 0

    def points(self) -> Points:
        """The series so far. An attempt that starts at an earlier step replaces the points from there on."""
        count = len(self.series)
        starts = sorted(start for start in self.series.attempt_starts.values() if start < count)
        if len(starts) != self._attempts:
            self._points, self._read, self._attempts = _NO_POINTS, 0, len(starts)
        for attempt, end in enumerate([*starts[1:], count]):
            if self._read < end:
                later = (self.series.steps[start] for start in starts[attempt + 1 :])
                self._read_up_to(end, before_step=min(later, default=math.inf))
        return self._points

    def _read_up_to(self, end: int, before_step: float) -> None:
        # Slices are copies. A view would make the other thread's `append` raise BufferError.
        steps = np.frombuffer(self.series.steps[self._read : end])
        values = np.frombuffer(self.series.values[self._read : end])
        stands = np.isfinite(steps) & (steps < before_step)
        first = self._points.ordinals[-1] + 1 if len(self._points.ordinals) else 0.0
        new = first + np.arange(np.count_nonzero(stands)), steps[stands], values[stands]
        points = Points._make(map(np.concatenate, zip(self._points, new, strict=True)))
        self._points = (
            points.downsampled(_STORED_BUCKETS) if len(points.values) > 4 * _STORED_BUCKETS else points
        )
        self._read = end
