"""The messages between the notebook and a worker: first the notebook's, then the worker's.

The notebook sends a sequence of messages at a time, and a worker sends single ones. A `call` field holds the
number of a call. A `serial` numbers a batch or a question, so that a late message about an earlier one is not
taken for one about the present one.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbgpu._environment.context import Context
from nbgpu._environment.patches.patches import Effects
from nbgpu._environment.seeds import Seed
from nbgpu._protocol.runners import Runner
from nbgpu._tracking.history import LogEntry
from nbgpu._transfer.memory.gpu_map import GpuUse
from nbgpu._transfer.memory.payload import Payload, Route

ItemId = tuple[int, int]
"""What a worker is running: the number of a call, and the index of an item in it."""


# Names for the entries of a graph that are not globals. No variable can have such a name.
FUNCTION = "<function>"
ITEM = "<item>"
SHARED = "<shared>"
BINDING = "<binding>"


class Entry(NamedTuple):
    """What a worker is told about one entry of a graph."""

    label: str  # for messages: the variable's name, where it has one
    is_read_only: bool  # `share` names it, so the user has promised that items only read it
    gpu_bytes: int
    end: int  # the offset at which its pickle ends, within the graph's
    package: str | None = None  # if set, it is opened only once the worker has imported that
    is_optional: bool = False  # the call goes on if it cannot be opened
    warns: bool = False  # the user is warned if an optional one cannot be opened


@dataclass
class Plan:
    """All that a worker needs to run a call's items. It is sent once, with the worker's first `Batch`."""

    call: int
    runner: Runner
    graph: Payload  # the call's variables, pickled together
    entries: list[Entry]
    gpu_use: GpuUse
    imports: list[str]  # submodules that the code may reach as attributes, such as `xml.dom.minidom`
    sources: dict[str, list[str]]  # the lines of cells, by their file name, for tracebacks
    context: Context
    seed: Seed | None
    route_home: Route  # how results travel to the notebook
    unreplayed: dict[str, dict[int, int]]  # by name and then by worker, the %%gpu_all call that bound it
    folder: str  # holds the items' own folders, each named after its index
    idle: tuple[str, ...] = ()  # modules that no code names, but whose import may have an effect
    effects: Effects | None = None  # theirs. If None, a worker that lacks any of them sends `NeedEffects`.
    modules: frozenset[str] = frozenset()  # the user's own that its code has reached, and their variables
    unnamed: frozenset[str] = frozenset()  # definitions that were not sent, but that a `Need` can fetch
    lasting_read: frozenset[str] = frozenset()  # the lasting names that its code reads
    stores: frozenset[str] | None = None  # the names that it binds for good; None unless its names last
    is_broadcast: bool = False  # each item is for one worker, which acts as a rank if it is in a group
    returns_names: bool = False  # the value is a dict of further names to bind for good
    returns_value: bool = True
    stop_at_failure: bool = True  # a failed item ends its batch
    announce: bool = False  # send `Started` and `Returned`, which a timeout needs
    debug: bool = False
    has_neighbours: bool = True  # the pool has other workers, or may get them while an item runs
    is_single: bool = False  # a worker is to run one item, so nothing is gained by watching its copy
    isolate: bool = False  # each item gets a new process


class Hello(NamedTuple):
    """The first message to a worker: who it is, and which GPUs it has."""

    worker: int
    workers: int
    gpus: tuple[int, ...]  # its own, as the notebook counts
    devices: tuple[int, ...]  # the same, as the worker counts
    usual_places: dict[int, int]  # by the notebook's GPU, which of its own stands for that; or empty
    variables: dict[str, str]  # its own environment variables, which win over the notebook's


class RunSetup(NamedTuple):
    """Run a setup step that the worker has missed. If that fails, it sends `SetupFailed`, and ends."""

    plan: Plan
    outdated: frozenset[str]  # names that keep the values which earlier steps gave them
    has_failed: bool  # it failed when it first ran, so only what it changes in place is to last


class KeepNames(NamedTuple):
    """Keep the lasting names as they were before each of these setup steps, and forget other such versions.

    Calls that began before such a step are still open, and their items must see the names of their own time.
    """

    steps: frozenset[int]


class LeaveGroup(NamedTuple):
    """These workers have ended, or are to join a new process group. Any group that they were in is over."""

    workers: frozenset[int]


class WarmUp(NamedTuple):
    """Import what other workers' items have needed, and start CUDA if they did, before taking an item."""

    context: Context
    imports: tuple[str, ...]
    uses_gpu: bool
    is_added: bool = True  # the pool could do without this worker


class Threads(NamedTuple):
    """Take these variables for the numbers of threads, since the pool has another size."""

    variables: dict[str, str]


