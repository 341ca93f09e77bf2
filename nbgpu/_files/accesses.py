"""Tells an observer of each use of a file, just before it happens.

Most uses raise an audit event, whichever name the code has for the function. Those that raise none, such as
`os.stat` and the writers that libraries have in C, are seen through a wrapper. Other processes go unseen.

An audit hook cannot be removed, and makes each `id()` several times slower. So only workers get one, and the
notebook sees all through wrappers.
"""

import contextlib
import functools
import os
import pathlib
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from nbgpu._files import library_files
from nbgpu._files.uses import OF_EVENTS, Access, Use, UsesOf

_MOST_PRIVATE = 64  # paths; older ones count as the user's


StandIn = tuple[Any, str, Any]
"""A module or a class, the name of a function in it, and what is to take that function's place."""


class Observer:
    """Is told of the uses of files between `begin` and `end`, with real paths. One at a time is.

    `access` may wait, or raise. It runs in one thread at a time, and its own uses of files are not seen.
    """

    is_in_notebook = False  # It then hears no events, and observes only the thread that begins.

    def __init__(self) -> None:
        self._folders: dict[str, str | None] = {}  # real paths, by the text that the code has given
        self._prefixes: dict[str, str | None] = {}  # the same for `_hear_of_read`, as long as it stays put
        self._private: deque[str] = deque(maxlen=_MOST_PRIVATE)  # such as the code's temporary files
        self._locked: set[object] = set()  # descriptors
        self._replaced: list[StandIn] = []
        self._lock = threading.RLock()
        self._busy_thread: int | None = None  # which is in `locked`
        self._only_thread: int | None = None

    def access(self, kind: Access, path: str) -> None:
        raise NotImplementedError

    def read_at_once(self, path: str) -> bool:
        """Take note of a read without the lock, where nothing is to be waited for.

        False leaves it to `access`.
        """
        return False

    def accessed(self) -> None:
        """Note that this thread's latest use has happened. Only wrappers say so, without the lock."""

    @property
    def holds_lock(self) -> bool:
        """Whether the code has locked a file. Then it must not wait, as others may be waiting for it."""
        return bool(self._locked)

    @property
    def is_busy(self) -> bool:
        """Whether this thread is in one of the observer's own functions."""
        return self._busy_thread == threading.get_ident()

    def open_to_append(self, arguments: dict[str, Any]) -> object:
        """The file to give for these arguments of `open`, or None for the usual one."""
        return None

    def keep_order_in(self, folder: str) -> bool:
        """Have items list this folder and add one to it in their order, if it can. Then say so."""
        return False

    def leave_alone(self, file: object) -> None:
        """Take a file or a folder for the item's own, which is never undone and never waited for."""
        self._private.append(self.real_path(file) or os.fsdecode(file))  # type: ignore[arg-type]
        self._prefixes.clear()

    def forget_paths(self) -> None:
        """Forget all that the code so far has shown, before another item."""
        self._folders, self._prefixes, self._locked = {}, {}, set()
        self._private.clear()

    def begin(self, stand_ins: Iterable[StandIn] = ()) -> None:
        global _observer
        if self.is_in_notebook:
            self._only_thread = threading.get_ident()
        else:
            _add_hook()
        for home, name, function in stand_ins:
            self._replaced.append((home, name, getattr(home, name)))
            setattr(home, name, function)
        _observer = self

    def end(self) -> None:
        global _observer
        _observer = None if _observer is self else _observer
        while self._replaced:
            setattr(*self._replaced.pop())

    def locked(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of the observer's. Gives None without that if this thread is not being observed."""
        if self._only_thread not in (None, threading.get_ident()):
            return None
        with self._lock:
            if self._busy_thread is not None or _observer is not self:
                return None
            try:
                self._busy_thread = threading.get_ident()
                return action(*arguments)
            finally:
                self._busy_thread = None

    def real_path(self, file: object, *, follows_link: bool = False) -> str | None:
        """The one name for a file. None for what is no path, and in folders that are not the user's."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        text = os.fsdecode(file)
        try:
            folder, name = os.path.split(text)
            if name in ("", ".", "..") or (follows_link and os.path.islink(text)):
                folder, name = os.path.split(os.path.realpath(text))
            folder = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)
            if folder not in self._folders:
                real = os.path.join(os.path.realpath(folder), "")
                self._folders[folder] = None if library_files.is_in_their_folder(real) else real
        except (OSError, ValueError):  # The call itself will say what is wrong with it.
            return None
        prefix = self._folders[folder]
        return None if prefix is None else prefix + name

    def is_private(self, path: str) -> bool:
        """Whether `leave_alone` covers it."""
        return any(path == each or path.startswith(each + os.sep) for each in self._private)

    def tell(self, uses: Iterable[Use]) -> None:
        for use in uses:
            self.tell_of(*use)

    def tell_of_call(self, uses_of: UsesOf, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if all(value is None for name, value in keywords.items() if name.endswith("dir_fd")):
            with contextlib.suppress(TypeError):  # The call itself will say what is wrong with its arguments.
                self.tell(uses_of(*args, **keywords))

    def tell_of(self, kind: Access, file: object) -> str | None:
        """Call `access` if this is one of the user's files, and then give its path."""
        path = self.real_path(file, follows_link=kind in _THROUGH_LINKS)
        if path is None or (self._private and self.is_private(path)):
            return None
        self.access(kind, path)
        return path

    def _hear_of_read(self, file: str) -> bool:
        """The quick way for a data set's many files. False if that does not serve."""
        folder = file[: file.rfind("/") + 1]
        if folder not in self._prefixes:
            self.locked(self._learn_prefix, folder)
        prefix = self._prefixes.get(folder, "")
        return prefix is None or bool(prefix and self.read_at_once(prefix + file[len(folder) :]))

    def _learn_prefix(self, folder: str) -> None:
        path = self.real_path(f"{folder}_")
        self._prefixes[folder] = None if path is None or self.is_private(path) else path[:-1]

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in OF_EVENTS:
            self.tell(OF_EVENTS[event](*arguments))
        elif event == "os.chdir":
            self._prefixes.clear()
        elif event in _UNLOCKING:
            (self._locked.discard if arguments[1] == _UNLOCKING[event] else self._locked.add)(arguments[0])
        elif os.path.dirname(os.fsdecode(arguments[0])) == tempfile.gettempdir():
            self.leave_alone(arguments[0])


_THROUGH_LINKS = {Access.APPEND, Access.OVERWRITE, Access.SAVE, Access.UPDATE}
_observer: Observer | None = None


def current() -> Observer | None:
    return _observer


_UNLOCKING = {"fcntl.flock": 8, "fcntl.lockf": 8, "msvcrt.locking": 0}  # LOCK_UN, and LK_UNLCK
_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = frozenset({*OF_EVENTS, *_UNLOCKING, "os.chdir", "tempfile.mkstemp", "tempfile.mkdtemp"})


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (observer := _observer) is not None:
        is_read = event == "open" and not arguments[2] & _WRITING and type(arguments[0]) is str
        if not (is_read and not os.altsep and not observer.is_busy and observer._hear_of_read(arguments[0])):
            observer.locked(observer._hear, event, arguments)


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _stop_observing() -> None:
    global _observer
    _observer = None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_observing)


