"""The file of one result: a pickle, then a line of JSON with its checksum and the definitions it needs."""

import contextlib
import functools
import hashlib
import io
import json
import os
import pickle
import pkgutil
import sys
import threading
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, BinaryIO, NamedTuple

from nbgpu._checkpoint.files import make_folder, retrying, writing
from nbgpu._checkpoint.recipes import recipe_of_classes
from nbgpu._transfer.pickling import gpu_numbers, type_hints
from nbgpu._transfer.pickling.definitions import is_copy, is_importable
from nbgpu._transfer.pickling.pickler import STORE, Pickler, by_cloudpickle, reduces
from nbgpu._util.libraries import unsupported

_PROTOCOL = 5
_CHUNK = 1 << 20
# A class whose methods read a data set would bring all of it along.
_MAX_SPARE_DEFINITION = 16 << 20


class Target(NamedTuple):
    """Where CUDA tensors go, or None for the host. `claim` is told the size of each first, and may raise."""

    gpu: int | None
    claim: Callable[[int], None]


class Definitions:
    """A folder of classes and functions, pickled by value for a notebook that lacks them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._stored: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._revived: dict[str, object] = {}  # by the name of the file

    def store(self, definition: object, *, is_spare: bool) -> str | None:
        """The name of its file. A spare one, which the notebook is likely to have, may be left out."""
        with self._lock:
            if definition not in self._stored:
                self._stored[definition] = self._write(definition, is_spare)
            return self._stored[definition]

    def _write(self, definition: object, is_spare: bool) -> str | None:
        content = io.BytesIO()
        limit = _MAX_SPARE_DEFINITION if is_spare else sys.maxsize
        try:
            StoringPickler(_Checked(content, limit), None, limit).dump(definition)
        except Exception:
            if is_spare:
                return None
            raise
        name = f"{_digest(content.getvalue())}.{sys.implementation.cache_tag}.pkl"
        make_folder(self._path)
        with writing(self._path / name) as file:
            file.write(content.getvalue())
        return name

    def find(self, name: str, filename: str | None, target: Target) -> object:
        """The notebook's definition of that name, or else the stored one."""
        if (present := _present(name)) is not None:
            return present
        if filename is None:
            raise LookupError(f"{name.partition(':')[2]} is not defined")
        if filename not in self._revived:
            digest, python, _ = filename.split(".")
            # Bytecode of another version can crash the interpreter.
            if python != sys.implementation.cache_tag:
                raise LookupError(f"{name.partition(':')[2]} is not defined, and was saved by {python}")
            content = retrying((self._path / filename).read_bytes)
            if _digest(content) != digest:
                raise ValueError(f"{filename} is damaged")
            self._revived[filename] = _Unpickler(io.BytesIO(content), target, pkgutil.resolve_name).load()
        return self._revived[filename]


def write_result(path: Path, value: object, definitions: Definitions) -> None:
    with writing(path) as file:
        checked = _Checked(file)
        pickler = StoringPickler(checked, definitions)
        pickler.dump(value)
        footer = json.dumps({"crc32": checked.crc, "definitions": pickler.needs})
        file.write(f"\n{footer}\n".encode())


def read_result(path: Path, definitions: Definitions, target: Target) -> object:
    with retrying(lambda: open(path, "rb")) as file:
        needs = _verify(file)

        def resolve(name: str) -> object:
            return (
                definitions.find(name, needs[name], target) if name in needs else pkgutil.resolve_name(name)
            )

        file.seek(0)
        return _Unpickler(file, target, resolve).load()


