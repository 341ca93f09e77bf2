"""What a pool is told of a call that is still being prepared, so that its workers can start meanwhile.

A new worker needs seconds to get going on a GPU: for its context, and for the kernels that its first item
loads. So in a pool's first call nothing can be measured until it is too late to grow, and all begin together.
"""

from typing import NamedTuple

from nbgpu._engine.tuner import FIRST_WAVE, in_even_turns
from nbgpu._environment.context import Context


class Outlook(NamedTuple):
    """A call that is likely to use the GPU, as the notebook does."""

    items: int | None  # None where their number is not known
    reads_data: bool  # its items decode a data set, which takes cores and leaves the GPU to others
    context: Context

    def workers(self, base: int, most: int) -> int:
        """How many to begin with, where the cores allow `most`. `base` is as in `Tuner`."""
        count = most if self.reads_data else min(base * FIRST_WAVE, most)
        return count if self.items is None else in_even_turns(self.items, count)
