"""The launcher, which starts a pool's workers, and the one that `%load_ext nbgpu` prepares."""

import atexit
import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Mapping, Sequence

from nbgpu._backends.interface import Exit, Listener, Worker
from nbgpu._backends.local import import_log
from nbgpu._backends.local.folder import make_folder, remove_folder
from nbgpu._backends.local.relay import FailedWorker, could_not_start
from nbgpu._devices import placement
from nbgpu._environment import seeds
from nbgpu._environment.context import start_up_variables
from nbgpu._util.errors import OptionError

if sys.platform == "win32":
    from nbgpu._backends.local.windows.spawner import Spawner
else:
    from nbgpu._backends.local.posix.spawner import Spawner

ENTRY = "nbgpu._worker.main:serve"


class Launcher:
    """Starts workers that share one environment, and sees to it that none outlives this process.

    Each worker calls `entry`, given as "module:function", with its `Link`. On Linux the modules in
    `preload` are imported once, and workers are forked from the process that holds them.
    """

    def __init__(self, env: Mapping[str, str], *, entry: str, preload: Sequence[str] = ()) -> None:
        self.is_closed = self._is_following = False
        self.forks = can_fork(preload)
        self._owner = os.getpid()
        self.folder: str | None = None
        self._spawner: Spawner | None = None
        self._failure = Exit("could not start: its launcher was closed")
        try:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(remove_folder, folder := make_folder())
                self._spawner, self.folder = Spawner(env, entry, preload, folder), folder
                cleanup.pop_all()
        except (OSError, ValueError) as error:
            self._failure = Exit(could_not_start(error))
        else:
            atexit.register(self.close)

    @property
    def alive(self) -> bool:
        spawner = self._spawner
        return spawner is not None and os.getpid() == self._owner and spawner.alive

    def follow_imports(self) -> None:
        """Have the libraries that the notebook imports, so far and from now on, imported for its workers."""
        if self.forks and not self._is_following:
            self._is_following = True
            import_log.notebooks.follow(self._pass_on)

    def start(self, listener: Listener, *, env: Mapping[str, str] = {}, with_imports: bool = False) -> Worker:
        """Return at once. A failure to start reaches the listener as the worker's exit.

        With `with_imports`, the worker begins with the libraries of `follow_imports`.
        """
        spawner = self._spawner
        if spawner is None:
            return FailedWorker(listener, self._failure)
        if with_imports and self._is_following:
            import_log.notebooks.look()
        try:
            if sys.platform == "win32":
                return spawner.start(listener, env)
            return spawner.start(listener, env, with_imports=with_imports)
        except (OSError, ValueError) as error:
            return FailedWorker(listener, Exit(could_not_start(error)))

    def close(self) -> None:
        """Kill all workers and what they started, and remove their folder."""
        self.is_closed = True
        spawner, self._spawner = self._spawner, None
        if spawner is not None and os.getpid() == self._owner:
            import_log.notebooks.unfollow(self._pass_on)
            atexit.unregister(self.close)
            spawner.close()

    def _pass_on(self, imports: import_log.Imports | None) -> None:
        if sys.platform != "win32" and (spawner := self._spawner) is not None:
            spawner.send_imports(imports)


def can_fork(preload: Sequence[str]) -> bool:
    """Whether a launcher with these modules forks its workers."""
    return sys.platform == "linux" and bool(preload)


def template_modules() -> tuple[str, ...]:
    """What a template imports before it forks workers. With none, each worker is spawned."""
    start = os.environ.get("NBGPU_START", "")
    if start not in ("", "spawn"):
        raise OptionError(f"NBGPU_START is {start!r}. Set it to 'spawn', or unset it.")
    has_torch = "torch" in sys.modules or importlib.util.find_spec("torch") is not None
    libraries = ("torch", "numpy.random", "nbgpu._loops.record.passes") if has_torch else ()
    return () if start else (*libraries, ENTRY.partition(":")[0])


def environment(threads: Mapping[str, str]) -> dict[str, str]:
    """The variables for a new launcher, whose workers begin with these numbers of threads."""
    return {**os.environ, **threads, "PYTHONHASHSEED": seeds.hash_seed()}


def forking_environment() -> dict[str, str]:
    """The variables for a launcher that forks. A template must have one thread; its workers take more."""
    return environment(placement.thread_variables(placement.usable_cores(), os.environ))


class Standby:
    """Holds a launcher that follows the notebook's imports while there is no pool. The first pool takes it.

    It is replaced whenever a new one would differ, so that a pool gets what it would have started itself.
    """

    def __init__(self) -> None:
        self._launcher: Launcher | None = None
        self._made_for: object = None
        self._lock = threading.RLock()

    @property
    def is_waiting(self) -> bool:
        return self._launcher is not None

    def prepare(self) -> None:
        """Start the launcher, where workers are forked. This does not wait for it."""
        with self._lock, contextlib.suppress(OptionError):  # The first pool raises that.
            if self._launcher is None and can_fork(preload := template_modules()):
                import_log.notebooks.start()
                self._made_for = _what_a_template_reads()
                self._launcher = Launcher(forking_environment(), entry=ENTRY, preload=preload)
                self._launcher.follow_imports()
                import_log.notebooks.after_look = self._after_imports

    def refresh(self) -> None:
        """Replace the launcher if the notebook's variables have outdated it."""
        with self._lock:
            if self._launcher is not None and self._made_for != _what_a_template_reads():
                self.discard()
                self.prepare()

    def take(self) -> Launcher | None:
        """Hand over the launcher, if there is one."""
        with self._lock:
            self.refresh()
            launcher, self._launcher = self._launcher, None
            return launcher

    def discard(self) -> None:
        with self._lock:
            launcher, self._launcher = self._launcher, None
        if launcher is not None:
            launcher.close()

    def _after_imports(self) -> None:
        """Libraries set variables as they are imported. Until torch has come, the cell's end will do."""
        if "torch" in sys.modules:
            self.refresh()


def _what_a_template_reads() -> object:
    """The variables that act as a process starts, and all that there were when torch was imported."""
    import_log.notebooks.look()
    for_torch = import_log.notebooks.environ_at("torch") if "torch" in sys.modules else os.environ.copy()
    threads = {name: os.environ.get(name) for name in placement.THREAD_VARIABLES}
    return start_up_variables(), threads, os.environ.get("PYTHONHASHSEED"), for_torch


standby = Standby()
