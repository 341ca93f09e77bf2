"""The backend that starts a pool's workers on this machine."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil

from nbgpu import _devices as devices
from nbgpu._backends.interface import Listener, Worker, gpus_of
from nbgpu._backends.local import launcher
from nbgpu._backends.local.launcher import Launcher
from nbgpu._devices import Gpu, placement
from nbgpu._devices.placement import GpuAssignment
from nbgpu._environment import context
from nbgpu._protocol.messages import Hello
from nbgpu._transfer.memory.gpu_map import usual_places
from nbgpu._transfer.memory.payload import Route, best_route
from nbgpu._util.errors import warn


class LocalBackend:
    """Workers on this machine, with the user's `variables`.

    If `unpinned`, they see every GPU. If the pool `grows`, the notebook's imports are made for further ones.
    """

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
        grows: bool = False,
    ) -> None:
        self.assignments = assignments
        self.notebook_gpus = notebook_gpus
        self._variables = variables
        self._unpinned = unpinned
        self.added: dict[int, GpuAssignment] = {}
        self._threads = self.thread_variables(sharing_cores or len(assignments))
        # The user's variables must be set before anything is imported, which rules out a template.
        self._preload = launcher.template_modules() if torch_first or not variables else ()
        forks = launcher.can_fork(self._preload)
        self._environ = launcher.forking_environment() if forks else launcher.environment(self._threads)
        self._follows_imports = grows
        self._launcher = launcher.standby.take() if forks and not variables else None
        self._processes: dict[int, psutil.Process] = {}
        for name, value in devices.pinning(self._visible(0)).items() if variables else ():
            if variables.get(name, value) != value:
                warn(
                    f"{name}={variables[name]} in env (--env) has no effect: nbgpu sets {name} to give "
                    "each worker its GPUs. Leave it out, and choose GPUs with gpus (--gpus)."
                )

    def start(self, index: int, listener: Listener, *, with_imports: bool) -> Worker:
        # One that was closed as the interpreter exits must not be replaced.
        if self._launcher is None or not (self._launcher.alive or self._launcher.is_closed):
            self.close()
            self._launcher = Launcher(self._environ, entry=launcher.ENTRY, preload=self._preload)
        with_imports &= not self._variables
        worker = self._launcher.start(listener, env=self._own_variables(index), with_imports=with_imports)
        if with_imports and self._follows_imports and index >= len(self.assignments) - 1:
            self._launcher.follow_imports()  # Only now, so that the first workers need not wait for them.
        return worker

    def thread_variables(self, workers: int) -> dict[str, str]:
        return placement.thread_variables(workers, {**os.environ, **self._variables})

    @property
    def folder(self) -> str | None:
        """The workers' private folder, which is removed when they end."""
        return self._launcher.folder if self._launcher else None

    def hello(self, index: int, workers: int) -> Hello:
        assignment = gpus_of(self, index)
        own = tuple(map(self._visible(index).index, assignment))
        usual = usual_places([_indices(each) for each in self.assignments], _indices(self.notebook_gpus))
        return Hello(index, workers, _indices(assignment), own, usual, self._own_variables(index))

    def context(self, imports: Iterable[str]) -> context.Context:
        return context.snapshot()

    def begin_routes(self) -> Route:
        gpus = {gpu.uuid: gpu for assignment in self.assignments for gpu in assignment}
        route = best_route(frozenset(gpus))
        for uuid in gpus.keys() & route.gpus:
            devices.begin_trial(gpus[uuid])
        return route.by_host()

    def route_out(self) -> Route:
        route = best_route(frozenset(gpu.uuid for assignment in self.assignments for gpu in assignment))
        return _tried(replace(route, same_gpus=len(set(self.assignments)) == 1), self.assignments)

    def route_home(self, gpu: Gpu | None) -> Route:
        return _tried(best_route(frozenset([gpu.uuid if gpu else None])), self.assignments)

    def describe(self, index: int, worker: Worker) -> dict[str, Any]:
        if assignment := gpus_of(self, index):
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

    def _visible(self, index: int) -> GpuAssignment:
        return tuple(self.notebook_gpus) if self._unpinned else gpus_of(self, index)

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
