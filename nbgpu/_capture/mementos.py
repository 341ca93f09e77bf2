"""Mementos: objects as they were at some moment, held in the notebook in case their owner changes them.

A memento is a pickle and a copy of the arrays' memory, as a payload is. But a payload could not serve here:

- It has the notebook's code by value, with the globals that this reads, and opening it would assign those.
  A memento refers to the very functions and classes.
- It depends on what the call's graph has, so it cannot be made again later, to see whether the object has
  changed. A memento's key depends on nothing but the object.
- It is one piece. In a memento each large part has a memento of its own, which many objects may share.

Once nobody is left to change the object, `settle` compares the two, and drops the copy if they are equal.
"""

import contextlib
import io
import sys
import weakref
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._objects.parts import is_frame
from nbgpu._transfer.memory import segments
from nbgpu._transfer.memory.buffers import BufferCache
from nbgpu._transfer.memory.chunks import Chunked
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Block, Payload, Route
from nbgpu._transfer.memory.regions import Region, arrange
from nbgpu._transfer.memory.routing import read
from nbgpu._transfer.pickling.deserializer import Deserializer
from nbgpu._transfer.pickling.pickler import is_bulky
from nbgpu._transfer.pickling.serializer import Serializer

_LARGE = 64 << 10  # an array that has a memento of its own
_WORTH_COPYING_TO_SHOW = 1 << 20

Original = Callable[[], Any]
"""Gives an object, or None if that has gone."""


def content_key(value: object, is_known: Callable[[object], bool] | None = None) -> object:
    """A small value that, within this process, is equal for equal contents. Known parts count by identity."""
    return key_and_parts(value, is_known)[0]


def key_and_parts(value: object, is_known: Callable[[object], bool] | None) -> tuple[object, list[object]]:
    """The content key, and the parts that count by identity: the known ones, and functions and classes."""

    def known(part: object) -> object:
        return part if is_known is not None and is_known(part) else None

    pickled = _Pickle(value, known, is_for_key=True)
    return pickled.key, pickled.parts


class Mementos:
    """Makes mementos. A large part that several objects hold is copied once while it is unchanged.

    `is_unchanged` spares it the reading of the objects that someone else watches.
    """

    def __init__(self, is_unchanged: Callable[[object], bool] = lambda _: False) -> None:
        self._is_unchanged = is_unchanged
        self._watched: dict[int, Memento] = {}
        self._latest: dict[int, Memento] = {}

    def of(self, value: object) -> "Memento":
        pickled = _Pickle(value, self._of_part)
        # A loader's batch is not to be held twice, so an object must not keep such a part alive.
        has_batch = any(
            type(part) is Memento and type(part.original) is weakref.ref for part in pickled.parts
        )
        return Memento(pickled, _weakly(value) if has_batch else lambda: value)

    def _of_part(self, value: object) -> "Memento | None":
        if self._is_unchanged(value):
            if id(value) not in self._watched:
                self._watched[id(value)] = Memento(_Pickle(value), lambda: value)
            return self._watched[id(value)]
        if not is_bulky(value) and _array_size(value) < _LARGE:
            return None
        pickled, latest = _Pickle(value), self._latest.get(id(value))
        if latest is None or latest.original() is not value or latest.key != pickled.key:
            original = _weakly(value) if _fills_its_memory(value) else lambda: value
            latest = self._latest[id(value)] = Memento(pickled, original)
        return latest


