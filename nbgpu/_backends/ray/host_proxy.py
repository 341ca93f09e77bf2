"""The notebook's side of one `Host` actor and of its workers.

Every call to Ray may block, and the engine's thread must not. So a `RayWorker` only queues commands, and each
actor has two threads here. One starts the actor, and then sends it the commands. The other fetches its
events, and gives them to the workers' listeners.
"""

import contextlib
import dataclasses
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from queue import SimpleQueue
from time import monotonic
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nbgpu._backends.interface import Exit, Listener
from nbgpu._backends.local.relay import describe_error
from nbgpu._backends.ray import wire
from nbgpu._backends.ray.connection import RayConnection
from nbgpu._backends.ray.host import Host
from nbgpu._backends.ray.reservation import Reservation
from nbgpu._backends.ray.sources import SourceFile, Sources
from nbgpu._backends.ray.store import Store
from nbgpu._protocol import messages as m
from nbgpu._protocol.messages import ItemId
from nbgpu._util import VERSION

_PLACEMENT_TIMEOUT = 20
_POLL_SECONDS = 0.5
_NODE_TIMEOUT = 25
_PYTHON = "{}.{}".format(*sys.version_info)
_INSTALL = f"Every node needs Python {_PYTHON} and nbgpu {VERSION}, as the notebook has"
_RESTART = "Restart the pool (%gpu_pool restart)"

_DISCONNECTED = Exit(f"could not go on: the connection to Ray was closed. {_RESTART}", is_final=True)


class PendingSend(NamedTuple):
    """Messages that the sending thread is yet to pack into a `Send`, as filling Ray's store takes time."""

    worker: int
    messages: Sequence[object]


class RayWorker:
    """A `Worker` on a node. `number` tells it from the other workers that its actor has hosted."""

    def __init__(
        self, number: int, listener: Listener, post: Callable[[wire.Command | PendingSend], None]
    ) -> None:
        self.snapshot = wire.WorkerSnapshot()
        self.node: str | None = None
        self.is_killed = False
        self._number = number
        self._listener: Listener | None = listener
        self._post = post
        self._only_item: ItemId | None = None  # of the last batch, if it had just one
        self._cause: str | None = None

    @property
    def pid(self) -> int | None:
        return self.snapshot.pid

    @property
    def item_id(self) -> ItemId | None:
        return self._only_item or self.snapshot.item_id

    def send(self, message: Any) -> None:
        for batch in message:
            if isinstance(batch, m.Batch):
                self._only_item = (batch.call, batch.indices[0]) if len(batch.indices) == 1 else None
        self._post(PendingSend(self._number, message))

    def interrupt(self) -> None:
        self._post(wire.Interrupt(self._number))

    def kill(self) -> None:
        self.is_killed = True
        self._post(wire.Kill(self._number))

    def deliver(self, event: wire.Message | wire.Printed) -> None:
        """Give an event to the listener. If that fails, kill the worker, and keep the cause for its exit."""
        assert self._listener is not None
        try:
            if isinstance(event, wire.Printed):
                self._listener.on_output(event.stream, event.text, event.item_id)
            else:
                self._listener.on_message(
                    wire.loads(event.data, list(map(wire.to_segment, event.out_of_band)))
                )
        except BaseException as error:
            cause = f"was stopped, as the notebook could not handle its message: {describe_error(error)}"
            self._cause = self._cause or cause
            self.kill()

    def end(self, exit: Exit) -> None:
        listener, self._listener = self._listener, None
        assert listener is not None
        listener.on_exit(dataclasses.replace(exit, cause=self._cause or exit.cause))

    def lose(self, exit: Exit) -> None:
        """Report the exit of a worker whose actor is gone.

        The shared status has gone too, so the running item is known only if it was alone in its batch.
        """
        self.end(dataclasses.replace(exit, item_id=self._only_item))


@dataclass
class PoolResources:
    """What the actors of one pool have in common."""

    connection: RayConnection
    reservation: Reservation
    store: Store
    sources: Sources
    host_class: Any
    is_closing: bool = False

    @property
    def is_open(self) -> bool:
        return not self.is_closing and self.connection.is_open


