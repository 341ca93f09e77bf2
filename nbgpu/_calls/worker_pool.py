"""Starts, replaces and stops a pool's engine, and keeps the default pool."""

import threading
import weakref

from nbgpu._backends.local.launcher import standby
from nbgpu._calls import background, broadcast
from nbgpu._calls.pool_options import PoolOptions, say
from nbgpu._calls.streaming import Stream
from nbgpu._devices import identity, process_group
from nbgpu._display.pool_status import Status
from nbgpu._engine.engine import Engine
from nbgpu._engine.lasting import Lasting
from nbgpu._environment.context import start_up_variables
from nbgpu._transfer.memory import segments
from nbgpu._util.errors import OptionError, warn


class WorkerPool:
    """What stands behind an `nbgpu.Pool`, whose methods of the same names have the help."""

    def __init__(self, options: PoolOptions, *, is_default: bool = False) -> None:
        if identity.own is not None:
            raise OptionError("A worker cannot start a pool. Use nbgpu.map, which runs in place there.")
        self.options = options
        self._is_default = is_default
        self._lasting = Lasting()
        self._lock = threading.RLock()
        self.streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._engines: list[Engine] = []  # the last takes new calls; any others are finishing theirs
        self.is_open = True
        weakref.finalize(self, _close_all, self._engines).atexit = False
        self._start()

    @property
    def size(self) -> int:
        return self._engines[-1].workers.kept

    def status(self) -> Status:
        lasting = ", ".join(sorted(self._lasting.names() - self._lasting.lost_names()))
        facts = {
            "Ray": self.options.ray or "",
            "Variables": ", ".join(self.options.env),
            "Lasting names": lasting,
        }
        return Status(self._engines[-1].workers.status(), facts)

    def restart(self) -> None:
        with self._lock:
            engine = self._engines[-1]
            # A cluster that has lost a node gives what it has now.
            is_sound = engine.is_usable and engine.backend.is_intact and not self._changed_variables()
            if self.is_open and not is_sound:
                self._start_over()
            else:
                self.engine().restart()
        broadcast.wait_ready(self.engine())

    def close(self) -> None:
        self.is_open = False
        _close_all(self._engines)

    def join(self) -> None:
        if self.is_open:
            raise OptionError("The pool is still running. Call close() or terminate() before join().")
        for stream in list(self.streams):
            stream.read_all()
        for engine in self._engines:
            while not engine.join(0.1):  # On Windows, an endless wait cannot be interrupted.
                continue
        self._lasting.forget()
        background.flush()

    def terminate(self) -> None:
        self.is_open = False
        self._stop_engines()
        self._lasting.forget()

    def wait_ready(self) -> None:
        if not self.engine().workers.is_ready:
            broadcast.wait_ready(self.engine())

    def end_idle_workers(self) -> bool:
        """End the workers that the pool has added, unless it has work. Say whether any has gone."""
        engine = self._engines[-1]
        has_added = engine.is_usable and self.size > len(engine.backend.assignments)
        return has_added and not engine.workers.busy and engine.end_added_workers()

    def engine(self) -> Engine:
        """The engine for a new call."""
        with self._lock:
            if not self.is_open:
                raise OptionError("Pool not running: it has been closed. Make a new one.")
            changed, lasting = self._changed_variables(), self._lasting
            if not self._engines[-1].is_usable:
                self._start()
            elif changed and (lasting.has_unreplayed_state or lasting.built_up):
                warn(
                    f"{changed} has changed, which acts only when workers start. They go on as they were, "
                    "since they hold what %%gpu_all cells or items have built. "
                    "To start them anew, run %gpu_pool restart."
                )
            elif changed:
                say(f"{changed} has changed, so the workers restart.")
                self._start()
            return self._engines[-1]

    def rearrange(self, options: PoolOptions) -> None:
        """Restart the pool with other options. The same ones change nothing."""
        with self._lock:
            if options != self.options:
                options.check()  # A wrong option must not cost the workers that are running.
                self.options = options
                self._start_over()

    def _changed_variables(self) -> str:
        """Name the environment variables that have changed since the workers read them at their start."""
        if self.options.ray is not None:
            return ""
        changed = start_up_variables().items() ^ self._variables.items()
        for library, variables in self._lasting.read_once.items():
            changed |= process_group.variables_read_once(library).items() ^ variables.items()
        return ", ".join(sorted({name for name, _ in changed}))

    def _start_over(self) -> None:
        self._stop_engines()
        self._lasting.start_over()
        self._start()

    def _stop_engines(self) -> None:
        for engine in self._engines:
            engine.terminate()
        for engine in self._engines:
            engine.join(10)

    def _start(self) -> None:
        variables, (backend, growth) = (
            start_up_variables(),
            self.options.open_backend(is_default=self._is_default),
        )
        _close_all(self._engines)
        self._lasting.note_new_workers()
        self._engines[:] = [
            *(each for each in self._engines if not each.join(0)),
            Engine(backend, self._lasting, growth=growth),
        ]
        self._variables = variables


def _close_all(engines: list[Engine]) -> None:
    for engine in engines:
        engine.close()


_default: WorkerPool | None = None
_lock = threading.RLock()


def running_default() -> WorkerPool | None:
    return _default if _default is not None and _default.is_open else None


def default(options: PoolOptions | None = None) -> WorkerPool:
    """The default pool, started if need be. Other `options` than it has restart it, with its setup steps."""
    global _default
    with _lock:
        _default = running_default() or WorkerPool(options or PoolOptions.of(), is_default=True)
        if options is not None:
            _default.rearrange(options)
        return _default


def stop_default() -> None:
    global _default
    with _lock:
        pool, _default = _default, None
    if pool is not None:
        pool.terminate()
    standby.discard()
    segments.forget_all()
