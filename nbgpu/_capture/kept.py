"""Objects as they were at some moment, kept in the notebook in case their owner changes them later.

Unlike a payload, such a record is opened in the process that made it. So it refers to the very functions and
classes, and gives back the very object for as long as that is unchanged.
"""

import contextlib
import io
import sys
import weakref
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

import xxhash

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._objects.parts import is_frame
from nbgpu._transfer.memory import segments
from nbgpu._transfer.memory.buffers import BufferCache, Memory
from nbgpu._transfer.memory.chunks import Chunked
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Block, Payload, Route
from nbgpu._transfer.memory.regions import Region, arrange
from nbgpu._transfer.memory.routing import read
from nbgpu._transfer.pickling.deserializer import Deserializer
from nbgpu._transfer.pickling.pickler import is_bulky
from nbgpu._transfer.pickling.serializer import Serializer

_LARGE = 64 << 10  # an array that is kept as a part of its own
_WORTH_COPYING_TO_SHOW = 1 << 20

Original = Callable[[], Any]
"""Gives an object, or None if that has gone."""


class Keeper:
    """Makes records. A large part that several objects hold is recorded once while it is unchanged.

    `is_unchanged` spares it the reading of the objects that someone else watches.
    """

    def __init__(self, is_unchanged: Callable[[object], bool] = lambda _: False) -> None:
        self.is_unchanged = is_unchanged
        self._watched: dict[int, Kept] = {}
        self._latest: dict[int, Kept] = {}

    def keep(self, value: object) -> "Kept":
        pickled = _Pickled(value, self)
        original: Original = lambda: value  # noqa: E731
        if any(isinstance(part, Kept) and part.is_held_weakly for part in pickled.parts):
            original = _weakly(value)  # A loader's batch is not to be held twice.
        return Kept(pickled, original)

    def part(self, value: object) -> "Kept | None":
        """The record of `value`, if it is to have its own."""
        if self.is_unchanged(value):
            if id(value) not in self._watched:
                self._watched[id(value)] = Kept(_Pickled(value), lambda: value)
            return self._watched[id(value)]
        if not is_bulky(value) and _array_size(value) < _LARGE:
            return None
        pickled, latest = _Pickled(value), self._latest.get(id(value))
        if latest is None or latest.original() is not value or latest.key != pickled.key:
            original = _weakly(value) if _fills_its_memory(value) else lambda: value
            latest = self._latest[id(value)] = Kept(pickled, original)
        return latest

    def settle(self, kept: "Kept") -> None:
        """Let go of the copies of what is still unchanged, once nobody is left to change it."""
        for part in kept.parts:
            if isinstance(part, Kept):
                part.settle(_Pickled)
        kept.settle(_with_parts_of(kept))


class _Unchanged(Keeper):
    """Knows only some settled parts, so that an object which holds any other is seen to have changed."""

    def __init__(self, parts: dict[int, "Kept"]) -> None:
        self._parts = parts

    def part(self, value: object) -> "Kept | None":
        part = self._parts.get(id(value))
        return part if part is not None and part.is_original else None


class _Known(Keeper):
    """Has some objects stand for themselves."""

    def __init__(self, is_known: Callable[[object], bool]) -> None:
        self.is_unchanged = is_known

    def part(self, value: Any) -> Any:
        return value if self.is_unchanged(value) else None


def content_key(value: object, is_known: Callable[[object], bool]) -> object:
    """A small value that, within this process, is equal for equal contents. Known parts count by identity."""
    return _Pickled(value, _Known(is_known)).key


class ContentKeys:
    """Makes content keys of many objects. Each of the `common` parts, given by id, is read only once."""

    def __init__(self, common: Mapping[int, object]) -> None:
        self.met: dict[int, object] = {}  # the common parts that the objects hold
        self._keeper = _Known(lambda value: id(value) in common)
        self._common = common
        self._keys: dict[int, object] = {}

    def key(self, value: object) -> object:
        pickled = _Pickled(value, self._keeper)
        for part in pickled.parts:
            if id(part) in self._common and id(part) not in self._keys:
                self._keys[id(part)], self.met[id(part)] = content_key(part, lambda _: False), part
        return pickled.key, [self._keys.get(id(part)) for part in pickled.parts]


def edited(records: Mapping[int, "Kept"]) -> set[int]:
    """Which of some settled records stand for an object, or hold a part, that has changed since."""
    parts = {id(part): part for kept in records.values() for part in kept.parts if isinstance(part, Kept)}
    changed = {key for key, part in parts.items() if part.is_original and not part.matches(_Pickled)}
    return {
        position
        for position, kept in records.items()
        if not changed.isdisjoint(map(id, kept.parts))
        or (kept.is_original and not kept.matches(_with_parts_of(kept)))
    }


def _with_parts_of(kept: "Kept") -> Callable[[object], "_Pickled"]:
    originals = {id(part.original()): part for part in kept.parts if isinstance(part, Kept)}
    return lambda value: _Pickled(value, _Unchanged(originals))


