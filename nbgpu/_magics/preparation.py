"""Does ahead of the first call what that would have to wait for."""

import contextlib
import importlib
import sys

from IPython.core.interactiveshell import InteractiveShell

from nbgpu._backends.local.launcher import standby
from nbgpu._calls import worker_pool
from nbgpu._devices import identity
from nbgpu._environment.modules import user_modules
from nbgpu._util import libraries


def prepare_for_first_call(shell: InteractiveShell) -> None:
    """Start the process that imports the notebook's libraries for the workers, and keep up with each cell."""
    if identity.own is None and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)
        if worker_pool.running_default() is None:
            standby.prepare()


def _after_cell(result: object) -> None:
    """Catch up with a cell's variables and imports. That takes time only after large imports."""
    standby.refresh()
    if standby.is_waiting and "torch" in sys.modules:
        with contextlib.suppress(Exception):  # The first call meets the same error.
            importlib.import_module("nbgpu._loops.replay.running")
            libraries.load_imported()
            user_modules.own()
