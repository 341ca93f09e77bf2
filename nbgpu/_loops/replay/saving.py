"""Keeps the records of a loop's passes in a checkpoint."""

import os
from collections.abc import Callable, Sequence
from typing import cast

from nbgpu._calls.options import Options
from nbgpu._calls.prepare import Uses
from nbgpu._calls.resume import open_checkpoint
from nbgpu._capture.work import Work
from nbgpu._environment.seeds import Seed
from nbgpu._loops.records import FORMAT, Record
from nbgpu._loops.replay.held_output import HeldOutput
from nbgpu._loops.replay.reading import Pass
from nbgpu._loops.replay.stored_output import StoredOutput
from nbgpu._tracking.tracker import Tracker


class RecordFolder:
    """One loop's folder in a checkpoint.

    Records are read one by one, so that a resumed loop needs no more memory than the first run did. `held`
    is as in `LoopOutput`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        work: Work,
        uses: Uses,
        items: Sequence[object],
        seed: Seed | None,
        options: Options,
        held: dict[int, HeldOutput],
    ) -> None:
        self._folder = open_checkpoint(path, work, uses, seed, options)
        self._keys = self._folder.keys(items)
        self._files = self._folder.files()
        self._older = self._folder.from_earlier_recipes()
        self._item_files = self._folder.item_files(self._keys)
        self._saved: list[int] = []
        self.awaited: int | None = None  # the pass that is to be replayed as soon as its record has come
        self.path, self.seed = self._folder.path, self._folder.seed
        self._held, self._output = held, StoredOutput(self.path / "output")
        self.count = sum(f"{key}.pkl" in self._files for key in self._keys)

    def key_of(self, index: int) -> str:
        return self._keys[index]

    def load(self, current: Pass, device: int | None) -> Record | None:
        """The pass's record, if there is one of this format."""
        saved = self._folder.load([self._keys[current.index]], device=device, files=self._files)
        record = cast(Record | None, saved.get(0))
        if current.index not in self._held and (held := self._output.load(self._keys[current.index])):
            self._held[current.index] = held
        return record if record and record["format"] == FORMAT else None

    def track(self, current: Pass, tracker: Tracker) -> None:
        """Tie a pass's metrics and files to the folder, and save a record that only the notebook has."""
        index, is_finished = current.index, current.is_skipped or current.record is not None
        self._item_files.attach(tracker, index, is_finished=is_finished)
        if current.record is not None and f"{self._keys[index]}.pkl" not in self._files:
            self.save(index, current.record)
        elif current.record is not None and self._keys[index] in self._older:
            tracker.made_by.setdefault(index, None)

    def save(self, index: int, record: Record) -> None:
        if record["refusal"] is None and "error" not in record:
            held = self._held.get(index)
            is_shown_at_once = index == self.awaited and held is not None and not held.has_marks
            with self._folder.explaining("did not take a result"):
                self._output.save(self._keys[index], None if is_shown_at_once else held)
            self._folder.save(self._keys[index], record)
            self._saved.append(index)

    def forget_output(self, index: int) -> None:
        self._output.remove(self._keys[index])

    def discard(self, is_discarded: Callable[[int], bool]) -> None:
        """Remove those records that this run has saved, and that it has then found no use for."""
        for index in filter(is_discarded, self._saved):
            self.remove(index)

    def remove(self, index: int) -> None:
        self._folder.remove(self._keys[index])
        self.forget_output(index)
        self._files.pop(f"{self._keys[index]}.pkl", None)
