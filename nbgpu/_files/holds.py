"""Lets one worker at a time hold a path, without a word with the notebook.

A hold is a link in the workers' private folder, to a file that has the holder's process id, so that of a dead
worker can be told. A table in shared memory has a mark for each path that was ever held. A path without one
is free, which a worker that reads a data set thus knows without a system call.
"""

import contextlib
import functools
import mmap
import os
import time
from collections.abc import Callable

import psutil
import xxhash

_MARKS = 1 << 20
_MOST_LINKS = 1000  # to one file, on NTFS
_LONGEST_PAUSE = 0.05  # seconds
_WORTH_A_REMARK = 1.0  # seconds


class InCircle(Exception):
    """Workers wait for each other's paths, and this is the one that is to give way."""


class Holds:
    """The paths that this worker holds.

    Args:
        folder: The workers' private folder.
        group: Equal for those that are to keep out of each other's way.
        remark: Is given a path for which it has waited long.
    """

    def __init__(self, folder: str, group: str, remark: Callable[[str], None]) -> None:
        self._folder, self._seed, self._remark = folder, xxhash.xxh3_64_intdigest(group.encode()), remark
        self._links: dict[str, str] = {}  # by path
        self._own_file = ""
        self._marks = _open_marks(folder)

    def __contains__(self, path: str) -> bool:
        return path in self._links

    def may_be_written(self, path: str) -> bool:
        """False if no worker of the group has ever held it."""
        return bool(self.mark_of(path))

    def mark_of(self, path: str) -> int:
        """A number that changes whenever a hold on it ends, as a file's own time may not within a tick."""
        return self._marks[self._digest(path) % _MARKS]

    def take(self, path: str) -> bool:
        """Hold a path, once it is free. Says whether another may have held it before."""
        link, mark = self._link_of(path), self._digest(path) % _MARKS
        if not self._try_link(path, link):
            self._wait(path, lambda: self._try_link(path, link))
        before = self._marks[mark]  # Only now can no other worker come between.
        self._marks[mark] = before or 1
        return bool(before)

    def is_held(self, path: str) -> bool:
        return os.access(self._link_of(path), os.F_OK)

    def wait_until_free(self, path: str) -> None:
        if self.may_be_written(path):
            self._wait(path, lambda: not self.is_held(path))

    def release(self) -> None:
        while self._links:
            path, link = self._links.popitem()
            self._marks[self._digest(path) % _MARKS] = self.mark_of(path) % 255 + 1
            with contextlib.suppress(OSError):
                os.remove(link)

    def note_removal(self, folder: str) -> None:
        with contextlib.suppress(OSError), open(f"{self._link_of(folder)}-removed", "w"):
            self._marks[self._digest(folder) % _MARKS] = self.mark_of(folder) or 1

    def was_removed(self, folder: str) -> bool:
        return self.may_be_written(folder) and os.access(f"{self._link_of(folder)}-removed", os.F_OK)

    def _digest(self, path: str) -> int:
        return xxhash.xxh3_64_intdigest(path.encode(errors="surrogatepass"), self._seed)

    def _link_of(self, path: str) -> str:
        return os.path.join(self._folder, f"{self._digest(path):016x}")

    def _try_link(self, path: str, link: str) -> bool:
        try:
            if not self._own_file or len(self._links) % _MOST_LINKS == _MOST_LINKS - 1:
                self._own_file = self._note(f"holder-{time.time_ns()}", os.getpid())
            os.link(self._own_file, link)
        except FileExistsError:
            return False
        except OSError:  # The folder is full, or has no links. The item is to run all the same.
            return True
        self._links[path] = link
        return True

    def _wait(self, path: str, is_over: Callable[[], bool]) -> None:
        link, began, pause, waiting_for = self._link_of(path), time.monotonic(), 0.001, None
        try:
            while not is_over():
                holder = _process_in(link)
                if holder is not None and (holder == os.getpid() or not psutil.pid_exists(holder)):
                    with contextlib.suppress(OSError):
                        os.remove(link)
                elif holder is not None:
                    if holder != waiting_for:
                        waiting_for = holder
                        self._note("waiting", holder)
                    if self._links and self._is_last_in_circle(holder):
                        raise InCircle
                if time.monotonic() > began + _WORTH_A_REMARK:
                    began = float("inf")
                    self._remark(path)
                time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        finally:
            if waiting_for is not None:
                with contextlib.suppress(OSError):
                    os.remove(self._path_of("waiting", os.getpid()))

    def _is_last_in_circle(self, holder: int | None) -> bool:
        circle: list[int] = []
        while holder is not None and holder not in circle:
            circle.append(holder)
            holder = _process_in(self._path_of("waiting", holder))
        return holder is not None and circle[-1] == os.getpid() == max(circle) and holder == circle[0]

    def _path_of(self, name: str, worker: int) -> str:
        return os.path.join(self._folder, str(worker), name)

    def _note(self, name: str, process: int) -> str:
        """Write a process id into a file of this worker's, and give its path."""
        with open(path := self._path_of(name, os.getpid()), "w") as file:
            file.write(f"{process}\n")
        return path


@functools.cache
def _open_marks(folder: str) -> mmap.mmap | bytearray:
    try:
        with open(os.path.join(folder, "marks"), "a+b") as file:
            if file.seek(0, os.SEEK_END) < _MARKS:
                file.write(bytes(_MARKS))  # Where two do so at once, it only grows longer.
                file.flush()
            return mmap.mmap(file.fileno(), _MARKS)
    except OSError:  # The folder is full. Then each path counts as marked.
        return bytearray(b"\1" * _MARKS)


def _process_in(path: str) -> int | None:
    with contextlib.suppress(OSError), open(path) as file:
        text = file.read()
        return int(text) if text.endswith("\n") else None
    return None