class Ping(NamedTuple):
    """Ask for `Ready`. A worker takes messages in order, so that answer means all earlier ones are done."""


class Batch(NamedTuple):
    """Run these items of a call, in order. The last `Report` about them has `over` set."""

    serial: int
    call: int
    indices: list[int]
    items: list[object]  # plain values and payloads
    workers: int  # how many the pool has at present
    last: int | None = None  # the index of the call's last item, where its runner needs to know
    # By index, the attempt and the folder of the items that have them from an earlier try or call.
    known_attempts: dict[int, tuple[int, str]] = {}


class Halt(NamedTuple):
    """Start no further item of that batch. With `interrupt`, drop the running one too."""

    serial: int
    interrupt: bool


class Verify(NamedTuple):
    """Warn of the read-only variables that items have changed. Answered by `Verified`."""

    call: int


class Close(NamedTuple):
    """The call has ended, so drop its plan and its variables."""

    call: int
    undo: bool  # forget the names that it has bound


class Release(NamedTuple):
    """Close this call, and give back all GPU memory that can be. Answered by `Verified`."""

    call: int


class Finish(NamedTuple):
    """Run the exit handlers, and end."""


class DropSegment(NamedTuple):
    """The notebook has dropped the shared memory with this key, so drop what is cached of it."""

    key: bytes


class Received(NamedTuple):
    """The notebook has copied a result out of the worker's GPU memory, which the worker may now free."""


class Answer(NamedTuple):
    """The notebook's reply to an `Ask`."""

    serial: int  # of the `Ask`
    content: Any


# From a worker.


class Booted(NamedTuple):
    """The worker's kernel has started."""


class Ready(NamedTuple):
    """The worker has replayed the setup steps, and takes batches."""

    has_imports: bool = False  # It has begun with the notebook's libraries imported.


class Verified(NamedTuple):
    """The answer to `Verify` or `Release`. Any warnings have come before it, each as a `Notice`."""

    call: int


class SetupFailed(NamedTuple):
    """A `RunSetup` has raised, with this traceback. The worker ends."""

    text: str


class Started(NamedTuple):
    """The item has its copy of the globals, and begins."""


class Returned(NamedTuple):
    """The item has ended, and its value is being packed."""


class Obeying(NamedTuple):
    """The worker has been interrupted, and asks for time before it is killed.

    Either its item is handling the interrupt, or the item had returned and its value is being packed.
    """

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
    """The outcomes of the items that have ended since the last report. A batch has one or more."""

    outcomes: list[tuple[Any, ...]]  # each an `Outcome` as a plain tuple, which pickles much faster
    seconds: float  # since the last report of this batch, or its start
    handed_back: list[int] = field(default_factory=list)  # items that it has not begun
    over: bool = False  # the batch has ended
    broken: bool = False  # the worker is of no more use
    peak: int = 0  # bytes of GPU memory
    imports: tuple[str, ...] = ()  # for the `WarmUp` of further workers


class Bound(NamedTuple):
    """The lasting names that a call has bound, and the globals that their functions may read."""

    call: int
    names: dict[str, str | None]  # with its import path, where it is one
    needs: frozenset[str]
    attributes: frozenset[str]  # the labels of the modules' attributes that it has changed


class Metrics(NamedTuple):
    """Entries of `nbgpu.log`.

    Until it is sent, each entry is also in the journal. After a crash the notebook may therefore see an entry
    twice, and tells so by `first`.
    """

    first: int  # how many entries the worker has logged before these
    # Each has the call, the item's index, its attempt, and the entry. None only notes that the attempt ran.
    entries: list[tuple[int, int, int, LogEntry | None]]


class Mark(NamedTuple):
    """The item's further output comes after this point. It is for the call's `OutputHolder`."""

    item_id: ItemId | None
    stamp: int


class Rich(NamedTuple):
    """Rich output, as the Jupyter message of that `kind` with that `content`."""

    item_id: ItemId | None
    kind: str
    content: dict[str, Any]


class Notice(NamedTuple):
    """A line from nbgpu for the user: a Python warning, or else a remark under the cell."""

    call: int
    text: str
    is_warning: bool


class Need(NamedTuple):
    """An item has looked up one of the plan's unnamed definitions. The answer is a payload, or why not."""

    name: str


class NeedEffects(NamedTuple):
    """The worker lacks these of a plan's idle modules. The answer is their `Effects`, or why not."""

    modules: tuple[str, ...]


class Prompt(NamedTuple):
    """The debugger waits for a line."""

    text: str


Question = tuple[Any, ...]
"""`Need`, `NeedEffects`, `Prompt`, or a message of a feature's own, which the call's sink answers."""


class Ask(NamedTuple):
    """A question for the notebook. The thread of the worker that asks waits for the `Answer`."""

    serial: int
    call: int
    question: Question
