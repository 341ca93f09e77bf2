"""Numbers and texts that name GPUs, as in a device map or `nn.DataParallel`.

They must change on arrival as the places of the tensors do, so that the two still agree. A library's
reducer says which attributes they are.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from nbgpu import _devices as devices
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import (
    SEND,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.libraries import ClassTable

GATHERERS = ClassTable[Callable[[Any, int | None], None]]()
"""For a class whose instances name GPUs: a function that makes one name only this GPU, or the host."""


class _Renumbered:
    """Stands for a value that names the sender's `gpus`. It arrives as `rebuild(value)`."""

    def __init__(self, rebuild: Callable[[Any], object], value: object, gpus: list[int | None]) -> None:
        self.rebuild, self.value, self.gpus = rebuild, value, gpus


@reduces("nbgpu", "_Renumbered", SEND)
def _reduce_renumbered(serializer: Serializer, stand_in: _Renumbered) -> Any:
    serializer.gpus.update(gpu for gpu in stand_in.gpus if gpu is not None)
    return stand_in.rebuild, (stand_in.value,)


def renumbered(place: object) -> object:
    """What to pickle for a number or a text such as "cuda:1", so that it names the receiver's GPU."""
    return _Renumbered(_new_place, place, [_number(place)]) if _names_a_gpu(place) else place


def renumbered_list(places: Sequence[object]) -> object:
    """The same for a list of GPUs. It arrives with each of the receiver's once, and without the host."""
    return _Renumbered(_new_places, tuple(places), list(map(_number, places)))


def gather(opened: Collection[object], gpu: int | None) -> None:
    """Make the objects of a stored pickle name only this GPU, or the host, where its tensors have gone."""
    gatherers = {cls: gatherer for cls in set(map(type, opened)) if (gatherer := GATHERERS.get(cls))}
    for value in opened if gatherers else ():
        if type(value) in gatherers:
            gatherers[type(value)](value, gpu)


def _names_a_gpu(place: object) -> bool:
    return _number(place) is not None or place == devices.GPU_TYPE


def _number(place: object) -> int | None:
    """The GPU that a number, or a text such as "cuda:1", names."""
    if type(place) is int:
        return place if place >= 0 and devices.numbers_mean_gpus() else None
    kind, _, number = place.partition(":") if type(place) is str else ("", "", "")
    return int(number) if kind == devices.GPU_TYPE and number.isdecimal() else None


def _new_place(place: object) -> object:
    return moved(place, deserializer.current().buffers.gpus.target(_number(place)))


def moved(place: Any, gpu: int | None) -> object:
    """That GPU or the host, spelled as `place` is. What names no GPU by number or text stays."""
    if not _names_a_gpu(place):
        return place
    if gpu is None:
        return "cpu"
    if isinstance(place, int):
        return gpu
    return f"{devices.GPU_TYPE}:{gpu}" if gpu or ":" in place else place


def _new_places(places: tuple[object, ...]) -> list[object]:
    return distinct_gpus(map(_new_place, places))


def distinct_gpus(places: Iterable[object]) -> list[object]:
    return list(dict.fromkeys(place for place in places if str(place) != "cpu"))
