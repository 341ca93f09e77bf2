"""Tells an observer of each use of a file, just before it happens.

Most uses raise an audit event, whichever name the code has for the function. Those that raise none, such as
`os.stat` and the writers that libraries have in C, are seen through a wrapper. Other processes go unseen.
"""

import enum
import functools
import os
import pathlib
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from nbgpu._files import library_files
from nbgpu._util import libraries

_MOST_PRIVATE = 64  # paths; older ones count as the user's


class Access(enum.Enum):
    """What is done to a path."""

    LOOK = enum.auto()  # asks only whether it exists
    READ = enum.auto()
    LIST = enum.auto()
    APPEND = enum.auto()
    OVERWRITE = enum.auto()  # empties or makes the file at once
    SAVE = enum.auto()  # a call that is to overwrite it, unless it fails first
    UPDATE = enum.auto()  # changes it in place, and may read it
    MOVE = enum.auto()  # gives it another name
    REPLACE = enum.auto()  # puts another file under its name
    REMOVE = enum.auto()
    MAKE_FOLDER = enum.auto()
    REMOVE_FOLDER = enum.auto()


Use = tuple[Access, Any]
"""An access, and what the code has given for the path. That may also be a descriptor, or an open file."""

StandIn = tuple[Any, str, Any]
"""A module or a class, the name of a function in it, and what is to take that function's place."""


class Observer:
    """Is told of the uses of files between `begin` and `end`, with real paths. One at a time is.

    `access` may wait, or raise. It runs in one thread at a time, and its own uses of files are not seen.
    """

    def __init__(self) -> None:
        self._folders: dict[str, str | None] = {}  # real paths, by the text that the code has given
        self._private: deque[str] = deque(maxlen=_MOST_PRIVATE)  # such as the code's temporary files
        self._locked: set[object] = set()  # descriptors
        self._replaced: list[StandIn] = []
        self._lock = threading.RLock()
        self._busy_thread: int | None = None  # which is in `locked`
        self._only_thread: int | None = None

    def access(self, kind: Access, path: str) -> None:
        raise NotImplementedError

    def accessed(self) -> None:
        """Note that this thread's latest use has happened. Only those that go through a wrapper say so."""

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

    def begin(self, stand_ins: Iterable[StandIn] = (), *, only_this_thread: bool = False) -> None:
        global _observer
        _add_hook()
        self._only_thread = threading.get_ident() if only_this_thread else None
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

    def tell_of(self, kind: Access, file: object) -> str | None:
        """Call `access` if this is one of the user's files, and then give its path."""
        path = self.real_path(file, follows_link=kind in _THROUGH_LINKS)
        if path is None or (self._private and self.is_private(path)):
            return None
        self.access(kind, path)
        return path

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _USES:
            self.tell(_USES[event](*arguments))
        elif event == "os.chdir":
            self._folders.clear()
        elif event in _UNLOCKING:
            (self._locked.discard if arguments[1] == _UNLOCKING[event] else self._locked.add)(arguments[0])
        elif os.path.dirname(os.fsdecode(arguments[0])) == tempfile.gettempdir():
            self.leave_alone(arguments[0])


_THROUGH_LINKS = {Access.APPEND, Access.OVERWRITE, Access.SAVE, Access.UPDATE}
_observer: Observer | None = None


def current() -> Observer | None:
    return _observer


def _opening(file: object, mode: object, flags: int) -> list[Use]:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return [(Access.READ, file)]
    if flags & os.O_EXCL:
        is_there = isinstance(file, int) or os.path.lexists(file)  # type: ignore[arg-type]
        return [(Access.LOOK, file), *([] if is_there else [(Access.UPDATE, file)])]
    if flags & os.O_TRUNC:
        return [(Access.OVERWRITE if flags & os.O_CREAT else Access.UPDATE, file)]
    is_appending = flags & os.O_APPEND and not flags & os.O_RDWR
    return [(Access.APPEND if is_appending else Access.UPDATE, file)]


def _tree(root: Any) -> Iterable[tuple[str, bool]]:
    """All that is in a folder, and last the folder itself. Each comes with whether it is a folder."""
    for folder, folders, files in os.walk(os.fsdecode(root), topdown=False):
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        yield from ((os.path.join(folder, name), False) for name in (*files, *links))
        yield folder, True


def _removing_tree(root: Any, folder: int | None = None) -> Iterable[Use]:
    """`rmtree` goes by descriptors, so its own events name no path."""
    if folder is None:
        yield from [(Access.LOOK, root), (Access.LIST, root)]
        for path, is_folder in _tree(root):
            yield (Access.REMOVE_FOLDER if is_folder else Access.REMOVE), path


def _renaming(source: Any, target: Any, *folders: int) -> Iterable[Use]:
    if max(folders) >= 0:
        return
    yield Access.LOOK, source
    if os.path.islink(source) or not os.path.isdir(source):
        yield from [(Access.MOVE, source), (Access.REPLACE, target)] if os.path.lexists(source) else ()
        return
    yield from [(Access.LIST, source), (Access.LOOK, target)]
    root, tree = os.fsdecode(source), list(_tree(source))
    for path, is_folder in reversed(tree):
        new = os.path.join(os.fsdecode(target), os.path.relpath(path, root))
        yield (Access.MAKE_FOLDER if is_folder else Access.REPLACE), new
    yield from ((Access.REMOVE_FOLDER if is_folder else Access.MOVE, path) for path, is_folder in tree)


