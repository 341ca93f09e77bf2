"""Write a file so that it is whole or absent, using neither locks nor links."""

import contextlib
import errno
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

_T = TypeVar("_T")
_CANNOT_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP}
_BUSY_TIMEOUT = 5.0


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once all of it is on the disk."""
    partial = _partial(path)
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
        retrying(lambda: os.replace(partial, path))
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    _sync_folder(path.parent)


def make_folder(path: Path) -> None:
    """Create a folder if need be, and raise `OSError` unless it takes a file."""
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        _sync_folder(path.parent)
    probe = _partial(path / "probe")
    try:
        probe.write_bytes(b"\n")
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(6)}.partial")


def retrying(action: Callable[[], _T]) -> _T:
    """Run `action`, retrying on Windows, which will not replace an open file or open one being replaced."""
    deadline = time.monotonic() + _BUSY_TIMEOUT
    while True:
        try:
            return action()
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _sync_folder(path: Path) -> None:
    # Windows and some mounted drives cannot open or sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