class Memento:
    """One object as it was."""

    def __init__(self, pickled: "_Pickle", original: Original) -> None:
        self.key, self.original = pickled.key, original
        self.inner = tuple(part for part in pickled.parts if type(part) is Memento)
        self._is_settled = self._is_original = False
        self._value: list[Any] = []  # what `value` gives, once that is decided
        self._parts, self._locations, self._data = pickled.parts, pickled.locations, Chunked(pickled.data)
        self._named_gpus = tuple(pickled.gpus)
        self._blocks = [(_copy(region), region.device) for region in pickled.regions]

    def settle(self) -> None:
        """Drop the copy if the object has not changed: `value` then gives the object itself.

        Each large part is settled in the same way, apart from the whole.
        """
        if self._is_settled:
            return
        self._is_settled = True
        for part in self.inner:
            part.settle()
        original = self.original()
        if original is not None and self._matches():
            self._is_original, self._value, self._blocks = True, [original], []

    def is_edited(self) -> bool:
        """Whether it stands for the object itself, and that has changed since. `inner` is not looked into."""
        return self._is_original and not self._matches()

    def value(self) -> Any:
        """The object as it was: itself if it was found unchanged, and otherwise one copy for all who ask."""
        if not self._value:
            self._value, self._blocks = [self._open(Memento.value)], []
        return self._value[0]

    def glimpse(self) -> Any:
        """The object for a message. Its large parts may be as they are now."""
        blocks, original = self._blocks, self.original()
        if self._value:
            return self._value[0]
        is_large = len(self._data) + sum(len(data) for data, _ in blocks) > _WORTH_COPYING_TO_SHOW
        return original if is_large and original is not None else self._open(Memento.glimpse)

    def _matches(self) -> bool:
        """Pickle the object again. A part that has changed is pickled in line, and so the keys differ."""
        intact = {id(part.original()): part for part in self.inner if part._is_original}
        with contextlib.suppress(Exception):  # It has changed into something that cannot be pickled.
            return _Pickle(self.original(), lambda part: intact.get(id(part))).key == self.key
        return False

    def _open(self, open_part: Callable[["Memento"], object]) -> Any:
        gpus = [device for _, device in self._blocks if device is not None]
        blocks = [Block(len(data), device, bytes(data)) for data, device in self._blocks]
        payload = Payload(bytes(self._data), blocks, self._locations, bool(gpus))
        parts = [open_part(part) if type(part) is Memento else part for part in self._parts]
        same = GpuMap(gpus[0] if gpus else None, {gpu: gpu for gpu in (*gpus, *self._named_gpus)})
        return Deserializer(
            payload, BufferCache(same), source=SimpleNamespace(recall=parts.__getitem__)
        ).load()


def edited(mementos: Mapping[int, Memento]) -> set[int]:
    """Which of some settled mementos stand for an object, or hold a part, that has changed since."""
    inner = {part for each in mementos.values() for part in each.inner}
    changed = set(filter(Memento.is_edited, inner))
    return {key for key, each in mementos.items() if not changed.isdisjoint(each.inner) or each.is_edited()}


class _Template:
    """A function, of which the pickle has only the closure."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function


class _Pickle(Serializer):
    """An object's present state: its pickle, the `regions` of memory that this needs, and a `key` of both.

    The pickle refers by position to `parts`: code, open files, and whatever `part_for` gives for an object.
    """

    homeward = False

    def __init__(
        self, value: object, part_for: Callable[[object], object] | None = None, *, is_for_key: bool = False
    ) -> None:
        super().__init__(Route())
        self.parts: list[object] = []
        self._part_for, self._is_for_key = part_for, is_for_key
        self._positions: dict[int, tuple[int, object]] = {}  # with the object, so that its id stays its own
        self.dump(value)
        self.data, views = self.draft()[:2]
        self.regions, self.locations = arrange(views)
        for device in {region.device for region in self.regions if region.device is not None}:
            with devices.memory.on(device):
                devices.memory.synchronize()
        # Regions are sorted by address, which is chance for the arrays that pickling itself makes.
        order = {block: at for at, block in enumerate(dict.fromkeys(each.block for each in self.locations))}
        digests = list(segments.digests(self.regions))
        contents = b"".join(digests[block] for block in order)
        locations = [each._replace(block=order[each.block]) for each in self.locations]
        names = [id(part.function if type(part) is _Template else part) for part in self.parts]
        self.key = xxhash.xxh3_128_digest(self.data), contents, locations, names

    def persistent_id(self, obj: Any) -> int | None:
        if id(obj) not in self._positions:
            if type(obj) in (int, float, str, tuple) and not is_bulky(obj):
                return None
            part = obj if _stands_for_itself(obj) else self._part_for and self._part_for(obj)
            if part is None:
                return None
            self._positions[id(obj)] = len(self.parts), obj
            self.parts.append(part)
        return self._positions[id(obj)][0]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is FunctionType:
            return _with_closure, (_Template(obj), obj.__closure__)
        if self._is_for_key and is_frame(obj):  # Its key must not depend on who else views it.
            return NotImplemented
        return super().reducer_override(obj)


def _stands_for_itself(value: Any) -> bool:
    """Whether a memento refers to the very object: code without state, or an open text file."""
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
    size = _array_size(value)
    if not size:
        return False
    return 2 * size > (value.untyped_storage().nbytes() if _is_tensor(value) else _array_size(value.base))