def telling(function: Any, uses_of: UsesOf | None) -> Callable[..., Any]:
    """Wrap a function so that it tells the observer.

    `uses_of` is given the same arguments. Without it, the observer is only told when the call has ended.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **keywords: Any) -> Any:
        observer = _observer
        if observer is None:
            return function(*args, **keywords)
        if uses_of is not None:
            observer.locked(observer.tell_of_call, uses_of, args, keywords)
        try:
            return function(*args, **keywords)
        finally:
            observer.accessed()

    call.tells_of_files = True  # type: ignore[attr-defined]
    return call


@functools.cache
def stand_in(wrap: Callable[..., Any], function: Any, uses_of: UsesOf | None) -> Any:
    """What `wrap` makes of one of Python's own functions, fit to take its place.

    There is only one of each.
    """
    if isinstance(function, staticmethod):  # The code has put a stand-in back, after a patch of its own.
        return function
    # A class that stores it must not make a method of it.
    wrapper = staticmethod(functools.wraps(function)(wrap(function, uses_of)))
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if function in able:
            able.add(wrapper)
    return wrapper


def homes_of(name: str, module: ModuleType) -> list[Any]:
    """Where a function of the standard library is looked up. Python 3.10's paths have their own."""
    homes = [module, getattr(pathlib, "_normal_accessor", None)]
    return [each for each in homes if getattr(each, name, None) is getattr(module, name)]
