"""A pool's arguments, checked, and the backend that they describe."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType

from nbgpu._backends.interface import Backend
from nbgpu._backends.local.backend import LocalBackend
from nbgpu._devices import MASK, Gpu, mistaken_mask, placement, visible_gpus
from nbgpu._display.screens import current_screen
from nbgpu._engine.autoscaler import Growth
from nbgpu._util.errors import OptionError


@dataclass(frozen=True)
class PoolOptions:
    """The arguments of `nbgpu.Pool`. Equal ones describe the same workers."""

    processes: int | None
    gpus: object
    per_gpu: int | str | None
    env: dict[str, str]
    ray: str | None
    gpus_per_worker: int | None

    @classmethod
    def of(
        cls,
        processes: int | None = None,
        gpus: object = None,
        per_gpu: int | str | None = None,
        env: object = None,
        ray: object = None,
        gpus_per_worker: int | None = None,
    ) -> "PoolOptions":
        if per_gpu == "auto" and (processes is not None or ray is not None):
            raise OptionError(
                "per_gpu='auto' chooses the number of workers itself, and only on this machine."
            )
        if ray is not None and not (isinstance(ray, str) and ray):
            raise OptionError(f"ray must be 'auto' or a cluster's address, not {ray!r}.")
        placement.check_count("gpus_per_worker (--gpus-per-worker)", gpus_per_worker)
        if gpus_per_worker == 1:  # the default, so a pool without it need not restart
            gpus_per_worker = None
        if gpus_per_worker is not None and ray is not None:
            raise OptionError(
                "On a Ray cluster each worker has one GPU. Leave out gpus_per_worker (--gpus-per-worker), "
                "or leave out ray (--ray) to use this machine's GPUs."
            )
        listed = list(gpus) if isinstance(gpus, Iterable) and not isinstance(gpus, str) else gpus
        return cls(processes, listed, per_gpu, _variables(env), ray, gpus_per_worker)

    def check(self) -> None:
        """Raise what `open_backend` would, as far as that can be known without opening it."""
        if self.ray is None:
            self._assignments(visible_gpus())
        else:
            _ray_backend().check(self.ray, self.processes, self.gpus, self.per_gpu)

    def open_backend(self, *, is_default: bool) -> tuple[Backend, Growth]:
        """The backend, and when the pool is to grow on it."""
        if self.ray is not None:
            backend: Backend = _ray_backend().RayBackend(
                self.ray, self.processes, self.gpus, self.per_gpu, self.env
            )
            if not backend.assignments[0] and self.gpus is None:
                _say_on_cpu("the cluster has no GPU", len(backend.assignments))
            return backend, Growth.NEVER
        available = visible_gpus()
        assignments = self._assignments(available)
        if not available and self.gpus is None:
            _say_on_cpu("no GPU found", len(assignments))
            if cause := mistaken_mask():
                say(cause)
        growth = Growth.NEVER
        if assignments[0] and self.per_gpu == "auto":
            growth = Growth.ALWAYS
        elif assignments[0] and is_default and self.processes is None and self.per_gpu is None:
            growth = Growth.WITHOUT_STATE
        return LocalBackend(assignments, available, self.env, grows=growth is not Growth.NEVER), growth

    def _assignments(self, available: list[Gpu]) -> list[placement.GpuAssignment]:
        fixed = None if self.per_gpu == "auto" else self.per_gpu
        return placement.place(available, self.processes, self.gpus, fixed, self.gpus_per_worker)  # type: ignore[arg-type]


def say(text: str) -> None:
    """Print a routine notice."""
    print(f"nbgpu: {text}", file=getattr(sys, current_screen().notice_stream), flush=True)


def _say_on_cpu(reason: str, count: int) -> None:
    workers = "1 worker runs" if count == 1 else f"{count} workers run"
    say(f"{reason}, so {workers} on the CPU.")


def _ray_backend() -> ModuleType:
    try:
        return importlib.import_module("nbgpu._backends.ray.backend")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        raise OptionError("A cluster needs Ray, which is not installed: pip install 'nbgpu[ray]'") from None


def _variables(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise OptionError(f"env must be a dict of variables, not a {type(env).__name__}.")
    variables = {name: str(value) for name, value in (env or {}).items()}
    for name, value in variables.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name + value:
            raise OptionError(f"{name!r} cannot be a variable's name, or its value holds a null character.")
    if MASK in variables:
        raise OptionError("nbgpu sets CUDA_VISIBLE_DEVICES for each worker. Choose GPUs with gpus (--gpus).")
    return variables
