"""`nbgpu.log` and `nbgpu.item` in a pass's bookkeeping, which runs in the notebook."""

from collections.abc import Mapping
from typing import NamedTuple

from nbgpu._tracking.current import ItemInfo
from nbgpu._tracking.numbers import as_number, as_step
from nbgpu._tracking.tracker import Tracker


class ReplayedPass(NamedTuple):
    """The running item, while that pass is replayed."""

    tracker: Tracker
    position: int

    def info(self) -> ItemInfo:
        tracker, index = self
        return ItemInfo(index, tracker.attempts.get(index, 0), tracker.folder(index))

    def log(self, step: object, numbers: Mapping[str, object]) -> None:
        tracker, index = self
        if step is None:
            history = tracker.histories.get(index)
            step = history.attempts.count(tracker.attempts.get(index, 0)) if history else 0
        values = {name: as_number(name, value) for name, value in numbers.items() if value is not None}
        tracker.add_from_notebook(index, (as_step(step), values))
