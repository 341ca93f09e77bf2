"""The messages between the notebook and an actor. `worker` counts those that the actor has hosted.

A worker's message crosses the network as a pickle, with its bulk set aside for Ray's object store.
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
    """Bytes that are set aside like a segment. They arrive as plain bytes."""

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
    aside: list[Segment | Bulk] = []

    def set_aside(part: Segment | Bulk) -> Any:
        aside.append(part)
        return _aside, (len(aside) - 1,)

    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, Segment: set_aside, Bulk: set_aside}
    pickler.dump(message)
    return file.getvalue(), aside


def loads(data: bytes, aside: Sequence[object]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.aside = aside
    return unpickler.load()


def _aside(position: int) -> object:
    raise pickle.UnpicklingError("Only `loads` has the parts that were set aside.")


class _Unpickler(pickle.Unpickler):
    aside: Sequence[object]

    def find_class(self, module: str, name: str) -> Any:
        is_aside = (module, name) == (__name__, _aside.__name__)
        return self.aside.__getitem__ if is_aside else super().find_class(module, name)


def to_array(part: Segment | Bulk) -> Any:
    """View the part as an array, which Ray copies straight into its store."""
    if isinstance(part, Bulk):
        return numpy.frombuffer(part.data, numpy.uint8)
    return numpy.asarray(host.Mapping(part.descriptor.number, 0, part.size))


def to_segment(array: Any, key: bytes | None = None) -> Segment:
    descriptor = memory_file("nbgpu", array.nbytes)
    mapping = host.Mapping(descriptor.number, 0, array.nbytes, private=False)
    host.copy(mapping.address, array.ctypes.data, array.nbytes)
    return Segment(descriptor, array.nbytes, key)


class Configure(NamedTuple):
    """The first order to an actor: its workers' settings."""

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
    changes: dict[str, SourceFile | None]


class DropObject(NamedTuple):
    name: int


Order = Configure | Start | Send | Interrupt | Kill | UpdateModules | DropObject


class Message(NamedTuple):
    worker: int
    data: bytes
    aside: list[Any]  # the content of its segments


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
