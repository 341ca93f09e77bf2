"""Has the items of a map take turns at a file that one of them writes.

An item *holds* each file that it overwrites, changes or removes, until it ends. Another item that comes to
that file waits, so each reads back what it has saved. Appending holds nothing, since it spoils nothing.

A hold is a link in the workers' private folder, to a file that has the holder's process id. So it needs no
word with the notebook, and that of a dead worker can be told.
"""

import contextlib
import os
import time
from collections.abc import Callable

import psutil
import xxhash

from nbgpu._files import library_files
from nbgpu._files.accesses import Observer
from nbgpu._files.uses import Access

_HOLDING_NOTHING = {Access.READ, Access.APPEND}
_IGNORED = {Access.LOOK, Access.LIST, Access.MAKE_FOLDER, Access.REMOVE_FOLDER}
_MOST_LINKS = 1000  # to one file, on NTFS
_MOST_READS = 50_000  # that are remembered
_LONGEST_PAUSE = 0.05  # seconds
_WORTH_A_REMARK = 1.0  # seconds


class RunAgain(BaseException):
    """The item must give up its files and begin anew.

    It is no `Exception`, so that handlers let it through.
    """


class Turns(Observer):
    """The observer of one worker's items in one call.

    Args:
        folder: The workers' private folder.
        group: Equal for the calls whose items take turns with each other.
        remark: Is given a path for which an item has waited long.
    """

    def __init__(self, folder: str, group: str, remark: Callable[[str], None]) -> None:
        super().__init__()
        self.must_run_again = False
        self._folder, self._group, self._remark = folder, group, remark
        self._held: dict[str, str] = {}  # the links, by path
        self._read: dict[str, object] = {}  # the version of each file that the item has read
        self._contended: set[str] = set()  # files that items read and then write, and so hold from the start
        self._appended: set[str] = set()  # by the item
        self._own_file = ""

    def access(self, kind: Access, path: str) -> None:
        if kind in _IGNORED or path in self._held or self.holds_lock:
            return
        link = os.path.join(self._folder, xxhash.xxh3_64_hexdigest(os.fsencode(self._group + path)))
        if kind in _HOLDING_NOTHING and path not in self._contended:
            if os.access(link, os.F_OK):
                self._wait(path, link, lambda: not os.access(link, os.F_OK))
            if kind is Access.APPEND:
                self._appended.add(path)
            elif path not in self._read:
                if len(self._read) > _MOST_READS:
                    self._read.clear()
                self._read[path] = _version(path)
        elif not library_files.is_theirs(path):
            if not self._take(path, link):
                self._wait(path, link, lambda: self._take(path, link))
            if path in self._read and self._read[path] != _version(path):
                self._contended.add(path)
                self._run_again()

    def run(self, function: Callable[..., object], *arguments: object) -> object:
        """Run an item. If it raises, and `must_run_again` is set, that is no failure."""
        self.must_run_again = False
        try:
            self.begin()
            value = function(*arguments)
        except Exception:
            self.end()
            self._check_reads()
            raise
        finally:
            self.end()
            self._give_up_files()
        if self.must_run_again:  # A bare `except` has caught that.
            raise RunAgain
        return value

    def _check_reads(self) -> None:
        """Have an item that has failed run again, if another has changed a file that it was reading."""
        if self._read and os.path.exists(self._path_of("writers", None)):
            changed = {path for path, seen in self._read.items() if seen != _version(path)}
            new = changed - self._held.keys() - self._appended - self._contended
            self._contended |= new
            self.must_run_again |= bool(new)

    def _give_up_files(self) -> None:
        if not self._folders:  # It has used none.
            return
        while self._held:
            with contextlib.suppress(OSError):
                os.remove(self._held.popitem()[1])
        self._read.clear()
        self._appended.clear()
        self._private.clear()
        self._locked.clear()
        self._folders.clear()

    def _take(self, path: str, link: str) -> bool:
        try:
            if not self._own_file or len(self._held) % _MOST_LINKS == _MOST_LINKS - 1:
                self._own_file = self._note(f"holder-{time.time_ns()}", os.getpid())
                self._note("writers", 0, shared=True)
            os.link(self._own_file, link)
        except FileExistsError:
            return False
        except OSError:  # The folder is full, or has no links. The item is to run all the same.
            return True
        self._held[path] = link
        return True

    def _wait(self, path: str, link: str, is_over: Callable[[], bool]) -> None:
        began, pause, waiting_for = time.monotonic(), 0.001, None
        try:
            while not is_over():
                holder = _process_in(link)
                if holder is not None and (holder == os.getpid() or not psutil.pid_exists(holder)):
                    with contextlib.suppress(OSError):
                        os.remove(link)
                elif holder is not None:
                    if holder != waiting_for:
                        self._note("waiting", waiting_for := holder)
                    if self._is_last_in_circle(holder):
                        self._run_again()
                if time.monotonic() > began + _WORTH_A_REMARK:
                    began = float("inf")
                    self._remark(path)
                time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        finally:
            with contextlib.suppress(OSError):
                os.remove(self._path_of("waiting", os.getpid()))

    def _is_last_in_circle(self, holder: int | None) -> bool:
        """Whether items wait for each other in a circle, and this is the one that is to give way."""
        circle: list[int] = []
        while holder is not None and holder not in circle:
            circle.append(holder)
            holder = _process_in(self._path_of("waiting", holder))
        return holder is not None and circle[-1] == os.getpid() == max(circle) and holder == circle[0]

    def _run_again(self) -> None:
        self.must_run_again = True
        raise RunAgain

    def _path_of(self, name: str, process: int | None) -> str:
        """The path of a worker's note, or for None of the group's."""
        return os.path.join(
            self._folder, *([f"{name}-{self._group}"] if process is None else [str(process), name])
        )

    def _note(self, name: str, process: int, *, shared: bool = False) -> str:
        path = self._path_of(name, None if shared else os.getpid())
        with open(path, "w") as file:
            file.write(f"{process}\n")
        return path


def _process_in(path: str) -> int | None:
    with contextlib.suppress(OSError), open(path) as file:
        text = file.read()
        return int(text) if text.endswith("\n") else None
    return None


def _version(path: str) -> object:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns
