"""Where a pool's workers live. This machine is one such place, and a Ray cluster another."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import psutil

from nbgpu._capture import context, seeds
from nbgpu._errors import OptionError
from nbgpu._runtime.messages import Hello
from nbgpu._transfer.parcel import Route, best_route
from nbgpu._workers import gpus, placement
from nbgpu._workers.gpus import Gpu
from nbgpu._workers.interface import Listener, Worker
from nbgpu._workers.local import Launcher

ENTRY = "nbgpu._runtime.main:serve"


class Site(Protocol):
    seats: Sequence[Gpu | None]
    """The GPU of each worker that the pool starts with. Further workers take them in turn."""
    notebook_gpus: Sequence[Gpu]
    is_local: bool

    @property
    def is_intact(self) -> bool:
        """Whether it still has a place for every worker."""

    def start(self, index: int, listener: Listener) -> Worker: ...

    def hello(self, index: int, workers: int) -> Hello: ...

    def context(self, imports: Iterable[str]) -> context.Context:
        """What the workers are to have of the notebook's surroundings now, for code with these imports."""

    def route_out(self) -> Route: ...

    def route_home(self, gpu: Gpu | None) -> Route:
        """For results that are to land on that GPU of the notebook, or on its host."""

    def describe(self, index: int, worker: Worker) -> dict[str, Any]:
        """The fields of a `WorkerStatus` that tell of hardware."""

    def close(self) -> None: ...


class LocalSite:
    """`variables` are the user's. With `unpinned`, workers see every GPU, and their own is current."""

    is_local = is_intact = True

    def __init__(
        self,
        seats: Sequence[Gpu | None],
        notebook_gpus: Sequence[Gpu],
        variables: Mapping[str, str],
        *,
        sharing_cores: int | None = None,
        unpinned: bool = False,
        torch_first: bool = False,
    ) -> None:
        self.seats = seats
        self.notebook_gpus = notebook_gpus
        self._variables = variables
        self._unpinned = unpinned
        self._threads = placement.thread_variables(sharing_cores or len(seats), {**os.environ, **variables})
        self._environ = {**os.environ, **self._threads, "PYTHONHASHSEED": seeds.hash_seed()}
        # The user's variables must be set before anything is imported, which rules out a template.
        self._preload = template_modules() if torch_first or not variables else ()
        self._launcher: Launcher | None = None
        self._processes: dict[int, psutil.Process] = {}

    def start(self, index: int, listener: Listener) -> Worker:
        # One that was closed as the interpreter exits must not be replaced.
        if self._launcher is None or not (self._launcher.alive or self._launcher.is_closed):
            self.close()
            self._launcher = Launcher(self._environ, entry=ENTRY, preload=self._preload)
        return self._launcher.start(listener, env=self._own_variables(index))

    @property
    def folder(self) -> str | None:
        """A private one that goes when the workers do."""
        return self._launcher.folder if self._launcher else None

    def hello(self, index: int, workers: int) -> Hello:
        gpu = self._gpu(index)
        device = None if gpu is None else list(self.notebook_gpus).index(gpu) if self._unpinned else 0
        return Hello(index, workers, gpu.index if gpu else None, device, self._own_variables(index))

    def context(self, imports: Iterable[str]) -> context.Context:
        return context.snapshot()

    def route_out(self) -> Route:
        return best_route(frozenset(gpu.uuid if gpu else None for gpu in self.seats))

    def route_home(self, gpu: Gpu | None) -> Route:
        return best_route(frozenset([gpu.uuid if gpu else None]))

    def describe(self, index: int, worker: Worker) -> dict[str, Any]:
        gpu = self._gpu(index)
        if gpu is not None:
            now = gpus.usage(gpu, worker.pid)
            hardware = {"gpu": gpu.index, "gpu_name": gpu.name}
            return {**hardware, "memory": now.memory, "memory_total": now.total, "load": now.load}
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

    def _gpu(self, index: int) -> Gpu | None:
        return self.seats[index % len(self.seats)]

    def _own_variables(self, index: int) -> dict[str, str]:
        gpu = self._gpu(index)
        visible = self.notebook_gpus if self._unpinned else [gpu] if gpu else []
        # Windows has no empty variables.
        mask = ",".join(each.uuid for each in visible) or ("-1" if sys.platform == "win32" else "")
        users = {name: value.replace("{worker}", str(index)) for name, value in self._variables.items()}
        return {**self._threads, **users, "CUDA_VISIBLE_DEVICES": mask}


def template_modules() -> tuple[str, ...]:
    """What a template imports before it forks workers. With none, each worker is spawned."""
    start = os.environ.get("NBGPU_START", "")
    if start not in ("", "spawn"):
        raise OptionError(f"NBGPU_START is {start!r}. Set it to 'spawn', or unset it.")
    has_torch = "torch" in sys.modules or importlib.util.find_spec("torch") is not None
    libraries = ("torch", "numpy.random", "nbgpu._transfer.tensors") if has_torch else ()
    return () if start else (*libraries, ENTRY.partition(":")[0])
