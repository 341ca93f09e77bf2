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

import cloudpickle

from nbgpu._checkpoint.files import make_folder, retrying, writing
from nbgpu._transfer.pickling import bars, gpu_numbers, type_hints
from nbgpu._transfer.pickling.definitions import is_importable
from nbgpu._transfer.pickling.managers import is_proxy
from nbgpu._transfer.pickling.portable import reduce_portably
from nbgpu._transfer.pickling.weak import Holdings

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
        self._revived: dict[str, object] = {}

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
            _DefinitionPickler(_Checked(content, limit), limit).dump(definition)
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
        key = filename if "#" in name else name
        if key not in self._revived:
            digest, python, _ = filename.split(".")
            # Bytecode of another version can crash the interpreter.
            if python != sys.implementation.cache_tag:
                raise LookupError(f"{name.partition(':')[2]} is not defined, and was saved by {python}")
            content = retrying((self._path / filename).read_bytes)
            if _digest(content) != digest:
                raise ValueError(f"{filename} is damaged")
            self._revived[key] = _Unpickler(io.BytesIO(content), target, pkgutil.resolve_name).load()
        return self._revived[key]


def write_result(path: Path, value: object, definitions: Definitions) -> None:
    with writing(path) as file:
        checked = _Checked(file)
        pickler = _ResultPickler(checked, definitions)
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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes tensors that open anywhere, and knows nbgpu's own things by their public names only."""

    def __init__(self, file: _Checked, limit: int = sys.maxsize) -> None:
        super().__init__(file, _PROTOCOL)
        self._limit = limit
        self._tensors: Any = None

    def dump(self, value: object) -> None:
        self._holdings = Holdings(value)
        super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if (reduced := reduce_portably(value, self._holdings.has)) is not NotImplemented:
            return reduced
        if is_proxy(value):
            raise TypeError("it holds a proxy, which is of no use once its multiprocessing manager has ended")
        if bars.is_bar(value) and not bars.is_picklable(value):
            return bars.silent_copy(value)
        if isinstance(value, type | FunctionType) and str(value.__module__).startswith("nbgpu."):
            raise TypeError(f"{value.__qualname__} is internal to nbgpu")
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            from nbgpu._checkpoint.tensors import Reducer

            if value.numel() > self._limit:
                raise OverflowError
            self._tensors = self._tensors or Reducer()
            return self._tensors.reduce(value) or NotImplemented
        if torch and isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            tensors = value.state_dict().values() if isinstance(value, torch.nn.Module) else ()
            gpu = next((each.device for each in tensors if each.device.type != "cpu"), None)
            return torch.jit.load, (io.BytesIO(value.save_to_buffer()), gpu)
        if type(value) is FunctionType and not is_importable(value):
            value = type_hints.with_readable_annotations(value)
        if torch and isinstance(value, torch.nn.Module):
            from nbgpu._checkpoint.tensors import reduce_dispatched

            return reduce_dispatched(value) or NotImplemented
        return super().reducer_override(value)


class _DefinitionPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if issubclass(type(value), type) and isinstance(reduced, tuple) and len(reduced) > 2:
            # Given the id under which it tracks a class, cloudpickle overwrites that class on loading.
            build, (*arguments, _tracking_id, extra), *rest = reduced
            return build, (*arguments, None, extra), *rest
        return reduced


class _ResultPickler(_Pickler):
    """Refers by name to what cloudpickle would write out, so that a result holds no bytecode."""

    def __init__(self, file: _Checked, definitions: Definitions) -> None:
        super().__init__(file)
        self.needs: dict[str, str | None] = {}
        self._definitions = definitions

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return self._reference(value, "__main__:<code>", has_name=False)
        reduced = super().reducer_override(value)
        if not (
            issubclass(type(value), type | FunctionType) and isinstance(reduced, tuple) and len(reduced) > 2
        ):
            return reduced
        name = f"{value.__module__}:{value.__qualname__}"
        has_name = "<" not in name if isinstance(value, type) else _present(name) is value
        return self._reference(value, name, has_name=has_name)

    def _reference(self, definition: object, name: str, *, has_name: bool) -> tuple[Any, ...]:
        if not has_name:
            name += f"#{len(self.needs)}"
        self.needs[name] = self._definitions.store(definition, is_spare=_present(name) is not None)
        return pkgutil.resolve_name, (name,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, target: Target, resolve: Callable[[str], object]) -> None:
        super().__init__(file)
        self._target, self._resolve = target, resolve
        self._uses_torch = False

    def load(self) -> Any:
        value = super().load()
        if self._uses_torch:
            gpu_numbers.gather(self.memo.copy().values(), self._target.gpu)
        return value

    def find_class(self, module: str, name: str) -> Any:
        self._uses_torch |= module.partition(".")[0] == "torch"
        if (module, name) == ("pkgutil", "resolve_name"):
            return self._resolve
        if (module, name) in (("torch.serialization", "load"), ("torch", "device")):
            from nbgpu._checkpoint.tensors import device_onto, load_onto

            if name == "load":
                return functools.partial(load_onto, *self._target)
            return functools.partial(device_onto, self._target.gpu)
        return super().find_class(module, name)
