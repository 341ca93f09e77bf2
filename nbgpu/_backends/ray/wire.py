"""What the notebook and an actor say to each other: `Command`s go to the actor, and `Event`s come back.

A `worker` field numbers the workers that the actor has hosted. A message to or from a worker crosses the
network as a pickle. Its segments of shared memory, and any `Bulk`, are *out of band*: they travel beside the
pickle, as arrays.
"""

import copyreg
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from nbgpu._backends.interface import Exit
from nbgpu._backends.ray.sources import SourceFile
from nbgpu._devices import host
from nbgpu._protocol.messages import ItemId
from nbgpu._transfer.memory.payload import Segment
from nbgpu._util.memory_files import memory_file


class Bulk:
    """Large bytes that travel out of band, like a segment. They arrive as plain bytes."""

    def __init__(self, data: bytes, key: bytes) -> None:
        self.data = data
        self.key = key


class Stored(NamedTuple):
    """A segment or bulk in Ray's object store. An actor keeps its copy until it is told to forget `name`."""

    name: int
    reference: Any
    is_segment: bool
    key: bytes | None


def dumps(message: object) -> tuple[bytes, list[Segment | Bulk]]:
    """Pickle a message, and list the parts that were left out of the pickle."""
    out_of_band: list[Segment | Bulk] = []

    def leave_out(part: Segment | Bulk) -> Any:
        out_of_band.append(part)
        return _out_of_band, (len(out_of_band) - 1,)

    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, Segment: leave_out, Bulk: leave_out}
    pickler.dump(message)
    return file.getvalue(), out_of_band


def loads(data: bytes, out_of_band: Sequence[object]) -> Any:
    """Unpickle a message, with these objects in place of the parts that were left out."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.out_of_band = out_of_band
    return unpickler.load()


def _out_of_band(position: int) -> object:
    """Marks, in a pickle, a part that was left out. `_Unpickler` replaces this function."""
    raise pickle.UnpicklingError("Only `loads` has the parts that were set aside.")


class _Unpickler(pickle.Unpickler):
    out_of_band: Sequence[object]

    def find_class(self, module: str, name: str) -> Any:
        is_out_of_band = (module, name) == (__name__, _out_of_band.__name__)
        return self.out_of_band.__getitem__ if is_out_of_band else super().find_class(module, name)


def to_array(part: Segment | Bulk) -> Any:
    """View the part as an array, which Ray copies straight into its store."""
    if isinstance(part, Bulk):
        return numpy.frombuffer(part.data, numpy.uint8)
    return numpy.asarray(host.Mapping(part.descriptor.number, 0, part.size))


def to_segment(array: Any, key: bytes | None = None) -> Segment:
    """Copy an array into new shared memory on this machine."""
    descriptor = memory_file("nbgpu", array.nbytes)
    mapping = host.Mapping(descriptor.number, 0, array.nbytes, private=False)
    host.copy(mapping.address, array.ctypes.data, array.nbytes)
    return Segment(descriptor, array.nbytes, key)


class Configure(NamedTuple):
    """The first command to an actor: its workers' settings."""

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
    out_of_band: list[Stored]


class Interrupt(NamedTuple):
    worker: int


class Kill(NamedTuple):
    worker: int


class UpdateModules(NamedTuple):
    changes: dict[str, SourceFile | None]


class DropObject(NamedTuple):
    name: int


Command = Configure | Start | Send | Interrupt | Kill | UpdateModules | DropObject


class Message(NamedTuple):
    worker: int
    data: bytes
    out_of_band: list[Any]  # the content of its segments


class Printed(NamedTuple):
    worker: int
    stream: str
    text: str
    item_id: ItemId | None


class Exited(NamedTuple):
    worker: int
    exit: Exit


Event = Message | Printed | Exited


class WorkerSnapshot(NamedTuple):
    """A worker at one moment."""

    pid: int | None = None
    item_id: ItemId | None = None
    hardware: dict[str, Any] = {}
