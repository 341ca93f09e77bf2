"""What the notebook and a worker say to each other. The notebook sends its messages in lists."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbgpu._capture.context import Context
from nbgpu._capture.seeds import Seed
from nbgpu._capture.work import Style
from nbgpu._transfer.parcel import Parcel, Route
from nbgpu._workers.interface import Ticket


@dataclass
class Plan:
    """All that a worker needs to run a call's items."""

    call: int
    code: bytes | None  # of a cell's body; without it, the graph holds a function
    style: Style
    graph: Parcel
    imports: list[str]
    sources: dict[str, list[str]]
    context: Context
    seed: Seed | None
    route_home: Route
    unreplayed: dict[str, dict[int, int]]  # the %%gpu_all call that bound a name, for each worker
    stores: frozenset[str] | None = None  # set where the names that it binds are to last
    returns_names: bool = False
    returns_value: bool = True
    stop_at_failure: bool = True
    announce: bool = False  # send `Started`
    debug: bool = False


class Hello(NamedTuple):
    worker: int
    workers: int
    gpu: int | None  # as the notebook counts
    device: int | None  # as the worker counts
    variables: dict[str, str]  # its own, which win over the notebook's


class Replay(NamedTuple):
    """Run a setup step. A worker that cannot sends `SetupFailed`, and ends."""

    plan: Plan
    outdated: frozenset[str]  # names that keep the values which earlier steps gave them


class Ping(NamedTuple):
    """Answered by `Ready`."""


class Batch(NamedTuple):
    serial: int
    call: int
    indices: list[int]
    items: list[object]  # plain values and parcels
    workers: int


class Halt(NamedTuple):
    serial: int
    interrupt: bool


class Close(NamedTuple):
    call: int
    undo: bool  # forget the names that it has bound


class Forget(NamedTuple):
    """The notebook has dropped the segment with this key."""

    key: bytes


class Received(NamedTuple):
    """The notebook has copied the GPU memory that the worker lent it."""


class Answer(NamedTuple):
    line: str


# From a worker.


class Booted(NamedTuple):
    pass


class Ready(NamedTuple):
    pass


class SetupFailed(NamedTuple):
    text: str


class Started(NamedTuple):
    """The item has its copy of the globals, and begins."""


VALUE, PARCEL, ERROR, INTERRUPTED = range(4)
Record = tuple[int, int, float, int, Any]
"""An item's outcome: call, index, seconds, one of the kinds above, and a value, parcel or packed error."""


@dataclass
class Report:
    records: list[Record]
    seconds: float  # since the last report of this batch, or its start
    returned: list[int] = field(default_factory=list)
    over: bool = False
    broken: bool = False  # the worker is of no more use
    peak: int = 0  # bytes of GPU memory


class Bound(NamedTuple):
    """The lasting names that a call has bound, and the globals that their functions may read."""

    call: int
    names: dict[str, str | None]  # with its import path, where it is one
    needs: frozenset[str]


class Rich(NamedTuple):
    ticket: Ticket | None
    kind: str
    content: dict[str, Any]


class Remark(NamedTuple):
    call: int
    text: str
    is_warning: bool


class Prompt(NamedTuple):
    """The debugger waits for an `Answer`."""

    call: int
    text: str