class Kept:
    """The record of one object."""

    def __init__(self, pickled: "_Pickled", original: Original) -> None:
        self.key, self.parts, self.original = pickled.key, pickled.parts, original
        self.is_held_weakly = isinstance(original, weakref.ref)
        self.is_original = self._is_settled = False
        self._value: list[Any] = []
        self._locations, self._data = pickled.locations, Chunked(pickled.data)
        self._named_gpus = pickled.named_gpus
        self._blocks = [(_copy(region), region.device) for region in pickled.regions]

    def settle(self, pickle: Callable[[object], "_Pickled"]) -> None:
        if not self._is_settled and (original := self.original()) is not None and self.matches(pickle):
            self.is_original, self._value, self._blocks = True, [original], []
        self._is_settled = True

    def matches(self, pickle: Callable[[object], "_Pickled"]) -> bool:
        """Whether the object is now as recorded."""
        with contextlib.suppress(Exception):  # It has changed into something that cannot be pickled.
            return pickle(self.original()).key == self.key
        return False

    def value(self) -> Any:
        """The object as it was: itself if it was found unchanged, and otherwise one copy for all who ask."""
        if not self._value:
            self._value, self._blocks = [self._open(Kept.value)], []
        return self._value[0]

    def glimpse(self) -> Any:
        """The object for a message. Its large parts may be as they are now."""
        blocks, original = self._blocks, self.original()
        if self._value:
            return self._value[0]
        is_large = len(self._data) + sum(len(data) for data, _ in blocks) > _WORTH_COPYING_TO_SHOW
        return original if is_large and original is not None else self._open(Kept.glimpse)

    def _open(self, open_part: Callable[["Kept"], object]) -> Any:
        gpus = [device for _, device in self._blocks if device is not None]
        blocks = [Block(len(data), device, bytes(data)) for data, device in self._blocks]
        payload = Payload(bytes(self._data), blocks, self._locations, bool(gpus))
        parts = _Parts([open_part(part) if isinstance(part, Kept) else part for part in self.parts])
        same = GpuMap(gpus[0] if gpus else None, {gpu: gpu for gpu in (*gpus, *self._named_gpus)})
        return Deserializer(payload, BufferCache(same), source=parts).load()


class _Parts:
    """What a record's pickle refers to."""

    def __init__(self, parts: list[object]) -> None:
        self._parts = parts

    def recall(self, reference: int) -> object:
        return self._parts[reference]

    def memory(self, block: int) -> Memory:
        raise NotImplementedError


class _Pickled:
    """An object's present state. Without a `keeper`, none of its parts has a record of its own."""

    def __init__(self, value: object, keeper: Keeper | None = None) -> None:
        pickler = _Pickler(keeper)
        pickler.dump(value)
        self.data, views = pickler.draft()[:2]
        self.parts, self.named_gpus = pickler.parts, tuple(pickler.gpus)
        self.regions, self.locations = arrange(views)
        for device in {region.device for region in self.regions if region.device is not None}:
            with devices.memory.on(device):
                devices.memory.synchronize()
        contents = b"".join(segments.digests(self.regions))
        names = [id(part.function if isinstance(part, _Template) else part) for part in self.parts]
        self.key = xxhash.xxh3_128_digest(self.data), contents, self.locations, names


class _Template:
    """A function, of which the pickle has only the closure."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function


class _Pickler(Serializer):
    homeward = False

    def __init__(self, keeper: Keeper | None) -> None:
        super().__init__(Route())
        self.parts: list[object] = []
        self._keeper = keeper
        self._places: dict[int, tuple[int, object]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if id(obj) not in self._places:
            if kind in (int, float, str, tuple) and not is_bulky(obj):
                return None
            part: object = obj
            if not _is_kept_itself(obj) and (part := self._keeper and self._keeper.part(obj)) is None:
                return None
            self._places[id(obj)] = len(self.parts), obj
            self.parts.append(part)
        return self._places[id(obj)][0]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is FunctionType:
            return _with_closure, (_Template(obj), obj.__closure__)
        if type(self._keeper) is _Known and is_frame(obj):  # Its key must not depend on who else views it.
            return NotImplemented
        return super().reducer_override(obj)


def _is_kept_itself(value: Any) -> bool:
    if type(value) is FunctionType:  # A loop may bind the variables of a closure anew.
        return not value.__closure__ or value.__globals__.get("__name__") != "__main__"
    is_file = issubclass(type(value), io.TextIOBase) and not issubclass(type(value), io.StringIO)
    return is_file or issubclass(type(value), type | ModuleType | _Template)


def _with_closure(template: _Template, closure: tuple[CellType, ...]) -> FunctionType:
    model = template.function
    function = FunctionType(model.__code__, model.__globals__, model.__name__, model.__defaults__, closure)
    function.__kwdefaults__, function.__qualname__ = model.__kwdefaults__, model.__qualname__
    vars(function).update(vars(model))
    return function


def _copy(region: Region) -> Chunked:
    data = host.at(region.start, region.size) if region.device is None else read(region)
    return Chunked(data, region.start)


def _weakly(value: object) -> Original:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: None


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    is_plain = torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and str(value.layout) == "torch.strided" and not value.is_nested


def _array_size(value: Any) -> int:
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return int(value.nbytes) if is_array or _is_tensor(value) else 0


def _fills_its_memory(value: Any) -> bool:
    """Whether it is an array that is no small view of another, so that its memory may go when it does."""
    if not (size := _array_size(value)):
        return False
    return 2 * size > (value.untyped_storage().nbytes() if _is_tensor(value) else _array_size(value.base))
