"""The actor. It hosts the workers of one slot on its node, and passes on what they and the notebook say."""

import platform
import threading
from pathlib import Path
from time import monotonic
from typing import Any

import ray

import nbgpu
from nbgpu._engine.site import LocalSite
from nbgpu._ray import node, wire
from nbgpu._ray import protocol as p
from nbgpu._ray.mirror import Mirror
from nbgpu._runtime import messages as m
from nbgpu._workers.interface import Exit, Ticket, Worker

_MOST_WAITING = 32 << 20  # bytes; beyond this, a worker waits for the notebook as it would at a full pipe
_EVENT_SIZE = 1000  # besides its content
_LOOK_EVERY = 0.2
_MEASURE_EVERY = 1.0
_LONGEST_SILENCE = 20.0


class Host:
    """At any time one call of `tell` and one of `listen` may be running."""

    _site: LocalSite

    def __init__(self) -> None:
        self._mirror = Mirror()
        self._kept: dict[int, object] = {}
        self._workers: dict[int, Worker] = {}
        self._slot = 0
        self._news = threading.Condition()
        self._events: list[p.Event] = []
        self._waiting = 0
        self._told: dict[int, p.Glimpse] = {}
        self._hardware: dict[int, dict[str, Any]] = {}
        self._measured = 0.0

    def identify(self) -> tuple[str, str, str, str]:
        """Python's and nbgpu's version, and the node's address and id. Every release must answer alike."""
        python = ".".join(platform.python_version_tuple()[:2])
        node_id = ray.get_runtime_context().get_node_id()
        return python, nbgpu.__version__, ray.util.get_node_ip_address(), node_id

    def tell(self, orders: list[p.Order]) -> None:
        for order in orders:
            match order:
                case p.Send(number, data, aside) if worker := self._workers.get(number):
                    worker.send(self._open(data, aside))
                case p.Interrupt(number) if worker := self._workers.get(number):
                    worker.interrupt()
                case p.Kill(number) if worker := self._workers.get(number):
                    worker.kill()
                case p.Start(number, slot):
                    self._start(number, slot)
                case p.UpdateModules(changes):
                    self._mirror.update(changes)
                case p.Forget(name):
                    self._kept.pop(name, None)
                case p.Configure():
                    self._site = node.open_site(order)

    def listen(self) -> tuple[list[p.Event], dict[int, p.Glimpse]]:
        """Wait for events, or for a change in how the workers look."""
        deadline = monotonic() + _LONGEST_SILENCE
        while True:
            with self._news:
                self._news.wait_for(lambda: self._events, _LOOK_EVERY)
                events, self._events, self._waiting = self._events, [], 0
                self._news.notify_all()
                workers = dict(self._workers)
            glimpses = self._look(workers)
            if events or glimpses != self._told or monotonic() > deadline:
                self._told = glimpses
                return events, glimpses

    def _start(self, number: int, slot: int) -> None:
        with self._news:  # so that its exit cannot come first
            self._slot = slot
            self._workers[number] = self._site.start(slot, _Listener(self, number))
        if self._site.folder:  # It is removed even if Ray kills this process.
            self._mirror.move_to(Path(self._site.folder, "modules"))

    def _open(self, data: bytes, aside: list[wire.Stored]) -> object:
        for name, reference, is_segment, key in aside:
            if name not in self._kept:
                array = ray.get(reference)
                self._kept[name] = wire.to_segment(array, key) if is_segment else array.tobytes()
        messages = wire.loads(data, [self._kept[stored.name] for stored in aside])
        for message in messages:
            plan = message.plan if isinstance(message, m.Replay) else message
            if isinstance(plan, m.Plan):
                self._mirror.adapt(plan.context)
        return messages

    def _look(self, workers: dict[int, Worker]) -> dict[int, p.Glimpse]:
        started = {number: worker for number, worker in workers.items() if worker.pid is not None}
        if monotonic() > self._measured + _MEASURE_EVERY or started.keys() - self._hardware.keys():
            self._hardware = {
                number: self._site.describe(self._slot, each) for number, each in started.items()
            }
            self._measured = monotonic()
        return {
            number: p.Glimpse(worker.pid, worker.ticket, self._hardware[number])
            for number, worker in started.items()
        }

    def _add(self, event: p.Event, size: int) -> None:
        with self._news:
            self._news.wait_for(lambda: self._waiting < _MOST_WAITING)
            self._events.append(event)
            self._waiting += size + _EVENT_SIZE
            if isinstance(event, p.Exited):
                del self._workers[event.worker]
            self._news.notify_all()


class _Listener:
    def __init__(self, host: Host, number: int) -> None:
        self._host = host
        self._number = number

    def on_message(self, message: object) -> None:
        if isinstance(message, m.Report):
            for *_, kind, content in message.records:
                if kind >= m.ERROR:
                    self._host._mirror.name_originals(content)
        data, segments = wire.dumps(message)
        arrays = [wire.to_array(segment) for segment in segments]
        self._host._add(p.Message(self._number, data, arrays), len(data) + sum(map(len, arrays)))

    def on_output(self, stream: str, text: str, ticket: Ticket | None) -> None:
        self._host._add(p.Output(self._number, stream, text, ticket), len(text))

    def on_exit(self, exit: Exit) -> None:
        self._host._add(p.Exited(self._number, exit), 0)
