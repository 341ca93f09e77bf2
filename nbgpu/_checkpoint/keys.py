"""Name an item by its content. Saved results are found by these names, so they must never change."""

import base64
import collections
import contextlib
import enum
import functools
import hashlib
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbgpu._checkpoint import released
from nbgpu._checkpoint.sources import is_notebooks, is_users, text_of
from nbgpu._code.names import closure_of
from nbgpu._objects import traits
from nbgpu._transfer.pickling.pickler import KEY, as_usual, reducer_for
from nbgpu._transfer.pickling.weak import PROXIES, referent
from nbgpu._util.errors import Error

_WORTH_REMEMBERING = 100  # elements


def keys_of(
    items: Sequence[object], saved: Callable[[], Container[str]] = tuple
) -> tuple[list[str], list[type]]:
    """A key for each item, and the notebook's classes that were met in the items.

    An item that holds one of nbgpu's functions keeps the key that it was released with, if that is `saved`.
    """
    keys = _keys(items, hasher := _Hasher())
    for form in (0, 1) if hasher.has_met_own else ():
        there, former = saved(), _keys(items, _Hasher(form))
        keys = [old if old in there else key for old, key in zip(former, keys, strict=True)]
    return keys, list(hasher.classes)


def _keys(items: Sequence[object], hasher: "_Hasher") -> list[str]:
    repeats: collections.Counter[str] = collections.Counter()
    keys = []
    for position, item in enumerate(items):
        try:
            digest = hasher.digest(item).hex()[:32]
        except Exception as error:
            raise Error(
                f"Item {position} (a {type(item).__name__}) cannot be recognised in a later run, so its "
                f"result cannot be reused: {error}. Map over names or indices instead."
            ) from None
        keys.append(f"{digest}-{repeats[digest]}")
        repeats[digest] += 1
    return keys


def _hash(kind: str, content: Any) -> bytes:
    digest = hashlib.sha256(kind.encode() + b"\0")
    digest.update(content)
    return digest.digest()


