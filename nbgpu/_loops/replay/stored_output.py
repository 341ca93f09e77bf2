"""Keeps a finished pass's output in its checkpoint until it has been shown, as the kernel may end first."""

import contextlib
import logging
import pickle
from pathlib import Path
from typing import Any

from nbgpu._checkpoint.files import writing
from nbgpu._loops.replay.held_output import LOG, HeldOutput, Piece
from nbgpu._protocol.logged import Logged
from nbgpu._transfer.pickling.pickler import is_plain


class StoredOutput:
    """A folder with a file for each such pass, under the pass's key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._keys = {each.stem for each in folder.glob("*.pkl")}

    def save(self, key: str, held: HeldOutput | None) -> None:
        pieces = held.waiting() if held else []
        if not pieces:
            return self.remove(key)
        plain = [(*each[:3], _plain(each.content) if each.kind == LOG else each.content) for each in pieces]
        self._folder.mkdir(exist_ok=True)
        with writing(self._folder / f"{key}.pkl") as file:
            pickle.dump(plain, file, 5)
        return self._keys.add(key)

    def load(self, key: str) -> HeldOutput | None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            if key in self._keys:
                return HeldOutput(
                    Piece(stamp, time, kind, Logged(None, *content, None) if kind == LOG else content)  # type: ignore[call-arg]
                    for stamp, time, kind, content in pickle.loads((self._folder / f"{key}.pkl").read_bytes())
                )
        return None

    def remove(self, key: str) -> None:
        if key in self._keys:
            self._keys.discard(key)
            (self._folder / f"{key}.pkl").unlink(missing_ok=True)


def _plain(message: Logged) -> tuple[list[str], dict[str, Any]]:
    """A log record's loggers and fields, with text in place of each object."""
    record = message.record()
    if record.exc_info:
        record.exc_text, record.exc_info = logging.Formatter().formatException(record.exc_info), None
    return message.loggers, {
        name: each if is_plain(each) else str(each) for name, each in vars(record).items()
    }
