"""The notebook's side of one actor: a thread that places it and gives it orders, and one that listens."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from time import monotonic
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from nbgpu._ray import protocol as p
from nbgpu._ray import troubles
from nbgpu._ray.claim import Claim
from nbgpu._ray.connection import Connection
from nbgpu._ray.host import Host
from nbgpu._ray.sources import Source, Sources
from nbgpu._ray.store import Store
from nbgpu._ray.worker import RayWorker, Unpacked
from nbgpu._workers.interface import Exit, Listener
from nbgpu._workers.notices import describe_error

_PLACEMENT_PATIENCE = 20
_LOOK_EVERY = 0.5


@dataclass
class Shared:
    """What the actors of one pool have in common."""

    connection: Connection
    claim: Claim
    store: Store
    sources: Sources
    host_class: Any
    is_closing: bool = False

    @property
    def is_open(self) -> bool:
        return not self.is_closing and self.connection.is_open


def host_class() -> Any:
    return ray.remote(max_concurrency=2, max_restarts=0, enable_task_events=False)(Host)  # type: ignore[call-overload]


class Actor:
    """It outlasts its workers, so that a new one is forked at once. Once gone, it is of no more use."""

    def __init__(self, shared: Shared, slot: int, settings: p.Configure) -> None:
        self._shared = shared
        self._slot = slot
        self._orders: SimpleQueue[p.Order | Unpacked | None] = SimpleQueue()
        self._orders.put(settings)
        self._numbers = itertools.count()
        self._workers: dict[int, RayWorker] = {}
        self._lock = threading.Lock()
        self._is_gone = False
        self._handle: Any = None
        self._address = self._node = ""
        self._trouble: str | None = None
        self._modules: dict[str, Source] = {}  # as the actor has them
        self._stored: set[int] = set()
        self._threads: list[threading.Thread] = []

    def start(self, listener: Listener) -> RayWorker | None:
        """None if the actor is gone."""
        with self._lock:
            if self._is_gone:
                return None
            number = next(self._numbers)
            worker = self._workers[number] = RayWorker(number, listener, self._orders.put)
            self._orders.put(p.Start(number, self._slot))
            if number == 0:
                self._in_thread(self._serve)
            return worker

    def forget(self, name: int) -> None:
        """Safe in a finalizer."""
        if name in self._stored:
            self._orders.put(p.Forget(name))

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))

    def _in_thread(self, target: Any) -> None:
        thread = threading.Thread(target=target, name="nbgpu-ray", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        try:
            refusal = self._place()
        except Exception as error:
            refusal = troubles.failed_start(error) if self._shared.is_open else troubles.DISCONNECTED
        if refusal is not None:
            return self._end(refusal)
        self._in_thread(self._listen)
        try:
            while self._tell_next():
                continue
        except RayActorError:
            self._kill()  # An order may be lost, even if the actor lives. The listener finds the cause.
        except Exception as error:
            reason = describe_error(getattr(error, "cause", error))
            self._trouble = f"was stopped, as a message could not reach it on {self._address}: {reason}"
            self._kill()

    def _place(self) -> Exit | None:
        shared, claim = self._shared, self._shared.claim
        if not shared.is_open:
            return troubles.DISCONNECTED
        self._handle = shared.host_class.options(**claim.actor_options(self._slot)).remote()
        answer, deadline = self._handle.identify.remote(), monotonic() + _PLACEMENT_PATIENCE
        while shared.is_open:
            with contextlib.suppress(GetTimeoutError):
                python, version, self._address, self._node = ray.get(answer, timeout=_LOOK_EVERY)
                return troubles.mismatch(python, version, self._address)
            if monotonic() > deadline and not claim.is_placed(self._slot):
                return troubles.no_room(claim.resource)
            for number, worker in list(self._workers.items()):
                if worker.is_killed:
                    self._workers.pop(number).end(Exit("was killed while it started"))
        return troubles.DISCONNECTED

    def _tell_next(self) -> bool:
        """One call at a time keeps the orders in sequence. Those that come meanwhile go together."""
        waiting = [self._orders.get()]
        while not self._orders.empty():
            waiting.append(self._orders.get())
        if self._is_gone or not self._shared.is_open:
            return False
        ray.get(self._handle.tell.remote([order for each in waiting for order in self._prepare(each)]))
        return True

    def _prepare(self, order: p.Order | Unpacked | None) -> Iterator[p.Order]:
        if isinstance(order, Unpacked) and order.worker in self._workers:
            had, self._modules = self._modules, self._shared.sources.latest
            if had is not self._modules:
                names = [name for name in had | self._modules if had.get(name) != self._modules.get(name)]
                yield p.UpdateModules({name: self._modules.get(name) for name in names})
            data, aside = self._shared.store.pack(order.messages)
            self._stored.update(stored.name for stored in aside)
            yield p.Send(order.worker, data, aside)
        elif isinstance(order, p.Forget):
            self._stored.discard(order.name)
            yield order
        elif isinstance(order, p.Configure) or (
            isinstance(order, p.Start | p.Interrupt | p.Kill) and order.worker in self._workers
        ):
            yield order

    def _listen(self) -> None:
        exit = troubles.DISCONNECTED
        try:
            while self._shared.is_open:
                self._hear(*ray.get(self._handle.listen.remote()))
        except Exception as error:
            if self._trouble:
                exit = Exit(self._trouble)
            elif self._shared.is_open:
                exit = troubles.lost(error, self._address, self._node)
        finally:
            self._end(exit)

    def _hear(self, events: list[p.Event], glimpses: dict[int, p.Glimpse]) -> None:
        for number, glimpse in glimpses.items():
            self._workers[number].glimpse, self._workers[number].node = glimpse, self._address
        for event in events:
            if isinstance(event, p.Exited):
                self._workers.pop(event.worker).end(event.exit)
            else:
                self._workers[event.worker].hear(event)

    def _end(self, exit: Exit) -> None:
        self._kill()
        with self._lock:
            self._is_gone = True
            workers, self._workers = self._workers, {}
        self._orders.put(None)
        for worker in reversed(workers.values()):  # a guest first, while its slot is still filled
            worker.lose(exit)

    def _kill(self) -> None:
        if self._handle is not None and self._shared.is_open:
            with contextlib.suppress(Exception):  # whatever has broken, its workers must hear of their end
                ray.kill(self._handle)
