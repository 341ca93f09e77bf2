"""Has a warning that the plain loop shows once be shown once, and not by each worker or each pass.

Python notes such a warning in a registry among the globals of the code that it points at. Each worker has its
own, and each pass has new globals. So a worker announces the text, and the notebook leaves that out if it
has shown it. A change of the filters empties the registries, and then the plain loop repeats a warning too.
"""

import sys
import warnings
from types import FrameType

from nbgpu._environment import to_notebook
from nbgpu._files.accesses import StandIn
from nbgpu._loops.records import FIRST_WARNING
from nbgpu._util.libraries import private


def stand_in() -> StandIn:
    """For the function that writes a warning, where nothing has asked to record or to log it."""
    write, format_message = private(warnings, "_showwarnmsg_impl"), private(warnings, "_formatwarnmsg")
    versions: dict[str, object] = {}  # of the filters, when each text first came

    def announce_and_write(message: warnings.WarningMessage) -> None:
        version = _version_in_registry(message)
        if version is not None and message.file is None and sys.stderr is sys.__stderr__:
            text = format_message(message)
            if versions.setdefault(text, version) == version:
                to_notebook.publish(FIRST_WARNING, {"text": text})
        write(message)

    return warnings, "_showwarnmsg_impl", announce_and_write


def _version_in_registry(message: warnings.WarningMessage) -> object:
    """The filters' version in the registry that has this warning. None if it is always to be shown."""
    key = str(message.message), message.category, message.lineno
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if key in (registry := frame.f_globals.get("__warningregistry__", {})):
            return registry.get("version")
        frame = frame.f_back
    return None