def _verify(file: BinaryIO) -> dict[str, str | None]:
    """Check the pickle before any of it runs, and give the definitions that it needs."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _CHUNK))
    line = file.read()[:-1].rpartition(b"\n")[2]
    crc, left = 0, size - len(line) - 2
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, _CHUNK))):
        crc, left = zlib.crc32(chunk, crc), left - len(chunk)
    with contextlib.suppress(ValueError, KeyError, TypeError):
        footer = json.loads(line)
        if footer["crc32"] == crc:
            return dict(footer["definitions"])
    raise ValueError("the file is damaged")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _present(name: str) -> object:
    with contextlib.suppress(ValueError, ImportError, AttributeError):
        if isinstance(found := pkgutil.resolve_name(name), type | FunctionType):
            return found
    return None


def _has_name(definition: object, name: str) -> bool:
    """Whether it is the notebook's definition of that name, so that a later one may take its place.

    Its `__name__` does not tell: a body that defines a class makes one for each item, all called alike. So
    what a worker has made never is. A class whose cell has been run again still is, if their recipes agree.
    """
    present = _present(name)
    if present is None or is_copy(definition):
        return False
    if present is definition:
        return True
    if isinstance(present, type) and isinstance(definition, type):
        return recipe_of_classes([definition]) == recipe_of_classes([present])
    return False


class _Checked:
    """A file that keeps a CRC of what is written, and raises OverflowError beyond `limit` bytes."""

    def __init__(self, file: BinaryIO, limit: int = sys.maxsize) -> None:
        self.crc = 0
        self._file, self._room = file, limit

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        self._room -= len(view)
        if self._room < 0:
            raise OverflowError
        self.crc = zlib.crc32(view, self.crc)
        return self._file.write(view)


class StoringPickler(Pickler):
    """Writes a pickle that opens anywhere, and knows nbgpu's own things by their public names only.

    With `definitions` it writes a result, which holds no bytecode: what cloudpickle would write out goes into
    that folder, and `needs` names it. Without, it writes one such definition.
    """

    purpose = STORE

    def __init__(self, file: _Checked, definitions: Definitions | None, limit: int = sys.maxsize) -> None:
        super().__init__(file, _PROTOCOL)
        self.needs: dict[str, str | None] = {}
        self.limit = limit  # of bytes; a reducer need not copy an array that has more elements
        self.first_views: dict[object, Any] = {}  # by memory and layout, for the reducers of arrays
        self._definitions = definitions

    def reduce_code(self, code: CodeType) -> Any:
        return (
            self._reference(code, "__main__:<code>", has_name=False) if self._definitions else NotImplemented
        )

    def reduce_definition(self, value: Any) -> Any:
        if str(value.__module__).startswith("nbgpu."):
            raise TypeError(f"{value.__qualname__} is internal to nbgpu")
        is_class = issubclass(type(value), type)
        readable = value if is_class or is_importable(value) else type_hints.with_readable_annotations(value)
        reduced = by_cloudpickle(self, readable)
        if not (isinstance(reduced, tuple) and len(reduced) > 2):  # It goes by name.
            return reduced
        if self._definitions is not None:
            name = f"{value.__module__}:{value.__qualname__}"
            return self._reference(value, name, has_name=_has_name(value, name))
        if is_class:
            # Given the id under which it tracks a class, cloudpickle overwrites that class on loading.
            build, (*arguments, tracking_id, extra), *rest = reduced
            if type(tracking_id) is not str:
                raise unsupported("cloudpickle", "it reduces a class in an unknown way")
            return build, (*arguments, None, extra), *rest
        return reduced

    def _reference(self, definition: object, name: str, *, has_name: bool) -> tuple[Any, ...]:
        assert self._definitions is not None
        if not has_name:
            name += f"#{len(self.needs)}"
        self.needs[name] = self._definitions.store(definition, is_spare=has_name)
        return pkgutil.resolve_name, (name,)


reduces("builtins", "code", STORE)(StoringPickler.reduce_code)
reduces("builtins", "type function", STORE)(StoringPickler.reduce_definition)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, target: Target, resolve: Callable[[str], object]) -> None:
        super().__init__(file)
        self._target, self._resolve = target, resolve

    def load(self) -> Any:
        value = super().load()
        gpu_numbers.gather(self.memo.copy().values(), self._target.gpu)
        return value

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pkgutil", "resolve_name"):
            return self._resolve
        if (module, name) in (("torch.serialization", "load"), ("torch", "device")):
            from nbgpu._checkpoint.tensors import device_onto, load_onto

            if name == "load":
                return functools.partial(load_onto, *self._target)
            return functools.partial(device_onto, self._target.gpu)
        return super().find_class(module, name)
