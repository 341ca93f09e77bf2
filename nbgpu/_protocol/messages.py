"""What the notebook and a worker say to each other. The notebook sends its messages in lists."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbgpu._environment.context import Context
from nbgpu._environment.seeds import Seed
from nbgpu._protocol.runners import Runner
from nbgpu._tracking.history import LogEntry
from nbgpu._transfer.memory.gpu_map import GpuUse
from nbgpu._transfer.memory.payload import Payload, Route

ItemId = tuple[int, int]
"""What a worker is running: the number of a call, and the index of an item in it."""


# The entries of a graph that are not globals.
FUNCTION = "<function>"
ITEM = "<item>"
SHARED = "<shared>"
BINDING = "<binding>"


class Entry(NamedTuple):
    """What a worker is told about one entry of a graph."""

    label: str  # for messages: the variable's name, where it has one
    is_read_only: bool  # by the promise of `share`
    gpu_bytes: int
    end: int  # of its pickle
    package: str | None = None  # if set, it is opened only once the worker has imported that
    is_optional: bool = False  # the call goes on if it cannot be opened
    warns: bool = False  # of that


@dataclass
class Plan:
    """All that a worker needs to run a call's items."""

    call: int
    runner: Runner
    graph: Payload
    entries: list[Entry]
    gpu_use: GpuUse
    imports: list[str]
    sources: dict[str, list[str]]
    context: Context
    seed: Seed | None
    route_home: Route
    unreplayed: dict[str, dict[int, int]]  # the %%gpu_all call that bound a name, for each worker
    folder: str  # in which an item's own is named after its index
    effects: dict[str, list[str]] = field(default_factory=dict)  # by package, the modules to import after it
    modules: frozenset[str] = frozenset()  # the user's own that its code has reached, and their variables
    unnamed: frozenset[str] = frozenset()  # the definitions that a worker may ask for
    lasting_read: frozenset[str] = frozenset()
    stores: frozenset[str] | None = None  # set where the names that it binds are to last
    is_broadcast: bool = False  # each item is for one worker, which acts as a rank if it is in a group
    returns_names: bool = False
    returns_value: bool = True
    stop_at_failure: bool = True
    announce: bool = False  # send `Started` and `Returned`
    debug: bool = False
    is_single: bool = False  # a worker is to run one item, so nothing is gained by watching its copy
    isolate: bool = False


class Hello(NamedTuple):
    worker: int
    workers: int
    gpus: tuple[int, ...]  # its own, as the notebook counts
    devices: tuple[int, ...]  # the same, as the worker counts
    usual_places: dict[int, int]  # of the notebook's GPUs, among those
    variables: dict[str, str]  # its own, which win over the notebook's


class Replay(NamedTuple):
    """Run a setup step. A worker that cannot sends `SetupFailed`, and ends."""

    plan: Plan
    outdated: frozenset[str]  # names that keep the values which earlier steps gave them
    has_failed: bool  # when it ran. Only what it has changed in place is to last.


class KeepNames(NamedTuple):
    """Calls that are older than these setup steps are still open, and go on with the names of their time."""

    steps: frozenset[int]


class LeaveGroup(NamedTuple):
    """These workers have ended, or are to join a new process group. Any group that they were in is over."""

    workers: frozenset[int]


class WarmUp(NamedTuple):
    """Load what the other workers' items have needed, before taking one."""

    context: Context
    imports: tuple[str, ...]
    uses_gpu: bool


class Ping(NamedTuple):
    """Answered by `Ready`."""


class Batch(NamedTuple):
    serial: int
    call: int
    indices: list[int]
    items: list[object]  # plain values and payloads
    workers: int
    last: int | None = None  # the index of the call's last item, where its runner needs to know
    known_attempts: dict[
        int, tuple[int, str]
    ] = {}  # the attempt and the folder, of items that have them from before


class Halt(NamedTuple):
    serial: int
    interrupt: bool


class Verify(NamedTuple):
    """Warn of the read-only variables that items have changed. Answered by `Verified`."""

    call: int


class Close(NamedTuple):
    call: int
    undo: bool  # forget the names that it has bound


class Finish(NamedTuple):
    """Run the exit handlers, and end."""


class DropSegment(NamedTuple):
    """The notebook has dropped the segment with this key."""

    key: bytes


class Received(NamedTuple):
    """The notebook has copied the GPU memory that the worker lent it."""


class Answer(NamedTuple):
    serial: int  # of the `Ask`
    content: Any


# From a worker.


class Booted(NamedTuple):
    """The worker's kernel has started."""


class Ready(NamedTuple):
    """The worker has replayed the setup steps, and takes batches."""


class Verified(NamedTuple):
    call: int


class SetupFailed(NamedTuple):
    text: str


class Started(NamedTuple):
    """The item has its copy of the globals, and begins."""


class Returned(NamedTuple):
    """The item has ended, and its value is being packed."""


class Obeying(NamedTuple):
    """The worker has been interrupted, and needs time: its item is handling that, or had returned."""

    serial: int
    has_returned: bool


class Outcome(NamedTuple):
    """How one item ended."""

    call: int
    position: int
    seconds: float
    kind: int  # one of those below
    content: Any  # a plain value, a `Payload` or a `PackedError`

    @property
    def has_failed(self) -> bool:
        return self.kind >= ERROR


VALUE, PAYLOAD, ERROR, INTERRUPTED = range(4)


@dataclass
class Report:
    outcomes: list[tuple[Any, ...]]  # each an `Outcome` as a plain tuple, which pickles much faster
    seconds: float  # since the last report of this batch, or its start
    returned: list[int] = field(default_factory=list)
    over: bool = False
    broken: bool = False  # the worker is of no more use
    peak: int = 0  # bytes of GPU memory
    imports: tuple[str, ...] = ()  # for the `WarmUp` of further workers


class Bound(NamedTuple):
    """The lasting names that a call has bound, and the globals that their functions may read."""

    call: int
    names: dict[str, str | None]  # with its import path, where it is one
    needs: frozenset[str]
    attributes: frozenset[str]  # the labels of the places in modules that it has changed


class Metrics(NamedTuple):
    """Entries of `nbgpu.log`. The journal holds one each of these too, so a crash may repeat them."""

    first: int  # counts the worker's entries
    entries: list[
        tuple[int, int, int, LogEntry | None]
    ]  # call, index and attempt; None only shows the attempt


class Wrote(NamedTuple):
    """An item has opened these files to write them anew."""

    call: int
    paths: list[str]


class Rich(NamedTuple):
    item_id: ItemId | None
    kind: str
    content: dict[str, Any]


class Notice(NamedTuple):
    call: int
    text: str
    is_warning: bool


class Need(NamedTuple):
    """An item has looked up one of the plan's unnamed definitions. The answer is a payload, or why not."""

    name: str


class Prompt(NamedTuple):
    """The debugger waits for a line."""

    text: str


Question = tuple[Any, ...]
"""`Need`, `Prompt`, or a message of a feature's own, which the call's sink answers."""


class Ask(NamedTuple):
    """A thread of the worker waits for the `Answer`."""

    serial: int
    call: int
    question: Question
