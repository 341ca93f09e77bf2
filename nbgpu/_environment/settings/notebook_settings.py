"""Captures the libraries' settings in the notebook, in a form that a worker can hold without the library."""

import pickle
from typing import Any, NamedTuple

import cloudpickle

from nbgpu._environment.settings.adapter import ADAPTERS, Adapter, Settings, same
from nbgpu._util import libraries
from nbgpu._util.errors import Error, type_and_text

Captured = dict[str, bytes]
"""The packed settings of each library that the notebook has imported."""

_PLAIN = (type(None), bool, int, float, str)


class _Pickled(NamedTuple):
    data: bytes


class _Unsendable(NamedTuple):
    reason: str


class _Last(NamedTuple):
    """A library's settings as they were last packed."""

    adapter: Adapter
    values: Settings | None  # None where they must be packed anew
    packed: bytes


_last: dict[str, _Last] = {}


def capture() -> Captured:
    """The settings of the calling thread."""
    captured = {}
    libraries.load_imported()
    for kind in list(ADAPTERS.values()):
        if (module := libraries.imported(kind.name)) is not None and kind.suits(module):
            try:
                captured[kind.name] = _capture(kind, module)
            except Error:
                raise
            except Exception as error:
                raise unreadable(kind, error) from error
    return captured


def unreadable(kind: type[Adapter], error: Exception) -> Error:
    return libraries.unsupported(kind.name, f"its settings cannot be read ({type_and_text(error)})")


def decisive() -> dict[str, str]:
    """The settings that change results, as text."""
    texts: dict[str, str] = {}
    for name in capture():
        adapter = _last[name].adapter
        values = adapter.read() if adapter.decisive else {}
        texts |= {f"{name}: {key}": str(values[key]) for key in adapter.decisive if key in values}
    return texts


def _capture(kind: type[Adapter], module: object) -> bytes:
    last = _last.get(kind.name)
    adapter = last.adapter if last and last.adapter.module is module else kind(module)
    values = adapter.read()
    if last and same(values, last.values):
        return last.packed
    sent = {name: _pack(adapter, name, value) for name, value in values.items() if name not in kind.unsent}
    packed = pickle.dumps(sent)
    # A function of the notebook's travels with the globals that it reads, which may change at any time.
    _last[kind.name] = _Last(adapter, None if b"cloudpickle" in packed else values, packed)
    return packed


def _pack(adapter: Adapter, name: str, value: object) -> object:
    try:
        value = adapter.for_worker(name, value)
        return value if type(value) in _PLAIN else _Pickled(cloudpickle.dumps(value))
    except Exception as error:
        return _Unsendable(type_and_text(error))


def unpack(packed: bytes) -> tuple[Settings, dict[str, str]]:
    """One library's settings, and for each that has not arrived, the reason."""
    values: dict[str, Any] = {}
    lost = {}
    for name, value in pickle.loads(packed).items():
        if isinstance(value, _Unsendable):
            lost[name] = value.reason
            continue
        try:
            values[name] = pickle.loads(value.data) if isinstance(value, _Pickled) else value
        except Exception as error:
            lost[name] = type_and_text(error)
    return values, lost
