"""Notices a long call that leaves its GPUs mostly idle, where `--per-gpu auto` would help."""

import contextlib
from collections.abc import Sequence
from statistics import fmean

import psutil

from nbgpu._devices import placement
from nbgpu._display.views import Progress, WorkerStatus
from nbgpu._engine.autoscaler import free_memory
from nbgpu._engine.engine import Engine
from nbgpu._engine.tuner import LOW_LOAD, workers_that_fit

_LONG = 10.0  # seconds of steady work; a shorter call would gain little from workers that must start first
_FEWEST_ITEMS = 4  # for each worker; `auto` adds none before the second has ended
_MOSTLY = 0.8  # of the samples


class IdleWatch:
    """Samples the GPUs whenever a call's panel is drawn, which a short or quiet call's never is."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loads: list[float] = []  # of the busiest GPU
        self._first = self._last = 0.0  # the seconds of the call at which they were taken
        self._cpu_seconds = 0.0  # that the workers had used by the first
        self._has_room = True

    def sample(self, progress: Progress) -> None:
        """Take a sample, if all workers are past their first items and none is waiting for work."""
        workers = progress.workers
        if not self._could_share() or progress.done < len(workers):
            return
        if not workers or not all(w.state == "busy" and w.memory and w.load is not None for w in workers):
            return
        self._last = progress.seconds
        if not self._loads:
            self._first, self._cpu_seconds = self._last, _cpu_seconds(workers)
        self._loads.append(max(worker.load or 0 for worker in workers))
        for assignment, worker in zip(self._engine.backend.assignments, workers, strict=False):
            free = min(map(free_memory, assignment), default=0)
            self._has_room &= workers_that_fit(free, worker.memory or 0) > 0

    def advice(self, progress: Progress) -> str | None:
        """The line for the summary of a call that has ended well, if more workers would have helped it."""
        seconds, loads, gpus = self._last - self._first, self._loads, len(self._engine.backend.assignments)
        if seconds < _LONG or progress.done < _FEWEST_ITEMS * gpus or not self._has_room:
            return None
        if not any(loads) or fmean(load < LOW_LOAD for load in loads) < _MOSTLY:
            return None
        cores = (_cpu_seconds(progress.workers) - self._cpu_seconds) / (progress.seconds - self._first)
        if max(round(cores), gpus) * 2 > placement.usable_cores():
            return None
        is_one = gpus * len(self._engine.backend.assignments[0]) == 1
        subject, each = ("The GPU was", "it") if is_one else ("The GPUs were", "each")
        return f"{subject} mostly idle. `%gpu_pool --per-gpu auto` runs several items on {each} at once."

    def _could_share(self) -> bool:
        """Whether each GPU of this machine has one worker, and further ones could have all that it has."""
        engine, assignments = self._engine, self._engine.backend.assignments
        has_one_each = all(assignments) and len(set(assignments)) == len(assignments)
        holds_state = engine.lasting.unreplayed or engine.lasting.group
        return engine.backend.is_local and has_one_each and not engine.is_auto and not holds_state


def _cpu_seconds(workers: Sequence[WorkerStatus]) -> float:
    """The processor time of the workers and their children, such as a `DataLoader`'s."""
    seconds = 0.0
    for pid in filter(None, (worker.pid for worker in workers)):
        with contextlib.suppress(psutil.Error):  # It has just ended.
            process = psutil.Process(pid)
            for each in (process, *process.children(recursive=True)):
                seconds += sum(each.cpu_times()[:4])  # its own, and that of its children that have ended
    return seconds