def host_class() -> Any:
    """`Host` as a class of Ray actors, in which `tell` and `listen` can run at one time."""
    return ray.remote(max_concurrency=2, max_restarts=0, enable_task_events=False)(Host)  # type: ignore[call-overload]


class HostProxy:
    """Runs one Ray actor, until that is lost. It outlasts its workers, so a new one is forked at once."""

    def __init__(self, shared: PoolResources, slot: int, settings: wire.Configure) -> None:
        self._shared = shared
        self._slot = slot
        self._commands: SimpleQueue[wire.Command | PendingSend | None] = SimpleQueue()
        self._commands.put(settings)
        self._numbers = itertools.count()
        self._workers: dict[int, RayWorker] = {}
        self._lock = threading.Lock()
        self._is_gone = False
        self._handle: Any = None
        self._address = self._node = ""
        self._send_error: str | None = None
        self._modules: dict[str, SourceFile] = {}  # as the actor has them
        self._stored: set[int] = set()
        self._threads: list[threading.Thread] = []

    def start(self, listener: Listener) -> RayWorker | None:
        """Start a worker in the actor. None if the actor is gone."""
        with self._lock:
            if self._is_gone:
                return None
            number = next(self._numbers)
            worker = self._workers[number] = RayWorker(number, listener, self._commands.put)
            self._commands.put(wire.Start(number, self._slot))
            if number == 0:
                self._in_thread(self._serve)
            return worker

    def forget(self, name: int) -> None:
        """Have the actor drop its copy of a stored object. Safe in a finalizer."""
        if name in self._stored:
            self._commands.put(wire.DropObject(name))

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))

    def _in_thread(self, target: Any) -> None:
        thread = threading.Thread(target=target, name="nbgpu-ray", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        """The sending thread."""
        try:
            refusal = self._start_actor()
        except Exception as error:
            refusal = _failed_start(error) if self._shared.is_open else _DISCONNECTED
        if refusal is not None:
            return self._end(refusal)
        self._in_thread(self._listen)
        try:
            while self._tell_next():
                continue
        except RayActorError:
            self._kill()  # A command may be lost, even if the actor lives. The listener finds the cause.
        except Exception as error:
            if not self._shared.connection.is_open:
                return  # The listener reports that.
            reason = describe_error(getattr(error, "cause", error))
            self._send_error = f"was stopped, as a message could not reach it on {self._address}: {reason}"
            self._kill()

    def _start_actor(self) -> Exit | None:
        """Start the actor, and wait until it answers. If it cannot be used, return its workers' exit."""
        shared, reservation = self._shared, self._shared.reservation
        if not shared.is_open:
            return _DISCONNECTED
        self._handle = shared.host_class.options(**reservation.actor_options(self._slot)).remote()
        answer, deadline = self._handle.identify.remote(), monotonic() + _PLACEMENT_TIMEOUT
        future = answer.future()
        while shared.is_open:
            if futures.wait([future], _POLL_SECONDS).done:
                python, version, self._address, self._node = future.result()
                return _version_mismatch(python, version, self._address)
            if monotonic() > deadline and not reservation.is_placed(self._slot):
                return _no_room(reservation.resource)
            for number, worker in list(self._workers.items()):
                if worker.is_killed:
                    self._workers.pop(number).end(Exit("was killed while it started"))
        return _DISCONNECTED

    def _tell_next(self) -> bool:
        """Send the waiting commands in one call, which keeps their order. False once the actor is gone."""
        waiting = [self._commands.get()]
        while not self._commands.empty():
            waiting.append(self._commands.get())
        if self._is_gone or not self._shared.is_open:
            return False
        self._get(self._handle.tell.remote([command for each in waiting for command in self._prepare(each)]))
        return True

    def _prepare(self, command: wire.Command | PendingSend | None) -> Iterator[wire.Command]:
        """The commands to send for one that was queued. There are none for a worker that has ended."""
        if isinstance(command, PendingSend) and command.worker in self._workers:
            had, self._modules = self._modules, self._shared.sources.latest
            if had is not self._modules:
                names = [name for name in had | self._modules if had.get(name) != self._modules.get(name)]
                yield wire.UpdateModules({name: self._modules.get(name) for name in names})
            data, out_of_band = self._shared.store.pack(command.messages)
            self._stored.update(stored.name for stored in out_of_band)
            yield wire.Send(command.worker, data, out_of_band)
        elif isinstance(command, wire.DropObject):
            self._stored.discard(command.name)
            yield command
        elif isinstance(command, wire.Configure) or (
            isinstance(command, wire.Start | wire.Interrupt | wire.Kill) and command.worker in self._workers
        ):
            yield command

    def _listen(self) -> None:
        """The listening thread."""
        exit = _DISCONNECTED
        try:
            while self._shared.is_open:
                self._deliver(*self._get(self._handle.listen.remote()))
        except Exception as error:
            if self._send_error:
                exit = Exit(self._send_error)
            elif self._shared.is_open:
                exit = _lost(error, self._address, self._node)
        finally:
            self._end(exit)

    def _get(self, answer: Any) -> Any:
        """Like `ray.get`, but it waits outside Ray, and raises once the connection has been closed.

        The user may call `ray.shutdown()` at any time. A thread that is then inside `ray.get` may stay there
        for ever, or crash the notebook.
        """
        future = answer.future()
        while not futures.wait([future], _POLL_SECONDS).done:
            if not self._shared.connection.is_open:
                raise ConnectionError("the connection to Ray was closed")
        return future.result()

    def _deliver(self, events: list[wire.Event], snapshots: dict[int, wire.WorkerSnapshot]) -> None:
        for number, snapshot in snapshots.items():
            self._workers[number].snapshot, self._workers[number].node = snapshot, self._address
        for event in events:
            if isinstance(event, wire.Exited):
                self._workers.pop(event.worker).end(event.exit)
            else:
                self._workers[event.worker].deliver(event)

    def _end(self, exit: Exit) -> None:
        """Give up the actor, and report that exit for each of its workers."""
        self._kill()
        with self._lock:
            self._is_gone = True
            workers, self._workers = self._workers, {}
        self._commands.put(None)
        for worker in reversed(workers.values()):  # an isolated one first, while its slot is still filled
            worker.lose(exit)

    def _kill(self) -> None:
        if self._handle is not None and self._shared.is_open:
            with contextlib.suppress(Exception):  # whatever has broken, its workers' exits must be reported
                ray.kill(self._handle)


def _version_mismatch(python: str, version: str, address: str) -> Exit | None:
    if (python, version) == (_PYTHON, VERSION):
        return None
    cause = f"could not start: node {address} has Python {python} and nbgpu {version}. {_INSTALL}"
    return Exit(cause, is_final=True)


def _failed_start(error: BaseException) -> Exit:
    text = str(error)
    if "No module named 'nbgpu" in text:
        return Exit(
            f"could not start: its node lacks nbgpu, or has another version. {_INSTALL}", is_final=True
        )
    # Its node may just have gone, so another try is worth it.
    return Exit(f"could not start: Ray could not run its actor. {_INSTALL}", output=text)


def _no_room(resource: str) -> Exit:
    cause = (
        f"could not start: the Ray cluster has no free {resource} for it, perhaps because a node was lost. "
        f"{_RESTART} to go on with what there is"
    )
    return Exit(cause, node_lost=True, is_final=True)


def _lost(error: BaseException, address: str, node: str) -> Exit:
    """The exit for a lost actor. On a live node the item may be to blame: Ray kills for lack of memory."""
    if _node_is_alive(node):
        return Exit(f"was lost with its Ray actor on {address}", output=str(error))
    return Exit(f"was lost with its node {address}", node_lost=True)


def _node_is_alive(node: str) -> bool:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        question = ray.remote(lambda: None).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        answer = question.remote()
        answer.future().result(_NODE_TIMEOUT)
    except Exception:
        return False
    return True
