"""What this process has just now, if it has it. Asking imports nothing, and never raises."""

import os
import sys
from typing import Any


def current_shell() -> Any:
    """IPython's shell, or None in a plain script."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def current_folder() -> str | None:
    """None once it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None
