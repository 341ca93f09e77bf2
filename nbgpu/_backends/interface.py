"""What the engine needs of a backend, and what a backend tells the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nbgpu._devices import Gpu
from nbgpu._devices.placement import GpuAssignment
from nbgpu._environment import context
from nbgpu._protocol.messages import Hello, ItemId
from nbgpu._transfer.memory.payload import Route


@dataclass(frozen=True)
class Exit:
    """How a worker ended, and what it left behind."""

    cause: str  # completes "the worker ...": "exited with code 1", "was killed by SIGSEGV"
    item_id: ItemId | None = None  # what it was running
    journal: Sequence[bytes] = ()  # pickled outcomes and metrics that it may not have sent
    output: str = ""  # the end of what it printed
    node_lost: bool = False  # its whole machine went away, which is no item's fault
    is_final: bool = False  # it could not start, and another try would end alike


class Listener(Protocol):
    """Receives one worker's events. The calls come from other threads, one at a time and in order."""

    def on_message(self, message: object) -> None: ...

    def on_output(self, stream: str, text: str, item_id: ItemId | None) -> None:
        """The worker, or a child of it, wrote to "stdout" or "stderr" while it ran `item_id`."""

    def on_exit(self, exit: Exit) -> None:
        """The last call. It comes exactly once, also for a worker that could not start or was killed."""


class Worker(Protocol):
    """One worker process. No method blocks, and none raises because the worker is gone."""

    @property
    def pid(self) -> int | None: ...

    @property
    def item_id(self) -> ItemId | None:
        """What it is running now."""

    def send(self, message: object) -> None:
        """Queue a picklable message, which may hold `Descriptor`s."""

    def interrupt(self) -> None:
        """Raise SIGINT in the worker and its children."""

    def kill(self) -> None:
        """End the worker and everything that it started."""


class Backend(Protocol):
    """Where a pool's workers live: on this machine, or on a Ray cluster."""

    assignments: Sequence[GpuAssignment]
    """The GPUs of each worker that the pool starts with."""
    added: dict[int, GpuAssignment]  # by slot, those of the further workers of a pool that grows
    notebook_gpus: Sequence[Gpu]  # those that the notebook itself sees
    is_local: bool  # the workers are on the notebook's machine

    @property
    def is_intact(self) -> bool:
        """Whether it can still run every worker. A cluster that has lost a node may not."""

    def start(self, index: int, listener: Listener, *, with_imports: bool) -> Worker:
        """Start a worker in that slot, and return at once. A failure to start comes as its exit.

        With `with_imports` it may have the notebook's libraries imported before it runs any code.
        """

    def thread_variables(self, workers: int) -> dict[str, str]:
        """The variables that give a worker its share of the cores, among so many."""

    def hello(self, index: int, workers: int) -> Hello:
        """The first message for the worker in that slot, in a pool of so many workers."""

    def context(self, imports: Iterable[str]) -> context.Context:
        """What the workers are to have of the notebook's surroundings now, for code with these imports."""

    def begin_routes(self) -> Route:
        """Begin to try the routes that need it, and give at once the best one through the host."""

    def route_out(self) -> Route:
        """The route by which the notebook's data reaches the workers."""

    def route_home(self, gpu: Gpu | None) -> Route:
        """The route for results that are to land on that GPU of the notebook, or for None on its host."""

    def describe(self, index: int, worker: Worker) -> dict[str, Any]:
        """The fields of a `WorkerStatus` that tell of hardware."""

    def close(self) -> None:
        """End all workers, and release what they held."""


def gpus_of(backend: Backend, slot: int) -> GpuAssignment:
    """The GPUs of the worker in a slot."""
    return backend.added.get(slot) or backend.assignments[slot % len(backend.assignments)]
