"""A file of a checkpoint to which a loop adds one line of JSON at a time. Without a checkpoint it is None."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any


def read_notes(path: str | None) -> Iterator[Any]:
    with contextlib.suppress(FileNotFoundError), open(path or "") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # A kill has cut it short.
                yield json.loads(line)


def add_note(path: str | None, *fields: object) -> None:
    if path is not None:
        with open(path, "a") as file:
            file.write(f"\n{json.dumps(fields)}")