def _doing(kind: Access, position: int = 0) -> Callable[..., list[Use]]:
    """For an event whose last argument is a folder's descriptor, or -1."""
    return lambda *arguments: [(kind, arguments[position])] if arguments[-1] < 0 else []


def _listing(folder: object) -> list[Use]:
    return [(Access.LIST, "." if folder is None else folder)]


_USES: dict[str, Callable[..., Iterable[Use]]] = {
    "open": _opening,
    "os.listdir": _listing,
    "os.scandir": _listing,
    "os.mkdir": _doing(Access.MAKE_FOLDER),
    "os.rmdir": _doing(Access.REMOVE_FOLDER),
    "os.remove": _doing(Access.REMOVE),
    "os.rename": _renaming,
    "os.link": _doing(Access.UPDATE, 1),
    "os.symlink": _doing(Access.REPLACE, 1),
    "os.chmod": _doing(Access.UPDATE),
    "os.utime": _doing(Access.UPDATE),
    "os.truncate": lambda file, size: [(Access.UPDATE, file)],
    "shutil.rmtree": _removing_tree,
    "_winapi.CopyFile2": lambda source, target, flags: [(Access.READ, source), (Access.SAVE, target)],
}
_UNLOCKING = {"fcntl.flock": 8, "fcntl.lockf": 8, "msvcrt.locking": 0}  # LOCK_UN, and LK_UNLCK
_EVENTS = frozenset({*_USES, *_UNLOCKING, "os.chdir", "tempfile.mkstemp", "tempfile.mkdtemp"})


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (observer := _observer) is not None:
        observer.locked(observer._hear, event, arguments)


@functools.cache
def _add_hook() -> None:
    """Python cannot remove an audit hook, so a process gets it only once it has an observer."""
    sys.addaudithook(_hook)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: globals().update(_observer=None))


def telling(function: Any, uses_of: Callable[..., Iterable[Use]]) -> Callable[..., Any]:
    """Wrap a function so that it tells the observer. `uses_of` is given the same arguments."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **keywords: Any) -> Any:
        observer = _observer
        if observer is None:
            return function(*args, **keywords)
        observer.locked(lambda: observer.tell(uses_of(*args, **keywords)))
        try:
            return function(*args, **keywords)
        finally:
            observer.locked(observer.accessed)

    call.tells_of_files = True  # type: ignore[attr-defined]
    return call


def homes_of(name: str, module: ModuleType) -> list[Any]:
    """Where a function of the standard library is looked up. Python 3.10's paths have their own."""
    accessor = getattr(pathlib, "_normal_accessor", None)
    return [module, *([accessor] if hasattr(accessor, name) else [])]


class FileFunction(NamedTuple):
    """A library's function that opens a file in C. `name` may have a class's name and a dot in front."""

    module: str
    name: str
    uses_of: Callable[..., Iterable[Use]]

    def stand_in(self) -> StandIn | None:
        """Its wrapper. None unless this process has the function, and has it unwrapped."""
        owner, _, name = self.name.rpartition(".")
        module = sys.modules.get(self.module)
        home = getattr(module, owner, None) if owner else module
        if home is not None and name.startswith("_"):
            libraries.require(home, name)
        function = home and getattr(home, name, None)
        if function is None or hasattr(function, "tells_of_files"):
            return None
        return home, name, _stand_in_for(function, self.uses_of)


@functools.cache
def _stand_in_for(function: Any, uses_of: Callable[..., Iterable[Use]]) -> Any:
    """The wrapper of a function. That of a class is a class, for `isinstance` and for annotations."""
    wrapper = telling(function, uses_of)
    if not isinstance(function, type):
        return wrapper
    methods = {
        "__call__": staticmethod(wrapper),
        "__getattr__": staticmethod(functools.partial(getattr, function)),
        "__instancecheck__": staticmethod(lambda value: isinstance(value, function)),
    }
    own = {"__module__": function.__module__, "__doc__": function.__doc__, "tells_of_files": True}
    return type("Wrapper", (type,), methods)(function.__name__, (), own)


FILE_FUNCTIONS: list[FileFunction] = []


def opens_in_c(module: str, name: str, parameter: str, kind: Access | Callable[..., Access]) -> None:
    """Have a library's function observed. A worker wraps it for good, so that every alias is the wrapper.

    Args:
        module: The module in which it is looked up.
        name: Its name there, as in `FileFunction`.
        parameter: The position of its path and that parameter's name, as in "1 filename".
        kind: What it does to the file, or a function that tells so from its arguments.
    """
    position, keyword = parameter.split()

    def uses_of(*args: Any, **keywords: Any) -> list[Use]:
        file = args[int(position)] if len(args) > int(position) else keywords.get(keyword)
        return [(kind if isinstance(kind, Access) else kind(*args, **keywords), file)]

    FILE_FUNCTIONS.append(function := FileFunction(module, name, uses_of))

    @libraries.in_worker(module)
    def wrap(_: ModuleType) -> None:
        if stand_in := function.stand_in():
            setattr(*stand_in)
