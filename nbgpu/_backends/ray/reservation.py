"""Chooses how much of a cluster a pool takes, and reserves it."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nbgpu._devices.placement import check_count
from nbgpu._util.errors import OptionError

_LAG = 5.0  # seconds; Ray's count of what is free trails behind a release
_PRECISION = 10_000  # of Ray's fractions


class Demand(NamedTuple):
    """How many whole GPUs or CPUs (`units`) a pool takes, and how many workers share them."""

    resource: str  # "GPU" or "CPU"
    units: int
    workers: int


def choose(processes: int | None, gpus: object, per_gpu: int | None, *, free_only: bool) -> Demand:
    """Size the pool's demand. Without `free_only`, check only that the cluster could ever meet it."""
    total = ray.cluster_resources()
    resource = "GPU" if gpus is None and total.get("GPU") else "CPU"
    if resource == "CPU":
        processes, per_gpu = processes or per_gpu, None  # as on a machine without a GPU
    needed = math.ceil(processes / (per_gpu or 1)) if processes else 1
    size = int(total.get(resource, 0))
    if free_only and needed <= size:
        _wait_until(lambda: _free(resource) >= needed)
    there = int(_free(resource)) if free_only else size
    if there < needed:
        fewer = "Ask for fewer workers (-n)" + (", or share GPUs (--per-gpu)" if resource == "GPU" else "")
        raise OptionError(
            f"The pool needs {needed} {resource}{'s' * (needed > 1)}, but the Ray cluster has "
            + (f"{there} free of {size}. " if free_only else f"{size}. ")
            + (f"{fewer}." if there else "`ray status` shows what holds them.")
        )
    units = needed if processes else there
    return Demand(resource, units, processes or units * (per_gpu or 1))


def check_options(processes: int | None, gpus: object, per_gpu: int | None) -> None:
    """Refuse the pool's options that make no sense on a cluster."""
    check_count("processes (-n)", processes)
    check_count("per_gpu (--per-gpu)", per_gpu)
    if gpus is not None and gpus != []:
        raise OptionError(
            "On a cluster, Ray chooses the GPUs. Give the number of workers as processes (-n), "
            "or gpus=[] (--gpus none) for the CPU."
        )
    if gpus is not None and per_gpu is not None:
        raise OptionError("per_gpu has no meaning for CPU workers. Give their number as processes (-n).")


class Reservation:
    """A placement group for each GPU or CPU, so that the workers of one GPU share it with nobody else.

    Ray moves a group whose node is lost to wherever there is room, and removes it when the notebook dies.
    """

    def __init__(self, demand: Demand) -> None:
        self.resource = demand.resource
        self._groups = [placement_group([{demand.resource: 1}]) for _ in range(demand.units)]
        self.share = _PRECISION // math.ceil(demand.workers / demand.units) / _PRECISION

    def actor_options(self, slot: int) -> dict[str, Any]:
        """The options that put a slot's actor into its group, with its share of the GPU or CPU."""
        on_gpu = self.resource == "GPU"
        return {
            "num_gpus": self.share if on_gpu else 0,
            "num_cpus": 0 if on_gpu else self.share,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group(slot), 0),
        }

    def is_placed(self, slot: int) -> bool:
        return bool(placement_group_table(self._group(slot))["state"] == "CREATED")

    def placed(self) -> list[bool]:
        return [self.is_placed(slot) for slot in range(len(self._groups))]

    def release(self) -> None:
        """End the actors, and wait until a next pool would see what they held as free."""
        expected = _free(self.resource) + sum(self.placed())
        for group in self._groups:
            remove_placement_group(group)
        _wait_until(
            lambda: _free(self.resource) >= min(expected, ray.cluster_resources().get(self.resource, 0))
        )

    def _group(self, slot: int) -> Any:
        return self._groups[slot % len(self._groups)]


def _free(resource: str) -> float:
    return float(ray.available_resources().get(resource, 0))


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _LAG
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
