"""Workers on this machine."""

import atexit
import os
import sys
from collections.abc import Mapping, Sequence

from nbgpu._workers.folder import make_folder, remove_folder
from nbgpu._workers.interface import Exit, Listener, Worker
from nbgpu._workers.notices import could_not_start
from nbgpu._workers.relay import Stillborn

if sys.platform == "win32":
    from nbgpu._workers.windows.nursery import Nursery
else:
    from nbgpu._workers.posix.nursery import Nursery


class Launcher:
    """Starts workers that share one environment, and sees to it that none outlives this process.

    Each worker calls `entry`, given as "module:function", with its `Link`. On Linux the modules in
    `preload` are imported once, and workers are forked from the process that holds them.
    """

    def __init__(self, env: Mapping[str, str], *, entry: str, preload: Sequence[str] = ()) -> None:
        self.is_closed = False
        self._owner = os.getpid()
        self.folder: str | None = None
        self._nursery: Nursery | None = None
        self._failure = Exit("could not start: its launcher was closed")
        try:
            self._nursery, self.folder = _open_nursery(env, entry, preload)
        except (OSError, ValueError) as error:
            self._failure = Exit(could_not_start(error))
        else:
            atexit.register(self.close)

    @property
    def alive(self) -> bool:
        nursery = self._nursery
        return nursery is not None and os.getpid() == self._owner and nursery.alive

    def start(self, listener: Listener, *, env: Mapping[str, str] = {}) -> Worker:
        """Return at once. A failure to start reaches the listener as the worker's exit."""
        nursery = self._nursery
        if nursery is None:
            return Stillborn(listener, self._failure)
        try:
            return nursery.start(listener, env)
        except (OSError, ValueError) as error:
            return Stillborn(listener, Exit(could_not_start(error)))

    def close(self) -> None:
        """Kill all workers and what they started, and remove their folder."""
        self.is_closed = True
        nursery, self._nursery = self._nursery, None
        if nursery is not None and os.getpid() == self._owner:
            atexit.unregister(self.close)
            nursery.close()


def _open_nursery(env: Mapping[str, str], entry: str, preload: Sequence[str]) -> tuple[Nursery, str]:
    folder = make_folder()
    try:
        return Nursery(env, entry, preload, folder), folder
    except BaseException:
        remove_folder(folder)
        raise
