"""Feeds the tuner with what a pool's workers report, and sizes the crew as it says."""

from nbgpu._engine.crew import Crew
from nbgpu._engine.process import Process
from nbgpu._engine.site import Site
from nbgpu._scheduler.tuner import Tuner
from nbgpu._workers import gpus, placement

_MOST_PER_GPU = 16


def most_per_gpu(count: int) -> int:
    return max(1, min(placement.usable_cores() // count, _MOST_PER_GPU))


class Sizing:
    def __init__(self, site: Site, crew: Crew) -> None:
        self._gpus = [gpu for gpu in site.seats if gpu is not None]
        self._crew = crew
        self._tuner = Tuner(len(self._gpus), most_per_gpu(len(self._gpus)))

    @property
    def is_shared(self) -> bool:
        return len(self._crew.residents) > len(self._gpus)

    def observe(self, process: Process, items: int, seconds: float, peak: int, backlog: int) -> None:
        # A worker's first item pays for its imports and its context. That only matters in a comparison.
        others_warm = all(each.batches > 1 for each in self._crew.residents.values())
        if self._tuner.level > 1 and not others_warm or self._crew.is_shrinking:
            return
        self._tuner.observe(items, seconds, peak)
        if self._tuner.has_sample:
            free = [gpus.usage(gpu, None).free for gpu in self._gpus]
            self._tuner.decide(backlog, None if None in free else min(each or 0 for each in free))
            self._resize()

    def ran_out_of_memory(self) -> None:
        if not self._crew.is_shrinking:  # otherwise this is old news
            self._tuner.ran_out_of_memory()
            self._resize()

    def hold(self, workers: int) -> None:
        """A call needs that many slots."""
        self._tuner.level = max(self._tuner.level, -(-workers // len(self._gpus)))
        self._resize()

    def rest(self) -> None:
        self._tuner.rest()

    def _resize(self) -> None:
        self._crew.size = self._tuner.level * len(self._gpus)
