"""What every reducer may ask of the pickler, and which values need no pickler at all."""

import io
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.memory.routing import Draft
from nbgpu._util import ATOMS

_LONG = 4096  # a string that is worth sending only once
_MANY = 1000


def is_plain(value: object) -> bool:
    """Whether it can go as it is: nobody can change it, and it is small."""
    kind = type(value)
    if kind is tuple:
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return kind in ATOMS and not ((kind is str or kind is bytes) and len(value) > _LONG)  # type: ignore[arg-type]


def is_bulky(value: Any) -> bool:
    """Whether it is a built-in container that is long enough to be worth pickling only once."""
    return type(value) in (list, tuple, dict, set, frozenset, str, bytes) and len(value) > _MANY


class BasePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a pickle, and collects the views of memory that it refers to."""

    homeward = True

    def __init__(self, route: Route) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.route = route
        self.on_gpu = False
        self.gpus: set[int] = set()  # those that the pickle names
        self.latest: object = None  # after a failure, the likely culprit
        self.checked_files: dict[int, tuple[bool, object]] = {}  # by the id of a np.memmap, and with it
        self._views: list[View] = []

    def refer_to(self, view: View) -> int:
        self._views.append(view)
        return len(self._views) - 1

    def draft(self) -> Draft:
        return Draft(self._file.getvalue(), self._views, self.on_gpu, gpus=frozenset(self.gpus))

    def notebook_globals(self, function: FunctionType) -> dict[str, Any] | None:
        """For a function that is to use the receiver's `__main__`: the globals that must be there at once."""
        return None

    def met(self, definition: FunctionType | type | ModuleType) -> None:
        """A module goes by name, or a function or class by value."""

    def met_import(self, definition: FunctionType | type) -> None:
        """A function or class goes by name."""

    def has_module(self, name: str) -> bool:
        """Whether the receiver has this one of the user's modules, in the sender's version and state."""
        return False

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        """Something is copied whose user expects that all who hold it see each other's changes.

        With `unless_own`, that is no surprise where it belongs to a single item.
        """
