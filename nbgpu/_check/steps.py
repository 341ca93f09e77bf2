"""The steps of the check. Each gives a few words on what it found, or raises."""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nbgpu import _devices as devices
from nbgpu._api.pool import Pool, workers_of
from nbgpu._api.results import Results
from nbgpu._calls import broadcast
from nbgpu._calls.options import with_defaults
from nbgpu._capture.work import Work
from nbgpu._check.report import CheckStep
from nbgpu._devices import Gpu
from nbgpu._engine.engine import Engine
from nbgpu._util import byte_size
from nbgpu._util.errors import WorkerDied, warn

_STARTING = 90  # seconds, for imports from a cold or remote disk
_WORKING = 30
_TRANSFER = "NBGPU_TRANSFER"

_DRIVER = (
    "Install a build of torch for this GPU and driver. If you have one, check the driver with nvidia-smi."
)

FIND = CheckStep("find the GPUs", _STARTING, "Check the driver with nvidia-smi.", is_needed=True)
START = CheckStep(
    "start the workers", _STARTING, "Check `import torch`. Try NBGPU_START=spawn.", is_needed=True
)
SHARED_MEMORY = CheckStep("shared memory", _WORKING, f"Set {_TRANSFER}=stream.")
COLLECTIVE = CheckStep(
    "collective",
    _WORKING,
    "Only --distributed and spawn need this. On GPUs, try NCCL_P2P_DISABLE=1, then NCCL_SHM_DISABLE=1.",
)
INTERRUPT = CheckStep("interrupt", _WORKING, "%gpu_pool restart ends items that do not stop.")
REPLACEMENT = CheckStep("replacement", _STARTING, "Try NBGPU_START=spawn.")


class Failed(Exception):
    """A step has found a fault. `advice` takes the place of the step's own."""

    def __init__(self, text: str, advice: str = "") -> None:
        super().__init__(text)
        self.advice = advice


