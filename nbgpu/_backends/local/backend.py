"""The backend that starts a pool's workers on this machine."""

import atexit
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil

from nbgpu import _devices as devices
from nbgpu._backends.interface import Exit, Listener, Worker
from nbgpu._backends.local.folder import make_folder, remove_folder
from nbgpu._backends.local.relay import FailedWorker, could_not_start
from nbgpu._devices import Gpu, placement
from nbgpu._devices.placement import GpuAssignment
from nbgpu._environment import context, seeds
from nbgpu._protocol.messages import Hello
from nbgpu._transfer.memory.gpu_map import usual_places
from nbgpu._transfer.memory.payload import Route, best_route
from nbgpu._util.errors import OptionError, warn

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
        self.is_closed = False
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

    def start(self, listener: Listener, *, env: Mapping[str, str] = {}) -> Worker:
        """Return at once. A failure to start reaches the listener as the worker's exit."""
        spawner = self._spawner
        if spawner is None:
            return FailedWorker(listener, self._failure)
        try:
            return spawner.start(listener, env)
        except (OSError, ValueError) as error:
            return FailedWorker(listener, Exit(could_not_start(error)))

    def close(self) -> None:
        """Kill all workers and what they started, and remove their folder."""
        self.is_closed = True
        spawner, self._spawner = self._spawner, None
        if spawner is not None and os.getpid() == self._owner:
            atexit.unregister(self.close)
            spawner.close()


class LocalBackend:
    """Workers on this machine, with the user's `variables`. If `unpinned`, they see every GPU."""

    is_local = is_intact = True

    def __init__(
        self,
        assignments: Sequence[GpuAssignment],
        notebook_gpus: Sequence[Gpu],
        variables: Mapping[str, str],
        *,
        sharing_cores: int | None = None,
        unpinned: bool = False,  # each one's own GPU is then its current one
        torch_first: bool = False,
    ) -> None:
        self.assignments = assignments
        self.notebook_gpus = notebook_gpus
        self._variables = variables
        self._unpinned = unpinned
        self._threads = placement.thread_variables(
            sharing_cores or len(assignments), {**os.environ, **variables}
        )
        self._environ = {**os.environ, **self._threads, "PYTHONHASHSEED": seeds.hash_seed()}
        # The user's variables must be set before anything is imported, which rules out a template.
        self._preload = template_modules() if torch_first or not variables else ()
        self._launcher: Launcher | None = None
        self._processes: dict[int, psutil.Process] = {}
        for name, value in devices.pinning(self._visible(0)).items() if variables else ():
            if variables.get(name, value) != value:
                warn(
                    f"{name}={variables[name]} in env (--env) has no effect: nbgpu sets {name} to give "
                    "each worker its GPUs. Leave it out, and choose GPUs with gpus (--gpus)."
                )

    def start(self, index: int, listener: Listener) -> Worker:
        # One that was closed as the interpreter exits must not be replaced.
        if self._launcher is None or not (self._launcher.alive or self._launcher.is_closed):
            self.close()
            self._launcher = Launcher(self._environ, entry=ENTRY, preload=self._preload)
        return self._launcher.start(listener, env=self._own_variables(index))

    @property
    def folder(self) -> str | None:
        """The workers' private folder, which is removed when they end."""
        return self._launcher.folder if self._launcher else None

    def hello(self, index: int, workers: int) -> Hello:
        assignment = self._assignment(index)
        own = tuple(map(self._visible(index).index, assignment))
        usual = usual_places([_indices(each) for each in self.assignments], _indices(self.notebook_gpus))
        return Hello(index, workers, _indices(assignment), own, usual, self._own_variables(index))

    def context(self, imports: Iterable[str]) -> context.Context:
        return context.snapshot()

    def route_out(self) -> Route:
        route = best_route(frozenset(gpu.uuid for assignment in self.assignments for gpu in assignment))
        return _tried(replace(route, same_gpus=len(set(self.assignments)) == 1), self.assignments)

    def route_home(self, gpu: Gpu | None) -> Route:
        return _tried(best_route(frozenset([gpu.uuid if gpu else None])), self.assignments)

    def describe(self, index: int, worker: Worker) -> dict[str, Any]:
        if assignment := self._assignment(index):
            now = [devices.usage(gpu, worker.pid) for gpu in assignment]
            return {
                "gpu": assignment[0].index,
                "gpus": _indices(assignment),
                "gpu_name": ", ".join(dict.fromkeys(gpu.name for gpu in assignment)),
                "memory": _if_known(sum, [each.memory for each in now]),
                "memory_total": _if_known(sum, [each.total for each in now]),
                "load": _if_known(max, [each.load for each in now]),
            }
        try:
            if worker.pid is None:
                return {}
            if index not in self._processes or self._processes[index].pid != worker.pid:
                self._processes[index] = psutil.Process(worker.pid)  # it remembers the last look at the load
            process = self._processes[index]
            return {"memory": process.memory_info().rss, "load": min(process.cpu_percent() / 100, 1)}
        except psutil.Error:
            return {}

    def close(self) -> None:
        if self._launcher is not None:
            self._launcher.close()

    def _assignment(self, index: int) -> GpuAssignment:
        return self.assignments[index % len(self.assignments)]

    def _visible(self, index: int) -> GpuAssignment:
        return tuple(self.notebook_gpus) if self._unpinned else self._assignment(index)

    def _own_variables(self, index: int) -> dict[str, str]:
        visible = self._visible(index)
        users = {name: value.replace("{worker}", str(index)) for name, value in self._variables.items()}
        return {**self._threads, **users, **devices.pinning(visible)}


def _tried(route: Route, assignments: Iterable[GpuAssignment]) -> Route:
    """The route with only those of the workers' GPUs on which sharing was seen to work."""
    good = {
        gpu.uuid
        for assignment in assignments
        for gpu in assignment
        if gpu.uuid in route.gpus and devices.can_share(gpu)
    }
    return replace(route, gpus=frozenset(uuid if uuid in good else None for uuid in route.gpus))


def _indices(gpus: Iterable[Gpu]) -> tuple[int, ...]:
    return tuple(gpu.index for gpu in gpus)


def _if_known(combine: Callable[[list[Any]], float], values: list[Any]) -> float | None:
    return None if None in values else combine(values)


def template_modules() -> tuple[str, ...]:
    """What a template imports before it forks workers. With none, each worker is spawned."""
    start = os.environ.get("NBGPU_START", "")
    if start not in ("", "spawn"):
        raise OptionError(f"NBGPU_START is {start!r}. Set it to 'spawn', or unset it.")
    has_torch = "torch" in sys.modules or importlib.util.find_spec("torch") is not None
    libraries = ("torch", "numpy.random") if has_torch else ()
    return () if start else (*libraries, ENTRY.partition(":")[0])
