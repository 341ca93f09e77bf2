"""A checkpoint's files of each item, beside its result: its metrics, its text, and its own folder."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbgpu._checkpoint.files import writing
from nbgpu._tracking.history import LogEntry
from nbgpu._tracking.tracker import Tracker


class ItemFiles:
    """Stores what a `Tracker` learns of each item, under the item's key in `keys`."""

    def __init__(self, checkpoint: Path, keys: Sequence[str]) -> None:
        self._logs, self._folders, self._keys = checkpoint / "logs", checkpoint / "items", keys
        self._stored: set[str] = set()
        with contextlib.suppress(OSError):
            self._stored.update(os.listdir(self._logs))

    def attach(self, tracker: Tracker, index: int, *, is_finished: bool) -> None:
        """Give the tracker what is stored of an item, store what only it has, and have it store the rest."""
        key = self._keys[index]
        tracker.store, tracker.folders[index] = self, os.path.join(self._folders, key)
        try:
            self._exchange_metrics(tracker, index, f"{key}.jsonl" in self._stored, is_finished)
            self._exchange_text(tracker, index, f"{key}.txt" in self._stored)
        except OSError as error:
            tracker.store_error = error

    def add_entries(self, index: int, attempt: int, entries: Sequence[LogEntry]) -> None:
        self._logs.mkdir(exist_ok=True)
        with open(self._path(index, "jsonl"), "ab") as file:
            # The newline comes first, to end a line that a crash has torn.
            file.write(b"\n" + json.dumps({"attempt": attempt, "entries": entries}).encode())

    def save_text(self, index: int, text: str) -> None:
        self._logs.mkdir(exist_ok=True)
        with writing(self._path(index, "txt")) as file:
            file.write(text.encode(errors="replace"))

    def _exchange_metrics(self, tracker: Tracker, index: int, is_stored: bool, is_finished: bool) -> None:
        known = tracker.histories.get(index)
        if not is_stored:
            for attempt, entries in known.by_attempt() if known else ():
                self.add_entries(index, attempt, entries)
            return
        for attempt, entries in self._lines(index):
            tracker.attempts[index] = max(tracker.attempts.get(index, 0), attempt + (not is_finished))
            if known is None:
                tracker.restore_entries(index, attempt, entries)

    def _exchange_text(self, tracker: Tracker, index: int, is_stored: bool) -> None:
        known = tracker.text(index)
        if known and not is_stored:
            self.save_text(index, known)
        elif is_stored and not known:
            tracker.restore_text(index, self._path(index, "txt").read_bytes().decode(errors="replace"))

    def _lines(self, index: int) -> Iterator[tuple[int, list[LogEntry]]]:
        for line in self._path(index, "jsonl").read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # It is empty, or torn.
                fields = json.loads(line)
                yield fields["attempt"], fields["entries"]

    def _path(self, index: int, suffix: str) -> Path:
        return self._logs / f"{self._keys[index]}.{suffix}"
