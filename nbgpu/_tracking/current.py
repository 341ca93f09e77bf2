"""The item that this process is running, as `nbgpu.item` and `nbgpu.log` find it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nbgpu._files import accesses
from nbgpu._util.errors import Error


@dataclass(frozen=True)
class ItemInfo:
    """A running item: its `index` in the input, its `attempt`, which counts from 0, and its `dir`."""

    index: int
    attempt: int
    _folder: str = field(repr=False)

    @property
    def dir(self) -> Path:
        """A folder of the item's own, the same in every attempt. It is made on first use."""
        if observer := accesses.current():  # What an attempt leaves there is for the next one.
            observer.locked(observer.leave_alone, self._folder)
        try:
            os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise Error(
                f"The item's folder {self._folder} cannot be made: {error.strerror or error}. "
                "Give --checkpoint (checkpoint=) a folder that the workers can write to."
            ) from None
        return Path(self._folder)


class RunningItem(Protocol):
    """What `nbgpu.item` and `nbgpu.log` call: a worker's recorder, or a pass that the notebook replays."""

    def info(self) -> ItemInfo | None: ...

    def log(self, step: object, numbers: Mapping[str, object]) -> None: ...


running: RunningItem | None = None
