"""nbgpu's own exceptions. They name `nbgpu` as their module, so stored ones survive a change of layout."""

import sys
import warnings

from nbgpu._frames import is_own


class Error(Exception):
    """Base class of every error that nbgpu itself raises."""

    __module__ = "nbgpu"


class RemoteError(Error):
    """Stands for an item's exception that cannot, or must not, be raised as itself in the notebook."""

    __module__ = "nbgpu"


class WorkerDied(Error):
    """A worker process ended while it ran this item, or could not start."""

    __module__ = "nbgpu"


class ItemTimeout(Error):
    """An item ran for longer than its `timeout`."""

    __module__ = "nbgpu"


class TransferError(Error):
    """A value cannot travel between the notebook and a worker."""

    __module__ = "nbgpu"


class OptionError(Error, ValueError):
    """An option has a value that cannot work. The magics show it as a `UsageError`."""

    __module__ = "nbgpu"


class Warning(UserWarning):
    """Category of nbgpu's warnings, for `warnings.filterwarnings`."""

    __module__ = "nbgpu"


def warn(text: str) -> None:
    """Warn, pointing at the user's line, however deep in nbgpu the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and is_own(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, Warning, stacklevel=level)


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, also on Python 3.10 and for frozen exceptions."""
    notes = error.__dict__.get("__notes__")
    error.__dict__["__notes__"] = [*notes, note] if isinstance(notes, list) else [note]
