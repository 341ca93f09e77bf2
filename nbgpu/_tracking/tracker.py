"""What the notebook knows of the items of one `Results`, beside their values.

A tracker outlasts a call, since `retry` fills the same `Results` again.
"""

import contextlib
import copy
import functools
import os
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from nbgpu._tracking.code_version import CodeVersion
from nbgpu._tracking.history import History, LogEntry
from nbgpu._tracking.transcript import Transcript

_TEXT_PER_ITEM = 1_000_000  # characters
_TEXT_IN_ALL = 100_000_000
_TEXT_WHEN_FULL = 10_000  # for each further item, once all have that much
_SAVE_TEXT_EVERY = 5.0  # seconds


class LogStore(Protocol):
    """Where a checkpoint keeps the items' metrics and text. A method raises OSError if it cannot."""

    def add_entries(self, index: int, attempt: int, entries: Sequence[LogEntry]) -> None: ...

    def save_text(self, index: int, text: str) -> None: ...


class Tracker:
    """The metrics, text, attempts and folders of items, by index. Any thread may use it.

    Only an item that has something takes room. Without `keeps_output`, metrics and text are dropped.
    """

    def __init__(self, *, keeps_output: bool = True) -> None:
        self.histories: dict[int, History] = {}
        self.attempts: dict[int, int] = {}  # the number of each item's present or next attempt
        self.folders: dict[int, str] = {}  # those that are not named after the index, in `root`
        self.code: CodeVersion | None = None  # of the latest call
        self.made_by: dict[
            int, CodeVersion | None
        ] = {}  # for earlier calls' values; None: unknown older code
        self.store: LogStore | None = None
        self.store_error: OSError | None = None
        self._keeps_output = keeps_output
        self._transcripts: dict[int, Transcript] = {}
        self._characters = 0
        self._unsaved: dict[int, float] = {}  # since when an item has text that the store lacks
        self._texts: list[str] = []  # the cache of `texts`
        self._from_workers: dict[int, History] = {}  # as they were before `add_from_notebook`
        self._lock = threading.RLock()

    @functools.cached_property
    def root(self) -> str:
        """The folder that holds the items' own folders. It is made only when one of them is."""
        path = os.path.join("nbgpu-items", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
        with contextlib.suppress(OSError):  # The working directory has been deleted.
            path = os.path.abspath(path)
        return path

    def folder(self, index: int) -> str:
        return self.folders.get(index) or os.path.join(self.root, str(index))

    def known_attempts(self, indices: Iterable[int]) -> dict[int, tuple[int, str]]:
        """The attempt and the folder of those items that have either from before."""
        if not (self.attempts or self.folders):
            return {}
        known = (index for index in indices if index in self.attempts or index in self.folders)
        return {index: (self.attempts.get(index, 0), self.folder(index)) for index in known}

    def count_attempt(self, index: int) -> None:
        """Note that an attempt is over, and that there may be another."""
        self.attempts[index] = self.attempts.get(index, 0) + 1

    def add_entries(self, index: int, attempt: int, entries: Sequence[LogEntry]) -> None:
        """Take what an item has logged. Without entries, it only notes that this attempt has run."""
        self.restore_entries(index, attempt, entries)
        if store := self.store:
            self._storing(store.add_entries, index, attempt, entries)

    def restore_entries(self, index: int, attempt: int, entries: Sequence[LogEntry]) -> None:
        """Add entries to an item's history, and not to the store."""
        if entries and self._keeps_output:
            with self._lock:
                self.histories.setdefault(index, History()).add(attempt, entries)

    def add_from_notebook(self, index: int, entry: LogEntry) -> None:
        """Take what a pass's bookkeeping has logged. It is not stored, since a replay logs it again."""
        with self._lock:
            if index not in self._from_workers:
                self._from_workers[index] = self.histories.get(index, History())
                self.histories[index] = copy.deepcopy(self._from_workers[index])
            self.histories[index].add(self.attempts.get(index, 0), [entry])

    def add_text(self, index: int, text: str) -> None:
        if not self._keeps_output:
            return
        with self._lock:
            if (transcript := self._transcripts.get(index)) is None:
                limit = _TEXT_PER_ITEM if self._characters < _TEXT_IN_ALL else _TEXT_WHEN_FULL
                transcript = self._transcripts[index] = Transcript(limit)
            before = len(transcript)
            transcript.write(text)
            self._characters, self._texts = self._characters + len(transcript) - before, []
        if (
            self.store
            and time.monotonic() > self._unsaved.setdefault(index, time.monotonic()) + _SAVE_TEXT_EVERY
        ):
            self.save_text(index)

    def save_text(self, index: int) -> None:
        """Bring the store's copy of an item's text up to date."""
        if (store := self.store) and self._unsaved.pop(index, None) is not None:
            self._storing(store.save_text, index, self.text(index))

    def detach_store(self) -> OSError | None:
        """Store no more. Gives the error with which the store has failed, if it has."""
        error, self.store, self.store_error, self._unsaved = self.store_error, None, None, {}
        return error

    def text(self, index: int) -> str:
        with self._lock:
            return self._transcripts[index].read() if index in self._transcripts else ""

    def texts(self, count: int) -> list[str]:
        with self._lock:
            if len(self._texts) != count:
                self._texts = list(map(self.text, range(count)))
            return self._texts.copy()

    def keep_values(self, indices: Iterable[int]) -> None:
        """Before a further call: note which code has made the values that these items have now."""
        if self.code is not None:
            self.made_by = dict.fromkeys(indices, self.code) | self.made_by

    def outdated(self) -> list[int]:
        """The items whose values were made by code that differs from the latest call's."""
        made_by = self.made_by.copy()
        versions = {each: index for index, each in made_by.items()}
        older = {each for each, index in versions.items() if self.is_outdated(index)}
        return [index for index, each in made_by.items() if each in older] if older else []

    def is_outdated(self, index: int) -> bool:
        version = self.made_by.get(index, self.code)
        if version is None:
            return index in self.made_by
        return self.code is not None and self.code.differs_from(version)

    def adopt(
        self, index: int, earlier: "Tracker", earlier_index: int, *, has_value: bool, replays: bool = False
    ) -> None:
        """Take over what an earlier run knew of the same item, which it had at `earlier_index`.

        `has_value` says that its value is reused too. `replays` says that a loop's bookkeeping will run
        again, and log again, so that only the worker's entries are taken.
        """
        self.folders[index] = earlier.folder(earlier_index)
        if earlier_index in earlier.attempts:
            self.attempts[index] = earlier.attempts[earlier_index]
        if has_value and (earlier_index in earlier.made_by or earlier.code is not None):
            self.made_by[index] = earlier.made_by.get(earlier_index, earlier.code)
        from_worker = earlier._from_workers.get(earlier_index)
        history = from_worker if replays and from_worker is not None else earlier.histories.get(earlier_index)
        if history:
            self.histories[index] = copy.deepcopy(history)
        if from_worker is not None and not replays:
            self._from_workers[index] = from_worker
        if text := earlier.text(earlier_index):
            self.restore_text(index, text)

    def forget_from(self, count: int) -> None:
        """Drop the metrics of the items from that index on, as the `Results` were cut short there."""
        with self._lock:
            self.histories = {index: each for index, each in self.histories.items() if index < count}

    def as_data(self) -> dict[str, Any]:
        """Plain data for a pickle of `Results`."""
        with self._lock:
            metrics = {index: each.as_data() for index, each in self.histories.items()}
        return {
            "metrics": metrics,
            "text": {index: self.text(index) for index in list(self._transcripts)},
            "attempts": dict(self.attempts),
            "root": self.root,
            "folders": dict(self.folders),
            "outdated": self.outdated(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Tracker":
        tracker = cls()
        tracker.attempts, tracker.root, tracker.folders = data["attempts"], data["root"], data["folders"]
        tracker.made_by = dict.fromkeys(data["outdated"])
        tracker.histories = {index: History.from_data(each) for index, each in data["metrics"].items()}
        for index, text in data["text"].items():
            tracker.restore_text(index, text)
        return tracker

    def restore_text(self, index: int, text: str) -> None:
        """Begin an item's text with what was stored, which has been cut already."""
        self._transcripts[index] = Transcript(max(_TEXT_PER_ITEM, len(text)))
        self._transcripts[index].write(text)
        self._characters, self._texts = self._characters + len(text), []

    def _storing(self, action: Any, *arguments: object) -> None:
        """Call a method of the store. Its error is kept for `detach_store`, and fails no item."""
        try:
            action(*arguments)
        except OSError as error:
            self.store_error = error
