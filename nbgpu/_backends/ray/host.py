"""The Ray actor. It hosts the workers of one slot on its node, and passes on what they and the notebook say.

An actor cannot call the notebook, so the notebook keeps a call of `listen` waiting, which returns what has
gathered.
"""

import dataclasses
import os
import platform
import socket
import threading
from pathlib import Path
from time import monotonic
from typing import Any

import psutil
import ray

from nbgpu._backends.interface import Exit, Worker
from nbgpu._backends.local.backend import LocalBackend
from nbgpu._backends.ray import wire
from nbgpu._backends.ray.sources import Mirror
from nbgpu._backends.ray.wire import Configure
from nbgpu._devices import MASK, Gpu, visible_gpus
from nbgpu._protocol import messages as m
from nbgpu._protocol.messages import ItemId
from nbgpu._util import VERSION

_MOST_WAITING = 32 << 20  # bytes; beyond this, a worker waits for the notebook as it would at a full pipe
_EVENT_SIZE = 1000  # besides its content
_POLL_SECONDS = 0.2
_MEASURE_EVERY = 1.0
_LONGEST_SILENCE = 20.0


class Host:
    """The actor's class. At any time one call of `tell` and one of `listen` may be running."""

    _backend: LocalBackend

    def __init__(self) -> None:
        self._mirror = Mirror()
        self._objects: dict[int, object] = {}
        self._workers: dict[int, Worker] = {}
        self._slot = 0
        self._changed = threading.Condition()
        self._events: list[wire.Event] = []
        self._waiting = 0
        self._last_snapshots: dict[int, wire.WorkerSnapshot] = {}
        self._hardware: dict[int, dict[str, Any]] = {}
        self._measured = 0.0

    def identify(self) -> tuple[str, str, str, str]:
        """Python's and nbgpu's version, and the node's address and id.

        A notebook with any other release calls this to learn of the mismatch, so its name and form must stay.
        """
        python = ".".join(platform.python_version_tuple()[:2])
        node_id = ray.get_runtime_context().get_node_id()
        return python, VERSION, ray.util.get_node_ip_address(), node_id

    def tell(self, commands: list[wire.Command]) -> None:
        """Carry out the notebook's commands. One for a worker that has ended is ignored."""
        for command in commands:
            match command:
                case wire.Send(number, data, out_of_band) if worker := self._workers.get(number):
                    worker.send(self._open(data, out_of_band))
                case wire.Interrupt(number) if worker := self._workers.get(number):
                    worker.interrupt()
                case wire.Kill(number) if worker := self._workers.get(number):
                    worker.kill()
                case wire.Start(number, slot):
                    self._start(number, slot)
                case wire.UpdateModules(changes):
                    self._mirror.update(changes)
                case wire.DropObject(name):
                    self._objects.pop(name, None)
                case wire.Configure():
                    self._backend = _open_backend(command)

    def listen(self) -> tuple[list[wire.Event], dict[int, wire.WorkerSnapshot]]:
        """Wait for events, or for a change in how the workers look."""
        deadline = monotonic() + _LONGEST_SILENCE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._events, _POLL_SECONDS)
                events, self._events, self._waiting = self._events, [], 0
                self._changed.notify_all()
                workers = dict(self._workers)
            snapshots = self._snapshots(workers)
            if events or snapshots != self._last_snapshots or monotonic() > deadline:
                self._last_snapshots = snapshots
                return events, snapshots

    def _start(self, number: int, slot: int) -> None:
        with self._changed:  # so that its exit cannot come first
            self._slot = slot
            self._workers[number] = self._backend.start(slot, _Listener(self, number), with_imports=False)
        if self._backend.folder:  # It is removed even if Ray kills this process.
            self._mirror.move_to(Path(self._backend.folder, "modules"))

    def _open(self, data: bytes, out_of_band: list[wire.Stored]) -> object:
        """Unpickle messages for a worker, fetching from Ray's store what this actor does not have yet."""
        for name, reference, is_segment, key in out_of_band:
            if name not in self._objects:
                array = ray.get(reference)
                self._objects[name] = wire.to_segment(array, key) if is_segment else array.tobytes()
        messages = wire.loads(data, [self._objects[stored.name] for stored in out_of_band])
        for message in messages:
            plan = message.plan if isinstance(message, m.RunSetup) else message
            if isinstance(plan, m.Plan):
                self._mirror.adapt(plan.context)
        return messages

    def _snapshots(self, workers: dict[int, Worker]) -> dict[int, wire.WorkerSnapshot]:
        started = {number: worker for number, worker in workers.items() if worker.pid is not None}
        if monotonic() > self._measured + _MEASURE_EVERY or started.keys() - self._hardware.keys():
            self._hardware = {
                number: self._backend.describe(self._slot, each) for number, each in started.items()
            }
            self._measured = monotonic()
        return {
            number: wire.WorkerSnapshot(worker.pid, worker.item_id, self._hardware[number])
            for number, worker in started.items()
        }

    def _add(self, event: wire.Event, size: int) -> None:
        """Queue an event for `listen`, and first wait while too much is queued."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting < _MOST_WAITING)
            self._events.append(event)
            self._waiting += size + _EVENT_SIZE
            if isinstance(event, wire.Exited):
                del self._workers[event.worker]
            self._changed.notify_all()


class _Listener:
    """Turns what one local worker does into events for the notebook."""

    def __init__(self, host: Host, number: int) -> None:
        self._host = host
        self._number = number

    def on_message(self, message: object) -> None:
        if isinstance(message, m.Report):
            for outcome in map(m.Outcome._make, message.outcomes):
                if outcome.has_failed:
                    self._host._mirror.use_notebook_paths(outcome.content)
        data, segments = wire.dumps(message)
        arrays = [wire.to_array(segment) for segment in segments]
        self._host._add(wire.Message(self._number, data, arrays), len(data) + sum(map(len, arrays)))

    def on_output(self, stream: str, text: str, item_id: ItemId | None) -> None:
        self._host._add(wire.Printed(self._number, stream, text, item_id), len(text))

    def on_exit(self, exit: Exit) -> None:
        self._host._add(wire.Exited(self._number, exit), 0)


def _open_backend(settings: Configure) -> LocalBackend:
    """Open a local backend with the GPU, the cores and the address that Ray has given the actor."""
    address = ray.util.get_node_ip_address()
    os.environ.update(NBGPU_NODE_ADDRESS=address, PYTHONHASHSEED=settings.hash_seed)
    if interface := _interface_of(address):  # gloo would use the host's name, which often means loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray's, which is 1 for an actor that holds only a GPU
    gpu = None if settings.gpu is None else _own_gpu(settings.gpu)
    node = ray.get_runtime_context().get_node_id()
    resources = next(each["Resources"] for each in ray.nodes() if each["NodeID"] == node)
    neighbours = round(resources.get("GPU" if gpu else "CPU", 1) / settings.share)
    return LocalBackend([(gpu,) if gpu else ()], [], settings.variables, sharing_cores=neighbours)


def _own_gpu(index: int) -> Gpu:
    """The GPU that Ray has given this actor, under the index that it has in the pool."""
    mask = os.environ[MASK] = str(ray.get_gpu_ids()[0])
    for gpu in visible_gpus():
        return dataclasses.replace(gpu, index=index)
    return Gpu(index, mask, "", 0)  # only declared to Ray, or not NVIDIA's


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in entries):
            return name
    return None
