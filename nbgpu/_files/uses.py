"""What the standard library's functions do to files, as their audit events or their arguments tell."""

import enum
import os
from collections.abc import Callable, Iterable
from typing import Any


class Access(enum.Enum):
    """What is done to a path."""

    LOOK = enum.auto()  # asks only whether it exists
    STAT = enum.auto()  # asks for its size or the like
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

UsesOf = Callable[..., Iterable[Use]]

_FLAGS = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}


def _opening(path: Any, flags: int, *args: Any, **keywords: Any) -> list[Use]:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return [(Access.READ, path)]
    if flags & os.O_EXCL:
        is_there = isinstance(path, int) or os.path.lexists(path)
        return [(Access.LOOK, path), *([] if is_there else [(Access.UPDATE, path)])]
    if flags & os.O_TRUNC:
        return [(Access.OVERWRITE if flags & os.O_CREAT else Access.UPDATE, path)]
    is_appending = flags & os.O_APPEND and not flags & os.O_RDWR
    return [(Access.APPEND if is_appending else Access.UPDATE, path)]


def _opening_in_mode(file: Any, mode: str = "r", *args: Any, **keywords: Any) -> list[Use]:
    flags = sum(_FLAGS.get(letter, 0) for letter in mode)
    return _opening(file, flags | (os.O_RDWR if "+" in mode else os.O_WRONLY if flags else os.O_RDONLY))


def _tree(root: Any) -> Iterable[tuple[str, bool]]:
    """All that is in a folder, and last the folder itself. Each comes with whether it is a folder."""
    for folder, folders, files in os.walk(os.fsdecode(root), topdown=False):
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        yield from ((os.path.join(folder, name), False) for name in (*files, *links))
        yield folder, True


def _removing_tree(path: Any, *args: Any, **keywords: Any) -> Iterable[Use]:
    """`rmtree` goes by descriptors, so its own calls name no path."""
    yield from [(Access.LOOK, path), (Access.LIST, path)]
    for each, is_folder in () if os.path.islink(path) else _tree(path):
        yield (Access.REMOVE_FOLDER if is_folder else Access.REMOVE), each


def _renaming(src: Any, dst: Any, *args: Any, **keywords: Any) -> Iterable[Use]:
    yield Access.LOOK, src
    if os.path.islink(src) or not os.path.isdir(src):
        yield Access.MOVE, src
        yield from [(Access.REPLACE, dst)] if os.path.lexists(src) else ()
        return
    yield from [(Access.LIST, src), (Access.LOOK, dst)]
    root, tree = os.fsdecode(src), list(_tree(src))
    for path, is_folder in reversed(tree):
        new = os.path.normpath(os.path.join(os.fsdecode(dst), os.path.relpath(path, root)))
        yield (Access.MAKE_FOLDER if is_folder else Access.REPLACE), new
    yield from ((Access.REMOVE_FOLDER if is_folder else Access.MOVE, path) for path, is_folder in tree)


def _doing(kind: Access) -> UsesOf:
    return lambda path=None, *args, **keywords: [(kind, "." if path is None else path)]


def _linking(src: Any, dst: Any, *args: Any, **keywords: Any) -> list[Use]:
    return [(Access.LOOK, dst), *([] if os.path.lexists(dst) else [(Access.REPLACE, dst)])]


OF_CALLS: dict[str, UsesOf] = {
    "io.open": _opening_in_mode,
    "os.open": _opening,
    "os.listdir": _doing(Access.LIST),
    "os.scandir": _doing(Access.LIST),
    "os.mkdir": _doing(Access.MAKE_FOLDER),
    "os.rmdir": _doing(Access.REMOVE_FOLDER),
    "os.remove": _doing(Access.REMOVE),
    "os.unlink": _doing(Access.REMOVE),
    "os.rename": _renaming,
    "os.replace": _renaming,
    "os.link": _linking,
    "os.symlink": _linking,
    "os.chmod": _doing(Access.UPDATE),
    "os.utime": _doing(Access.UPDATE),
    "os.truncate": _doing(Access.UPDATE),
    "shutil.rmtree": _removing_tree,
}
"""By function, what a call does with these arguments, unless they name a folder's descriptor."""

_ENDING_IN_FOLDER = {
    "os.mkdir",
    "os.rmdir",
    "os.remove",
    "os.rename",
    "os.link",
    "os.symlink",
    "os.chmod",
    "os.utime",
}


def _by_path(uses_of: UsesOf) -> UsesOf:
    """For an event whose last argument is a folder's descriptor, or -1."""
    return lambda *arguments: uses_of(*arguments) if arguments[-1] < 0 else ()


OF_EVENTS: dict[str, UsesOf] = {
    **{name: _by_path(each) if name in _ENDING_IN_FOLDER else each for name, each in OF_CALLS.items()},
    "open": lambda path, mode, flags: _opening(path, flags),
    "shutil.rmtree": lambda path, folder=None: _removing_tree(path) if folder is None else (),
    "_winapi.CopyFile2": lambda source, target, flags: [(Access.READ, source), (Access.SAVE, target)],
}
"""The same by audit event."""
