"""Which of the receiver's GPUs takes the place of each of the sender's. All of it is pure."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class GpuUse(NamedTuple):
    """The sender's GPUs that a call's variables and items refer to."""

    holding: frozenset[int] = frozenset()  # some of their data
    named: frozenset[int] = frozenset()  # by a `torch.device`, a hook or the like


class GpuMap(NamedTuple):
    """The receiver's GPU for each of the sender's in `table`, and for any other. None is the host."""

    default: int | None
    table: Mapping[int, int] = {}

    def target(self, source: int | None) -> int | None:
        return self.default if source is None else self.table.get(source, self.default)


def usual_places(assignments: Sequence[Sequence[int]], gpus: Sequence[int]) -> dict[int, int]:
    """Which of a worker's GPUs, counted from 0, takes each of the notebook's `gpus`.

    `assignments` has the GPUs of each worker. One that a worker has keeps its position there, so that this
    worker can read the notebook's memory in place. All workers get the same table, so that no item depends
    on the worker that runs it.
    """
    if (count := len(assignments[0])) < 2:
        return {}
    positions = {gpu: position for assignment in assignments for position, gpu in enumerate(assignment)}
    return {gpu: positions.get(gpu, gpu % count) for gpu in gpus}


def for_worker(own: Sequence[int], usual: Mapping[int, int], use: GpuUse) -> GpuMap:
    """The map of one call into a worker with these GPUs of its `own`.

    Data stays apart if the worker has a GPU for each that holds some, and otherwise all goes to its first.
    A GPU leaves its `usual` place only if another has taken that, so that calls agree with each other.
    """
    if len(own) < max(len(use.holding), 2):
        return GpuMap(own[0] if own else None)
    table, free = dict(usual), list(own)
    for gpu in [*sorted(use.holding), *sorted(use.named - use.holding)][: len(own)]:
        table[gpu] = usual[gpu] if usual.get(gpu) in free else free[0]
        free.remove(table[gpu])
    return GpuMap(own[0], table)
