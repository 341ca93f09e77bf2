"""What the notebook and an actor say to each other. `worker` counts those that the actor has hosted."""

from typing import Any, NamedTuple

from nbgpu._ray.sources import Source
from nbgpu._ray.wire import Stored
from nbgpu._workers.interface import Exit, Ticket


class Configure(NamedTuple):
    """The first order."""

    variables: dict[str, str]  # the user's
    hash_seed: str
    gpu: int | None  # as the pool counts
    share: float  # of that GPU, or of a CPU


class Start(NamedTuple):
    worker: int
    slot: int


class Send(NamedTuple):
    worker: int
    data: bytes
    aside: list[Stored]


class Interrupt(NamedTuple):
    worker: int


class Kill(NamedTuple):
    worker: int


class UpdateModules(NamedTuple):
    changes: dict[str, Source | None]


class Forget(NamedTuple):
    name: int


Order = Configure | Start | Send | Interrupt | Kill | UpdateModules | Forget


class Message(NamedTuple):
    worker: int
    data: bytes
    aside: list[Any]  # the content of its segments


class Output(NamedTuple):
    worker: int
    stream: str
    text: str
    ticket: Ticket | None


class Exited(NamedTuple):
    worker: int
    exit: Exit


Event = Message | Output | Exited


class Glimpse(NamedTuple):
    """A worker at one moment."""

    pid: int | None = None
    ticket: Ticket | None = None
    hardware: dict[str, Any] = {}
