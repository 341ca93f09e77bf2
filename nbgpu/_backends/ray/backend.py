"""The backend that runs a pool's workers on a Ray cluster."""

import atexit
import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from nbgpu._backends.interface import Listener, Worker
from nbgpu._backends.ray import reservation
from nbgpu._backends.ray.connection import RayConnection
from nbgpu._backends.ray.host_proxy import HostProxy, PoolResources, RayWorker, host_class
from nbgpu._backends.ray.sources import Sources
from nbgpu._backends.ray.store import Store
from nbgpu._backends.ray.wire import Configure
from nbgpu._devices import Gpu, visible_gpus
from nbgpu._devices.placement import GpuAssignment
from nbgpu._environment import context, seeds
from nbgpu._protocol.messages import Hello
from nbgpu._transfer.memory.payload import Route, best_route

_CLOSING_TIMEOUT = 5


def check(address: str, processes: int | None, gpus: object, per_gpu: int | None) -> None:
    """Raise if the cluster is too small. What is in use counts as free: the old pool may hold it."""
    reservation.check_options(processes, gpus, per_gpu)
    with contextlib.closing(RayConnection(address)):
        reservation.choose(processes, gpus, per_gpu, free_only=False)


class RayBackend:
    """Workers on a Ray cluster. The pool numbers its GPUs from 0, whichever ones Ray gives it."""

    is_local = False

    def __init__(
        self,
        address: str,
        processes: int | None,
        gpus: object,
        per_gpu: int | None,
        variables: Mapping[str, str],
    ) -> None:
        reservation.check_options(processes, gpus, per_gpu)
        self.notebook_gpus: Sequence[Gpu] = visible_gpus()
        self.added: dict[int, GpuAssignment] = {}
        self._variables = dict(variables)
        self._hash_seed = seeds.hash_seed()
        self._hosts: dict[int, HostProxy] = {}
        self._reading = threading.Lock()
        self._closing = threading.Lock()
        self._owner = os.getpid()
        connection = RayConnection(address)
        try:
            demand = reservation.choose(processes, gpus, per_gpu, free_only=True)
            self._shared = PoolResources(
                connection, reservation.Reservation(demand), Store(self._forget), Sources(), host_class()
            )
        except BaseException:
            connection.close()
            raise
        units = [Gpu(index, f"ray-{index}", "", 0) for index in range(demand.units)]
        self.assignments: Sequence[GpuAssignment] = [
            (units[slot % len(units)],) if demand.resource == "GPU" else () for slot in range(demand.workers)
        ]
        atexit.register(self.close)  # before Ray's own shutdown, which must find no thread of ours at work

    @property
    def is_intact(self) -> bool:
        return self._shared.is_open and all(self._shared.reservation.placed())

    def start(self, index: int, listener: Listener, *, with_imports: bool) -> Worker:
        """Start a worker in the slot's actor, or in a new actor if the slot has none or has lost it."""
        worker = self._hosts[index].start(listener) if index in self._hosts else None
        if worker is None:
            settings = Configure(
                self._variables, self._hash_seed, self._gpu(index), self._shared.reservation.share
            )
            self._hosts[index] = HostProxy(self._shared, index, settings)
            worker = self._hosts[index].start(listener)
        assert worker is not None
        return worker

    def thread_variables(self, workers: int) -> dict[str, str]:
        return {}  # Each actor knows its own node's cores.

    def hello(self, index: int, workers: int) -> Hello:
        gpus = tuple(gpu.index for gpu in self.assignments[index])
        return Hello(index, workers, gpus, (0,) if gpus else (), {}, {})

    def context(self, imports: Iterable[str]) -> context.Context:
        """The notebook's context, less what holds only on its machine. It also reads the user's modules."""
        here = context.snapshot()
        with self._reading:
            self._shared.sources.update([*here.modules, *imports])
        return dataclasses.replace(here, path=None, environ=None, versions={})

    def begin_routes(self) -> Route:
        return self.route_out().by_host()

    def route_out(self) -> Route:
        """The route through the host, even for a worker that happens to be on the notebook's GPU."""
        return best_route(frozenset([None]), same_files=False)

    def route_home(self, gpu: Gpu | None) -> Route:
        return self.route_out()

    def describe(self, index: int, worker: Worker) -> dict[str, Any]:
        assert isinstance(worker, RayWorker)
        return {"gpu": self._gpu(index), "node": worker.node, **worker.snapshot.hardware}

    def close(self) -> None:
        shared = self._shared
        with self._closing:
            if shared.is_closing or os.getpid() != self._owner:
                return
            shared.is_closing = True
            atexit.unregister(self.close)
            try:
                if shared.connection.is_open:
                    shared.reservation.release()
                deadline = monotonic() + _CLOSING_TIMEOUT
                for host in list(self._hosts.values()):
                    host.join(deadline)
            finally:
                self._hosts = {}
                shared.store.clear()
                shared.connection.close()

    def _gpu(self, index: int) -> int | None:
        return next((gpu.index for gpu in self.assignments[index]), None)

    def _forget(self, name: int) -> None:
        for host in list(self._hosts.values()):
            host.forget(name)