class Machine:
    """This machine's GPUs, and a pool with a worker on each, or else with two on the CPU."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._gpus: list[Gpu] = []
        self._pool: Pool | None = None
        self._patterns = itertools.count(step=1000)

    def steps(self) -> Iterator[tuple[CheckStep, Callable[[], str]]]:
        """Yield each step, with the function that runs it.

        Later steps depend on what earlier ones find, so each must have run before the next is asked for. This
        process uses a GPU only in the last ones.
        """
        yield FIND, self._find
        yield START, self._start
        for worker, gpu in enumerate(self._gpus):
            yield (
                CheckStep(f"compute on GPU {gpu.index}", _WORKING, _DRIVER),
                functools.partial(self._compute, worker),
            )
        yield SHARED_MEMORY, self._share_memory
        yield COLLECTIVE, self._sum_ranks
        yield INTERRUPT, self._interrupt
        yield REPLACEMENT, self._replace
        for route, advice in (
            ("host", f"Try {_TRANSFER}=stream, or keep the notebook's data on the host and add --to cpu."),
            ("default", f"If the host route works, set {_TRANSFER}=host."),
        ):
            for gpu in self._gpus:
                step = CheckStep(f"{route} route from GPU {gpu.index}", _WORKING, advice)
                yield step, functools.partial(self._send_from, gpu, by_host=route == "host")

    def close(self) -> None:
        if self._pool is not None:
            self._pool.terminate()

    def _find(self) -> str:
        self._gpus = devices.visible_gpus()
        if not self._gpus and (cause := devices.mistaken_mask()):
            warn(cause)
        found = f"{len(self._gpus)} found" if self._gpus else "none found, so the workers run on the CPU"
        driver = devices.driver_version()
        return "\n".join([f"{found}; driver {driver}" if driver else found, *map(_describe, self._gpus)])

    def _start(self) -> str:
        self._pool = Pool() if self._gpus else Pool(2, gpus=[])
        from nbgpu._check import tasks  # noqa: F401  # It imports torch, while the workers do.

        count = len(self._on_each(os.getpid))
        return f"{count} running; {devices.torch_build()}"

    def _compute(self, worker: int) -> str:
        from nbgpu._check import tasks

        ((has_gpu, is_right, _),) = self._on_each(tasks.compute, workers=[worker])
        if not has_gpu:
            raise Failed("torch finds no GPU in the worker.")
        if not is_right:
            raise Failed("A product of two matrices is wrong.")
        return ""

    def _share_memory(self) -> str:
        if self._exchange(None):
            return ""
        if sys.platform == "linux" and os.environ.get(_TRANSFER) != "stream":
            warn("This system gives nbgpu no shared memory, so each worker gets a full copy of large data.")
        return "not used; plain bytes arrive whole"

    def _sum_ranks(self) -> str:
        from nbgpu._check import tasks

        answers = self._on_each(tasks.sum_ranks, distributed=True)
        ranks, library = len(answers), answers[0][0]
        if any(values != [ranks * (ranks + 1) / 2] for _, values in answers):
            raise Failed(f"A sum over the ranks is wrong, with {library}.")
        return f"{library}, {ranks} rank{'s' * (ranks > 1)}"

    def _interrupt(self) -> str:
        from nbgpu._check import tasks

        assert self._pool is not None
        mark = self._folder / "interrupt"
        job = self._pool.map(tasks.wait_for_interrupt, [mark], background=True, quiet=True)
        while not (mark.exists() or job.done()):
            time.sleep(0.01)
        if not job.cancel():
            job.result()
        self._on_each(os.getpid)  # This waits for the item's end.
        if mark.read_text() != "interrupted":
            raise Failed("The item never saw the interrupt, so its worker had to be killed.")
        return ""

    def _replace(self) -> str:
        from nbgpu._check import tasks

        (before,) = self._on_each(tasks.compute, workers=[0])
        with contextlib.suppress(WorkerDied):
            self._on_each(os._exit, 1, workers=[0])
        (after,) = self._on_each(tasks.compute, workers=[0])
        if after[:2] != before[:2] or after[2] == before[2]:
            raise Failed("A worker that has died was not replaced by one like it.")
        return ""

    def _send_from(self, gpu: Gpu, *, by_host: bool) -> str:
        if not devices.is_available():
            raise Failed("torch finds no GPU in the sending process.", _DRIVER)
        with contextlib.ExitStack() as restore:
            if by_host:
                restore.callback(os.environ.__setitem__, _TRANSFER, os.environ.get(_TRANSFER, ""))
                os.environ[_TRANSFER] = "host"
            devices.select(gpu.index)
            self._exchange(gpu)
            is_direct = gpu.uuid in self._engine().backend.route_out().gpus
        how = f"by CUDA IPC within GPU {gpu.index}" if is_direct else "through the host"
        return f"to GPU {', '.join(str(each.index) for each in self._gpus)} and back; {how}"

    def _exchange(self, gpu: Gpu | None) -> bool:
        """Send known values from that GPU or the host to each worker, and get others back.

        Says whether they went in shared memory.
        """
        from nbgpu._check import tasks

        device = devices.torch_device(gpu.index if gpu else None)
        number, reply = next(self._patterns), next(self._patterns)
        sent = tasks.pattern(number, device)
        answers = self._on_each(tasks.answer, sent, number, reply, gpu is not None, to=device.type)
        wrong = []
        for worker, (has_arrived, _, returned) in enumerate(answers):
            place = f"GPU {self._gpus[worker].index}" if gpu else f"worker {worker}"
            if not has_arrived:
                wrong.append(f"Wrong values arrived at {place}.")
            if not tasks.is_pattern(returned, reply + worker, device):
                wrong.append(f"Wrong values came back from {place}.")
        if not tasks.is_pattern(sent, number, device):
            wrong.append("Sending has changed the notebook's own values.")
        if wrong:
            raise Failed(" ".join(wrong))
        return all(is_mapped for _, is_mapped, _ in answers)

    def _on_each(
        self,
        function: Callable[..., Any],
        *args: object,
        workers: Sequence[int] | None = None,
        distributed: bool = False,
        to: str | None = None,
    ) -> Results:
        """Run `function(*args)` as %%gpu_all runs a cell."""
        engine = self._engine()
        values: Results = Results._awaiting(broadcast.chosen_workers(engine, workers))
        work = Work.of(functools.partial(function, *args), "call")
        broadcast.all_call(engine, work, with_defaults(quiet=True, to=to), values, distributed).run()
        return values

    def _engine(self) -> Engine:
        assert self._pool is not None
        return workers_of(self._pool).engine()


def _describe(gpu: Gpu) -> str:
    facts = [gpu.name, byte_size(gpu.memory) if gpu.memory else "no memory figures"]
    if (now := devices.usage(gpu, None)).total and now.free is not None:
        facts.append(f"{byte_size(now.free)} free")
    if devices.is_exclusive(gpu):
        facts.append("exclusive-process mode")
    return f"GPU {gpu.index}: {', '.join(facts)}"
