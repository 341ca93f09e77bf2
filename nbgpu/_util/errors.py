"""nbgpu's own exceptions and warnings."""

import functools
import pickle
import sys
import warnings
from types import FrameType
from typing import Any

from nbgpu._util.frames import is_own
from nbgpu._util.process import current_shell


class Error(Exception):
    """Base class of every error that nbgpu itself raises."""


class RemoteError(Error):
    """Stands for an item's exception that cannot, or must not, be raised as itself in the notebook."""


class WorkerDied(Error):
    """A worker process ended while it ran this item, or could not start."""


class ItemTimeout(Error):
    """An item ran for longer than its `timeout`."""


class TransferError(Error, pickle.PicklingError):
    """A value cannot travel between the notebook and a worker. It is also a `pickle.PicklingError`."""

    partial: Any = None
    """Of a result that is a dict, list or tuple: the same, with None for each part that cannot travel."""

    variable: str = ""
    """The notebook's variable that cannot be sent, if it is one."""

    _advice: str = ""  # what a whole loop is to suggest, if not the usual


class OptionError(Error, ValueError):
    """An option has a value that cannot work. The magics show it as a `UsageError`."""


class Warning(UserWarning):
    """Category of nbgpu's warnings, for `warnings.filterwarnings`."""


def warn(text: str) -> None:
    """Warn, pointing at the user's line, however deep in nbgpu the cause was found."""
    frame, is_magic = sys._getframe(), False
    while frame.f_back is not None and _is_machinery(frame):
        frame, is_magic = frame.f_back, is_magic or frame.f_code.co_name == "run_cell_magic"
    # A magic's line is IPython's translation, which holds the whole cell. Python would print that.
    file = "<cell>" if is_magic else frame.f_code.co_filename
    # Python shows a warning once for each line, and would keep silent when a cell is run again.
    shell = current_shell()
    shown = _shown_in(shell.execution_count if shell else 0)
    module = str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(text, Warning, file, frame.f_lineno, module, shown)


def _is_machinery(frame: FrameType) -> bool:
    """Whether a frame is nbgpu's or IPython's, and so not the user's line."""
    return is_own(frame) or str(frame.f_globals.get("__name__")).startswith("IPython.")


@functools.lru_cache(maxsize=1)
def _shown_in(cell: int) -> dict[Any, Any]:
    """The registry of the warnings that this run of a cell has shown. Each run starts with an empty one."""
    return {}


def type_and_text(error: BaseException) -> str:
    """An exception's type and text. Never raises, though the user's `__str__` may."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, also on Python 3.10 and for frozen exceptions."""
    notes = error.__dict__.get("__notes__")
    error.__dict__["__notes__"] = [*notes, note] if isinstance(notes, list) else [note]
