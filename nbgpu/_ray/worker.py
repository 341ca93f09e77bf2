"""One worker on a cluster, as the notebook sees it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu._ray import protocol as p
from nbgpu._ray import wire
from nbgpu._runtime import messages as m
from nbgpu._workers.interface import Exit, Listener, Ticket
from nbgpu._workers.notices import describe_error


class Unpacked(NamedTuple):
    """Becomes a `Send` in the actor's thread, as putting its data into Ray's store takes time."""

    worker: int
    messages: Sequence[object]


class RayWorker:
    def __init__(self, number: int, listener: Listener, post: Callable[[p.Order | Unpacked], None]) -> None:
        self.glimpse = p.Glimpse()
        self.node: str | None = None
        self.is_killed = False
        self._number = number
        self._listener: Listener | None = listener
        self._post = post
        self._only_item: Ticket | None = None  # of the last batch, if it had just one
        self._cause: str | None = None

    @property
    def pid(self) -> int | None:
        return self.glimpse.pid

    @property
    def ticket(self) -> Ticket | None:
        return self._only_item or self.glimpse.ticket

    def send(self, message: Any) -> None:
        for batch in message:
            if isinstance(batch, m.Batch):
                self._only_item = (batch.call, batch.indices[0]) if len(batch.indices) == 1 else None
        self._post(Unpacked(self._number, message))

    def interrupt(self) -> None:
        self._post(p.Interrupt(self._number))

    def kill(self) -> None:
        self.is_killed = True
        self._post(p.Kill(self._number))

    def hear(self, event: p.Message | p.Output) -> None:
        assert self._listener is not None
        try:
            if isinstance(event, p.Output):
                self._listener.on_output(event.stream, event.text, event.ticket)
            else:
                self._listener.on_message(wire.loads(event.data, list(map(wire.to_segment, event.aside))))
        except BaseException as error:
            cause = f"was stopped, as the notebook could not handle its message: {describe_error(error)}"
            self._cause = self._cause or cause
            self.kill()

    def end(self, exit: Exit) -> None:
        listener, self._listener = self._listener, None
        assert listener is not None
        listener.on_exit(dataclasses.replace(exit, cause=self._cause or exit.cause))

    def lose(self, exit: Exit) -> None:
        """Its actor is gone, and with it the exact record of what was running."""
        self.end(dataclasses.replace(exit, ticket=self._only_item))