class _Hasher:
    """Digests values by content: unlike a pickle, regardless of shared parts and of the order of a set."""

    def __init__(self, released_form: int | None = None) -> None:
        self.has_met_own, self._released_form = False, released_form
        self.classes: dict[type, None] = {}
        self._depths: dict[int, int] = {}
        self._cycles = 0
        # Items often share one large thing. Holding it keeps its id from being used again.
        self._known: dict[int, tuple[bytes, object]] = {}

    def digest(self, value: Any) -> bytes:
        cls = type(value)
        if value is None or cls in (bool, float, complex, range):
            return _hash(cls.__name__, repr(value).encode())
        if cls is int:
            return _hash("int", hex(value).encode())
        if cls is str:
            return _hash("str", value.encode(errors="surrogatepass"))
        if cls in (bytes, bytearray):
            return _hash(cls.__name__, value)
        if id(value) in self._known:
            return self._known[id(value)][0]
        if id(value) in self._depths:
            self._cycles += 1
            return self._parts("cycle", [len(self._depths) - self._depths[id(value)]])
        self._depths[id(value)], cycles = len(self._depths), self._cycles
        try:
            digest = self._compound(value)
        finally:
            del self._depths[id(value)]
        is_small = cls in (tuple, list, dict) and len(value) < _WORTH_REMEMBERING
        if cycles == self._cycles and not is_small:
            self._known[id(value)] = digest, value
        return digest

    def _parts(self, kind: str, parts: Iterable[object]) -> bytes:
        return _hash(kind, b"".join(map(self.digest, parts)))

    def _unordered(self, kind: str, parts: Iterable[object]) -> bytes:
        return _hash(kind, b"".join(sorted(map(self.digest, parts))))

    def _compound(self, value: Any) -> bytes:
        cls = type(value)
        if cls in (tuple, list):
            return self._parts(cls.__name__, value)
        if cls in (set, frozenset):
            return self._unordered(cls.__name__, value)
        if cls is dict:
            return self._unordered("dict", value.items())
        if issubclass(cls, weakref.ref) or (cls in PROXIES and referent(value) is None):
            return self._parts("weak", [value() if issubclass(cls, weakref.WeakMethod) else referent(value)])
        if isinstance(value, set | frozenset):
            return self._parts("object", [cls, set(value), getattr(value, "__dict__", None)])
        if isinstance(value, PurePath):
            return self._parts("path", [value.as_posix()])
        if isinstance(value, enum.Enum):
            return self._parts("enum", [cls, value.name, value.value])
        return self._definition(value) or self._array(value) or self._table(value) or self._object(value)

    def _definition(self, value: Any) -> bytes | None:
        if isinstance(value, ModuleType):
            return self._parts("module", [value.__name__])
        if isinstance(value, type | FunctionType) and (name := released.own_name(value)) in released.DIGESTS:
            self.has_met_own = True
            if self._released_form is None:
                return self._parts("nbgpu", [name])
            return base64.b64decode(released.DIGESTS[name].split()[self._released_form])
        if isinstance(value, type):
            if is_notebooks(value):
                self.classes[value] = None
            # Classes that one function made have one name, and differ in what their methods enclose.
            is_local = "<locals>" in value.__qualname__
            members = {name: part for name, part in vars(value).items() if is_local and _is_own(name, part)}
            return self._parts("class", [_public_name(value), members])
        if not isinstance(value, FunctionType):
            return None
        if not is_users(value) and _lookup(value.__module__, value.__qualname__) is value:
            return self._parts("function", [_public_name(value), getattr(value, "__wrapped__", None)])
        bound = [value.__defaults__, value.__kwdefaults__, dict(closure_of(value))]
        return self._parts("function", [value.__qualname__, text_of(value), *bound])

    def _array(self, value: Any) -> bytes | None:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return self._parts(
                "tensor", [type(value), str(value.dtype), tuple(value.shape), *_content(value)]
            )
        if numpy and (type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)):
            array = numpy.asarray(value)
            if array.dtype.names:
                content: object = [(name, array[name]) for name in array.dtype.names]
            elif array.dtype.kind in "OTUS":
                content = array.tolist()
            else:
                content = _hash("bytes", numpy.ascontiguousarray(array).reshape(-1).view("u1"))
            kind = "scalar" if isinstance(value, numpy.generic) else "array"
            return self._parts(kind, [str(array.dtype), array.shape, content])
        return None

    def _table(self, value: Any) -> bytes | None:
        """Digest an object whose library says what its content is, as a data frame's does."""
        content = traits.KEY_CONTENTS.get(type(value))
        return None if content is None else self._parts(*content(value))

    def _object(self, value: Any) -> bytes:
        cls = type(value)
        reduced = reduction(value)
        if isinstance(reduced, str):
            home, wrapped = getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
            return self._parts("global", [cls, home, reduced, wrapped])
        build, arguments, state, elements, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:
            state = {name: part for name, part in state.items() if not is_cached(cls, name)}
        rest = [state or None if type(state) is dict else state, list(elements or ()), list(pairs or ())]
        return self._parts("object", [cls, build, arguments, *rest])


def reduction(value: Any) -> Any:
    """The reduction from which an object's key is made: its own, unless it has a reducer for KEY."""
    cls = type(value)
    if released.own_name(cls) == "Results":  # Its metrics and text are no part of what it is.
        build, arguments, state = value.__reduce_ex__(4)
        return build, arguments, {name: part for name, part in state.items() if name != "tracking"}
    if reducer := cloudpickle.Pickler.dispatch_table.get(cls):
        return reducer(value)
    reduced = (reducer_for(cls, KEY) or as_usual)(None, value)
    return value.__reduce_ex__(4) if reduced is NotImplemented else reduced


def _content(tensor: Any) -> list[object]:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_meta:
        return []
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return [str(tensor.layout), entries.indices(), entries.values()]
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return [_hash("bytes", flat.view(torch.uint8).numpy())]


def is_cached(cls: type, name: object) -> bool:
    return isinstance(name, str) and isinstance(getattr(cls, name, None), functools.cached_property)


def _is_own(name: str, member: object) -> bool:
    return isinstance(member, FunctionType) or not name.startswith("_")


def _lookup(module: str | None, qualname: str) -> object:
    with contextlib.suppress(KeyError, AttributeError):
        return functools.reduce(getattr, qualname.split("."), sys.modules[module or ""])
    return None


def _public_name(definition: Any) -> str:
    """Its name without the private modules, which change from release to release."""
    package, *inner = str(definition.__module__).split(".")
    return ".".join([package, *(part for part in inner if not part.startswith("_")), definition.__qualname__])
